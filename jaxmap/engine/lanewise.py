"""`vmap` with the problems on the *last* axis of each array.

A problem's arrays are tiny, so `jax.vmap`, which puts problems first, leaves XLA inner loops of three or five
elements. With lanes last, every inner loop runs over the lanes: whole vectors on a CPU, coalesced reads on a GPU.
An operation on a long array, or one with no rule here, goes through `jax.vmap`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmap import xla
from jaxmap.graphs import (
    ELEMENTWISE,
    Equation,
    bind,
    equations,
    inlined,
    primitives,
    pruned,
    reached,
    replay,
    scan_counts,
)
from jaxmap.objective.rewrite import FEW_TERMS, is_identity, matrix_product, rewrite, total

_ELEMENTWISE = ELEMENTWISE | {"shift_left", "shift_right_arithmetic", "shift_right_logical", "nextafter"}
_SAME_SHAPES = {"add_any", "select_n"}  # the others take a scalar as it is
# These name their axes from the front, so an axis at the end changes nothing.
_AXES_FIRST = {"argmax", "argmin", "concatenate", "cummax", "cummin", "cumprod", "cumsum", "rev", "split", "squeeze"}
_AXES_FIRST |= {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "stack", "unstack"}
_SMALL_PRODUCT = 2**13  # multiplications for each problem, up to which a call to a matrix product costs more

_UNROLLED_EQUATIONS, _MOST_UNROLLED = 1500, 25  # on a GPU, where a loop's cost is that of launching its kernels


@dataclass(frozen=True)
class Tile:
    """Problems that run side by side. One alone has no lane axis, so that its loops and branches stay real ones."""

    lanes: int
    on_cpu: bool
    long_axis: float = math.inf  # an array with so long an axis vectorises along it, and has its lanes first

    def is_long(self, shape: Sequence[int]) -> bool:
        return max(shape, default=0) >= self.long_axis

    def enter(self, rows: Any) -> Any:
        """An array that leads with the tile's problems, as a `Lanewise` function takes it."""
        return rows[0] if self.lanes == 1 else rows if self.is_long(rows.shape[1:]) else jnp.moveaxis(rows, 0, -1)

    def leave(self, array: Any, shape: Sequence[int]) -> Any:
        """The inverse of `enter`, given one problem's shape."""
        return array[None] if self.lanes == 1 else array if self.is_long(shape) else jnp.moveaxis(array, -1, 0)


class Lanewise:
    """`function`, traced once for the shapes of one problem, and called on a tile of them."""

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...], tile: Tile) -> None:
        closed, self.outputs = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*examples)
        self._jaxpr, self._constants, self._tile = pruned(closed.jaxpr), closed.consts, tile

    def __call__(self, *arguments: Any) -> Any:
        tile, values, interpreter = self._tile, jax.tree.leaves(arguments), _Interpreter(self._tile)
        if tile.lanes == 1:
            outputs = list(map(jnp.asarray, replay(self._jaxpr, self._constants, values, interpreter)))
        else:
            values = [_Each(a, tile.is_long(v.aval.shape)) for a, v in zip(values, self._jaxpr.invars, strict=True)]
            outputs = list(map(interpreter.spread, replay(self._jaxpr, self._constants, values, interpreter)))
            outputs = [jnp.moveaxis(y, -1, 0) if tile.is_long(y.shape[:-1]) else y for y in outputs]
        return jax.tree.unflatten(jax.tree.structure(self.outputs), outputs)


@dataclass(frozen=True)
class _Each:
    """A value that differs between lanes. Any other value is the same for all, and has no lane axis."""

    array: Any
    lanes_first: bool = False


@dataclass(frozen=True)
class _Interpreter:
    tile: Tile
    in_loop: bool = False

    def __call__(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if (inner := inlined(equation, inputs)) is not None:
            return self.run(*inner)
        if name in ("scan", "while", "cond"):
            return getattr(self, f"_{name}")(equation, inputs)
        if not any(_flags(inputs)):
            return self.leaf(equation, inputs)
        avals = [var.aval for var in (*equation.invars, *equation.outvars)]
        long = any(self.tile.is_long(aval.shape) for aval in avals)
        if name == "dot_general" and (outputs := self._shared_product(equation, *inputs, long)):
            return outputs
        if not long and not any(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) for aval in avals):
            outputs = self._by_rule(equation, inputs)
            if outputs is not None:
                return list(map(_Each, outputs))
        if name in _ELEMENTWISE and name not in _SAME_SHAPES and long:
            shape = (self.tile.lanes, *avals[-1].shape)
            return [_Each(y, True) for y in self.leaf(equation, [_leading(x, shape) for x in inputs])]

        def one(given: list[Any]) -> list[Any]:
            return self.leaf(equation, [g if isinstance(x, _Each) else x for g, x in zip(given, inputs, strict=True)])

        outputs = jax.vmap(one)([_first(x) if isinstance(x, _Each) else None for x in inputs])
        return [_Each(y, True) for y in outputs]

    def leaf(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        return rewrite(equation, inputs, branches=not self.in_loop) if self.tile.on_cpu else bind(equation, inputs)

    def apart(self, array: Any) -> Any:
        """Kept out of the loop that uses it, which XLA would otherwise repeat it in and fail to vectorise."""
        return lax.optimization_barrier(array) if self.tile.on_cpu else array

    def _before_repeating(self, array: Any, shape: tuple[int, ...]) -> Any:
        return self.apart(array) if math.prod(shape) > FEW_TERMS * math.prod(array.shape[:-1]) else array

    def run(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        return replay(closed.jaxpr, closed.consts, inputs, self)

    def spread(self, value: Any, shape: tuple[int, ...] | None = None) -> Any:
        """An array of this shape, or of the value's own, with a lane axis after it."""
        array, each = _last(value), isinstance(value, _Each)
        rank = np.ndim(array) - each
        shape = np.shape(array)[:rank] if shape is None else shape
        if each and array.shape[:-1] == shape:
            return array
        array = self._before_repeating(array, shape) if each else array
        return lax.broadcast_in_dim(array, (*shape, self.tile.lanes), (*range(rank), *[len(shape)] * each))

    def _by_rule(self, equation: Equation, inputs: list[Any]) -> list[Any] | None:
        name, params, lanes = equation.primitive.name, equation.params, self.tile.lanes
        shape, alone = equation.outvars[0].aval.shape if equation.outvars else (), not any(_flags(inputs[1:]))
        if name in _ELEMENTWISE:
            as_given = [name not in _SAME_SHAPES and not isinstance(x, _Each) and not np.ndim(x) for x in inputs]
            return self.leaf(
                equation, [x if k else self.spread(x, shape) for x, k in zip(inputs, as_given, strict=True)]
            )
        if name in _AXES_FIRST:
            return bind(equation, list(map(self.spread, inputs)))
        if name == "dot_general":
            return self._product(equation, *inputs)
        if not alone:
            return None
        array = _last(inputs[0])
        if name == "reduce_sum":
            return [self._sum(array, params["axes"])]
        if name == "broadcast_in_dim":
            array = self._before_repeating(array, shape)
            return [lax.broadcast_in_dim(array, (*shape, lanes), (*params["broadcast_dimensions"], len(shape)))]
        if name == "reshape" and params["dimensions"] is None:
            return [lax.reshape(array, (*shape, lanes))]
        if name == "transpose":
            return [lax.transpose(array, (*params["permutation"], len(shape)))]
        if name == "slice":
            strides = params["strides"] and (*params["strides"], 1)
            return [lax.slice(array, (*params["start_indices"], 0), (*params["limit_indices"], lanes), strides)]
        if name == "dynamic_slice" and shape:
            return bind(equation, [array, *inputs[1:], jnp.zeros_like(inputs[1])], slice_sizes=(*shape, lanes))
        if name == "pad":
            padded = [(axis, low) for axis, (low, high, _) in enumerate(params["padding_config"]) if low or high]
            if (
                len(padded) == 1
                and array.shape[padded[0][0]] == 1
                and array.ndim - 1 == len(shape)
                and not any(c[2] for c in params["padding_config"])
            ):
                # The gradient of x[i]. A choice has no branch, and so it vectorises.
                axis, low = padded[0]
                inside = lax.broadcasted_iota(np.int32, (*shape, lanes), axis) == low
                return [lax.select(inside, self.spread(inputs[0], shape), self.spread(inputs[1], shape))]
            return [lax.pad(array, inputs[1], (*params["padding_config"], (0, 0, 0)))]
        return None

    def _sum(self, array: Any, axes: Sequence[int], *, of_product: bool = False) -> Any:
        return total(array, axes, of_product=of_product) if self.tile.on_cpu else lax.reduce_sum(array, tuple(axes))

    def _shared_product(self, equation: Equation, left: Any, right: Any, long: bool) -> list[_Each] | None:
        """A matrix that all the lanes share makes one large product."""
        (summed, kept), aval = equation.params["dimension_numbers"], equation.outvars[0].aval
        if (
            all(_flags([left, right]))
            or kept[0]
            or len(summed[0]) != 1
            or {v.aval.dtype for v in equation.invars} != {aval.dtype}
        ):
            return None
        side = int(isinstance(right, _Each))
        each, matrix, axis = (left, right)[side], (right, left)[side], summed[side][0]
        free, precision = np.ndim(matrix) - 1, "default" if self.tile.on_cpu else "highest"
        if is_identity(matrix):
            return (
                [_Each(jnp.moveaxis(_first(each), axis + 1, 1 if side else -1), True)]
                if long
                else [_Each(jnp.moveaxis(_last(each), axis, 0 if side else -2))]
            )
        if np.shape(matrix)[summed[1 - side][0]] <= (4 if self.tile.on_cpu else 16) and not long:
            return None
        if long:
            product = matrix_product(
                jnp.moveaxis(_first(each), axis + 1, -1), jnp.moveaxis(matrix, summed[1 - side][0], 0), precision
            )
            return [_Each(jnp.moveaxis(product, range(-free, 0), range(1, 1 + free)) if side else product, True)]
        product = matrix_product(
            jnp.moveaxis(matrix, summed[1 - side][0], -1), jnp.moveaxis(_last(each), axis, 0), precision
        )
        return [_Each(product if side else jnp.moveaxis(product, range(free), range(aval.ndim - free, aval.ndim)))]

    def _product(self, equation: Equation, left: Any, right: Any) -> list[Any] | None:
        (summed, kept), aval = equation.params["dimension_numbers"], equation.outvars[0].aval
        shapes = [var.aval.shape for var in equation.invars]
        free = [[a for a in range(len(s)) if a not in (*c, *b)] for s, c, b in zip(shapes, summed, kept, strict=True)]
        terms, batch, middle = math.prod(shapes[0][a] for a in summed[0]), len(kept[0]), len(kept[0]) + len(free[0])
        if any(var.aval.dtype != aval.dtype for var in equation.invars) or not jnp.issubdtype(aval.dtype, jnp.inexact):
            return None
        if aval.size * terms > _SMALL_PRODUCT:
            return None
        whole, count, factors = (*(shapes[0][a] for a in summed[0]), *aval.shape, self.tile.lanes), len(summed[0]), []
        for side, (value, own) in enumerate([(left, range(batch, middle)), (right, range(middle, aval.ndim))]):
            order, places = (
                [*summed[side], *kept[side], *free[side]],
                [*range(count + batch), *(count + a for a in own)],
            )
            if isinstance(value, _Each):
                order, places = [*order, len(order)], [*places, len(whole) - 1]
            array = jnp.asarray(_last(value))
            array = self.apart(array) if terms > FEW_TERMS and isinstance(value, _Each) else array
            factors.append(lax.broadcast_in_dim(lax.transpose(array, order), whole, places))
        return [self._sum(factors[0] * factors[1], range(count), of_product=True)]

    def _carried(self, values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
        return [self.spread(v) if flag else jnp.asarray(v) for v, flag in zip(values, flags, strict=True)]

    def _scan(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        params, (fixed, carried) = equation.params, scan_counts(equation)
        body, end = params["jaxpr"], fixed + carried
        flags = _settled(body, _flags(inputs), slice(fixed, end))
        stacked = reached(body.jaxpr, flags)[carried:]

        def advance(carry: list[Any], rows: list[Any]) -> Any:
            outputs = replace(self, in_loop=True).run(body, inputs[:fixed] + _marked(carry + rows, flags[fixed:]))
            return self._carried(outputs[:carried], flags[fixed:end]), self._carried(outputs[carried:], stacked)

        def loop(*given: Any) -> list[Any]:
            options = {key: params[key] for key in ("length", "reverse", "unroll")}
            if not self.tile.on_cpu:
                options["unroll"] = max(1, min(_UNROLLED_EQUATIONS // (1 + len(list(equations(body)))), _MOST_UNROLLED))
            last, rows = lax.scan(advance, list(given[:carried]), list(given[carried:]), **options)
            return last + rows

        given = self._carried(inputs[fixed:], flags[fixed:])
        outputs = xla.run_loop(loop, given, primitives(body)) if self.tile.on_cpu else loop(*given)
        return _marked(outputs, flags[fixed:end] + stacked)

    def _while(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        params = equation.params
        test, body, first = params["cond_jaxpr"], params["body_jaxpr"], params["cond_nconsts"]
        end = first + params["body_nconsts"]
        of_test, of_body, start = inputs[:first], inputs[first:end], inputs[end:]
        flags = _settled(body, _flags(of_body + start), slice(len(of_body), None))[len(of_body) :]
        (uneven,) = reached(test.jaxpr, _flags(of_test) + flags)
        flags = [flag or uneven for flag in flags]

        def going(carry: list[Any]) -> Any:
            return _last(self.run(test, of_test + _marked(carry, flags))[0])

        def advance(carry: list[Any]) -> list[Any]:
            new = self._carried(self.run(body, of_body + _marked(carry, flags)), flags)
            if not uneven:
                return new
            active = going(carry)
            return [lax.select(jnp.broadcast_to(active, a.shape), a, b) for a, b in zip(new, carry, strict=True)]

        return _marked(lax.while_loop(lambda carry: jnp.any(going(carry)), advance, self._carried(start, flags)), flags)

    def _cond(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        (index, *given), branches = inputs, equation.params["branches"]
        flags = [any(_flags(inputs))] * len(equation.outvars)
        runs = [lambda branch=branch: self._carried(self.run(branch, given), flags) for branch in branches]
        if not isinstance(index, _Each):
            return _marked(lax.switch(index, runs), flags)
        options = zip(*(run() for run in runs), strict=True)
        return [_Each(lax.select_n(self.spread(index, each[0].shape[:-1]), *each)) for each in options]


def _last(value: Any) -> Any:
    if not isinstance(value, _Each):
        return value
    return jnp.moveaxis(value.array, 0, -1) if value.lanes_first and value.array.ndim > 1 else value.array


def _first(value: _Each) -> Any:
    return value.array if value.lanes_first or value.array.ndim == 1 else jnp.moveaxis(value.array, -1, 0)


def _leading(value: Any, shape: tuple[int, ...]) -> Any:
    """Broadcast to a shape that begins with the lanes. A scalar that they share stays as it is."""
    if isinstance(value, _Each):
        array = _first(value)
        return array if array.shape == shape else lax.broadcast_in_dim(array, shape, range(array.ndim))
    return jnp.broadcast_to(value, shape) if np.ndim(value) else value


def _flags(values: Sequence[Any]) -> list[bool]:
    return [isinstance(value, _Each) for value in values]


def _marked(arrays: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [_Each(array) if flag else array for array, flag in zip(arrays, flags, strict=True)]


def _settled(body: Any, flags: list[bool], carry: slice) -> list[bool]:
    """Which inputs of a loop's body differ between lanes, once the carry has gone round enough times."""
    while True:
        grown = [old or new for old, new in zip(flags[carry], reached(body.jaxpr, flags), strict=False)]
        if grown == flags[carry]:
            return flags
        flags[carry] = grown
