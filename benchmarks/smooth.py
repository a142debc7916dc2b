"""Batches of smooth, unconstrained problems, from plain functions on default settings."""

from functools import partial

import numpy as np

import jaxmap
from benchmarks import peers
from benchmarks.timing import modes_of, on_cpu, rate, scorer, seconds, show, tuned_rates
from benchmarks.workloads import WORKLOADS


def prepare(work, **options):
    model = jaxmap.Model(work.log_likelihood, work.log_prior, init=work.prior_mean)

    def run(count):
        data = {name: values[:count] for name, values in work.data.items()}
        return modes_of(jaxmap.fit_batch(model, data, shared=work.shared, **options))

    return run


def make(name, seed):
    """On an accelerator the batch is repeated, to fill the card."""
    work = WORKLOADS[name](np.random.default_rng(seed))
    if not on_cpu():
        work.data = {name: np.concatenate([values] * 16) for name, values in work.data.items()}
    return work


def compare(name, seed):
    """Returns the ratio to the fastest peer, plain or tuned, and jaxmap's share of right answers."""
    work = make(name, seed)
    score, run = scorer(work), prepare(work)
    print(f"{name}: {work.count:,} problems, first call {seconds(lambda: run(work.count), 1):.1f} s")
    ours, share = rate(run, work.count, score)
    show("jaxmap", ours, share)
    show("jaxmap in float32", *rate(lambda n: prepare(work, dtype="float32")(n).astype(float), work.count, score), ours)
    fastest, count = 0, max(work.count // 8, 256) if on_cpu() else work.count
    rivals = [peers.optimistix_bfgs, peers.optax_lbfgs, peers.jax_scipy_bfgs]
    for peer in rivals + [peers.optimistix_lm] * (work.residuals is not None):
        plain, tuned, right = tuned_rates(partial(peer, work), work.rows, count, score)
        show(f"{peer.__name__}, one vmap", plain, right, ours)
        show(f"{peer.__name__}, tuned", tuned, right, ours)
        fastest = max(fastest, tuned)
    show("SciPy loop", *rate(peers.scipy_loop(work), 64, score, 1), ours)
    return ours / fastest, share


def main(seed, names=WORKLOADS):
    ratios, shares = np.array([compare(name, seed) for name in names]).T
    mean = np.exp(np.log(ratios).mean())
    print(f"against the fastest: geometric mean {mean:.2f}x, worst {ratios.min():.2f}x, least right {shares.min():.2%}")
