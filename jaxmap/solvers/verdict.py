"""The one test of whether a point is a mode.

A small Newton decrement alone accepts separated data, inflections, ridges and objectives scaled by 1e-6. So the
quadratic model must also hold at a *probe*: the end of the Newton step, moved a little further in a direction
that has a share in every whitened coordinate. There,

- the gradient is as forecast in each of those coordinates, so it is signal and not rounding (*response*);
- the Hessian times that direction is unchanged (*steadiness*), which also bounds the error in the standard errors;
- every edge that held a coordinate still does.

A coordinate on a bound is evaluated a margin inside it, and at the probe a few margins inside. So curvature that
vanishes on the bound itself, as a rate's does when its amplitude is 0, is not steady.

Both measures are relative, so no scale enters. A probe that is too short for rounding or too long for the
function's shape fails, and the next one is longer or shorter. Far out on an asymptote no length passes.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap.objective.problem import Local
from jaxmap.solvers.active_set import Face, on_edge, slopes
from jaxmap.solvers.curvature import Curvature
from jaxmap.solvers.linalg import diagonal_of, dot, norm, uneven_weights
from jaxmap.solvers.trust_region import Proposal

DEFAULT_TOLERANCE = {"float64": 1e-3, "float32": 1e-2}
STEADY = 0.03
_PROBE_MARGINS = 3  # inside a bound
_LEAST_LOAD = 0.25  # the share of an edge's load that must remain. Under 1 / _PROBE_MARGINS, as it is for log x
_MOST_LOAD = 1.5  # and the multiple to which it may grow
_LEAST_CURVATURE = 1e-6  # the share of such a load that a coordinate's own curvature must explain


class Schedule(NamedTuple):
    """When to probe, and how far. A failed probe says nothing about the step itself, so a plain step follows it."""

    promising: Array
    just_probed: Array
    reach: Array  # the shortest probe, in standard deviations


def first_schedule(z: Array) -> Schedule:
    return Schedule(jnp.array(True), jnp.array(False), jnp.asarray(1e-6 if z.dtype == jnp.float64 else 2e-3, z.dtype))


class Standard(NamedTuple):
    """What is asked of a mode, in the metric of the local curvature."""

    decrement: Array
    drift: Array
    floor: Array  # the decrement that rounding the parameters and the data can cause


def set_standard(local: Local, z: Array, diagonal: Array, tolerance: Array, at_rest: Array) -> Standard:
    """`diagonal` is 0 where held. A tolerance too fine for the arithmetic gives way once the steps are `at_rest`."""
    default = DEFAULT_TOLERANCE[z.dtype.name]
    of_parameters = jnp.finfo(z.dtype).eps * jnp.sum(jnp.abs(z) * jnp.sqrt(jnp.abs(diagonal)))
    floor = 4 * (of_parameters + np.sqrt(z.size).item() * local.rounding)
    decrement = jnp.where(at_rest, jnp.maximum(tolerance, default), tolerance) * jnp.sqrt(local.dispersion)
    if z.dtype == jnp.float64:
        decrement = jnp.maximum(decrement, floor)
    else:  # what float32 cannot resolve is left to float64
        decrement = jnp.where(floor <= 4 * default * jnp.sqrt(local.dispersion), decrement, -1)
    return Standard(decrement, jnp.where(at_rest, STEADY, jnp.clip(tolerance, default, STEADY)), floor)


def is_due(schedule: Schedule) -> Array:
    return schedule.promising & ~schedule.just_probed


class Probe(NamedTuple):
    """Where to evaluate the gradient, and the direction in which to differentiate it there."""

    point: Array
    length: Array  # past the end of the step, for each whitened coordinate; 0 on a plain step
    whitened_slope: Array
    whitened_direction: Array
    direction: Array
    pinned: Array | None = None  # added to that direction, but not to the point


def plan_probe(local: Local, face: Face, proposal: Proposal, standard: Standard, schedule: Schedule) -> Probe:
    whitener, size = proposal.whitener, face.slope.size
    whitened = dot(whitener.T, face.slope)
    # The weights' signs give the direction a share of the step.
    weights = uneven_weights(whitened)
    weights = jnp.where(diagonal_of(whitener) != 0, jnp.where(whitened < 0, -weights, weights), 0)
    direction = dot(whitener, weights)
    least = jnp.maximum(4 * standard.floor, schedule.reach * jnp.sqrt(local.dispersion))
    length = jnp.maximum(0.25 * proposal.decrement / np.sqrt(size).item(), least)
    probing = is_due(schedule) & proposal.full & (proposal.decrement <= standard.decrement)
    point = jnp.where(probing, probe_point(local, face, proposal.point + length * direction), proposal.point)
    return Probe(point, jnp.where(probing, length, 0), whitened, weights, direction)


def with_pinned(probe: Probe, face: Face, diagonal: Array) -> Probe:
    """An edge that bears no load may still stop a coordinate's step. That one's curvature must be steady too."""
    is_pinned = face.free & (probe.whitened_direction == 0) & (diagonal != 0) & (probe.length > 0)
    return probe._replace(pinned=jnp.where(is_pinned, 1 / jnp.sqrt(jnp.abs(diagonal)), 0))


def probe_point(local: Local, face: Face, intended: Array) -> Array:
    """Within the face, and further inside each bound that holds a coordinate."""
    problem, point = local.problem, jnp.clip(intended, face.lower, face.upper)
    if not problem.coordinates.bounded:
        return point
    lower, upper = problem.limits.lower, problem.limits.upper
    margin = jnp.where(point <= problem.lower, point - lower, jnp.where(point >= problem.upper, point - upper, 0))
    return jnp.where(face.pressure > 0, point + (_PROBE_MARGINS - 1) * margin, point)


class Verdict(NamedTuple):
    verified: Array
    quadratic: Array  # the model held, so it judges the step better than the values do
    schedule: Schedule


def judge(
    local: Local, z: Array, face: Face, curvature: Curvature, proposal: Proposal, standard: Standard,
    schedule: Schedule, probe: Probe, gradients: tuple[Array, Array], bend: Array,
) -> Verdict:  # fmt: skip
    """`gradients` are those at `z` and at the probe, where `bend` is the Hessian times the probe's direction."""
    problem, probing = local.problem, probe.length > 0

    def whiten(vector: Array) -> Array:
        return dot(proposal.whitener.T, jnp.where(probe.whitened_direction != 0, vector, 0))

    change = gradients[1] - gradients[0]
    if problem.has_edges:
        intended = proposal.point + probe.length * probe.direction
        displaced = probing & (on_edge(problem, probe.point) | ~face.free)
        change -= curvature.times(jnp.where(displaced, probe.point - intended, 0))
    surprise = whiten(change) + probe.whitened_slope - probe.length * probe.whitened_direction
    if probe.pinned is None:
        drift = jnp.abs(whiten(bend) - probe.whitened_direction)
    else:
        bend -= curvature.times(probe.pinned)
        of_pinned = jnp.where(probe.pinned != 0, probe.pinned * (bend - curvature.times(probe.direction)), 0)
        drift = jnp.abs(whiten(bend) - probe.whitened_direction) + jnp.abs(of_pinned)

    responds = jnp.all(jnp.abs(surprise) <= 0.25 * probe.length)
    steady = jnp.all(drift <= standard.drift)
    steady &= same_face(local, z, face, curvature.diagonal, proposal.point, probe.point, gradients[1])
    contracts = responds | (norm(surprise) <= 0.1 * norm(probe.whitened_slope))
    quadratic = proposal.full & jnp.all(drift <= STEADY) & contracts

    schedule = reschedule(schedule, local, proposal, probe.length, steady, jnp.all(drift <= 0.3), quadratic)
    return Verdict(probing & responds & steady, quadratic, schedule)


def same_face(
    local: Local, z: Array, face: Face, diagonal: Array, point: Array, probe: Array, gradient: Array
) -> Array:
    """Whether the step from `z` to `point` reached no new edge, and the old ones still bear their load at the probe.

    A load that grows with the margins is no load on the bound itself, and then curvature must hold the coordinate.
    """
    if not local.problem.has_edges:
        return jnp.array(True)
    pressure, landed = jnp.minimum(*slopes(local, z, gradient)), on_edge(local.problem, point) & (point != z)
    curved = jnp.abs(diagonal * (probe - z)) > _LEAST_CURVATURE * pressure
    bears = (pressure >= _LEAST_LOAD * face.pressure) & ((pressure <= _MOST_LOAD * face.pressure) | curved)
    return ~landed.any() & jnp.all((face.pressure == 0) | bears)


def reschedule(
    schedule: Schedule, local: Local, proposal: Proposal, length: Array, steady: Array, close: Array, quadratic: Array
) -> Schedule:
    """After a probe of this `length`, or a plain step. `close` says that the model held roughly."""
    probing, reach = length > 0, length / jnp.sqrt(local.dispersion)
    reach = jnp.where(probing, jnp.where(steady, 30 * reach, jnp.minimum(schedule.reach, 1e-3 * reach)), schedule.reach)
    promising = jnp.where(probing, close | (length > proposal.decrement), schedule.promising)
    return Schedule(jnp.where(proposal.full & ~probing, close, promising), probing & ~quadratic, reach)


def unbounded_at_edge(local: Local, z: Array, face: Face, diagonal: Array) -> Array:
    """Whether the density is infinite on an edge that holds the point, as x^(-1/2) is at 0."""
    problem = local.problem
    margin = jnp.where((z <= problem.lower) | (z >= problem.upper), problem.margin(z), 0)
    singular = ~(jnp.abs(diagonal) * margin < 0.1 * face.pressure) | (diagonal == 0) & (margin * face.pressure > 0.1)
    return jnp.any(singular & (margin * face.pressure > 1e-6 * local.dispersion))
