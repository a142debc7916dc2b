"""Compiling a program once, and calling it on host arrays of any length."""

import functools
import threading
import weakref
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmap import xla
from jaxmap.engine.callbacks import CALLBACKS, in_words
from jaxmap.engine.lapack import ROUTINES, in_small_batches
from jaxmap.engine.sizing import Sizes
from jaxmap.engine.transfers import filled, to_device, to_host
from jaxmap.graphs import primitives, replace_everywhere, replay
from jaxmap.objective.tracing import precision

_lookup = threading.Lock()


class Kernel:
    """`program(common, inputs, count)` on one device. It compiles on first use, and threads may share it.

    `inputs` gives the shape and type of one problem's arrays.
    """

    def __init__(self, program: Any, inputs: Any, dtype: np.dtype, device: Any) -> None:
        self.program, self.inputs, self.dtype, self.device = program, inputs, dtype, device
        self._slots = weakref.WeakValueDictionary[Sizes, _Slot]()  # weak, so that the cache can drop them

    def __call__(self, common: Any, inputs: Any) -> Any:
        """If the device runs out of memory, this call and all later ones go on with half the lanes."""
        while True:
            program = self.program
            try:
                return self._run_all(program, common, jax.tree.leaves(inputs))
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                if program.sizes.capacity == 1:
                    raise MemoryError(f"A single problem does not fit in the memory of {self.device}.") from error
                self.program = replace(program, sizes=program.sizes.halved())

    def shapes(self, sizes: Sizes) -> Any:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((sizes.capacity, *a.shape), a.dtype), self.inputs)

    def _run_all(self, program: Any, common: Any, leaves: list[np.ndarray]) -> Any:
        sizes = program.sizes
        with precision(self.dtype), jax.default_device(self.device):
            slot = self._slots[sizes] = self._slots.get(sizes) or self._compiled(program, common)
            pieces = [
                self._run(slot.executable, sizes, common, [a[i : i + sizes.capacity] for a in leaves])
                for i in range(0, len(leaves[0]), sizes.capacity)
            ]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces) if len(pieces) > 1 else pieces[0]

    def _run(self, executable: Any, sizes: Sizes, common: Any, leaves: list[np.ndarray]) -> Any:
        count, (shapes, tree) = len(leaves[0]), jax.tree.flatten(self.shapes(sizes))
        with filled(leaves, shapes, sizes.lanes, aligned=sizes.on_cpu) as buffers:
            given = buffers if sizes.on_cpu else to_device(buffers, self.device)
            outputs = executable(common, jax.tree.unflatten(tree, given), np.int32(count))
            return jax.tree.map(
                lambda a: np.asarray(a)[:count], outputs if sizes.on_cpu else to_host(outputs, self.device)
            )

    def _compiled(self, program: Any, common: Any) -> "_Slot":
        place = jax.sharding.make_single_device_sharding(self.device)
        arguments = jax.tree.map(lambda a: _describe(a, place), (common, self.shapes(program.sizes), np.int32(0)))
        leaves, tree = jax.tree.flatten(arguments)
        with _lookup:
            slot = _slot(program, tree, tuple(leaves), self.dtype)
        with slot.lock:
            if slot.executable is None:
                slot.executable = _compile(program, arguments, self.device.platform)
        return slot


def _compile(program: Any, arguments: Any, platform: str) -> Any:
    traced = jax.jit(lambda *given: program(*given)).trace(*arguments)
    closed = replace_everywhere(traced.jaxpr, CALLBACKS, in_words)
    closed = replace_everywhere(closed, ROUTINES, in_small_batches) if platform == "cpu" else closed
    if closed is not traced.jaxpr:
        tree = jax.tree.structure(traced.out_info)

        def mended(*given: Any) -> Any:
            return jax.tree.unflatten(tree, replay(closed.jaxpr, closed.consts, jax.tree.leaves(given)))

        traced = jax.jit(mended).trace(*arguments)
    brief = program.sizes.capacity == 1 and sum(a.size for a in jax.tree.leaves(arguments)) < 10_000
    return traced.lower().compile(xla.compiler_options(platform, primitives(closed), brief=brief))


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.executable: Any = None


# A program holds up to a thousand memory maps or so, and Linux kills a process that has 65,530.
@functools.lru_cache(maxsize=32)
def _slot(*key: Hashable) -> _Slot:
    return _Slot()


def _describe(value: Any, place: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(value.shape, dtype, sharding=place)
