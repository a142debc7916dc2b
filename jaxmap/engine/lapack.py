"""Keeping batched LAPACK calls from deadlocking on the CPU.

jaxlib 0.10 spreads a large batch of matrices over XLA's thread pool, and waits for them on a thread of that same
pool. When every thread does so, none is left to do the work. Batches too small to be spread are safe, and our own
threads already fill the cores, so large batches are cut into small ones.
"""

import math
from typing import Any

from jax import lax

from jaxmap.graphs import Equation, bind

ROUTINES = {"cholesky", "eig", "eigh", "geqrf", "geqp3", "householder_product", "lu", "ormqr", "qr", "schur", "svd"}
ROUTINES |= {"triangular_solve"}
_SAFE_WORK = 8000  # rows * columns * min(rows, columns), over a batch; well under where any routine is spread


def in_small_batches(equation: Equation, inputs: list[Any]) -> list[Any]:
    *batch, rows, columns = inputs[0].shape
    work = max(math.prod(a.shape[len(batch) :]) for a in inputs) * min(rows, columns)
    size = 2 ** int(math.log2(max(1, _SAFE_WORK / max(1, work))))
    if math.prod(batch) <= size:
        return bind(equation, inputs)
    flat = [a.reshape(-1, *a.shape[len(batch) :]) for a in inputs]
    outputs = lax.map(lambda one: bind(equation, one), flat, batch_size=size if size > 1 else None)
    return [y.reshape(*batch, *y.shape[1:]) for y in outputs]
