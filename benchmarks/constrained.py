"""Active bounds, the lasso, and what a constraint costs when it is not active. The data are simulated."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import nnls
from sklearn.linear_model import Lasso

import jaxmap
from benchmarks import peers
from benchmarks.smooth import make, prepare
from benchmarks.timing import RIGHT, modes_of, rate, scorer, show, tuned_rates

COUNT, ROWS, COLUMNS, PENALTY = 16384, 48, 8, 6.0


def regressions(name, seed, model, shrink, loop_name, solve_one):
    """Unit-noise regressions on correlated columns, half of whose true coefficients are zero."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(COUNT, ROWS, COLUMNS)) + rng.normal(size=(COUNT, ROWS, 1))
    y = rng.normal(np.einsum("bnd,bd->bn", x, rng.exponential(size=(COUNT, COLUMNS)) * (np.arange(COLUMNS) % 2)))

    def rows(first, last):
        return np.zeros((last - first, COLUMNS)), {"x": x[first:last], "y": y[first:last]}

    exact = np.asarray(jax.vmap(lambda *row: peers.fista(shrink, *row, 1e-9))(*rows(0, 2048)))

    def score(modes):
        count = min(2048, len(modes))
        return np.mean(
            np.linalg.norm(np.einsum("bnd,bd->bn", x[:count], modes[:count] - exact[:count]), axis=1) < RIGHT
        )

    print(f"{name}: {COUNT:,} problems, {np.mean(exact == 0):.0%} of coefficients at zero")
    ours, share = rate(lambda count: modes_of(jaxmap.fit_batch(model, rows(0, count)[1])), COUNT, score)
    show("jaxmap", ours, share)
    show("FISTA on the Gram matrix, tuned", *tuned_rates(partial(peers.fista, shrink), rows, COUNT, score)[1:], ours)
    show(loop_name, *rate(lambda count: np.array([solve_one(x[i], y[i]) for i in range(count)]), 512, score), ours)


def squares(b, data):
    return -0.5 * (data["y"] - data["x"] @ b) ** 2


def bounded(seed):
    model = jaxmap.Model(squares, init=np.ones(COLUMNS), constraints=jaxmap.positive)
    regressions(
        "bounded", seed, model, lambda b, step: jnp.maximum(b, 0), "SciPy nnls loop", lambda x, y: nnls(x, y)[0]
    )


def lasso(seed):
    def shrink(b, step):
        return jnp.sign(b) * jnp.maximum(jnp.abs(b) - step * PENALTY, 0)

    def by_sklearn(x, y):
        return Lasso(PENALTY / ROWS, fit_intercept=False, tol=1e-5).fit(x, y).coef_

    model = jaxmap.Model(squares, jaxmap.priors.Laplace(0, 1 / PENALTY), init=np.zeros(COLUMNS))
    regressions("lasso", seed, model, shrink, "scikit-learn loop", by_sklearn)


def inactive(seed):
    """`spot`, with its amplitude, width and background declared positive, and as logarithms by hand."""
    work, logged = make("spot", seed), np.array([True, False, False, True, True])
    names = ["a", "b", "c", "d", "e"]  # amplitude, centre, centre, width, background

    def log_likelihood(p, data):
        radius2 = (data["px"] - p["b"]) ** 2 + (data["py"] - p["c"]) ** 2
        mean = p["a"] * jnp.exp(radius2 * (-0.5 / p["d"] ** 2)) + p["e"]
        return data["y"] * jnp.log(mean) - mean

    def to_logs(p):
        return jnp.stack([jnp.log(p[name]) if log else p[name] for name, log in zip(names, logged, strict=True)], -1)

    model = jaxmap.Model(
        log_likelihood,
        lambda p, data: work.log_prior(to_logs(p), data),
        init=dict(zip(names, np.where(logged, np.exp(work.prior_mean), work.prior_mean), strict=True)),
        constraints=dict.fromkeys("ade", jaxmap.positive),
    )

    def run(_):
        result = jaxmap.fit_batch(model, work.data, shared=work.shared)
        return {name: np.where(result.converged, values, np.nan) for name, values in result.params.items()}

    score = scorer(work)
    print(f"inactive constraints: {work.count:,} problems")
    ours, share = rate(run, work.count, lambda p: score(to_logs(p)), 9)
    show("jaxmap with constraints", ours, share)
    show("jaxmap, reparameterised by hand", *rate(prepare(work), work.count, score, 9), ours)
