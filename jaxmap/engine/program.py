"""The compiled programs: fit a chunk of problems, or evaluate a function on each."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.engine.lanes import map_tiles, run_lanes
from jaxmap.engine.sizing import Sizes
from jaxmap.objective.posterior import Posterior
from jaxmap.objective.problem import Problem
from jaxmap.objective.tracing import Traced
from jaxmap.solvers import Newton, Solver
from jaxmap.solvers.answer import Answer, Ending, make_answer
from jaxmap.solvers.base import Goal


class Common(NamedTuple):
    """What the problems of a chunk share."""

    posterior: Posterior
    shared: dict[str, Any]
    tolerance: Any
    search_steps: Any  # the most that the search may take; with 0, Newton does all the work
    seed: Any
    jitter: Any  # standard normal draws that move the start, or zeros


class Inputs(NamedTuple):
    """What each problem has of its own."""

    data: dict[str, Any]
    start: Any
    max_steps: Any


@dataclass(frozen=True)
class Fit:
    """A search, if any, and then Newton's method until the verdict."""

    search: Solver | None
    finish: Newton
    errors: bool
    sizes: Sizes

    def __call__(self, common: Common, inputs: Inputs, count: Array) -> Answer:
        return self.answers(common, inputs, self.endings(common, inputs, count), count)

    def problem(self, common: Common, given: Inputs) -> Problem:
        return Problem(common.posterior, common.shared | given.data, given.start, on_cpu=self.sizes.on_cpu)

    def answers(self, common: Common, inputs: Inputs, endings: Ending, count: Array) -> Answer:
        def answer(row: tuple[Inputs, Ending]) -> Answer:
            given, ending = row
            ending = ending._replace(steps=jnp.minimum(ending.steps, given.max_steps))
            return make_answer(self.problem(common, given), ending, errors=self.errors, by_qr=self.finish.by_qr)

        return map_tiles(answer, (inputs, endings), count, self.sizes.hessian_lanes)

    def endings(self, common: Common, inputs: Inputs, count: Array) -> Ending:
        search, finish, sizes = self.search, self.finish, self.sizes
        problem_of = functools.partial(self.problem, common)

        def first_point(problem: Problem) -> Array:
            z = problem.first_point()
            u = problem.unconstrain(z)
            relative = ~jnp.isfinite(problem.lower) & ~jnp.isfinite(problem.upper) & (u != 0)
            return jnp.where(common.jitter == 0, z, problem.constrain(u + common.jitter * jnp.where(relative, u, 1)))

        def begin_search(given: Inputs) -> Any:
            assert search is not None
            problem = problem_of(given)
            state = search.init(problem, first_point(problem))
            return state._replace(done=state.done | (common.search_steps == 0))

        def search_step(given: Inputs, state: Any) -> Any:
            assert search is not None
            goal = Goal(common.tolerance, jnp.minimum(common.search_steps, given.max_steps), common.seed)
            return search.step(problem_of(given), state, goal)

        def begin_finish(given: Inputs, found: Any) -> Any:
            problem = problem_of(given)
            if search is None:
                return finish.init(problem, first_point(problem))
            x, steps, _ = found
            z = search.position(problem, x)
            z = jnp.where((steps > 0) & jnp.isfinite(z.sum()), z, first_point(problem))
            return finish.init(problem, z)._replace(steps=steps)

        def finish_step(given: Inputs, state: Any) -> Any:
            return finish.step(problem_of(given), state, Goal(common.tolerance, given.max_steps))

        def keep(state: Any) -> Any:
            return state.x, state.steps, getattr(state, "lowered", None)

        found = None
        if search is not None:
            seeds = map_tiles(begin_search, inputs, count, sizes.hessian_lanes)
            found = run_lanes(lambda _, seed: seed, search_step, keep, inputs, seeds, count, sizes.lanes)
        kept = run_lanes(begin_finish, finish_step, lambda state: state[:5], inputs, found, count, sizes.hessian_lanes)
        return Ending(*kept)._replace(lowered=found and found[2])


@dataclass(frozen=True)
class Evaluate:
    """A traced function of each problem's `(params, data)`."""

    sizes: Sizes

    def __call__(self, common: tuple[Traced, dict[str, Any]], inputs: tuple[Any, Any, Array], count: Array) -> Any:
        function, shared = common
        return map_tiles(lambda row: function(row[0], shared | row[1]), inputs, count, self.sizes.lanes)
