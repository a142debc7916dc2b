"""A whole batch, from the checks before any fitting to the arrays of answers."""

import copy
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from jaxmap.compiler.routes import TuningFault, plain_is_asked_for
from jaxmap.compiler.runtime import precision
from jaxmap.data.batch import Batch, take
from jaxmap.data.fingerprints import Fingerprints
from jaxmap.data.masks import Mask
from jaxmap.engine import readings
from jaxmap.engine.answers import Gatherer
from jaxmap.engine.attempts import find_solver
from jaxmap.engine.checkpoint import Checkpoint
from jaxmap.engine.cluster import RemoteWorkers
from jaxmap.engine.devices import LocalWorkers, default_devices
from jaxmap.engine.evaluation import FLOAT64, evaluate
from jaxmap.engine.feed import for_each_part
from jaxmap.engine.fitter import Chunk, Fitter
from jaxmap.engine.pieces import Cutter, Piece
from jaxmap.engine.starts import find_layout, given_leaves, plan_starts
from jaxmap.engine.threads import run_tasks
from jaxmap.model import Model
from jaxmap.names import choices
from jaxmap.objective.coordinates import flatten
from jaxmap.objective.support import Support
from jaxmap.options import Options
from jaxmap.solvers.answer import Answer

Done = TypeVar("Done")
_PARTS_AT_ONCE = 4
_PIECE_SECONDS, _PIECE_BYTES = 0.5, 2**23  # for a piece that is written to a file or sent to a worker


class Job:
    """A caller's mistake raises in the constructor. After a `fault` of the tuned route, it takes the plain one."""

    def __init__(self, model: Model, batch: Batch, options: Options, fault: str | None = None) -> None:
        _require_model(model)
        entries = batch.whole().form().examples
        for name in sorted(set(options.rows or ()) - entries.keys()):
            raise ValueError(f"rows names {name!r}, which is not an entry of the data. {choices(name, entries)}")
        find_solver(model, options)
        self.model, self.batch, self.options, self.fault = model, batch, options, fault
        plain = fault is not None or plain_is_asked_for()
        self.layout = find_layout(model.init, batch.whole().form())
        self.support = Support(model, self.layout, given_leaves("fixed", options.fixed, self.layout), options.jacobian)
        if not self.support.coordinates().size:
            raise ValueError("fixed holds every parameter, so there is nothing to fit. Leave at least one free.")
        starts = [start.split(self.layout) for start in plan_starts(model.init, options, self.support, batch)]
        common, self._own_starts = [start for start, _ in starts], [own for _, own in starts]
        built = for_each_part(
            batch,
            lambda part: Fitter(model, self.support, common, part.form(), options.of_one_problem(), plain),
            plain=plain,
        )
        self.parts, self.fitters = [part for part, fitter in built if fitter], [fitter for _, fitter in built if fitter]
        self._devices = options.devices or default_devices()
        self.workers = (
            LocalWorkers(self.fitters, self._devices)
            if options.executor is None
            else RemoteWorkers(self.fitters, options.executor)
        )

    @classmethod
    def masked(cls, model: Model, unmasked: Batch, mask: Any, options: Options) -> "Job":
        if mask is None:
            return cls(model, unmasked, options)
        _require_model(model)
        layout = find_layout(model.init, unmasked.whole().form())
        support = Support(model, layout)
        listed = options.starts if isinstance(options.starts, list | tuple) else ()
        inits = list(filter(callable, (model.init, options.init, *listed)))

        def everything(params: Any, data: Any) -> Any:
            starts = [flatten(init(data)).reshape(layout.size) for init in inits]
            return model.negative_log_posterior(params, data), support.limits(params, data), starts

        batch = readings.masked(unmasked, Mask(unmasked, mask), everything, layout.example(FLOAT64), options.rows)
        try:
            return cls(model, batch, options)
        except Exception as cause:
            cls(model, unmasked, options)  # an error that has nothing to do with the mask shows here
            raise ValueError(
                f"mask= shortens the entries {list(batch.whole().form().row_names)} along their first axis, and the "
                f"model then fails: {cause}\nPass each array that has a value per observation in data or shared, with "
                "the observations first, and do not close over it or fix its length."
            ) from cause

    def on_a_sound_route(self, work: Callable[["Job"], Done]) -> Done:
        """`work` of this job or, if one of its tuned programs proves faulty, all over again by the plain route."""
        try:
            return work(self)
        except TuningFault as error:
            fault = str(error)
        return work(Job(self.model, self.batch, self.options, fault))

    def unconstrained(self, plain: bool) -> "Job":
        """With `Fitter.unconstrained`. It needs no executor or checkpoint, since those may be gone."""
        twin = copy.copy(self)
        twin.options = replace(self.options, dtype=FLOAT64, executor=None, checkpoint=None, progress=False)
        twin.fitters = [fitter.unconstrained(plain or fitter.plain) for fitter in self.fitters]
        twin.workers = LocalWorkers(twin.fitters, self._devices)
        return twin

    def run(self, *, covariance: bool = True) -> Answer:
        """The answers of all the problems, in the order of their ids. It leaves the `fingerprints` of their data."""
        checkpoint = self.options.checkpoint and Checkpoint(self.options.checkpoint, self.fitters, self.ends)
        folder: Path | None = checkpoint.folder if checkpoint else self.batch.scratch
        gatherer = Gatherer(self.batch, self.fitters[0], sum(len(p.ids) for p in self.parts), covariance, folder)
        self.fingerprints = Fingerprints(self.batch, self.fitters[0].needs)

        def fit(piece: Piece) -> None:
            chunk = self.read(piece)
            self.fingerprints.note(self.parts[piece.part], piece.ids, chunk.data)
            compute = functools.partial(self.workers.run, Fitter.fit, piece.part, chunk)
            gatherer.put(piece.index, checkpoint.recall(piece, chunk, compute) if checkpoint else compute())

        try:
            self.for_each_piece(fit, checkpoint=checkpoint)
        except BaseException as error:
            if checkpoint:
                error.add_note(f"Finished chunks are kept in {folder}. Run the job again to do the rest.")
            raise
        return gatherer.answers()

    def read(self, piece: Piece) -> Chunk:
        ids, shape = piece.ids, self.batch.shape
        starts = [{name: take(values, ids, shape) for name, values in own.items()} for own in self._own_starts]
        return Chunk(len(ids), self.parts[piece.part].read(self.fitters[piece.part].needs, ids), starts, {})

    def for_each_piece(
        self, visit: Callable[[Piece], None], stride: int = 1, checkpoint: Checkpoint | None = None
    ) -> None:
        """Call `visit` from many threads, over every problem or over every `stride`th one."""
        width, seconds = self.workers.width, _PIECE_SECONDS if checkpoint or self.workers.remote else 0

        def task(cutter: Cutter, piece: Piece) -> int:
            began = time.perf_counter()
            visit(piece)
            cutter.record(len(piece.ids), time.perf_counter() - began)
            return len(piece.ids)

        def tasks(part: int) -> Iterator[Callable[[], int]]:
            fitter, ids = self.fitters[part], self.parts[part].ids[::stride]
            own = fitter.traced(self.options.dtype)[0].own(fitter.needs).values()
            elements = max(sum(math.prod(a.shape) for a in own), (self.layout.size + 2) ** 2)
            cutter = Cutter(fitter.sizes(self.options.dtype, self._devices[0]), seconds, _PIECE_BYTES // 8 // elements)
            for span in cutter.spans(len(ids), width, checkpoint.spans(part) if checkpoint else ()):
                yield functools.partial(task, cutter, Piece(part, span, ids[span.start : span.stop]))

        # A few parts at a time take turns, so that the threads compile different programs at once.
        parts = range(len(self.parts))
        few = (parts[first : first + _PARTS_AT_ONCE] for first in parts[::_PARTS_AT_ONCE])
        turns = (task for some in few for turn in itertools.zip_longest(*map(tasks, some)) for task in turn)
        try:
            run_tasks(filter(None, turns), sum(len(part.ids) for part in self.parts), width, self.options.progress)
        finally:
            self.workers.cancel()

    @functools.cached_property
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest values of the flattened parameters: one row for all problems, or one for each."""
        support, names = self.support, list(self.layout.shapes)
        if not any(map(support.is_constrained, names)):
            return np.full((1, self.layout.size), -np.inf), np.full((1, self.layout.size), np.inf)

        def ends(_: Any, data: Any) -> Any:
            return tuple(map(flatten, zip(*(support.ends(name, data) for name in names), strict=True)))

        if all(support.is_settled_by(name, self.batch.shared) for name in names):
            with precision(FLOAT64):
                low, high = ends(None, self.batch.shared)
                return np.asarray(low)[None], np.asarray(high)[None]
        return evaluate(self.batch, ends, None)


def _require_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxmap.Model, not {type(model).__name__}.")
