"""A fit goes by the function as it is now: its closed-over values, its derivative rules, and its tests of the data."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from jax.scipy import special, stats
from numpy.testing import assert_allclose
from scipy import optimize
from scipy import stats as scipy_stats

import jaxmap
from jaxmap import Model, Status, fit, fit_batch
from jaxmap.base.precision import precision
from jaxmap.compiler import snapshots
from jaxmap.compiler.properties import entries_that_hide_nan, is_quadratic
from jaxmap.compiler.tracing import trace
from jaxmap.data.batch import lone_batch
from jaxmap.jobs import prepare
from jaxmap.options import Options

FLOAT64 = np.dtype("float64")


def traced(function, **data):
    with precision(FLOAT64):
        return trace(function, np.zeros(()), data)


def at_two(function):
    with precision(FLOAT64):
        return float(traced(lambda x, d: function(x))(np.float64(2), {}))


# Each makes, once, a function that JAX caches along with what `scaled` closes over.
CACHED = {
    "jit": lambda scaled: jax.jit(scaled),
    "inlined jit": lambda scaled: jax.jit(scaled, inline=True),
    "scan": lambda scaled: (lambda step: lambda x: lax.scan(step, x, length=1)[0])(lambda c, _: (scaled(c), None)),
    "fori": lambda scaled: (lambda body: lambda x: lax.fori_loop(0, 1, body, x))(lambda _, c: scaled(c)),
    "cond": lambda scaled: lambda x: lax.cond(x > 0, scaled, jnp.sin, x),
    "checkpoint": lambda scaled: jax.checkpoint(scaled),
    "vmap of jit": lambda scaled: (lambda f: lambda x: jax.vmap(f)(x[None])[0])(jax.jit(scaled)),
    "jit in a new scan": lambda scaled: (
        lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=1)[0]
    )(jax.jit(scaled)),
    "piecewise": lambda scaled: lambda x: jnp.piecewise(x, [x > 0], [scaled, 0.0]),
}  # fmt: skip


@pytest.mark.parametrize("kind", [float, np.array, lambda value: np.array([value]), jnp.array])
@pytest.mark.parametrize("name", CACHED)
def test_a_closed_over_value_is_never_stale(name, kind):
    closed = {"scale": kind(1.0)}
    function = CACHED[name](lambda x: jnp.sum(closed["scale"] * x))
    function(jnp.float32(1))
    for value in (3.0, 5.0, 3.0):
        closed["scale"] = kind(value)
        assert at_two(function) == 2 * value


def test_a_trace_that_raised_leaves_nothing_stale():
    closed = {"scale": 1.0}
    scaled = jax.jit(lambda x: closed["scale"] * x)
    with pytest.raises(ZeroDivisionError):
        at_two(lambda x: scaled(x) + 1 / 0)
    closed["scale"] = 4.0
    assert at_two(scaled) == 8


class Settings:
    scale = 1.0


SCALE, SETTINGS, MODULE, FRAME = 1.0, Settings(), types.ModuleType("settings"), pd.DataFrame({"scale": [1.0]})
LIST, IN_PLACE, MODULE.scale = [{"scale": 1.0}], np.ones(2), 1.0


def from_a_helper():
    return SCALE


PLACES = {
    "a helper's global": (from_a_helper, lambda value: globals().update(SCALE=value)),
    "an attribute": (lambda: SETTINGS.scale, lambda value: setattr(SETTINGS, "scale", value)),
    "a class": (lambda: Settings().scale, lambda value: setattr(Settings, "scale", value)),
    "a module": (lambda: MODULE.scale, lambda value: setattr(MODULE, "scale", value)),
    "a list": (lambda: LIST[0]["scale"], lambda value: LIST[0].update(scale=value)),
    "an array": (lambda: IN_PLACE[1], lambda value: IN_PLACE.fill(value)),
    "a frame": (lambda: FRAME["scale"][0], lambda value: FRAME.__setitem__("scale", value)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_value_is_never_stale_wherever_it_is_kept(place):
    read, write = PLACES[place]
    function = jax.jit(functools.partial(lambda read, x: read() * x, read))
    for value in (2.0, 3.0, 5.0, 3.0):
        write(value)
        assert at_two(function) == 2 * value


def test_a_closed_over_array_may_change_its_shape():
    closed = {}
    scaled = jax.jit(lambda x: closed["scale"] * x)
    for size in (2, 3, 4):
        closed["scale"] = np.ones(size)
        assert at_two(lambda x, size=size: scaled(x) @ np.ones(size)) == 2 * size


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_cached_function_takes_no_new_key_while_nothing_changes(dtype, monkeypatch):
    """Or else JAX's caches would grow with every fit."""
    times = np.arange(3.0)
    predict = jax.jit(lambda k, d: jnp.exp(-k * times)[d["i"]])
    keys, context = [], snapshots._cache_key
    monkeypatch.setattr(snapshots, "_cache_key", lambda key: keys.append(key) or context(key))

    def set_up():
        model = Model(jaxmap.likelihoods.Normal(lambda k, d: predict(k, d)), init=1.0)
        prepare(model, lone_batch({"y": np.ones(3), "i": np.arange(3)}), Options.parse({"dtype": dtype}))

    for _ in range(3):
        set_up()
    earlier = set(keys)
    set_up()
    assert set(keys) == earlier


def test_a_model_with_nothing_cached_is_traced_once_and_shares_what_jax_has_cached():
    calls = []

    def function(x, d):
        calls.append(x)
        level = lax.scan(lambda c, v: (jnp.logaddexp(c, v), jnp.var(d["y"])), x, d["y"])[1]
        return stats.gamma.logpdf(jnp.sort(level), jax.nn.relu(x)).sum() + jnp.linalg.solve(x * np.eye(2), np.ones(2))

    traced(function, y=np.ones(3))
    era = snapshots._era
    traced(function, y=np.ones(3))
    assert len(calls) == 2
    assert snapshots._era is era


def test_a_step_that_is_defined_once_is_fitted_as_it_is_now():
    def step(x, k):
        return x - dt * k * x, x

    model = Model(lambda k, d: -((d["y"] - lax.scan(step, 1.0, jnp.full(20, k))[1]) ** 2), init=0.7)
    for dt in (0.1, 0.2):
        assert_allclose(fit(model, {"y": 0.9 ** np.arange(20)}).params, 0.1 / dt, rtol=1e-6)


def test_the_users_caches_are_kept_and_their_arrays_keep_both_precisions():
    thirds, single, places, traces = np.array([1, 2]) / 3, np.ones(2, np.float32), np.array([1, 0]), []

    def function(x):
        return (x * thirds * single)[places][0]

    mine = jax.jit(lambda x: traces.append(x) or function(x))
    mine(1.0)
    assert at_two(function) == 4 / 3
    assert at_two(jax.jit(function)) == 4 / 3
    assert mine(1.0) == jax.jit(lambda x: function(x))(1.0) == np.float32(2 / 3)
    assert len(traces) == 1


def test_an_entry_that_a_program_of_the_users_closes_over_keeps_its_precision():
    thirds = np.array([1, 2]) / 3
    mine = jax.jit(lambda x: x * thirds)
    mine(1.0)
    assert_allclose(fit(Model(lambda x, d: -((x - d["y"]) ** 2), init=0.0), {"y": thirds}).params, 0.5, rtol=1e-12)


def test_an_array_that_is_changed_in_place_is_not_stale_in_float32():
    scales = np.ones(2)
    mine = jax.jit(lambda x: x * scales)
    mine(1.0)
    scales += 1
    assert trace(lambda x, d: x * scales, np.float32(0), {})(np.float32(1), {}).tolist() == [2, 2]


def on_a_function_of_jax(slope, function=jnp.exp):
    ruled = jax.custom_jvp(function)
    ruled.defjvps(lambda t, y, x: slope * y * t)
    return ruled


def in_the_second_derivative(slope):
    ruled = jax.custom_jvp(lambda x: jnp.exp(x))
    ruled.defjvps(lambda t, y, x: on_a_function_of_jax(slope)(x) * t)
    return ruled


def in_reverse(slope):
    ruled = jax.custom_vjp(jnp.exp)
    ruled.defvjp(lambda x: (jnp.exp(x), x), lambda x, g: (g * on_a_function_of_jax(slope)(x),))
    return ruled


def in_a_root(slope):
    return lambda x: lax.custom_root(lambda y: y - x, x, lambda f, y: x, lambda g, y: slope * y / g(1.0))


def in_a_scan(slope):
    return lambda x: lax.scan(lambda c, _: (in_the_second_derivative(slope)(c), None), x, length=2)[0]


def in_an_array(slope):
    return lambda x: on_a_function_of_jax(np.full(2, slope))(x * jnp.ones(2)).sum()


@pytest.mark.parametrize(
    "make", [on_a_function_of_jax, in_the_second_derivative, in_reverse, in_a_root, in_a_scan, in_an_array]
)
def test_a_key_covers_derivative_rules_to_second_order(make):
    def graph(slope):
        return traced(lambda x, d: make(slope)(x)).graph

    assert graph(1.0) == graph(1.0)
    assert graph(1.0) != graph(2.0)


def test_a_rule_that_calls_a_cached_function_is_not_stale():
    closed = {"slope": 1.0}
    slope, exp = jax.jit(lambda y: closed["slope"] * y), jax.custom_jvp(lambda x: jnp.exp(x))
    exp.defjvps(lambda t, y, x: slope(y) * t)
    before = traced(lambda x, d: exp(x)).graph
    closed["slope"] = 2.0
    assert traced(lambda x, d: exp(x)).graph != before


def test_a_checkpoint_is_not_reused_after_a_rule_or_the_release_has_changed(tmp_path, monkeypatch):
    def solve(slope):
        exp = in_the_second_derivative(slope)
        return fit(Model(lambda x, d: d["y"] * x - exp(x), init=1.0), {"y": 3.0}, checkpoint=tmp_path)

    solve(1.1)
    assert_allclose([solve(1.0).params, solve(1.0).std_errors], [np.log(3), 3**-0.5], rtol=1e-4)
    assert len(list(tmp_path.glob("*.npz"))) == 2
    monkeypatch.setattr(jaxmap, "__version__", "99")
    solve(1.0)
    assert len(list(tmp_path.glob("*.npz"))) == 3


def outside_exp(x):
    return jax.pure_callback(np.exp, x, x, vmap_method="expand_dims")


def test_a_rule_that_calls_outside_code_gets_differences_of_its_gradient():
    exp = jax.custom_jvp(outside_exp)
    exp.defjvps(lambda t, y, x: outside_exp(x) * t)
    model = Model(lambda x, d: d["y"] * x[0] - exp(x[0] + x[1]) - exp(x[1]) + 5 * x[1], init=np.ones(2))
    result = fit(model, {"y": 3.0})
    assert_allclose(result.params, [np.log(1.5), np.log(2)], atol=1e-6)
    assert_allclose(result.covariance, np.linalg.inv([[3, 3], [3, 5]]), rtol=1e-3)


@pytest.mark.slow
def test_a_primitive_with_no_second_derivative_gets_differences_of_its_gradient():
    def exact(a):
        return -scipy_stats.gamma.logpdf(3.0, a) - scipy_stats.gamma.logsf(5.0, a)

    model = Model(lambda a, d: stats.gamma.logpdf(d["y"], a) + stats.gamma.logsf(5.0, a), init=2.0)
    result, best = fit_batch(model, {"y": [3.0, 3.0]}), optimize.minimize_scalar(exact, (2, 8)).x
    assert_allclose(result.params, best, rtol=1e-6)
    assert_allclose(
        result.std_errors**-2, (exact(best + 1e-3) - 2 * exact(best) + exact(best - 1e-3)) / 1e-6, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("function", "orders"),
    [
        (lambda x: special.gammaln(x) + jnp.linalg.cholesky(x * np.eye(2)), 2),
        (lambda x: special.gammainc(x, 2.0), 1),
        (lambda x: special.betainc(x, 2.0, 0.5), 0),
        (lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x), 0),
    ],
)
def test_how_many_derivatives_jax_can_take(function, orders):
    assert traced(lambda x, d: function(x)).graph.orders == orders


def in_each_step(function):
    return lambda x, d: lax.scan(lambda c, v: (c, function(x, v)), 0.0, d["y"])[1]


@pytest.mark.parametrize(
    ("function", "hidden"),
    [
        (in_each_step(lambda x, v: jnp.where(v == 1, x, -x)), True),
        (in_each_step(lambda x, v: lax.cond(v > 0, lambda: x, lambda: -x)), True),
        (in_each_step(jax.checkpoint(lambda x, v: x * v.astype(int))), True),
        (lambda x, d: lax.scan(lambda c, v: ((v, c[0]), x * (c[1] > 0)), (0.0, 0.0), d["y"])[1], True),
        (lambda x, d: x * lax.while_loop(lambda v: v > 1, lambda v: v / 2, d["y"][0]), True),
        (lambda x, d: x * (jnp.logaddexp(d["y"], 0) > 1), True),
        (in_each_step(lambda x, v: jnp.where(jnp.isnan(v), 0, x * (v > 0))), False),
        (in_each_step(lambda x, v: special.xlogy(v, x)), False),
    ],
)
def test_a_nan_that_a_comparison_would_hide_is_found(function, hidden):
    assert entries_that_hide_nan(traced(function, y=np.ones(3)).graph) == ({"y"} if hidden else set())


def test_a_nan_that_is_hidden_in_a_scan_fails_its_problem():
    model = Model(in_each_step(lambda a, v: jax.nn.log_sigmoid(jnp.where(v == 1, a, -a))), init=0.0)
    result = fit_batch(model, {"y": [[1, 0, 1, 1, 1], [1, 0, np.nan, np.nan, 1]]})
    assert result.status.tolist() == [Status.CONVERGED, Status.NON_FINITE]
    assert_allclose(result.params[0], np.log(4), rtol=1e-6)


@pytest.mark.parametrize(("step", "quadratic"), [(lambda c, x: c / 2 + x, True), (lambda c, x: c * x, False)])
def test_the_degree_of_a_loop(step, quadratic):
    def function(x, d):
        return lax.scan(lambda c, v: (step(c, x), (v - c) ** 2), 1.0, d["y"])[1].sum()

    assert is_quadratic(traced(function, y=np.ones(3)).graph) == quadratic
