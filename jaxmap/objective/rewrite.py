"""The rewrites of the user's traced function. Each leaves alone what it does not recognise.

`with_cheaper_rules` and `dropping_constants` run before differentiation. `rewrite` runs after it, and only for the
CPU: slow float64 primitives become those of `special`, and sums and products take forms that XLA vectorises.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxmap import special
from jaxmap.graphs import JAX_FOLDER, Apply, Equation, bind, moving_variables, variables

_NAMES = ("log", "log1p", "lgamma", "digamma", "trigamma", "erf", "pow", "sin", "cos")
_FASTER = {name: jax.jit(getattr(special, name)) for name in _NAMES}
_LINEAR = {"add", "sub", "neg", "reduce_sum", "broadcast_in_dim", "reshape", "squeeze"}
FEW_TERMS = 8  # a sum of so few is left to fuse with its neighbours
_UNROLLED_TERMS = 56  # across rows, LLVM vectorises a sum only if it is short enough to unroll
_TERMS_IN_A_ROW = 2048  # along a row it always does, and blocks only keep the rounding small


def rewrite(equation: Equation, inputs: list[Any], *, branches: bool = True) -> list[Any]:
    """The equation's outputs, which must not be differentiated. Without `branches`, they hold no conditional."""
    name = equation.primitive.name
    if name == "dot_general":
        return _product(equation, *inputs)
    if name == "reduce_sum":
        return [total(inputs[0], equation.params["axes"])]
    if name not in _FASTER.keys() | {"polygamma"} or any(var.aval.dtype != np.float64 for var in equation.invars):
        return bind(equation, inputs)
    if name == "polygamma":
        return [_FASTER["trigamma"](inputs[1])] if _is_one(inputs[0]) else bind(equation, inputs)
    if name in ("sin", "cos"):
        return [_wave(equation, inputs[0])] if branches and np.size(inputs[0]) > FEW_TERMS else bind(equation, inputs)
    if name == "pow" and isinstance(equation.invars[1], Literal) and float(equation.invars[1].val) in (1, 2, 3, -1):
        return bind(equation, inputs)  # XLA has a shorter way
    return [_FASTER[name](*(jnp.asarray(x, jnp.float64) for x in inputs))]


def _wave(equation: Equation, x: Any) -> Any:
    """The C library is called only if some angle is too large for `special`."""
    fast, large = _FASTER[equation.primitive.name](x), jnp.abs(x) > special.LARGEST_ANGLE
    return lax.cond(large.any(), lambda: jnp.where(large, bind(equation, [x])[0], fast), lambda: fast)


def _is_one(value: Any) -> bool:
    return not isinstance(value, jax.Array) and np.ndim(value) == 0 and bool(np.asarray(value) == 1)


def total(array: Any, axes: Sequence[int], *, of_product: bool = False) -> Any:
    """A sum, in short blocks. Barriers give it a loop of its own, since XLA would fuse it into one that it slows."""
    terms, last = math.prod(np.shape(array)[axis] for axis in axes), np.ndim(array) - 1
    if terms <= FEW_TERMS:
        return lax.reduce_sum(array, tuple(axes))
    if len(axes) > 1 and terms > _UNROLLED_TERMS:
        return total(total(array, [max(axes)], of_product=of_product), sorted(axes)[:-1])
    most = _TERMS_IN_A_ROW if last in axes else _UNROLLED_TERMS // (1 + of_product)
    array = array if of_product or last in axes else lax.optimization_barrier(array)
    if terms <= most:
        return lax.optimization_barrier(lax.reduce_sum(array, tuple(axes)))
    (axis,) = axes
    size = min(range(most // 2, most // 8, -1), key=lambda size: terms % size > 0)
    blocks = lax.slice_in_dim(array, 0, terms - terms % size, axis=axis)
    blocks = blocks.reshape(*array.shape[:axis], -1, size, *array.shape[axis + 1 :])
    whole = total(lax.optimization_barrier(lax.reduce_sum(blocks, (axis + 1,))), axes)
    return (
        whole + total(lax.slice_in_dim(array, terms - terms % size, terms, axis=axis), axes) if terms % size else whole
    )


def _product(equation: Equation, left: Any, right: Any) -> list[Any]:
    (axes, other_axes), (batch, _) = equation.params["dimension_numbers"]
    same_type = jnp.result_type(left) == jnp.result_type(right) == equation.outvars[0].aval.dtype
    if np.ndim(left) == np.ndim(right) == 2 and len(axes) == 1 and not batch and same_type:
        if is_identity(right):
            return [jnp.moveaxis(left, axes[0], 1)]
        if is_identity(left):
            return [jnp.moveaxis(right, other_axes[0], 0)]
        if min(*left.shape, *right.shape) > 16 and max(*left.shape, *right.shape) > 64:
            return [matrix_product(jnp.moveaxis(left, axes[0], 1), jnp.moveaxis(right, other_axes[0], 0))]
    return bind(equation, [left, right], precision=None)  # a CPU has no TF32, and to rule it out slows jax 0.12


def matrix_product(left: Any, right: Any, precision: str = "default") -> Any:
    """Over the last axis of `left` and the first of `right`, in the one form for which XLA has a fast routine."""
    rows = lax.optimization_barrier(left.reshape(-1, len(right)))  # barriers keep transposes from being folded in
    product = lax.optimization_barrier(lax.dot(rows, right.reshape(len(right), -1), precision=precision))
    return product.reshape(*left.shape[:-1], *right.shape[1:])


def is_identity(matrix: Any) -> bool:
    return not isinstance(matrix, jax.Array) and np.ndim(matrix) == 2 and np.array_equal(matrix, np.eye(len(matrix)))


def with_cheaper_rules(equation: Equation, inputs: list[Any]) -> list[Any]:
    """The equation's outputs, with derivatives that cost less."""
    if equation.primitive.name == "custom_jvp_call" and len(inputs) == 2:
        about, kinds = equation.params["call_jaxpr"].jaxpr.debug_info, {var.aval.dtype.kind for var in equation.invars}
        if about.func_name == "logaddexp" and (about.func_filename or "").startswith(JAX_FOLDER) and kinds == {"f"}:
            return [_logaddexp(*inputs)]
    return bind(equation, inputs)


def dropping_constants(jaxpr: Any, parameters: int) -> Apply:
    """For a scalar function, leave out the terms that only add a constant to it, such as a Poisson's log y!."""
    moving, curved, dropped = moving_variables(jaxpr, parameters), set[Any](), {}
    for equation in reversed(jaxpr.eqns):  # a variable is `curved` if the output is not linear in it
        name, moves = equation.primitive.name, [bool(moving.intersection(variables([a]))) for a in equation.invars]
        scales = (name == "mul" and not all(moves)) or (name == "div" and not moves[1])
        linear = name in _LINEAR or scales or (name == "select_n" and not moves[0])
        if not linear or not curved.isdisjoint(equation.outvars):
            curved.update(variables(equation.invars))
        elif name in ("add", "sub") and sum(moves) == 1:
            dropped[id(equation)] = moves.index(False)

    def apply(equation: Equation, inputs: list[Any]) -> list[Any]:
        if id(equation) in dropped:
            inputs[dropped[id(equation)]] = jnp.zeros_like(inputs[dropped[id(equation)]])
        return with_cheaper_rules(equation, inputs)

    return apply


@jax.custom_jvp
def _logaddexp(a: Any, b: Any) -> Any:
    return jnp.where(jnp.isnan(a - b), a + b, jnp.maximum(a, b) + jnp.log1p(_ratio(a, b)))


def _ratio(a: Any, b: Any) -> Any:
    return jnp.exp(jnp.where(a >= b, b - a, a - b))


@_logaddexp.defjvp
def _logaddexp_jvp(primals: Any, tangents: Any) -> Any:
    """From the exponential that the value needs, where JAX takes two more."""
    (a, b), ratio = primals, _ratio(*primals)
    larger = 1 / (1 + ratio)
    shares = jnp.where(a >= b, larger, ratio * larger), jnp.where(a >= b, ratio * larger, larger)
    return _logaddexp(a, b), shares[0] * tangents[0] + shares[1] * tangents[1]
