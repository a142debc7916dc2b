"""NumPyro models, against NumPyro's own MAP estimate and against closed forms."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.optimize
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoDelta

import jaxmap

RNG = np.random.default_rng(0)
X = RNG.normal(size=(30, 2))


def regression(x, y):
    w, noise = numpyro.sample("w", dist.Normal(0, 2).expand([2]).to_event(1)), numpyro.sample("noise", dist.Gamma(2, 1))
    mean = numpyro.deterministic("mean", x @ w)
    with numpyro.plate("rows", len(y)):
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def shares(kinds, y):
    p = numpyro.sample("p", dist.Dirichlet(jnp.full(kinds, 2.0)))
    numpyro.sample("y", dist.Categorical(p), obs=y)


def schools(sigma, y):
    centre = numpyro.sample("centre", dist.Normal(0, 5))
    with numpyro.plate("schools", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("effect", dist.Normal(centre, 4)), sigma), obs=y)


def capped(cap, y):
    rate, spare = numpyro.sample("rate", dist.Uniform(0, cap)), numpyro.sample("spare", dist.Beta(3, 2))
    with numpyro.handlers.scale(scale=0.5), numpyro.handlers.mask(mask=y < 6):
        numpyro.sample("y", dist.Poisson(rate), obs=y)
    numpyro.factor("tie", -((rate - spare) ** 2))


def correlated(y):
    root = numpyro.sample("root", dist.LKJCholesky(2, 2.0))
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(2), scale_tril=root), obs=y)


CASES = {
    regression: {"x": X, "y": RNG.normal(X @ [1, -2], 0.5)},
    shares: {"kinds": 3, "y": RNG.integers(0, 3, 20)},
    schools: {"sigma": np.full(5, 3.0), "y": RNG.normal(4, 5, 5)},
    capped: {"cap": 20.0, "y": RNG.poisson(4, 12)},
    correlated: {"y": X @ [[1, 0.6], [0, 0.8]]},
}


def auto_delta(function, data):
    """AutoDelta's loss, minimised to the end by SciPy."""
    with jax.enable_x64(True):
        guide, key = AutoDelta(function), jax.random.key(0)
        svi = SVI(function, guide, numpyro.optim.Adam(0.1), Trace_ELBO())
        start, unravel = ravel_pytree(svi.optim.get_params(svi.init(key, **data).optim_state))
        loss = jax.value_and_grad(lambda u: svi.loss.loss(key, svi.constrain_fn(unravel(u)), function, guide, **data))
        best = scipy.optimize.minimize(jax.jit(loss), start, jac=True, tol=1e-9)
        return jax.device_get(guide.median(svi.constrain_fn(unravel(best.x)))), -best.fun


@pytest.mark.parametrize("function", CASES)
@pytest.mark.slow
def test_agrees_with_auto_delta(function):
    data = CASES[function]
    result, (expected, log_posterior) = (
        jaxmap.fit(jaxmap.from_numpyro(function, data), data),
        auto_delta(function, data),
    )
    assert result.converged
    assert result.log_posterior == pytest.approx(log_posterior, abs=1e-7)
    assert result.params.keys() == expected.keys()
    for name, value in expected.items():
        assert_allclose(result.params[name], value, atol=1e-5)


def test_a_batch_with_its_own_bounds_and_a_lasso():
    def model(cap, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Uniform(0, cap)), 1), obs=y)
        numpyro.sample("z", dist.Normal(numpyro.sample("b", dist.Laplace(0, 1)), 1), obs=y)

    data = {"cap": np.array([9.0, 2.0, 0.1]), "y": np.array([3.0, 3.0, 0.5])}
    result = jaxmap.fit_batch(jaxmap.from_numpyro(model, {"cap": 9.0, "y": 1.0}), data)
    assert result.converged.all()
    assert_allclose([result.params["a"], result.params["b"]], [[3, 2, 0.1], [2, 2, 0]], atol=1e-9)


@pytest.mark.slow
def test_the_jacobian_enters_only_when_asked_for():
    model = jaxmap.from_numpyro(lambda: numpyro.sample("x", dist.Gamma(3, 2)), {})
    assert_allclose([jaxmap.fit(model, jacobian=flag).params["x"] for flag in (False, True)], [1, 1.5], rtol=1e-6)


def test_what_has_no_mode_to_find_is_refused():
    with pytest.raises(ValueError, match="'k' is discrete"):
        jaxmap.from_numpyro(lambda: numpyro.sample("k", dist.Poisson(3.0)), {})
    with pytest.raises(ValueError, match="'b' depends on another parameter"):
        jaxmap.from_numpyro(lambda: numpyro.sample("b", dist.Uniform(0, numpyro.sample("a", dist.Exponential()))), {})


def fitted(function, y, example=None, **options):
    result = jaxmap.fit(jaxmap.from_numpyro(function, {"y": y if example is None else example}), {"y": y}, **options)
    assert result.converged
    return result.params


@pytest.mark.slow
def test_an_angle_crosses_its_seam():
    def heading(y):
        numpyro.sample("y", dist.VonMises(numpyro.sample("a", dist.VonMises(-1.0, 0.5)), 5.0), obs=y)

    expected = np.angle(150 * np.exp(2.5j) + 0.5 * np.exp(-1j))
    assert fitted(heading, np.full(30, 2.5))["a"] == pytest.approx(expected)


@pytest.mark.slow
def test_bounds_and_scales_follow_the_length():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Laplace(0, 2 / len(y))), 1), obs=y)
        numpyro.sample("z", dist.Normal(numpyro.sample("b", dist.Uniform(0, len(y))), 1), obs=30.0)

    assert fitted(model, np.ones(40), np.ones(10)) == pytest.approx({"a": 0.5, "b": 30})


@pytest.mark.slow
@pytest.mark.parametrize("validating", [True, False])
def test_a_parameter_that_ends_an_observed_support(validating):
    def tanks(y):
        top = numpyro.sample("top", dist.LogNormal(1.0, 0.5))
        with numpyro.handlers.mask(mask=y < 50):
            numpyro.sample("y", dist.Uniform(0, top), obs=y)

    with numpyro.validation_enabled(validating):
        assert fitted(tanks, np.array([2.0, 9.0, 99.0, 7.0]))["top"] == 9


@pytest.mark.slow
def test_a_shifted_distribution_keeps_its_support_and_a_vague_prior_starts_at_its_centre():
    def delay(y):
        shift = dist.transforms.AffineTransform(numpyro.sample("first", dist.Normal(0, 1000)), 1.0)
        numpyro.sample("y", dist.TransformedDistribution(dist.Exponential(), shift), obs=y)

    data = {"y": np.array([2.0, 3, 5])}
    model = jaxmap.from_numpyro(delay, data)
    result = jaxmap.fit(model, data)
    assert abs(model.init["first"]) <= 0.5
    assert result.params["first"] == pytest.approx(2)


@pytest.mark.slow
def test_starts_are_spread_over_the_prior():
    def model(y):
        numpyro.factor("well", 30 * jnp.exp(-((numpyro.sample("x", dist.Normal(0, 100)) - y) ** 2) / 50))

    assert fitted(model, 80.0, starts=33)["x"] == pytest.approx(80, abs=0.1)


def test_threads_do_not_share_handlers():
    model = jaxmap.from_numpyro(schools, CASES[schools])

    def value(centre):
        return model.negative_log_posterior({"centre": centre, "effect": np.zeros(5)}, CASES[schools])

    with ThreadPoolExecutor(8) as pool:
        assert_allclose(list(pool.map(value, range(64))), list(map(value, range(64))))
