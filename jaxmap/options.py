"""The options of `fit`, `fit_batch` and `fit_groups`, checked before any fitting."""

import math
import numbers
import os
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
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
    rows: Any = None
    jacobian: bool = False
    errors: str = "auto"
    progress: bool | None = None
    devices: Any = None
    executor: Any = None
    checkpoint: Any = None

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            raise TypeError(f"Unknown option {name!r}. {choices(name, known)}")
        values = vars(cls(**given))
        dtype = _dtype(values["dtype"])
        tolerance = DEFAULT_TOLERANCE[dtype.name] if values["tolerance"] is None else values["tolerance"]
        devices = [values["devices"]] if isinstance(values["devices"], jax.Device) else values["devices"]
        rows = [values["rows"]] if isinstance(values["rows"], str) else values["rows"]
        options = replace(cls(**given), dtype=dtype, tolerance=tolerance, devices=devices, rows=rows)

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
            "rows": (rows is None or _are_names(rows), "a list of one or more names of entries"),
            "jacobian": (isinstance(options.jacobian, bool | np.bool_), "True or False"),
            "errors": (isinstance(options.errors, str) and options.errors in ("auto", "none"), '"auto" or "none"'),
            "progress": (options.progress is None or isinstance(options.progress, bool), "True, False or None"),
            "devices": (devices is None or _are_local_devices(devices), "one or more of jax.local_devices()"),
            "executor": (
                options.executor is None or hasattr(options.executor, "submit"),
                "a concurrent.futures executor or a Dask Client",
            ),
            "checkpoint": (
                isinstance(options.checkpoint, str | os.PathLike | None) and options.checkpoint != "",
                "the path of a folder",
            ),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"{name} is {getattr(options, name)!r}, but it must be {rule}.")
        if listed and options.init is not None:
            raise ValueError("init and a list of starts both say where to begin. Put init in the list.")
        if devices is not None and options.executor is not None:
            raise ValueError("devices and executor both say where to fit. An executor's workers use their own devices.")
        return options

    def of_one_problem(self) -> "Options":
        """Without what belongs to the job as a whole: where it runs, and arrays with a row for each problem."""
        fixed = None if self.fixed is None else ()
        return replace(self, init=None, starts=1, fixed=fixed, devices=None, executor=None, checkpoint=None)


def _are_local_devices(given: Any) -> bool:
    if not isinstance(given, list | tuple) or not given:
        return False
    return all(isinstance(device, jax.Device) and device.process_index == jax.process_index() for device in given)


def _are_names(given: Any) -> bool:
    return isinstance(given, list | tuple | set) and bool(given) and all(isinstance(name, str) for name in given)


def _dtype(given: Any) -> np.dtype:
    for name in DEFAULT_TOLERANCE:
        if given is not None and np.dtype(name) == given:
            return np.dtype(name)
    raise ValueError(f'dtype is {given!r}, but it must be "float64" or "float32".')


def _is_count(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) < 2**63
