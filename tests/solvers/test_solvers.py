"""One contract for every route to the mode."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy import stats
from numpy.testing import assert_allclose
from scipy import optimize, sparse, special
from scipy.sparse.linalg import spsolve
from sklearn import mixture

import jaxmap
from jaxmap import Model, Status, fit, fit_batch, likelihoods, priors, solvers
from jaxmap.mixtures import GaussianMixture
from jaxmap.solvers.attempts import SOLVERS
from tests.conftest import slow_but

T = np.linspace(0, 3, 12)
CURVE = Model(
    likelihoods.Normal(lambda p, d: p["a"] * jnp.exp(-p["k"] * T) + p["floor"], scale=0.1),
    {"k": priors.Normal(1, 2)},
    init={"a": 1.0, "floor": 0.5, "k": 0.5},
    constraints={"floor": jaxmap.positive, "k": jaxmap.interval(0, 5)},
)
Y = np.random.default_rng(0).normal(2 * np.exp(-T), 0.1, (24, 12))
Y[5, 5] = np.nan
SCHEDULED = optax.chain(optax.clip(10.0), optax.sgd(optax.warmup_cosine_decay_schedule(0, 1e-3, 50, 2000), 0.9))
BY_NAME = optax.partition(
    {"fast": optax.adam(0.1), "slow": optax.adam(0.02)}, {"a": "fast", "floor": "slow", "k": "slow"}
)
EVERY = SOLVERS | {"auto": "auto", "cg_steps": solvers.NewtonCG(), "sgd": SCHEDULED, "by_name": BY_NAME}
EVERY |= {"optax_lbfgs": optax.lbfgs(), "diverging": optax.sgd(1e6)}


@pytest.mark.parametrize("name", slow_but(EVERY, "auto"))
def test_contract(name):
    result = fit_batch(CURVE, {"y": Y}, solver=EVERY[name])
    assert result.status.tolist() == [0] * 5 + [Status.NON_FINITE] + [0] * 18
    assert 3 < result.at_bound["floor"].sum() < 20
    for i in np.flatnonzero(result.converged):
        expected = optimize.least_squares(
            lambda p, i=i: np.append((p[0] * np.exp(-p[2] * T) + p[1] - Y[i]) / 0.1, (p[2] - 1) / 2),
            [2, 0.1, 1], bounds=([-np.inf, 0, 0], [np.inf, np.inf, 5]), xtol=1e-14, ftol=1e-14, gtol=1e-14,
        )  # fmt: skip
        assert_allclose(result.flat.params[i], expected.x, atol=2e-5)
    if name != "cg_steps":
        assert_allclose(result.flat.std_errors, fit_batch(CURVE, {"y": Y}).flat.std_errors, rtol=2e-3)
    assert not fit_batch(CURVE, {"y": Y}, solver=EVERY[name], max_steps=2).converged.any()


@pytest.mark.parametrize("name", ["bfgs", "lbfgs", "cg", "jax_scipy_bfgs", "cg_steps"])
@pytest.mark.slow
def test_a_search_gets_there_itself_and_no_false_mode_is_believed(name):
    def f(x, d):
        bowl = 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2
        return -jnp.stack([bowl, jnp.exp(x[0]) + x[1] ** 2, (x[0] * x[1] - 2) ** 2, x[0] ** 3 + x[1] ** 2]) @ d["which"]

    result = fit_batch(Model(f, init=np.array([1.2, -1.0])), {"which": np.eye(4)}, solver=EVERY[name])
    assert result.converged.tolist() == [True, False, False, False]
    assert_allclose(result.params[0], 1, atol=1e-4)
    assert result.steps[0] < 150


def test_an_equal_optimiser_does_not_recompile_and_another_does(compilations):
    model = Model(lambda x, d: -((x - 3) ** 2), init=0.0)
    assert fit(model, solver=optax.sgd(0.25), max_steps=2).params == pytest.approx(1.5)
    with compilations() as seen:
        fit(model, solver=optax.sgd(0.25))
    assert not seen
    assert fit(model, solver=optax.sgd(0.125), max_steps=2).params == pytest.approx(0.75)


@pytest.mark.slow
def test_annealing_leaves_local_modes():
    centres = np.random.default_rng(0).uniform(-4, 4, (40, 2))
    model = Model(lambda x, d: 10 * jnp.cos(2 * np.pi * (x - d["c"])) - (x - d["c"]) ** 2, init=np.zeros(2))
    assert np.mean(np.abs(fit_batch(model, {"c": centres}).params - centres) < 1e-3) < 0.5
    assert_allclose(fit_batch(model, {"c": centres}, solver="anneal", seed=1).params, centres, atol=1e-5)


def chain(x, d):
    return -0.5 * (jnp.sum(d["weight"] * (d["y"] - x * d["unit"]) ** 2) + 4 * jnp.sum(jnp.diff(x * d["unit"]) ** 2))


@pytest.mark.parametrize(("size", "solver"), [(100_000, "auto"), (100_000, "lbfgs"), (400, "auto")])
@pytest.mark.slow
def test_large_problems(size, solver):
    rng = np.random.default_rng(0)
    y, unit = rng.normal(size=size), 10 ** rng.uniform(-3, 3, size) if solver == "auto" else np.ones(size)
    model, data = Model(chain, init=np.zeros(size)), {"y": y, "weight": 1.0, "unit": unit}
    result, difference = fit(model, data, solver=solver), sparse.eye(size - 1, size, 1) - sparse.eye(size - 1, size)
    precision = (sparse.eye(size) + 4 * difference.T @ difference).tocsc()
    assert result.converged
    assert np.linalg.norm(result.params * unit - spsolve(precision, y)) < 1e-3
    if size == 400:
        assert_allclose((result.std_errors * unit) ** 2, np.diag(np.linalg.inv(precision.toarray())))
    else:
        assert "skipped" in result.summary()


@pytest.mark.slow
def test_a_large_problem_with_one_flat_direction_or_with_bounds():
    size = 5000
    y = np.random.default_rng(0).normal(size=size)
    model = Model(lambda x, d: -0.5 * d["weight"] * (x - y) ** 2 - 0.5 * (x[0] - x[1]) ** 2, init=np.ones(size))
    assert fit(model, {"weight": np.arange(size) > 1}).status == Status.NOT_IDENTIFIED
    bounded = Model(lambda x, d: y * x - jnp.cosh(x), init=np.ones(size), constraints=jaxmap.positive)
    result = fit(bounded)
    assert result.converged
    assert_allclose(result.params, np.arcsinh(np.maximum(y, 0)), atol=1e-4)
    with pytest.raises(ValueError, match="keeps a matrix"):
        fit(bounded, solver="bfgs")


def outside(function, like, *arguments):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(np.shape(like), jnp.result_type(float)), *arguments)


@pytest.mark.parametrize("unit", [1e-7, 1e5])
@pytest.mark.slow
def test_numerical_derivatives(unit):
    def in_scipy(p, y):
        assert p.dtype == np.float64
        assert p[1] >= 0
        return np.sum(special.log_ndtr((2 * y - 1) * (p[0] * unit + p[1] * T)))

    limits, y = jaxmap.interval(np.array([-np.inf, 0]), None), np.array([[0, 0, 1, 0, 0, 1, 1, 0, 1, 1, 1, 1]])
    data, init = {"y": np.r_[y, 1 - y]}, np.array([0, 1.0])
    result = fit_batch(Model(lambda p, d: outside(in_scipy, 0, p, d["y"]), init=init, constraints=limits), data)
    exact = Model(
        lambda p, d: stats.norm.logcdf((2 * d["y"] - 1) * (p[0] * unit + p[1] * T)), init=init, constraints=limits
    )
    expected = fit_batch(exact, data)
    assert result.converged.all()
    assert result.at_bound[1, 1]
    assert_allclose([result.params, result.std_errors], [expected.params, expected.std_errors], rtol=1e-3)


def test_numerical_derivatives_of_a_prediction():
    def curve(t, a, k):
        return a * np.exp(-k * t)

    result = fit(
        Model(likelihoods.Normal(lambda p, d: outside(lambda p: curve(T, *p), T, p)), init=np.ones(2)), {"y": Y[0]}
    )
    mode, covariance = optimize.curve_fit(curve, T, Y[0])
    assert_allclose(result.params, mode, rtol=1e-5)
    assert_allclose(result.covariance, covariance, rtol=1e-3)


LINKAGE = Model(
    lambda p, d: d["n"] * jnp.log(jnp.stack([2 + p, 1 - p, 1 - p, p])), init=0.1, constraints=jaxmap.interval(0, 1)
)


def hidden_count(p, d):
    return d["n"][0] * p / (2 + p)


@pytest.mark.parametrize("accelerate", [False, True])
def test_em(accelerate):
    solver = solvers.EM(hidden_count, lambda x, d: (x + d["n"][3]) / (x + d["n"][1:].sum()), accelerate)
    result = fit(LINKAGE, {"n": [125, 18, 20, 34]}, solver=solver)
    assert result.params == pytest.approx((15 + np.sqrt(53809)) / 394, abs=1e-7)
    assert result.steps <= (4 if accelerate else 12)
    with pytest.raises(ValueError, match="cannot honour"):
        fit(LINKAGE, {"n": [125, 18, 20, 34]}, solver=solver, jacobian=True)


def test_em_reports_a_step_that_lowers_the_posterior():
    with pytest.warns(UserWarning, match="lowered the posterior"):
        result = fit(LINKAGE, {"n": [125, 18, 20, 34]}, solver=solvers.EM(hidden_count, lambda x, d: 0 * x + 0.01))
    assert "lowered the posterior" in result.summary()
    with pytest.raises(ValueError, match="m_step returned"):
        fit(LINKAGE, {"n": [125, 18, 20, 34]}, solver=solvers.EM(hidden_count, lambda x, d: d["n"]))


@pytest.mark.slow
def test_a_mixture_matches_scikit_learn():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(size=(120, 2)) @ [[1, 0.5], [0, 1]], rng.normal([4, 3], 0.7, (80, 2))] * [1e3, 1]
    result = fit(GaussianMixture(2, prior_strength=0), {"y": y})
    expected = mixture.GaussianMixture(
        2, tol=1e-12, reg_covar=0, means_init=result.params["means"], random_state=0
    ).fit(y)
    for name, value in result.params.items():
        assert_allclose(value, getattr(expected, name + "_"), rtol=1e-4)
    assert_allclose(result.log_likelihood, 200 * expected.score(y))


@pytest.mark.slow
def test_components_cannot_collapse():
    y = np.random.default_rng(0).normal(size=(50, 30))
    y[:, :6] = 3.0
    result = fit_batch(GaussianMixture(2), {"y": y})
    assert result.converged.all()
    assert np.all(result.params["covariances"][..., 0, 0] > y.var(1, keepdims=True) / (4 * 36))


@pytest.mark.slow
def test_old_faithful(data_folder):
    waiting = np.genfromtxt(data_folder / "grouped" / "faithful.csv", delimiter=",", names=True)["waiting"]
    params = fit(GaussianMixture(2, prior_strength=0), {"y": waiting}).params
    found = [params["weights"], params["means"].ravel(), np.sqrt(params["covariances"].ravel())]
    assert_allclose(found, [[0.3608868, 0.6391132], [54.61489, 80.09109], [5.871241, 5.867718]], rtol=1e-5)
