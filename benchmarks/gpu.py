"""The GPU tests and benchmarks, and their table: python -m benchmarks.gpu [--output FILE.md] [NAME ...]

Batches are repeated until they fill the card. Peers are tuned as on the CPU, with threads to overlap their copies.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxmap
from benchmarks import peers
from benchmarks.timing import TOLERANCES, modes_of, scorer, seconds
from benchmarks.workloads import FIRST, WORKLOADS, gpufit

TESTS = ["tests/test_engine.py", "tests/test_hard_cases.py", "-k", "gpu or apple or straggler or padding"]
THREADS, DATA_BYTES, MOST_PROBLEMS = 8, 2**31, 2**22


def ceilings():
    """Bytes a second from the host's memory to the card, and float64 operations a second, as measured."""
    blocks, matrix = [np.ones(2**23) for _ in range(4 * THREADS)], jax.random.normal(jax.random.key(0), (4096, 4096))
    with ThreadPoolExecutor(THREADS) as pool:
        copying = seconds(lambda: list(pool.map(lambda block: jax.device_put(block).block_until_ready().size, blocks)))
    return sum(block.nbytes for block in blocks) / copying, 2 * 4096**3 / seconds(
        lambda: (matrix @ matrix).block_until_ready(), 5
    )


def floor(objective, start, data, result, limits):
    """Seconds for one problem: the slower of its bytes over the link, and its gradients and two Hessians."""

    def operations(function):
        return jax.jit(function).lower(start, data).compile().cost_analysis().get("flops", 0)

    with jax.default_device(jax.devices("cpu")[0]):
        work = result.steps.mean() * operations(jax.grad(objective)) + 2 * operations(jax.hessian(objective))
    moved = max(sum(a.nbytes for a in data.values()), sum(a[0].nbytes for a in jax.tree.leaves(result.flat)))
    return max(moved / limits[0], work / limits[1])


def compile_peers(work, pool):
    """Each peer under one `vmap`, for each size of chunk."""

    def compiled(peer, size):
        return jax.jit(jax.vmap(partial(peer, work), (0, 0, None))).lower(*work.rows(0, size), 1.0).compile()

    sizes = work.count // 128, work.count // 16
    return {(peer.__name__, size): pool.submit(compiled, peer, size) for peer in peers.rivals(work) for size in sizes}


def fastest_peer(work, programs, score):
    rates, tolerances = {}, {}
    with ThreadPoolExecutor(THREADS) as pool:
        for (name, size), solve in programs.items():

            def part(first, tolerance, size=size, solve=solve):
                return np.asarray(solve.result()(*work.rows(first, first + size), tolerance))

            if name not in tolerances:
                tolerances[name] = next((t for t in TOLERANCES if score(part(0, float(t))) >= 0.99), TOLERANCES[-1])
            run, firsts = partial(part, tolerance=float(tolerances[name])), range(0, 4 * size, size)
            share = score(run(0))
            rates[name, size] = share * 4 * size / seconds(lambda: np.concatenate(list(pool.map(run, firsts))), 2)  # noqa: B023
    best = max(rates, key=rates.get)
    return best[0], rates[best]


def _on_the_cpu(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return function(*arguments)


def filled(name):
    work = WORKLOADS[name](np.random.default_rng(0))
    most = min(DATA_BYTES / sum(a.nbytes for a in work.data.values()), MOST_PROBLEMS / work.count)
    work.data = {key: np.concatenate([a] * 2 ** int(np.log2(most))) for key, a in work.data.items()}
    return work


def fitting(work):
    model = jaxmap.Model(work.log_likelihood, work.log_prior, init=work.prior_mean)
    return partial(jaxmap.fit_batch, model, work.data, shared=work.shared)


def spots(limits):
    log_likelihood, data, shared, starts = gpufit(np.random.default_rng(0), 2**20)
    y, starts = np.tile(data["y"], (16, 1)), np.tile(starts, (16, 1))
    model = jaxmap.Model(log_likelihood, init=starts[0])
    run = partial(jaxmap.fit_batch, model, {"y": y}, shared=shared, init=starts, dtype="float32")
    result, exact = (
        run(),
        jaxmap.fit_batch(model, {"y": y[:2048]}, shared=shared, init=starts[:2048], devices=jax.devices("cpu")),
    )
    share = np.mean(np.all(np.abs(modes_of(result)[:2048] - exact.params) < 0.01 * exact.std_errors, 1))
    each = seconds(run) / len(y)
    least = floor(lambda p, d: -jnp.sum(log_likelihood(p, d | shared)), starts[0], {"y": y[0]}, result, limits)
    return f"| Gpufit's recipe, float32 | {len(y):,} | {share / each:,.0f} | {share:.2%} | | | {each / least:.1f} |"


def table(names):
    limits, works = ceilings(), {name: filled(name) for name in names}
    ceiling = f"{limits[0] / 1e9:.0f} GB/s from the host, {limits[1] / 1e12:.0f} TFLOP/s"
    yield f"{jax.devices()[0].device_kind}, jax {jax.__version__}: {ceiling}\n"
    yield "| workload | problems | fits a second | right | fastest peer | multiple of it | time over the floor |"
    yield "|---" * 7 + "|"
    yield spots(limits)
    with ThreadPoolExecutor(12) as pool:  # everything is compiled before anything is timed
        results = {name: pool.submit(fitting(work)) for name, work in works.items()}
        programs = {name: compile_peers(work, pool) for name, work in works.items()}
    ratios = []
    for name, work in works.items():
        score, result = partial(_on_the_cpu, scorer(work, min(2048, work.count // 128))), results[name].result()
        share, each = score(modes_of(result)), seconds(fitting(work)) / work.count
        peer, theirs = fastest_peer(work, programs[name], score)
        least = floor(work.objective, *jax.tree.map(lambda a: a[0], work.rows(0, 1)), result, limits)
        ratios.append(share / each / theirs)
        ours = f"| `{name}` | {work.count:,} | {share / each:,.0f} | {share:.2%} |"
        yield f"{ours} `{peer}` | {ratios[-1]:.1f} | {each / least:.1f} |"
    yield f"| geometric mean | | | | | **{np.exp(np.log(ratios).mean()):.1f}** | |"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FIRST), metavar="NAME", help=", ".join(WORKLOADS))
    parser.add_argument("--output", type=Path, default=Path("gpu.md"))
    parser.add_argument("--no-tests", action="store_true")
    arguments = parser.parse_args()
    if not arguments.no_tests:
        sharing = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "8", *TESTS], env=sharing, check=True)
    jax.config.update("jax_enable_x64", True)
    if jax.default_backend() == "cpu":
        sys.exit('JAX sees no GPU. Install it with pip install ".[cuda]".')
    with arguments.output.open("w", encoding="utf-8") as file:
        for line in table(arguments.names):
            print(line, flush=True)
            print(line, file=file, flush=True)


if __name__ == "__main__":
    main()
