"""What every prior, likelihood, constraint and search promises. Those of docs/extending.md are a user's own."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy import integrate

from jaxmap import Model, Status, constraints, fit, likelihoods, priors, solvers
from jaxmap.data.batch import lone_batch
from jaxmap.jobs import prepare
from jaxmap.options import Options
from jaxmap.solvers.attempts import SOLVERS
from tests.conftest import slow_but

BLOCKS = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/extending.md").read_text("utf-8"), re.S)
OWN = {"__name__": __name__}
exec("\n".join(block for block in BLOCKS if "assert " not in block), OWN)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def every(module, base):
    """So that a new one is tested, or else has to be given its arguments here."""
    classes = inspect.getmembers(module, inspect.isclass)
    return {name: kind for name, kind in classes if issubclass(kind, base) and kind is not base and name[0] != "_"}


PRIORS = every(priors, priors.Prior) | {"Logistic": OWN["Logistic"]}
PRIOR_ARGUMENTS = {"StudentT": (5, 1, 2), "HalfNormal": (2,), "LogNormal": (0.3, 0.5)}


@pytest.mark.parametrize("name", [name for name in PRIORS if name not in ("Dirichlet", "MultivariateNormal")])
def test_a_prior_is_normalised_on_its_support_and_is_as_it_declares(name):
    arguments = PRIOR_ARGUMENTS.get(name, (2.0, 3.0))
    prior = PRIORS[name](*arguments)
    density, (low, high) = jax.jit(lambda x: jnp.exp(prior.log_density(x))), prior.support.stated_bounds()
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    middle = prior.marginal(*arguments).ppf(0.3)
    assert prior.has_marginal
    assert_allclose(
        [integrate.quad(density, low, middle)[0], integrate.quad(density, middle, high)[0]], [0.3, 0.7], 1e-5
    )

    weight, centre = prior.kink((), {}) if prior.has_kink else (0, 0)
    assert_allclose(
        np.exp(prior.smooth_log_density(jnp.array(middle), None, {}) - weight * abs(middle - centre)), density(middle)
    )


FAMILIES = every(likelihoods, likelihoods.Likelihood) | {"Exponential": OWN["Exponential"]}
LINE, COUNTS = np.linspace(-60, 60, 120_001), np.arange(200.0)
OUTCOMES = {  # the arguments, every outcome, and the width of each
    "Normal": ((1.5,), LINE, 1e-3),
    "StudentT": ((9, 1.5), LINE, 1e-3),
    "Poisson": ((), COUNTS, 1),
    "NegativeBinomial": ((2.5,), COUNTS, 1),
    "Bernoulli": ((), COUNTS[:2], 1),
    "Binomial": ((7,), COUNTS[:8], 1),
    "Exponential": ((), LINE[60_000:] + 5e-4, 1e-3),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_likelihood_is_normalised_and_its_information_is_the_variance_of_its_score(name):
    arguments, y, width = OUTCOMES[name]
    family = FAMILIES[name](lambda mean, data: mean, *arguments)
    logarithms, scores = jax.jit(lambda: jax.jvp(lambda mean: family(mean, {"y": y}), (0.4,), (1.0,)))()
    shares = np.exp(logarithms) * width
    assert shares.sum() == pytest.approx(1, rel=1e-5)

    assert family.knows_its_information
    (_, weights), (slopes, _) = jax.jvp(lambda mean: family.fisher(mean, {"y": y[:1]}), (0.4,), (1.0,))
    information = sum((weight * slope)[0] ** 2 for weight, slope in zip(weights, slopes, strict=True))
    assert information == pytest.approx(shares @ np.square(scores), rel=1e-4)


CONSTRAINTS = {
    "interval": (constraints.interval(0, 2), [0.5, 1.5], [0.5, 2.5]),
    "simplex": (constraints.simplex, [0.2, 0.3, 0.5], [0.2, 0.3, 0.6]),
    "ordered": (constraints.ordered, [-1, 0.5, 2], [1, 0.5, 2]),
    "positive_definite": (constraints.positive_definite, [[2, 1], [1, 3]], [[1, 2], [2, 1]]),
    "own": (OWN["Decreasing"](), [2, 0.5, -1], [2, 0.5, 1]),
}


@pytest.mark.parametrize(("constraint", "inside", "outside"), CONSTRAINTS.values(), ids=CONSTRAINTS)
def test_a_constraint_maps_its_set_onto_its_box(constraint, inside, outside):
    inside, outside = jnp.array(inside, float), jnp.array(outside, float)
    stated = (s if b is None else b for s, b in zip((-np.inf, np.inf), constraint.stated_bounds(), strict=True))
    low, high = constraint.bounds(inside.shape, *stated)
    z, beyond = constraint.to_box(inside), constraint.to_box(outside)
    assert z.shape == constraint.box_shape(inside.shape)
    assert np.all((low < z) & (z < high))
    assert not np.all((low <= beyond) & (beyond <= high))
    assert_allclose(constraint.to_value(z), inside, rtol=1e-6)
    moved = z.at[0].mul(1.1)
    assert constraint.is_elementwise == np.array_equal(constraint.to_value(moved), moved)


SEARCHES = SOLVERS | {"newton_cg": solvers.NewtonCG(), "adam": solvers.Optax(optax.adam(0.05)), "own": OWN["Descent"]()}
T = np.linspace(0, 3, 12)


def searched(solver, most):
    """Where it ends by itself, with no Newton's method to finish for it, and after how many steps."""
    curve = likelihoods.Normal(lambda p, d: p[0] * jnp.exp(-p[1] * T), scale=0.1)
    model, data = Model(curve, init=np.array([1.0, 0.5]), constraints=constraints.positive), {"y": 2 * np.exp(-T)}
    problem = solvers.Problem(
        prepare(model, lone_batch(data), Options.parse({})).fitters[0].posterior, data, model.init
    )

    @jax.jit
    def run(most):
        goal, first = solvers.Goal(jnp.array(1e-4), most), solver.init(problem, problem.first_point())
        state = jax.lax.while_loop(lambda state: ~state.done, lambda state: solver.step(problem, state, goal), first)
        return solver.position(problem, state.x), state.steps

    return [run(jnp.int32(steps)) for steps in most]


@pytest.mark.parametrize("name", slow_but(SEARCHES, "bfgs", "own"))
def test_a_search_reaches_the_mode_alone_and_keeps_to_its_steps(name):
    (end, steps), (_, few) = searched(SEARCHES[name], [2000, 2])
    assert_allclose(end, [2, 1], atol=0.05 if name == "anneal" else 2e-3)
    assert few <= 2 < steps <= 2000


@pytest.mark.slow
def test_that_contract_fails_a_search_that_diverges():
    ((end, _),) = searched(solvers.Optax(optax.sgd(1e6)), [2000])
    assert not np.allclose(end, [2, 1], atol=0.05)


def test_a_class_whose_settings_would_be_ignored_is_refused():
    class Wide(priors.Normal):
        scale: float = 10.0

    class Jump(solvers.Solver):
        def __init__(self, to):
            self.to = to

    with pytest.raises(TypeError, match="@dataclass"):
        Wide()
    with pytest.raises(TypeError, match="@dataclass"):
        fit(Model(lambda x, d: -(x**2), init=1.0), solver=Jump(1.0))


@pytest.mark.slow
def test_a_search_that_never_ends_is_stopped_and_a_support_is_never_left():
    class Endless(OWN["Descent"]):
        def step(self, problem, state, goal):
            return state._replace(steps=state.steps + 1)

    class Exponential(priors.Prior):
        support = constraints.positive

        def logpdf(self, x):
            return -x

    assert fit(Model(lambda x, d: -(x**2), init=1.0), solver=Endless(), max_steps=20).status == Status.MAX_STEPS
    near = likelihoods.Normal(lambda x, d: x, 1.0)
    model = Model(near, Exponential(), init=np.array([2.0, 1.0]), constraints=OWN["Decreasing"]())
    assert fit(model, {"y": [4.0, -1.0]}).status == Status.STALLED
