"""When to give up on a problem, and what its path says about why no mode can be verified.

On the way to an asymptote the gains vanish while the steps keep their length. At a flat point both vanish. Where a
scale collapses, the posterior narrows until the arithmetic can follow it no further.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.problem import Local
from jaxmap.solvers.linalg import choose
from jaxmap.solvers.trust_region import Proposal
from jaxmap.solvers.verdict import DEFAULT_TOLERANCE
from jaxmap.status import Status

_PATIENCE = 12
_DRIFTING = 4
_CRAWLING = 150  # steps with no gain that matters
_UNRESOLVED = 0.1  # standard deviations by which rounding moves the parameters of a collapsed posterior
_COLLAPSE_GAIN = 50  # in the log posterior. Each effect gains over 100 as its scale falls so far
_GENTLE = 1e3  # its slope, in the same units. A start far out on an exponential is as narrow, and much steeper


class History(NamedTuple):
    first_value: Array
    length: Array  # of the last step that gained something
    gain: Array
    drift: Array  # how many such steps in a row gained less, yet were no shorter
    quiet: Array  # steps with no measurable gain on offer since then
    mark: Array  # the value after the last gain that mattered
    crawl: Array  # steps since then


def empty_history(z: Array) -> History:
    zero = jnp.zeros((), z.dtype)
    return History(zero + jnp.nan, zero, zero, jnp.int32(0), jnp.int32(0), zero + jnp.inf, jnp.int32(0))


def is_at_rest(history: History) -> Array:
    return history.quiet >= 3


def record(history: History, local: Local, value: Array, proposal: Proposal, accepted: Array, floor: Array) -> History:
    first = jnp.where(jnp.isnan(history.first_value), value, history.first_value)
    eps, gain = jnp.finfo(value.dtype).eps, jnp.abs(proposal.gain)
    so_far = jnp.minimum(jnp.abs(first - value), local.dispersion)
    # The value's own size understates its rounding where terms cancel, as they do far out on an asymptote.
    blur = 4 * eps * jnp.abs(value) + floor**2 + jnp.where(history.drift >= _DRIFTING, eps, eps**2) * so_far
    measurable, clear = gain > blur, gain > 1e3 * blur + 1e5 * eps * so_far
    drifting = (proposal.length >= 0.85 * history.length) & (gain < history.gain)
    drift = jnp.where(clear, jnp.where(drifting, history.drift + 1, history.drift // 2), history.drift)
    # A gain matters in standard deviations or, for an objective that is too small to be in them, against its size.
    matters = history.mark - value > 1e-4 * jnp.minimum(local.dispersion, jnp.abs(value))
    mark, crawl = choose(matters, (value, 0), (history.mark, history.crawl + 1))
    moved = History(first, proposal.length, gain, drift, jnp.int32(0), mark, crawl)
    return choose(accepted & measurable, moved, History(first, *history[1:4], history.quiet + ~measurable, mark, crawl))


def diagnose(history: History, local: Local, z: Array, proposal: Proposal, floor: Array) -> tuple[Array, Array]:
    """Whether to give up, and with which status."""
    escaped = jnp.any(jnp.abs(z) > jnp.finfo(z.dtype).max ** 0.3) & (history.length > 0)
    stationary = proposal.steepness <= DEFAULT_TOLERANCE[z.dtype.name] * jnp.sqrt(local.dispersion)
    status = jnp.where(stationary, Status.NOT_IDENTIFIED, Status.STALLED)
    crawling = jnp.where(jnp.abs(history.mark) < local.dispersion, 3 * _CRAWLING, _CRAWLING)  # its scale is unknown
    give_up = escaped | (history.quiet >= _PATIENCE) | (history.crawl >= crawling)
    drifting = history.drift >= _DRIFTING
    deviation = jnp.sqrt(local.dispersion)
    unresolved = (floor > _UNRESOLVED * deviation) & ~stationary
    # Beside a bound at 0 rounding sets no limit, and the slope of a scale on that bound does not count.
    gained = history.first_value - history.mark > _COLLAPSE_GAIN * local.dispersion
    needle = jnp.any(proposal.region.metric > jnp.finfo(z.dtype).max ** 0.3) & (~stationary | gained)
    collapsed = (unresolved | needle) & (proposal.steepness < _GENTLE * deviation)
    # In a quadratic, either is only a direction that the arithmetic cannot resolve.
    endless = (drifting | collapsed) & (not local.problem.posterior.has_no_asymptote)
    return give_up, jnp.where(escaped | endless, Status.NO_MODE, status)
