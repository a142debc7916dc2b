"""Keeping batched LAPACK calls from deadlocking on the CPU.

jaxlib 0.10 spreads a large batch of matrices over XLA's thread pool, and waits for them on a thread of that same
pool. When every thread does so, none is left to do the work. Batches too small to be spread are safe, and our own
threads already fill the cores, so large batches are cut into small ones.
"""

import math
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxmap.graphs import bind, is_graph, primitives, replay, retrace

_ROUTINES = {"cholesky", "eig", "eigh", "geqrf", "geqp3", "householder_product", "lu", "ormqr", "qr", "schur", "svd"}
_ROUTINES |= {"triangular_solve"}
_SAFE_WORK = 8000  # rows * columns * min(rows, columns), over a batch; well under where any routine is spread


def in_small_batches(traced: Any, arguments: Any) -> Any:
    """A traced program with the same results, whose LAPACK calls are safe."""
    closed = traced.jaxpr
    if _ROUTINES.isdisjoint(primitives(closed)):
        return traced

    def program(*given: Any) -> Any:
        return jax.tree.structure(traced.out_info).unflatten(
            replay(closed.jaxpr, closed.consts, jax.tree.leaves(given), _apply)
        )

    return jax.jit(program).trace(*arguments)


def _apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
    if equation.primitive.name not in _ROUTINES:
        return bind(equation, inputs, **{name: _inside(value) for name, value in equation.params.items()})
    *batch, rows, columns = inputs[0].shape
    work = max(math.prod(a.shape[len(batch) :]) for a in inputs) * min(rows, columns)
    size = 2 ** int(math.log2(max(1, _SAFE_WORK / max(1, work))))
    if math.prod(batch) <= size:
        return bind(equation, inputs)
    flat = [a.reshape(-1, *a.shape[len(batch) :]) for a in inputs]
    outputs = lax.map(lambda one: bind(equation, one), flat, batch_size=size if size > 1 else None)
    return [y.reshape(*batch, *y.shape[1:]) for y in outputs]


def _inside(value: Any) -> Any:
    """A parameter of an equation, with any loop bodies or branches in it rewritten."""
    if isinstance(value, tuple) and any(map(is_graph, value)):
        return getattr(type(value), "_make", tuple)(map(_inside, value))
    if not is_graph(value) or _ROUTINES.isdisjoint(primitives(value)):
        return value
    if isinstance(value, ClosedJaxpr):
        return retrace(value, _apply)
    return retrace(ClosedJaxpr(value, ()), _apply).jaxpr
