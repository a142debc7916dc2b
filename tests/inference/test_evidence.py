"""The evidence and empirical Bayes, against closed forms and published mixed models."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import special
from jax.scipy import stats as jax_stats
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmap
from jaxmap import Model, Status, empirical_bayes, fit, fit_batch, likelihoods, positive, priors
from jaxmap.data.batch import lone_batch
from jaxmap.jobs import prepare
from jaxmap.options import Options
from tests.conftest import slow_but

POOLED = Model(likelihoods.Normal(lambda u, d: u, scale="sigma"), priors.Normal("mu", "tau"), init=0.0)
START = {"mu": 0.0, "tau": 1.0, "sigma": 1.0}


def test_the_evidence_is_exact_for_a_linear_gaussian_model():
    y = np.array([[1, 3, np.nan], [np.nan] * 3])
    assert_allclose(fit_batch(POOLED, {"y": y}, shared=START, mask=y > 0).log_evidence, [-4.720517, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("prior", "init"), [(priors.LogNormal(1, 2), 1.0), (priors.Dirichlet([4000, 5000, 9000]), np.full(3, 1 / 3))]
)
@pytest.mark.slow
def test_a_prior_alone_integrates_to_one(prior, init):
    assert fit(Model(lambda p, d: 0.0, prior, init=init)).log_evidence == pytest.approx(0, abs=1e-4)


@pytest.mark.slow
def test_the_evidence_of_a_covariance_matrix():
    def wishart(c, d):
        constant = 4000 * np.log(2) + special.multigammaln(2000.0, 2)
        return 0.5 * (4000 - 3) * jnp.log(c[0, 0] * c[1, 1] - c[0, 1] ** 2) - 0.5 * jnp.trace(c) - constant

    result = fit(Model(wishart, init=1000 * np.eye(2), constraints=jaxmap.positive_definite))
    assert result.log_evidence == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("tau", slow_but([1e-3, 1, 1e6], 1))
def test_a_variance_and_its_collapse(tau):
    def learn(y):
        return empirical_bayes(
            POOLED, {"y": np.array(y)[:, None]}, learn={"tau": positive}, shared=START | {"tau": tau}
        )

    result = learn([-3.0, -1, 1, 3])
    assert result.converged
    assert_allclose([result.hyperparameters["tau"], result.log_evidence], [2, -8.894630], rtol=1e-6)
    assert_allclose(result.std_errors["tau"], 5 / np.sqrt(32), rtol=1e-3)
    assert_allclose(result.fit.params, [-2.4, -0.8, 0.8, 2.4], rtol=1e-5)
    collapsed = learn([-0.5, 0.5])
    assert (collapsed.status, collapsed.hyperparameters["tau"], collapsed.at_bound["tau"]) == (0, 0, True)
    assert_allclose(collapsed.log_evidence, stats.norm.logpdf([-0.5, 0.5]).sum(), atol=1e-6)
    assert_allclose(collapsed.fit.params, 0, atol=1e-6)


@pytest.mark.slow
def test_quadrature_removes_the_bias_of_laplaces_method():
    rng = np.random.default_rng(0)
    k = rng.binomial(8, rng.beta(2, 5, 4000))
    model = Model(likelihoods.Binomial(lambda p, d: p, trials=8), priors.Beta("a", "b"), init=0.5)
    exact = optimize.minimize(lambda x: -stats.betabinom(8, *x).logpmf(k).sum(), [2, 5], method="Nelder-Mead")
    result = empirical_bayes(model, {"y": k}, learn={"a": positive, "b": positive}, shared={"a": 1, "b": 1})
    assert "quadrature with 11 nodes" in result.summary()
    assert_allclose(list(result.hyperparameters.values()), exact.x, rtol=2e-3)


@pytest.mark.parametrize(
    ("term", "quadratic"),
    [
        (lambda p, d: jax_stats.norm.logpdf(d["x"] @ p, p[0], jnp.exp(d["x"][0, 0])), True),
        (lambda p, d: jax_stats.multivariate_normal.logpdf(p, jnp.zeros(2), d["x"]), True),
        (lambda p, d: (p[0] * p[1]) ** 2, False),
        (lambda p, d: jnp.where(p > 0, p**2, 0), False),
        (lambda p, d: p[0] / p[1], False),
        (lambda p, d: d["x"][p.astype(int), 0], False),
    ],
)
def test_only_a_gaussian_posterior_is_taken_for_one(term, quadratic):
    job = prepare(Model(term, init=np.ones(2)), lone_batch({"x": np.eye(2)}), Options.parse({}))
    assert job.fitters[0].posterior.quadratic == quadratic


def test_a_failed_problem_is_reported():
    y = np.array([[-3.0], [-1], [np.nan], [1], [3]])
    arguments = {"learn": {"tau": positive}, "shared": START}
    result = empirical_bayes(POOLED, {"y": y}, **arguments)
    assert (result.status, result.left_out.tolist()) == (Status.NON_FINITE, [False, False, True, False, False])
    assert "1 of the problems could not be fitted" in result.summary()
    assert result.hyperparameters["tau"] == pytest.approx(2)
    assert empirical_bayes(POOLED, {"y": y}, where=y[:, 0] < 9, **arguments).converged


@pytest.mark.slow
def test_a_singular_covariance():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(60, 1)) * [2, 1] + 0.7 * rng.normal(size=(60, 2))
    model = Model(lambda u, d: jax_stats.norm.logpdf(d["y"], u), priors.MultivariateNormal(0, "c"), init=np.zeros(2))
    result = empirical_bayes(
        model, {"y": y}, learn={"c": jaxmap.positive_definite}, shared={"c": np.eye(2)}, quadrature=1
    )
    values, vectors = np.linalg.eigh(y.T @ y / 60)
    assert result.converged
    assert result.at_bound["c"].all()
    assert_allclose(result.hyperparameters["c"], vectors * np.maximum(values - 1, 0) @ vectors.T, rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"learn": {"other": None}}, "never reads"),
        ({"learn": {"y": None}}, "not shared"),
        ({"learn": {"mu": positive}}, "strictly inside"),
        ({"quadrature": 0}, "quadrature is 0"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        empirical_bayes(
            POOLED, {"y": np.ones((3, 1))}, **{"learn": {"tau": positive}, "shared": START | {"other": 1}} | arguments
        )


@pytest.mark.slow
def test_dyestuff(data_folder):
    learn, results = {"mu": None, "tau": positive, "sigma": positive}, []
    for name in ("Dyestuff", "Dyestuff2"):
        table = pd.read_csv(data_folder / "grouped" / f"{name}.csv").rename(columns={"Yield": "y"})
        results.append(empirical_bayes(POOLED, table, by="Batch", learn=learn, shared=START))
    first, second = results
    assert first.converged
    assert_allclose(list(first.hyperparameters.values()), [1527.5, 49.5101, 37.2603], rtol=1e-5)
    assert -2 * first.log_evidence == pytest.approx(327.32705988, abs=1e-5)
    assert (second.status, second.hyperparameters["tau"], second.at_bound["tau"]) == (0, 0, True)
    assert second.hyperparameters["mu"] == pytest.approx(5.6656)


@pytest.mark.parametrize(
    ("quadrature", "expected"),
    [
        (1, [-1.39853, -0.99233, -1.12867, -1.58031, 0.64226, 184.052564]),
        (None, [-1.39923, -0.9914, -1.12782, -1.57947, 0.64752, 183.966738]),
    ],
)
@pytest.mark.slow
def test_cbpp(data_folder, quadrature, expected):
    def risk(u, d):
        return special.expit(d["beta"][0] + d["beta"].at[0].set(0)[d["period"] - 1] + u)

    result = empirical_bayes(
        Model(likelihoods.Binomial(risk, trials="size", observed="incidence"), priors.Normal(0, "tau"), init=0.0),
        pd.read_csv(data_folder / "grouped" / "cbpp.csv"),
        by="herd",
        learn={"beta": None, "tau": positive},
        shared={"beta": np.zeros(4), "tau": 1},
        quadrature=quadrature,
    )
    assert_allclose(np.hstack([*result.hyperparameters.values(), -2 * result.log_evidence]), expected, atol=2e-5)
