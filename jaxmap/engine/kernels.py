"""Compiling a program once, and calling it on host arrays of any length."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmap.base.precision import precision
from jaxmap.base.types import Device
from jaxmap.compiler import xla
from jaxmap.compiler.routes import TuningFault
from jaxmap.engine.sizing import Sizes
from jaxmap.engine.transfers import filled, to_device, to_host

# Given a call's outputs and readout, it raises `TuningFault` or says whether it could judge them.
Check = Callable[[Any, Any], bool]
_BRIEF_ELEMENTS = 10_000  # a lone problem with fewer is over long before it has compiled
_lookup = threading.Lock()


class Kernel:
    """`program(common, inputs, count)` on one device. It compiles on first use, and threads may share it.

    `inputs` gives the shape and type of one problem's arrays. The program returns its outputs and a readout, which
    is read only to check or audit it. Both have a row for each problem.
    """

    def __init__(self, program: Any, inputs: Any, dtype: np.dtype, device: Device) -> None:
        self.program, self.inputs, self.dtype, self.device = program, inputs, dtype, device
        self._slots = weakref.WeakValueDictionary[Sizes, _Slot]()  # weak, so that the cache can drop them

    def __call__(self, common: Any, inputs: Any, check: Check | None) -> Any:
        """The outputs. Until the program has passed a `check`, each call's outputs wait for one."""
        return self._checked(common, inputs, check, with_readout=False)[0]

    def with_readout(self, common: Any, inputs: Any, check: Check | None = None) -> tuple[Any, Any]:
        """The outputs and the readout."""
        return self._checked(common, inputs, check, with_readout=True)

    def _checked(self, common: Any, inputs: Any, check: Check | None, with_readout: bool) -> tuple[Any, Any]:
        slot, found = self._call(common, inputs, lambda slot: with_readout or (bool(check) and not slot.checked))
        if check and not slot.checked:
            with slot.checking:
                if not slot.checked and slot.fault is None:
                    try:
                        slot.checked = check(*found)
                    except TuningFault as fault:
                        slot.fault = str(fault)
            slot.require_sound()
        return found

    def _call(self, common: Any, inputs: Any, with_readout: Callable[["_Slot"], bool]) -> tuple["_Slot", Any]:
        """If the device runs out of memory, this call and all later ones go on with half the lanes."""
        while True:
            program = self.program
            try:
                with precision(self.dtype), jax.default_device(self.device):
                    slot = self._slots.get(program.sizes) or self._compiled(program, common)
                    self._slots[program.sizes] = slot
                    slot.require_sound()
                    return slot, self._run_all(slot.executable, program.sizes, common, inputs, with_readout(slot))
            except jax.errors.JaxRuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                if program.sizes.capacity == 1:
                    raise MemoryError(f"A single problem does not fit in the memory of {self.device}.") from error
                self.program = replace(program, sizes=program.sizes.halved())

    def shapes(self, sizes: Sizes) -> Any:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((sizes.capacity, *a.shape), a.dtype), self.inputs)

    def _run_all(self, executable: Any, sizes: Sizes, common: Any, inputs: Any, with_readout: bool) -> Any:
        leaves, (shapes, tree) = jax.tree.leaves(inputs), jax.tree.flatten(self.shapes(sizes))

        def run(rows: list[np.ndarray]) -> Any:
            count = len(rows[0])
            with filled(rows, shapes, sizes.lanes, aligned=sizes.on_cpu) as buffers:
                given = buffers if sizes.on_cpu else to_device(buffers, self.device)
                outputs, readout = executable(common, jax.tree.unflatten(tree, given), np.int32(count))
                wanted = outputs, readout if with_readout else None
                wanted = wanted if sizes.on_cpu else to_host(wanted, self.device)
                return jax.tree.map(lambda a: np.asarray(a)[:count], wanted)

        pieces = [run([a[i : i + sizes.capacity] for a in leaves]) for i in range(0, len(leaves[0]), sizes.capacity)]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *pieces) if len(pieces) > 1 else pieces[0]

    def _compiled(self, program: Any, common: Any) -> "_Slot":
        place = jax.sharding.make_single_device_sharding(self.device)
        arguments = jax.tree.map(lambda a: _describe(a, place), (common, self.shapes(program.sizes), np.int32(0)))
        leaves, tree = jax.tree.flatten(arguments)
        with _lookup:
            slot = _slot(program, tree, tuple(leaves), self.dtype)
        with slot.compiling:
            if slot.executable is None and slot.fault is None:
                plain = program.sizes.plain
                brief = program.sizes.capacity == 1 and sum(a.size for a in leaves) < _BRIEF_ELEMENTS
                try:
                    slot.executable = xla.compiled(program, arguments, self.device.platform, plain=plain, brief=brief)
                except Exception as error:  # if the model is to blame, the plain route raises it again
                    if plain or _is_out_of_memory(error):
                        raise
                    slot.fault = str(TuningFault.of(error))
        return slot


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)


class _Slot:
    """A compiled program, and what is known of it. A fault is remembered, so that it is found only once."""

    def __init__(self) -> None:
        self.compiling, self.checking = threading.Lock(), threading.Lock()
        self.executable: Any = None
        self.checked = False
        self.fault: str | None = None

    def require_sound(self) -> None:
        if self.fault is not None:
            raise TuningFault(self.fault)


# A program holds up to a thousand memory maps or so, and Linux kills a process that has 65,530.
@functools.lru_cache(maxsize=32)
def _slot(*key: Hashable) -> _Slot:
    return _Slot()


def _describe(value: Any, place: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(value.shape, dtype, sharding=place)
