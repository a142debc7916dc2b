"""Newton's method and the verdict for a function that is evaluated on the host, with its gradient and Hessian.

The compiled step sees only the quadratic expansions of that function at the two points where it looks.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmap.base.precision import FLOAT64, precision
from jaxmap.compiler.tracing import trace
from jaxmap.model import Model
from jaxmap.objective.coordinates import Layout, flatten
from jaxmap.objective.posterior import Posterior, trace_posterior
from jaxmap.objective.problem import Problem
from jaxmap.objective.support import Support
from jaxmap.solvers import Newton
from jaxmap.solvers.answer import Answer, Ending, make_answer
from jaxmap.solvers.base import Goal


class Expansion(NamedTuple):
    """A log density at a point of the flattened parameters."""

    point: Any
    value: Any
    gradient: Any
    hessian: Any


def _quadratic(params: Any, data: Any) -> Any:
    offset = flatten(params) - data["point"]
    offset = offset - jax.lax.stop_gradient(offset)  # it is only ever asked about the point itself
    return data["value"] + offset @ (data["gradient"] + 0.5 * data["hessian"] @ offset)


def _problem(posterior: Posterior, bounds: dict[str, Any], expansion: Expansion) -> Problem:
    return Problem(posterior, bounds | expansion._asdict(), expansion.point)


@jax.jit
def _begin(posterior: Posterior, bounds: dict[str, Any], here: Expansion) -> tuple[Any, Any]:
    problem = _problem(posterior, bounds, here)
    state = Newton().init(problem, problem.first_point())
    return state, flatten(problem.params(state.x))


@jax.jit
def _step(posterior: Posterior, bounds: Any, here: Expansion, there: Expansion, state: Any, goal: Goal) -> Any:
    problem = _problem(posterior, bounds, here)
    state, probe = Newton().step_between(problem, _problem(posterior, bounds, there), state, goal)
    answer = make_answer(problem, Ending.of(state), errors=True, by_qr=False)
    return state, flatten(problem.params(state.x)), flatten(problem.params(probe)), answer


def maximise(
    expand: Callable[[np.ndarray], Expansion], start: np.ndarray, layout: Layout, constraints: Any,
    bounds: dict[str, np.ndarray], tolerance: float, max_steps: int,
) -> tuple[Answer, np.ndarray]:  # fmt: skip
    """The answer, and its point before it is put exactly on any bound. `bounds` holds what the constraints name."""
    size, goal = layout.size, Goal(np.float64(tolerance), np.int32(max_steps))  # type: ignore[arg-type]
    blank = Expansion(start, np.zeros(()), np.zeros(size), np.zeros((size, size)))
    model = Model(_quadratic, init=layout.unflatten(start), constraints=constraints)
    with precision(FLOAT64):
        tracer = functools.partial(trace, params=layout.example(FLOAT64), data=bounds | blank._asdict())
        posterior = trace_posterior(model, Support(model, layout), None, tracer)
        state, point = jax.device_get(_begin(posterior, bounds, blank))
        here = there = expand(point)
        while True:
            if not np.array_equal(point, here.point):
                here = there if np.allclose(point, there.point, rtol=1e-14, atol=0) else expand(point)
            # Where the step looks does not depend on what it finds there, so a dry run tells where.
            there = expand(np.asarray(_step(posterior, bounds, here, here, state, goal)[2]))
            state, point, _, answer = jax.device_get(_step(posterior, bounds, here, there, state, goal))
            if state.done:
                return answer, point
            here = here._replace(point=point) if np.array_equal(state.x, state.previous) else here
