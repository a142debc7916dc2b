"""Newton's method and the verdict for problems too large for a dense Hessian, from its products alone.

Conjugate gradients solve for the step within a trust region. To verify a mode they also solve H v = r for a random
r, to a residual far below the share of r in any one direction. That cannot succeed if a direction is flat or curves
down. The probe then lies along v, which favours the worst-determined directions, and is judged as in `verdict`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap.objective.problem import Problem
from jaxmap.solvers import diagnosis, verdict
from jaxmap.solvers.active_set import find_face
from jaxmap.solvers.base import Goal
from jaxmap.solvers.linalg import norm
from jaxmap.solvers.newton import Newton, State, Trial, conclude
from jaxmap.solvers.trust_region import Proposal, Region

_MOST_ITERATIONS = 5000
_SCALING_PROBES = 3


class _Solve(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    squared: Array  # the residual's length
    energy: Array  # x'Hx
    iterations: Array
    cut: Array  # stopped by the radius, or by curvature that is not positive


def _conjugate_gradients(times: Callable[[Array], Array], target: Array, close: Array, radius: Array) -> _Solve:
    """Steihaug's method for H x = target, until the residual is `close`. H's diagonal is near 1."""
    flat = 1e-12 if target.dtype == jnp.float64 else 1e-5

    def iterate(s: _Solve) -> _Solve:
        bent = times(s.direction)
        curvature, dd, xd = s.direction @ bent, s.direction @ s.direction, s.x @ s.direction
        to_edge = (jnp.sqrt(xd**2 + dd * (radius**2 - s.x @ s.x)) - xd) / dd
        curved = curvature > flat * dd
        cut = ~curved | (s.squared / curvature > to_edge)
        length = jnp.where(cut, jnp.where(jnp.isfinite(to_edge), to_edge, 0), s.squared / curvature)
        residual = s.residual - length * bent
        squared = residual @ residual
        direction = residual + squared / s.squared * s.direction
        return _Solve(
            s.x + length * s.direction,
            residual,
            direction,
            squared,
            s.energy + length * s.squared,
            s.iterations + 1,
            cut,
        )

    start = _Solve(
        jnp.zeros_like(target), target, target, target @ target, jnp.zeros_like(close), jnp.int32(0), jnp.array(False)
    )
    return lax.while_loop(lambda s: (s.squared > close**2) & ~s.cut & (s.iterations < _MOST_ITERATIONS), iterate, start)


@dataclass(frozen=True)
class NewtonCG(Newton):
    """Needs memory for a few vectors, and gives no standard errors."""

    dense = False

    def init(self, problem: Problem, z: Array) -> State:
        return super().init(problem, z)._replace(whitener=None)

    def step(self, problem: Problem, state: State, goal: Goal) -> State:
        z, local = state.x, problem.near(state.x)
        value, gradient, hessian_times = problem.derivatives.linearise(local.smooth, z)
        key = jax.random.fold_in(jax.random.key(0), state.steps)
        metric = _diagonal(hessian_times, key, state.region.metric)
        face = find_face(local, z, gradient, metric)
        units = jnp.where(face.free, lax.rsqrt(metric), 0)

        def times(v: Array) -> Array:
            return jnp.where(face.free, units * hessian_times(units * v), 0)

        at_rest = diagnosis.is_at_rest(state.history)
        standard = verdict.set_standard(local, z, jnp.where(face.free, metric, 0), goal.tolerance, at_rest)
        slope = units * face.slope
        steepness, reach = norm(slope), norm(jnp.where(face.free, jnp.sqrt(metric) * z, 0))
        radius = jnp.where(state.region.radius > 0, state.region.radius, jnp.maximum(reach, 10 * steepness))
        due = verdict.is_due(state.schedule) & (steepness <= standard.decrement)
        # Far from the mode a rough step will do. Near it, the step aims to leave only a fraction of the tolerance.
        rough = jnp.clip(0.1 * standard.decrement / steepness, jnp.where(steepness > 1, 0.05, 1e-3), 0.1)
        close = jnp.where(due, 0.02, rough) * steepness
        newton = _conjugate_gradients(times, -slope, close, jnp.where(due, jnp.inf, radius))
        full, decrement = ~newton.cut & (newton.squared <= close**2), jnp.sqrt(newton.energy)

        target = jnp.where(face.free, jax.random.normal(key, z.shape, z.dtype), 0)
        near = due & full & (decrement <= standard.decrement)
        test = _conjugate_gradients(times, jnp.where(near, target, 0), jnp.full_like(close, 0.003), jnp.inf + radius)
        probing = near & ~test.cut & (test.squared <= 0.003**2)
        # Curvature that points down is a way out of a saddle.
        escape = (
            near & test.cut & (test.direction @ lax.cond(near & test.cut, times, jnp.zeros_like, test.direction) < 0)
        )
        move = jnp.where(escape, jnp.where(radius > 0, radius, 1) * test.direction / norm(test.direction), newton.x)

        point = jnp.clip(z + units * move, face.lower, face.upper)
        step = point - z
        forecast = jnp.where(face.free, hessian_times(step), 0)
        gain, region = -step @ (face.slope + 0.5 * forecast), Region(metric, radius)
        proposal = Proposal(point, norm(jnp.sqrt(metric) * step), gain, decrement, full, None, region, steepness)

        size = jnp.sqrt(jnp.maximum(test.energy, 1))
        least = jnp.maximum(4 * standard.floor, state.schedule.reach * jnp.sqrt(local.dispersion))
        length = jnp.where(probing, jnp.maximum(0.25 * decrement, least), 0)
        direction = jnp.where(probing, units * test.x, 0)
        probe = jnp.where(probing, verdict.probe_point(local, face, point + length / size * direction), point)
        new_value, new_gradient, bend = problem.derivatives.along(local.smooth, probe, direction)

        surprise = norm(units * (jnp.where(face.free, new_gradient - gradient, 0) - forecast - length / size * bend))
        drift = jnp.where(probing, norm(jnp.where(face.free, units * bend, 0) - target + test.residual), 0)
        responds, contracts = surprise <= 0.25 * length / size, surprise <= 0.1 * steepness
        steady = (drift <= verdict.STEADY) & verdict.same_face(local, z, face, metric, point, probe, new_gradient)
        quadratic = full & ~escape & (responds | contracts)
        schedule = verdict.reschedule(state.schedule, local, proposal, length, steady, contracts | responds, quadratic)
        found = verdict.Verdict(probing & responds & steady, quadratic, schedule)
        trial = Trial(
            local, face, metric, proposal, standard.floor, (value, new_value), (gradient, new_gradient), probe
        )
        return conclude(state, goal, trial, found)


def _diagonal(hessian_times: Callable[[Array], Array], key: Array, last: Array) -> Array:
    """A diagonal D under which the rows of D^(-1/2) H D^(-1/2) have about unit length, refined from the last one."""
    scale = jnp.sqrt(jnp.where(last > 0, last, 1))

    def add(index: Array, total: Array) -> Any:
        signs = jax.random.rademacher(jax.random.fold_in(key, index), last.shape, last.dtype)
        return total + (hessian_times(signs / scale) / scale) ** 2

    lengths = jnp.sqrt(lax.fori_loop(0, _SCALING_PROBES, add, jnp.zeros_like(last)) / _SCALING_PROBES)
    # After the first step only half of the correction is taken, which averages out the probes' noise.
    lengths = jnp.where(last > 0, jnp.sqrt(lengths), lengths)
    return scale**2 * jnp.where((lengths > 0) & jnp.isfinite(lengths), lengths, 1)
