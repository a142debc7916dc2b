"""A Cholesky factorisation that JAX can differentiate, and that fuses with its surroundings when it is tiny."""

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

_UNROLLED = 4


def inverse_cholesky(matrix: Array) -> Array:
    """The lower-triangular V with V'V = inverse(matrix), over the last two axes. NaN unless positive definite."""
    size = matrix.shape[-1]
    if size > _UNROLLED:
        return solve_triangular(jnp.linalg.cholesky(matrix), jnp.broadcast_to(jnp.eye(size), matrix.shape), lower=True)
    # Gram-Schmidt on the unit vectors, in the inner product that the matrix defines.
    rows: list[Array] = []
    for index, unit in enumerate(jnp.eye(size, dtype=matrix.dtype)):
        shares = [jnp.sum(row * matrix[..., index], -1, keepdims=True) for row in rows]
        length = jnp.sqrt(matrix[..., index, index, None] - sum(share**2 for share in shares))
        rows.append((unit - sum(share * row for share, row in zip(shares, rows, strict=True))) / length)
    return jnp.stack(rows, -2)


def log_diagonal(matrix: Array) -> Array:
    """The log determinant of a triangular matrix."""
    return sum((jnp.log(matrix[..., i, i]) for i in range(matrix.shape[-1])), jnp.zeros(()))
