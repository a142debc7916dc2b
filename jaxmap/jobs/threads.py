"""The threads that see each chunk through: they read it, wait for a device or a worker, and store its answers."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from tqdm.auto import tqdm

_MOST_THREADS = 4096
_GRACE = 2.0  # seconds for the chunks under way to finish and be kept, after an error or Ctrl-C


def run_tasks(tasks: Iterator[Callable[[], int]], total: int, width: Callable[[], int], progress: bool | None) -> None:
    """Run tasks that each return how many problems they did. Only `width()` of them exist at any time."""
    delay = 1.0 if progress is None else 0.0
    if progress is None:
        progress = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if total == 1 and not progress:
        for task in tasks:
            task()
        return
    pool, running = ThreadPoolExecutor(_MOST_THREADS, "jaxmap"), set[Future[int]]()
    try:
        with tqdm(total=total, unit=" fits", unit_scale=True, delay=delay, disable=not progress) as bar:

            def drain(room: Callable[[], int]) -> None:
                while len(running) >= room():
                    for future in wait(running, timeout=1, return_when=FIRST_COMPLETED).done:
                        running.remove(future)
                        bar.update(future.result())

            for task in tasks:
                running.add(pool.submit(task))
                drain(width)
            drain(lambda: 1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        wait(running, timeout=_GRACE)
