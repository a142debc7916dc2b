"""Routes to the mode. Pass one of these, or its name, as `solver=`."""

from jaxmap.solvers.base import Solver
from jaxmap.solvers.bfgs import BFGS
from jaxmap.solvers.gauss_newton import GaussNewton
from jaxmap.solvers.newton import Newton

__all__ = ["BFGS", "GaussNewton", "Newton", "Solver"]
