"""A mask, read as a number of real rows for each problem."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmap.data.batch import Batch, Ids, Rows, take
from jaxmap.data.entries import as_flags

_MOST_READINGS = 16


def masked_batches(batch: Batch, mask: Any) -> Iterator[Batch]:
    """The ways to read a mask, the likeliest first.

    An entry holds rows if it leads with the mask's axes. A shared one may do so by chance, as when there are as
    many parameters as observations, so later readings leave some of those whole.
    """
    flags, axes = as_flags(mask, "mask"), len(batch.shape)
    shape = flags.shape[axes:]
    own = [name for name, array in batch.own.items() if array.shape[: flags.ndim] == flags.shape]
    if not shape or not own:
        shapes = ", ".join(f"{name!r} {array.shape}" for name, array in batch.own.items())
        raise ValueError(
            f"mask has shape {flags.shape}, but it needs a flag for each observation of each problem, so an entry of "
            f"data must lead with the same axes: {shapes}. To leave out whole problems, use where=."
        )
    if flags.all():
        yield batch
        return
    shared = [name for name, array in batch.shared.items() if array.shape[: len(shape)] == shape]
    subsets = (kept for size in range(len(shared), -1, -1) for kept in itertools.combinations(shared, size))
    for kept in itertools.islice(subsets, _MOST_READINGS):
        yield _with_rows(batch, flags, own, list(kept))


def _with_rows(batch: Batch, flags: np.ndarray, own: list[str], shared: list[str]) -> Batch:
    axes = len(batch.shape)
    width, depth = math.prod(flags.shape[axes:]), flags.ndim - axes
    lengths = flags.sum(tuple(range(axes, flags.ndim))).ravel()
    examples = {n: jax.ShapeDtypeStruct(batch.own[n].shape[flags.ndim :], batch.own[n].dtype) for n in own}
    examples |= {n: jax.ShapeDtypeStruct(batch.shared[n].shape[depth:], batch.shared[n].dtype) for n in shared}

    def places(ids: Ids, count: int) -> np.ndarray:
        real = take(flags, ids, batch.shape).reshape(len(ids), width)
        order = np.argsort(~real, axis=1, kind="stable")
        return np.take_along_axis(order, np.minimum(np.arange(count), real.sum(1, keepdims=True) - 1), 1)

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
