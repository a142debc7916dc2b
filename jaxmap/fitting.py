"""`fit`, `fit_batch` and `fit_groups`. Their options are listed in docs/reference.md."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxmap.data.batch import array_batch, lone_batch
from jaxmap.data.groups import grouped_batch
from jaxmap.data.masks import masked_batches
from jaxmap.engine.job import Job
from jaxmap.model import Model
from jaxmap.options import Options
from jaxmap.result import Result


def fit(model: Model, data: Any = None, **options: Any) -> Result:
    """Find the mode of one problem. `data` is a dict of arrays and numbers, which the model's functions receive."""
    return _result(Job(model, lone_batch(data), Options.parse(options)))


def fit_batch(
    model: Model,
    data: Any,
    *,
    shared: Any = None,
    mask: Any = None,
    batch_ndim: int = 1,
    where: Any = None,
    **options: Any,
) -> Result:
    """Find the modes of many problems.

    Args:
        model: the model of one problem.
        data: a dict of arrays, each of which leads with the problem axes.
        shared: entries that are the same for every problem. The model sees them merged with `data`.
        mask: true where an observation counts. The answer is that of fitting those rows alone.
        batch_ndim: the number of problem axes.
        where: true for the problems to fit. The others are `SKIPPED`.
    """
    batch, parsed = array_batch(data, shared, batch_ndim, where), Options.parse(options)
    if mask is None:
        return _result(Job(model, batch, parsed))
    return _result(Job.masked(model, masked_batches(batch, mask), parsed, batch))


def fit_groups(
    model: Model,
    table: Any,
    *,
    by: str | Iterable[str],
    shared: Any = None,
    per_group: str | Iterable[str] = (),
    **options: Any,
) -> Result:
    """Find a mode for each group of a long table.

    Args:
        model: the model of one group. It sees each numeric column's rows of that group, in their order.
        table: a dict of columns, or a data frame. Groups may be interleaved.
        by: the column or columns whose labels make the groups. `result.groups` holds them, sorted.
        shared: entries that are the same for every group.
        per_group: columns that are constant within a group, and arrive as scalars.
    """
    return _result(Job(model, grouped_batch(table, by, shared, per_group), Options.parse(options)))


def _result(job: Job) -> Result:
    flat, notes = job.run(), []
    if flat.covariance is None:
        flat = flat._replace(std_errors=np.broadcast_to(np.array(np.nan, flat.params.dtype), flat.params.shape))  # type: ignore[arg-type]
        notes.append('Standard errors were skipped, as errors="none" asks.')
    return Result(job.batch.shape, job.layout, flat, job.ends(), job.batch.groups, tuple(notes), job)
