"""Joining a part of a batch to compiled code: tracing for its shapes, and handing its arrays over."""

import contextlib
import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.compiler.indices import nan_unless
from jaxmap.compiler.padding import ROW_COUNT, RowsMix, trace_padded
from jaxmap.compiler.runtime import precision
from jaxmap.compiler.snapshots import Snapshot
from jaxmap.compiler.tracing import Traced, trace
from jaxmap.data.batch import Batch, Form, Part
from jaxmap.engine.sizing import Sizes, choose_sizes
from jaxmap.names import UnknownName, choices
from jaxmap.objective.posterior import Tracer

Built = TypeVar("Built")


class Feed:
    """The entries of a part, in the types in which some traced functions take them."""

    def __init__(self, form: Form, dtype: np.dtype, integers: Collection[str], snapshot: Snapshot) -> None:
        self.form, self.dtype, self.integers, self._snapshot = form, dtype, integers, snapshot
        # Whole numbers that are stored as floats, as they are once one is missing, travel as such.
        self.codes = [name for name in sorted(integers) if form.examples[name].dtype.kind == "f"]
        self.examples = {
            name: jax.ShapeDtypeStruct(a.shape, _working_type(a.dtype, dtype, name in integers))
            for name, a in form.examples.items()
        }

    def like(self, form: Form) -> "Feed":
        """For the same entries in other shapes."""
        return Feed(form, self.dtype, self.integers, self._snapshot)

    def unpadded(self, length: int) -> "Feed":
        """For those of the part's problems that have so many real rows."""
        return self.like(self.form.unpadded(length))

    def trace(self, function: Callable[[Any, Any], Any], params: Any) -> Traced:
        form, snapshot = self.form, self._snapshot
        function = _with_codes(function, self.codes) if self.codes else function
        try:
            with precision(self.dtype):
                if form.shortest is None:
                    return trace(function, params, self.examples, snapshot=snapshot)
                return trace_padded(function, params, self.examples, form.row_names, form.shortest, snapshot=snapshot)
        except KeyError as error:
            name = error.args[0] if error.args else None
            if name in form.unusable:
                raise TypeError(f"The model reads the column {name!r}, but {form.unusable[name]}.") from error
            known = [*self.examples, *(params if isinstance(params, dict) else ())]
            message = f"The model reads {name!r}, which is in neither data nor params. {choices(name, known)}"
            raise UnknownName(message, name) from error

    def shared(self, reads: Collection[str]) -> dict[str, np.ndarray]:
        with np.errstate(over="ignore"):
            return {n: np.asarray(a, self.examples[n].dtype) for n, a in self.form.shared.items() if n in reads}

    def own(self, reads: Collection[str]) -> dict[str, jax.ShapeDtypeStruct]:
        """A padded part always has its counts of rows, since the check needs them."""
        counts = {} if self.form.shortest is None else {ROW_COUNT: jax.ShapeDtypeStruct((), np.int32)}
        return {name: self.examples[name] for name in reads if name not in (*self.form.shared, ROW_COUNT)} | counts

    def sizes(self, functions: list[Traced], size: int, device: Any) -> Sizes:
        own = self.own({name for function in functions for name in function.graph.reads})
        return choose_sizes(functions, size, sum(math.prod(a.shape) for a in own.values()), self.form.count, device)


def _working_type(stored: np.dtype, dtype: np.dtype, integer: bool) -> np.dtype:
    if jax.dtypes.issubdtype(stored, jax.dtypes.extended):
        return stored
    if integer and stored.kind != "f":  # uint32 may be a random key
        return stored if stored == np.uint32 else np.dtype(np.int64 if dtype == np.float64 else np.int32)
    return stored if stored == np.bool_ else dtype


def _with_codes(function: Callable[[Any, Any], Any], names: list[str]) -> Callable[[Any, Any], Any]:
    """A function that sees these entries as integers, and is NaN if one holds anything else."""

    def with_integers(params: Any, data: Any) -> Any:
        codes = {name: data[name].astype(int) for name in names}
        return nan_unless([jnp.all(data[name] == codes[name]) for name in names], function(params, data | codes))

    return with_integers


def build(form: Form, dtype: np.dtype, params: Any, make: Callable[[Tracer], Built]) -> tuple[Feed, Built]:
    """Trace with whole numbers as floats, so that they cannot overflow, but for those that must be integers."""
    snapshot = Snapshot(make)

    def attempt(integers: set[str]) -> tuple[Feed, Built]:
        feed = Feed(form, dtype, integers, snapshot)
        return feed, make(lambda function: feed.trace(function, params))

    def first_that_runs(guesses: list[set[str]]) -> tuple[Feed, Built] | None:
        for guess in guesses:
            with contextlib.suppress(Exception):
                return attempt(guess)
        return None

    whole = {name for name, example in form.examples.items() if jnp.issubdtype(example.dtype, jnp.integer)}
    real = sorted(name for name, example in form.examples.items() if jnp.issubdtype(example.dtype, jnp.floating))
    try:
        built = (first_that_runs([set()]) if whole else None) or attempt(whole)
    except Exception as error:  # any that is not about types is raised again
        with_codes = [whole | {name} for name in real] + [whole.union(real)]
        if "integer" not in str(error) or (found := first_that_runs(with_codes)) is None:
            raise
        built = found
    for name in sorted(built[0].integers) if len(built[0].integers) > 1 else ():
        built = first_that_runs([set(built[0].integers) - {name}]) or built
    return built


def for_each_part(batch: Batch, make: Callable[[Part], Built], *, plain: bool) -> list[tuple[Part, Built | None]]:
    """`make` of each part, which is `None` where a part has too few rows for it.

    Off the plain route, parts are padded if that changes nothing.
    """

    def each(parts: list[Part]) -> list[tuple[Part, Built | None]]:
        built: list[tuple[Part, Built | None]] = []
        for part in parts:
            try:
                built.append((part, make(part)))
            except RowsMix:
                raise
            except Exception as error:
                too_few = isinstance(error, IndexError | ZeroDivisionError) or part.width < 2
                if not built or not too_few:
                    raise
                built.append((part, None))
        return built

    try:
        return each(batch.parts(padded=not plain))
    except RowsMix:
        return each(batch.parts(padded=False))
