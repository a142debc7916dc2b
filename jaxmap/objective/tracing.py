"""A user's function frozen into a graph, which is the key under which its compiled programs are kept.

Every call traces afresh, so a closed-over value is never stale. Closed-over arrays become arguments, so new
values in them cost no compilation.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import xxhash
from jax.extend.core import Literal

from jaxmap.graphs import (
    JAX_FOLDER,
    Equation,
    Program,
    bind,
    equations,
    flat_graph,
    is_graph,
    live_equations,
    primitives,
    replace_everywhere,
    replay,
    variables,
)
from jaxmap.objective.rewrite import dropping_constants, with_cheaper_rules

_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_OPAQUE = {"pure_callback", "io_callback", "ffi_call", "while"}  # what may have no reverse derivative


@contextmanager
def precision(dtype: np.dtype) -> Iterator[None]:
    """Compute in `dtype`, with TF32 off, in this thread only."""
    with jax.enable_x64(dtype == np.float64), jax.default_matmul_precision("highest"):
        yield


@dataclass(frozen=True)
class Graph:
    """A jaxpr that equals any other that computes the same thing."""

    key: Hashable
    jaxpr: Any = field(compare=False)
    outputs: Any
    reads: tuple[str, ...]
    differentiable: bool


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Traced:
    """A function of `(params, data)`, as a pytree whose leaves are the arrays that it closed over."""

    constants: list[Any]
    graph: Graph = field(metadata={"static": True})

    def __call__(self, params: Any, data: dict[str, Any], *, up_to_a_constant: bool = False) -> Any:
        leaves, jaxpr = jax.tree.leaves(params), self.graph.jaxpr
        arguments = leaves + [data[name] for name in self.graph.reads]
        apply = dropping_constants(jaxpr, len(leaves)) if up_to_a_constant else with_cheaper_rules
        return self.graph.outputs.unflatten(replay(jaxpr, self.constants, arguments, apply))


def trace(function: Callable[[Any, Any], Any], params: Any, data: dict[str, Any]) -> Traced:
    """Freeze `function`, given the shapes of its arguments. The result needs only the entries that it reads."""
    closed, outputs = flat_graph(function, params, data)
    if _clear_stale_constants(closed.consts):
        del closed
        gc.collect()
        closed, outputs = flat_graph(function, params, data)
        _KNOWN_CONSTANTS.update(_foreign_constants(closed.consts))

    closed = replace_everywhere(closed, {"pure_callback"}, _mappable)
    kept, needed = live_equations(closed.jaxpr)
    inputs, split = closed.jaxpr.invars, len(jax.tree.leaves(params))
    entries = {name: var for name, var in zip(sorted(data), inputs[split:], strict=True) if var in needed}
    jaxpr = Program(list(closed.jaxpr.constvars), [*inputs[:split], *entries.values()], kept, closed.jaxpr.outvars)
    # Copies, since holding JAX's view of an array would pin its precision for the user too.
    constants = [value if isinstance(value, jax.Array) else np.array(value) for value in closed.consts]
    differentiable, rules = _derivative(jaxpr, split)
    return Traced(constants, Graph((_fingerprint(jaxpr), rules), jaxpr, outputs, tuple(entries), differentiable))


def _mappable(callback: Equation, inputs: list[Any]) -> list[Any]:
    """Users write one problem, so they need not say how their callback is mapped over many."""
    return bind(callback, inputs, vmap_method=callback.params["vmap_method"] or "sequential")


_KNOWN_CONSTANTS: set[Hashable] = set()


def _foreign_constants(constants: list[Any]) -> set[Hashable]:
    other = np.float32 if jax.enable_x64.value else np.float64
    return {digest(value) for value in constants if not isinstance(value, jax.Array) and value.dtype == other}


def _clear_stale_constants(constants: list[Any]) -> bool:
    """JAX keeps a NumPy array in the precision in which it first saw it, for as long as its caches hold it.

    Arrays that stay in the other precision after clearing really are so, and never cause a second clearing.
    """
    stale = bool(_foreign_constants(constants) - _KNOWN_CONSTANTS)
    if stale:
        jax.clear_caches()
    return stale


def digest(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, array.dtype.str, xxhash.xxh3_128_digest(array.ravel().view(np.uint8).data)


def _fingerprint(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def define(atoms: list[Any]) -> Hashable:
        for atom in atoms:
            numbers[atom] = len(numbers)
        return tuple((atom.aval.shape, str(atom.aval.dtype)) if hasattr(atom.aval, "dtype") else () for atom in atoms)

    def use(atoms: list[Any]) -> Hashable:
        return tuple(digest(atom.val) if isinstance(atom, Literal) else numbers[atom] for atom in atoms)

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    body = tuple((e.primitive.name, use(e.invars), parameters_key(e), define(e.outvars)) for e in jaxpr.eqns)
    return inputs, body, use(jaxpr.outvars)


def parameters_key(equation: Equation) -> Hashable:
    if equation.primitive.name in _CUSTOM:  # its rule is a new Python object in every trace
        return _parameter(equation.params["call_jaxpr"])
    return tuple((name, _parameter(value)) for name, value in equation.params.items())


def _derivative(jaxpr: Any, parameters: int) -> tuple[bool, Hashable]:
    """Whether JAX can take the gradient, and a key for the user's own derivative rules: the gradient they compute."""

    def is_foreign(equation: Equation) -> bool:
        source = equation.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
        return equation.primitive.name == "custom_vjp_call" or not source.startswith(JAX_FOLDER)

    opaque = not _OPAQUE.isdisjoint(primitives(jaxpr))
    if not parameters or not (opaque or any(e.primitive.name in _CUSTOM and is_foreign(e) for e in equations(jaxpr))):
        return True, None

    def gradient(constants: list[Any], inputs: list[Any]) -> Any:
        def total(params: list[Any]) -> Any:
            return sum(
                y.sum() * 1.0 for y in map(jax.numpy.asarray, replay(jaxpr, constants, params + inputs[parameters:]))
            )

        return jax.grad(total)(inputs[:parameters])

    try:
        traced = jax.make_jaxpr(gradient)(*([var.aval for var in group] for group in (jaxpr.constvars, jaxpr.invars)))
    except (ValueError, NotImplementedError):
        if not opaque:
            raise
        return False, None
    return True, _parameter(traced)


def _parameter(value: Any) -> Hashable:
    if is_graph(value):
        return _fingerprint(getattr(value, "jaxpr", value)), tuple(map(digest, getattr(value, "consts", ())))
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    if isinstance(value, np.ndarray):
        return digest(value)
    return value if isinstance(value, Hashable) else repr(value)


_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "reduce_max", "reduce_min", "argmax", "argmin", "sort", "cond"}


def entries_that_hide_nan(graph: Graph) -> set[str]:
    """Entries in which a NaN could pass unseen, because the model compares them and never tests them for NaN."""
    inputs = graph.jaxpr.invars
    split = len(inputs) - len(graph.reads)
    sources: dict[Any, set[str]] = {var: {name} for name, var in zip(graph.reads, inputs[split:], strict=True)}
    moving, compared, tested = set(inputs[:split]), set[str](), set[str]()
    for equation in graph.jaxpr.eqns:
        name, used = equation.primitive.name, variables(equation.invars)
        reached = set[str]().union(*(sources.get(var, ()) for var in used))
        if name == "is_finite" or (name in ("eq", "ne") and len(used) == 2 and used[0] is used[1]):
            tested |= reached if moving.isdisjoint(used) else set()
        elif name in _COMPARISONS or (name == "convert_element_type" and equation.params["new_dtype"].kind != "f"):
            compared |= reached
        elif name == "select_n":  # choosing between values is how a model drops rows by a mask of its own
            reached = set()
        if not moving.isdisjoint(used):
            moving.update(equation.outvars)
        sources.update(dict.fromkeys(equation.outvars, reached))
    return compared - tested
