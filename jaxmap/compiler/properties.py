"""What can be read off a traced function: whether it is quadratic, and where a NaN could pass unseen."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxmap.compiler.analysis import Analysis, Log
from jaxmap.compiler.graphs import has_jax_rule, variables
from jaxmap.compiler.primitives import Equation, form, listed
from jaxmap.compiler.tracing import Graph

_HIGHER = 3  # stands for every degree above 2, and for what is no polynomial


def is_quadratic(graph: Graph) -> bool:
    """Whether it is known to be a polynomial of at most the second degree in its parameters."""
    analysis = Analysis(0, max, _degree, enters=lambda call: not listed(call).own_derivative)
    return max(analysis.run(graph.jaxpr, [1] * graph.parameters + [0] * len(graph.reads))) < _HIGHER


def _degree(equation: Equation, given: list[int]) -> int:
    """A condition or an index that depends on the parameters is already no polynomial, nor is what it selects."""
    row, params = form(equation), equation.params
    name = row.name
    if not any(given):
        return 0
    if row.linear or (name == "convert_element_type" and params["new_dtype"].kind == "f"):
        return max(given)
    if name in ("mul", "dot_general"):
        return min(sum(given), _HIGHER)
    if name == "square" or (name == "integer_pow" and params["y"] > 0):
        return min(given[0] * params.get("y", 2), _HIGHER)
    if (name == "div" and not given[1]) or (name == "triangular_solve" and not given[0]):
        return max(given)
    return _HIGHER


class _Sources(NamedTuple):
    entries: frozenset[str] = frozenset()  # whose NaN would reach this value
    moving: bool = False  # whether it depends on the parameters


def _merged(*sources: _Sources) -> _Sources:
    return _Sources(frozenset[str]().union(*(s.entries for s in sources)), any(s.moving for s in sources))


def _passed_on(equation: Equation, given: list[_Sources]) -> _Sources:
    """Choosing between values is how a model drops rows by a mask of its own."""
    sources = _merged(*given)
    return _Sources(moving=sources.moving) if form(equation).name == "select_n" else sources


def entries_that_hide_nan(graph: Graph) -> set[str]:
    """Entries in which a NaN could pass unseen, because the model compares them and never tests them for NaN."""
    # JAX's own functions pass a NaN on, whatever they compare or test inside.
    analysis = Analysis(_Sources(), _merged, _passed_on, enters=lambda call: not has_jax_rule(call))
    inputs = [_Sources(moving=True)] * graph.parameters + [_Sources(frozenset([name])) for name in graph.reads]
    log: Log = []
    analysis.run(graph.jaxpr, inputs, log)

    compared, tested = set[str](), set[str]()
    for equation, given in log:
        sources = _merged(*given)
        if _tests_for_nan(equation):
            tested |= frozenset() if sources.moving else sources.entries
        elif _loses_nan(equation):
            compared |= sources.entries
    return compared - tested


def _tests_for_nan(equation: Equation) -> bool:
    name, used = form(equation).name, variables(equation.invars)
    return name == "is_finite" or (name in ("eq", "ne") and len(used) == 2 and used[0] is used[1])


def _loses_nan(equation: Equation) -> bool:
    """By a comparison, or in anything that makes whole numbers or flags of other numbers, as `searchsorted` does."""
    makes_whole = _holds(equation.invars, jnp.floating) and not _holds(equation.outvars, jnp.inexact)
    return listed(equation).compares or (makes_whole and bool(equation.outvars))


def _holds(atoms: list[Any], kind: Any) -> bool:
    return any(hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, kind) for atom in atoms)
