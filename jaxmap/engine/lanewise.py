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

from jaxmap import graphs, xla
from jaxmap.engine.products import product
from jaxmap.engine.tiles import Each, Tile, differ, lanes_first, lanes_last, spread_first
from jaxmap.graphs import ELEMENTWISE, Equation, bind, reached, replay
from jaxmap.objective.rewrite import FEW_TERMS, rewrite

_SAME_SHAPES = {"add_any", "select_n"}  # the other elementwise operations take a scalar as it is
# These name their axes from the front, so an axis at the end changes nothing.
_AXES_FIRST = {"argmax", "argmin", "concatenate", "cummax", "cummin", "cumprod", "cumsum", "rev", "split", "squeeze"}
_AXES_FIRST |= {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum", "stack", "unstack"}
_UNROLLED_EQUATIONS, _MOST_UNROLLED = 1500, 25  # on a GPU, where a loop's cost is that of launching its kernels


class Lanewise:
    """`function`, traced once for the shapes of one problem, and called on a tile of them."""

    def __init__(self, function: Callable[..., Any], examples: tuple[Any, ...], tile: Tile) -> None:
        closed, self.outputs = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*examples)
        self._jaxpr, self._constants, self._tile = graphs.pruned(closed.jaxpr), closed.consts, tile

    def __call__(self, *arguments: Any) -> Any:
        tile, values, interpreter = self._tile, jax.tree.leaves(arguments), _Interpreter(self._tile)
        if tile.lanes == 1:
            outputs = list(map(jnp.asarray, replay(self._jaxpr, self._constants, values, interpreter)))
        else:
            values = [Each(a, tile.is_long(v.aval.shape)) for a, v in zip(values, self._jaxpr.invars, strict=True)]
            outputs = list(map(interpreter.spread, replay(self._jaxpr, self._constants, values, interpreter)))
            outputs = [jnp.moveaxis(y, -1, 0) if tile.is_long(y.shape[:-1]) else y for y in outputs]
        return jax.tree.unflatten(jax.tree.structure(self.outputs), outputs)


@dataclass(frozen=True)
class _Interpreter:
    tile: Tile
    in_scan: bool = False  # which may become one kernel, if nothing in it branches or stands apart

    def __call__(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        name = equation.primitive.name
        if (inner := graphs.inlined(equation, inputs)) is not None:
            return self._run(*inner)
        if loop := {"scan": self._scan, "while": self._while, "cond": self._cond}.get(name):
            return loop(equation, inputs)
        if not any(differ(inputs)):
            return self._plain(equation, inputs)
        if name == "dot_general" and (found := product(self.tile, equation, inputs)):
            return [found]
        avals = [var.aval for var in (*equation.invars, *equation.outvars)]
        if any(self.tile.is_long(aval.shape) for aval in avals):
            if name in ELEMENTWISE and name not in _SAME_SHAPES:
                spread = [spread_first(x, (self.tile.lanes, *avals[-1].shape)) for x in inputs]
                return [Each(y, lanes_first=True) for y in self._plain(equation, spread)]
        elif not any(jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) for aval in avals):
            outputs = self._by_rule(equation, inputs)
            if outputs is not None:
                return list(map(Each, outputs))

        def one(given: list[Any]) -> list[Any]:
            return self._plain(equation, [g if isinstance(x, Each) else x for g, x in zip(given, inputs, strict=True)])

        outputs = jax.vmap(one)([lanes_first(x) if isinstance(x, Each) else None for x in inputs])
        return [Each(y, lanes_first=True) for y in outputs]

    def spread(self, value: Any, shape: tuple[int, ...] | None = None, axes: Sequence[int] | None = None) -> Any:
        """Broadcast to `shape` and the lanes, with the value's own axes at `axes`. Both default to its own."""
        array, each = lanes_last(value), isinstance(value, Each)
        own = np.shape(array)[: np.ndim(array) - each]
        shape, axes = own if shape is None else shape, range(len(own)) if axes is None else axes
        if each and own == shape:
            return array
        if each and self.tile.on_cpu and not self.in_scan and math.prod(shape) > FEW_TERMS * math.prod(own):
            array = lax.optimization_barrier(array)  # or else XLA computes it again for every repeat
        return lax.broadcast_in_dim(array, (*shape, self.tile.lanes), (*axes, *[len(shape)] * each))

    def _plain(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        return rewrite(equation, inputs, branches=not self.in_scan) if self.tile.on_cpu else bind(equation, inputs)

    def _run(self, closed: Any, inputs: Sequence[Any]) -> list[Any]:
        return replay(closed.jaxpr, closed.consts, inputs, self)

    def _by_rule(self, equation: Equation, inputs: list[Any]) -> list[Any] | None:
        name, params, lanes = equation.primitive.name, equation.params, self.tile.lanes
        shape = equation.outvars[0].aval.shape if equation.outvars else ()
        if name in ELEMENTWISE:
            scalars = [name not in _SAME_SHAPES and not isinstance(x, Each) and not np.ndim(x) for x in inputs]
            return self._plain(
                equation, [x if s else self.spread(x, shape) for x, s in zip(inputs, scalars, strict=True)]
            )
        if name in _AXES_FIRST:
            return self._plain(equation, list(map(self.spread, inputs)))
        if any(differ(inputs[1:])):
            return None
        array = lanes_last(inputs[0])
        if name == "broadcast_in_dim":
            return [self.spread(inputs[0], shape, params["broadcast_dimensions"])]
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
            padded = [(axis, widths[0]) for axis, widths in enumerate(params["padding_config"]) if any(widths)]
            if len(padded) == 1 and array.shape[padded[0][0]] == 1:
                # The gradient of x[i]. A choice has no branch, and so it vectorises.
                inside = lax.broadcasted_iota(np.int32, (*shape, lanes), padded[0][0]) == padded[0][1]
                return [lax.select(inside, self.spread(inputs[0], shape), self.spread(inputs[1], shape))]
            return [lax.pad(array, inputs[1], (*params["padding_config"], (0, 0, 0)))]
        return None

    def _carried(self, values: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
        return [self.spread(v) if flag else jnp.asarray(v) for v, flag in zip(values, flags, strict=True)]

    def _scan(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        params, (fixed, carried) = equation.params, graphs.scan_counts(equation)
        body, end, unroll = params["jaxpr"], fixed + carried, params["unroll"]
        flags = _settled(body, differ(inputs), slice(fixed, end))
        stacked = reached(body.jaxpr, flags)[carried:]
        if not self.tile.on_cpu:
            unroll = max(1, min(_UNROLLED_EQUATIONS // (1 + len(list(graphs.equations(body)))), _MOST_UNROLLED))

        def advance(carry: list[Any], rows: list[Any]) -> Any:
            outputs = replace(self, in_scan=True)._run(body, inputs[:fixed] + _marked(carry + rows, flags[fixed:]))
            return self._carried(outputs[:carried], flags[fixed:end]), self._carried(outputs[carried:], stacked)

        def loop(*given: Any) -> list[Any]:
            carry, rows = list(given[:carried]), list(given[carried:])
            carry, rows = lax.scan(advance, carry, rows, params["length"], params["reverse"], unroll)
            return carry + rows

        given = self._carried(inputs[fixed:], flags[fixed:])
        shared = self.tile.lanes > 1 and not any(flags)  # which XLA would move out of the loop over tiles
        outputs = xla.run_loop(loop, given, carried, math.inf if shared else self.tile.one_kernel_bytes)
        return _marked(outputs, flags[fixed:end] + stacked)

    def _while(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        test, body, first = (equation.params[key] for key in ("cond_jaxpr", "body_jaxpr", "cond_nconsts"))
        end = first + equation.params["body_nconsts"]
        of_test, of_body, start = inputs[:first], inputs[first:end], inputs[end:]
        flags = _settled(body, differ(of_body + start), slice(len(of_body), None))[len(of_body) :]
        (uneven,) = reached(test.jaxpr, differ(of_test) + flags)  # whether lanes may stop at different times
        flags = [flag or uneven for flag in flags]

        def going(carry: list[Any]) -> Any:
            return lanes_last(self._run(test, of_test + _marked(carry, flags))[0])

        def advance(carry: list[Any]) -> list[Any]:
            new = self._carried(self._run(body, of_body + _marked(carry, flags)), flags)
            if not uneven:
                return new
            active = going(carry)
            return [lax.select(jnp.broadcast_to(active, a.shape), a, b) for a, b in zip(new, carry, strict=True)]

        return _marked(lax.while_loop(lambda carry: jnp.any(going(carry)), advance, self._carried(start, flags)), flags)

    def _cond(self, equation: Equation, inputs: list[Any]) -> list[Any]:
        (index, *given), flags = inputs, [any(differ(inputs))] * len(equation.outvars)
        runs = [lambda b=branch: self._carried(self._run(b, given), flags) for branch in equation.params["branches"]]
        if not isinstance(index, Each):
            return _marked(_switch(equation, index, runs), flags)
        options = zip(*(run() for run in runs), strict=True)
        return [Each(lax.select_n(self.spread(index, each[0].shape[:-1]), *each)) for each in options]


def _switch(equation: Equation, index: Any, runs: list[Any]) -> list[Any]:
    """A choice by platform must stay one, so that only this platform's branch is lowered."""
    platforms = equation.params.get("branches_platforms")
    if platforms is None:
        return lax.switch(index, runs)
    by_name = {name: run for names, run in zip(platforms, runs, strict=True) for name in names or ["default"]}
    return lax.platform_dependent(**by_name)


def _marked(arrays: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [Each(array) if flag else array for array, flag in zip(arrays, flags, strict=True)]


def _settled(body: Any, flags: list[bool], carry: slice) -> list[bool]:
    """Which inputs of a loop's body differ between lanes, once the carry has gone round enough times."""
    while True:
        grown = [old or new for old, new in zip(flags[carry], reached(body.jaxpr, flags), strict=False)]
        if grown == flags[carry]:
            return flags
        flags[carry] = grown
