"""Handing chunks of problems to threads, each of which drives a core or a device."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
from tqdm.auto import tqdm

from jaxmap.data.batch import Ids
from jaxmap.engine.sizing import Sizes


def default_device() -> Any:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def thread_count(device: Any) -> int:
    """A thread for each core. On an accelerator two, so that one copies while the other computes."""
    return core_count() if device.platform == "cpu" else 2


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def split(ids: Ids, sizes: Sizes, threads: int) -> Iterator[Ids]:
    """Chunks of equal size that come out even over the threads, and are not so small that lanes stand idle."""
    rounds = math.ceil(len(ids) / (sizes.capacity * threads))
    size = max(math.ceil(len(ids) / max(1, rounds * threads)), min(sizes.capacity, 2 * sizes.lanes))
    return (ids[first : first + size] for first in range(0, len(ids), size))


def run_tasks(tasks: Iterator[Callable[[], int]], total: int, threads: int, progress: bool | None) -> None:
    """Run tasks that each return how many problems they fitted. Only a few exist at any time."""
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        delay = 1.0
    else:
        delay = 0.0
    if total == 1 and not progress:
        for task in tasks:
            task()
        return
    pool, running = ThreadPoolExecutor(threads, "jaxmap"), set[Future[int]]()
    try:
        with tqdm(total=total, unit=" fits", unit_scale=True, delay=delay, disable=not progress) as bar:

            def drain(most: int) -> None:
                while len(running) > most:
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        running.remove(future)
                        bar.update(future.result())

            for task in tasks:
                running.add(pool.submit(task))
                drain(2 * threads)
            drain(0)
    finally:
        pool.shutdown(cancel_futures=True)
