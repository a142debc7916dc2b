"""Empirical Bayes, and gradients through the mode. All data are simulated."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from statsmodels.regression.mixed_linear_model import MixedLM

import jaxmap
from benchmarks.smooth import make
from benchmarks.timing import seconds, show


def empirical_bayes(seed, count=20_000, rows=8):
    """A random intercept and a common slope."""
    rng = np.random.default_rng(seed)
    group, x = np.repeat(np.arange(count), rows), rng.normal(size=count * rows)
    table = {"group": group, "x": x, "y": rng.normal(rng.normal(2, 0.7, count)[group] + 0.5 * x, 1.5)}
    line = jaxmap.likelihoods.Normal(lambda u, data: u + data["slope"] * data["x"], scale="sigma")
    model = jaxmap.Model(line, jaxmap.priors.Normal("mu", "tau"), init=0.0)
    shared = {"mu": 0.0, "slope": 0.0, "sigma": 1.0, "tau": 1.0}
    learn = {"mu": None, "slope": None, "sigma": jaxmap.positive, "tau": jaxmap.positive}
    ours, result = learning("linear", model, table, learn, shared)
    start = time.perf_counter()
    mixed = MixedLM(table["y"], np.c_[np.ones_like(x), x], group).fit(reml=False)
    show("statsmodels' MixedLM", 1 / (time.perf_counter() - start), None, ours)
    print(f"  log evidence {result.log_evidence:.4f} by jaxmap, {mixed.llf:.4f} by MixedLM")

    risk = jaxmap.likelihoods.Bernoulli(lambda u, data: jax.nn.sigmoid(u + data["slope"] * data["x"]))
    learn.pop("sigma")
    learning("logistic", jaxmap.Model(risk, model.log_prior, init=0.0), table | {"y": table["y"] > 2}, learn, shared)


def learning(name, model, table, learn, shared):
    def run():
        return jaxmap.empirical_bayes(model, table, by="group", learn=learn, shared=shared)

    cold, warm, result = seconds(run, 1), seconds(run), run()
    plain = seconds(lambda: jaxmap.fit_groups(model, table, by="group", shared=shared), 4)
    print(
        f"empirical Bayes, {name}: {len(result.fit.groups):,} groups, nodes={result.quadrature}, {result.status.name}"
    )
    print(f"  first call {cold:.1f} s, then {warm:.2f} s: the cost of {warm / plain:.1f} plain fits of the batch")
    return 1 / warm, result


def gradients(seed, count=8192):
    """The gradient of a loss on the modes of `spot`, with respect to the prior's scales."""
    work = make("spot", seed)
    y = jnp.asarray(work.data["y"][:count])
    model = jaxmap.Model(work.log_likelihood, jaxmap.priors.Normal(work.prior_mean, "scale"), init=work.prior_mean)

    def by_jaxmap(data):
        return jaxmap.mode(model, data)

    def by_optimistix(data):
        solver, objective = optimistix.BFGS(1e-4, 1e-4), model.negative_log_posterior
        return optimistix.minimise(objective, solver, work.prior_mean, data, max_steps=1000, throw=False).value

    def timed(transform, solve, tile=None):
        def loss(scale, y):
            def one(row):
                return solve(work.shared | {"y": row, "scale": scale})

            return jnp.mean((jax.lax.map(one, y, batch_size=tile) if tile else jax.vmap(one)(y)) ** 2)

        run = jax.jit(transform(loss))
        return count / seconds(lambda: np.asarray(run(work.prior_scale, y)), 4), np.asarray(run(work.prior_scale, y))

    ours, slope = timed(jax.grad, by_jaxmap)
    print(f"gradients: {count:,} problems")
    show("grad of vmap of jaxmap.mode", ours)
    show("vmap of jaxmap.mode alone", timed(lambda loss: loss, by_jaxmap)[0], None, ours)
    for label, tile in (("one vmap", None), ("tiles of 32", 32)):
        theirs, other = timed(jax.grad, by_optimistix, tile)
        show(f"grad of Optimistix's BFGS, {label}", theirs, None, ours)
    print(f"  the gradient is {slope.round(5)} by jaxmap, and {other.round(5)} by Optimistix, whose failures count")
