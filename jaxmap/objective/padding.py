"""Running a function of n rows on more than n rows, with the same answer.

The real rows come first, and the padding repeats the last of them, so it is never a source of NaN. Tracing at two
lengths shows which axes are rows. Each reduction over such an axis then skips the padding, and the length itself,
as in a mean, becomes the real one. Any other mixing of rows raises `RowsMix`.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxmap.graphs import ELEMENTWISE, Equation, bind, replay, scan_counts, variables
from jaxmap.objective.tracing import Traced, digest, parameters_key, trace

ROW_COUNT = "#rows"

_ROW_BY_ROW = ELEMENTWISE | {"broadcast_in_dim", "squeeze", "stack", "transpose", "unstack"}
_NEUTRAL = {
    "reduce_sum": 0, "reduce_prod": 1, "reduce_or": False, "reduce_and": True, "cumsum": 0, "dot_general": 0,
    "reduce_max": None, "reduce_min": None, "argmax": None, "argmin": None,  # a repeated row changes none of these
}  # fmt: skip
_ALONG = {"concatenate": "dimension", "split": "axis", "sort": "dimension", "rev": "dimensions", "cumprod": "axis"}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "scan": "jaxpr"}


class RowsMix(Exception):
    """Padding would change the function's value."""


class _Edit(NamedTuple):
    lengths: dict[int, Any]  # input position to its offset from the number of rows
    masks: dict[int, list[int]]  # input position to the row axes that are reduced
    special: bool  # an iota or a scan along the rows


def with_length(entries: dict[str, Any], rows: Collection[str], length: Any) -> dict[str, Any]:
    return entries | {
        name: jax.ShapeDtypeStruct((length, *entries[name].shape[1:]), entries[name].dtype) for name in rows
    }


def trace_padded(
    function: Callable[[Any, Any], Any], params: Any, entries: dict[str, Any], rows: Collection[str], shortest: int
) -> Traced:
    """Like `trace`, for problems with `shortest` or more real rows. Padded rows of the outputs are zero."""
    wide, width = trace(function, params, entries), entries[next(iter(rows))].shape[0]
    try:
        # With a symbolic length, Python that counts or compares the rows fails. A second length catches parity.
        symbolic = with_length(entries, rows, jax.export.symbolic_shape("rows", constraints=[f"rows >= {shortest}"])[0])
        jax.eval_shape(lambda *given: function(*given), params, symbolic)
        lengths = {shortest, min(shortest + 1, width - 1)}
        others = {length: trace(function, params, with_length(entries, rows, length)) for length in lengths}
    except Exception as error:
        raise RowsMix from error
    if all(wide.graph == narrow.graph for narrow in others.values()):
        return wide
    for length, narrow in others.items():
        _require(wide.graph.reads == narrow.graph.reads)
        _require(list(map(digest, wide.constants)) == list(map(digest, narrow.constants)))
        comparison = _Comparison(width, length)
        edits = comparison.edits(wide.graph.jaxpr, narrow.graph.jaxpr)
    pairs = zip(wide.graph.jaxpr.outvars, narrow.graph.jaxpr.outvars, strict=True)
    output_axes = [comparison.row_axes(*pair) for pair in pairs]

    def padded(params: Any, data: dict[str, Any]) -> Any:
        count = data[ROW_COUNT]

        def apply(equation: Equation, inputs: list[Any]) -> list[Any]:
            return (
                _edited(equation, inputs, edits[id(equation)], count)
                if id(equation) in edits
                else bind(equation, inputs)
            )

        arguments = jax.tree.leaves(params) + [data[name] for name in wide.graph.reads]
        outputs = replay(wide.graph.jaxpr, wide.constants, arguments, apply)
        return wide.graph.outputs.unflatten(
            [_masked(y, a, count, 0) for y, a in zip(outputs, output_axes, strict=True)]
        )

    return trace(padded, params, entries | {ROW_COUNT: jax.ShapeDtypeStruct((), np.int32)})


def _require(condition: Any) -> None:
    if not condition:
        raise RowsMix


class _Comparison(NamedTuple):
    """Two traces of one function, at these numbers of rows."""

    wide: int
    narrow: int

    def row_axes(self, atom: Any, other: Any) -> list[int]:
        _require(len(atom.aval.shape) == len(other.aval.shape))
        sizes = list(zip(atom.aval.shape, other.aval.shape, strict=True))
        _require(all(pair == self or pair[0] == pair[1] for pair in sizes))
        return [axis for axis, pair in enumerate(sizes) if pair == self]

    def edits(self, jaxpr: Any, other: Any) -> dict[int, _Edit]:
        _require([e.primitive for e in jaxpr.eqns] == [e.primitive for e in other.eqns])
        _require(not self._lengths(jaxpr.outvars, other.outvars) and _wiring(jaxpr) == _wiring(other))
        edits = {id(a): self._edit(a, b) for a, b in zip(jaxpr.eqns, other.eqns, strict=True)}
        return {key: edit for key, edit in edits.items() if any(edit)}

    def _lengths(self, atoms: list[Any], others: list[Any]) -> dict[int, Any]:
        _require([isinstance(a, Literal) for a in atoms] == [isinstance(b, Literal) for b in others])
        offsets = {}
        for position, (a, b) in enumerate(zip(atoms, others, strict=True)):
            if isinstance(a, Literal) and digest(a.val) != digest(b.val):
                _require(np.ndim(a.val) == 0 and float(a.val) - self.wide == float(b.val) - self.narrow)
                offsets[position] = np.asarray(float(a.val) - self.wide, atoms[position].aval.dtype)
        return offsets

    def _edit(self, equation: Equation, other: Equation) -> _Edit:
        name, params = equation.primitive.name, equation.params
        edit = _Edit(self._lengths(equation.invars, other.invars), {}, False)
        _require(len(equation.outvars) == len(other.outvars))
        ins = [self.row_axes(*pair) for pair in zip(equation.invars, other.invars, strict=True)]
        outs = [self.row_axes(*pair) for pair in zip(equation.outvars, other.outvars, strict=True)]
        if not any(ins + outs):
            _require(parameters_key(equation) == parameters_key(other))
        elif name in _NEUTRAL:
            _require(not params.get("reverse"))
            along = (
                params["dimension_numbers"][0] if name == "dot_general" else [params.get("axes", [params.get("axis")])]
            )
            reduced = {i: [axis for axis in ins[i] if axis in axes] for i, axes in enumerate(along)}
            return edit._replace(masks={i: axes for i, axes in reduced.items() if axes and _NEUTRAL[name] is not None})
        elif name == "iota":
            return edit._replace(special=params["dimension"] in outs[0])
        elif name == "scan" and params["length"] != other.params["length"]:
            body = params["jaxpr"].jaxpr
            _require(not params["reverse"] and not self.edits(body, other.params["jaxpr"].jaxpr))
            _require(
                all(
                    axes == [0] * (a.aval.ndim - b.aval.ndim)
                    for axes, a, b in zip(ins, equation.invars, body.invars, strict=True)
                )
            )
            return edit._replace(special=True)
        elif name in _CALLS:
            _require(not self.edits(params[_CALLS[name]].jaxpr, other.params[_CALLS[name]].jaxpr))
        elif name in _ROW_BY_ROW:
            _require(params.get("y") == other.params.get("y"))  # the exponent of integer_pow
        else:
            _require(_keeps_rows_apart(equation, other, ins, outs[0]))
        return edit


def _wiring(jaxpr: Any) -> list[list[int]]:
    """Which variables feed each equation, and the outputs."""
    defined = [*jaxpr.constvars, *jaxpr.invars, *(var for equation in jaxpr.eqns for var in equation.outvars)]
    numbers = {var: number for number, var in enumerate(defined)}
    return [[numbers[var] for var in variables(atoms)] for atoms in (*(e.invars for e in jaxpr.eqns), jaxpr.outvars)]


def _keeps_rows_apart(equation: Equation, other: Equation, ins: list[list[int]], out: list[int]) -> bool:
    name, params, rows = equation.primitive.name, equation.params, ins[0] if ins else []
    if name in _ALONG:
        return not set(rows) & set(np.atleast_1d(params[_ALONG[name]]))
    if name == "reshape":
        before, after = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
        return not params["dimensions"] and [np.prod(before[:a]) for a in rows] == [np.prod(after[:a]) for a in out]
    if name == "slice":  # all the rows, or the first few
        return all(params[key] == other.params[key] for key in ("start_indices", "strides"))
    if name == "dynamic_slice":
        return rows == out
    if name == "pad":
        return not any(any(params["padding_config"][axis]) for axis in rows + out)
    if name == "gather":
        return not set(rows) & set(params["dimension_numbers"].start_index_map)
    return False


def _masked(value: Any, axes: list[int], count: Any, neutral: Any) -> Any:
    for axis in axes:
        real = lax.broadcasted_iota(np.int32, value.shape, axis) < count
        value = jnp.where(real, value, jnp.asarray(neutral, value.dtype))
    return value


def _edited(equation: Equation, inputs: list[Any], edit: _Edit, count: Any) -> list[Any]:
    name, inputs = equation.primitive.name, list(inputs)
    for position, offset in edit.lengths.items():
        inputs[position] = count.astype(offset.dtype) + offset
    for position, axes in edit.masks.items():
        inputs[position] = _masked(inputs[position], axes, count, _NEUTRAL[name])
    if edit.special and name == "scan":
        return _scan_real_rows(equation, inputs, count)
    outputs = bind(equation, inputs)
    return [jnp.minimum(outputs[0], (count - 1).astype(outputs[0].dtype))] if edit.special else outputs


def _scan_real_rows(equation: Equation, inputs: list[Any], count: Any) -> list[Any]:
    """A scan whose padded steps repeat the last real one."""
    body, (fixed, carried) = equation.params["jaxpr"], scan_counts(equation)
    whole = fixed + carried

    def advance(carry: Any, row: Any) -> Any:
        index, values = row
        outputs = replay(body.jaxpr, body.consts, [*inputs[:fixed], *carry[0], *values])
        held = [jnp.where(index < count - 1, new, old) for new, old in zip(outputs, carry[0], strict=False)]
        return (held, [jnp.asarray(y) for y in outputs[:carried]]), outputs[carried:]

    start = [jnp.asarray(value) for value in inputs[fixed:whole]]
    (_, last), stacked = lax.scan(advance, (start, start), (jnp.arange(equation.params["length"]), inputs[whole:]))
    return [*last, *stacked]
