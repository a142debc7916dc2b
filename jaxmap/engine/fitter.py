"""Fitting a chunk of problems to the end: every start, and every attempt that is needed."""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmap.compiler.runtime import precision
from jaxmap.compiler.tracing import marked
from jaxmap.data.batch import Form
from jaxmap.engine import rounding
from jaxmap.engine.attempts import Attempt, find_solver, plan_attempts
from jaxmap.engine.check import Checker
from jaxmap.engine.evaluation import FLOAT64
from jaxmap.engine.feed import Feed, build
from jaxmap.engine.kernels import Kernel
from jaxmap.engine.program import Fit, Inputs
from jaxmap.engine.rivals import choose_rows, highest_mode, is_better_failure, with_rows
from jaxmap.engine.sizing import Sizes
from jaxmap.engine.spreading import Spreader
from jaxmap.engine.starts import Start, StartReader
from jaxmap.model import Model
from jaxmap.objective.posterior import Posterior, trace_posterior
from jaxmap.objective.support import Support
from jaxmap.objective.witness import Witness
from jaxmap.options import Options
from jaxmap.solvers.answer import Answer
from jaxmap.solvers.verdict import DEFAULT_TOLERANCE
from jaxmap.status import Status

_GLANCE = 16  # problems of a chunk, from which to guess whether it needs guarded derivatives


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
        self._frozen = False  # whether the user's functions may have changed since they were traced
        self._forget_programs()
        # In float64 too, which settles what float32 cannot, and gives the evidence.
        self._traced = {dtype: self._trace(dtype) for dtype in dict.fromkeys([options.dtype, FLOAT64])}
        feed, self.posterior = self.traced(options.dtype)
        spreads = any(start.shares is not None for start in starts) and any(map(support.is_spread, support.maps))
        spreader = Spreader(support, form) if spreads else None
        self.starts = [StartReader(start, support.layout, form, spreader) for start in starts]
        self.attempts = plan_attempts(self.solver, self.posterior, options)
        self.has_errors = options.errors != "none" and self.attempts[0].finish.dense
        self.needs = set(feed.own(self.posterior.reads)).union(*(e.own for s in self.starts for e in s.evaluators))

    def _forget_programs(self) -> None:
        self._lock = threading.RLock()
        self._kernels: dict[Any, Kernel] = {}
        self._checkers: dict[Any, Checker] = {}
        self._placed: dict[Any, tuple[Posterior, dict[str, Any]]] = {}

    def __reduce__(self) -> Any:
        starts = [reader.start for reader in self.starts]
        return Fitter, (self.model, self.support, starts, self.form, self.options, self.plain)

    def _trace(self, dtype: np.dtype) -> tuple[Feed, Posterior]:
        make = functools.partial(trace_posterior, self.model, self.support, getattr(self.solver, "update", None))
        feed, posterior = build(self.form, dtype, self.support.layout.example(dtype), make)
        return feed, marked(posterior, plain=self.plain)

    def traced(self, dtype: np.dtype) -> tuple[Feed, Posterior]:
        return self._traced[dtype]

    def unconstrained(self, plain: bool) -> "Fitter":
        """For the modes in unconstrained space, in float64, of the model as it was traced. It stays in this process."""
        twin, (feed, posterior) = object.__new__(Fitter), self.traced(FLOAT64)
        vars(twin).update(vars(self), plain=plain, solver=None, _frozen=True)
        twin._forget_programs()
        tolerance = min(self.options.tolerance, DEFAULT_TOLERANCE["float64"])
        twin.options = replace(self.options, dtype=FLOAT64, tolerance=tolerance, max_steps=None)
        twin.posterior = marked(replace(posterior, jacobian=posterior.coordinates.bounded), plain=plain)
        twin._traced = {FLOAT64: (feed, twin.posterior)}
        twin.attempts = plan_attempts(None, twin.posterior, twin.options)
        return twin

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
                trace = None if self._frozen else functools.partial(trace_posterior, self.model, self.support, None)
                self._checkers[dtype, device] = Checker(*self.traced(dtype), trace, device)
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
        return rivals[0] if len(rivals) == 1 else highest_mode(rivals, self.options.tolerance)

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
                stands = np.where(resumed, new.status != Status.NON_FINITE, is_better_failure(new, old))
                better = (new.status == Status.CONVERGED) | (stands & attempt.diagnoses)
                answer = with_rows(answer, failing, choose_rows(better, new, old)._replace(steps=old.steps + new.steps))
        return answer

    def looks_singular(self, chunk: Chunk) -> bool:
        glance = {name: values[:_GLANCE] for name, values in chunk.data.items()}
        return self.posterior.looks_singular(self.form.shared | glance)

    def _run(
        self, attempt: Attempt, chunk: Chunk, points: np.ndarray, jitter: Any, spent: np.ndarray, device: Any
    ) -> Answer:
        options, dtype = self.options, attempt.dtype
        feed, posterior = self.traced(dtype)
        own = feed.own(posterior.reads)
        inputs = Inputs(own, jax.ShapeDtypeStruct(points.shape[1:], dtype), jax.ShapeDtypeStruct((), np.int32))

        def program(sizes: Sizes) -> Fit:
            return Fit(attempt.search, attempt.finish, self.has_errors, sizes.narrowed() if attempt.rare else sizes)

        common = attempt.common(*self.placed(chunk, dtype, device), options, jitter)
        guarded = not attempt.is_quick or self.looks_singular(chunk)
        common = common._replace(posterior=common.posterior.guarded()) if guarded else common
        key = attempt.search, attempt.finish, attempt.rare, jitter is None, guarded
        kernel = self.kernel(key, program, inputs, dtype, device)
        steps = attempt.max_steps(options) - spent * bool(options.max_steps)
        given = Inputs({name: chunk.data[name] for name in own}, points, steps)
        check = None if self.plain else functools.partial(self.checker(dtype, device).fit, kernel, common, given)
        if options.dtype == FLOAT64:
            return kernel(common, given, check)
        answer, witness = kernel.witnessed(common, given, check)
        if dtype == FLOAT64:
            return rounding.narrowed(answer, witness)
        return self._audited(answer, witness, chunk, given, guarded, device)

    def _audited(
        self, answer: Answer, witness: Witness, chunk: Chunk, given: Inputs, guarded: bool, device: Any
    ) -> Answer:
        """An answer from float32, without the modes that its rounding of the data has moved."""
        feed, posterior = self.traced(FLOAT64)
        shared = feed.shared(posterior.reads).values()
        fixed = given.start if self.support.fixed else ()
        arrays = *posterior.log_likelihood.constants, *shared, *given.data.values(), fixed
        converged = answer.status == Status.CONVERGED
        if all(map(rounding.is_exact, arrays)) or not converged.any():
            return answer
        if witness.root is None:
            return rounding.unverified(answer, converged)
        rows = rounding.verified(given.data, given.start, witness)
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], FLOAT64), rows)
        shapes = shapes._replace(data=feed.own(posterior.reads))
        kernel = self.kernel((rounding.Audit, guarded), rounding.Audit, shapes, FLOAT64, device)
        posterior, entries = self.placed(chunk, FLOAT64, device)
        holds = kernel((posterior.guarded() if guarded else posterior, entries), rows, None)
        doubtful = converged & ~holds
        return rounding.unverified(answer, doubtful) if doubtful.any() else answer
