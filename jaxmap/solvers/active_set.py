"""Which coordinates may move. A bound, and the kink of a Laplace prior, hold a coordinate that presses on them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.problem import Local, Problem


class Face(NamedTuple):
    """The box around a point within which the objective is smooth."""

    free: Array
    slope: Array  # the gradient, with the kinks' terms; 0 where not free
    pressure: Array  # the Lagrange multiplier of a coordinate that an edge holds, and otherwise 0
    lower: Array
    upper: Array


def on_edge(problem: Problem, z: Array) -> Array:
    if not problem.has_edges:
        return jnp.zeros(z.shape, bool)
    return (z <= problem.lower) | (z >= problem.upper) | ((z == problem.limits.centre) & (problem.limits.weight > 0))


def slopes(local: Local, z: Array, gradient: Array) -> tuple[Array, Array]:
    """How fast the objective rises as each coordinate goes up, and as it goes down."""
    problem = local.problem
    weight, centre = local.dispersion * problem.limits.weight, problem.limits.centre
    up = jnp.where(z >= problem.upper, jnp.inf, gradient + jnp.where(z >= centre, weight, -weight))
    down = jnp.where(z <= problem.lower, jnp.inf, jnp.where(z <= centre, weight, -weight) - gradient)
    return up, down


def find_face(local: Local, z: Array, gradient: Array, diagonal: Array) -> Face:
    """`diagonal` is that of the curvature, and sets the size of a multiplier that is only rounding."""
    problem = local.problem
    if not problem.has_edges:
        return Face(jnp.ones(z.shape, bool), gradient, jnp.zeros_like(z), problem.lower, problem.upper)
    edge, (up, down) = on_edge(problem, z), slopes(local, z, gradient)
    root = jnp.sqrt(jnp.abs(diagonal))
    rounding = 64 * jnp.finfo(z.dtype).eps * root * jnp.sum(jnp.where(edge, 0, root * jnp.abs(z)))
    # An edge that bears no load must not hide a flat direction, so its coordinate counts as free.
    held = edge & (jnp.minimum(up, down) > jnp.where(jnp.isfinite(rounding), rounding, 0))
    free = ~held & ~problem.coordinates.redundant(z)
    rises = up < down
    kink, centre = problem.limits.weight > 0, problem.limits.centre
    above = (z > centre) | ((z == centre) & rises)
    return Face(
        free,
        jnp.where(free, jnp.where(rises, up, -down), 0),
        jnp.where(held, jnp.minimum(up, down), 0),
        jnp.where(kink & above, jnp.maximum(problem.lower, centre), problem.lower),
        jnp.where(kink & ~above, jnp.minimum(problem.upper, centre), problem.upper),
    )
