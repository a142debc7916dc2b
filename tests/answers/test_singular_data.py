"""A datum of 0 or infinity. The answer is that of a model which is written so as never to meet one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

import jaxmap
from jaxmap import Model, Status, fit, fit_batch
from jaxmap.cli.expressions import parse
from jaxmap.likelihoods import Normal
from tests.conftest import slow_but

X = np.array([0, 0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10])
START = np.array([90.0, 0.5, 1.0])
FORMULA = parse("top / (1 + (x / e)^h)", "model")
CURVES = {
    "hill": lambda np, x, top, e, h: top / (1 + (x / e) ** h),
    "inverted": lambda np, x, top, e, h: top - top / (1 + (e / x) ** h),
    "logarithms": lambda np, x, top, e, h: top / (1 + np.exp(h * (np.log(x) - np.log(e)))),
    "stretched": lambda np, x, top, e, h: top * np.exp(-((x / e) ** (h / 2))),
    "clipped": lambda np, x, top, e, h: top / (1 + np.sqrt(np.maximum(x - 0.005, 0) / e) ** h),
    "where": lambda np, x, top, e, h: np.where(x > 0.005, top / (1 + ((x - 0.005) / e) ** h), top),
}


@pytest.mark.parametrize("name", slow_but(CURVES, "hill"))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_curves_match_curve_fit(name):
    curve = CURVES[name]
    y = np.random.default_rng(0).normal(curve(np, X, 100, 0.3, 1.2), 2)
    expected, covariance = curve_fit(lambda x, *p: curve(np, x, *p), X, y, START, xtol=1e-12, ftol=1e-12)
    result = fit(Model(Normal(lambda p, d: curve(jnp, d["x"], *p)), init=START), {"x": X, "y": y})
    assert result.converged
    assert_allclose(result.params, expected, rtol=1e-5)
    assert_allclose(result.std_errors, np.sqrt(np.diag(covariance)), rtol=2e-3)
    _, errors = result.derive(lambda p, d: curve(jnp, d["x"], *p))
    assert errors[0] == pytest.approx(result.std_errors[0])


@pytest.mark.slow
def test_one_zero_dose_far_down_a_batch():
    x = np.tile(X + 1e-30, (50, 1))
    x[40] = X
    y = np.random.default_rng(0).normal(CURVES["hill"](np, X, 100, 0.3, 1.2), 2)
    result = fit_batch(
        Model(Normal(lambda p, d: CURVES["hill"](jnp, d["x"], *p)), init=START), {"x": x}, shared={"y": y}
    )
    assert result.converged.all()
    assert_allclose(result.params[40], result.params[0], rtol=1e-5)


@pytest.mark.slow
def test_a_formula_in_a_batch_its_evidence_and_its_mode():
    y = np.random.default_rng(1).normal(CURVES["hill"](np, X, 100, 0.3, 1.2), 2, (40, 9))
    model = Model(Normal(FORMULA, 2.0), init={"top": 90.0, "e": 0.5, "h": 1.0}, constraints=jaxmap.positive)
    result, nearly = (fit_batch(model, {"y": y}, shared={"x": x}) for x in (X, X + 1e-30))
    assert result.converged.all()
    assert_allclose(result.flat.params, nearly.flat.params, rtol=1e-5)
    assert_allclose(result.log_evidence, nearly.log_evidence, rtol=1e-6)
    assert jaxmap.mode(model, {"x": X, "y": y[0]})["h"] == pytest.approx(result.params["h"][0], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cdf",
    [
        lambda t, a, b: 1 - jnp.exp(-((t / b) ** a)),
        lambda t, a, b: stats.norm.cdf(jnp.log(t), jnp.log(b), 1 / a),
        lambda t, a, b: jax.scipy.special.gammainc(a, t / b),
    ],
    ids=["weibull", "lognormal", "gamma"],
)
def test_intervals_censored_from_zero_or_to_infinity(cdf):
    model = Model(lambda p, d: d["n"] * jnp.log(cdf(d["high"], *p) - cdf(d["low"], *p)), init=np.array([1.5, 2.0]))
    ends, counts = np.array([0, 1, 2, 4, np.inf]), [5, 9, 12, 4]
    result, nearly = (fit(model, {"low": e[:-1], "high": e[1:], "n": counts}) for e in (ends, ends.clip(1e-30, 1e4)))
    assert result.converged
    assert_allclose([result.params, result.std_errors], [nearly.params, nearly.std_errors], rtol=1e-3)


@pytest.mark.slow
def test_a_guard_hides_no_slope_and_no_bad_value():
    squares = Model(lambda m, d: -0.5 * jnp.abs(d["y"] - m) ** d["power"], init=2.0)
    result = fit(squares, {"y": [1.0, 2, 3], "power": 2.0}, solver="newton")
    assert_allclose([result.params, result.std_errors], [2, 3**-0.5])
    logarithm = Model(lambda a, d: -((d["y"] - a * jnp.log(d["x"])) ** 2), init=1.0)
    result = fit(logarithm, {"x": [1.0, 0, 2], "y": [0.0, 1, 2]})
    assert result.status == Status.NON_FINITE
    assert "the log likelihood is -inf where x[1] is 0" in result.summary()
