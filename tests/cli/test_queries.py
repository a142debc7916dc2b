"""Formulas in SQL, against the same ones in JAX and against pandas."""

import duckdb
import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxmap.cli.expressions import parse
from jaxmap.cli.queries import _FUNCTIONS, Query, Term, Translator

X = np.array([-2, -1e-12, 0, 0.3, 1, 7, np.inf])
FRAME = pd.DataFrame({"x": [*X, np.nan], "g": list("abababab"), "record": range(8), "place": 0, "line": 0})


def computed(text):
    query = Query()
    term = Translator(query, Term, None, lambda: [Term("g")])(parse(text, "where").node)
    sql = f"SELECT {term.name} FROM ({query.sql('FROM rows')}) ORDER BY record"
    return duckdb.from_df(FRAME).query("rows", sql).df().to_numpy(float)[:, 0]


CALLS = [f"{name}({', '.join(['x', '0.5', 'x'][:count])})" for name, count in _FUNCTIONS if "gamma" not in name]
OTHERS = ["gammaln(abs(x) + 3)", "-x^2 / 4 + 2^-x", "1 / x", "x > 0 and not x >= 7 and x != 1", "x == 0 or x <= -2"]


def test_each_operation_is_that_of_a_model_and_passes_a_missing_value_on():
    for text in CALLS + OTHERS:
        with jax.enable_x64(True):
            assert_allclose(computed(text), [*parse(text, "model")({}, {"x": X}), np.nan], rtol=1e-13, err_msg=text)


@pytest.mark.parametrize("name", ["sum", "mean", "median", "max", "min"])
def test_a_group_skips_missing_cells(name):
    expected = FRAME.x.clip(upper=9).groupby(FRAME.g).transform(name)
    assert_allclose(computed(f"{name}(min(x, 9))"), expected)


def test_deep_nesting_does_not_multiply_the_query():
    assert_allclose(computed("max(" * 90 + "x" + ", 1)" * 90), np.maximum(FRAME.x, 1))


def test_what_is_not_a_number_is_missing_and_so_not_the_largest():
    assert_allclose(computed("log(x) > 0")[:3], [np.nan, np.nan, 0])
