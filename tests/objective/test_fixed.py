"""Fixed parameters and elements, against least squares on the columns that are left."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxmap
from jaxmap import Model, fit, fit_batch, priors
from jaxmap.likelihoods import Normal

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(20, 4)), RNG.normal(1, 1, (6, 20))
START = {"a": 0.0, "beta": np.zeros(3)}


def line(p, d):
    return X[:, 0] * p["a"] + X[:, 1:] @ p["beta"]


def without(column, value):
    """The modes and errors with one coefficient held at a value for each problem."""
    others = np.delete(X, column, 1)
    modes, squares = np.linalg.lstsq(others, (Y - np.outer(value * np.ones(6), X[:, column])).T)[:2]
    errors = np.sqrt(np.outer(squares / 17, np.diag(np.linalg.inv(others.T @ others))))
    return np.insert(modes.T, column, value, 1), np.insert(errors, column, 0, 1)


def test_any_name_can_be_fixed_and_a_new_choice_compiles_nothing(compilations):
    model = Model(Normal(line), init=START)
    fit_batch(model, {"y": Y}, fixed={"beta[1]": 0})
    for column, name in enumerate(["a", "beta[0]", "beta[1]", "beta[2]"]):
        value = np.linspace(0, 1, 6) if column % 2 else 0.5
        with compilations() as seen:
            result = fit_batch(model, {"y": Y}, fixed={name: value})
        assert not seen
        assert result.converged.all()
        assert_allclose([result.flat.params, result.flat.std_errors], without(column, value), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"solver": "bfgs"}, {"solver": "anneal"}, {"solver": optax.adamw(0.1)}, {"starts": 3}, {"dtype": "float32"}],
    ids=["bfgs", "anneal", "weight decay", "starts", "float32"],
)
def test_no_route_moves_a_fixed_element(options):
    model = Model(Normal(line), init=START, constraints={"beta": jaxmap.interval(-9, 9)})
    result = fit_batch(model, {"y": Y}, fixed={"beta[1]": 9}, **options)
    assert_array_equal(result.params["beta"][:, 1], 9)
    assert not result.flat.at_bound.any()
    assert_allclose([result.flat.params, result.flat.std_errors], without(2, 9), atol=1e-3)


@pytest.mark.slow
def test_a_lasso_and_a_slope_that_is_infinite_in_the_fixed_element():
    lasso = Model(lambda w, d: norm.logpdf(d["y"], w), priors.Laplace(0, 1), init=np.ones(3))
    result = fit(lasso, {"y": [3.0, 3.0, 0.5]}, fixed={"params[1]": 0})
    assert (result.params.tolist(), result.at_bound.tolist()) == (pytest.approx([2, 0, 0]), [False, False, True])
    root = Model(lambda w, d: norm.logpdf(d["y"], jnp.sqrt(w).sum()), init=np.ones(2), constraints=jaxmap.positive)
    result = fit(root, {"y": 3.0}, fixed={"params[0]": 0})
    assert_allclose([result.params, result.std_errors], [[0, 9], [0, 6]], rtol=1e-3)


@pytest.mark.slow
def test_the_evidence_and_the_gradient_of_a_mode():
    model = Model(Normal(line, 1.0), priors.Normal(0, 2), init=START)
    result, others = fit(model, {"y": Y[0]}, fixed={"beta[2]": 0.5}), X[:, :3]
    marginal = stats.multivariate_normal.logpdf(Y[0], 0.5 * X[:, 3], np.eye(20) + 4 * others @ others.T)
    assert result.log_evidence == pytest.approx(marginal)
    slope = jax.grad(lambda value: jaxmap.mode(model, {"y": Y[0]}, fixed={"beta[2]": value})["a"])(0.5)
    assert slope == pytest.approx(-np.linalg.solve(others.T @ others + np.eye(3) / 4, others.T @ X[:, 3])[0], rel=1e-3)


@pytest.mark.slow
def test_empirical_bayes_learns_from_the_free_elements_or_finds_no_mode():
    data, given = {"y": 2 * Y[:, :3]}, {"learn": {"tau": jaxmap.positive}, "shared": {"tau": 1.0}}
    model = Model(Normal(lambda w, d: w, 1.0), priors.Normal(0, "tau"), init=np.zeros(3))
    result = jaxmap.empirical_bayes(model, data, fixed={"params[1]": 0}, **given)
    assert result.hyperparameters["tau"] == pytest.approx(np.sqrt(np.mean(data["y"][:, ::2] ** 2) - 1), rel=1e-4)
    opaque = Model(model.log_likelihood, lambda w, d: norm.logpdf(w, 0, d["tau"]), init=np.zeros(3))
    assert not jaxmap.empirical_bayes(opaque, {"y": 0.1 * Y[:, :3]}, fixed={"params[1]": 0}, **given).converged


@pytest.mark.slow
def test_outside_code_and_a_large_leaf():
    def outside(w, d):
        return jax.pure_callback(lambda w: -optimize.rosen(w), jax.ShapeDtypeStruct((), w.dtype), w)

    assert_allclose(fit(Model(outside, init=np.zeros(2)), fixed={"params[0]": 2}).params, [2, 4], rtol=1e-5)
    model = Model(lambda p, d: norm.logpdf(p["m"], p["table"].mean()), init={"m": 0.0, "table": np.zeros(3001)})
    result = fit(model, fixed={"table": 2.0}, starts=2)
    assert_allclose([result.params["m"], result.std_errors["m"]], [2, 1])


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"w[3]": 0}, "no element 'w.3.'"),
        ({"w[-1]": 0}, "as result.names does"),
        ({"w[0]": -1}, "outside interval"),
        ({"w[0]": [1, 2]}, "has shape"),
        ({"shares[0]": 0.5}, "move together"),
        ({"v[0]": 0}, "Did you mean|Choose from"),
    ],
)
def test_a_bad_element_is_named(fixed, message):
    limits = {"w": jaxmap.positive, "shares": jaxmap.simplex}
    with pytest.raises(ValueError, match=message):
        fit(Model(lambda p, d: 0.0, init={"w": np.ones(3), "shares": np.ones(2) / 2}, constraints=limits), fixed=fixed)
