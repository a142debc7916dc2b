"""The one rewrite of the user's traced function: slow float64 primitives become those of `special`.

It runs after differentiation, so derivative rules are JAX's own. What it does not recognise is left alone.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxmap import special
from jaxmap.graphs import bind, equations, replay, retrace

_FASTER = {name: jax.jit(getattr(special, name)) for name in ("log", "log1p", "lgamma", "digamma", "trigamma")}
_BODIES = {"scan": ("jaxpr",), "while": ("body_jaxpr",)}


def with_fast_functions(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with the same values up to rounding. The result must not be differentiated again."""

    def rewritten(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
        outputs = replay(closed.jaxpr, closed.consts, jax.tree.leaves(arguments), _apply)
        return jax.tree.structure(shapes).unflatten(outputs)

    return rewritten


def _apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return replay(params["call_jaxpr"].jaxpr, params["call_jaxpr"].consts, inputs, _apply)
    if name in _BODIES:
        slow = [key for key in _BODIES[name] if any(e.primitive.name in _FASTER for e in equations(params[key]))]
        return bind(equation, inputs, **{key: _rewrite_body(params[key]) for key in slow})
    if name == "add" and all(isinstance(value, float | np.ndarray) and np.ndim(value) == 0 for value in inputs):
        # Folded here so that the order of polygamma(0 + 1, x) is known.
        return [np.asarray(inputs[0] + inputs[1], equation.outvars[0].aval.dtype)]
    if name == "polygamma" and isinstance(inputs[0], float | np.ndarray) and np.ndim(inputs[0]) == 0 and inputs[0] == 1:
        name, inputs = ("trigamma", inputs[1:]) if jnp.result_type(inputs[1]) == jnp.float64 else (name, inputs)
    if name in _FASTER and equation.outvars[0].aval.dtype == jnp.float64:
        return [_FASTER[name](jnp.asarray(inputs[0], jnp.float64))]
    return bind(equation, inputs)


def _rewrite_body(body: Any) -> Any:
    rewritten = retrace(body, _apply)
    return body if rewritten.consts else rewritten  # a loop's body cannot hold constants of its own
