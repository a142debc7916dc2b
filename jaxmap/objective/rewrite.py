"""The one rewrite of the user's traced function, for the CPU. What it does not recognise is left alone.

It runs after differentiation, so derivative rules are JAX's own. Slow float64 primitives become those of
`special`, matrix products take the layout that XLA is fast in, and simple scans become one kernel.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmap import special, xla
from jaxmap.graphs import Equation, bind, primitives, replay, retrace

_FASTER = {name: jax.jit(getattr(special, name)) for name in ("log", "log1p", "lgamma", "digamma", "trigamma")}


def rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with the same values up to rounding. The result must not be differentiated again."""

    def faster(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
        outputs = replay(closed.jaxpr, closed.consts, jax.tree.leaves(arguments), _apply)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return faster


def _apply(equation: Equation, inputs: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return replay(params["call_jaxpr"].jaxpr, params["call_jaxpr"].consts, inputs, _apply)
    if name == "scan":
        return _scan(equation, inputs)
    if name == "dot_general":
        return _product(equation, *inputs)
    if name == "polygamma" and _is_one(inputs[0]) and equation.outvars[0].aval.dtype == jnp.float64:
        name, inputs = "trigamma", inputs[1:]
    if name in _FASTER and equation.outvars[0].aval.dtype == jnp.float64:
        return [_FASTER[name](jnp.asarray(inputs[0], jnp.float64))]
    return bind(equation, inputs)


def _is_one(value: Any) -> bool:
    return not isinstance(value, jax.Array) and np.ndim(value) == 0 and bool(np.asarray(value) == 1)


def _product(equation: Equation, left: Any, right: Any) -> list[Any]:
    (axes, other_axes), (batch, _) = equation.params["dimension_numbers"]
    same_type = jnp.result_type(left) == jnp.result_type(right) == equation.outvars[0].aval.dtype
    if np.ndim(left) == np.ndim(right) == 2 and len(axes) == 1 and not batch and same_type:
        if _is_identity(right):
            return [jnp.moveaxis(left, axes[0], 1)]
        if _is_identity(left):
            return [jnp.moveaxis(right, other_axes[0], 0)]
        if axes[0] == other_axes[0] == 0 and min(*left.shape, *right.shape) > 16:
            # XLA's fast matrix product takes no transposed left operand.
            flipped = lax.optimization_barrier(jnp.transpose(left))
            return bind(equation, [flipped, right], dimension_numbers=(((1,), (0,)), ((), ())))
    return bind(equation, [left, right])


def _is_identity(matrix: Any) -> bool:
    return not isinstance(matrix, jax.Array) and np.array_equal(matrix, np.eye(len(matrix)))


def _scan(equation: Equation, inputs: list[Any]) -> list[Any]:
    body = equation.params["jaxpr"]
    used = primitives(body)
    if not used.isdisjoint(_FASTER):
        faster = retrace(body, _apply)
        body = body if faster.consts else faster  # a loop's body cannot hold constants of its own
    return xla.run_loop(lambda *given: bind(equation, list(given), jaxpr=body), inputs, used)
