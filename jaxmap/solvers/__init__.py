"""Ways to find the mode. Pass one of these, or its name, as `solver=`."""

from jaxmap.objective.problem import Problem
from jaxmap.solvers.anneal import Anneal
from jaxmap.solvers.base import Goal, Solver
from jaxmap.solvers.bfgs import BFGS
from jaxmap.solvers.em import EM
from jaxmap.solvers.gauss_newton import GaussNewton
from jaxmap.solvers.jax_scipy import JaxScipyBFGS
from jaxmap.solvers.newton import Newton
from jaxmap.solvers.newton_cg import NewtonCG
from jaxmap.solvers.optax_adapter import LBFGS, ConjugateGradient, Optax

__all__ = [
    "BFGS",
    "EM",
    "LBFGS",
    "Anneal",
    "ConjugateGradient",
    "GaussNewton",
    "Goal",
    "JaxScipyBFGS",
    "Newton",
    "NewtonCG",
    "Optax",
    "Problem",
    "Solver",
]
