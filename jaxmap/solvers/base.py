"""What every solver is: a pure `init` and `step` for one problem. A rejected trial is an ordinary step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import Array

from jaxmap.objective.problem import Problem


class Goal(NamedTuple):
    """When to stop. These are run-time values, so a change costs no compilation."""

    tolerance: Array
    max_steps: Array


@dataclass(frozen=True)
class Solver:
    """A search for the mode. Its own sense of success is never believed: `Newton` takes over where it stops.

    A state is a NamedTuple with at least `x`, `steps` and `done`.
    """

    def init(self, problem: Problem, z: Array) -> Any:
        raise NotImplementedError

    def step(self, problem: Problem, state: Any, goal: Goal) -> Any:
        raise NotImplementedError

    def position(self, problem: Problem, x: Array) -> Array:
        """A state's `x` in box coordinates. Most solvers work in unconstrained ones."""
        return problem.constrain(x)
