"""Dense BFGS, started from the exact Hessian so that its path does not depend on the parameters' units."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.problem import Problem
from jaxmap.solvers.base import Goal, Solver, variances
from jaxmap.solvers.linalg import choose, diagonal_of, dot, gram, inverse_root
from jaxmap.solvers.line_search import judge_trial

_FEW = 16


class State(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    inverse: Array  # of the Hessian, as estimated
    direction: Array
    fraction: Array  # of the direction to try next
    steps: Array
    done: Array


@dataclass(frozen=True)
class BFGS(Solver):
    """With s the step and y the change in the gradient, the inverse Hessian M is updated as

        M <- (I - s y'/s'y) t M (I - y s'/s'y) + s s'/s'y,    t = max(1, s'y / y'My).

    The factor t is Al-Baali's self-scaling: BFGS alone is slow to correct steps that are too short. For t a little
    above 1, the symmetric rank-one update stays positive definite and learns faster, so small problems use it.
    Large ones let t fall below 1, since they would otherwise shorten their steps one direction at a time.
    """

    dense = True

    def init(self, problem: Problem, z: Array) -> State:
        x = problem.unconstrain(z)
        value, gradient, hessian = problem.derivatives.hessian(problem.unconstrained_value, x)
        spreads = variances(diagonal_of(hessian), x)
        inverse = gram(inverse_root(hessian + jnp.diag(jnp.sqrt(jnp.finfo(x.dtype).eps) / spreads)))
        inverse = jnp.where(jnp.isfinite(inverse.sum()), inverse, jnp.diag(spreads))
        direction = -dot(inverse, gradient)
        hopeless = ~jnp.isfinite(value + direction.sum())
        return State(x, value, gradient, inverse, direction, jnp.ones_like(value), jnp.int32(0), hopeless)

    def step(self, problem: Problem, state: State, goal: Goal) -> State:
        s = state.fraction * state.direction
        value, gradient = problem.derivatives.gradient(problem.unconstrained_value, state.x + s)
        slope = dot(state.gradient, s)
        accepted, shrink = judge_trial(state.value, value, slope, dot(gradient, s))

        y = gradient - state.gradient
        moved = dot(state.inverse, y)
        sy, ymy = dot(s, y), dot(y, moved)
        curved = accepted & (sy > 0)
        least = 1 if s.size <= _FEW else jnp.where(state.fraction < 1, 0.6, 0.9)
        growth = jnp.where(curved, jnp.clip(sy / ymy, least, 10), jnp.where(accepted, 2, 1))
        rank_two = (growth, s, (0.5 * (1 + growth * ymy / sy) * s - growth * moved) / sy)
        rank_one = (1, s - moved, 0.5 * (s - moved) / (sy - ymy))
        growth, a, b = choose(curved & (growth > 1.02) & (growth < 2) & (s.size <= _FEW), rank_one, rank_two)
        a, b = jnp.where(curved, a, 0), jnp.where(curved, b, 0)
        inverse = growth * state.inverse + a[:, None] * b + b[:, None] * a

        x, value, gradient = choose(accepted, (state.x + s, value, gradient), state[:3])
        direction = -dot(inverse, gradient)
        squared_decrement = -dot(gradient, direction)
        # No step is more than twice as long as the last, in the metric of the curvature.
        longest = 2 * jnp.sqrt(-state.fraction * slope / squared_decrement)
        fraction = jnp.where(accepted, jnp.where(longest < 1, longest, 1), state.fraction * shrink)
        arrived = accepted & (squared_decrement <= goal.tolerance**2)
        lost = ~(fraction * squared_decrement > 1e-4 * goal.tolerance**2)
        at_edge = accepted & (squared_decrement < 3) & problem.nears_edge(gradient, direction)
        done = arrived | lost | at_edge | (state.steps + 1 >= goal.max_steps)
        x = jnp.where(arrived & (squared_decrement > 0), x + direction, x)
        return State(x, value, gradient, inverse, direction, fraction, state.steps + 1, done)
