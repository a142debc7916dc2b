"""Quadratic models of the objective: the exact Hessian or the Fisher information, as a matrix or as its root."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmap.objective.problem import Local
from jaxmap.solvers.active_set import Face, find_face
from jaxmap.solvers.linalg import diagonal_of, dot, gram, inverse_root, invert_triangle

_ABOVE_ROUNDING = 1e-13  # of a float64 Hessian's diagonal
_NO_CURVATURE = 1e-150  # stands in for 0, so that a root can be inverted


class Matrix(NamedTuple):
    """The curvature H itself. It is cheap, and loses as many digits as H is ill-conditioned."""

    matrix: Array
    diagonal: Array
    sound: Array  # false if this is not the curvature that was asked for
    least_damping: float  # H counts as singular within this share of its diagonal

    def times(self, vector: Array) -> Array:
        return dot(self.matrix, vector)

    def whitener(self, moving: Array, damping: Array) -> Array:
        """W with W W' = inverse(H + diag(damping)) over the moving coordinates, or NaN if that is not definite."""
        matrix = jnp.where(moving[:, None] & moving, self.matrix, 0) + jnp.diag(jnp.where(moving, damping, 1))
        return inverse_root(matrix) * moving


class Root(NamedTuple):
    """R with R'R = H, found without forming H, which loses half as many digits."""

    root: Array
    diagonal: Array
    sound: Array
    least_damping: float

    def times(self, vector: Array) -> Array:
        return (self.root @ vector) @ self.root

    def whitener(self, moving: Array, damping: Array) -> Array:
        return invert_triangle(_stacked_root(self.root, moving, damping)) * moving[:, None] * moving


def _stacked_root(rows: Array, moving: Array, damping: Array) -> Array:
    stack = jnp.concatenate([jnp.where(moving, rows, 0), jnp.diag(jnp.sqrt(jnp.where(moving, damping, 1)))])
    return jnp.linalg.qr(stack, mode="r")


Curvature = Matrix | Root


def is_regular(whitener: Array, diagonal: Array, least_damping: float) -> Array:
    """Whether no variance is inflated, by correlation with the others, beyond what the arithmetic resolves."""
    return jnp.all(jnp.sum(whitener**2, -1) * jnp.abs(diagonal) * least_damping < 1)


def quadratic_model(
    local: Local, z: Array, *, exact: bool, by_qr: bool, wary: bool = False
) -> tuple[Array, Array, Face, Curvature]:
    """The smooth value and gradient, the face, and the Hessian: exact, or the Fisher information plus the prior's."""
    problem, derivatives = local.problem, local.problem.derivatives
    least = 1e-4 if z.dtype == jnp.float32 else 1e-22 if by_qr else 1e-10 if wary else 1e-13
    least = max(least, 1e-7) if problem.posterior.numerical else least
    if exact and not (by_qr and problem.posterior.fisher):
        value, gradient, matrix = derivatives.hessian(local.smooth, z)
    else:
        value, gradient = derivatives.gradient(local.smooth, z)
        columns, prior = problem.fisher_root(z), derivatives.hessian(local.penalty, z)[2]
        matrix = gram(columns) + prior
    face = find_face(local, z, gradient, diagonal_of(matrix))
    if not by_qr:
        finite = jnp.isfinite(matrix)
        sound = jnp.all(finite | ~(face.free[:, None] & face.free))
        matrix = jnp.where(finite, matrix, 0)
        return value, gradient, face, Matrix(matrix, diagonal_of(matrix), sound, least)

    # In a basis that roughly whitens it, the curvature is near the identity and safe to form.
    both_free = face.free[:, None] & face.free
    if problem.posterior.fisher:
        columns = jnp.where(face.free[:, None], columns, 0)
        diagonal = jnp.sum(columns**2, -1) + jnp.where(face.free, jnp.maximum(diagonal_of(prior), 0), 0)
        padding = jnp.where(diagonal > 0, jnp.maximum(diagonal_of(prior), 1e-30 * diagonal), _NO_CURVATURE)
        root = _stacked_root(columns.T, face.free, padding)
    else:
        diagonal = jnp.where(face.free, jnp.abs(diagonal_of(matrix)), 0)
        root = damped_root(jnp.where(both_free, matrix, jnp.diag(~face.free)))
    basis = invert_triangle(root).T * both_free
    if exact:
        whitened = jnp.where(face.free, derivatives.hessian(local.smooth, z, basis)[2], 0) @ basis.T
    else:
        whitened = gram(basis @ columns) + basis @ jnp.where(both_free, prior, 0) @ basis.T
    correction = jnp.linalg.cholesky(whitened + jnp.diag(~face.free)).T
    sound = jnp.isfinite(correction.sum()) & is_regular(basis.T, diagonal, least)
    return value, gradient, face, Root(jnp.where(sound, correction @ root, root), diagonal, sound, least)


def damped_root(matrix: Array) -> Array:
    """The upper Cholesky factor of a matrix that rounding may have left singular or, failing that, of its diagonal."""
    diagonal = jnp.maximum(jnp.abs(diagonal_of(matrix)), _NO_CURVATURE)
    root = jnp.linalg.cholesky(matrix + jnp.diag(_ABOVE_ROUNDING * diagonal)).T
    return jnp.where(jnp.isfinite(root.sum()), root, jnp.diag(jnp.sqrt(diagonal)))
