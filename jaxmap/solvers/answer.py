"""From the last state of `Newton` to what the user is told, in the user's units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmap.base.linalg import gram
from jaxmap.objective.coordinates import flatten
from jaxmap.objective.problem import Local, Problem
from jaxmap.solvers.active_set import on_bound
from jaxmap.solvers.curvature import quadratic_model
from jaxmap.solvers.jumps import misses_a_jump
from jaxmap.status import Status


class Ending(NamedTuple):
    """What is kept of Newton's state, and whether a step of EM went downhill before it."""

    x: Any
    previous: Any
    whitener: Any
    status: Any
    steps: Any
    gradient: Any
    lowered: Any = None

    @classmethod
    def of(cls, state: Any) -> "Ending":
        return cls(*(getattr(state, name) for name in KEPT))


KEPT = tuple(name for name in Ending._fields if name != "lowered")


class Answer(NamedTuple):
    """One problem's result, over the flattened parameters. A field that does not apply is `None`."""

    params: Any
    std_errors: Any
    covariance: Any
    at_bound: Any
    log_likelihood: Any
    log_posterior: Any
    objective: Any  # what was minimised, by which rival modes are ranked
    status: Any
    steps: Any
    noise_scale: Any
    degrees_of_freedom: Any
    lowered: Any = None  # whether a step of EM went downhill
    modes_found: Any = None  # with several starts
    # W with W W' the covariance, which is too ill-conditioned to compute with. It is 0 for the other problems.
    covariance_root: Any = None


def make_answer(problem: Problem, ending: Ending, *, errors: bool, by_qr: bool) -> Answer:
    z, whitener, status = ending.x, ending.whitener, ending.status
    coordinates, bounds = problem.coordinates, problem.bounds
    log_likelihood, log_prior = problem.log_likelihood(z), problem.log_prior(z)
    log_posterior = log_likelihood + log_prior
    objective = -log_posterior - (problem.log_jacobian(z) if problem.posterior.jacobian else 0.0)
    bad = (status == Status.CONVERGED) & ~jnp.isfinite(log_likelihood)  # in a term that holds no parameter
    for name in problem.posterior.hide_nan:
        bad |= jnp.isnan(problem.data[name]).any()
    status = jnp.where(bad, jnp.int8(Status.NON_FINITE), status)
    if problem.posterior.may_hide_a_jump:
        missed = (status == Status.CONVERGED) & misses_a_jump(problem, z, whitener)
        status = jnp.where(missed, jnp.int8(Status.STALLED), status)
    folded = coordinates.folded(ending.previous, z) & (status == Status.CONVERGED)
    is_bound = on_bound(problem, z) | folded

    noise_scale = freedom = None
    if problem.posterior.misfit:
        misfit = problem.misfit(z)
        moving = ~is_bound & ~problem.held(z)
        freedom = misfit.observations - jnp.sum(moving, dtype=z.dtype)
        variance = misfit.variance * misfit.observations / freedom
        noise_scale = jnp.where(freedom > 0, jnp.sqrt(variance), jnp.nan)
        too_few = (freedom <= 0) & ((status != Status.NON_FINITE) | (misfit.observations == 0))
        status = jnp.where(too_few, jnp.int8(Status.NOT_IDENTIFIED), status)
    if problem.posterior.misfit and whitener is not None:
        # Gauss-Newton errors with RSS / (n - k), as least-squares programs give.
        *_, curvature = quadratic_model(Local(problem, variance, 0.0), z, by_information=True, by_qr=by_qr)
        whitener = jnp.sqrt(variance) * curvature.whitener(moving, jnp.zeros_like(z))

    def to_flat(z: Array) -> Array:
        return flatten(problem.params(z))

    # From a margin inside each bound onto the bound itself.
    snapped = jnp.where(z <= problem.lower, bounds.lower, jnp.where(z >= problem.upper, bounds.upper, z))
    snapped = jnp.where(folded, 0, snapped) if problem.has_bounds else z
    at_bound = coordinates.at_bound(is_bound) & (status != Status.NON_FINITE)
    std_errors, covariance, root = jnp.full(at_bound.shape, jnp.nan, z.dtype), None, None
    if whitener is not None:
        whitener = whitener if coordinates.is_identity else jax.jacfwd(to_flat)(snapped) @ whitener
        known = (status == Status.CONVERGED) & ~at_bound
        std_errors = jnp.where(known, jnp.sqrt(jnp.sum(whitener**2, -1)), jnp.nan)
        covariance = jnp.where(known[:, None] & known, gram(whitener), jnp.nan) if errors else None
        root = jnp.where(known[:, None], whitener, 0) if errors and by_qr else None
    found = to_flat(snapped), log_likelihood, log_posterior, objective
    params, log_likelihood, log_posterior, objective = (
        jnp.where(status == Status.NON_FINITE, jnp.nan, v) for v in found
    )
    return Answer(
        params, std_errors, covariance, at_bound, log_likelihood, log_posterior, objective, status, ending.steps,
        noise_scale, freedom, ending.lowered, covariance_root=root,
    )  # fmt: skip
