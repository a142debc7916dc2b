"""Arrays of NumPy's that keep, or show, what the user has masked."""

from typing import Any

import numpy as np


def loaded(value: Any) -> np.ndarray:
    """In memory, with any mask. NumPy's own conversion drops that of a Dask array, and those in a list."""
    value = value.compute() if hasattr(value, "compute") else value
    if isinstance(value, list | tuple) and any(isinstance(item, list | tuple | np.ma.MaskedArray) for item in value):
        items = list(map(loaded, value))
        return np.ma.stack(items) if any(map(np.ma.is_masked, items)) else np.asarray(items)
    array = np.asanyarray(value)
    return array if np.ma.is_masked(array) else np.asarray(array)


def with_nan(array: np.ndarray) -> np.ndarray:
    """A plain array, with NaN for whatever is masked."""
    if not np.ma.is_masked(array):
        return array
    return np.ma.filled(array if array.dtype.kind == "f" else array.astype(float), np.nan)
