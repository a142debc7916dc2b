"""Mapping a `jax.pure_callback` over problems, and keeping it in float64.

`jax.enable_x64` does not reach the thread that runs a callback, so 64-bit values travel as pairs of 32-bit words.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmap.compiler.graphs import bind
from jaxmap.compiler.primitives import Equation


def is_callback(equation: Equation) -> bool:
    return equation.primitive.name == "pure_callback"


def mappable(callback: Equation, inputs: list[Any]) -> list[Any]:
    """Users write one problem, so they need not say how their callback is mapped over many."""
    return bind(callback, inputs, vmap_method=callback.params["vmap_method"] or "sequential")


def in_words(equation: Equation, inputs: list[Any]) -> list[Any]:
    results = [var.aval for var in equation.outvars]
    given, wanted = tuple(jnp.result_type(x) for x in inputs), tuple(aval.dtype for aval in results)
    words = jax.pure_callback(
        _InWords(equation.params["callback"], given, wanted),
        [jax.eval_shape(_to_words, jax.ShapeDtypeStruct(aval.shape, aval.dtype)) for aval in results],
        *map(_to_words, inputs),
    )
    return [lax.bitcast_convert_type(y, t) if t.itemsize == 8 else y for y, t in zip(words, wanted, strict=True)]


def _to_words(x: Any) -> Any:
    return lax.bitcast_convert_type(x, np.uint32) if jnp.result_type(x).itemsize == 8 else x


@dataclass(frozen=True)
class _InWords:
    callback: Any
    given: tuple[np.dtype, ...]
    wanted: tuple[np.dtype, ...]

    def __call__(self, *words: Any) -> list[np.ndarray]:
        arrays = zip(map(np.array, words), self.given, strict=True)
        with jax.enable_x64(any(dtype.itemsize == 8 for dtype in self.given + self.wanted)):
            results = self.callback(*(x.view(dtype)[..., 0] if dtype.itemsize == 8 else x for x, dtype in arrays))
        outputs = (np.array(y, dtype, order="C") for y, dtype in zip(results, self.wanted, strict=True))
        return [y[..., None].view(np.uint32) if y.itemsize == 8 else y for y in outputs]
