"""Names for what passes between the layers."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax

Params: TypeAlias = Any  # a pytree like the model's `init`, whose structure only the user knows
Data: TypeAlias = Mapping[str, Any]  # the entries that one problem sees, as arrays of NumPy or JAX
Function: TypeAlias = Callable[[Params, Data], Any]  # as the user writes one
Device: TypeAlias = jax.Device  # type: ignore[valid-type]
Shape: TypeAlias = tuple[int, ...]
MaskLike: TypeAlias = Any  # flags as the user gives them: in NumPy, in a list or on disk, or `None`
