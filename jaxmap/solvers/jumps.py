"""Parameters that reach the likelihood only through a comparison or a rounding, such as a change point.

The likelihood is a staircase in one of those, with no slope on any tread. Its prior then makes a mode that passes
every local test, wherever the data put the parameter.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap.objective.problem import Problem
from jaxmap.solvers.linalg import uneven_weights

_NEARBY = 0.01  # posterior standard deviations: near the mode, but where no slope is 0 by chance
_FAR = (1, -1, 30, -30)  # in the same units


def misses_a_jump(problem: Problem, z: Array, whitener: Array | None) -> Array:
    """Whether the likelihood has no slope in some coordinates, and yet changes when they move far enough."""
    deviations = jnp.zeros_like(z) if whitener is None else jnp.sqrt(jnp.sum(whitener**2, -1))
    direction = jnp.where(deviations > 0, deviations, jnp.maximum(jnp.abs(z), 1)) * uneven_weights(z)

    def moved(shift: Array) -> Array:
        return jnp.clip(z + shift, problem.lower, problem.upper)

    _, slopes = problem.derivatives.gradient(problem.log_likelihood, moved(_NEARBY * direction))
    along_treads = jnp.where(slopes == 0, direction, 0)
    distances = np.array([0, *_FAR], z.dtype)
    values = lax.map(lambda distance: problem.log_likelihood(moved(distance * along_treads)), distances)
    return jnp.any(jnp.isfinite(values) & (values != values[0]))
