"""Which solvers to run, and in what order. Each later attempt sees only the problems that are still failing."""

from typing import Any, NamedTuple

import numpy as np

from jaxmap.names import choices
from jaxmap.objective.posterior import Posterior
from jaxmap.solvers import BFGS, GaussNewton, Newton, Solver
from jaxmap.status import Status

SOLVERS: dict[str, Solver] = {"newton": Newton(), "gauss_newton": GaussNewton(), "bfgs": BFGS()}
NEWTON_STEPS = 3000

_FAILED = (Status.MAX_STEPS, Status.STALLED, Status.NOT_IDENTIFIED, Status.NO_MODE)


class Attempt(NamedTuple):
    search: Solver | None
    finish: Newton
    search_steps: int  # 0 skips the search without compiling another program
    dtype: np.dtype
    retries: tuple[Status, ...] = _FAILED


def find_solver(solver: Any) -> Solver | None:
    """The solver that was asked for, or `None` for "auto"."""
    if isinstance(solver, Solver):
        return solver
    if isinstance(solver, str) and (solver == "auto" or solver in SOLVERS):
        return SOLVERS.get(solver)
    raise ValueError(f"Unknown solver {solver!r}. {choices(solver, ['auto', *SOLVERS])}")


def plan_attempts(solver: Solver | None, posterior: Posterior, dtype: np.dtype, max_steps: int | None) -> list[Attempt]:
    structured, size, float64 = posterior.whitened is not None, posterior.coordinates.size, np.dtype("float64")
    if not structured and (isinstance(solver, GaussNewton) or getattr(solver, "by_qr", False)):
        raise ValueError(
            f"{solver} needs the likelihood's structure. Use one of jaxmap.likelihoods, or another solver."
        )
    patient = max_steps or NEWTON_STEPS
    if isinstance(solver, Newton):
        attempts = [Attempt(None, solver, 0, float64)]
    elif solver is not None:
        attempts = [Attempt(solver, Newton(by_qr=getattr(solver, "by_qr", False)), patient, float64)]
    elif posterior.coordinates.kinked:
        attempts = [Attempt(None, Newton(), 0, float64)]
    else:
        # A quick search settles most problems. Newton's method from the start is surer, and diagnoses better.
        quick = Attempt(GaussNewton() if structured else BFGS(), Newton(), 40 + 4 * size, float64)
        attempts = [quick, quick._replace(search_steps=0)]
    if structured and (solver is None or solver == GaussNewton()):
        attempts.append(Attempt(GaussNewton(by_qr=True), Newton(by_qr=True), patient, float64))
    if dtype == np.float32:
        # float32 cannot tell an ill-conditioned mode from none, so its failures are settled in float64.
        first = attempts[0]
        attempts = [first._replace(dtype=dtype), first._replace(retries=(*_FAILED, Status.NON_FINITE)), *attempts[1:]]
    return attempts
