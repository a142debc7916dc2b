"""What every solver is: a pure `init` and `step` for one problem. A rejected trial is an ordinary step."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.posterior import Posterior
from jaxmap.objective.problem import Problem
from jaxmap.solvers.linalg import diagonal_of

DEFAULT_STEPS = 5000
MATRIX_SEARCH_SIZE = 200  # above this, products with the Hessian are a cheaper way to search than matrices


class Goal(NamedTuple):
    """When to stop. These are run-time values, so a change costs no compilation."""

    tolerance: Array
    max_steps: Array
    seed: Any = 0


@dataclass(frozen=True)
class Solver:
    """A search for the mode. Its own sense of success is never believed: `Newton` takes over where it stops.

    A state is a NamedTuple with at least `x`, `steps` and `done`.
    """

    dense: ClassVar[bool] = False  # whether it keeps a matrix over the parameters

    def for_posterior(self, posterior: Posterior, dtype: Any) -> "Solver":
        """The solver as it enters a compiled program. Equal solvers share programs."""
        return self

    def budget(self, max_steps: int | None) -> int:
        """How many of the steps the search may take."""
        return max_steps or DEFAULT_STEPS

    def init(self, problem: Problem, z: Array) -> Any:
        raise NotImplementedError

    def step(self, problem: Problem, state: Any, goal: Goal) -> Any:
        raise NotImplementedError

    def position(self, problem: Problem, x: Array) -> Array:
        """A state's `x` in box coordinates. Most solvers work in unconstrained ones."""
        return problem.constrain(x)


def variances(diagonal: Array, u: Array) -> Array:
    """Each coordinate's variance given the others, from the Hessian's diagonal, or else from its own size."""
    usable = (diagonal != 0) & jnp.isfinite(diagonal)
    return jnp.where(usable, 1 / jnp.abs(diagonal), jnp.maximum(u * u, 1))


def natural_units(problem: Problem, u: Array) -> Array:
    """Units in which a search does not depend on the user's. A large problem cannot afford to find them."""
    if u.size > MATRIX_SEARCH_SIZE:
        return jnp.ones_like(u)
    return jnp.sqrt(variances(diagonal_of(problem.derivatives.hessian(problem.unconstrained_value, u)[2]), u))
