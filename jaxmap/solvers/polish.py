"""Full Newton steps and the verdict, for a point that a search has left near a mode.

Without a trust region or a diagnosis, this compiles and steps faster than `Newton`. It either verifies the mode or
stops with `MAX_STEPS`, and then `Newton` is compiled to take over.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.problem import Problem
from jaxmap.solvers import verdict
from jaxmap.solvers.base import Goal
from jaxmap.solvers.curvature import is_regular, quadratic_model
from jaxmap.solvers.linalg import dot, norm
from jaxmap.solvers.newton import Newton
from jaxmap.solvers.trust_region import Proposal
from jaxmap.status import Status

_CONTRACTION = 0.5  # of the decrement at each step. On the way to an asymptote it is 0.6 or more


class State(NamedTuple):
    x: Array
    previous: Array
    whitener: Array
    status: Array
    steps: Array
    gradient: Array
    done: Array
    decrement: Array


@dataclass(frozen=True)
class Polish(Newton):
    def init(self, problem: Problem, z: Array) -> State:  # type: ignore[override]
        return State(*super().init(problem, z)[:7], jnp.array(jnp.inf, z.dtype))

    def step(self, problem: Problem, state: State, goal: Goal) -> State:  # type: ignore[override]
        z, local, schedule = state.x, problem.near(state.x), verdict.first_schedule(state.x)
        value, gradient, face, curvature = quadratic_model(local, z, exact=True, by_qr=False, wary=self.wary)
        diagonal = jnp.where(face.free, curvature.diagonal, 0)
        standard = verdict.set_standard(local, z, diagonal, goal.tolerance, jnp.array(False))
        whitener = curvature.whitener(face.free, jnp.zeros_like(z))
        whitened = dot(whitener.T, face.slope)
        point, decrement = z - dot(whitener, whitened), norm(whitened)
        full = curvature.sound & is_regular(whitener, diagonal, curvature.least_damping)
        full &= jnp.all((point >= face.lower) & (point <= face.upper)) & (decrement < _CONTRACTION * state.decrement)
        proposal = Proposal(jnp.where(full, point, z), None, None, decrement, full, whitener, None, None)  # type: ignore[arg-type]

        probe = verdict.plan_probe(local, face, proposal, standard, schedule)
        new_value, new_gradient, bend = problem.derivatives.along(local.smooth, probe.point, probe.direction)
        gradients = gradient, new_gradient
        found = verdict.judge(local, z, face, curvature, proposal, standard, schedule, probe, gradients, bend)
        verified = (
            found.verified & jnp.isfinite(value + new_value) & ~verdict.unbounded_at_edge(local, z, face, diagonal)
        )
        moves = verified | (full & jnp.isfinite(new_value) & (found.quadratic | (new_value < value)))

        broken = ~jnp.isfinite(value + face.slope.sum())
        # If only the gradient is not finite, the guarded derivatives of the next attempt may be.
        failure = jnp.where(~jnp.isfinite(value) & (state.steps == 0), Status.NON_FINITE, Status.MAX_STEPS)
        status, steps = jnp.where(verified, Status.CONVERGED, failure).astype(jnp.int8), state.steps + ~broken
        x = jnp.where(verified | (moves & (state.steps < goal.max_steps)), point, z)
        done = verified | ~moves | (steps >= goal.max_steps)
        return State(x, z, jnp.sqrt(local.dispersion) * whitener, status, steps, gradient, done, decrement)
