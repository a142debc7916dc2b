"""The degree of a traced function as a polynomial in its parameters. It is infinite for anything unrecognised."""

import math
from typing import Any

from jax.extend.core import Literal

from jaxmap.graphs import Equation
from jaxmap.objective.tracing import Graph

_LINEAR = {
    "add",
    "add_any",
    "sub",
    "neg",
    "broadcast_in_dim",
    "concatenate",
    "copy",
    "cumsum",
    "dynamic_slice",
    "gather",
}
_LINEAR |= {
    "pad",
    "reduce_sum",
    "reshape",
    "rev",
    "select_n",
    "slice",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "unstack",
}


def degree(graph: Graph) -> float:
    inputs = graph.jaxpr.invars
    degrees: dict[Any, float] = dict.fromkeys(inputs[: len(inputs) - len(graph.reads)], 1)

    def read(atoms: list[Any]) -> list[float]:
        return [0 if isinstance(atom, Literal) else degrees.get(atom, 0) for atom in atoms]

    for equation in graph.jaxpr.eqns:
        given = read(equation.invars)
        degrees.update(dict.fromkeys(equation.outvars, _combine(equation, given) if any(given) else 0))
    return max(read(graph.jaxpr.outvars))


def _combine(equation: Equation, given: list[float]) -> float:
    """A condition or an index that depends on the parameters is already infinite, and so is what it selects."""
    name, params = equation.primitive.name, equation.params
    if name in _LINEAR or (name == "convert_element_type" and params["new_dtype"].kind == "f"):
        return max(given)
    if name in ("mul", "dot_general"):
        return sum(given)
    if name == "square" or (name == "integer_pow" and params["y"] > 0):
        return given[0] * params.get("y", 2)
    if (name == "div" and not given[1]) or (name == "triangular_solve" and not given[0]):
        return max(given)
    return math.inf
