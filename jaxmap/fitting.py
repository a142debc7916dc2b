"""`fit`, `fit_batch` and `fit_groups`. Their options are listed in docs/reference.md."""

import functools
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from jaxmap.compiler.routes import notice
from jaxmap.data.batch import array_batch, lone_batch
from jaxmap.data.groups import grouped_batch
from jaxmap.engine.causes import cause_of_non_finite
from jaxmap.engine.job import Job
from jaxmap.inference.evidence import laplace_evidence
from jaxmap.model import Model
from jaxmap.options import Options
from jaxmap.result import Result
from jaxmap.status import Status
from jaxmap.summary import names_of

_MOST_CAUSES = 3  # problems whose data are looked into, for the summary


def fit(model: Model, data: Any = None, **options: Any) -> Result:
    """Find the mode of one problem. `data` is a dict of arrays and numbers, which the model's functions receive."""
    return result_of(Job(model, lone_batch(data), Options.parse(options)))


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
    return result_of(Job.masked(model, array_batch(data, shared, batch_ndim, where), mask, Options.parse(options)))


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
    return result_of(Job(model, grouped_batch(table, by, shared, per_group), Options.parse(options)))


def result_of(job: Job, *, covariance: bool = True) -> Result:
    job, flat = job.on_a_sound_route(lambda job: (job, job.run(covariance=covariance)))
    notes = [] if job.fault is None else [notice(job.fault)]
    if not job.fitters[0].has_errors:
        flat = flat._replace(std_errors=np.broadcast_to(np.array(np.nan, flat.params.dtype), flat.params.shape))
        reason = 'as errors="none" asks' if job.options.errors == "none" else "since no dense Hessian was formed"
        notes.append(f"Standard errors were skipped, {reason}.")
    if flat.lowered is not None and flat.lowered.any():
        notes.append(
            f"An EM step lowered the posterior for {flat.lowered.sum():,} of the problems, first at index "
            f"{flat.lowered.argmax()}, so e_step or m_step does not match the model. Newton's method took over there."
        )
        warnings.warn(notes[-1], stacklevel=3)
    batch, evidence = job.batch, functools.partial(laplace_evidence, job, flat)
    result = Result(
        batch.shape, job.layout, flat, job.ends, batch.groups, tuple(notes), batch, evidence, job.model,
        fingerprints=job.fingerprints,
    )  # fmt: skip
    return replace(result, notes=result.notes + _causes(job, result))


def _causes(job: Job, result: Result) -> tuple[str, ...]:
    ids = np.flatnonzero(result.flat.status == Status.NON_FINITE)[:_MOST_CAUSES]
    causes = [cause_of_non_finite(job, int(index)) for index in ids]
    places = [f" at {name}" if result.shape else "" for name in names_of(result, ids)]
    return tuple(f"NON_FINITE{place}: {cause}." for place, cause in zip(places, causes, strict=True) if cause)
