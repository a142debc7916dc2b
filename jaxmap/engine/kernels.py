"""Compiling a program once, and calling it on host arrays of any length."""

import functools
import math
import threading
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxmap.objective.tracing import precision

_lookup = threading.Lock()


class Kernel:
    """`program(common, inputs, count)` on one device. It compiles on first use, and threads may share it.

    `inputs` gives the shape and type of one problem's arrays.
    """

    def __init__(self, program: Any, inputs: Any, dtype: np.dtype, device: Any) -> None:
        self.program, self.dtype, self.device = program, dtype, device
        capacity = program.sizes.capacity
        self.inputs = jax.tree.map(lambda a: jax.ShapeDtypeStruct((capacity, *a.shape), a.dtype), inputs)
        self._executable: Any = None
        self._local = threading.local()

    def __call__(self, common: Any, inputs: Any) -> Any:
        leaves, capacity = jax.tree.leaves(inputs), self.program.sizes.capacity
        with precision(self.dtype), jax.default_device(self.device):
            self._executable = self._executable or self._compile(common)
            pieces = [self._run(common, [a[i : i + capacity] for a in leaves]) for i in range(0, len(leaves[0]), capacity)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces) if len(pieces) > 1 else pieces[0]

    def _run(self, common: Any, leaves: list[np.ndarray]) -> Any:
        if not hasattr(self._local, "buffers"):
            self._local.buffers = jax.tree.map(_aligned_zeros, self.inputs)
        # One copy converts the type and pads the chunk. The CPU then reads the buffer where it lies.
        count = len(leaves[0])
        with np.errstate(over="ignore"):
            for buffer, values in zip(jax.tree.leaves(self._local.buffers), leaves, strict=True):
                buffer[:count] = values
        outputs = self._executable(common, self._local.buffers, np.int32(count))
        return jax.tree.map(lambda a: np.asarray(a)[:count], outputs)

    def _compile(self, common: Any) -> Any:
        arguments = (jax.tree.map(_describe, common), self.inputs, _describe(np.int32(0)))
        leaves, tree = jax.tree.flatten(arguments)
        with _lookup:
            slot = _slot(self.program, tree, tuple(leaves), self.dtype, self.device)
        with slot.lock:
            if slot.executable is None:
                lowered = jax.jit(lambda *given: self.program(*given)).lower(*arguments)
                slot.executable = lowered.compile(_compiler_options(self.device.platform))
            return slot.executable


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.executable: Any = None


@functools.lru_cache(maxsize=256)
def _slot(*key: Hashable) -> _Slot:
    return _Slot()


def _describe(value: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True))


def _aligned_zeros(like: jax.ShapeDtypeStruct) -> np.ndarray:
    size = math.prod(like.shape) * like.dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    offset = -raw.ctypes.data % 64
    return raw[offset : offset + size].view(like.dtype).reshape(like.shape)


@functools.cache
def _compiler_options(platform: str) -> dict[str, Any]:
    """The options that speed up the CPU, of those that this release of XLA knows."""
    import json
    import os
    wanted = json.loads(os.environ.get("OPTS", '{"xla_cpu_prefer_vector_width": 512}')) if platform == "cpu" else {}
    trivial = jax.jit(lambda x: x).lower(np.float32(0))
    for name in list(wanted):
        try:
            trivial.compile({name: wanted[name]})
        except jax.errors.JaxRuntimeError:
            del wanted[name]
    return wanted
