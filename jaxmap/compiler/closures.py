"""A digest of every value that a Python function can reach: its closure, its globals, and what those hold."""

import gc
import sys
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
import xxhash

# Whose globals and classes hold nothing of a model. Their objects and closures may.
_LIBRARIES = {"jax", "jaxlib", "jaxmap", "numpy", "scipy", "pandas", "optax", "numpyro", *sys.stdlib_module_names}
_LIBRARIES |= {"equinox", "diffrax", "optimistix", "lineax", "flax"}
_SCALARS = (int, float, complex, str, bytes, np.generic, type(None))
_MOST_VALUES = 20_000


def digest(value: Any) -> Hashable:
    """Of an array."""
    if isinstance(value, jax.core.Tracer):  # it has no value yet, so it equals nothing
        return np.random.default_rng().bytes(16)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.shape, array.dtype.str, xxhash.xxh3_128_digest(array.ravel().view(np.uint8).data)


def reachable_state(root: Any) -> Hashable:
    """Equal only if nothing that `root` can reach has changed. If there is too much to look at, it equals nothing."""
    state, waiting = xxhash.xxh3_128(), [root]
    seen: dict[int, tuple[int, Any]] = {}  # each value is kept, so that its identity is not used again
    for _ in range(_MOST_VALUES):
        if not waiting:
            return state.digest()
        value = waiting.pop()
        if issubclass(type(value), _SCALARS):
            state.update(ascii(value).encode())
        elif id(value) in seen:
            state.update(f"again {seen[id(value)][0]}".encode())
        else:
            seen[id(value)] = len(seen), value
            label, inside = _opened(value)
            state.update(ascii((label, len(inside))).encode())
            waiting.extend(inside)
        state.update(b",")
    return object()


def _opened(value: Any) -> tuple[Any, list[Any]]:
    """What a value is, and the values that it holds."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and value.dtype.hasobject:
        return value.shape, value.ravel().tolist()
    if issubclass(kind, np.ndarray | jax.Array | jax.core.Tracer):
        is_deleted = getattr(kind, "is_deleted", None) and value.is_deleted()
        return None if is_deleted else digest(value), list(getattr(value, "__dict__", {}).values())
    if kind is dict:
        return "dict", [*value, *value.values()]
    if kind is FunctionType:
        held = [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        return id(value.__code__), held + ([] if _is_library(value.__globals__.get("__name__")) else _globals(value))
    if issubclass(kind, ModuleType):
        return value.__name__, [] if _is_library(value.__name__) else _attributes(value)
    if issubclass(kind, type):
        return value.__qualname__, [] if _is_library(value.__module__) else [*_attributes(value), *value.__bases__]
    inside = [each for each in gc.get_referents(value) if each is not kind]
    return None if inside else repr(value), [kind, *inside]


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _attributes(owner: Any) -> list[Any]:
    return [value for name, value in vars(owner).items() if not name.startswith("__") or callable(value)]


def _globals(function: FunctionType) -> list[Any]:
    """Those that it names, and any modules that it imports for itself."""
    return [function.__globals__.get(name, sys.modules.get(name)) for name in _names(function.__code__)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
