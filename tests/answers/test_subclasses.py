"""A user's own prior, likelihood or constraint, against closed forms."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

from jaxmap import Model, fit, fit_batch, likelihoods, priors
from jaxmap.constraints import Constraint

pytestmark = pytest.mark.slow


def near(x, d):
    return norm.logpdf(d["y"], x)


def test_a_lasso_with_another_weight_and_a_ridge():
    class ElasticNet(priors.Laplace):
        def logpdf(self, x, *arguments):
            return 2 * super().logpdf(x, *arguments) - 0.5 * x**2

    result = fit_batch(Model(near, ElasticNet(0, 1), init=1.0), {"y": [5.0, 1.5, -1.5, -3.0]})
    assert result.converged.all()
    assert_allclose(result.params, [1.5, 0, 0, -0.5], atol=1e-9)


def test_likelihoods():
    class FirstThree(likelihoods.Normal):
        def logpdf(self, y, location, *arguments):
            return jnp.array([1.0, 1, 1, 0]) * super().logpdf(y, location, jnp.ones(()))

    class Exponential(likelihoods.Likelihood):
        def logpdf(self, y, location):
            return -y / location - jnp.log(location)

    modes = [fit(Model(kind(lambda m, d: m), init=1.0), {"y": [1.0, 2, 3, 10]}) for kind in (FirstThree, Exponential)]
    assert_allclose([[result.params, result.std_errors] for result in modes], [[2, 3**-0.5], [4, 2]], rtol=1e-3)


def test_a_constraint_with_its_own_bounds():
    class Unit(Constraint):
        def bounds(self, shape, low, high):
            return 0.0, 1.0

    result = fit_batch(Model(near, init=0.5, constraints=Unit()), {"y": [3.0, 0.6]})
    assert_allclose(result.params, [1, 0.6])
    low, high = result.interval()
    assert 0 < low[1] < high[1] < 1


def test_a_constraint_with_its_own_map_that_changes():
    @dataclass(eq=False)
    class Above(Constraint):
        floor: float

        def to_value(self, z):
            return self.floor + jnp.exp(z)

        def to_box(self, value):
            return jnp.log(value - self.floor)

    above = Above(0.0)
    model = Model(near, init=5.0, constraints=above)
    for above.floor in 0.0, 2.0:
        gap = 3 - above.floor  # the mode of -(x - 3)^2 / 2 + log(x - floor)
        expected = above.floor + (gap + np.sqrt(gap**2 + 4)) / 2
        assert fit(model, {"y": 3.0}, jacobian=True).params == pytest.approx(expected, rel=1e-5)
