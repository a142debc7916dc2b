"""Saved results."""

import collections
import datetime
import json
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmap
from jaxmap import conjugate, likelihoods
from jaxmap.jobs import archive
from jaxmap.objective.coordinates import Layout

MEMBERS = "params std_errors covariance at_bound log_likelihood log_posterior log_evidence status steps modes_found"
MEMBERS += " noise_scale degrees_of_freedom groups names hyperparameters"


def assert_same(found, expected):
    for name in MEMBERS.split():
        jax.tree.map(assert_array_equal, getattr(found, name), getattr(expected, name))
    jax.tree.map(assert_array_equal, found.interval(), expected.interval())
    assert found.summary() == expected.summary()


def sample():
    """What tests/data/version_1.npz holds."""
    line = likelihoods.Normal(lambda p, d: p["line"][0] + p["line"][1] * d["t"])
    model = jaxmap.Model(line, init={"line": (1.0, 1.0)}, constraints={"line.1": jaxmap.positive})
    table = {"site": np.repeat(np.array(["007", "é", "lost"], object), 3), "plot": np.repeat([1, 2, 3], 3)}
    table |= {"t": np.tile([0, 1, 2], 3), "y": [1, 3.5, 5, 3, 2.5, 1, 0, np.nan, 0]}
    return jaxmap.fit_groups(model, table, by=["site", "plot"], starts=2)


@pytest.mark.parametrize("mapped_from", [0, 2**26])
@pytest.mark.slow
def test_a_result_comes_back_whole(tmp_path, monkeypatch, mapped_from):
    monkeypatch.setattr(archive, "_MAPPED", mapped_from)
    result = sample()
    result.save(tmp_path / "fits.npz")
    loaded = jaxmap.load(tmp_path / "fits.npz")
    assert isinstance(loaded.flat.params.base, np.memmap) == (mapped_from == 0)
    loaded.save(tmp_path / "fits.npz")
    assert_same(jaxmap.load(tmp_path / "fits.npz"), result)
    assert_same(loaded, result)


def test_version_1_opens_in_jaxmap_and_in_numpy():
    path = Path(__file__).parent / "version_1.npz"
    result = jaxmap.load(path)
    assert result.groups.tolist() == [("007", 1), ("lost", 3), ("é", 2)]
    assert result.status.tolist() == [0, jaxmap.Status.NON_FINITE, 0]
    assert_allclose(result.params["line"], [[7 / 6, np.nan, 13 / 6], [2, np.nan, 0]])
    assert result.at_bound["line"][1].tolist() == [False, False, True]
    assert result.std_errors["line"][1][0] == pytest.approx(np.sqrt(1 / 12))
    assert result.degrees_of_freedom[0] == 1
    assert np.isfinite(result.log_evidence[0])
    with np.load(path, allow_pickle=False) as file:
        assert json.loads(file["jaxmap.json"])["names"] == ["line.0", "line.1"]
        assert_array_equal(file["covariance"], result.covariance)


def test_closed_forms(tmp_path):
    design, y = jaxmap.bases.polynomial(np.arange(5), 1), np.random.default_rng(0).normal(size=(2, 3, 5))
    for result in (
        conjugate.normal_mean(y[0, 0], noise_scale=1, prior_scale=2),
        conjugate.ridge(design, y, noise_scale=None, prior_scale=1),
    ):
        result.save(tmp_path / "fits.npz")
        assert_same(jaxmap.load(tmp_path / "fits.npz"), result)
    assert_array_equal(
        jaxmap.load(tmp_path / "fits.npz").predict(design, noise=True), result.predict(design, noise=True)
    )


@jax.tree_util.register_dataclass
@dataclass
class Own:
    z: float
    a: float


Pair = collections.namedtuple("Pair", "z a")


def test_trees_and_labels_of_any_kind(tmp_path):
    base = conjugate.ridge(np.eye(2), [[1.0, 2.0]], noise_scale=1, prior_scale=1)
    labels = {"day": np.array([datetime.date(2020, 1, 2)]), "time": np.array(["2020"], "datetime64[s]")}

    def round_trip(tree):
        replace(base, layout=Layout.of(tree), labels=labels).save(tmp_path / "fits.npz")
        return jaxmap.load(tmp_path / "fits.npz")

    for tree in ([0, {3: 0, 4: None}], collections.OrderedDict(z=0, a=0), np.zeros(2)):
        assert round_trip(tree).layout == Layout.of(tree)
    assert_allclose([round_trip(Pair(0, 0)).params.a, round_trip(Own(0, 0)).params["a"]], 1)
    assert round_trip([0, 0]).groups[0] == ("2020-01-02", datetime.datetime(2020, 1, 1))


def test_a_damaged_or_later_file_is_refused(tmp_path):
    path = tmp_path / "fits.npz"
    conjugate.normal_mean(np.ones((900, 2)), noise_scale=1, prior_scale=1).save(path)
    whole = path.read_bytes()
    for damaged in (whole[:-30], whole[:2000] + b"\x01" + whole[2001:], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot be read as a whole"):
            jaxmap.load(path)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("jaxmap.json", '{"version": 2}')
    with pytest.raises(ValueError, match="needs a newer jaxmap"):
        jaxmap.load(path)
