"""Joining a part of a batch to compiled code: tracing for its shapes, and handing its arrays over."""

import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import numpy as np

from jaxmap.data.batch import Ids, Part
from jaxmap.engine.kernels import Kernel
from jaxmap.engine.program import Evaluate
from jaxmap.engine.sizing import Sizes, choose_sizes
from jaxmap.names import choices
from jaxmap.objective.padding import ROW_COUNT, trace_padded
from jaxmap.objective.posterior import Tracer
from jaxmap.objective.tracing import Traced, precision, trace

Built = TypeVar("Built")


class Feed:
    """The entries of a part, in the types in which some traced functions take them."""

    def __init__(self, part: Part, dtype: np.dtype, integers: Collection[str]) -> None:
        self.part, self.dtype = part, dtype
        self.examples = {
            name: jax.ShapeDtypeStruct(a.shape, _working_type(a.dtype, dtype, name in integers))
            for name, a in part.examples().items()
        }

    def trace(self, function: Callable[[Any, Any], Any], params: Any) -> Traced:
        part = self.part
        try:
            with precision(self.dtype):
                if part.shortest is None:
                    return trace(function, params, self.examples)
                return trace_padded(function, params, self.examples, part.row_names, part.shortest)
        except KeyError as error:
            name = error.args[0] if error.args else None
            if name in part.batch.unusable:
                raise TypeError(f"The model reads the column {name!r}, but {part.batch.unusable[name]}.") from error
            known = [*self.examples, *(params if isinstance(params, dict) else ())]
            raise ValueError(
                f"The model reads {name!r}, which is in neither data nor params. {choices(name, known)}"
            ) from error

    def shared(self, reads: Collection[str]) -> dict[str, np.ndarray]:
        with np.errstate(over="ignore"):
            return {n: np.asarray(a, self.examples[n].dtype) for n, a in self.part.batch.shared.items() if n in reads}

    def own(self, reads: Collection[str]) -> dict[str, jax.ShapeDtypeStruct]:
        examples = self.examples | {ROW_COUNT: jax.ShapeDtypeStruct((), np.int32)}
        return {name: examples[name] for name in reads if name not in self.part.batch.shared}

    def sizes(self, functions: list[Traced], size: int, device: Any) -> Sizes:
        own = self.own({name for function in functions for name in function.graph.reads})
        elements, batch = sum(math.prod(a.shape) for a in own.values()), self.part.batch
        return choose_sizes(functions, size, elements, len(self.part.ids) if batch.shape else None, device)


def _working_type(stored: np.dtype, dtype: np.dtype, integer: bool) -> np.dtype:
    if integer:  # uint32 may be a random key
        return stored if stored == np.uint32 else np.dtype(np.int64 if dtype == np.float64 else np.int32)
    return stored if stored == np.bool_ else dtype


def build(part: Part, dtype: np.dtype, params: Any, make: Callable[[Tracer], Built]) -> tuple[Feed, Built]:
    """Trace with whole numbers as floats, so that they cannot overflow, but for those that must stay integers."""

    def attempt(integers: Collection[str]) -> tuple[Feed, Built]:
        feed = Feed(part, dtype, integers)
        return feed, make(lambda function: feed.trace(function, params))

    integers = {name for name, example in part.examples().items() if example.dtype.kind in "iu"}
    try:
        return attempt(())
    except Exception:
        if not integers:
            raise
    built = attempt(integers)  # any error that is not about types shows here
    for name in sorted(integers) if len(integers) > 1 else ():
        try:
            built = attempt(integers - {name})
            integers.remove(name)
        except Exception:
            continue
    return built


class Evaluator:
    """A function of `(params, data)`, over problems of a part. `params` gives the shapes for one of them."""

    def __init__(self, function: Callable[[Any, Any], Any], params: Any, part: Part, dtype: np.dtype) -> None:
        self.feed, self.traced = build(part, dtype, params, lambda trace: trace(function))
        self.own, self.params = self.feed.own(self.traced.graph.reads), params
        self._kernels: dict[Any, Kernel] = {}

    @property
    def outputs(self) -> Any:
        """The shapes of one problem's outputs."""
        graph = self.traced.graph
        return graph.outputs.unflatten([jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in graph.jaxpr.outvars])

    def __call__(self, params: Any, ids: Ids, device: Any) -> Any:
        feed = self.feed
        if device not in self._kernels:
            size = math.isqrt(sum(a.size for a in jax.tree.leaves((self.params, self.outputs)))) + 1
            inputs = (self.params, self.own, jax.ShapeDtypeStruct((), np.bool_))  # the last gives the chunk a length
            self._kernels[device] = Kernel(
                Evaluate(feed.sizes([self.traced], size, device)), inputs, feed.dtype, device
            )
        common = (self.traced, feed.shared(self.traced.graph.reads))
        return self._kernels[device](common, (params, feed.part.read(self.own, ids), np.ones(len(ids), bool)))
