"""Expectation-maximisation from the user's own two steps, accelerated by SQUAREM.

See Varadhan's talk "SQUAREM: an R package for accelerating slowly convergent fixed-point iterations", useR! 2010.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.base.linalg import choose, norm
from jaxmap.base.types import Data, Function, Params
from jaxmap.objective.coordinates import flatten
from jaxmap.objective.problem import Problem
from jaxmap.solvers.base import Goal, Solver

_FIRST_LONGEST, _LEAST_LONGEST = 4, 2  # the limit on a, where 1 is two plain updates
_GROWTH, _SHRINKAGE = 2, 4  # of that limit, after an extrapolation that is kept and after one that is not


class State(NamedTuple):
    x: Array
    value: Array
    longest: Array  # the furthest that an extrapolation may go
    steps: Array
    done: Array
    lowered: Array  # a plain EM step lowered the posterior, which a right one cannot


@dataclass(frozen=True)
class EM(Solver):
    """`e_step(params, data)` gives any pytree of expectations, and `m_step(expectations, data)` the next `params`.

    The M step maximises the expected log likelihood plus the log prior. No derivative is taken while iterating.
    With `accelerate`, two updates x -> x1 -> x2 are extrapolated to x + 2a r + a^2 v, where r = x1 - x,
    v = x2 - x1 - r and a = |r| / |v|, and updated once more. That point is kept only if it is higher than x2.
    """

    e_step: Function = field(compare=False)
    m_step: Function = field(compare=False)
    accelerate: bool = True

    @property
    def traced_update(self) -> Callable[[Params, Data], Params]:
        return self._update

    def _update(self, params: Params, data: Data) -> Params:
        return self.m_step(self.e_step(params, data), data)

    def init(self, problem: Problem, z: Array) -> State:
        value = problem.value(z)
        return State(
            z, value, jnp.full_like(value, _FIRST_LONGEST), jnp.int32(0), ~jnp.isfinite(value), jnp.array(False)
        )

    def step(self, problem: Problem, state: State, goal: Goal) -> State:
        def advance(z: Array) -> Array:
            assert problem.posterior.update is not None
            flat = flatten(problem.posterior.update(problem.params(z), problem.data)).astype(z.dtype)
            return jnp.clip(problem.coordinates.to_box(flat), problem.lower, problem.upper)

        longest = state.longest
        first = advance(state.x)
        x = advance(first) if self.accelerate else first
        value = problem.value(x)
        lowered = ~(value <= state.value + jnp.sqrt(jnp.finfo(value.dtype).eps) * (1 + jnp.abs(state.value)))
        if self.accelerate:
            u, u1, u2 = map(problem.unconstrain, (state.x, first, x))
            r, v = u1 - u, u2 - 2 * u1 + u
            a = jnp.clip(norm(r) / norm(v), 1, longest)
            leap = advance(problem.constrain(u + 2 * a * r + a * a * v))
            leap_value = problem.value(leap)
            kept = leap_value <= value
            x, value = choose(kept, (leap, leap_value), (x, value))
            longest = jnp.where(
                kept, jnp.maximum(longest, _GROWTH * a), jnp.maximum(longest / _SHRINKAGE, _LEAST_LONGEST)
            )
        done = lowered | (state.value - value <= goal.tolerance**2) | (state.steps + 1 >= goal.max_steps)
        x, value = choose(lowered, (state.x, state.value), (x, value))
        return State(x, value, longest, state.steps + 1, done, lowered)

    def position(self, problem: Problem, x: Array) -> Array:
        return x
