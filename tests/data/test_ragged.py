"""Masks and groups give the answer of fitting the real rows alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax import lax
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal

from jaxmap import Model, Status, fit_batch, fit_groups, likelihoods, priors
from jaxmap.compiler.padding import ROW_COUNT, RowsMix, trace_padded

LINE = Model(likelihoods.Normal(lambda b, d: b[0] + b[1] * d["x"]), init=lambda d: jnp.stack([d["y"].mean(), 0]))
MEAN = Model(lambda mu, d: stats.norm.logpdf(d["y"], mu), init=0.0)

PADDABLE = {
    "sum": lambda p, y, x: jnp.sum(jnp.logaddexp(0, x @ p) * y),
    "moments": lambda p, y, x: y.mean() * p[0] + jnp.std(y, ddof=1) * p[1] + y.max() + jnp.prod(y) + y.shape[0] * p[0],
    "products": lambda p, y, x: p @ (x.T @ x) @ p + y @ x[:, 1],
    "mixture": lambda p, y, x: jax.nn.logsumexp(-((y[:, None] - p) ** 2), 1).sum(),
    "softmax": lambda p, y, x: jnp.sum(jax.nn.log_softmax(x @ p) * y),
    "first row": lambda p, y, x: jnp.sum((y - y[0] * p[0]) ** 2),
    "position": lambda p, y, x: jnp.sum(y * jnp.exp(p[0] * jnp.arange(y.shape[0])) * jnp.cumsum(y * p[1])),
    "lookup": lambda p, y, x: jnp.sum(p[(y > 1).astype(int)] * y),
    "scan": lambda p, y, x: sum(map(jnp.sum, lax.scan(lambda c, v: (p[0] * c + v, c * p[1]), p[1], y))),
    "settled questions": lambda p, y, x: (
        y.sum() * (p[0] if y.shape[0] not in (0, 1, 9) and x.shape[0] == y.size else 1)
    ),
    "the length as a number": lambda p, y, x: jnp.log(y.shape[0]) * p[0] + jnp.divide(jnp.ones(y.shape) @ y, y.size),
    "pairs": lambda p, y, x: jnp.sum(jnp.abs(y[:, None] - y)) * p[0],
}
MIXING = {
    "len": lambda p, y, x: len(y) * p[0],
    "half the length": lambda p, y, x: 0.5 * y.shape[0] * p[0],
    "lag": lambda p, y, x: jnp.sum((y[1:] - p[0] * y[:-1]) ** 2),
    "last row": lambda p, y, x: y[-1] * p[0],
    "sort": lambda p, y, x: jnp.sum(jnp.sort(y) * x[:, 0] * p[0]),
    "reverse": lambda p, y, x: jnp.sum(y[::-1] * x[:, 0] * p[0]),
    "roll": lambda p, y, x: jnp.sum(jnp.roll(y, 1) * x[:, 0] * p[0]),
    "branch": lambda p, y, x: y.sum() * (p[0] if y.shape[0] % 2 else p[1]),
    "solve": lambda p, y, x: y @ jnp.linalg.solve(jnp.eye(y.shape[0]) + x @ x.T, y) * p[0],
    "one length": lambda p, y, x: y.sum() * (p[0] if y.shape[0] == 5 else p[1]),
    "one shape": lambda p, y, x: y.sum() * (p[0] if x.shape != (5, 2) else p[1]),
    "a table of lengths": lambda p, y, x: y.sum() * p[0] * {5: 0.9, 6: 0.95}.get(y.size, 1.0),
    "the length as text": lambda p, y, x: y.sum() * p[0] * {"n5": 0.9}.get(f"n{y.size}", 1.0),
    "the length's type": lambda p, y, x: y.sum() * (p[0] if isinstance(y.size, int) and y.size == 5 else p[1]),
    "a length that is false": lambda p, y, x: y.sum() * (p[0] if y.size - 5 else p[1]),
    "a remainder": lambda p, y, x: y.sum() * p[0] * (y.size % 6 // 4),
    "the length in a constant": lambda p, y, x: (y.shape[0] * np.array([1.0, 2])) @ p,
    "backward scan": lambda p, y, x: lax.scan(lambda c, v: (p[0] * c + v, c), p[1], y, reverse=True)[0],
}


@pytest.mark.parametrize("name", [*PADDABLE, *MIXING])
def test_padding_changes_no_value_or_is_refused(name):
    function, rng = (PADDABLE | MIXING)[name], np.random.default_rng(0)
    p, y, x = np.array([0.3, -0.4]), rng.uniform(0.5, 2, 8), rng.normal(size=(8, 2))
    with jax.enable_x64(True):
        try:
            traced = trace_padded(lambda p, d: function(p, **d), p, {"y": y, "x": x}, ["y", "x"], 2)
        except RowsMix:
            assert name in MIXING
            return
        padded = jax.jit(jax.value_and_grad(traced))
        for count in (2, 5, 8):
            rows = np.minimum(np.arange(8), count - 1)
            found = padded(p, {"y": y[rows], "x": x[rows], ROW_COUNT: np.int32(count)})
            expected = jax.jit(jax.value_and_grad(function))(p, y[:count], x[:count])
            assert_allclose(np.hstack(found), np.hstack(expected), rtol=1e-12)


def test_a_thousand_lengths_take_a_few_compilations(compilations):
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(1000), np.arange(1, 1001)))
    y = rng.normal(group)
    with compilations() as seen:
        result = fit_groups(MEAN, {"y": y, "g": group}, by="g")
    assert len(seen) <= 8
    assert_allclose(result.params, np.bincount(group, y) / np.bincount(group), atol=1e-7)
    assert_allclose(result.std_errors, np.bincount(group) ** -0.5)


@pytest.mark.slow
def test_a_mask_with_shared_rows_and_estimated_noise():
    rng = np.random.default_rng(0)
    x, y, mask = np.arange(9.0), rng.normal(size=(30, 9)), rng.uniform(size=(30, 9)) < 0.7
    mask[:, :3], mask[0, 2:] = True, False
    result = fit_batch(LINE, {"y": np.where(mask, y, np.nan)}, shared={"x": x}, mask=mask)
    assert result.status[0] == Status.NOT_IDENTIFIED  # two points leave nothing from which to estimate the noise
    curve, band = result.derive(lambda b, d: b[0] + b[1] * d["x"])
    for i in range(1, 30):
        line, covariance = np.polyfit(x[mask[i]], y[i, mask[i]], 1, cov=True)
        assert_allclose(result.params[i], line[::-1], atol=1e-8)
        assert_allclose(result.covariance[i], covariance[::-1, ::-1], rtol=1e-7)
        assert_allclose(curve[i], np.where(mask[i], np.polyval(line, x), np.nan), atol=1e-8)
    assert_allclose(band[1:, 0], result.std_errors[1:, 0])


def test_a_shared_entry_that_has_the_masks_length_by_chance():
    model = Model(lambda b, d: -((d["y"] - d["x"] @ b) ** 2) / 2, priors.Normal("centre", 1), init=np.zeros(3))
    x, y, centre = np.arange(9.0).reshape(3, 3), np.array([[1.0, 2, 4]]), np.array([1.0, 0, -1])
    result = fit_batch(model, {"y": y}, shared={"x": x, "centre": centre}, mask=[[1, 0, 1]])
    assert_allclose(result.params[0], np.linalg.solve(x[::2].T @ x[::2] + np.eye(3), x[::2].T @ y[0, ::2] + centre))


def test_a_mask_that_cannot_be_honoured_raises():
    t, y = np.arange(4.0), np.ones((2, 4))
    with pytest.raises(ValueError, match="do not close over it"):
        fit_batch(Model(lambda a, d: -((d["y"] - a * t) ** 2), init=0.0), {"y": y}, mask=[[1, 1, 0, 1], [1, 1, 1, 1]])
    with pytest.raises(ValueError, match="where="):
        fit_batch(MEAN, {"y": y}, mask=[True, False])


def test_a_problem_with_too_few_rows_for_the_model_harms_no_other():
    model = Model(MEAN.log_likelihood, init=lambda d: d["y"].max())
    result = fit_batch(model, {"y": np.ones((2, 3))}, mask=[[0, 0, 0], [1, 0, 1]])
    assert result.status.tolist() == [Status.NON_FINITE, Status.CONVERGED]


TABLE = {
    "site": ["b", "a", "b", "a", "b", "a", "b"],
    "arm": [2, 1, 1, 1, 2, 1, 1],
    "dose": [4.0, 1, 2, 1, 4, 1, 2],
    "y": [8.0, 1, 4, 2, 16, 6, 8],
    "note": list("abcdefg"),
}


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_groups_by_several_columns(kind):
    model = Model(lambda a, d: stats.norm.logpdf(d["y"], a * d["dose"].reshape(())), init=0.0)
    result = fit_groups(model, kind(TABLE), by=["site", "arm"], per_group=["dose"])
    assert result.groups.tolist() == [("a", 1), ("b", 1), ("b", 2)]
    assert_allclose(result.params, 3)
    assert list(result.to_frame()) == ["site", "arm", "params", "params_se", "log_posterior", "status"]


def test_rows_keep_their_order_within_a_group():
    model = Model(lambda a, d: -((a - d["y"][0] + d["y"][-1]) ** 2), init=0.0)
    result = fit_groups(model, TABLE | {"y": np.arange(7.0) ** 2}, by="site")
    assert_array_equal(result.groups, ["a", "b"])
    assert_allclose(result.params, [1 - 25, 0 - 36])


def test_a_missing_value_fails_only_its_group_and_the_summary_names_it():
    table = pd.DataFrame(TABLE).astype({"y": "Int64"})
    table.loc[1, "y"] = pd.NA
    result = fit_groups(MEAN, table, by="site")
    assert result.status.tolist() == [Status.NON_FINITE, Status.CONVERGED]
    assert "NON_FINITE: 1 (at 'a')" in result.summary()


@pytest.mark.parametrize(
    ("table", "arguments", "error", "message"),
    [
        ({}, {"by": "sites"}, ValueError, "Did you mean 'site'"),
        ({}, {"per_group": "dose"}, ValueError, "varies within the group site = b"),
        ({}, {"shared": {"y": 1}}, ValueError, "'y' is both"),
        ({"y": [1, 2]}, {}, ValueError, "Column 'y' has shape"),
        ({"y": list("1234567")}, {}, TypeError, "'y', but it does not hold numbers"),
        ({"site": [*"aabbb", None, "a"]}, {}, ValueError, "no label in row 5"),
        ({"site": [1, np.nan, 1, 1, 1, 1, 1]}, {}, ValueError, "no label in row 1"),
    ],
)
def test_a_bad_table_raises(table, arguments, error, message):
    with pytest.raises(error, match=message):
        fit_groups(MEAN, TABLE | table, **{"by": "site"} | arguments)


@pytest.mark.slow
def test_no_rows_at_all_with_estimated_noise():
    model = Model(likelihoods.Normal(lambda m, d: m), init=0.0)
    result = fit_batch(model, {"y": [[1.0, 2], [3, 4]]}, mask=[[True, True], [False, False]])
    assert result.status.tolist() == [Status.CONVERGED, Status.NOT_IDENTIFIED]
    assert not result.notes
