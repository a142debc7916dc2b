"""Numerical derivatives, for a model that JAX cannot differentiate, or not twice.

Each coordinate has its own step, found from the objective so that it suits the units. Stencils are of fourth order,
and shift to stay inside the bounds.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Function = Callable[[Array], Array]
_OFFSETS = np.array([-2, -1, 0, 1, 2])
# Times five values a step apart, these give the first three derivatives at the middle one.
_FIRST, _SECOND = np.array([1, -8, 0, 8, -1]) / 12, np.array([-1, 16, -30, 16, -1]) / 12
_THIRD = np.array([-1, 2, 0, -2, 1]) / 2
# A step should bend the objective by this power of eps times its size, but by between these two amounts.
_BEND_POWER, _LEAST_BEND_POWER, _MOST_BEND = 0.4, 0.35, 1e-2
_MOST_ROUGHNESS, _VALUE_ULPS = 0.03, 1e3  # the departure from a parabola: as a share of the bend, and as rounding
_BACK_OFF = 8  # from a step that is too rough, and from the width of a range, so that a stencil fits in it
_FIRST_STEP = 1e-3  # of a coordinate's size
_MOST_SHRINK, _MOST_GROWTH, _AFTER_NAN = 1e-4, 1e2, 1e-2  # of a step in one round
_SETTLED, _MOST_ROUNDS = 3, 50  # the change in every step under which the rounds end


class _Rounds(NamedTuple):
    steps: Array
    ceiling: Array
    done: Any  # rounds
    is_settled: Any


def differenced(
    function: Function, objective: Function, lower: Array, upper: Array, held: Any, *, has_gradient: bool
) -> Function:
    """`function`, with two orders of derivative that JAX can use. `objective` is a log density, and sets the steps.

    If the function `has_gradient`, that is used as it is, and the Hessian is its differences. No step is sought
    for a coordinate that is `held`, since none would show any curvature.
    """

    def around(f: Function, x: Array, steps: Array) -> tuple[Array, Array]:
        """Five values along each coordinate, on the last axis, and the shift of their middle from x."""
        shifts = jnp.clip(x, lower + 2 * steps, upper - 2 * steps) - x
        moves = (shifts[:, None] + steps[:, None] * _OFFSETS.astype(x.dtype))[..., None] * jnp.eye(x.size)[:, None]
        values = lax.map(f, jnp.clip(x + moves.reshape(-1, x.size), lower, upper))
        return jnp.moveaxis(values.reshape(x.size, 5, *values.shape[1:]), (0, 1), (-2, -1)), shifts

    def choose_steps(x: Array) -> Array:
        """Steps over which the objective bends well above its rounding, yet is close to a parabola."""
        eps = jnp.finfo(x.dtype).eps
        shortest, longest = eps**0.5 * jnp.abs(x) + jnp.finfo(x.dtype).tiny ** 0.25, (upper - lower) / _BACK_OFF

        def refine(last: _Rounds) -> _Rounds:
            steps, ceiling = last.steps, last.ceiling
            values = around(objective, x, steps)[0]
            size = jnp.abs(values[:, 2])
            wanted = jnp.clip(eps**_BEND_POWER * size, eps**_LEAST_BEND_POWER, _MOST_BEND)
            near, far = (values[:, 2 - k] - 2 * values[:, 2] + values[:, 2 + k] for k in (1, 2))
            departure = jnp.abs(far - 4 * near) + jnp.abs(values @ _THIRD)
            rough = ~(departure <= _MOST_ROUGHNESS * jnp.abs(near) + _VALUE_ULPS * eps * size)
            ceiling = jnp.where(rough, steps / _BACK_OFF, ceiling)
            factor = jnp.clip(jnp.sqrt(wanted / jnp.abs(near)), _MOST_SHRINK, _MOST_GROWTH)
            better = jnp.maximum(jnp.minimum(steps * jnp.nan_to_num(factor, nan=_AFTER_NAN), ceiling), shortest)
            better = better if held is None else jnp.where(held, steps, better)
            return _Rounds(
                better, ceiling, last.done + 1, jnp.all((better < _SETTLED * steps) & (steps < _SETTLED * better))
            )

        first = jnp.minimum(_FIRST_STEP * jnp.where(x == 0, 1, jnp.abs(x)), longest)
        start = _Rounds(first, ceiling=longest, done=0, is_settled=False)
        steps = lax.while_loop(lambda rounds: ~rounds.is_settled & (rounds.done < _MOST_ROUNDS), refine, start).steps
        return (x + steps) - x

    def axial(f: Function, x: Array, steps: Array) -> tuple[Array, Array, Array]:
        """The first and second derivatives along each coordinate, and the shifts of their stencils."""
        values, shifts = around(f, x, steps)
        first, second, third = (values @ weights.astype(x.dtype) for weights in (_FIRST, _SECOND, _THIRD))
        back = -shifts / steps
        return (first + back * (second + back * third / 2)) / steps, (second + back * third) / steps**2, shifts

    def hessian(x: Array) -> Array:
        steps = choose_steps(x)
        if has_gradient:
            matrix = axial(jax.grad(function), x, steps)[0]
            return (matrix + matrix.T) / 2
        _, diagonal, shifts = axial(function, x, steps)
        rows, columns = np.triu_indices(x.size, 1)
        corners = np.array([[1, 1], [-1, -1], [1, -1], [-1, 1]])
        corners, weights = np.concatenate([corners, 2 * corners]), np.array([16, 16, -16, -16, -1, -1, 1, 1]) / 48

        def mixed(pair: Array) -> Array:
            def at(corner: Array) -> Array:
                return function(jnp.clip(x.at[pair].add(shifts[pair] + corner * steps[pair]), lower, upper))

            return lax.map(at, corners.astype(x.dtype)) @ weights.astype(x.dtype) / steps[pair].prod()

        above = jnp.zeros((x.size, x.size), x.dtype).at[rows, columns].set(lax.map(mixed, np.c_[rows, columns]))
        return above + above.T + jnp.diag(diagonal)

    @jax.custom_jvp
    def slopes(x: Array) -> Array:
        return jax.grad(function)(x) if has_gradient else axial(function, x, choose_steps(x))[0]

    value = jax.custom_jvp(lambda x: function(x))
    value.defjvp(lambda x, dx: (value(x[0]), slopes(x[0]) @ dx[0]))
    slopes.defjvp(lambda x, dx: (slopes(x[0]), hessian(x[0]) @ dx[0]))
    return value
