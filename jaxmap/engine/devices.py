"""The devices of this process."""

import queue
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmap.base.machine import core_count
from jaxmap.base.types import Device

_THREADS_PER_ACCELERATOR = 8  # while one's chunk is computed, the others' are read, copied and stored


def default_devices() -> list[Device]:
    """All the local ones, unless `jax.default_device` names one."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen) if chosen is None or isinstance(chosen, str) else [chosen]


def thread_devices(devices: Sequence[Device]) -> list[Device]:
    """A device for each thread. CPU devices share the cores."""
    cpus, others = ([d for d in devices if (d.platform == "cpu") == wanted] for wanted in (True, False))
    cores = [cpus[index % len(cpus)] for index in range(max(core_count(), len(cpus)))] if cpus else []
    return others * _THREADS_PER_ACCELERATOR + cores


class LocalWorkers:
    """Runs work in the calling thread, on whichever device has been free the longest."""

    remote = False

    def __init__(self, fitters: Sequence[Any], devices: Sequence[Device]) -> None:
        self.fitters, self._thread_devices, self._free = fitters, thread_devices(devices), queue.SimpleQueue[Any]()
        for device in self._thread_devices:
            self._free.put(device)

    def width(self) -> int:
        """How many chunks should be under way at once."""
        return len(self._thread_devices)

    def run(self, work: Callable[..., Any], part: int, chunk: Any, *arguments: Any) -> Any:
        """`work(fitter, chunk, device, *arguments)`, with the fitter of that part."""
        device = self._free.get()
        try:
            return work(self.fitters[part], chunk, device, *arguments)
        finally:
            self._free.put(device)

    def cancel(self) -> None:
        """Compiled code cannot be interrupted."""
