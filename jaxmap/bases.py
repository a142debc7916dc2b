"""Design matrices for `conjugate.ridge`. Each adds a last axis of basis functions to `x`, the constant first."""

from typing import Any

import numpy as np


def polynomial(x: Any, degree: int) -> np.ndarray:
    """1, x, ..., x^degree."""
    return np.asarray(x, float)[..., None] ** _orders("degree", degree)


def gaussian(x: Any, centres: Any, width: float) -> np.ndarray:
    """1, then exp(-(x - c)^2 / (2 width^2)) for each centre c."""
    if np.ndim(centres) != 1 or not np.all(np.greater(width, 0)):
        raise ValueError(f"gaussian needs a vector of centres and a positive width, not {centres!r} and {width!r}.")
    bumps = np.exp(-0.5 * ((np.asarray(x, float)[..., None] - centres) / width) ** 2)
    return np.insert(bumps, 0, 1.0, -1)


def fourier(x: Any, order: int, period: float = 2 * np.pi) -> np.ndarray:
    """1, then cos(2 pi k x / period) and sin(2 pi k x / period) for k = 1, ..., order."""
    if not 0 < period < np.inf:
        raise ValueError(f"period is {period!r}, but it must be positive.")
    angles = 2 * np.pi / period * np.asarray(x, float)[..., None] * _orders("order", order)[1:]
    waves = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(*angles.shape[:-1], 2 * order)
    return np.insert(waves, 0, 1.0, -1)


def _orders(name: str, highest: int) -> np.ndarray:
    if not isinstance(highest, int | np.integer) or highest < 0:
        raise ValueError(f"{name} is {highest!r}, but it must be a whole number, 0 or more.")
    return np.arange(highest + 1)
