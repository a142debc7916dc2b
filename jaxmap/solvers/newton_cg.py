"""Newton's method and the verdict for problems too large for a dense Hessian, from its products alone.

Preconditioned conjugate gradients solve for the step within a trust region, by Steihaug's method. SciPy's
`optimize/_trustregion_ncg.py` has it too, and cites Nocedal and Wright's Numerical Optimization, algorithm 7.2.

To verify a mode they also solve H v = r for a random r, to a residual far below the share of r in any one direction.
That cannot succeed if a direction is flat or curves down. The probe then lies along v, which favours the
worst-determined directions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap.base.linalg import norm
from jaxmap.objective.problem import Problem
from jaxmap.solvers import verdict
from jaxmap.solvers.active_set import find_active_set
from jaxmap.solvers.base import Goal
from jaxmap.solvers.newton import Newton, State, conclude
from jaxmap.solvers.trust_region import Proposal, Region

Product = Callable[[Array], Array]
_MOST_ITERATIONS = 5000
_SCALING_PRODUCTS = 3  # random products at each step, from which the preconditioner is refined
_LEAST_CURVATURE = {"float64": 1e-12, "float32": 1e-5}  # of a preconditioned direction, under which it is flat
_FIRST_RADIUS = 10  # times the gradient, since a preconditioned step is longer than that where H is ill-conditioned
# The residual to which a step is solved, as a share of the gradient.
_ROUGHEST, _FINEST = 0.1, 1e-3
_FAR = 0.05  # the finest, while the mode is a standard deviation or more away
_LAST = 0.02  # for the step whose decrement is to be believed
_TEST_RESIDUAL = 0.003  # of H v = r, where a flat direction holds about 1. It holds less with a chance of 0.2%


class _Solve(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    squared: Array  # the residual's length
    energy: Array  # x'Hx
    iterations: Array
    cut: Array  # stopped by the radius, or by curvature that is not positive


def _conjugate_gradients(times: Product, target: Array, close: Array, radius: Array) -> _Solve:
    """H x = target, until the residual is `close` or |x| is `radius`. H's diagonal is near 1."""

    def iterate(solve: _Solve) -> _Solve:
        x, direction = solve.x, solve.direction
        product = times(direction)
        curvature, squared_length, overlap = direction @ product, direction @ direction, x @ direction
        to_radius = (jnp.sqrt(overlap**2 + squared_length * (radius**2 - x @ x)) - overlap) / squared_length
        to_minimum = solve.squared / curvature
        is_curved = curvature > _LEAST_CURVATURE[target.dtype.name] * squared_length
        cut = ~is_curved | (to_minimum > to_radius)
        length = jnp.where(cut, jnp.where(jnp.isfinite(to_radius), to_radius, 0), to_minimum)
        residual = solve.residual - length * product
        squared = residual @ residual
        return _Solve(
            x=x + length * direction,
            residual=residual,
            direction=residual + squared / solve.squared * direction,
            squared=squared,
            energy=solve.energy + length * solve.squared,
            iterations=solve.iterations + 1,
            cut=cut,
        )

    def goes_on(solve: _Solve) -> Array:
        return (solve.squared > close**2) & ~solve.cut & (solve.iterations < _MOST_ITERATIONS)

    start = _Solve(
        x=jnp.zeros_like(target),
        residual=target,
        direction=target,
        squared=target @ target,
        energy=jnp.zeros_like(close),
        iterations=jnp.int32(0),
        cut=jnp.array(False),
    )
    return lax.while_loop(goes_on, iterate, start)


@dataclass(frozen=True)
class NewtonCG(Newton):
    """Needs memory for a few vectors, and gives no standard errors."""

    dense = False

    def step(self, problem: Problem, state: State, goal: Goal) -> State:
        z, local = state.x, problem.near(state.x)
        value, gradient, hessian_times = problem.derivatives.linearise(local.smooth, z)
        key = jax.random.fold_in(jax.random.key(0), state.steps)
        metric = _refined_diagonal(hessian_times, key, state.region.metric)
        active = find_active_set(local, z, gradient, metric)
        preconditioner = jnp.where(active.free, lax.rsqrt(metric), 0)

        def free(vector: Array) -> Array:
            return jnp.where(active.free, vector, 0)

        def times(vector: Array) -> Array:
            return free(preconditioner * hessian_times(preconditioner * vector))

        # The step. Far from the mode a rough one will do. Near it, it aims to leave a fraction of the tolerance.
        standard = verdict.set_standard(local, z, free(metric), goal.tolerance, state.history.is_at_rest)
        slope = preconditioner * active.slope
        steepness = norm(slope)
        first_radius = jnp.maximum(norm(free(jnp.sqrt(metric) * z)), _FIRST_RADIUS * steepness)
        radius = jnp.where(state.region.radius > 0, state.region.radius, first_radius)
        is_due = state.schedule.is_due & (steepness <= standard.decrement)
        share = jnp.clip(_ROUGHEST * standard.decrement / steepness, jnp.where(steepness > 1, _FAR, _FINEST), _ROUGHEST)
        close = jnp.where(is_due, _LAST, share) * steepness
        newton = _conjugate_gradients(times, -slope, close, jnp.where(is_due, jnp.inf, radius))
        full = ~newton.cut & (newton.squared <= close**2)
        decrement = jnp.sqrt(newton.energy)

        # The test that H is definite. Curvature that points down is a way out of a saddle.
        is_near = is_due & full & (decrement <= standard.decrement)
        target = free(jax.random.normal(key, z.shape, z.dtype))
        wanted = jnp.full_like(close, _TEST_RESIDUAL)
        test = _conjugate_gradients(times, jnp.where(is_near, target, 0), wanted, jnp.inf + radius)
        probing = is_near & ~test.cut & (test.squared <= _TEST_RESIDUAL**2)
        has_failed = is_near & test.cut
        escapes = has_failed & (test.direction @ lax.cond(has_failed, times, jnp.zeros_like, test.direction) < 0)
        escape = jnp.where(radius > 0, radius, 1) * test.direction / norm(test.direction)

        point = jnp.clip(z + preconditioner * jnp.where(escapes, escape, newton.x), active.lower, active.upper)
        step = point - z
        forecast = free(hessian_times(step))
        proposal = Proposal(
            point,
            decrement,
            full & ~escapes,
            length=norm(jnp.sqrt(metric) * step),
            gain=-step @ (active.slope + 0.5 * forecast),
            region=Region(metric, radius),
            steepness=steepness,
        )

        # The probe, along the solution of the test.
        length = jnp.where(probing, verdict.probe_length(local, standard, state.schedule, decrement), 0)
        along = length / jnp.sqrt(jnp.maximum(test.energy, 1))
        direction = jnp.where(probing, preconditioner * test.x, 0)
        end = jnp.where(probing, verdict.probe_point(local, active, point + along * direction), point)
        new_value, new_gradient, product = problem.derivatives.along(local.smooth, end, direction)
        surprise = norm(preconditioner * (free(new_gradient - gradient) - forecast - along * product))
        drift = jnp.where(probing, norm(free(preconditioner * product) - target + test.residual), 0)
        contracts = surprise <= verdict.CONTRACTION * steepness
        is_rough = contracts | verdict.responds(surprise, along)

        # With no standard errors to vouch for, the Hessian need be no steadier than at the loosest tolerance.
        trial = verdict.Trial(
            local, active, metric, proposal, standard._replace(drift=jnp.full_like(drift, verdict.MOST_DRIFT)),
            start=z, end=end, values=(value, new_value), gradients=(gradient, new_gradient),
        )  # fmt: skip
        measures = verdict.Measures(length, along, surprise, drift, contracts, is_rough)
        return conclude(state, goal, trial, verdict.judge(trial, measures, state.schedule))


def _refined_diagonal(hessian_times: Product, key: Array, last: Array) -> Array:
    """A diagonal D under which the rows of D^(-1/2) H D^(-1/2) have about unit length, refined from the last one."""
    scale = jnp.sqrt(jnp.where(last > 0, last, 1))

    def add(index: Array, total: Array) -> Array:
        signs = jax.random.rademacher(jax.random.fold_in(key, index), last.shape, last.dtype)
        return total + (hessian_times(signs / scale) / scale) ** 2

    lengths = jnp.sqrt(lax.fori_loop(0, _SCALING_PRODUCTS, add, jnp.zeros_like(last)) / _SCALING_PRODUCTS)
    # After the first step only half of the correction is taken, which averages out the noise of the random products.
    lengths = jnp.where(last > 0, jnp.sqrt(lengths), lengths)
    return scale**2 * jnp.where((lengths > 0) & jnp.isfinite(lengths), lengths, 1)
