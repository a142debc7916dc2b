"""The rewrite of traced functions and the compiler's switches change no value."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from jax.scipy import special as jax_special
from numpy.testing import assert_allclose

from jaxmap import Model, fit_batch, special, xla
from jaxmap.graphs import primitives
from jaxmap.objective.rewrite import rewritten

EXACT = {
    "log": mpmath.log,
    "log1p": mpmath.log1p,
    "lgamma": lambda x: mpmath.loggamma(x).real,
    "digamma": mpmath.digamma,
    "trigamma": lambda x: mpmath.psi(1, x) if x > 0 else (mpmath.pi / mpmath.sinpi(x)) ** 2 - mpmath.psi(1, 1 - x),
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", EXACT)
def test_functions_match_high_precision_values(name):
    rng = np.random.default_rng(0)
    x = np.concatenate([10 ** rng.uniform(-150, 300, 150), rng.uniform(0, 20, 300), 1 + rng.normal(0, 1e-6, 20)])
    if name == "log1p":
        x = np.concatenate([x, -(10 ** rng.uniform(-300, 0, 50)), -rng.uniform(size=50)])
    elif name != "log":
        x = np.concatenate([x, -rng.uniform(0, 30, 150), -(10 ** rng.uniform(-100, 12, 50))])
    with mpmath.workdps(40):
        exact = [float(EXACT[name](mpmath.mpf(value))) for value in x]
    assert_allclose(jax.jit(getattr(special, name))(x), exact, rtol=1e-14, atol=1e-14 * name.endswith("gamma"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("log", [-np.inf, -np.inf, np.nan, np.nan, np.inf, np.nan, np.nan, 0]),
        ("log1p", [0, 0, -np.inf, np.nan, np.inf, np.nan, np.nan, np.log(2)]),
        ("lgamma", [np.inf, np.inf, np.inf, np.inf, np.inf, np.inf, np.nan, 0]),
        ("digamma", [np.nan, np.nan, np.nan, np.nan, np.inf, np.nan, np.nan, -np.euler_gamma]),
        ("trigamma", [np.inf, np.inf, np.inf, np.inf, 0, np.nan, np.nan, np.pi**2 / 6]),
    ],
)
def test_functions_at_poles_and_infinities(name, expected):
    x = np.array([0.0, -0.0, -1, -7, np.inf, -np.inf, np.nan, 1])
    assert_allclose(jax.jit(getattr(special, name))(x), expected, atol=1e-14)


def test_the_rewrite_replaces_slow_primitives_and_keeps_values():
    def f(x):
        scanned = lax.scan(lambda c, v: (jnp.log(c + v), c), 2.0, x)[1]
        return jnp.sum(jax_special.gammaln(x) * jnp.logaddexp(0, x) + scanned * jax_special.erf(x))

    x, hessian = np.linspace(1.1, 30, 7), jax.hessian(f)
    used = primitives(jax.make_jaxpr(rewritten(hessian))(x))
    assert used.isdisjoint({"log", "log1p", "lgamma", "digamma", "polygamma"})
    assert_allclose(jax.jit(rewritten(hessian))(x), jax.jit(hessian)(x), rtol=1e-9)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_compiler_options_change_no_function(dtype):
    x = np.linspace(0.05, 0.95, 1024, dtype=dtype)
    names = "exp expm1 log log1p logistic tanh sinh cosh asinh atanh sin cos tan sqrt rsqrt cbrt erf erfc erf_inv"
    groups = [[getattr(lax, name) for name in names.split()] + [lambda x: x**x]]
    groups += [[lax.atan], [lax.asin], [lax.acos], [lambda x: lax.atan2(x, jnp.ones_like(x))]]
    for functions in groups:
        traced = jax.jit(lambda x, functions=functions: [f(x) for f in functions]).trace(x)
        tuned = traced.lower().compile(xla.compiler_options("cpu", primitives(traced.jaxpr)))
        assert_allclose(tuned(x), traced.lower().compile()(x), rtol=1e-5 if dtype == "float32" else 1e-13)


def test_an_option_that_xla_does_not_know_is_dropped(monkeypatch):
    monkeypatch.setattr(xla, "_WIDE_VECTORS", {"xla_cpu_no_such_option": 1})
    assert "xla_cpu_no_such_option" not in xla.compiler_options("cpu", ())
    assert xla.compiler_options("gpu", ()) == {}


def smoothing(theta, y):
    return lax.scan(
        lambda level, v: (level + jax.nn.sigmoid(theta[0]) * (v - level), -((v - level) ** 2)), theta[1], y
    )[1]


def hidden_markov(theta, y):
    def advance(belief, v):
        joint = jax.nn.logsumexp(belief[:, None] + np.log([[0.9, 0.1], [0.2, 0.8]]), 0) - (v - theta) ** 2 / 2
        return joint, None

    return jax.nn.logsumexp(lax.scan(advance, jnp.zeros(2), y)[0])


def kalman(theta, y):
    move = np.array([[1.0, 1], [0, 1]])

    def advance(carry, v):
        mean, spread = move @ carry[0], move @ carry[1] @ move.T + jnp.diag(jnp.exp(theta))
        gain, miss, variance = spread[0] / (spread[0, 0] + 1), v - mean[0], spread[0, 0] + 1
        return (mean + gain * miss, spread - jnp.outer(gain, spread[0])), -(miss**2 / variance + jnp.log(variance)) / 2

    return lax.scan(advance, (jnp.zeros(2), jnp.eye(2)), y)[1]


@pytest.mark.parametrize("likelihood", [smoothing, hidden_markov, kalman])
def test_scans_fit_as_they_do_with_plain_xla(likelihood, monkeypatch):
    y = np.random.default_rng(0).normal(size=(40, 30)).cumsum(1) / 3
    results = []
    for plain, zero in (("0", 0.0), ("1", -0.0)):  # another constant makes another program
        monkeypatch.setenv("JAXMAP_PLAIN_XLA", plain)
        prior = lambda theta, d, zero=zero: zero - theta**2  # noqa: E731
        results.append(fit_batch(Model(lambda theta, d: likelihood(theta, d["y"]), prior, init=np.zeros(2)), {"y": y}))
    assert results[0].converged.all()
    assert_allclose(results[0].params, results[1].params, atol=1e-5)
    assert_allclose(results[0].std_errors, results[1].std_errors, rtol=2e-3)
