"""Tracing a function as it is now, whatever JAX remembers of it, and without clearing JAX's caches.

JAX remembers two things that go stale:

- The graph of a function given to `jit`, `scan`, `cond` or the like, with the values that it closed over. Our traces
  are cached apart from the user's, under an era. When one of them turns out to hold code of the user's that an earlier
  snapshot traced, a new era begins and it is made again. A new era for every trace would be four times slower, since
  `jax.numpy` is cached in the same way.
- Its copy of a NumPy array, in the precision in which it first saw that array, for as long as any graph holds the copy.
"""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal

from jaxmap.compiler.graphs import JAX_FOLDER, equations, inner_graphs
from jaxmap.compiler.runtime import require_own_process

Made = TypeVar("Made")
_MOST_MARKS = 10_000  # that an era keeps, so that its memory is bounded


class _Era:
    """A key in JAX's caches. It knows which snapshot put each piece of the user's code there."""

    def __init__(self) -> None:
        self.key = object()
        self.marks: dict[int, tuple[object, object]] = {}  # by the identity of a mark: the mark, and its snapshot's key
        self.failed: object = None  # the key of a snapshot whose trace raised, and so may have left code with no marks


class _Stale(BaseException):
    """Not an `Exception`, since no handler of a failed trace is meant to see it."""


_cache_key = jax.make_user_context()
_era = _Era()


def apart_from_the_user() -> AbstractContextManager[Any]:
    """For tracing what calls the user's derivative rules, which a snapshot has just found to be fresh."""
    return _cache_key(_era.key)


class Snapshot:
    """Traces that belong to one moment, and so may share what JAX caches."""

    def __init__(self) -> None:
        self._key, self._era = object(), _era
        self._traced: list[Any] = []

    def take(self, function: Any, work: Callable[[], Made]) -> Made:
        """Do `work`, which traces `function` and its derivatives through `graph`, and again if any was stale."""
        global _era
        require_own_process()
        self._era = _era
        if self._era.failed not in (None, self._key) or len(self._era.marks) > _MOST_MARKS:
            self._era = _era = _Era()
        self._last_try = False
        try:
            return self._attempt(function, work)
        except _Stale:
            self._era, self._last_try = _Era(), True
        try:
            return self._attempt(function, work)
        finally:
            _era = self._era

    def graph(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
        """The closed jaxpr of a function, and the shapes of its outputs."""
        try:  # JAX caches traces by function, hence the new lambda
            closed, shapes = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)(*arguments)
        except TypeError as error:
            mixes_precisions = "32" in str(error) and "64" in str(error)
            if mixes_precisions and _forget_copies(gc.get_objects()) and not self._last_try:
                raise _Stale from None
            raise
        stale = _forget_copies(_constants(closed))
        for mark in _marks(closed):
            stale |= self._era.marks.setdefault(id(mark), (mark, self._key))[1] is not self._key
        if stale and not self._last_try:
            raise _Stale
        return closed, shapes

    def _attempt(self, function: Any, work: Callable[[], Made]) -> Made:
        try:
            with _cache_key(self._era.key):
                made = work()
        except BaseException:
            if function not in self._traced:
                self._era.failed = self._key
            raise
        self._traced.append(function)
        if self._era.failed is self._key:
            self._era.failed = None
        return made


def _marks(closed: Any) -> Iterator[object]:
    """Objects that were made when the user's code ran inside a nested graph. A cache hands back the same ones."""
    for equation in equations(closed):
        for inner in inner_graphs(equation):
            if not (inner.jaxpr.debug_info.func_filename or "").startswith(JAX_FOLDER):
                yield inner.jaxpr.debug_info
            # An equation keeps its traceback under `vmap` and `grad`. It reaches as far as the function being traced.
            for traceback in filter(None, (each.source_info.traceback for each in inner.eqns)):
                if not all(code.co_filename.startswith(JAX_FOLDER) for code in traceback.raw_frames()[0]):
                    yield traceback


def _constants(closed: Any) -> Iterator[Any]:
    yield from closed.consts
    for equation in equations(closed):
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for inner in inner_graphs(equation):
            yield from inner.consts


def _forget_copies(values: Iterable[Any]) -> bool:
    """Have JAX convert these arrays afresh the next time, for us and for the user. True if one may have been stale.

    JAX finds its copy of an array through a weak reference, whose callback drops the entry. Calling that is what the
    end of the copy would do. The graphs that hold the copy keep it.
    """
    suspect = False
    for value in values:
        if issubclass(type(value), np.ndarray) and type(value).__module__.startswith("jax."):
            for reference in weakref.getweakrefs(value):
                if reference.__callback__ is not None:
                    suspect |= _may_be_stale(value)
                    reference.__callback__(reference)
    return suspect


def _may_be_stale(copy: np.ndarray) -> bool:
    """Only a 64-bit array is ever converted, and only to 32 bits. Otherwise JAX holds a view of the original."""
    if copy.dtype != jax.dtypes.canonicalize_dtype(copy.dtype):
        return True
    is_view = copy.base is None or weakref.getweakrefcount(copy.base) > 0
    return copy.dtype.name in ("float32", "int32", "uint32", "complex64") and not is_view
