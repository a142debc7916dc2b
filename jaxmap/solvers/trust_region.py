"""The best step within a trust region, and how the region changes.

The region is |s|_D <= radius, where D follows the largest diagonal that the curvature has lately had. It
therefore does not depend on the parameters' units. A step solves (H + damping D) s = -g.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmap.solvers.active_set import Face
from jaxmap.solvers.curvature import Curvature, is_regular
from jaxmap.solvers.linalg import choose, dot, norm
from jaxmap.solvers.line_search import shrinkage

_MAX_FACTORISATIONS = 24
_MEMORY = 0.9  # the share of the old metric that survives a step


class Region(NamedTuple):
    metric: Array  # D; 0 where no curvature has been seen
    radius: Array  # 0 before the first step


class Proposal(NamedTuple):
    point: Array
    length: Array  # in the region's metric
    gain: Array  # as the quadratic model predicts
    decrement: Array  # the length of the full Newton step in the curvature's metric; inf if there is none
    full: Array  # whether this is that step
    whitener: Any  # W with W W' = inverse(H) over the coordinates that move, if so
    region: Region
    steepness: Array  # the gradient's size in the region's metric


class _Search(NamedTuple):
    damping: Array
    too_little: Array
    enough: Array
    moving: Array
    point: Array
    whitener: Array
    used: Array  # the damping behind `point`
    decrement: Array
    tries: Array
    done: Array


def empty_region(z: Array) -> Region:
    return Region(jnp.zeros_like(z), jnp.zeros((), z.dtype))


def propose(z: Array, face: Face, curvature: Curvature, region: Region, bold: Array, has_edges: bool) -> Proposal:
    """More and Sorensen's method, loosely converged. A full step with a decrement under `bold` ignores the region."""
    seen = jnp.maximum(_MEMORY * region.metric, jnp.where(face.free, jnp.abs(curvature.diagonal), 0))
    metric = jnp.where(seen > 0, seen, 1 / jnp.maximum(z * z, 1))
    scale = jnp.sqrt(metric)
    steepness = norm(face.slope / scale)
    reach = norm(jnp.where(face.free, scale * z, 0))
    first_radius = jnp.where(reach + steepness > 0, jnp.maximum(reach, steepness), 1)
    radius = jnp.where(region.radius > 0, region.radius, first_radius)
    least = curvature.least_damping

    def attempt(search: _Search) -> _Search:
        damping, moving = search.damping, search.moving if has_edges else face.free
        whitener = curvature.whitener(moving, damping * metric)
        pinned = jnp.where(moving, 0, search.point - z)
        slope = face.slope + curvature.times(pinned) if has_edges else face.slope
        whitened = dot(whitener.T, jnp.where(moving, slope, 0))
        step = -dot(whitener, whitened)
        length = norm(scale * step)
        regular = curvature.sound & is_regular(whitener, jnp.where(moving, curvature.diagonal, 0), least)
        solved = jnp.isfinite(length) & (regular | (damping > 0))
        decrement = jnp.where(search.tries > 0, search.decrement, jnp.where(solved, norm(whitened), jnp.inf))

        fits = solved & ((length <= 1.25 * radius) | ((damping == 0) & (decrement <= bold)))
        too_little, enough = jnp.where(fits, search.too_little, damping), jnp.where(fits, damping, search.enough)
        lowest = jnp.maximum(too_little, least)
        settled = fits & ((length >= 0.75 * radius) | (damping <= 1.5 * lowest))
        # Newton's method on 1/length, and else a bisection that tries the weakest damping early.
        guess = damping + (length / radius - 1) * (length / norm(dot(whitener.T, metric * step))) ** 2
        blind = jnp.where(damping == 0, jnp.maximum(0.1, steepness / radius), 8 * damping)
        middle = jnp.where(jnp.isfinite(enough), jnp.sqrt(lowest * enough), blind)
        following = jnp.where(solved & (guess > too_little) & (guess < enough), jnp.maximum(guess, least), middle)

        point = jnp.where(fits & moving, z + step, search.point)
        if has_edges:
            # A coordinate that would cross an edge is pinned there, and the others are solved for again.
            crossed = settled & moving & ((point < face.lower) | (point > face.upper))
            point, moving, again = jnp.clip(point, face.lower, face.upper), moving & ~crossed, crossed.any()
            following, too_little, enough = choose(again, (damping, 0.0, jnp.inf), (following, too_little, enough))
            settled &= ~again
        whitener, used = choose(fits, (whitener, damping), (search.whitener, search.used))
        done = settled | (search.tries >= _MAX_FACTORISATIONS) | ~jnp.isfinite(steepness)
        return _Search(following, too_little, enough, moving, point, whitener, used, decrement, search.tries + 1, done)

    zero, blank = jnp.zeros_like(radius), jnp.zeros((z.size, z.size), z.dtype)
    start = _Search(zero, zero, zero + jnp.inf, face.free, z, blank, zero + 1, zero, jnp.int32(0), jnp.array(False))
    search = lax.while_loop(lambda search: ~search.done, attempt, start)

    # At a saddle the gradient points nowhere, but W is longest along the direction of negative curvature.
    weights = jnp.sum(metric[:, None] * search.whitener**2, 0)
    escape = dot(search.whitener, (jnp.arange(z.size) == jnp.argmax(weights)) / jnp.sqrt(weights.max()))
    escape = escape * jnp.where(dot(escape, face.slope) > 0, -radius, radius)
    bend = dot(escape, curvature.times(escape))
    stuck = (search.used > 0) & (norm(scale * (search.point - z)) < 0.5 * radius) & (bend < -100 * least * radius**2)
    point = jnp.where(stuck, jnp.clip(search.point + escape, face.lower, face.upper), search.point)

    step = point - z
    gain = -dot(step, face.slope + 0.5 * curvature.times(step))
    full = (search.used == 0) & jnp.isfinite(search.decrement)
    region = Region(seen, radius)
    return Proposal(point, norm(scale * step), gain, search.decrement, full, search.whitener, region, steepness)


def resize(proposal: Proposal, fall: Array, slope: Array) -> tuple[Array, Region]:
    """Whether to accept a step by which the objective fell this far, and the next region."""
    metric, radius = proposal.region
    ratio = jnp.where(proposal.gain > 0, fall / proposal.gain, -1)
    length = jnp.where(proposal.length > 0, proposal.length, radius)
    smaller = jnp.minimum(length, radius) * jnp.where(ratio > 0, 0.5, shrinkage(fall, slope))
    radius = jnp.where(ratio > 0.75, jnp.maximum(radius, 2.5 * length), jnp.where(ratio > 0.25, radius, smaller))
    return ratio > 1e-3, Region(metric, jnp.maximum(radius, jnp.finfo(radius.dtype).tiny))
