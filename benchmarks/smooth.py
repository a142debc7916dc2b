"""Batches of smooth, unconstrained problems, from plain functions on default settings."""

from functools import partial

import jax
import numpy as np

import jaxmap
from benchmarks import peers
from benchmarks.timing import modes_of, rate, scorer, seconds, show, tuned_rates
from benchmarks.workloads import WORKLOADS


def prepare(work, **options):
    model = jaxmap.Model(work.log_likelihood, work.log_prior, init=work.prior_mean)

    def run(count):
        data = {name: values[:count] for name, values in work.data.items()}
        return modes_of(jaxmap.fit_batch(model, data, shared=work.shared, **options))

    return run


def make(name, seed):
    return WORKLOADS[name](np.random.default_rng(seed))


def compare(name, seed):
    """Returns the ratio to the fastest peer, plain or tuned, and jaxmap's share of right answers."""
    work = make(name, seed)
    score, run = scorer(work), prepare(work)
    print(f"{name}: {work.count:,} problems, first call {seconds(lambda: run(work.count), 1):.1f} s")
    ours, share = rate(run, work.count, score)
    show("jaxmap", ours, share)
    fastest = 0
    for peer in peers.rivals(work):
        if peer is peers.optimistix_lm and name == "long_curve" and jax.__version_info__ < (0, 11):
            print("  optimistix_lm is left out, since it hangs on so many rows in jax 0.10")
            continue
        plain, tuned, right = tuned_rates(partial(peer, work), work.rows, max(work.count // 8, 256), score)
        show(f"{peer.__name__}, one vmap", plain, right, ours)
        show(f"{peer.__name__}, tuned", tuned, right, ours)
        fastest = max(fastest, tuned)
    return ours / fastest, share


def main(seed, names):
    ratios, shares = np.array([compare(name, seed) for name in names]).T
    mean = np.exp(np.log(ratios).mean())
    print(f"against the fastest: geometric mean {mean:.2f}x, worst {ratios.min():.2f}x, least right {shares.min():.2%}")


def scipy(seed):
    """What else people use, on `spot`. Both are far slower than the peers above."""
    work = make("spot", seed)
    score = scorer(work)
    ours, solve = (
        rate(prepare(work), work.count, score)[0],
        jax.jit(jax.vmap(partial(peers.jax_scipy_bfgs, work, tolerance=1e-5))),
    )
    show("jax.scipy BFGS, one vmap", *rate(lambda n: np.asarray(solve(*work.rows(0, n))), 1024, score, 1), ours)
    show("SciPy loop", *rate(peers.scipy_loop(work), 64, score, 1), ours)
