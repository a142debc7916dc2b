"""Fitting a chunk of problems to the end: every start, and every attempt that is needed."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmap.compiler.runtime import precision
from jaxmap.compiler.tracing import tuned
from jaxmap.data.batch import Form
from jaxmap.engine.attempts import Attempt, find_solver, plan_attempts
from jaxmap.engine.check import Checker
from jaxmap.engine.feed import Feed, build
from jaxmap.engine.kernels import Kernel
from jaxmap.engine.program import Fit, Inputs
from jaxmap.engine.sizing import Sizes
from jaxmap.engine.starts import Start, StartReader
from jaxmap.model import Model
from jaxmap.objective.posterior import Posterior, trace_posterior
from jaxmap.objective.support import Support
from jaxmap.options import Options
from jaxmap.solvers.answer import Answer
from jaxmap.status import Status


class Chunk(NamedTuple):
    """Some problems of one part, with all that a `Fitter` needs to know of them."""

    size: int
    data: dict[str, np.ndarray]
    starts: list[dict[str, np.ndarray]]  # for each start, the values that the problems have of their own
    shared: dict[str, np.ndarray]  # entries whose values differ from those of the part's form

    def take(self, rows: np.ndarray) -> "Chunk":
        data, starts = jax.tree.map(lambda a: a[rows], (self.data, self.starts))
        return Chunk(len(rows), data, starts, self.shared)


class Fitter:
    """A model traced for one part of a batch. Threads may share it, and a pickled one is traced again."""

    def __init__(
        self, model: Model, support: Support, starts: list[Start], form: Form, options: Options, plain: bool
    ) -> None:
        self.model, self.support, self.form, self.options, self.plain = model, support, form, options, plain
        self.solver = find_solver(model, options)
        self._lock = threading.RLock()
        self._traced: dict[np.dtype, tuple[Feed, Posterior]] = {}
        self._kernels: dict[Any, Kernel] = {}
        self._checkers: dict[Any, Checker] = {}
        self._placed: dict[Any, tuple[Posterior, dict[str, Any]]] = {}
        feed, self.posterior = self.traced(options.dtype)
        self.starts = [StartReader(start, support.layout, form) for start in starts]
        self.attempts = plan_attempts(self.solver, self.posterior, options)
        self.has_errors = options.errors != "none" and self.attempts[0].finish.dense
        self.needs = set(feed.own(self.posterior.reads)).union(*(s.evaluator.own for s in self.starts if s.evaluator))

    def __reduce__(self) -> Any:
        starts = [reader.start for reader in self.starts]
        return Fitter, (self.model, self.support, starts, self.form, self.options, self.plain)

    def traced(self, dtype: np.dtype) -> tuple[Feed, Posterior]:
        with self._lock:
            if dtype not in self._traced:
                update = getattr(self.solver, "update", None)
                make = functools.partial(trace_posterior, self.model, self.support, update)
                feed, posterior = build(self.form, dtype, self.support.layout.example(dtype), make)
                self._traced[dtype] = feed, posterior if self.plain else tuned(posterior)
            return self._traced[dtype]

    def sizes(self, dtype: np.dtype, device: Any) -> Sizes:
        feed, posterior = self.traced(dtype)
        return feed.sizes(posterior.functions, self.support.layout.size, device)

    def kernel(self, key: Hashable, make: Callable[[Sizes], Any], inputs: Any, dtype: np.dtype, device: Any) -> Kernel:
        """The kernel known by `key`, whose program `make` gives the first time."""
        with self._lock:
            if (key, dtype, device) not in self._kernels:
                self._kernels[key, dtype, device] = Kernel(make(self.sizes(dtype, device)), inputs, dtype, device)
            return self._kernels[key, dtype, device]

    def checker(self, dtype: np.dtype, device: Any) -> Checker:
        with self._lock:
            if (dtype, device) not in self._checkers:
                self._checkers[dtype, device] = Checker(self.model, self.support, self.traced(dtype)[0], device)
            return self._checkers[dtype, device]

    def placed(self, chunk: Chunk, dtype: np.dtype, device: Any) -> tuple[Posterior, dict[str, Any]]:
        """The posterior and the shared entries that it reads. They are copied to each device once."""
        feed, posterior = self.traced(dtype)
        with self._lock, precision(dtype):
            if (dtype, device) not in self._placed:
                self._placed[dtype, device] = jax.device_put((posterior, feed.shared(posterior.reads)), device)
        posterior, shared = self._placed[dtype, device]
        return posterior, shared | chunk.shared

    def fit(self, chunk: Chunk, device: Any) -> Answer:
        rivals = [
            self.refit(chunk, start(own, chunk.data, chunk.size, device), device, start.start.jitter)
            for start, own in zip(self.starts, chunk.starts, strict=True)
        ]
        return rivals[0] if len(rivals) == 1 else _highest_mode(rivals, self.options.tolerance)

    def refit(self, chunk: Chunk, points: np.ndarray, device: Any, jitter: np.ndarray | None = None) -> Answer:
        """From one start, given as the flattened parameters of each problem."""
        (first, *others), limit = self.attempts, self.options.max_steps
        answer = self._run(first, chunk, points, jitter, np.zeros(chunk.size, np.int32), device)
        for attempt in others:
            if not answer.status.any():
                break
            failing = np.flatnonzero(np.isin(answer.status, attempt.retries) & (answer.steps < (limit or np.inf)))
            if len(failing):
                old = jax.tree.map(lambda a, rows=failing: a[rows], answer)
                resumed = attempt.resumes & (old.status != Status.NON_FINITE)
                starts = np.where(resumed[:, None], old.params, points[failing])
                moves = 0 * jitter if attempt.resumes and jitter is not None else jitter
                new = self._run(attempt, chunk.take(failing), starts, moves, old.steps, device)
                # Of two failures, the later stands unless the earlier got higher, or the later has no diagnosis.
                as_high = ~(new.objective > old.objective + _tie(old.objective))
                informative = (new.status != Status.MAX_STEPS) | (old.status == Status.MAX_STEPS)
                better = (new.status == Status.CONVERGED) | (as_high & informative)
                better = np.where(resumed, new.status != Status.NON_FINITE, better)
                new = _where(better, new, old)._replace(steps=old.steps + new.steps)
                answer = jax.tree.map(np.array, answer)
                with np.errstate(over="ignore"):
                    for whole, rows in zip(jax.tree.leaves(answer), jax.tree.leaves(new), strict=True):
                        whole[failing] = rows
        return answer

    def _run(
        self, attempt: Attempt, chunk: Chunk, points: np.ndarray, jitter: Any, spent: np.ndarray, device: Any
    ) -> Answer:
        options, dtype = self.options, attempt.dtype
        feed, posterior = self.traced(dtype)
        own = feed.own(posterior.reads)
        inputs = Inputs(own, jax.ShapeDtypeStruct(points.shape[1:], dtype), jax.ShapeDtypeStruct((), np.int32))

        def program(sizes: Sizes) -> Fit:
            return Fit(attempt.search, attempt.finish, self.has_errors, sizes.narrowed() if attempt.rare else sizes)

        kernel = self.kernel(
            (attempt.search, attempt.finish, attempt.rare, jitter is None), program, inputs, dtype, device
        )
        common = attempt.common(*self.placed(chunk, dtype, device), options, jitter)
        steps = attempt.max_steps(options) - spent * bool(options.max_steps)
        given = Inputs({name: chunk.data[name] for name in own}, points, steps)
        check = None if self.plain else functools.partial(self.checker(dtype, device).fit, kernel, common, given)
        return kernel(common, given, check)


def _where(rows: np.ndarray, chosen: Answer, other: Answer) -> Answer:
    return jax.tree.map(lambda a, b: np.where(rows.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other)


def _tie(objective: Any) -> np.ndarray:
    """The difference in the objective below which two ends are equally high."""
    eps = np.finfo(objective.dtype).eps
    return 64 * eps * np.abs(np.nan_to_num(objective)) + 0.1 * np.sqrt(eps)


def _highest_mode(rivals: list[Answer], tolerance: float) -> Answer:
    """The highest mode, the first on a tie, and the number of distinct modes. Failing any mode, the highest end."""
    best, found = rivals[0], np.zeros(len(rivals[0].status), np.int32)
    for index, rival in enumerate(rivals):
        is_mode = new = rival.status == Status.CONVERGED
        for earlier in rivals[:index]:
            apart = np.abs(rival.params - earlier.params) - 16 * np.spacing(np.abs(rival.params))
            apart = apart > 10 * tolerance * np.nan_to_num(np.fmin(rival.std_errors, earlier.std_errors), nan=0.1)
            new = new & (apart.any(1) | (earlier.status != Status.CONVERGED))
        found += new
        higher = (rival.objective < best.objective - _tie(best.objective)) | (best.status == Status.NON_FINITE)
        best = _where(np.where(is_mode == (best.status == Status.CONVERGED), higher, is_mode), rival, best)
    return best._replace(modes_found=found)
