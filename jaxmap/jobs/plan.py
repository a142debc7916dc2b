"""A model that has been checked and traced for a batch, and the way to map a program over its problems."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from jaxmap.base.names import choices
from jaxmap.base.precision import FLOAT64, precision
from jaxmap.base.types import Data, Device, Function, MaskLike, Params
from jaxmap.compiler.routes import TuningFault, plain_is_asked_for
from jaxmap.data.batch import Batch, Ids, Part, take
from jaxmap.data.masks import Mask
from jaxmap.engine.devices import LocalWorkers, default_devices
from jaxmap.engine.feed import REFUSALS, for_each_part
from jaxmap.engine.fitter import Chunk, Fitter
from jaxmap.engine.starts import Start, find_layout, given_values, plan_starts
from jaxmap.jobs import readings
from jaxmap.jobs.chunks import Cutter
from jaxmap.jobs.cluster import RemoteWorkers
from jaxmap.jobs.evaluation import evaluate
from jaxmap.jobs.threads import run_tasks
from jaxmap.model import Model
from jaxmap.objective.coordinates import Layout, flatten
from jaxmap.objective.support import Support
from jaxmap.options import Options
from jaxmap.solvers.attempts import find_solver

Done = TypeVar("Done")
_PARTS_AT_ONCE = 4
_CHUNK_SECONDS, _CHUNK_BYTES = 0.5, 2**23  # for a chunk that is written to a file or sent to a worker


def prepare(model: Model, batch: Batch, options: Options, mask: MaskLike = None, *, fault: str | None = None) -> "Plan":
    """A caller's mistake raises here, before any fitting. After a `fault`, the plan takes the plain route."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxmap.Model, not {type(model).__name__}.")
    _require_entries(options.rows or (), batch)
    find_solver(model, options)

    layout = find_layout(model.init, batch.whole().form())
    support = Support(model, layout, given_values("fixed", options.fixed, layout), options.jacobian)
    support.require_something_free()
    if mask is not None:
        everything = _all_that_is_read(model, support, options)
        batch = readings.masked(batch, Mask(batch, mask), everything, layout.example(FLOAT64), options.rows)
    starts, own_starts = zip(*(s.split(layout) for s in plan_starts(model.init, options, support, batch)), strict=True)

    plain = fault is not None or plain_is_asked_for()
    parts, fitters = _trace_parts(model, support, list(starts), batch, options.of_one_problem(), plain)
    for fitter in fitters:
        fitter.plan_attempts()

    devices = options.devices or default_devices()
    workers = LocalWorkers(fitters, devices) if options.executor is None else RemoteWorkers(fitters, options.executor)
    return Plan(model, batch, options, support, own_starts, parts, fitters, devices, workers, fault)


def _require_entries(rows: Sequence[str], batch: Batch) -> None:
    entries = batch.whole().form().examples
    for name in sorted(set(rows) - entries.keys()):
        raise ValueError(f"rows names {name!r}, which is not an entry of the data. {choices(name, entries)}")


def _all_that_is_read(model: Model, support: Support, options: Options) -> Function:
    listed = options.starts if isinstance(options.starts, list | tuple) else ()
    inits = list(filter(callable, (model.init, options.init, *listed)))

    def everything(params: Params, data: Data) -> Any:
        starts = [flatten(init(data)).reshape(support.layout.size) for init in inits]
        return model.negative_log_posterior(params, data), support.bounds(params, data), starts

    return everything


def _trace_parts(
    model: Model, support: Support, starts: list[Start], batch: Batch, options: Options, plain: bool
) -> tuple[list[Part], list[Fitter]]:
    """The parts with enough rows for the model to run. The first decides which entries are integers."""
    decided: list[frozenset[str]] = []

    def trace(part: Part) -> Fitter:
        fitter = Fitter(model, support, starts, part.form(), options, plain, *decided[:1])
        decided.append(fitter.integers)
        return fitter

    try:
        traced = [(part, fitter) for part, fitter in for_each_part(batch, trace, plain=plain) if fitter]
    except REFUSALS as cause:
        if batch.rows is None or not batch.rows.masked:
            raise
        raise ValueError(
            f"mask= shortens the entries {list(batch.rows.examples)} along their first axis, and the model then "
            f"fails: {cause}\nPass each array that has a value per observation in data or shared, with the "
            "observations first, and do not close over it or fix its length."
        ) from cause
    return [part for part, _ in traced], [fitter for _, fitter in traced]


@dataclass(frozen=True, eq=False)
class Plan:
    model: Model
    batch: Batch  # with any mask applied
    options: Options
    support: Support
    own_starts: Sequence[dict[str, np.ndarray]]  # for each start, the values that have a row for each problem
    parts: list[Part]
    fitters: list[Fitter]  # one for each part
    devices: Sequence[Device]
    workers: LocalWorkers | RemoteWorkers
    fault: str | None  # what was wrong with the tuned route, if that is why the plan takes the plain one

    @property
    def layout(self) -> Layout:
        return self.support.layout

    @property
    def count(self) -> int:
        """Of the problems that will be fitted."""
        return sum(len(part.ids) for part in self.parts)

    def on_a_sound_route(self, work: Callable[["Plan"], Done]) -> Done:
        """`work` of this plan or, if one of its tuned programs proves faulty, all over again by the plain route."""
        try:
            return work(self)
        except TuningFault as error:
            fault = str(error)
        return work(prepare(self.model, self.batch, self.options, fault=fault))

    def unconstrained(self, *, plain: bool) -> "Plan":
        """For the modes in unconstrained space. It uses no executor or checkpoint, since those may be gone."""
        options = replace(self.options, dtype=FLOAT64, executor=None, checkpoint=None, progress=False)
        fitters = [fitter.unconstrained(plain or fitter.plain) for fitter in self.fitters]
        return replace(self, options=options, fitters=fitters, workers=LocalWorkers(fitters, self.devices))

    def read(self, part: int, positions: range, ids: Ids) -> Chunk:
        data = self.parts[part].read(self.fitters[part].needs, ids)
        starts = [
            {name: take(values, ids, self.batch.shape) for name, values in own.items()} for own in self.own_starts
        ]
        return Chunk(part, positions, ids, data, starts, shared={})

    def run(self, work: Callable[..., Done], chunk: Chunk, *arguments: Any) -> Done:
        """`work(fitter, chunk, device, *arguments)`, on whichever device or worker is free."""
        return self.workers.run(work, chunk.part, chunk, *arguments)

    def for_each_chunk(
        self, visit: Callable[[Chunk], None], stride: int = 1, finished: Callable[[int], list[range]] | None = None
    ) -> None:
        """Call `visit` from many threads, over every problem or over every `stride`th one.

        `finished` gives the positions of the chunks of a part that a checkpoint has, so that it is cut as before.
        """
        seconds = _CHUNK_SECONDS if finished or self.workers.remote else 0

        def task(cutter: Cutter, part: int, positions: range, ids: Ids) -> int:
            began = time.perf_counter()
            visit(self.read(part, positions, ids))
            cutter.record(len(ids), time.perf_counter() - began)
            return len(ids)

        def tasks(part: int) -> Iterator[Callable[[], int]]:
            cutter, ids = self._cutter(self.fitters[part], seconds), self.parts[part].ids[::stride]
            for positions in cutter.cut(len(ids), self.workers.width, finished(part) if finished else ()):
                yield functools.partial(task, cutter, part, positions, ids[positions.start : positions.stop])

        def in_turns() -> Iterator[Callable[[], int]]:
            """A few parts at a time take turns, so that the threads compile different programs at once."""
            parts = range(len(self.parts))
            for first in parts[::_PARTS_AT_ONCE]:
                for turn in itertools.zip_longest(*map(tasks, parts[first : first + _PARTS_AT_ONCE])):
                    yield from filter(None, turn)

        try:
            run_tasks(in_turns(), self.count, self.workers.width, self.options.progress)
        finally:
            self.workers.cancel()

    def _cutter(self, fitter: Fitter, seconds: float) -> Cutter:
        feed, _ = fitter.traced(self.options.dtype)
        read = sum(math.prod(entry.shape) for entry in feed.own(fitter.needs).values())
        written = (self.layout.size + 2) ** 2  # the covariance, and about two vectors and four numbers
        most = _CHUNK_BYTES // FLOAT64.itemsize // max(read, written)
        return Cutter(fitter.sizes(self.options.dtype, self.devices[0]), seconds, most)

    @functools.cached_property
    def value_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest values of the flattened parameters: one row for all problems, or one for each."""
        support, names = self.support, list(self.layout.shapes)
        if not any(map(support.is_constrained, names)):
            return np.full((1, self.layout.size), -np.inf), np.full((1, self.layout.size), np.inf)

        def bounds(_: Params, data: Data) -> Any:
            lows, highs = zip(*(support.value_bounds(name, data) for name in names), strict=True)
            return flatten(lows), flatten(highs)

        if not all(support.is_settled_by(name, self.batch.shared) for name in names):
            return evaluate(self.batch, bounds, None)
        with precision(FLOAT64):
            low, high = bounds(None, self.batch.shared)
            return np.asarray(low)[None], np.asarray(high)[None]
