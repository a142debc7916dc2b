"""Each closed form agrees with `fit_batch` on the same model, and its evidence with SciPy."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from jax.scipy import stats as jax_stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.linear_model import BayesianRidge, Ridge

import jaxmap
from jaxmap import Model, Status, bases, conjugate, fit_batch, likelihoods, priors
from tests.conftest import slow_but

RNG = np.random.default_rng(0)
X = RNG.normal(2, 1.5, (4, 6))
X[3, 0] = np.nan


def agree(closed, model, data):
    fitted = fit_batch(model, data, solver="newton")
    good = fitted.converged
    assert_array_equal(closed.status, fitted.status)
    assert_array_equal(closed.flat.at_bound[good], fitted.flat.at_bound[good])
    assert_allclose(closed.flat.params[good], fitted.flat.params[good], rtol=1e-5)
    assert_allclose(closed.covariance, fitted.covariance, rtol=2e-3, atol=1e-5)
    assert_allclose(closed.log_posterior[good], fitted.log_posterior[good], atol=1e-6)
    assert_allclose(closed.log_likelihood[good], fitted.log_likelihood[good], atol=1e-4)


def test_normal_mean():
    closed = conjugate.normal_mean(X, noise_scale=2, prior_scale=3, prior_mean=1)
    agree(closed, Model(likelihoods.Normal(lambda m, d: m, scale=2), priors.Normal(1, 3), init=0.0), {"y": X})
    assert_allclose(closed.log_evidence[:3], stats.multivariate_normal(np.ones(6), 4 * np.eye(6) + 9).logpdf(X[:3]))
    assert_allclose(conjugate.normal_mean(X, noise_scale=2, prior_scale=np.inf).params["mean"], X.mean(1))
    assert_allclose(closed.derive(lambda p, d: p["mean"] - d["x"][0])[1], closed.std_errors["mean"])
    assert conjugate.normal_mean([], noise_scale=1, prior_scale=np.inf).status == Status.NOT_IDENTIFIED


@pytest.mark.slow
def test_normal_with_unknown_variance():
    def log_prior(p, d):
        return jax_stats.norm.logpdf(p["mean"], 1, jnp.sqrt(p["variance"] / 2)) + priors.InverseGamma(3, 4).log_density(
            p["variance"]
        )

    closed = conjugate.normal(X, prior_mean=1, prior_count=2, shape=3, scale=4)
    model = Model(
        lambda p, d: jax_stats.norm.logpdf(d["y"], p["mean"], jnp.sqrt(p["variance"])),
        log_prior,
        init={"mean": 0, "variance": 1},
        constraints={"variance": jaxmap.positive},
    )
    agree(closed, model, {"y": X})
    assert_allclose(
        closed.log_evidence[:3], stats.multivariate_t(np.ones(6), 4 / 3 * (np.eye(6) + 0.5), 6).logpdf(X[:3])
    )


@pytest.mark.slow
def test_beta_binomial():
    k, a = np.array([[3], [0], [10], [0], [11]]), np.array([2, 1, 2, 0.5, 1])
    closed = conjugate.beta_binomial(k, 10, alpha=a, beta=1)
    agree(
        closed, Model(likelihoods.Binomial(lambda p, d: p, trials=10), priors.Beta("a", 1), init=0.5), {"y": k, "a": a}
    )
    assert closed.status.tolist() == [0, 0, 0, Status.NO_MODE, Status.NON_FINITE]
    assert_allclose(closed.log_evidence[:4], stats.betabinom(10, a, 1).logpmf(k[:, 0])[:4])


@pytest.mark.slow
def test_gamma_poisson():
    k, a = np.array([[3], [0], [0], [-1]]), np.array([2, 1, 0.5, 1])
    closed = conjugate.gamma_poisson(k, shape=a, rate=3, exposure=2)
    agree(closed, Model(likelihoods.Poisson(lambda r, d: 2 * r), priors.Gamma("a", 3), init=1.0), {"y": k, "a": a})
    assert_allclose(closed.log_evidence[:3], stats.nbinom(a, 3 / 5).logpmf(k[:, 0])[:3])


@pytest.mark.slow
def test_dirichlet_multinomial():
    def multinomial(p, d):
        return special.gammaln(d["y"].sum() + 1) + jnp.sum(special.xlogy(d["y"], p) - special.gammaln(d["y"] + 1))

    k = np.array([[3, 2, 5], [0, 4, 1], [0, 0, 7]])
    closed = conjugate.dirichlet_multinomial(k, concentration=[1, 1, 2])
    agree(closed, Model(multinomial, priors.Dirichlet([1, 1, 2]), init=np.full(3, 1 / 3)), {"y": k})
    assert_allclose(closed.log_evidence, stats.dirichlet_multinomial([1, 1, 2], k.sum(1)).logpmf(k))


@pytest.mark.parametrize("shape", slow_but([(6, 3), (6, 9), (4, 6, 3)], (6, 3)))
def test_ridge(shape):
    design, scales = np.random.default_rng(1).normal(size=shape), np.array([0.5, 1, 2, 3])
    closed, each = (
        conjugate.ridge(design, X, noise_scale=0.7, prior_scale=scales),
        np.broadcast_to(design, (4, *shape[-2:])),
    )
    model = Model(
        likelihoods.Normal(lambda w, d: d["x"] @ w, scale=0.7), priors.Normal(0, "s"), init=np.zeros(shape[-1])
    )
    agree(closed, model, {"x": each, "y": X, "s": scales})
    mean, variance = closed.predict(each[0, :2], noise=True)
    for i in range(3):
        assert_allclose(
            closed.params["weights"][i], Ridge((0.7 / scales[i]) ** 2, fit_intercept=False).fit(each[i], X[i]).coef_
        )
        marginal = stats.multivariate_normal(cov=0.49 * np.eye(6) + scales[i] ** 2 * each[i] @ each[i].T)
        assert_allclose(closed.log_evidence[i], marginal.logpdf(X[i]))
        assert_allclose(mean[i], each[0, :2] @ closed.params["weights"][i])
        assert_allclose(variance[i], np.diag(each[0, :2] @ closed.covariance[i] @ each[0, :2].T) + 0.49)


def test_a_flat_prior_needs_a_full_rank():
    assert conjugate.ridge(np.ones((6, 2)), X[0], noise_scale=1, prior_scale=np.inf).status == Status.NOT_IDENTIFIED


def test_learned_scales_match_bayesian_ridge():
    rng, x = np.random.default_rng(0), np.linspace(0, 1, 40)
    design, y = bases.gaussian(x, np.linspace(0, 1, 7), 0.15), rng.normal(np.sin(2 * np.pi * x), 0.2, (5, 40))
    learned = conjugate.ridge(design, y, noise_scale=None, prior_scale=None)
    noise, prior = learned.hyperparameters["noise_scale"], learned.hyperparameters["prior_scale"]
    for i in range(5):
        flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
        expected = BayesianRidge(tol=1e-12, max_iter=10_000, fit_intercept=False, **flat).fit(design, y[i])
        assert_allclose([noise[i], prior[i]], [expected.alpha_**-0.5, expected.lambda_**-0.5], rtol=1e-5)
    for one in ({"noise_scale": None, "prior_scale": prior}, {"noise_scale": noise, "prior_scale": None}):
        again = conjugate.ridge(design, y, **one).hyperparameters
        assert_allclose([again["noise_scale"], again["prior_scale"]], [noise, prior], rtol=1e-5)
    rivals = [bases.polynomial(x, 1), bases.fourier(x, 1, period=1), bases.fourier(x, 8, period=1)]
    evidence = [conjugate.ridge(rival, y, noise_scale=None, prior_scale=None).log_evidence for rival in rivals]
    assert (np.argmax(evidence, 0) == 1).all()


def test_a_learned_prior_scale_of_zero():
    result = conjugate.ridge(np.ones((4, 1)), [1, -1, 1, -0.9], noise_scale=None, prior_scale=None)
    assert (result.hyperparameters["prior_scale"], result.params["weights"], result.at_bound["weights"]) == (0, 0, True)
    assert_allclose(result.log_evidence, stats.norm(0, np.sqrt(3.81 / 4)).logpdf([1, -1, 1, -0.9]).sum())


def test_bishops_table_and_nists_filip(data_folder):
    t = np.genfromtxt(data_folder / "prml" / "curvefitting.csv", delimiter=",", names=True)["t"]
    for name, weights in json.loads((data_folder / "prml" / "reference.json").read_text())["published"][
        "table_1_1"
    ].items():
        found = conjugate.ridge(
            bases.polynomial(np.arange(10) / 9, len(weights) - 1), t, noise_scale=1, prior_scale=np.inf
        )
        assert_allclose(found.params["weights"], weights, atol=0.14 if name == "M=9" else 0.005)
    filip = json.loads((data_folder / "nist_lls" / "problems.json").read_text())["Filip"]
    found = conjugate.ridge(bases.polynomial(filip["x"], 10), filip["y"], noise_scale=None, prior_scale=np.inf)
    assert_allclose(
        [found.params["weights"], found.std_errors["weights"]], [filip["certified"], filip["certified_sd"]], 1e-6
    )


def test_bad_arguments():
    with pytest.raises(ValueError, match="noise_scale is -1"):
        conjugate.normal_mean(X, noise_scale=-1, prior_scale=1)
    with pytest.raises(ValueError, match=r"prior_scale has shape \(6,\)"):
        conjugate.normal_mean(X, noise_scale=1, prior_scale=np.ones(6))
    with pytest.raises(ValueError, match="last axis of targets"):
        conjugate.ridge(np.ones((4, 2)), X, noise_scale=1, prior_scale=1)
