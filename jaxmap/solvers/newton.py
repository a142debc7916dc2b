"""Newton's method in a trust region. Every fit ends here, because each of its steps carries the verdict."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.problem import Problem
from jaxmap.solvers import diagnosis, verdict
from jaxmap.solvers.base import Goal, Solver
from jaxmap.solvers.curvature import quadratic_model
from jaxmap.solvers.linalg import choose, dot
from jaxmap.solvers.line_search import decrease
from jaxmap.solvers.trust_region import Region, empty_region, propose, resize
from jaxmap.status import Status


class State(NamedTuple):
    x: Array
    previous: Array  # where the last step began
    whitener: Array  # W with W W' the covariance of the coordinates, once converged
    status: Array
    steps: Array
    done: Array
    region: Region
    history: diagnosis.History
    schedule: verdict.Schedule


@dataclass(frozen=True)
class Newton(Solver):
    """With `by_qr`, which needs one of `jaxmap.likelihoods`, the Hessian is factorised with the accuracy of QR."""

    by_qr: bool = False

    def init(self, problem: Problem, z: Array) -> State:
        blank, status = jnp.zeros((z.size, z.size), z.dtype), jnp.int8(Status.MAX_STEPS)
        memory = empty_region(z), diagnosis.empty_history(z), verdict.first_schedule(z)
        return State(z, z, blank, status, jnp.int32(0), jnp.array(False), *memory)

    def step(self, problem: Problem, state: State, goal: Goal) -> State:
        z, local = state.x, problem.near(state.x)
        value, gradient, face, curvature = quadratic_model(local, z, exact=True, by_qr=self.by_qr)
        diagonal, at_rest = jnp.where(face.free, curvature.diagonal, 0), diagnosis.is_at_rest(state.history)
        standard = verdict.set_standard(local, z, diagonal, goal.tolerance, at_rest)
        bold = jnp.where(verdict.is_due(state.schedule), standard.decrement, standard.floor)
        proposal = propose(z, face, curvature, state.region, bold, problem.has_edges)

        probe = verdict.plan_probe(local, face, proposal, standard, state.schedule)
        new_value, new_gradient, bend = problem.derivatives.along(local.smooth, probe.point, probe.direction)
        gradients = gradient, new_gradient
        found = verdict.judge(local, z, face, curvature, proposal, standard, state.schedule, probe, gradients, bend)

        step = proposal.point - z
        value, new_value = value + local.kinks(z), new_value + local.kinks(probe.point)
        slope = dot(face.slope, step)
        new_slope = slope + dot(jnp.where(face.free, new_gradient - gradient, 0), step)
        fall = jnp.where(found.quadratic, proposal.gain, decrease(value, new_value, slope, new_slope))
        # A step that ends against a wall, such as log x at its edge, is too long even if it ends lower.
        usable = jnp.isfinite(new_value + new_slope) & ~((new_slope > -1e6 * slope) & (new_slope > 1e6 * fall))
        accepted, region = resize(proposal, jnp.where(usable, fall, -jnp.inf), slope)
        accepted, region = choose(found.schedule.just_probed, (False, state.region), (accepted, region))
        history = diagnosis.record(state.history, local, value, proposal, accepted, standard.floor)

        give_up, failure = diagnosis.diagnose(history, local, z, proposal)
        unbounded = found.verified & verdict.unbounded_at_edge(local, z, face, curvature.diagonal)
        endings = {
            Status.NON_FINITE: ~jnp.isfinite(value + face.slope.sum()),
            Status.NO_MODE: unbounded | (new_value == -jnp.inf),
            Status.CONVERGED: found.verified & jnp.isfinite(new_value),
        }
        status = jnp.where(give_up, failure, Status.MAX_STEPS)
        for ending, happened in reversed(endings.items()):
            status = jnp.where(happened, ending, status)
        done = (status != Status.MAX_STEPS) | (state.steps + 1 >= goal.max_steps)
        x = jnp.where(accepted | found.verified, proposal.point, z)
        whitener = jnp.sqrt(local.dispersion) * proposal.whitener
        return State(x, z, whitener, status.astype(jnp.int8), state.steps + 1, done, region, history, found.schedule)

    def position(self, problem: Problem, x: Array) -> Array:
        return x
