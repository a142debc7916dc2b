"""The priors and constraints that stand for those of NumPyro's which jaxmap lacks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap import priors
from jaxmap.constraints import Constraint, Shape
from jaxmap.numpyro_models.program import DRAWS


@dataclass(frozen=True, eq=False)
class SitePrior(priors.Prior):
    function: Callable[[Any, Any], Array]

    def log_density(self, x: Any, params: Any = None, data: Any = None) -> Array:
        return self.function(params, data)


@dataclass(frozen=True, eq=False)
class Draws(priors.Prior):
    """A prior that is known only by draws from it."""

    draws: Callable[[Any, Any], Array]

    def marginal(self, *arguments: np.ndarray) -> Any:
        return _Empirical(np.sort(arguments[0]))


@dataclass(frozen=True)
class _Empirical:
    draws: np.ndarray  # in order, along the last axis

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return np.mean(self.draws < x[..., None], -1)

    def ppf(self, share: np.ndarray) -> np.ndarray:
        places = np.minimum(share * DRAWS, DRAWS - 1).astype(int)
        return np.take_along_axis(self.draws, places[..., None], -1)[..., 0]


class Angle(Constraint):
    """Between -pi and pi, with no edge there: the coordinate goes on round the circle."""

    def to_value(self, z: Array) -> Array:
        return z - 2 * np.pi * jnp.round(z / (2 * np.pi))

    def to_box(self, value: Array) -> Array:
        return value

    def __repr__(self) -> str:
        return "circular"


@dataclass(frozen=True)
class Transformed(Constraint):
    """Any other support, such as a correlation matrix's, through NumPyro's own map. Its edge cannot be reached."""

    name: str
    transform: Any = field(compare=False)

    def box_shape(self, shape: Shape) -> Shape:
        return tuple(self.transform.inverse_shape(shape))

    def to_value(self, z: Array) -> Array:
        return self.transform(z)

    def to_box(self, value: Array) -> Array:
        return self.transform.inv(value)

    def bounds(self, shape: Shape, low: Any, high: Any) -> tuple[Any, Any]:
        return -np.inf, np.inf

    def value_bounds(self, shape: Shape, low: Any, high: Any) -> tuple[Any, Any]:
        from numpyro.distributions import constraints as theirs

        support = self.transform.codomain
        if support is theirs.corr_matrix:
            return -1.0, 1.0
        if support is theirs.positive_ordered_vector:
            return 0.0, high
        if support is theirs.corr_cholesky:
            return np.eye(shape[-1]) - 1, 1.0
        return (np.where(np.eye(shape[-1]), 0, -np.inf), high) if support is theirs.lower_cholesky else (low, high)

    def at_bound(self, on_bound: Array) -> Array:
        return jnp.zeros(self.transform.forward_shape(on_bound.shape), bool)

    def log_jacobian(self, z: Array, of_bounds: Array) -> Array:
        return jnp.sum(self.transform.log_abs_det_jacobian(z, self.transform(z)))

    def __repr__(self) -> str:
        return self.name
