"""Plots, notebook display and data frames."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxmap
from jaxmap import likelihoods, plots
from jaxmap.report import write_report
from jaxmap.results.curves import Curves

T = np.array([1.0, 2.0, 4.0])
TABLE = {"id": np.repeat(["<b>", "good", "lost", "poor"], 3), "t": np.tile(T, 4)}
TABLE["y"] = 2 * TABLE["t"] + np.array([0, 0.2, 0, 0, 0, 0, 0, np.nan, 0, 3, -3, 1])
LINE = jaxmap.Model(likelihoods.Normal(lambda a, d: a * d["t"], scale=0.5), init=1.0)


@pytest.fixture(scope="module")
def result():
    return jaxmap.fit_groups(LINE, TABLE, by="id")


def test_the_band_is_the_interval_of_the_mean(result):
    curve = Curves(result, None, None, None)(1)
    assert (curve.x_name, len(curve.grid) > 100) == ("t", True)
    assert_allclose(curve.mean, 2 * curve.grid)
    assert_allclose(curve.high - curve.mean, 1.959964 * 0.5 / np.sqrt(21) * curve.grid, rtol=1e-6)


def test_a_mean_that_mixes_rows_is_drawn_at_the_data_alone(result):
    curve = Curves(result, None, lambda a, d: a * d["t"] - d["t"].mean(), "y")(1)
    assert_allclose(curve.mean, 2 * T - T.mean())


def test_which_fits_are_shown(result):
    titles = {w: [a.get_title() for a in plots.fits(result, w, count=1).axes] for w in ("typical", "worst", "failed")}
    assert titles == {"typical": ["<b>"], "worst": ["poor"], "failed": ["lost\nnon_finite"]}
    assert [bar.get_width() for bar in plots.statuses(result).axes[0].patches] == [3, 1]
    assert sum(bar.get_height() for bar in plots.parameters(result).axes[0].patches) == 3


def test_a_stored_result_has_a_report_without_curves(result, tmp_path):
    result.save(tmp_path / "fits.npz", evidence=False)
    write_report(jaxmap.load(tmp_path / "fits.npz"), tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8").count("<svg") == 2


def test_a_notebook_shows_a_table_with_labels_as_text():
    page = jaxmap.fit_groups(LINE, TABLE | {"y": TABLE["y"][np.roll(np.arange(12), 6)]}, by="id")._repr_html_()
    assert "<th>median</th>" in page
    assert "&lt;b&gt;" in page


@pytest.mark.parametrize("library", [pd, pl])
def test_data_frames_in_and_out(result, library):
    frame = jaxmap.fit_groups(LINE, library.DataFrame(TABLE), by="id").to_frame(library.__name__)
    assert isinstance(frame, library.DataFrame)
    assert list(frame["id"] == "good") == [False, True, False, False]
    assert list(frame["status"] == "converged") == [True, True, False, True]
    assert_allclose(frame["params"], result.params)
