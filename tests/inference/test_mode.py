"""`mode` under JAX's transformations, against finite differences and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxmap
from jaxmap import Model, Status, fit, mode, priors
from tests.conftest import slow_but

T = np.linspace(0, 3, 8)


def curve(p, d):
    return stats.norm.logpdf(d["y"], p[0] * jnp.exp(-p[1] * T) + p[2], 0.1)


Y, INIT = 2 * np.exp(-T) + 0.05 * np.sin(7 * T), np.array([1.0, 0.5, 0.4])
MODELS = {
    "smooth": Model(curve, priors.Normal(0, "s"), init=INIT),
    "on a bound that moves": Model(curve, init=INIT, constraints=jaxmap.interval("s", None)),
    "lasso": Model(curve, priors.Laplace(0, "s"), init=INIT),
}


@pytest.mark.parametrize("name", slow_but(MODELS, "smooth"))
def test_derivatives_match_finite_differences(name):
    model, x = MODELS[name], np.append(Y + 0.09 * (name == "lasso"), 0.1)

    def entries(x):
        return {"y": x[:-1], "s": x[-1]}

    modes = [fit(model, entries(x + h), tolerance=1e-9) for h in 1e-5 * np.r_[np.eye(9), -np.eye(9)]]
    assert modes[0].at_bound.any() == (name != "smooth")
    expected = np.subtract(*np.reshape([result.params for result in modes], (2, 9, 3))).T / 2e-5
    with jax.enable_x64(True):
        for jacobian in (jax.jacfwd, jax.jacrev):
            assert_allclose(jax.jit(jacobian(lambda x: mode(model, entries(x))))(x), expected, atol=1e-4)


def test_vmap_grad_and_second_derivatives_in_the_callers_precision():
    model = Model(lambda m, d: stats.norm.logpdf(d["y"], m), priors.Normal(0, "tau"), init=0.0)
    y = np.random.default_rng(0).normal(size=(300, 4)).astype("float32")

    def total(tau):
        return jnp.sum(jax.vmap(lambda y: mode(model, {"y": y, "tau": tau}))(y) ** 2)

    def exact(tau):
        return jnp.sum((y.sum(1) / (4 + tau**-2)) ** 2)

    found = jax.jit(jax.value_and_grad(jax.grad(total)))(0.7)
    assert found[0].dtype == np.float32
    assert_allclose(found, jax.value_and_grad(jax.grad(exact))(0.7), rtol=1e-3)


def test_a_failed_fit_is_nan_and_harms_no_other():
    model = Model(lambda a, d: d["y"] * a - jnp.exp(a), init=0.0)
    y = np.r_[0, np.nan, np.linspace(1, 9, 8190)].astype("float32")
    (values, status), slopes = jax.vmap(
        jax.value_and_grad(lambda y: mode(model, {"y": y}, return_status=True), has_aux=True)
    )(y)
    assert status[0] != Status.CONVERGED
    assert status[1] == Status.NON_FINITE
    assert np.isnan([values[:2], slopes[:2]]).all()
    assert_allclose([values[2:], slopes[2:]], [np.log(y[2:]), 1 / y[2:]], rtol=1e-3, atol=1e-4)


def test_closed_over_and_fixed_values():
    def solve(c, b):
        return mode(Model(lambda p, d: -((p["a"] * c - p["b"]) ** 2), init={"a": 0.0, "b": 0.0}), {}, fixed={"b": b})[
            "a"
        ]

    assert_allclose(
        jax.vmap(jax.grad(solve, (0, 1)), (0, None))(jnp.array([1.0, 2]), 3.0), [[-3, -0.75], [1, 0.5]], 1e-5
    )


def test_an_option_that_it_cannot_honour():
    with pytest.raises(TypeError, match="cannot honour starts"):
        mode(MODELS["smooth"], {"y": Y, "s": 1.0}, starts=4)


def test_a_jitted_model_that_closes_over_a_traced_value():
    def solve(centre):
        return mode(Model(jax.jit(lambda x, d: -((x - centre**2) ** 2)), init=0.0), {})

    assert_allclose(jax.jit(jax.value_and_grad(solve))(3.0), [9, 6], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [lambda modes: modes, jnp.square])
def test_a_failure_that_is_masked_leaves_the_shared_gradient_finite(loss):
    model = Model(lambda m, d: stats.norm.logpdf(d["y"], m), priors.Normal(0, "tau"), init=0.0)
    y = np.array([[1.0, 2], [np.nan, 0], [3, 1]])

    def total(tau):
        modes, status = jax.vmap(lambda y: mode(model, {"y": y, "tau": tau}, return_status=True))(y)
        return jnp.where(status == Status.CONVERGED, loss(modes), 0).sum()

    expected = jax.grad(lambda tau: loss(np.array([3.0, 4]) / (2 + tau**-2)).sum())(0.7)
    assert_allclose(jax.grad(total)(0.7), expected, rtol=1e-4)


@pytest.mark.slow
def test_gradients_with_estimated_noise_and_with_no_dense_hessian():
    slope = Model(jaxmap.likelihoods.Normal(lambda a, d: a * T), init=1.0)
    assert_allclose(jax.grad(lambda y: mode(slope, {"y": y}))(jnp.asarray(Y)), T / (T @ T), atol=1e-4)
    large = Model(lambda w, d: -0.5 * (d["y"] - w) ** 2, priors.Normal(0, 1), init=np.zeros(3001))
    assert_allclose(jax.grad(lambda y: mode(large, {"y": y}).sum())(jnp.ones(3001)), 0.5, rtol=1e-4)


@pytest.mark.slow
def test_whole_numbers_do_not_overflow():
    model, t = Model(lambda a, d: -((d["y"] - a * d["t"] ** 3 / 1e9) ** 2), init=0.0), jnp.array([1000, 1500, 2000])
    assert jax.jit(lambda t: mode(model, {"t": t, "y": 2 * (t / 1e3) ** 3}))(t) == pytest.approx(2, rel=1e-4)
