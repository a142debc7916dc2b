"""Formulas, against NumPy and SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jaxmap.cli.expressions import MOST_CHARACTERS, parse
from jaxmap.cli.formulas import LIKELIHOODS, PRIORS, Formula

X, Y = np.array([0.5, 1.0, 2.0]), np.array([0.0, 1.0, 1.0])


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-x^2 + 2^-1 * x**3", -(X**2) + X**3 / 2),
        ("2^3^2 + 007 + 1e-1 + .5", 519.6),
        ("lambda * Sepal.Length / `dose (mg)`", 3 * X / 4),
        ("where(x > 0.7, max(x), min(x, 0.2)) + (x == 1)", [0.2, 3, 2]),
        ("expit(x) * log10(x) - mean(x) * sin(pi / 2)", special.expit(X) * np.log10(X) - X.mean()),
        ("polynomial(x, 2) @ [1, 2, 3] + x[2]", 3 + 2 * X + 3 * X**2),
        ("9^9^9^9", np.inf),
    ],
)
def test_arithmetic(text, expected):
    data = {"x": X, "Sepal.Length": X, "dose (mg)": 4.0}
    assert_allclose(parse(text, "model")({"lambda": 3.0}, data), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "no place"),
        ("eval(x)", "Unknown function 'eval'"),
        ("(x).real", "no place"),
        ("exp(x)(x)", "not arithmetic"),
        ("[x for x in y]", "Cannot read"),
        ("epx(x)", "Did you mean 'exp'"),
        ("exp(x, x)", "takes 1"),
        ("2 x", "Cannot read"),
        ("x[3]", r"x\[3\] is out of range"),
        ("-" * 150 + "x", "100 levels"),
        ("(" * 1500 + "x" + ")" * 1500, "nested"),
        ("x" * (MOST_CHARACTERS + 1), "limit"),
        ("polynomial(x, 1e9)", "whole number from 0"),
    ],
)
def test_what_is_not_arithmetic_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text, "model")({}, {"x": X})


P = special.expit(0.3 * X)
FAMILIES = {
    "Normal(a * x, 2 * s)": stats.norm(0.3 * X, 3).logpdf(Y),
    "StudentT(a * x, 4, scale=s)": stats.t(4, 0.3 * X, 1.5).logpdf(Y),
    "Poisson(exp(a * x))": stats.poisson(np.exp(0.3 * X)).logpmf(Y),
    "NegativeBinomial(a * x, s)": stats.nbinom(1.5, 1.5 / (1.5 + 0.3 * X)).logpmf(Y),
    "Bernoulli(expit(a * x))": stats.bernoulli(P).logpmf(Y),
    "Binomial(expit(a * x), 3)": stats.binom(3, P).logpmf(Y),
    "Binomial(3, expit(a * x))": stats.binom(3, P).logpmf(Y),
}


def test_every_likelihood():
    assert {text.partition("(")[0] for text in FAMILIES} == set(LIKELIHOODS)
    for text, expected in FAMILIES.items():
        formula = Formula(f"y ~ {text}", {"a": {"init": 1}}, ["s"])
        assert formula.columns == ["y", "x"]
        assert_allclose(formula.model.log_likelihood({"a": 0.3}, {"x": X, "y": Y, "s": 1.5}), expected, rtol=1e-12)


def test_every_prior():
    special_arguments = {"MultivariateNormal": "[0, 0], [[1, 0], [0, s]]", "HalfNormal": "s", "Dirichlet": "s"}
    for name, prior in PRIORS.items():
        given = special_arguments.get(name, "1 / 4, s")
        model = Formula("y ~ w[0]", {"w": {"init": [0.4, 0.6], "prior": f"{name}({given})"}}, ["s"]).model
        direct = {"MultivariateNormal": ([0, 0], np.diag([1, 1.5])), "HalfNormal": [1.5], "Dirichlet": [1.5]}
        expected = prior(*direct.get(name, (0.25, 1.5))).log_density(np.array([0.4, 0.6]))
        assert_allclose(model.total_log_prior({"w": np.array([0.4, 0.6])}, {"s": 1.5}), expected)
