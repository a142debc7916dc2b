"""Dense algebra for one problem, written so that it vectorises across lanes when the matrices are tiny."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

_TINY_MATRIX = 16  # up to this size, a call to a matrix product costs more than its arithmetic
_LAPACK_SIZE = 128  # up to this size, LAPACK's own threads fight ours for longer than it computes


def dot(a: Array, b: Array) -> Array:
    """a @ b, where b is a vector."""
    return jnp.sum(a * b, -1) if b.size <= _TINY_MATRIX else a @ b


def gram(a: Array) -> Array:
    """a @ a.T"""
    return jnp.sum(a[:, None] * a[None], -1) if len(a) <= _TINY_MATRIX else a @ a.T


def norm(a: Array) -> Array:
    return jnp.sqrt(jnp.sum(a * a))


def choose(condition: Array, chosen: Any, other: Any) -> Any:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def invert_triangle(upper: Array) -> Array:
    return solve_triangular(upper, jnp.eye(len(upper), dtype=upper.dtype))


def inverse_root(matrix: Array) -> Array:
    """The upper-triangular W with W W' = inverse(matrix). It holds NaN unless the matrix is positive definite."""
    if len(matrix) > _LAPACK_SIZE:
        return invert_triangle(jnp.linalg.cholesky(matrix).T)
    return _eliminate(matrix)


@jax.custom_batching.custom_vmap
def _eliminate(matrix: Array) -> Array:
    return _eliminate_lanes(matrix[..., None])[..., 0]


@_eliminate.def_vmap
def _eliminate_batch(size: int, batched: Any, matrices: Array) -> tuple[Array, bool]:
    return jnp.moveaxis(_eliminate_lanes(jnp.moveaxis(matrices, 0, -1)), -1, 0), True


def _eliminate_lanes(table: Array) -> Array:
    """Symmetric elimination in place, with lanes last: rows already passed hold W, the rest the Schur complement."""
    size = len(table)
    row, column = jnp.arange(size)[:, None, None], jnp.arange(size)[None, :, None]

    def pivot(j: Array, table: Array) -> Array:
        multiples = lax.dynamic_index_in_dim(table, j, 0)
        multiples = multiples / lax.dynamic_index_in_dim(multiples, j, 1)
        updated = jnp.where(row == j, -multiples, table - lax.dynamic_index_in_dim(table, j, 1) * multiples)
        return jnp.where(column > j, updated, table)

    table = lax.fori_loop(0, size, pivot, table)
    pivots = jnp.sum(jnp.where(row == column, table, 0), 0)
    return jnp.where(row < column, table, (row == column).astype(table.dtype)) / jnp.sqrt(pivots)
