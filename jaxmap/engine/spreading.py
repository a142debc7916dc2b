"""Starts that fill the ranges and the priors of the parameters, for `starts=n`.

Each start is a point of a scrambled Sobol sequence, with a share in (0, 1) for each element. An element goes to that
quantile of its prior, within its bounds, or to that share of its range. One with neither is jittered.
"""

from typing import Any

import jax
import numpy as np

from jaxmap.base.names import look_up
from jaxmap.base.precision import FLOAT64
from jaxmap.base.types import Data, Device
from jaxmap.data.batch import Form
from jaxmap.engine.evaluator import Evaluator
from jaxmap.objective.support import Support

_INSIDE = 1e-6  # of a share, so that no start lies on a bound or at infinity


def design(count: int, size: int, seed: int) -> np.ndarray:
    """The shares of so many starts."""
    from scipy.stats import qmc  # which is slow to import

    random = np.random.default_rng(seed)
    if size > qmc.Sobol.MAXDIM:
        points = qmc.LatinHypercube(size, seed=random).random(count)
    else:
        points = qmc.Sobol(size, seed=random).random_base2((count - 1).bit_length())[:count]
    return np.clip(points, _INSIDE, 1 - _INSIDE)


class Spreader:
    """For the problems of one part. Their bounds and the priors' arguments may depend on their data."""

    def __init__(self, support: Support, form: Form) -> None:
        self.support = support
        self.names = [name for name in support.maps if support.is_spread(name)]

        def settings(point: Any, data: Data) -> dict[str, Any]:
            params = support.layout.unflatten(point)

            def of(name: str) -> Any:
                prior = support.start_priors.get(name)
                arguments = [look_up(value, params, data) for value in prior.arguments().values()] if prior else []
                return support.value_bounds(name, data), arguments

            return {name: of(name) for name in self.names}

        self.evaluator = Evaluator(settings, jax.ShapeDtypeStruct((support.layout.size,), FLOAT64), form)

    def __call__(
        self, shares: np.ndarray, points: np.ndarray, data: dict[str, np.ndarray], device: Device
    ) -> np.ndarray:
        """`points`, a row for each problem, with the elements that can be spread at these `shares`."""
        layout, settings = self.support.layout, self.evaluator(points, data, len(points), device)
        leaves = dict(zip(layout.shapes, layout.split(points), strict=True))
        for name, own in zip(layout.shapes, layout.split(shares), strict=True):
            if name in self.names:
                with np.errstate(all="ignore"):
                    spread = self._spread(name, own, *settings[name])
                leaves[name] = np.where(np.isfinite(spread), spread, leaves[name])
        spread = np.hstack([values.reshape(len(points), -1) for values in leaves.values()])
        return np.where(self.support.is_fixed, points, spread)

    def _spread(self, name: str, shares: np.ndarray, ends: Any, arguments: list[np.ndarray]) -> np.ndarray:
        (low, high), prior, joint = ends, self.support.start_priors.get(name), self.support.maps[name]
        values = low + shares * (high - low)
        if prior is not None and (law := prior.marginal(*(_aligned(a, low.ndim) for a in arguments))) is not None:
            values = np.clip(law.ppf(law.cdf(low) + shares * (law.cdf(high) - law.cdf(low))), low, high)
        return joint.spread(shares, values)


def _aligned(argument: np.ndarray, axes: int) -> np.ndarray:
    """After the problems' axis, its own line up with the end of the parameter's."""
    return np.expand_dims(argument, tuple(range(1, 1 + max(0, axes - argument.ndim))))
