"""Evaluating a function of `(params, data)` for every problem of a batch."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmap.data.batch import Batch, Form, Ids, Part, as_index
from jaxmap.engine.devices import default_devices, seats
from jaxmap.engine.feed import build, for_each_part
from jaxmap.engine.kernels import Kernel
from jaxmap.engine.program import Evaluate
from jaxmap.engine.threads import run_tasks

FLOAT64 = np.dtype("float64")
_CHUNK = 4096


class Evaluator:
    """A function of `(params, data)`, over problems of a part. `params` gives the shapes for one of them."""

    def __init__(self, function: Callable[[Any, Any], Any], params: Any, form: Form) -> None:
        self.feed, self.traced = build(form, FLOAT64, params, lambda trace: trace(function))
        self.own, self.params = self.feed.own(self.traced.graph.reads), params
        self._kernels: dict[Any, Kernel] = {}

    @property
    def outputs(self) -> Any:
        """The shapes of one problem's outputs."""
        graph = self.traced.graph
        return graph.outputs.unflatten([jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in graph.jaxpr.outvars])

    def __call__(self, params: Any, data: dict[str, np.ndarray], count: int, device: Any) -> Any:
        feed = self.feed
        if device not in self._kernels:
            size = math.isqrt(sum(a.size for a in jax.tree.leaves((self.params, self.outputs)))) + 1
            inputs = (self.params, self.own, jax.ShapeDtypeStruct((), np.bool_))  # the last gives the chunk a length
            self._kernels[device] = Kernel(
                Evaluate(feed.sizes([self.traced], size, device)), inputs, feed.dtype, device
            )
        common = (self.traced, feed.shared(self.traced.graph.reads))
        return self._kernels[device](common, (params, {name: data[name] for name in self.own}, np.ones(count, bool)))


def evaluate(batch: Batch, function: Callable[[Any, Any], Any], arguments: Any) -> Any:
    """`function(arguments, data)` of each problem, in float64. Arguments and outputs have a row for each.

    An output with an axis of observations has NaN for those that are masked, or past the end of a group.
    """
    device, example = (
        default_devices()[0],
        jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], FLOAT64), arguments),
    )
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
        for part, evaluator in for_each_part(batch, lambda part: Evaluator(function, example, part.form()))
        if evaluator
        for first in range(0, len(part.ids), _CHUNK)
    )
    run_tasks(tasks, len(batch.ids), lambda: len(seats([device])), progress=False)
    return outputs
