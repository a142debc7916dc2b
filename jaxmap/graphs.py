"""Reading and replaying jaxprs, the graphs into which JAX traces a function."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

Equation = Any  # JAX's own annotations of an equation's types are too loose to check against
Apply = Callable[[Equation, list[Any]], list[Any]]

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow
    is_finite le lgamma log log1p logistic lt max min mul ne neg not one_minus_square or polygamma pow real rem round
    rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub
    tan tanh xor""".split()  # noqa: SIM905
)


def bind(equation: Equation, inputs: list[Any], **changes: Any) -> list[Any]:
    """Apply one equation as it was traced, with `changes` to its parameters."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))
    return list(outputs) if primitive.multiple_results else [outputs]


def replay(jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any], apply: Apply = bind) -> list[Any]:
    """Evaluate a jaxpr with `apply` in charge of each equation. Nested `jit` calls are opened up."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = [read(atom) for atom in equation.invars]
        if equation.primitive.name == "jit":
            inner = equation.params["jaxpr"]
            outputs = replay(inner.jaxpr, inner.consts, inputs, apply)
        else:
            outputs = apply(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def retrace(closed: Any, apply: Apply = bind) -> Any:
    """The closed jaxpr that replaying `closed` through `apply` traces."""
    return jax.make_jaxpr(lambda *arguments: replay(closed.jaxpr, closed.consts, arguments, apply))(*closed.in_avals)


def flat_graph(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
    """A fresh closed jaxpr of `function` with no nested `jit`, and the tree of its outputs.

    JAX caches traces by function, and would miss a closed-over value that has changed. Hence the new lambda.
    """
    closed, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
    if any(equation.primitive.name == "jit" for equation in closed.jaxpr.eqns):
        closed = retrace(closed)
    return closed, jax.tree.structure(shapes)


def is_graph(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def equations(graph: Any) -> Iterator[Equation]:
    """Every equation of a jaxpr, those inside loops, branches and calls too."""
    for equation in graph.eqns:
        yield equation
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else (value,):
                if is_graph(inner):
                    yield from equations(inner)


def primitives(graph: Any) -> set[str]:
    return {equation.primitive.name for equation in equations(graph)}


def replace_everywhere(closed: Any, wanted: set[str], apply: Apply) -> Any:
    """A closed jaxpr with `apply` in charge of the `wanted` primitives, inside loops, branches and calls too."""

    def visit(equation: Equation, inputs: list[Any]) -> list[Any]:
        if equation.primitive.name in wanted:
            return apply(equation, inputs)
        return bind(equation, inputs, **{name: inside(value) for name, value in equation.params.items()})

    def inside(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(is_graph, value)):
            return getattr(type(value), "_make", tuple)(map(inside, value))
        if not is_graph(value) or wanted.isdisjoint(primitives(value)):
            return value
        return retrace(value, visit) if isinstance(value, ClosedJaxpr) else retrace(ClosedJaxpr(value, ()), visit).jaxpr

    return inside(closed)


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def live_equations(jaxpr: Any) -> tuple[list[Equation], set[Any]]:
    """The equations and the variables on which a jaxpr's outputs depend."""
    needed, kept = set(variables(jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            kept.append(equation)
            needed.update(variables(equation.invars))
    return kept[::-1], needed


@dataclass(frozen=True)
class Program:
    """The parts of a jaxpr that `replay` reads."""

    constvars: list[Any]
    invars: list[Any]
    eqns: list[Equation]
    outvars: list[Any]


def pruned(jaxpr: Any) -> Program:
    return Program(list(jaxpr.constvars), list(jaxpr.invars), live_equations(jaxpr)[0], list(jaxpr.outvars))


def _depending_on(jaxpr: Any, inputs: Iterable[Any]) -> set[Any]:
    marked = set(inputs)
    for equation in jaxpr.eqns:
        if not marked.isdisjoint(variables(equation.invars)):
            marked.update(equation.outvars)
    return marked


def moving_variables(jaxpr: Any, parameters: int) -> set[Any]:
    """Those that may depend on the first so many inputs."""
    return _depending_on(jaxpr, jaxpr.invars[:parameters])


def reached(jaxpr: Any, flags: Sequence[bool]) -> list[bool]:
    """Which outputs may depend on the flagged inputs."""
    marked = _depending_on(jaxpr, itertools.compress(jaxpr.invars, flags))
    return [not isinstance(atom, Literal) and atom in marked for atom in jaxpr.outvars]


def scan_counts(equation: Equation) -> tuple[int, int]:
    """How many of a scan's inputs are constants, and how many are carried. The rest have an axis to scan along."""
    body = equation.params["jaxpr"].jaxpr
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, body.outvars, strict=True))
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.invars, body.invars, strict=True)) - carried, carried


def inlined(equation: Equation, inputs: list[Any]) -> tuple[Any, list[Any]] | None:
    """The graph that an equation only wraps for the sake of its derivatives, with that graph's inputs."""
    name, params = equation.primitive.name, equation.params
    if name in ("custom_jvp_call", "custom_vjp_call", "closed_call"):
        return params["call_jaxpr"], inputs
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        return params["jaxprs"].solve, inputs[sum(lengths[:2]) : sum(lengths[:3])] + inputs[sum(lengths) :]
    return None
