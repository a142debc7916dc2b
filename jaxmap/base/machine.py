"""What this process may use."""

import contextlib
import os
from pathlib import Path

import psutil


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """Bytes, within the limit that a container may set."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
