"""Evaluating a function of `(params, data)` for every problem of a batch.

It is evaluated only once for each, so its lanes take the plain route. Only its rows may be padded, and that is checked.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxmap.compiler.padding import ROW_COUNT
from jaxmap.compiler.routes import DISAGREES, TuningFault, plain_is_asked_for
from jaxmap.compiler.runtime import precision
from jaxmap.data.batch import Batch, Form, Ids, Part, as_index
from jaxmap.engine.devices import default_devices, seats
from jaxmap.engine.feed import build, for_each_part
from jaxmap.engine.kernels import Kernel
from jaxmap.engine.program import Evaluate
from jaxmap.engine.threads import run_tasks

FLOAT64 = np.dtype("float64")
_CHUNK = 4096
_ROUNDING = 1e-6  # of the largest element of an output


class Evaluator:
    """A function of `(params, data)`, over problems of a part. `params` gives the shapes for one of them."""

    def __init__(self, function: Callable[[Any, Any], Any], params: Any, form: Form) -> None:
        self.feed, self.traced = build(form, FLOAT64, params, lambda trace: trace(function))
        self.own, self.params, self._function = self.feed.own(self.traced.graph.reads), params, function
        self._programs: dict[Any, tuple[Kernel, Any]] = {}

    @property
    def outputs(self) -> Any:
        """The shapes of one problem's outputs."""
        graph = self.traced.graph
        return graph.outputs.unflatten([jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in graph.jaxpr.outvars])

    def __call__(self, params: Any, data: dict[str, np.ndarray], count: int, device: Any) -> Any:
        feed, reads = self.feed, self.traced.graph.reads
        if device not in self._programs:
            size = math.isqrt(sum(a.size for a in jax.tree.leaves((self.params, self.outputs)))) + 1
            inputs = (self.params, self.own, jax.ShapeDtypeStruct((), np.bool_))  # the last gives the chunk a length
            kernel = Kernel(Evaluate(feed.sizes([self.traced], size, device)), inputs, feed.dtype, device)
            with precision(feed.dtype):  # a closed-over array may be committed to another device
                self._programs[device] = kernel, jax.device_put((self.traced, feed.shared(reads)), device)
        kernel, common = self._programs[device]
        own = {name: data[name] for name in self.own}
        check = functools.partial(self._check_padding, params, own, device) if ROW_COUNT in reads else None
        return kernel(common, (params, own, np.ones(count, bool)), check)

    def _check_padding(self, params: Any, data: dict[str, np.ndarray], device: Any, outputs: Any, _: None) -> bool:
        """On the most padded of the problems whose outputs are finite."""
        finite = np.all([np.isfinite(y.reshape(len(y), -1)).all(1) for y in jax.tree.leaves(outputs)], 0)
        row = np.lexsort((data[ROW_COUNT], ~finite))[0]
        form, length = self.feed.form, int(data[ROW_COUNT][row])
        alone = Evaluator(self._function, self.params, replace(form.unpadded(length), count=None))
        if not alone.own.keys() <= data.keys():
            raise TuningFault(DISAGREES)
        real = {name: values[None] for name, values in form.real_rows(data, row).items()}
        expected = alone(jax.tree.map(lambda a: a[row, None], params), real, 1, device)
        for wanted, whole in zip(jax.tree.leaves(expected), jax.tree.leaves(outputs), strict=True):
            found = whole[row, None][tuple(map(slice, wanted.shape))]
            allowed = _ROUNDING * np.max(np.abs(wanted, dtype=float), where=np.isfinite(wanted), initial=0)
            if found.shape != wanted.shape or not np.allclose(found, wanted, 0, allowed, equal_nan=True):
                raise TuningFault(DISAGREES)
        return length < form.width and any(np.isfinite(y).any() for y in jax.tree.leaves(expected))


def evaluate(batch: Batch, function: Callable[[Any, Any], Any], arguments: Any) -> Any:
    """`function(arguments, data)` of each problem, in float64. Arguments and outputs have a row for each.

    An output with an axis of observations has NaN for those that are masked, or past the end of a group.
    """
    with contextlib.suppress(TuningFault):
        return _evaluate(batch, function, arguments, plain_is_asked_for())
    return _evaluate(batch, function, arguments, plain=True)


def _evaluate(batch: Batch, function: Callable[[Any, Any], Any], arguments: Any, plain: bool) -> Any:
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
    run_tasks(tasks, len(batch.ids), lambda: len(seats([device])), progress=False)
    return outputs
