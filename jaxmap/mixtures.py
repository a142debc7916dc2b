"""A Gaussian mixture with conjugate priors, fitted by EM."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from jaxmap import constraints
from jaxmap.base.matrices import inverse_cholesky, log_diagonal
from jaxmap.base.names import look_up
from jaxmap.base.types import Data, Params
from jaxmap.model import Model
from jaxmap.solvers import EM


class GaussianMixture(Model):
    """A model of `data[observed]`, of shape (n,) or (n, d), with `weights`, `means` (K, d) and `covariances` (K, d, d).

    The priors follow the data's own mean m and variances v, so they do not depend on the units:

        weights ~ Dirichlet(2),   covariance ~ InverseWishart(d + 2, diag(v) / K^(2/d)),   mean ~ N(m, 100 covariance).

    They keep every weight above 0 and every covariance above diag(v) / (K^(2/d) (n + 2d + 4)), so no component
    collapses onto a point. Their log density, which is not normalised, is multiplied by `prior_strength`.
    With 0 the fit is maximum likelihood, which has no such guard.
    """

    def __init__(self, components: int, *, observed: str = "y", prior_strength: float = 1.0) -> None:
        if not isinstance(components, int | np.integer) or components < 2:
            raise ValueError(f"components is {components!r}, but it must be a whole number, 2 or more.")
        if not 0 <= prior_strength < math.inf:
            raise ValueError(f"prior_strength is {prior_strength!r}, but it must be 0 or more.")
        self.components, self.observed, self.prior_strength = components, observed, prior_strength
        limits = {"weights": constraints.simplex, "covariances": constraints.positive_definite}
        super().__init__(self._log_likelihood, self._log_prior, init=self._init, constraints=limits)
        self.solver = EM(self.responsibilities, self._maximise)

    def responsibilities(self, params: Params, data: Data) -> Array:
        """The probability that each observation came from each component, in shape (K, n)."""
        return jax.nn.softmax(self._log_joint(params, data), 0)

    def _points(self, data: Any) -> Array:
        """Shape (d, n): with the rows last, the arithmetic vectorises."""
        y = look_up(self.observed, None, data)
        if y.ndim not in (1, 2):
            raise ValueError(f"{self.observed!r} has shape {y.shape} for one problem, but it needs (n,) or (n, d).")
        return y[None] if y.ndim == 1 else y.T

    def _prior(self, points: Array) -> tuple[Array, Array, int]:
        """The centre, the diagonal of the scale matrix, and the power of each determinant."""
        size = len(points)
        return points.mean(1), points.var(1) / self.components ** (2 / size), 2 * size + 4

    def _log_joint(self, params: Params, data: Data) -> Array:
        points, roots = self._points(data), inverse_cholesky(params["covariances"])
        size = len(points)
        offsets = [points[j] - params["means"][:, j, None] for j in range(size)]
        squares = sum(sum(roots[:, i, j, None] * offsets[j] for j in range(i + 1)) ** 2 for i in range(size))
        heights = jnp.log(params["weights"]) + log_diagonal(roots) - 0.5 * size * math.log(2 * math.pi)
        return heights[:, None] - 0.5 * squares

    def _log_likelihood(self, params: Params, data: Data) -> Array:
        return jax.nn.logsumexp(self._log_joint(params, data), 0)

    def _log_prior(self, params: Params, data: Data) -> Any:
        if not self.prior_strength:
            return 0.0
        (centre, scale, power), roots = self._prior(self._points(data)), inverse_cholesky(params["covariances"])
        squares = jnp.sum(roots**2 * scale) + 0.01 * jnp.sum(
            jnp.sum(roots * (params["means"] - centre)[:, None], -1) ** 2
        )
        return self.prior_strength * (jnp.sum(jnp.log(params["weights"]) + power * log_diagonal(roots)) - 0.5 * squares)

    def _maximise(self, shares: Array, data: Any) -> dict[str, Array]:
        points, strength = self._points(data), self.prior_strength
        (centre, scale, power), counts, pull = self._prior(points), shares.sum(1), 0.01 * strength
        means = (jnp.sum(shares[:, None] * points, -1) + pull * centre) / (counts[:, None] + pull)
        offsets, shifts = points - means[..., None], means - centre
        scatter = jnp.sum(shares[:, None, None] * offsets[:, None] * offsets[:, :, None], -1)
        scatter += strength * jnp.diag(scale) + pull * shifts[:, None] * shifts[..., None]
        return {
            "weights": (counts + strength) / jnp.sum(counts + strength),
            "means": means,
            "covariances": scatter / (counts + strength * power)[:, None, None],
        }

    def _init(self, data: Any) -> dict[str, Array]:
        """Equal components, spread along the first principal axis of the standardised data."""
        points, count = self._points(data), self.components
        (centre, scale, _), spread = self._prior(points), points.std(1)
        standard = (points - centre[:, None]) / spread[:, None]
        correlation, axis = jnp.mean(standard[:, None] * standard, -1), 1 / (1 + jnp.arange(len(points)))
        for _ in range(4):
            correlation = correlation @ correlation / len(points)
        axis = correlation @ axis
        places = ndtri((np.arange(count) + 0.5) / count)[:, None]
        return {
            "weights": jnp.full(count, 1 / count),
            "means": centre + places * spread * axis / jnp.abs(axis).max(),
            "covariances": jnp.broadcast_to(jnp.diag(scale), (count, len(points), len(points))),
        }
