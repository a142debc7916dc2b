"""One problem's data and fitted mean, with its band, along one axis."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.base.names import choices, look_up
from jaxmap.base.precision import FLOAT64, precision
from jaxmap.data.batch import Part, lone_batch
from jaxmap.jobs import entries_read
from jaxmap.result import Result
from jaxmap.results import uncertainty

_GRID = 200
LARGEST = 1e150  # that is drawn. Matplotlib overflows on the way to the limit of float64


class Curve(NamedTuple):
    x_name: str
    logarithmic: bool
    x: np.ndarray
    y: np.ndarray
    grid: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    off_the_scale: int = 0  # observations


def has_mean(result: Result) -> bool:
    return result.model is not None and result.model.family is not None


class Curves:
    def __init__(self, result: Result, x: str | None, predict: Callable[..., Any] | None, observed: Any) -> None:
        if result.batch is None:
            raise ValueError("A plot of fits needs the data, which a stored result does not hold.")
        if predict is None and not has_mean(result):
            raise ValueError("A plain log likelihood does not say what its mean is. Pass predict= and observed=.")
        family: Any = result.model and result.model.family
        self.result, self.batch, self.x, self.predict = result, result.batch, x, predict or family.predict
        self.observed = observed or (family.observed if family else "y")
        exposure = None if predict else family.exposure
        self.trials = 1 if exposure is None else exposure
        self.y_name = str(self.observed) if exposure is None else f"{self.observed} / trials"
        whole = self.batch.whole().form()
        if x is not None and x not in whole.examples:
            raise ValueError(f"x names {x!r}, which is not an entry of the data. {choices(x, whole.examples)}")
        self.reads = entries_read(self.batch, self.predict, result.layout.example(FLOAT64))
        if result.fingerprints is not None:
            result.fingerprints.require_unchanged([*self.reads, self.observed])

    def __call__(self, index: int) -> Curve:
        batch, ids = self.batch, range(index, index + 1)
        part = Part(batch, ids, int(batch.rows.lengths[index]) if batch.rows else 0)
        data = batch.shared | {name: rows[0] for name, rows in part.read(part.form().examples, ids).items()}
        with precision(FLOAT64):
            y = np.asarray(look_up(self.observed, None, data) / look_up(self.trials, None, data))
        if not y.size:
            return Curve("", False, *(np.zeros(0),) * 6)
        along = {name: data[name] for name in self.reads if data[name].shape == y.shape}
        name = self.x or max(along, key=lambda name: len(np.unique(along[name])), default=None)
        x = np.arange(y.size, dtype=float) if name is None else np.broadcast_to(data[name], y.shape).ravel()
        hidden = int(np.sum(np.fmax(np.abs(1.0 * x), np.abs(1.0 * y.ravel())) >= LARGEST))
        x, y = _drawable(x), _drawable(y)
        seen = x[~np.isnan(x)] if not np.isnan(x).all() else np.zeros(1)
        logarithmic = bool(
            name and seen.min() > 0 and seen.max() > 30 * seen.min() and np.median(seen) < 0.1 * seen.max()
        )
        grid, (mean, half) = x, self._mean(index, data, y.shape)

        # Between the data, if the mean is a function of x alone. It must agree with the mean at the data.
        others = [values for key, values in along.items() if key != name]
        if name in along and y.ndim == 1 and y.size < _GRID and all(np.all(v == v[0]) for v in others):
            with np.errstate(all="ignore"):
                between = (np.geomspace if logarithmic else np.linspace)(seen.min(), seen.max(), 2 * _GRID - y.size)
            fine = np.concatenate([x, between])
            try:
                filled = {key: np.full(len(fine), values[0]) for key, values in along.items()} | {name: fine}
                fine_mean, fine_half = self._mean(index, data | filled, fine.shape)
                if np.allclose(fine_mean[: y.size], mean, rtol=1e-9, atol=0):
                    grid, mean, half = fine, fine_mean, fine_half
            except (TypeError, ValueError, IndexError):  # the mean holds an array of the data's length
                pass
        order = np.argsort(grid, kind="stable")[:: 1 + len(grid) // (5 * _GRID)]
        mean, half = _drawable(mean[order]), _drawable(half[order])
        return Curve(
            name or "observation", logarithmic, x, y.ravel(), grid[order], mean, mean - half, mean + half, hidden
        )

    def _mean(self, index: int, data: dict[str, Any], shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The mean, and half the width of its band."""
        flat = jax.tree.map(lambda array: array[index : index + 1], self.result.flat)
        batch = lone_batch({name: data[name] for name in self.reads})
        found = uncertainty.derive(
            batch, self.result.layout, flat, lambda *given: jnp.broadcast_to(self.predict(*given), shape)
        )
        return found[0].ravel(), (found[1] * np.squeeze(uncertainty.quantile(flat, 0.95))).ravel()


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(1.0 * values) < LARGEST, values, np.nan)
