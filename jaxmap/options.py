"""The options of `fit`, `fit_batch` and `fit_groups`, checked before any fitting."""

import math
import numbers
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from jaxmap.names import choices
from jaxmap.solvers.verdict import DEFAULT_TOLERANCE


@dataclass(frozen=True, eq=False)
class Options:
    """Described in docs/reference.md."""

    solver: Any = "auto"
    dtype: Any = "float64"
    tolerance: Any = None
    max_steps: int | None = None
    init: Any = None
    starts: Any = 1
    seed: int = 0
    fixed: Any = None
    jacobian: bool = False
    errors: str = "auto"
    progress: bool | None = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            raise TypeError(f"Unknown option {name!r}. {choices(name, known)}")
        values = vars(cls(**given))
        dtype = _dtype(values["dtype"])
        tolerance = DEFAULT_TOLERANCE[dtype.name] if values["tolerance"] is None else values["tolerance"]
        options = replace(cls(**given), dtype=dtype, tolerance=tolerance)

        starts = options.starts
        listed = isinstance(starts, list | tuple) or np.ndim(starts) > 0
        rules = {
            "tolerance": (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < math.inf, "a positive number"),
            "max_steps": (options.max_steps is None or _is_count(options.max_steps, 1), "a whole number, 1 or more"),
            "starts": (
                len(starts) > 0 if listed else _is_count(starts, 1),
                "a count of 1 or more, or a list of starts",
            ),
            "seed": (_is_count(options.seed, 0), "a whole number, 0 or more"),
            "jacobian": (isinstance(options.jacobian, bool | np.bool_), "True or False"),
            "errors": (isinstance(options.errors, str) and options.errors in ("auto", "none"), '"auto" or "none"'),
            "progress": (options.progress is None or isinstance(options.progress, bool), "True, False or None"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"{name} is {getattr(options, name)!r}, but it must be {rule}.")
        if listed and options.init is not None:
            raise ValueError("init and a list of starts both say where to begin. Put init in the list.")
        return options


def _dtype(given: Any) -> np.dtype:
    for name in DEFAULT_TOLERANCE:
        if given is not None and np.dtype(name) == given:
            return np.dtype(name)
    raise ValueError(f'dtype is {given!r}, but it must be "float64" or "float32".')


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) < 2**63
