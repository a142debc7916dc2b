"""Jobs that outgrow memory or one process. `out_of_core` needs Linux, and 9 GB of room in the temporary folder."""

import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxmap
from benchmarks.timing import seconds, show
from benchmarks.workloads import WORKLOADS

T = np.linspace(0, 3, 25)
DECAY = jaxmap.Model(lambda p, d: -200 * (d["y"] - p[0] * jnp.exp(-p[1] * T)) ** 2, init=np.array([1, 0.5]))


def out_of_core(seed, count=20_000_000):
    rng, tenth = np.random.default_rng(seed), count // 10
    with tempfile.TemporaryDirectory() as folder:
        y = np.lib.format.open_memmap(Path(folder) / "y.npy", "w+", float, (count, len(T)))
        for first in range(0, count, 100_000):
            a, k = rng.lognormal(0.3, 0.3, (2, 100_000, 1))
            y[first : first + 100_000] = rng.normal(a * np.exp(-k * T), 0.05)
        y.flush()
        loaded = np.array(y[:tenth])
        times = np.min([[_timed(loaded), _timed(loaded, folder), _timed(y[:tenth], folder)] for _ in range(3)], 0)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            whole, peak = pool.submit(_whole_job, folder).result()
    print(f"{count:,} problems from {y.nbytes / 1e9:.1f} GB: {whole:.1f} s, peak anonymous memory {peak / 1e9:.2f} GB")
    show("from the file, with a checkpoint", count / whole)
    for name, taken in zip(
        ["in memory", "in memory, with a checkpoint", "from the file, with a checkpoint"], times, strict=True
    ):
        show(f"a tenth {name}", tenth / taken, ours=count / whole)


def _timed(y, folder=None):
    with tempfile.TemporaryDirectory(dir=folder) as checkpoint:
        return seconds(lambda: jaxmap.fit_batch(DECAY, {"y": y}, checkpoint=folder and checkpoint), 1)


def _whole_job(folder):
    y, peak = np.load(Path(folder) / "y.npy", mmap_mode="r"), [0]

    def watch():
        while True:
            peak[0] = max(peak[0], int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024)
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    _timed(y[:10_000])
    return min(_timed(y, folder) for _ in range(2)), peak[0]


def cluster(seed):
    """Two one-core Dask workers beside this process's threads, on jobs of over a minute. Run it on two cores."""
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    for name in ("spot", "kalman"):
        work = WORKLOADS[name](np.random.default_rng(seed), 2**16)
        _rate(work, 1)
        threads = _rate(work, 1 + int(10 * _rate(work, 1) / work.count))
        repeats = 1 + int(50 * threads / work.count)
        with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as workers, Client(workers) as client:
            before = time.process_time()
            ours, chunks = _rate(work, repeats, executor=client), workers.scheduler.n_tasks
            cost, count = 1e3 * (time.process_time() - before) / chunks, repeats * work.count
        print(f"{name}: {count:,} problems in {chunks:,} chunks and {count / ours:.0f} s")
        print(f"  {cost:.1f} ms of processor time for each chunk, in the caller and the scheduler together")
        show("two Dask workers, compilation included", ours)
        show("threads", threads, ours=ours)


def _rate(work, repeats, **options):
    model = jaxmap.Model(work.log_likelihood, work.log_prior, init=work.prior_mean)
    data = {"y": np.broadcast_to(work.data["y"], (repeats, *work.data["y"].shape))}
    run = partial(jaxmap.fit_batch, model, data, shared=work.shared, batch_ndim=2, **options)
    return repeats * work.count / seconds(run, 1)
