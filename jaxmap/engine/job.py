"""A whole batch, from the checks before any fitting to the arrays of answers."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxmap.data.batch import Batch, Ids, as_index
from jaxmap.data.masks import masked_batches
from jaxmap.engine.attempts import find_solver
from jaxmap.engine.evaluation import FLOAT64, evaluate
from jaxmap.engine.feed import for_each_part
from jaxmap.engine.fitter import Fitter
from jaxmap.engine.starts import find_layout, given_leaves, plan_starts
from jaxmap.engine.workers import default_device, run_tasks, split, thread_count
from jaxmap.model import Model
from jaxmap.objective.coordinates import flatten
from jaxmap.objective.support import Support
from jaxmap.objective.tracing import precision
from jaxmap.options import Options
from jaxmap.solvers.answer import Answer
from jaxmap.status import Status

_PARTS_AT_ONCE = 4


class Job:
    """Everything that can raise does so in the constructor."""

    def __init__(self, model: Model, batch: Batch, options: Options) -> None:
        if not isinstance(model, Model):
            raise TypeError(f"model must be a jaxmap.Model, not {type(model).__name__}.")
        find_solver(model, options)
        self.model, self.batch, self.options, self.device = model, batch, options, default_device()
        self.layout = find_layout(model.init, batch.whole())
        self.support = Support(model, self.layout, given_leaves("fixed", options.fixed, self.layout), options.jacobian)
        if not self.support.coordinates().size:
            raise ValueError("fixed holds every parameter, so there is nothing to fit. Leave at least one free.")
        starts = plan_starts(model.init, options, self.support, batch)
        parts = for_each_part(batch, lambda part: Fitter(model, self.support, starts, part, options))
        self.fitters = [fitter for _, fitter in parts if fitter]

    @classmethod
    def masked(cls, model: Model, unmasked: Batch, mask: Any, options: Options) -> "Job":
        """The first reading of a mask under which the model can run on fewer rows."""
        if mask is None:
            return cls(model, unmasked, options)
        failures = []
        for batch in masked_batches(unmasked, mask):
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
        answers = self._blank_answers()

        def fit(fitter: Fitter, ids: Ids) -> None:
            for whole, rows in zip(answers, fitter(ids, self.device), strict=True):
                if whole is not None and rows is not None:
                    whole[as_index(ids)] = rows

        self.for_each_chunk(fit, self.options.progress)
        return answers

    def for_each_chunk(self, work: Callable[[Fitter, Ids], None], progress: bool | None, stride: int = 1) -> None:
        """Run `work` on every core, over every problem or over every `stride`th one."""
        threads = thread_count(self.device)

        def task(fitter: Fitter, ids: Ids) -> int:
            work(fitter, ids)
            return len(ids)

        def tasks(fitter: Fitter) -> Iterator[Callable[[], int]]:
            chunks = split(fitter.part.ids[::stride], fitter.sizes(self.options.dtype, self.device), threads)
            return (functools.partial(task, fitter, ids) for ids in chunks)

        # A few parts at a time take turns, so that the threads compile different programs at once.
        few = (self.fitters[first : first + _PARTS_AT_ONCE] for first in range(0, len(self.fitters), _PARTS_AT_ONCE))
        turns = (task for some in few for turn in itertools.zip_longest(*map(tasks, some)) for task in turn)
        run_tasks(filter(None, turns), sum(len(f.part.ids) for f in self.fitters), threads, progress)

    def _blank_answers(self) -> Answer:
        count, size, options, first = self.batch.count, self.layout.size, self.options, self.fitters[0]
        everyone = sum(len(fitter.part.ids) for fitter in self.fitters) == count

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
            "covariance": floats(size, size, wanted=first.has_errors),
            "at_bound": np.zeros((count, size), bool),
            "log_likelihood": floats(),
            "log_posterior": floats(),
            "objective": None,
            "status": status,
            "steps": np.zeros(count, np.int32),
            "noise_scale": floats(wanted=first.posterior.misfit),
            "degrees_of_freedom": floats(wanted=first.posterior.misfit),
            "lowered": np.zeros(count, bool) if first.posterior.update else None,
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
            with precision(FLOAT64):
                low, high = ends(None, self.batch.shared)
                return np.asarray(low)[None], np.asarray(high)[None]
        return evaluate(self.batch, ends, None)
