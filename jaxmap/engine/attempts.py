"""Which solvers to run, and in what order. Each later attempt sees only the problems that are still failing."""

from typing import Any, NamedTuple

import numpy as np
import optax

from jaxmap import solvers
from jaxmap.compiler.runtime import precision
from jaxmap.engine.program import Common
from jaxmap.model import Model
from jaxmap.names import choices
from jaxmap.objective.derivatives import DENSE_SIZE
from jaxmap.objective.posterior import Posterior
from jaxmap.options import Options
from jaxmap.solvers import BFGS, EM, GaussNewton, Newton, NewtonCG, Solver
from jaxmap.solvers.base import DEFAULT_STEPS, MATRIX_SEARCH_SIZE
from jaxmap.solvers.polish import Polish
from jaxmap.status import Status

SOLVERS: dict[str, Solver] = {
    "newton": Newton(),
    "gauss_newton": GaussNewton(),
    "bfgs": BFGS(),
    "lbfgs": solvers.LBFGS(),
    "cg": solvers.ConjugateGradient(),
    "jax_scipy_bfgs": solvers.JaxScipyBFGS(),
    "anneal": solvers.Anneal(),
}
_MOST_STEPS = 2**30
_BRIEF = 150  # steps for an attempt that either works soon or is followed by a surer one
_FAILED = (Status.MAX_STEPS, Status.STALLED, Status.NOT_IDENTIFIED, Status.NO_MODE)


class Attempt(NamedTuple):
    search: Solver | None
    finish: Newton
    search_steps: int
    dtype: np.dtype = np.dtype("float64")
    retries: tuple[Status, ...] = _FAILED
    newton_steps: int = DEFAULT_STEPS
    rare: bool = False  # few problems get here, and those may take long, so they do not hold up a tile
    resumes: bool = False  # from where the last attempt stopped, and not from the start
    diagnoses: bool = True  # whether its failure may replace an earlier one

    @property
    def is_quick(self) -> bool:
        """Whether it saves time on the assumption that the problem is an easy one."""
        return isinstance(self.finish, Polish)

    def max_steps(self, options: Options) -> int:
        return min(options.max_steps or self.search_steps + self.newton_steps, _MOST_STEPS)

    def common(self, posterior: Posterior, shared: dict[str, Any], options: Options, jitter: Any) -> Common:
        tolerance, search_steps = self.dtype.type(options.tolerance), np.int32(min(self.search_steps, _MOST_STEPS))
        jitter = None if jitter is None else jitter.astype(self.dtype)
        return Common(posterior, shared, tolerance, search_steps, np.uint32(options.seed % 2**32), jitter)


def find_solver(model: Model, options: Options) -> Solver | None:
    """The solver that was asked for, or `None` to choose one. Raises for an option that it cannot honour."""
    solver, changed = options.solver, options.fixed is not None or options.jacobian
    if isinstance(solver, str) and solver == "auto":
        return None if changed else model.solver
    if isinstance(solver, EM) and changed:
        raise ValueError("EM cannot honour fixed= or jacobian=True, since its M step is yours. Use another solver.")
    if isinstance(solver, Solver):
        return solver
    if isinstance(solver, optax.GradientTransformation):
        return solvers.Optax(solver)
    if isinstance(solver, str) and solver in SOLVERS:
        return SOLVERS[solver]
    hint = choices(solver, ["auto", *SOLVERS])
    raise ValueError(
        f"Unknown solver {solver!r}. {hint} Or pass one of jaxmap.solvers, or optax.adam(0.1) or the like."
    )


def plan_attempts(solver: Solver | None, posterior: Posterior, options: Options) -> list[Attempt]:
    coordinates, structured = posterior.coordinates, posterior.fisher is not None
    size = coordinates.size
    _check(solver, posterior)
    unwanted = options.errors == "none" and size > MATRIX_SEARCH_SIZE and not (solver and solver.dense)
    then_qr = 1 < size <= MATRIX_SEARCH_SIZE and not posterior.numerical and solver in (None, GaussNewton())
    finish = NewtonCG() if size > DENSE_SIZE or unwanted else Newton(getattr(solver, "by_qr", False), wary=then_qr)
    if isinstance(solver, Newton):
        attempts = [Attempt(None, solver if finish.dense else finish, 0)]
    elif solver is not None:
        with precision(options.dtype):
            solver = solver.for_posterior(posterior, options.dtype)
        attempts = [Attempt(solver, finish, solver.budget(options.max_steps))]
    elif coordinates.kinked or posterior.numerical or not finish.dense or (posterior.quadratic and coordinates.bounded):
        attempts = [Attempt(None, finish, 0)]
    else:
        # A quick search settles most problems. Newton's method from the start is surer, and diagnoses better.
        # For least squares, Gauss-Newton is about as quick as BFGS, and less apt to overshoot into a distant mode.
        search = NewtonCG() if size > MATRIX_SEARCH_SIZE else GaussNewton() if posterior.least_squares else BFGS()
        quick = Attempt(
            None if posterior.quadratic else search, Polish(wary=then_qr), 100 + 4 * size, newton_steps=_BRIEF
        )
        sure = Attempt(None, finish, 0, rare=not coordinates.bounded)  # a mode on an edge is not rare
        attempts = [quick, sure._replace(newton_steps=_BRIEF, resumes=True), sure]
    if then_qr:
        # Fisher steps are safe from the start. A plain function's Hessian is definite only near the mode.
        scoring = GaussNewton(by_qr=True) if structured else None
        steps = _BRIEF if structured else 0
        precise = Attempt(scoring, Newton(by_qr=True), steps, newton_steps=_BRIEF, rare=True, diagnoses=False)
        # Unless a linear model is ill-conditioned it is solved by now, and more of the same steps would only crawl.
        is_linear = posterior.has_no_asymptote and len(attempts) > 2
        attempts.insert(len(attempts) - is_linear, precise._replace(resumes=not structured))
    if options.dtype == np.float32:
        # float32 cannot tell an ill-conditioned mode from none, so its failures are settled in float64.
        first, *others = attempts
        second, *others = others if first.is_quick else attempts
        narrow = first._replace(dtype=options.dtype, newton_steps=_BRIEF)
        attempts = [narrow, second._replace(retries=(*_FAILED, Status.NON_FINITE), rare=False), *others]
    return attempts


def _check(solver: Any, posterior: Posterior) -> None:
    size = posterior.coordinates.size
    if posterior.fisher is None and isinstance(solver, GaussNewton):
        raise ValueError(
            f"{solver} needs the likelihood's structure. Use one of jaxmap.likelihoods, or another solver."
        )
    if size > DENSE_SIZE and solver is not None and solver.dense and solver != Newton():
        raise ValueError(
            f'{solver} keeps a matrix, and {size:,} parameters are over {DENSE_SIZE:,}. Use "auto" or "lbfgs".'
        )
    most = DENSE_SIZE if posterior.orders else MATRIX_SEARCH_SIZE
    if posterior.numerical and size > most:
        raise ValueError(
            f"JAX cannot differentiate this model{' twice' if posterior.orders else ''}, and numerical derivatives are "
            f"limited to {most:,} parameters, not {size:,}. Give the outside code a jax.custom_jvp written in JAX."
        )
