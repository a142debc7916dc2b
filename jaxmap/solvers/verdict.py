"""The one test of whether a point is a mode, and the diagnosis when no mode can be verified.

A small Newton decrement alone accepts separated data, inflections, ridges and objectives scaled by 1e-6. So the
full Newton step is taken and, at its end, the quadratic model must have held:

- the gradient fell as forecast (*contraction*);
- the Hessian is the same, along a direction that has a share in every whitened coordinate (*steadiness*);
- every edge that held a coordinate still does.

Both measures are relative, so no scale enters, and steadiness also bounds the error in the standard errors.
When the gradient is only rounding, it cannot contract. A step many times too long then tests the model instead.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap.objective.problem import Local
from jaxmap.solvers.active_set import Face, on_edge, slopes
from jaxmap.solvers.linalg import choose, dot, norm
from jaxmap.solvers.trust_region import Proposal
from jaxmap.status import Status

DEFAULT_TOLERANCE = {"float64": 1e-3, "float32": 1e-2}
_PATIENCE = 10  # steps with no measurable gain before giving up


def resolution(local: Local, z: Array, diagonal: Array) -> Array:
    """The decrement that rounding the parameters and the data can cause. `diagonal` is 0 where held."""
    of_parameters = jnp.finfo(z.dtype).eps * jnp.sum(jnp.abs(z) * jnp.sqrt(jnp.abs(diagonal)))
    return 4 * (of_parameters + np.sqrt(z.size).item() * local.rounding)


class Probe(NamedTuple):
    """Where to evaluate the gradient, and the direction in which to differentiate it there."""

    point: Array
    stretch: Array
    whitened_slope: Array
    whitened_direction: Array
    direction: Array


def plan_probe(z: Array, face: Face, proposal: Proposal, floor: Array, confirming: Array) -> Probe:
    whitener = proposal.whitener
    whitened = dot(whitener.T, face.slope)
    size = norm(whitened)
    stretch = jnp.where(confirming & (size > 0), jnp.maximum(30, 8 * floor / size), 1)
    stretched = jnp.clip(z - stretch * dot(whitener, whitened), face.lower, face.upper)
    # Uneven weights defeat symmetric cancellation, and their signs give the direction a share of the step.
    weights = (1 - 0.5 * (np.arange(z.size) * 0.618 % 1)).astype(z.dtype)
    weights = jnp.where(jnp.diag(whitener) != 0, jnp.where(whitened < 0, -weights, weights), 0)
    return Probe(jnp.where(confirming, stretched, proposal.point), stretch, whitened, weights, dot(whitener, weights))


class Verdict(NamedTuple):
    verified: Array
    quadratic: Array  # the model held, so slopes judge the step better than values
    steady: Array
    at_floor: Array  # the next step should be a stretched one


def judge(
    local: Local, z: Array, face: Face, proposal: Proposal, probe: Probe,
    gradients: tuple[Array, Array], bend: Array, floor: Array, tolerance: Array,
) -> Verdict:  # fmt: skip
    """`gradients` are those at `z` and at the probe's point, where `bend` is the Hessian times its direction."""
    problem, whitener, confirming = local.problem, proposal.whitener, probe.stretch > 1
    moving = jnp.diag(whitener) != 0
    change = dot(whitener.T, jnp.where(moving, gradients[1] - gradients[0], 0))
    contraction = norm(change / probe.stretch + probe.whitened_slope)
    contracted = contraction <= jnp.where(confirming, 0.5, 0.1) * norm(probe.whitened_slope)
    drift = jnp.abs(dot(whitener.T, jnp.where(moving, bend, 0)) - probe.whitened_direction)
    steady = proposal.full & jnp.all(drift <= 0.03)
    exact = jnp.all(drift <= jnp.where(confirming, 0.03, tolerance))

    same_face = jnp.array(True)
    if problem.has_edges:
        pressure = jnp.minimum(*slopes(local, probe.point, gradients[1]))
        landed = on_edge(problem, proposal.point) & (proposal.point != z)
        same_face = ~landed.any() & jnp.all((face.pressure == 0) | (pressure >= 0.5 * face.pressure))

    unit = jnp.sqrt(local.dispersion)
    loosest = jnp.maximum(tolerance, DEFAULT_TOLERANCE[z.dtype.name]) * unit
    if z.dtype == jnp.float32:  # what float32 cannot resolve is left to float64
        steady, floor = steady & (floor <= 4 * loosest), jnp.minimum(floor, loosest)
    near = proposal.decrement <= jnp.maximum(floor, jnp.where(confirming, loosest, tolerance * unit))
    at_floor = steady & (~contracted | (proposal.decrement <= floor)) & (proposal.decrement <= jnp.maximum(floor, loosest))
    verified = near & steady & exact & contracted & same_face
    return Verdict(verified, steady & contracted, steady, at_floor & same_face & ~confirming)


def unbounded_at_edge(local: Local, z: Array, face: Face, diagonal: Array) -> Array:
    """Whether the density is infinite on an edge that holds the point, as x^(-1/2) is at 0."""
    problem = local.problem
    margin = jnp.where((z <= problem.lower) | (z >= problem.upper), problem.margin(z), 0)
    singular = ~(jnp.abs(diagonal) * margin < 0.1 * face.pressure) | (diagonal == 0) & (margin * face.pressure > 0.1)
    return jnp.any(singular & (margin * face.pressure > 1e-6 * local.dispersion))


class History(NamedTuple):
    """What the path so far says about a problem that does not converge."""

    first_value: Array
    length: Array  # of the last step that gained something
    gain: Array
    drift: Array  # how many such steps in a row gained less, yet were no shorter
    quiet: Array  # steps since then


def empty_history(z: Array) -> History:
    zero = jnp.zeros((), z.dtype)
    return History(zero + jnp.nan, zero, zero, jnp.int32(0), jnp.int32(0))


def record(history: History, value: Array, proposal: Proposal, accepted: Array) -> History:
    first = jnp.where(jnp.isnan(history.first_value), value, history.first_value)
    eps = jnp.finfo(value.dtype).eps
    measurable = jnp.abs(proposal.gain) > 4 * eps * jnp.abs(value) + eps**2 * jnp.abs(first - value)
    drifting = (proposal.length >= 0.85 * history.length) & (proposal.gain < history.gain)
    drift = jnp.where(drifting, history.drift + 1, history.drift // 2)
    moved = History(first, proposal.length, proposal.gain, drift, jnp.int32(0))
    return choose(accepted & measurable, moved, history._replace(first_value=first, quiet=history.quiet + ~measurable))


def diagnose(history: History, local: Local, z: Array, proposal: Proposal, verdict: Verdict) -> tuple[Array, Array]:
    """Whether to give up on a point that is not verified, and with which status.

    On the way to an asymptote the gains vanish while the steps keep their length. At a flat point both vanish.
    """
    escaped = jnp.any(jnp.abs(z) > jnp.finfo(z.dtype).max ** 0.3) & (history.length > 0)
    stationary = proposal.steepness <= DEFAULT_TOLERANCE[z.dtype.name] * jnp.sqrt(local.dispersion)
    flat = jnp.where(stationary & ~verdict.steady, Status.NOT_IDENTIFIED, Status.STALLED)
    return escaped | (history.quiet >= _PATIENCE), jnp.where(escaped | (history.drift >= 4), Status.NO_MODE, flat)
