"""Fisher scoring in a trust region. For least squares this is Levenberg-Marquardt."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.problem import Problem
from jaxmap.solvers.base import Goal, Solver
from jaxmap.solvers.curvature import quadratic_model
from jaxmap.solvers.linalg import dot
from jaxmap.solvers.trust_region import Region, empty_region, propose, resize


class State(NamedTuple):
    x: Array
    region: Region
    steps: Array
    done: Array


@dataclass(frozen=True)
class GaussNewton(Solver):
    """Needs one of `jaxmap.likelihoods`. With `by_qr`, steps have the accuracy of a QR solve."""

    by_qr: bool = False
    dense = True

    def init(self, problem: Problem, z: Array) -> State:
        return State(z, empty_region(z), jnp.int32(0), jnp.array(False))

    def step(self, problem: Problem, state: State, goal: Goal) -> State:
        z, local = state.x, problem.near(state.x)
        value, _, face, curvature = quadratic_model(local, z, exact=False, by_qr=self.by_qr)
        proposal = propose(z, face, curvature, state.region, jnp.zeros_like(value), problem.has_edges)
        new_value = local.smooth(proposal.point)
        fall = value + local.kinks(z) - new_value - local.kinks(proposal.point)
        accepted, region = resize(proposal, fall, dot(face.slope, proposal.point - z))
        accepted &= jnp.isfinite(fall)

        near = proposal.decrement <= 3 * goal.tolerance * jnp.sqrt(local.dispersion)
        arrived = near & proposal.full & accepted & (jnp.abs(fall - proposal.gain) < 0.5 * proposal.gain)
        blurred = ~(proposal.gain > 16 * jnp.finfo(z.dtype).eps * jnp.abs(value)) & (proposal.gain >= 0)
        broken = ~jnp.isfinite(value + face.slope.sum())
        done = arrived | blurred | broken | (state.steps + 1 >= goal.max_steps)
        return State(jnp.where(accepted, proposal.point, z), region, state.steps + ~broken, done)

    def position(self, problem: Problem, x: Array) -> Array:
        return x
