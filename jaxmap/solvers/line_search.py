"""Whether a trial step went downhill, and how far to back off if it did not."""

import jax.numpy as jnp
from jax import Array


def decrease(value: Array, new_value: Array, slope: Array, new_slope: Array, noise: Array | float = 0.0) -> Array:
    """How far the objective fell. Where rounding swamps the values, the slopes at both ends still tell.

    `noise` is the rounding in a value beyond what its size implies.
    """
    blurred = jnp.abs(value - new_value) <= 64 * jnp.finfo(value.dtype).eps * jnp.abs(value) + noise
    return jnp.where(blurred, -0.5 * (slope + new_slope), value - new_value)


def shrinkage(fall: Array, slope: Array) -> Array:
    """The fraction of a failed step at which a parabola through both ends is lowest, within limits."""
    best = 0.5 * slope / (slope + fall)
    return jnp.where(best > 0.1, jnp.minimum(best, 0.5), 0.1)


def judge_trial(value: Array, new_value: Array, slope: Array, new_slope: Array) -> tuple[Array, Array]:
    """Armijo's test, and the factor for the next try. Slopes are along the whole step."""
    fall = decrease(value, new_value, slope, new_slope)
    return (fall >= -1e-2 * slope) & jnp.isfinite(new_value + new_slope), shrinkage(fall, slope)
