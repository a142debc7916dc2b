"""Modes inside and on the edge of each constraint, against closed forms, SciPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special, stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize
from sklearn.isotonic import isotonic_regression
from sklearn.linear_model import Lasso

import jaxmap
from jaxmap import Model, Status, fit, fit_batch, likelihoods, priors
from tests.conftest import slow_but


def regression(b, d):
    return stats.norm.logpdf(d["y"], d["x"] @ b)


@pytest.mark.parametrize("dtype", slow_but(["float64", "float32"], "float64"))
def test_boxes_match_bounded_least_squares(dtype):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 12, 5)) + rng.normal(size=(200, 12, 1)), 3 * rng.normal(size=(200, 12))
    low, high = np.array([0, -np.inf, -0.5, 0, -np.inf]), np.array([np.inf, 0.25, 0.5, 1, np.inf])
    model = Model(regression, init=np.full(5, 0.125), constraints=jaxmap.interval(low, high))
    result = fit_batch(model, {"x": x, "y": y}, dtype=dtype)
    assert result.converged.all()
    for i in range(200):
        expected = optimize.lsq_linear(x[i], y[i], (low, high), method="bvls")
        free = expected.active_mask == 0
        assert_allclose(result.params[i], expected.x, atol=1e-4)
        assert_array_equal(result.at_bound[i], ~free)
        assert_array_equal((result.params[i] == low) | (result.params[i] == high), ~free)
        assert_allclose(result.std_errors[i, free] ** 2, np.diag(np.linalg.inv(x[i][:, free].T @ x[i][:, free])), 1e-4)


@pytest.mark.slow
def test_exact_data_with_modes_on_unloaded_edges():
    x = np.random.default_rng(0).normal(size=(50, 10, 4))
    truth = np.array([0, 1.5, 0, 2])
    result = fit_batch(Model(regression, init=np.ones(4), constraints=jaxmap.positive), {"x": x, "y": x @ truth})
    assert result.converged.all()
    assert_allclose(result.params - truth, 0, atol=1e-6)


def test_the_model_never_sees_a_value_outside():
    seen = []

    def log_likelihood(p, d):
        jax.debug.callback(lambda x: seen.append(np.array(x)), p)
        return -((p - np.array([-5, 9, 0.31])) ** 2)

    result = fit(Model(log_likelihood, init=np.full(3, 0.5), constraints=jaxmap.interval(0.3, 0.7)), starts=3)
    assert_allclose(result.params, [0.3, 0.7, 0.31])
    assert 0.3 <= np.min(seen) <= np.max(seen) <= 0.7


@pytest.mark.slow
def test_bounds_from_data():
    model = Model(lambda x, d: stats.norm.logpdf(3.0, x), priors.Uniform(0, "top"), init=0.5)
    result = fit_batch(model, {"top": [1.0, 4, 0.1]})
    assert_allclose(result.params, [1, 3, np.nan])
    assert result.status[2] == Status.NON_FINITE
    assert 3 < result.interval()[1][1] < 4


@pytest.mark.slow
def test_simplex():
    counts = np.array([[5.0, 3, 2], [0, 4, 6], [7, 0, 0], [1, 1, 400]])
    model = Model(lambda p, d: special.xlogy(d["n"], p), init=np.full(3, 1 / 3), constraints=jaxmap.simplex)
    result, total = fit_batch(model, {"n": counts}), counts.sum(1, keepdims=True)
    p = counts / total
    assert result.converged.all()
    assert_allclose(result.params, p, rtol=1e-5)
    assert_array_equal(result.at_bound, (p == 0) | (p == 1))
    assert_allclose(result.std_errors, np.where(result.at_bound, np.nan, np.sqrt(p * (1 - p) / total)), rtol=1e-3)
    assert_allclose(fit_batch(model, {"n": counts}, jacobian=True).params, (counts + 1) / (total + 3), rtol=1e-5)


@pytest.mark.slow
def test_ordered_is_isotonic_regression():
    y = np.random.default_rng(0).normal(np.arange(6) / 2, 1, (100, 6))
    model = Model(lambda x, d: stats.norm.logpdf(d["y"], x), init=np.arange(6.0), constraints=jaxmap.ordered)
    result = fit_batch(model, {"y": y})
    expected = np.array([isotonic_regression(row) for row in y])
    assert_allclose(result.params, expected, atol=1e-6)
    assert_array_equal(result.at_bound, (expected[:, :, None] == expected[:, None]).sum(-1) > 1)
    assert_allclose(result.std_errors[~result.at_bound], 1)


@pytest.mark.slow
def test_positive_definite_covariance():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[4e6, 1], [1, 1e-6]], 30)
    model = Model(
        lambda c, d: stats.multivariate_normal.logpdf(d["y"], jnp.zeros(2), c),
        init=np.diag([1e6, 1e-6]),
        constraints=jaxmap.positive_definite,
    )
    result, scatter = fit(model, {"y": y}), y.T @ y / 30
    assert_allclose(result.params, scatter, rtol=1e-5)
    assert_allclose(result.std_errors**2, (scatter**2 + np.outer(np.diag(scatter), np.diag(scatter))) / 30, rtol=2e-3)
    assert_allclose(fit(model, {"y": y}, jacobian=True, fixed={}).log_likelihood, result.log_likelihood, atol=1.5)


@pytest.mark.slow
def test_the_nearest_semidefinite_matrix():
    target = np.random.default_rng(0).normal(size=(200, 3, 3))
    target = target + target.mT + np.eye(3)
    model = Model(lambda m, d: -((m - d["m"]) ** 2), init=np.eye(3), constraints=jaxmap.positive_definite)
    result = fit_batch(model, {"m": target})
    values, vectors = np.linalg.eigh(target)
    assert result.converged.all()
    assert_allclose(result.params, vectors * np.maximum(values, 0)[:, None] @ vectors.mT, atol=1e-5)
    assert_array_equal(result.at_bound.all((1, 2)), values[:, 0] < 0)
    assert fit_batch(model, {"m": target}, init=result.params).converged.mean() > 0.99


@pytest.mark.parametrize(("rows", "columns"), [(40, 8), (12, 20)])
@pytest.mark.slow
def test_lasso_matches_scikit_learn(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, rows, columns)) + 0.7 * rng.normal(size=(40, rows, 1))
    y = rng.normal(x[..., :3] @ [2, -1, 0.5])
    model = Model(likelihoods.Normal(lambda b, d: d["x"] @ b, scale=1), priors.Laplace(0, "b"), init=np.zeros(columns))
    result = fit_batch(model, {"x": x, "y": y}, shared={"b": 0.25})
    expected = [Lasso(4 / rows, fit_intercept=False, tol=1e-12, max_iter=10**6).fit(*row).coef_ for row in zip(x, y)]  # noqa: B905
    assert result.converged.all()
    assert_allclose(result.params, expected, atol=1e-6)
    assert_array_equal(result.params == 0, np.equal(expected, 0))
    with jax.enable_x64(True):
        value = model.negative_log_posterior(result.params[0], {"x": x[0], "y": y[0], "b": 0.25})
        assert_allclose(result.log_posterior[0], -value)


@pytest.mark.parametrize(
    ("constraint", "init", "message"),
    [
        (jaxmap.simplex, np.ones(3), "outside simplex"),
        (jaxmap.simplex, 1.0, "needs a vector"),
        (jaxmap.ordered, np.array([2.0, 1]), "outside ordered"),
        (jaxmap.positive_definite, np.ones(3), "square matrix"),
        (jaxmap.positive_definite, np.array([[1.0, 2], [2, 1]]), "outside positive_definite"),
        (jaxmap.interval(np.zeros(2), None), np.ones(3), r"shape \(2,\)"),
    ],
)
def test_a_start_that_does_not_suit_its_constraint(constraint, init, message):
    with pytest.raises(ValueError, match=message):
        fit(Model(lambda p, d: -jnp.sum(p["x"] ** 2), init={"x": init}, constraints={"x": constraint}))


def test_malformed_constraints():
    with pytest.raises(ValueError, match="low < high"):
        jaxmap.interval(1, 0)
    with pytest.raises(TypeError, match=r"constraints\['k'\] is 'positive'"):
        Model(regression, init={"k": 1}, constraints={"k": "positive"})
