"""Each solver, closed-form ridge, EM, and one very large problem. All data are simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import minimize
from sklearn.linear_model import Ridge
from sklearn.mixture import GaussianMixture

import jaxmap
from benchmarks.smooth import make, prepare
from benchmarks.timing import rate, scorer, seconds, show
from benchmarks.workloads import FIRST


def solvers(seed):
    for name in sorted(FIRST, key=lambda name: name != "spot"):
        work, chosen = make(name, seed), {"jax_scipy_bfgs": "jax_scipy_bfgs"}
        if name == "spot":
            chosen |= {name: name for name in ("auto", "newton", "bfgs", "lbfgs", "cg", "anneal")}
            chosen["optax.adam(0.05)"] = optax.adam(0.05)
        count, score = min(work.count, 4096), scorer(work)
        print(f"{name}: {count:,} problems")
        for label, solver in chosen.items():
            show(label, *rate(prepare(work, solver=solver), count, score, 1))


def ridge(seed, count=1_000_000):
    design = jaxmap.bases.polynomial(np.linspace(-1, 1, 30), 7)
    y = np.random.default_rng(seed).normal(size=(count, 30))

    def closed_form():
        result = jaxmap.conjugate.ridge(design, y, noise_scale=1, prior_scale=2)
        return result.params["weights"], result.std_errors

    def by_sklearn():
        return Ridge(0.25, fit_intercept=False).fit(design, y.T).coef_

    print(f"ridge: {count:,}, 30 by 8; differing by {np.abs(closed_form()[0] - by_sklearn()).max():.0e}")
    ours = count / seconds(closed_form, 5)
    show("jaxmap, with errors and log densities", ours)
    show("scikit-learn's multi-output Ridge", count / seconds(by_sklearn, 5), None, ours)


def mixtures(seed, count=1000, rows=300):
    rng = np.random.default_rng(seed)
    second = rng.uniform(size=(count, rows)) < rng.uniform(0.3, 0.7, (count, 1))
    y = rng.normal(second * rng.uniform(3, 5, (count, 1)), np.where(second, rng.uniform(0.6, 1.4, (count, 1)), 1))
    model = jaxmap.mixtures.GaussianMixture(2, prior_strength=0)
    print(f"mixtures: {count:,} of 2 components, {rows} points each; right is within 0.01 of the top log likelihood")
    result = jaxmap.fit_batch(model, {"y": y})
    ours = count / seconds(lambda: jaxmap.fit_batch(model, {"y": y}))
    show("jaxmap", ours, result.converged.mean())
    for tolerance in (1e-3, 1e-6):  # its default, and one that gets there

        def loop(tolerance=tolerance):
            return [
                GaussianMixture(2, tol=tolerance, max_iter=2000, random_state=0).fit(row[:, None]) for row in y[:200]
            ]

        reached = np.array([rows * fitted.score(row[:, None]) for fitted, row in zip(loop(), y, strict=False)])
        right = np.mean(reached > result.log_likelihood[:200] - 0.01)
        show(f"scikit-learn loop, tol={tolerance:g}", 200 / seconds(loop, 1), right, ours)


def large(seed, size=100_000, rows=300_000, each=8):
    """Logistic regression on hashed features, some of which are far more common than others."""
    rng = np.random.default_rng(seed)
    index, x = (size * rng.uniform(size=(rows, each)) ** 3).astype(int), rng.normal(size=(rows, each))
    data = {"index": index, "x": x, "y": rng.logistic(size=rows) < np.sum(rng.normal(0, 0.5, size)[index] * x, 1)}

    def log_likelihood(w, data):
        logits = jnp.sum(w[data["index"]] * data["x"], 1)
        return data["y"] * logits - jnp.logaddexp(0, logits)

    model = jaxmap.Model(log_likelihood, lambda w, _: -0.5 * w**2, init=np.zeros(size))
    gradient, resident = jax.jit(jax.value_and_grad(model.negative_log_posterior)), jax.device_put(data)
    best = jaxmap.fit(model, data, tolerance=1e-6).log_posterior
    result = jaxmap.fit(model, data)

    def by_scipy():
        """Stopped at the very step at which it is within jaxmap's tolerance, 0.001 standard deviations."""

        def stop(intermediate_result):
            if intermediate_result.fun + best < 0.5e-6:
                raise StopIteration

        options = {"ftol": 0, "gtol": 0}
        return minimize(gradient, np.zeros(size), (resident,), "L-BFGS-B", jac=True, callback=stop, options=options)

    print(f"large: {size:,} parameters, {result.status.name}, {best - result.log_posterior:.0e} below the top")
    ours = 1 / seconds(lambda: jaxmap.fit(model, data), 2)
    show("jaxmap", ours)
    show("SciPy's L-BFGS-B with a jitted gradient", 1 / seconds(by_scipy, 1), None, ours)
