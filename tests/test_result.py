import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit

import jaxmap
from jaxmap import Model, Status, fit, fit_batch

SCALE = 0.1
MODEL = Model(
    lambda p, d: stats.norm.logpdf(d["y"], jnp.stack([p["free"], p["rate"], p["share"], p["debt"]]), SCALE),
    init={"free": 0.0, "rate": 1.0, "share": 0.5, "debt": -1.0},
    constraints={"rate": jaxmap.positive, "share": jaxmap.interval(0, 1), "debt": jaxmap.interval(None, 0)},
)


@pytest.fixture(scope="module")
def result():
    return fit_batch(MODEL, {"y": [[1, 0.15, 0.9, -0.2], [2, -1, 0.5, -3], [np.nan] * 4]})


def test_intervals_stay_inside(result):
    half = 1.959964 * SCALE * np.array([-1, 1])
    found = {name: [end[name][0] for end in result.interval()] for name in MODEL.init}
    assert_allclose(found["free"], 1 + half, rtol=1e-6)
    assert_allclose(found["rate"], 0.15 * np.exp(half / 0.15), rtol=1e-5)
    assert_allclose(found["share"], expit(logit(0.9) + half / 0.09), rtol=1e-5)
    assert_allclose(found["debt"], -0.2 * np.exp(-half / 0.2), rtol=1e-5)
    assert np.isnan(result.interval()[0]["rate"][1:]).all()
    with pytest.raises(ValueError, match="level"):
        result.interval(95)


def test_derive(result):
    values, errors = result.derive(lambda p, d: {"product": p["free"] * p["share"], "gap": d["y"][:2] - p["rate"]})
    assert_allclose(values["product"], [0.9, 1, np.nan], rtol=1e-6)
    assert_allclose(errors["product"], SCALE * np.hypot([1, 2, np.nan], [0.9, 0.5, 0]), rtol=1e-6)
    assert_allclose(errors["gap"], [[SCALE] * 2, [np.nan] * 2, [np.nan] * 2])


def test_frame_and_summary(result):
    frame = result.to_frame()
    assert list(frame)[:4] == ["debt", "debt_se", "free", "free_se"]
    assert frame["status"].tolist() == ["converged", "converged", "non_finite"]
    assert_array_equal(frame["rate"], result.params["rate"])
    assert "2 of 3 problems converged" in result.summary()
    assert "NON_FINITE: 1 (at 2)" in result.summary()


def test_one_problem_has_no_problem_axis():
    one = fit(MODEL, {"y": [2, -1, 0.5, -3]})
    assert one.status is Status.CONVERGED
    assert (one.params["free"].shape, one.covariance.shape, len(one.to_frame())) == ((), (4, 4), 1)
    assert "at bound" in repr(one)
    assert_allclose(one.derive(lambda p, d: 2 * p["free"]), [4, 2 * SCALE])


def test_a_result_can_be_pickled(result):
    assert pickle.loads(pickle.dumps(result)).summary() == result.summary()
