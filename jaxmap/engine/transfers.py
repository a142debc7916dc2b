"""Getting a chunk's arrays to a device and back."""

import math
import queue
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np

from jaxmap.base.types import Device
from jaxmap.engine.sizing import rounded_up

_ALIGNMENT, _MOST_KEPT = 64, 2**25  # bytes
_spare_memory = queue.LifoQueue[np.ndarray]()


@contextmanager
def filled(arrays: list[np.ndarray], shapes: list[Any], lanes: int, *, aligned: bool) -> Iterator[list[np.ndarray]]:
    """The arrays in these types and lengths, with the last row repeated to the end of its tile.

    The CPU reads an `aligned` buffer where it lies. Their memory is reused, since fresh pages cost more than the copy.
    """
    ready = [not aligned and (a.shape, a.dtype) == (s.shape, s.dtype) for a, s in zip(arrays, shapes, strict=True)]
    sizes = [0 if done else math.prod(s.shape) * s.dtype.itemsize for s, done in zip(shapes, ready, strict=True)]
    starts = np.cumsum([0] + [rounded_up(size, _ALIGNMENT) for size in sizes]).tolist()
    memory = np.empty(0, np.uint8)
    with suppress(queue.Empty):
        memory = _spare_memory.get_nowait()
    if len(memory) < starts[-1] + _ALIGNMENT:
        memory = np.empty(starts[-1] + _ALIGNMENT, np.uint8)
    first, count, buffers = -memory.ctypes.data % _ALIGNMENT, len(arrays[0]), list(arrays)
    for index, (values, like) in enumerate(zip(arrays, shapes, strict=True)):
        if not ready[index]:
            buffer = buffers[index] = np.ndarray(like.shape, like.dtype, memory, first + starts[index])
            with np.errstate(over="ignore"):
                buffer[:count] = values
                buffer[count : rounded_up(count, lanes)] = values[-1]
    yield buffers
    if len(memory) <= _MOST_KEPT:
        _spare_memory.put(memory)


def to_device(arrays: Any, device: Device) -> Any:
    """It waits for the copy, so that the device never waits for it with other threads' chunks ready."""
    return jax.block_until_ready(
        jax.device_put(_pinned(arrays, device), jax.sharding.make_single_device_sharding(device))
    )


def to_host(arrays: Any, device: Device) -> Any:
    return jax.block_until_ready(_pinned(arrays, device))


def _pinned(arrays: Any, device: Device) -> Any:
    """A GPU copies ten times faster into the pool of page-locked memory than into a new NumPy array."""
    return jax.device_put(arrays, jax.sharding.make_single_device_sharding(device, memory_kind="pinned_host"))
