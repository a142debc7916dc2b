"""`fit`, `fit_batch` and `fit_groups`."""

import functools
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from jaxmap.compiler.routes import notice
from jaxmap.data.batch import array_batch, lone_batch
from jaxmap.data.groups import grouped_batch
from jaxmap.inference.evidence import laplace_evidence
from jaxmap.jobs import Fitted, Plan, cause_of_non_finite, fit_problems
from jaxmap.model import Model
from jaxmap.options import FitOptions, Options, documented
from jaxmap.result import Result
from jaxmap.results.summary import names_of
from jaxmap.status import Status

_MOST_CAUSES = 3  # problems whose data are looked into, for the summary


@documented(FitOptions)
def fit(model: Model, data: Any = None, **options: Unpack[FitOptions]) -> Result:
    """Find the mode of one problem. `data` is a dict of arrays and numbers, which the model's functions receive.

    Example:
        >>> model = jaxmap.Model(lambda m, data: -0.5 * (data["y"] - m) ** 2, init=0.0)
        >>> result = jaxmap.fit(model, {"y": [1.0, 2.0, 3.0, 6.0]})
        >>> result.status.name, round(float(result.params), 3), round(float(result.std_errors), 3)
        ('CONVERGED', 3.0, 0.5)
    """
    return result_of(fit_problems(model, lone_batch(data), Options.parse(options)))


@documented(FitOptions)
def fit_batch(
    model: Model,
    data: Any,
    *,
    shared: Any = None,
    mask: Any = None,
    batch_ndim: int = 1,
    where: Any = None,
    **options: Unpack[FitOptions],
) -> Result:
    """Find the modes of many problems.

    Args:
        model: the model of one problem.
        data: a dict of arrays, each of which leads with the problem axes.
        shared: entries that are the same for every problem. The model sees them merged with `data`.
        mask: true where an observation counts. The answer is that of fitting those rows alone.
        batch_ndim: the number of problem axes.
        where: true for the problems to fit. The others are `SKIPPED`.

    Example:
        >>> model = jaxmap.Model(lambda m, data: -0.5 * (data["y"] - m) ** 2, init=0.0)
        >>> jaxmap.fit_batch(model, {"y": [[1.0, 3.0], [4.0, 6.0]]}).params.round(3).tolist()
        [2.0, 5.0]
    """
    return result_of(fit_problems(model, array_batch(data, shared, batch_ndim, where), Options.parse(options), mask))


@documented(FitOptions)
def fit_groups(
    model: Model,
    table: Any,
    *,
    by: str | Iterable[str],
    shared: Any = None,
    per_group: str | Iterable[str] = (),
    **options: Unpack[FitOptions],
) -> Result:
    """Find a mode for each group of a long table.

    Args:
        model: the model of one group. It sees each numeric column's rows of that group, in their order.
        table: a dict of columns, or a data frame. Groups may be interleaved.
        by: the column or columns whose labels make the groups. `result.groups` holds them, sorted.
        shared: entries that are the same for every group.
        per_group: columns that are constant within a group, and arrive as scalars.

    Example:
        >>> model = jaxmap.Model(lambda m, data: -0.5 * (data["y"] - m) ** 2, init=0.0)
        >>> result = jaxmap.fit_groups(model, {"well": ["b", "a", "b", "a"], "y": [4.0, 1.0, 6.0, 3.0]}, by="well")
        >>> result.groups.tolist(), result.params.round(3).tolist()
        (['a', 'b'], [2.0, 5.0])
    """
    return result_of(fit_problems(model, grouped_batch(table, by, shared, per_group), Options.parse(options)))


def result_of(fitted: Fitted) -> Result:
    plan, flat, fingerprints = fitted
    notes = [] if plan.fault is None else [notice(plan.fault)]
    if not plan.fitters[0].has_errors:
        flat = flat._replace(std_errors=np.broadcast_to(np.array(np.nan, flat.params.dtype), flat.params.shape))
        reason = 'as errors="none" asks' if plan.options.errors == "none" else "since no dense Hessian was formed"
        notes.append(f"Standard errors were skipped, {reason}.")
    if flat.lowered is not None and flat.lowered.any():
        notes.append(
            f"An EM step lowered the posterior for {flat.lowered.sum():,} of the problems, first at index "
            f"{flat.lowered.argmax()}, so e_step or m_step does not match the model. Newton's method took over there."
        )
        warnings.warn(notes[-1], stacklevel=3)
    result = Result(
        plan.batch.shape,
        plan.layout,
        flat,
        ends=plan.value_bounds,
        labels=plan.batch.groups,
        notes=tuple(notes),
        batch=plan.batch,
        find_evidence=functools.partial(laplace_evidence, fitted),
        model=plan.model,
        fingerprints=fingerprints,
    )
    return replace(result, notes=result.notes + _causes(plan, result))


def _causes(plan: Plan, result: Result) -> tuple[str, ...]:
    ids = np.flatnonzero(result.flat.status == Status.NON_FINITE)[:_MOST_CAUSES]
    causes = [cause_of_non_finite(plan, int(index)) for index in ids]
    places = [f" at {name}" if result.shape else "" for name in names_of(result, ids)]
    return tuple(f"NON_FINITE{place}: {cause}." for place, cause in zip(places, causes, strict=True) if cause)
