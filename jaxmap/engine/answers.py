"""The arrays that a job's answers are gathered in: in memory or, if they are large, in the checkpoint's folder."""

import contextlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from jaxmap.data.batch import Batch, as_index
from jaxmap.engine.fitter import Fitter
from jaxmap.files import disk_array
from jaxmap.solvers.answer import Answer
from jaxmap.status import Status

_ON_DISK = 2**28  # bytes from which results go to a folder, if there is one
_SURELY_FITS = 2**26


class TooLarge(MemoryError, ValueError):
    """The results would not fit in memory."""


def blank_answers(batch: Batch, fitter: Fitter, fitted: int, covariance: bool, folder: Path | None) -> Answer:
    """`fitted` counts the problems whose rows will be written. The others are marked now."""
    count, size, real = batch.count, fitter.support.layout.size, fitter.options.dtype
    estimated = (real,) if fitter.posterior.misfit else None
    kinds: dict[str, Any] = {
        "params": (real, size),
        "std_errors": (real, size),
        "covariance": (real, size, size) if fitter.has_errors and covariance else None,
        "at_bound": (bool, size),
        "log_likelihood": (real,),
        "log_posterior": (real,),
        "objective": None,
        "status": (np.int8,),
        "steps": (np.int32,),
        "noise_scale": estimated,
        "degrees_of_freedom": estimated,
        "lowered": (bool,) if fitter.posterior.update else None,
        "modes_found": (np.int32,) if len(fitter.starts) > 1 else None,
    }
    needed = count * sum(np.dtype(kind[0]).itemsize * math.prod(kind[1:]) for kind in kinds.values() if kind)
    if folder is None and needed > _SURELY_FITS and needed > (free := free_memory()):
        raise TooLarge(
            f"The results of {count:,} problems need {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is "
            "free. Pass checkpoint=FOLDER to stream them to disk there."
        )

    def blank(dtype: Any, *axes: int) -> np.ndarray:
        shape = (count, *axes)
        array = disk_array(folder, shape, np.dtype(dtype)) if folder and needed > _ON_DISK else np.zeros(shape, dtype)
        if fitted < count and array.dtype.kind == "f":
            array[...] = np.nan
        return array

    answers = Answer(**{name: kind and blank(*kind) for name, kind in kinds.items()})
    answers.status[...] = Status.SKIPPED
    answers.status[as_index(batch.ids)] = Status.NON_FINITE
    return answers


def free_memory() -> int:
    """Bytes, within the limit that a container may set."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
