"""A mask, read as a number of real rows for each problem."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmap.data.batch import Batch, Ids, Rows, as_index, take
from jaxmap.data.entries import as_flags
from jaxmap.data.stored import StoredArray, is_stored

_MOST_READINGS = 16
_FLAGS_AT_ONCE = 2**22


def masked_batches(batch: Batch, mask: Any) -> Iterator[Batch]:
    """The ways to read a mask, the likeliest first.

    An entry holds rows if it leads with the mask's axes. A shared one may do so by chance, as when there are as
    many parameters as observations, so later readings leave some of those whole.
    """
    axes = len(batch.shape)
    flags = StoredArray(mask, axes) if is_stored(mask) else np.asarray(mask)
    shape = flags.shape[axes:]
    own = [name for name, array in batch.own.items() if array.shape[: flags.ndim] == flags.shape]
    if not shape or not own:
        shapes = ", ".join(f"{name!r} {array.shape}" for name, array in batch.own.items())
        raise ValueError(
            f"mask has shape {flags.shape}, but it needs a flag for each observation of each problem, so an entry of "
            f"data must lead with the same axes: {shapes}. To leave out whole problems, use where=."
        )
    width, lengths = math.prod(shape), np.empty(batch.count, np.int64)

    def real(ids: Ids) -> np.ndarray:
        return as_flags(take(flags, ids, batch.shape), "mask").reshape(len(ids), width)

    step = max(1, _FLAGS_AT_ONCE // max(width, 1))
    for first in range(0, batch.count, step):
        lengths[first : first + step] = real(range(batch.count)[first : first + step]).sum(1)
    if np.all(lengths == width):
        yield batch
        return
    shared = [name for name, array in batch.shared.items() if array.shape[: len(shape)] == shape]
    subsets = (kept for size in range(len(shared), -1, -1) for kept in itertools.combinations(shared, size))
    for kept in itertools.islice(subsets, _MOST_READINGS):
        yield _with_rows(batch, shape, real, lengths, own, list(kept))


def _with_rows(
    batch: Batch, shape: tuple[int, ...], real: Callable[[Ids], np.ndarray], lengths: np.ndarray, own: list[str],
    shared: list[str],
) -> Batch:  # fmt: skip
    """`shape` is that of one problem's mask, and `real` gives some problems' masks, flattened."""
    width, depth = math.prod(shape), len(batch.shape) + len(shape)
    examples = {n: jax.ShapeDtypeStruct(batch.own[n].shape[depth:], batch.own[n].dtype) for n in own}
    examples |= {n: jax.ShapeDtypeStruct(batch.shared[n].shape[len(shape) :], batch.shared[n].dtype) for n in shared}

    def places(ids: Ids, count: int) -> np.ndarray:
        order = np.argsort(~real(ids), axis=1, kind="stable")
        return np.take_along_axis(order, np.minimum(np.arange(count), lengths[as_index(ids), None] - 1), 1)

    def read(name: str, ids: Ids, places: np.ndarray) -> np.ndarray:
        if name in shared:
            return batch.shared[name].reshape(width, *examples[name].shape)[places]
        values = take(batch.own[name], ids, batch.shape).reshape(len(ids), width, *examples[name].shape)
        return values[np.arange(len(ids))[:, None], places]

    return replace(
        batch,
        own={name: array for name, array in batch.own.items() if name not in own},
        shared={name: array for name, array in batch.shared.items() if name not in shared},
        rows=Rows(lengths, width, examples, places, read, masked=True),
    )
