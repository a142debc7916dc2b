"""The compiled programs: fit a chunk of problems, or evaluate a function on each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.compiler.tracing import Traced, marked
from jaxmap.engine.lanes import map_tiles, one_by_one, run_lanes
from jaxmap.engine.sizing import Sizes
from jaxmap.objective.posterior import Posterior
from jaxmap.objective.problem import Problem
from jaxmap.objective.witness import Witness
from jaxmap.solvers import Newton, Solver
from jaxmap.solvers.answer import KEPT, Answer, Ending, make_answer
from jaxmap.solvers.base import Goal
from jaxmap.solvers.polish import Polish


class Common(NamedTuple):
    """What the problems of a chunk share."""

    posterior: Posterior
    shared: dict[str, Any]
    tolerance: Any
    search_steps: Any  # the most that the search may take; with 0, Newton does all the work
    seed: Any
    jitter: Any  # standard normal draws that move the start, or zeros; `None` with only one start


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

    def __call__(self, common: Common, inputs: Inputs, count: Array) -> tuple[Answer, Witness]:
        def whole(inputs: Inputs, count: Any) -> tuple[Answer, Witness]:
            endings = self.endings(common, inputs, count)
            answers = self.answers(common, inputs, endings, count)
            return answers, witness_of(endings, answers)

        # With one lane, each problem goes through every stage while its data are in cache.
        return whole(inputs, count) if self.sizes.lanes > 1 else one_by_one(lambda one: whole(one, 1), inputs, count)

    def problem(self, common: Common, given: Inputs, *, exact: bool = False) -> Problem:
        exact = exact or not isinstance(self.finish, Polish)  # a diagnosis goes by the size of the value
        posterior = marked(common.posterior, rounded_once=True) if self.finish.by_qr else common.posterior
        return Problem(posterior, common.shared | given.data, given.start, exact=exact)

    def answers(self, common: Common, inputs: Inputs, endings: Ending, count: Array) -> Answer:
        def answer(row: tuple[Inputs, Ending]) -> Answer:
            given, ending = row
            ending = ending._replace(steps=jnp.minimum(ending.steps, given.max_steps))
            return make_answer(
                self.problem(common, given, exact=True), ending, errors=self.errors, by_qr=self.finish.by_qr
            )

        return map_tiles(answer, (inputs, endings), count, self.sizes.hessian_tile)

    def searched(self, common: Common, inputs: Inputs, count: Array) -> dict[str, Any] | None:
        """Where the search, if there is one, leaves each problem."""
        if (search := self.search) is None:
            return None

        def begin(given: Inputs) -> Any:
            problem = self.problem(common, given)
            state = search.init(problem, _first_point(problem, common.jitter))
            return state._replace(done=state.done | (common.search_steps == 0))

        def step(given: Inputs, state: Any) -> Any:
            goal = Goal(common.tolerance, jnp.minimum(common.search_steps, given.max_steps), common.seed)
            return search.step(self.problem(common, given), state, goal)

        seeds = map_tiles(begin, inputs, count, self.sizes.hessian_tile)
        return run_lanes(lambda _, seed: seed, step, ("x", "steps", "lowered"), inputs, seeds, count, self.sizes.tile)

    def endings(self, common: Common, inputs: Inputs, count: Array) -> Ending:
        def begin(given: Inputs, found: Any) -> Any:
            problem = self.problem(common, given)
            first = _first_point(problem, common.jitter)
            if self.search is None:
                return self.finish.init(problem, first)
            z, steps = self.search.position(problem, found["x"]), found["steps"]
            z = jnp.where((steps > 0) & jnp.isfinite(z.sum()), z, first)
            return self.finish.init(problem, z)._replace(steps=steps)

        def step(given: Inputs, state: Any) -> Any:
            return self.finish.step(self.problem(common, given), state, Goal(common.tolerance, given.max_steps))

        found = self.searched(common, inputs, count)
        kept = run_lanes(begin, step, KEPT, inputs, found, count, self.sizes.hessian_tile)
        return Ending(**kept, lowered=found and found["lowered"])


def witness_of(endings: Ending, answers: Answer) -> Witness:
    return Witness(endings.x, answers.objective, endings.previous, endings.gradient, endings.whitener)


def _first_point(problem: Problem, jitter: Array | None) -> Array:
    z = problem.first_point()
    if jitter is None:
        return z
    u = problem.unconstrain(z)
    relative = ~jnp.isfinite(problem.lower) & ~jnp.isfinite(problem.upper) & (u != 0)
    return jnp.where(jitter == 0, z, problem.constrain(u + jitter * jnp.where(relative, u, 1)))


@dataclass(frozen=True)
class Evaluate:
    """A traced function of each problem's `(params, data)`."""

    sizes: Sizes

    def __call__(self, common: tuple[Traced, dict[str, Any]], inputs: tuple[Any, Any, Array], count: Array) -> Any:
        function, shared = common
        return map_tiles(lambda row: function(row[0], shared | row[1]), inputs, count, self.sizes.tile), None
