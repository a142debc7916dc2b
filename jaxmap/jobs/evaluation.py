"""Evaluating a function of `(params, data)` for every problem of a batch."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from jaxmap.base.precision import FLOAT64
from jaxmap.base.types import Function, Params
from jaxmap.compiler.routes import TuningFault, plain_is_asked_for
from jaxmap.data.batch import Batch, Ids, Part, as_index
from jaxmap.engine.devices import default_devices, thread_devices
from jaxmap.engine.evaluator import Evaluator
from jaxmap.engine.feed import for_each_part
from jaxmap.jobs.threads import run_tasks

_CHUNK = 4096


def entries_read(batch: Batch, function: Function, example: Params) -> tuple[str, ...]:
    """`example` gives the shapes of the function's first argument."""
    return Evaluator(function, example, batch.whole().form()).traced.graph.reads


def evaluate(batch: Batch, function: Function, arguments: Any) -> Any:
    """`function(arguments, data)` of each problem, in float64. Arguments and outputs have a row for each.

    An output with an axis of observations has NaN for those that are masked, or past the end of a group.
    """
    with contextlib.suppress(TuningFault):
        return _evaluate(batch, function, arguments, plain_is_asked_for())
    return _evaluate(batch, function, arguments, plain=True)


def _evaluate(batch: Batch, function: Function, arguments: Any, plain: bool) -> Any:
    device = default_devices()[0]
    example = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], FLOAT64), arguments)
    full, longer = (Evaluator(function, example, batch.whole(extra).form()).outputs for extra in (0, 1))
    outputs = jax.tree.map(lambda a: np.full((batch.count, *a.shape), np.nan), full)
    pairs = zip(jax.tree.leaves(full), jax.tree.leaves(longer), strict=True)
    row_axes = [1 + np.flatnonzero(np.not_equal(a.shape, b.shape)) for a, b in pairs]

    def fill(part: Part, evaluator: Evaluator, ids: Ids) -> int:
        own = jax.tree.map(lambda a: a[as_index(ids)], arguments)
        values = evaluator(own, part.read(evaluator.own, ids), len(ids), device)
        for whole, rows, axes in zip(jax.tree.leaves(outputs), jax.tree.leaves(values), row_axes, strict=True):
            part.write(whole, ids, rows, axes)
        return len(ids)

    tasks = (
        functools.partial(fill, part, evaluator, part.ids[first : first + _CHUNK])
        for part, evaluator in for_each_part(batch, lambda part: Evaluator(function, example, part.form()), plain=plain)
        if evaluator
        for first in range(0, len(part.ids), _CHUNK)
    )
    run_tasks(tasks, len(batch.ids), lambda: len(thread_devices([device])), progress=False)
    return outputs
