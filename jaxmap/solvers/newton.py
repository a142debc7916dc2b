"""Newton's method in a trust region. Every fit ends here, because each of its steps carries the verdict."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.problem import Local, Problem
from jaxmap.solvers import diagnosis, verdict
from jaxmap.solvers.active_set import Face
from jaxmap.solvers.base import Goal, Solver
from jaxmap.solvers.curvature import quadratic_model
from jaxmap.solvers.linalg import choose, dot
from jaxmap.solvers.line_search import decrease
from jaxmap.solvers.trust_region import Proposal, Region, empty_region, propose, resize
from jaxmap.status import Status


class State(NamedTuple):
    x: Array
    previous: Array  # where the last step began
    whitener: Any  # W with W W' the covariance of the coordinates, once converged
    status: Array
    steps: Array
    gradient: Array  # of the smooth part, at `previous`
    done: Array
    region: Region
    history: diagnosis.History
    schedule: verdict.Schedule


@dataclass(frozen=True)
class Newton(Solver):
    """With `by_qr`, the Hessian is factorised with the accuracy of QR."""

    by_qr: bool = False
    wary: bool = field(default=False, repr=False)  # QR comes next, so give up before the matrix costs many digits
    dense = True

    def init(self, problem: Problem, z: Array) -> State:
        blank, status = jnp.zeros((z.size, z.size), z.dtype), jnp.int8(Status.MAX_STEPS)
        memory = empty_region(z), diagnosis.empty_history(z), verdict.first_schedule(z)
        return State(z, z, blank, status, jnp.int32(0), jnp.zeros_like(z), jnp.array(False), *memory)

    def step(self, problem: Problem, state: State, goal: Goal) -> State:
        return self.step_between(problem, problem, state, goal)[0]

    def step_between(self, problem: Problem, beyond: Problem, state: State, goal: Goal) -> tuple[State, Array]:
        """A step, and the point at which it looked ahead. That point is evaluated by `beyond`."""
        z, local = state.x, problem.near(state.x)
        value, gradient, face, curvature = quadratic_model(local, z, exact=True, by_qr=self.by_qr, wary=self.wary)
        diagonal, at_rest = jnp.where(face.free, curvature.diagonal, 0), diagnosis.is_at_rest(state.history)
        standard = verdict.set_standard(local, z, diagonal, goal.tolerance, at_rest)
        bold = jnp.where(verdict.is_due(state.schedule), standard.decrement, standard.floor)
        proposal = propose(z, face, curvature, state.region, bold, problem.has_edges)

        probe = verdict.plan_probe(local, face, proposal, standard, state.schedule)
        probe = verdict.with_pinned(probe, face, diagonal) if problem.has_edges else probe
        smooth = local._replace(problem=beyond).smooth
        direction = probe.direction if probe.pinned is None else probe.direction + probe.pinned
        new_value, new_gradient, bend = problem.derivatives.along(smooth, probe.point, direction)
        values, gradients = (value, new_value), (gradient, new_gradient)
        found = verdict.judge(local, z, face, curvature, proposal, standard, state.schedule, probe, gradients, bend)
        trial = Trial(local, face, curvature.diagonal, proposal, standard.floor, values, gradients, probe.point)
        whitener = jnp.sqrt(local.dispersion) * proposal.whitener
        return conclude(state, goal, trial, found)._replace(whitener=whitener), probe.point

    def position(self, problem: Problem, x: Array) -> Array:
        return x


class Trial(NamedTuple):
    """What a step saw. Values and gradients are those of the smooth part, at its start and at `end`."""

    local: Local
    face: Face
    diagonal: Array
    proposal: Proposal
    floor: Array
    values: tuple[Array, Array]
    gradients: tuple[Array, Array]
    end: Array


def conclude(state: State, goal: Goal, trial: Trial, found: verdict.Verdict) -> State:
    """Accept or reject the step, and decide whether and how the fit ends."""
    z, local, face, proposal = state.x, trial.local, trial.face, trial.proposal
    step = proposal.point - z
    value, new_value = trial.values[0] + local.kinks(z), trial.values[1] + local.kinks(trial.end)
    slope = dot(face.slope, step)
    new_slope = slope + dot(jnp.where(face.free, trial.gradients[1] - trial.gradients[0], 0), step)
    # Residuals are off by the floor, so their sum of squares is off by that times its root.
    noise = trial.floor * jnp.sqrt(jnp.abs(value))
    fall = jnp.where(found.quadratic, proposal.gain, decrease(value, new_value, slope, new_slope, noise))
    # A step that ends against a wall, such as log x at its edge, is too long even if it ends lower.
    usable = jnp.isfinite(new_value + new_slope) & ~((new_slope > -1e6 * slope) & (new_slope > 1e6 * fall))
    accepted, region = resize(proposal, jnp.where(usable, fall, -jnp.inf), slope)
    # After a failed probe nothing is known of the step, and after a search that used every step only a verdict is owed.
    void = found.schedule.just_probed | (state.steps >= goal.max_steps)
    accepted, region = choose(void, (False, state.region), (accepted, region))
    history = diagnosis.record(state.history, local, value, proposal, accepted, trial.floor)

    give_up, failure = diagnosis.diagnose(history, local, z, proposal, trial.floor)
    unbounded = found.verified & verdict.unbounded_at_edge(local, z, face, trial.diagonal)
    broken = ~jnp.isfinite(value + face.slope.sum())
    endings = {
        Status.NON_FINITE: broken & (state.steps == 0),
        Status.STALLED: broken,  # a search ended here, though the start was sound
        Status.NO_MODE: unbounded | (new_value == -jnp.inf),
        Status.CONVERGED: found.verified & jnp.isfinite(new_value),
    }
    status = jnp.where(give_up, failure, Status.MAX_STEPS)
    for ending, happened in reversed(endings.items()):
        status = jnp.where(happened, ending, status)
    done = (status != Status.MAX_STEPS) | (state.steps + 1 >= goal.max_steps)
    x = jnp.where(accepted | found.verified, proposal.point, z)
    steps, gradient = state.steps + ~broken, trial.gradients[0]
    return State(x, z, None, status.astype(jnp.int8), steps, gradient, done, region, history, found.schedule)
