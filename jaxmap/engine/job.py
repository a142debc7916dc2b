"""A whole batch, from the checks before any fitting to the arrays of answers."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxmap.data.batch import Batch, Ids, Part, as_index
from jaxmap.engine.attempts import find_solver
from jaxmap.engine.feed import Evaluator
from jaxmap.engine.fitter import Fitter
from jaxmap.engine.starts import find_layout, given_leaves, plan_starts
from jaxmap.engine.workers import default_device, run_tasks, split, thread_count
from jaxmap.model import Model
from jaxmap.objective.coordinates import flatten
from jaxmap.objective.padding import RowsMix
from jaxmap.objective.support import Support
from jaxmap.objective.tracing import precision
from jaxmap.options import Options
from jaxmap.solvers.answer import Answer
from jaxmap.status import Status

Built = TypeVar("Built")
_FLOAT64 = np.dtype("float64")


def for_each_part(batch: Batch, make: Callable[[Part], Built]) -> list[tuple[Part, Built | None]]:
    """`make` of each part, padded where that changes nothing. It is `None` where a part has too few rows for it."""

    def each(parts: list[Part]) -> list[tuple[Part, Built | None]]:
        built: list[tuple[Part, Built | None]] = []
        for part in parts:
            try:
                built.append((part, make(part)))
            except RowsMix:
                raise
            except Exception as error:
                too_few = isinstance(error, IndexError | ZeroDivisionError) or part.width < 2
                if not built or not too_few:
                    raise
                built.append((part, None))
        return built

    try:
        return each(batch.parts(padded=True))
    except RowsMix:
        return each(batch.parts(padded=False))


class Job:
    """Everything that can raise does so in the constructor."""

    def __init__(self, model: Model, batch: Batch, options: Options) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a jaxmap.Model, not {type(model).__name__}.")
        find_solver(options.solver)
        self.model, self.batch, self.options, self.device = model, batch, options, default_device()
        self.layout = find_layout(model.init, batch.whole())
        self.support = Support(model, self.layout, given_leaves("fixed", options.fixed, self.layout))
        if not self.support.coordinates().size:
            raise ValueError("fixed holds every parameter, so there is nothing to fit. Leave at least one free.")
        starts = plan_starts(model.init, options, self.support, batch)
        self.parts = for_each_part(batch, lambda part: Fitter(model, self.support, starts, part, options))

    @classmethod
    def masked(cls, model: Model, readings: Iterable[Batch], options: Options, unmasked: Batch) -> "Job":
        """The first reading of a mask under which the model can run on fewer rows."""
        failures = []
        for batch in readings:
            try:
                return cls(model, batch, options)
            except Exception as error:
                failures.append((batch, error))
        cls(model, unmasked, options)  # an error that has nothing to do with the mask shows here
        batch, cause = failures[0]
        raise ValueError(
            f"mask= shortens the entries {list(batch.whole().row_names)} along their first axis, and the model then "
            f"fails: {cause}\nPass each array that has a value per observation in data or shared, with the "
            "observations first, and do not close over it or fix its length."
        ) from cause

    def run(self) -> Answer:
        """The answers of all the problems, in the order of their ids."""
        answers, threads = self._blank_answers(), thread_count(self.device)

        def fit(fitter: Fitter, ids: Ids) -> int:
            for whole, rows in zip(answers, fitter(ids, self.device), strict=True):
                if whole is not None:
                    whole[as_index(ids)] = rows  # type: ignore[index]
            return len(ids)

        def tasks(fitter: Fitter) -> Iterator[Callable[[], int]]:
            chunks = split(fitter.part.ids, fitter.sizes(self.options.dtype, self.device), threads)
            return (functools.partial(fit, fitter, ids) for ids in chunks)

        fitters = [fitter for _, fitter in self.parts if fitter]
        # Parts take turns, so that the threads compile different programs at once.
        turns = itertools.chain.from_iterable(itertools.zip_longest(*map(tasks, fitters)))
        run_tasks(filter(None, turns), sum(len(f.part.ids) for f in fitters), threads, self.options.progress)
        return answers

    def _blank_answers(self) -> Answer:
        count, size, options, first = self.batch.count, self.layout.size, self.options, self.parts[0][1]
        assert first is not None
        everyone = sum(len(part.ids) for part, fitter in self.parts if fitter) == count

        def floats(*shape: int, wanted: Any = True) -> Any:
            if wanted:
                return (
                    np.empty((count, *shape), options.dtype)
                    if everyone
                    else np.full((count, *shape), np.nan, options.dtype)
                )

        status = np.full(count, Status.SKIPPED, np.int8)
        status[as_index(self.batch.ids)] = Status.NON_FINITE
        blank: dict[str, Any] = {
            "params": floats(size),
            "std_errors": floats(size),
            "covariance": floats(size, size, wanted=options.errors != "none"),
            "at_bound": np.zeros((count, size), bool),
            "log_likelihood": floats(),
            "log_posterior": floats(),
            "objective": None,
            "status": status,
            "steps": np.zeros(count, np.int32),
            "noise_scale": floats(wanted=first.posterior.misfit),
            "degrees_of_freedom": floats(wanted=first.posterior.misfit),
            "modes_found": np.zeros(count, np.int32) if len(first.starts) > 1 else None,
        }
        return Answer(**blank)

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest values of the flattened parameters: one row for all problems, or one for each."""
        support, names = self.support, list(self.layout.shapes)
        if not any(map(support.is_constrained, names)):
            return np.full((1, self.layout.size), -np.inf), np.full((1, self.layout.size), np.inf)

        def ends(_: Any, data: Any) -> Any:
            return tuple(map(flatten, zip(*(support.ends(name, data) for name in names), strict=True)))

        if all(support.entries(name) <= self.batch.shared.keys() for name in names):
            with precision(_FLOAT64):
                low, high = ends(None, self.batch.shared)
                return np.asarray(low)[None], np.asarray(high)[None]
        return self.evaluate(ends, None)  # type: ignore[no-any-return]

    def evaluate(self, function: Callable[[Any, Any], Any], arguments: Any) -> Any:
        """`function(arguments, data)` of each problem, in float64. Arguments and outputs have a row for each.

        An output with an axis of observations has NaN for those that are masked, or past the end of a group.
        """
        batch, threads = self.batch, thread_count(self.device)
        example = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], _FLOAT64), arguments)
        full, longer = (Evaluator(function, example, batch.whole(extra), _FLOAT64).outputs for extra in (0, 1))
        outputs = jax.tree.map(lambda a: np.full((batch.count, *a.shape), np.nan), full)
        row_axes = [
            np.flatnonzero(np.not_equal(a.shape, b.shape))
            for a, b in zip(*map(jax.tree.leaves, (full, longer)), strict=True)
        ]

        def fill(evaluator: Evaluator, ids: Ids) -> int:
            values = evaluator(jax.tree.map(lambda a: a[as_index(ids)], arguments), ids, self.device)
            for whole, rows, axes in zip(jax.tree.leaves(outputs), jax.tree.leaves(values), row_axes, strict=True):
                evaluator.feed.part.write(whole, ids, rows, axes + 1)
            return len(ids)

        parts = for_each_part(batch, lambda part: Evaluator(function, example, part, _FLOAT64))
        tasks = (
            functools.partial(fill, e, part.ids[i : i + 4096])
            for part, e in parts
            if e
            for i in range(0, len(part.ids), 4096)
        )
        run_tasks(tasks, len(batch.ids), threads, progress=False)
        return outputs
