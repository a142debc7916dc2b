"""Small problems that break MAP tools, each with its right answer, on default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose

import jaxmap
from jaxmap import Model, Status, fit, fit_batch, fit_groups, likelihoods, priors
from tests.conftest import slow_but


def minimise(f, init, data=None, constraints=None, **options):
    return fit(Model(lambda x, d: -f(x, d), init=init, constraints=constraints), data, **options)


def check(result, mode, error, rtol=1e-5):
    assert result.status == Status.CONVERGED
    assert_allclose(result.params, mode, rtol=rtol, atol=1e-9)
    assert_allclose(result.std_errors, error, rtol=1e-3)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_units(unit):
    x = np.array([1, 2, 3]) * 1e6
    model = Model(lambda a, d: stats.norm.logpdf(d["y"], a * d["x"], 0.01), init=0.0)
    result = fit(model, {"x": x * unit, "y": 2 * x})
    assert result.converged
    assert_allclose([result.params * unit, result.std_errors * unit], [2, 2.6726e-9], rtol=1e-4)


@pytest.mark.parametrize("constant", [-9, 0, 1e3, -1e3, 1e17])
def test_constants(constant):
    check(minimise(lambda x, d: (x - 3) ** 2 + d["c"], 0.0, {"c": constant}), 3, 0.707107)


@pytest.mark.parametrize("scale", [1e-6, 1e-30, 1e20])
def test_unscaled_objective(scale):
    t = np.linspace(0, 1, 20)

    def f(p, d):
        return d["scale"] * 0.5 * jnp.sum((2 * np.exp(-1.5 * t) - p[0] * jnp.exp(-p[1] * t)) ** 2)

    result = minimise(f, np.array([1, 0.5]), {"scale": scale})
    assert result.converged
    assert_allclose(result.params, [2, 1.5], rtol=1e-6)


def test_rounding_floor():
    result = minimise(lambda x, d: x**3 / 3 - 2 * x, 1.0, constraints=jaxmap.positive, tolerance=1e-20)
    check(result, np.sqrt(2), 0.594604, rtol=1e-15)


def test_plateau():
    t = np.array([1.0, 2, 3])
    result = minimise(lambda k, d: 0.5 * jnp.sum((np.exp(-t) - jnp.exp(-k * t)) ** 2), 50.0)
    assert not result.converged or abs(result.params - 1) < 1e-4


@pytest.mark.parametrize("start", [1.0, 0.0, -1.0])
def test_inflection(start):
    assert not minimise(lambda x, d: x**3, start).converged


def test_quartic_is_flat():
    assert minimise(lambda x, d: (x - 1) ** 4, 3.0).status == Status.NOT_IDENTIFIED


def test_step_leaves_the_domain():
    check(minimise(lambda r, d: r - 4 * jnp.log(r), 20.0), 4, 2)


def test_float32_resolution():
    model = Model(lambda mu, d: stats.norm.logpdf(d["y"], mu), priors.Normal(0, 1e-3), init=0.0)
    result = fit(model, {"y": np.repeat([0.0, 2.0], 500_000)}, dtype="float32")
    check(result, 0.5, 7.0711e-4)
    assert result.params.dtype == np.float32


@pytest.mark.parametrize("x64", [False, True])
def test_cancellation(x64):
    with jax.enable_x64(x64):
        value = likelihoods.NegativeBinomial(lambda p, d: p, size=1e7)(jnp.array(10.0), {"y": 10})
    assert float(value) == pytest.approx(-2.078562, abs=1e-6 if x64 else 1e-5)


def test_jacobian():
    model = Model(lambda x, d: 0.0, priors.Gamma(3, 2), init=4.0)
    check(fit(model), 1, 0.707107)
    check(fit(model, jacobian=True), 1.5, 1.5 / np.sqrt(3))


@pytest.mark.slow
def test_errors_are_in_the_users_units():
    model = Model(lambda p, d: stats.binom.logpmf(d["k"], 10, p), init=0.5, constraints=jaxmap.interval(0, 1))
    result = fit_batch(model, {"k": [2, 0, 10]})
    assert result.converged.all()
    assert result.at_bound.tolist() == [False, True, True]
    assert result.params[1:].tolist() == [0, 1]
    assert_allclose([result.params[0], result.std_errors[0]], [0.2, 0.126491], rtol=1e-3)


def test_boundary():
    model = Model(lambda x, d: stats.norm.logpdf(d["y"], x), init=1.0, constraints=jaxmap.positive)
    below = fit(model, {"y": -1.0})
    assert (below.params, below.at_bound, below.status) == (0, True, Status.CONVERGED)
    assert np.isnan(below.std_errors)
    for start in (1e-13, 0.0):
        check(fit(model, {"y": 1.0}, init=start), 1, 1)
    on_it = fit(model, {"y": 0.0})
    assert on_it.converged
    assert 0 <= on_it.params < 1e-6


def test_infinite_density_on_the_edge_is_no_mode():
    assert fit(Model(lambda x, d: 0.0, priors.Gamma(0.5, 1), init=1.0)).status == Status.NO_MODE


def test_start_at_the_mode():
    model = Model(lambda b, d: stats.norm.logpdf(d["y"], b[0] + b[1] * d["x"]), init=np.array([1.0, 2]))
    result = fit(model, {"x": [0, 1, 2], "y": [1, 3, 5]})
    assert_allclose(result.covariance, [[5 / 6, -1 / 2], [-1 / 2, 1 / 2]])


@pytest.mark.parametrize("mean", [lambda p: p[0] + p[1], lambda p: p[0] * p[1], lambda p: (p[0] - 1e6) * (p[1] + 1e6)])
@pytest.mark.parametrize("structured", slow_but([False, True], False))
def test_flat_direction(mean, structured):
    plain = lambda p, d: stats.norm.logpdf(d["y"], mean(p))  # noqa: E731
    model = Model(likelihoods.Normal(lambda p, d: mean(p), scale=1) if structured else plain, init=np.ones(2))
    rng = np.random.default_rng(0)
    starts = rng.normal(size=(300, 2)) + ([1e6, -1e6] if abs(mean(np.zeros(2))) else 0)
    result = fit_batch(model, {"y": rng.normal(2, 0.3, (300, 3))}, init=starts)
    assert np.all(result.status == Status.NOT_IDENTIFIED)


def test_priors_identify_a_flat_direction():
    model = Model(lambda p, d: stats.norm.logpdf(2.0, p[0] + p[1]), priors.Normal(0, 1), init=np.ones(2))
    check(fit(model), [2 / 3, 2 / 3], np.sqrt([2 / 3, 2 / 3]))


def test_an_edge_does_not_hide_a_flat_direction():
    model = Model(
        lambda p, d: stats.norm.logpdf(2.0, p[0] + p[1]), init=np.array([0.0, 5]), constraints=jaxmap.positive
    )
    assert fit(model).status == Status.NOT_IDENTIFIED


def test_a_start_on_a_saddle_leaves_it():
    model = Model(lambda p, d: stats.norm.logpdf(5.0, p[0] * p[1]), priors.Normal(0, 1), init=np.zeros(2))
    result = fit(model)
    assert result.converged
    assert_allclose(np.abs(result.params), 2, rtol=1e-5)


def test_separation():
    def log_likelihood(a, d):
        return stats.poisson.logpmf(d["y"], jnp.exp(a))

    data = {"y": [0, 0, 0]}
    assert fit(Model(log_likelihood, init=0.0), data).status == Status.NO_MODE
    check(fit(Model(log_likelihood, priors.Normal(0, 1), init=0.0), data), -1.049909, 0.698446)


@pytest.mark.parametrize("structured", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.slow
def test_separated_logistic_regressions(structured, dtype):
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(400, 8)), rng.integers(2, size=(400, 8))
    x[::2] = np.round(x[::2])  # ties make the separation quasi-complete
    lowest, highest = (
        [fold(x, 1, where=y == k, initial=initial) for k in (0, 1)] for fold, initial in [(np.min, 9), (np.max, -9)]
    )
    y[:40] = x[:40] > 0.2
    overlap = (highest[0] > lowest[1]) & (highest[1] > lowest[0]) & (np.arange(400) >= 40)

    def plain(b, d):
        return d["y"] * (b[0] + b[1] * d["x"]) - jnp.logaddexp(0, b[0] + b[1] * d["x"])

    built_in = likelihoods.Bernoulli(lambda b, d: jax.nn.sigmoid(b[0] + b[1] * d["x"]))
    result = fit_batch(Model(built_in if structured else plain, init=np.zeros(2)), {"x": x, "y": y}, dtype=dtype)
    assert np.all(result.status == np.where(overlap, Status.CONVERGED, Status.NO_MODE))


def test_kink():
    def log_likelihood(x, d):
        return stats.norm.logpdf(np.array([0.5, 3, -2]), x)

    result = fit(Model(log_likelihood, priors.Laplace(0, 1), init=np.ones(3)))
    check(result, [0, 2, -1], [np.nan, 1, 1])
    assert result.params[0] == 0
    by_hand = fit(Model(log_likelihood, lambda x, d: -jnp.abs(x), init=np.ones(3)))
    assert by_hand.status == Status.STALLED
    assert "priors.Laplace" in by_hand.summary()


@pytest.mark.parametrize("pad", [np.nan, np.inf, -999])
def test_padding(pad):
    model = Model(lambda mu, d: stats.norm.logpdf(d["y"], mu), priors.Normal(0, 1), init=0.5)
    y = np.array([[1, 3, pad], [pad, pad, pad], [pad, 1, 3], [1, 3, 4]])
    result = fit_batch(model, {"y": y}, mask=np.isin(y, [1, 3, 4]))
    assert_allclose(result.params, [4 / 3, 0, 4 / 3, 2], atol=1e-7)
    assert_allclose(result.std_errors, [0.577350, 1, 0.577350, 0.5], rtol=1e-5)


@pytest.mark.parametrize("mix", [lambda y: y.mean(), len, lambda y: jnp.median(y)])
@pytest.mark.slow
def test_rows_that_mix(mix):
    model = Model(lambda mu, d: stats.norm.logpdf(d["y"], mu * mix(d["y"])), init=0.0)
    y, group = np.array([1.0, 5, 2, 4, 9, 3, 8, 6]), np.array([0, 1, 0, 1, 1, 0, 1, 1])
    result = fit_groups(model, {"y": y, "g": group}, by="g")
    assert_allclose(result.params, [y[group == g].mean() / mix(y[group == g]) for g in (0, 1)], rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_one_bad_apple(dtype):
    b, c = np.arange(8192.0), np.ones(8192)
    c[100], b[5000] = 0, np.nan
    result = fit_batch(Model(lambda x, d: d["b"] * x - d["c"] * x**2 / 2, init=0.0), {"b": b, "c": c}, dtype=dtype)
    assert result.status[[100, 5000]].tolist() == [Status.NO_MODE, Status.NON_FINITE]
    others = np.delete(np.arange(8192), [100, 5000])
    assert result.converged[others].all()
    assert_allclose(result.params[others], b[others], atol=1e-12)


def test_bad_data_in_a_term_with_no_parameter():
    model = Model(lambda x, d: jnp.log(d["y"]) - jnp.cosh(x - 1), init=0.0)
    assert fit_batch(model, {"y": [1.0, 0.0, -1.0]}).status.tolist() == [0, Status.NON_FINITE, Status.NON_FINITE]


def test_straggler():
    starts = np.where(np.arange(10_000) == 17, 80, 0.1)
    result = fit_batch(Model(lambda x, d: x - jnp.exp(x), init=0.1), {"id": starts}, init=starts)
    assert result.converged.all()
    assert np.abs(result.params).max() < 1e-5
    assert np.delete(result.steps, 17).max() <= 5


def test_recompiling(compilations):
    model = Model(lambda mu, d: stats.norm.logpdf(d["y"], mu, 1.25), priors.Normal(0, "tau"), init=0.0)
    rng = np.random.default_rng(0)
    with compilations() as first:
        fit_batch(model, {"y": rng.normal(size=(50, 4))}, shared={"tau": 1.0})
    with compilations() as later:
        for call in range(1, 100):
            y, tau = rng.normal(size=(call**2, 4)), [call, call / 7][call % 2]
            result = fit_batch(model, {"y": y}, shared={"tau": tau}, tolerance=1e-3 / call, init=float(call))
            assert_allclose(result.params, y.sum(1) / (4 + 1.25**2 / tau**2), atol=1e-6)
    assert first
    assert not later


@pytest.mark.parametrize(("prior", "expected"), [(priors.Normal, 2.4), (priors.Laplace, 2.5)])
def test_a_new_prior_scale_compiles_nothing(compilations, prior, expected):
    def solve(scale):
        return fit(Model(lambda x, d: stats.norm.logpdf(3.0, x), prior(0, scale), init=0.0))

    solve(1.0)
    with compilations() as seen:
        assert_allclose(solve(2).params, expected)
    assert not seen


def test_stale_closure(compilations):
    closed = {"number": 1.0, "array": np.array([1.0, 2])}
    model = Model(lambda x, d: -((x - closed["number"] - closed["array"]) ** 2), init=0.0)
    assert_allclose(fit(model).params, 2.5)
    closed["number"] = 2.0
    assert_allclose(fit(model).params, 3.5)
    closed["array"] += 1
    with compilations() as seen:
        assert_allclose(fit(model).params, 4.5)
    assert not seen


def test_a_changed_derivative_rule_is_not_stale():
    def model(slope):
        @jax.custom_jvp
        def square(x):
            return x**2

        square.defjvp(lambda x, dx: (x[0] ** 2, slope * x[0] * dx[0]))
        return Model(lambda x, d: -square(x - 1), init=0.0)

    fit(model(200.0))
    check(fit(model(2.0)), 1, 0.707107)


@pytest.mark.parametrize("wrap", [lambda a: a, jnp.asarray])
def test_tried_in_float32_first(wrap):
    target = np.array([1 + 1e-10, 1 / 3])

    def log_likelihood(x, d):
        return -((x * wrap(target) - 1) ** 2)

    jitted = jax.jit(log_likelihood)
    before = log_likelihood(jnp.ones(2), {}), jitted(jnp.ones(2), {})
    assert_allclose(fit(Model(log_likelihood, init=np.zeros(2))).params, 1 / target, rtol=1e-13)
    after = log_likelihood(jnp.ones(2), {}), jax.jit(lambda x: log_likelihood(x, {}))(jnp.ones(2))
    assert_allclose(after, before, rtol=1e-6)
    assert after[1].dtype == np.float32


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_narrow_integers(dtype):
    model = Model(lambda x, d: -0.5 * (x[d["i"]] - d["y"] ** 4 / 1e18) ** 2, init=np.zeros(2))
    y = np.array([[300, 32000], [-30000, 2]], np.int16)
    result = fit_batch(model, {"y": y}, shared={"i": np.array([1, 0], np.uint8)}, dtype=dtype)
    assert_allclose(result.params, y[:, ::-1].astype(float) ** 4 / 1e18, atol=1e-6)


@pytest.mark.parametrize(
    "log_likelihood", [likelihoods.Normal(lambda a, d: a * d["x"]), lambda a, d: -((d["y"] - a * d["x"]) ** 2)]
)
def test_broadcasting(log_likelihood):
    with pytest.raises(ValueError, match=r"\(7, [17]\)"):
        fit(Model(log_likelihood, init=1.0), {"x": np.ones(7), "y": np.ones((7, 1))})
