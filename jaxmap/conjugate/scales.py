"""The noise and prior scales of a ridge regression that maximise its exact evidence.

Along the design's singular vectors the targets z_i are independent, with variances s_e^2 (1 + d_i^2 / lambda). Given
lambda = s_e^2 / s_w^2, the rest is in closed form, so a search over lambda alone finds the global maximum.
"""

from typing import Any

import numpy as np

_GRID = np.concatenate([np.arange(-60.0, -24, 2), np.arange(-24.0, 24.1, 1)])  # log(lambda / largest d^2)


def learn_scales(
    r: np.ndarray, projected: np.ndarray, left_over: np.ndarray, count: int, noise: Any, prior: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Fill in the scales that are `None`. `r`, `projected` and `left_over` come from the design's QR."""
    vectors, singular, _ = np.linalg.svd(r, full_matrices=False)
    squares, powers = np.einsum("...ij,...i->...j", vectors, projected) ** 2, singular**2
    if prior is not None and np.isinf(prior).any():  # the restricted likelihood, which has a closed form
        if not np.isinf(prior).all():
            raise ValueError("To learn noise_scale, prior_scale must be infinite for every problem or for none.")
        return np.sqrt(left_over / max(count - r.shape[-1], 0)), prior
    largest = np.where(powers[..., 0] > 0, powers[..., 0], 1)

    def at(place: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Minus twice the log evidence, up to a constant, and the two variances."""
        ratio = largest * np.exp(place)
        gains = powers / ratio[..., None]
        misfit = left_over + np.einsum("...i,...i->...", squares, 1 / (1 + gains))
        variance = noise**2 if noise is not None else misfit / count if prior is None else ratio * prior**2
        return misfit / variance + count * np.log(variance) + np.log1p(gains).sum(-1), variance, variance / ratio

    # With the prior scale given, lambda follows the noise, and the grid must reach that of the whole targets.
    origin = np.zeros(())
    if prior is not None:
        origin = np.maximum(np.log((left_over + squares.sum(-1)) / (count * prior**2 * largest)) - 20, 0)
    place, lowest = np.full(left_over.shape, _GRID[-1]), np.full(left_over.shape, np.inf)
    for candidate in _GRID[::-1]:
        value = at(origin + candidate)[0]
        place, lowest = np.where(value < lowest - 1e-9, origin + candidate, place), np.fmin(value, lowest)
    nothing = (place == _GRID[-1]) & (prior is None)  # the evidence is highest with every weight at zero

    width = 1.0
    for _ in range(12):  # parabolas through ever closer points
        below, here, above = (at(place + shift)[0] for shift in (-width, 0, width))
        bend = below - 2 * here + above
        place = place + np.clip(np.where(bend > 1e-11, 0.5 * width * (below - above) / bend, 0), -width, width)
        width *= 0.55
    _, variance, prior_variance = at(place)
    return np.sqrt(variance), np.where(nothing, 0, np.sqrt(prior_variance)) if prior is None else prior
