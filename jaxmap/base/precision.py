"""The state of JAX in this process and this thread."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

FLOAT64 = np.dtype("float64")
_forked = False  # from a process in which JAX had started


@contextmanager
def precision(dtype: np.dtype) -> Iterator[None]:
    """Compute in `dtype`, with TF32 off, in this thread only."""
    require_own_process()
    with jax.enable_x64(dtype == np.float64), jax.default_matmul_precision("highest"):
        yield


def require_own_process() -> None:
    """A forked child has XLA's thread pools without their threads, and would wait on them for ever."""
    if _forked:
        raise RuntimeError(
            "This process was forked from one that had started JAX, so a fit would hang. Start it from "
            'multiprocessing.get_context("spawn"), which an executor takes as mp_context=.'
        )


def _after_fork() -> None:
    """JAX shows that it has started only by refusing a new number of CPU devices."""
    global _forked
    devices = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    try:
        jax.config.update("jax_num_cpu_devices", devices + 1)
    except RuntimeError:
        _forked = True
    else:
        jax.config.update("jax_num_cpu_devices", devices)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
