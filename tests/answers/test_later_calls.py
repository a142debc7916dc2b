"""What is asked of a result after the fit describes the model and the data as they were fitted."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_equal
from scipy import stats

import jaxmap
from jaxmap import Model, fit, fit_batch, priors
from jaxmap.jobs import archive
from jaxmap.likelihoods import Normal

Y = np.random.default_rng(0).normal(2, 1, (4, 5))


@pytest.mark.parametrize("dtype", ["float64", pytest.param("float32", marks=pytest.mark.slow)])
def test_the_evidence_is_that_of_the_model_as_fitted(dtype):
    scale = np.ones(1)
    model = Model(lambda m, d: norm.logpdf(d["y"], m), lambda m, d: norm.logpdf(m, 0, scale), init=0.0)
    result = fit(model, {"y": Y[0]}, dtype=dtype)
    scale[:] = 10
    assert result.log_evidence == pytest.approx(stats.multivariate_normal.logpdf(Y[0], cov=np.eye(5) + 1))


def test_overwritten_data_raise(tmp_path):
    y, spare = Y.copy(), np.ones(3)
    result = fit_batch(Model(lambda m, d: -((d["y"] - m) ** 2), init=0.0), {"y": y}, shared={"spare": spare})
    y[3, 4], spare[0] = 0, 0
    calls = [lambda: result.log_evidence, lambda: result.save(tmp_path / "a")]
    calls += [lambda name=name: result.derive(lambda m, d: m * d[name]) for name in ("y", "spare")]
    for call in calls:
        with pytest.raises(ValueError, match="overwritten"):
            call()
    assert_allclose(result.derive(lambda m, d: 2 * m)[0], 2 * Y.mean(1))


@pytest.mark.slow
def test_the_interval_of_a_variance_is_positive():
    def log_likelihood(c, d):
        return jax.scipy.stats.multivariate_normal.logpdf(d["y"], jnp.zeros(2), c)

    result = fit(Model(log_likelihood, init=np.eye(2), constraints=jaxmap.positive_definite), {"y": Y[:2].T - 2})
    variances, errors = np.diag(result.params), np.diag(result.std_errors)
    assert_allclose(np.diag(result.interval()[0]), variances * np.exp(-1.959964 * errors / variances), rtol=1e-6)


def test_damage_to_a_mapped_array_is_found_and_permissions_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_MAPPED", 1000)
    path, result = tmp_path / "r.npz", jaxmap.conjugate.normal_mean(np.ones((9000, 1)), noise_scale=1, prior_scale=1)
    result.save(path)
    path.chmod(0o640)
    result.save(path)
    assert os.name != "posix" or path.stat().st_mode & 0o777 == 0o640
    with path.open("r+b") as file:
        file.seek(30_000)
        file.write(b"damage")
    with pytest.raises(ValueError, match="CRC"):
        jaxmap.load(path)


@pytest.mark.slow
def test_empirical_bayes_is_saved_whole(tmp_path):
    model = Model(Normal(lambda a, d: a, scale=1), priors.Normal(0, "tau"), init=0.0)
    result = jaxmap.empirical_bayes(model, {"y": Y}, learn={"tau": jaxmap.positive}, shared={"tau": 1.0})
    result.save(tmp_path / "r.npz")
    loaded = jaxmap.load(tmp_path / "r.npz")
    assert loaded.summary() == result.summary()
    assert_equal(vars(loaded) | {"fit": None}, vars(result) | {"fit": None})
    assert_equal(loaded.fit.log_evidence, result.fit.log_evidence)
