"""Seeded properties: offsets, units and zeros in the data change nothing that they should not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmap
from jaxmap import Model, Status, fit, fit_batch, priors
from jaxmap.likelihoods import Binomial, Normal

pytestmark = pytest.mark.slow


def line(p, d):
    return p[0] + p[1] * d["t"]


@pytest.mark.parametrize("plain", [False, True])
def test_a_line_at_any_offset_in_any_units(plain):
    rng = np.random.default_rng(0)
    offsets, (units, noise) = 10 ** np.linspace(0, 9, 40)[:, None], 10 ** rng.uniform(-6, 6, (2, 40, 1))
    t = units * (offsets + rng.normal(size=(40, 30)))
    centred = t - t.mean(1, keepdims=True)
    y = noise * rng.normal(5 + 3 * centred / units) * (rng.uniform(size=t.shape) > 0.1)
    family = Normal(line, "noise")
    model = Model((lambda p, d: family(p, d)) if plain else family, init=np.zeros(2))
    result = fit_batch(model, {"t": t, "y": y, "noise": noise[:, 0]})
    assert result.converged.all()

    spread = np.sum(centred**2, 1, keepdims=True)
    means = y.mean(1, keepdims=True) + centred * np.sum(centred * y, 1, keepdims=True) / spread
    errors = noise * np.sqrt(1 / 30 + centred**2 / spread)
    found = result.derive(line)
    assert np.all(np.abs(found[0] - means) < 1e-3 * errors)
    assert_allclose(found[1], errors, rtol=1e-3)
    volume = np.log(2 * np.pi * noise**2 / np.sqrt(30 * spread))[:, 0]
    assert_allclose(result.log_evidence, stats.norm.logpdf(y, means, noise).sum(1) + volume, rtol=0, atol=1e-3)


def test_one_line_in_unix_seconds_with_estimated_noise():
    y = np.random.default_rng(1).normal(3 + 0.1 * np.arange(30), 0.5)
    result = fit(Model(Normal(line), init=np.zeros(2)), {"t": 1.7e9 + np.arange(30), "y": y})
    expected = stats.linregress(np.arange(30), y)
    assert result.steps < 1000
    assert_allclose([result.params[1], result.std_errors[1]], [expected.slope, expected.stderr], rtol=1e-5)


@pytest.mark.parametrize("degree", [3, 6])
def test_a_polynomial_in_years_always_has_a_mode(degree):
    years = np.arange(2000.0, 2025)
    model = Model(Normal(lambda w, d: d["x"] @ w), init=np.zeros(degree + 1))
    y = np.random.default_rng(0).normal(0.1 * (years - 2000), 0.3, (10, 25))
    result = fit_batch(model, {"y": y}, shared={"x": years[:, None] ** np.arange(degree + 1)})
    assert np.all(result.converged if degree == 3 else result.status != Status.NO_MODE)


def test_empirical_bayes_in_any_units():
    model = Model(Normal(lambda a, d: a, scale="se"), priors.Normal("mu", "tau"), init=0.0)
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 2, 300)
    y = rng.normal(0, np.hypot(se, 1.5)) * (rng.uniform(size=300) > 0.1)
    best = optimize.minimize(lambda p: -stats.norm.logpdf(y, p[0], np.hypot(se, p[1])).sum(), [0, 1.0])
    for unit, offset in 10 ** rng.uniform([-9, 0], [12, 6], (12, 2)):
        data, learn = {"y": unit * (offset + y), "se": unit * se}, {"mu": None, "tau": jaxmap.positive}
        result = jaxmap.empirical_bayes(model, data, learn=learn, shared={"mu": 0.0, "tau": 1.0})
        assert result.converged, (unit, offset)
        assert result.hyperparameters["tau"] / unit == pytest.approx(best.x[1], rel=1e-3)
        assert result.log_evidence + 300 * np.log(unit) == pytest.approx(-best.fun, abs=1e-3)


def test_quadrature_refines_itself_for_rare_events():
    rng = np.random.default_rng(0)
    n = rng.integers(2, 50, 500)
    y = rng.binomial(n, rng.beta(0.2, 5, 500))
    exact = np.exp(optimize.minimize(lambda u: -stats.betabinom.logpmf(y, n, *np.exp(u)).sum(), [0, 0.0]).x)
    model = Model(Binomial(lambda p, d: p, trials="n"), priors.Beta("a", "b"), init=0.5)
    learn = {"a": jaxmap.positive, "b": jaxmap.positive}
    result = jaxmap.empirical_bayes(model, {"y": y, "n": n}, learn=learn, shared={"a": 1.0, "b": 1.0})
    assert result.converged
    for name, value in zip("ab", exact, strict=True):
        assert abs(result.hyperparameters[name] - value) < 0.1 * result.std_errors[name]


def test_starts_fill_a_range_and_a_prior():
    def well(x, d):
        return 30 * np.e ** (-((x - d["at"]) ** 2) / 50)

    for given in {"constraints": jaxmap.interval(0, "wide")}, {"log_prior": priors.Normal(0, "wide")}:
        result = fit(Model(well, init=1.0, **given), {"at": 80.0, "wide": 100.0}, starts=33)
        assert result.params == pytest.approx(80, abs=0.1)
