"""Learning shared entries, such as a prior's scale, by maximising the summed evidence of a batch."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np

from jaxmap.base.precision import FLOAT64
from jaxmap.base.types import Device
from jaxmap.constraints import Constraint
from jaxmap.data.batch import Batch, array_batch
from jaxmap.data.groups import grouped_batch
from jaxmap.engine import Chunk, Fitter
from jaxmap.inference import quadrature as rules
from jaxmap.inference.evidence import evidence_of_chunk
from jaxmap.inference.fitting import result_of
from jaxmap.inference.hyperparameters import Hyperparameters
from jaxmap.inference.outer import Expansion
from jaxmap.jobs import Plan, fit_chunks, prepare
from jaxmap.model import Model
from jaxmap.objective.coordinates import Layout
from jaxmap.objective.derivatives import DENSE_SIZE
from jaxmap.options import FitOptions, Options, documented
from jaxmap.result import Result
from jaxmap.results.summary import Advice, Block, as_html, as_text, describe
from jaxmap.solvers.answer import Answer
from jaxmap.status import Status

_NODES = {1: 11, 2: 7}  # for each parameter, by how many there are
_QUADRATURE_ERROR = 0.05  # standard errors between two rules. The finer is not exact, and the promise is 0.1
_SAMPLE = 1000  # problems enough for a rough first maximum
_MOST_STEPS = 200
SAVED = "covariance", "names", "status", "log_evidence", "quadrature", "left_out", "notes"
SAVED_BY_NAME = "std_errors", "at_bound"


@dataclass(frozen=True, eq=False, repr=False)
class EmpiricalBayesResult:
    hyperparameters: dict[str, Any]
    std_errors: dict[str, Any]
    at_bound: dict[str, Any]
    covariance: np.ndarray  # over the flattened hyperparameters, in the order of `names`
    names: list[str]
    status: Status
    log_evidence: float  # summed over the problems
    quadrature: int  # nodes for each parameter; 1 is Laplace's method
    left_out: np.ndarray  # the problems that could not be fitted at the start
    fit: Result  # of every problem, given the hyperparameters
    notes: tuple[str, ...] = ()  # for the summary, in place of the status's own advice

    @property
    def converged(self) -> bool:
        return self.status == Status.CONVERGED

    def summary(self) -> str:
        return as_text(self._describe())

    def save(self, path: str | os.PathLike[str], *, evidence: bool = True) -> None:
        """Write one file, whole or not at all, for `jaxmap.load`. `evidence` is that of each problem of `fit`."""
        members = {f"learned/{name}": np.asarray(getattr(self, name)) for name in SAVED}
        for field in SAVED_BY_NAME:
            members |= {f"learned/{field}/{name}": np.asarray(value) for name, value in getattr(self, field).items()}
        self.fit.write(path, evidence, members)

    def _describe(self) -> list[Block]:
        nodes = self.quadrature
        method = "Laplace's method (quadrature=1)" if nodes == 1 else f"adaptive quadrature with {nodes} nodes"
        trees = self.hyperparameters, self.std_errors, self.at_bound
        columns = (np.hstack([np.ravel(tree[name]) for name in sorted(tree)]) for tree in trees)
        rows = [
            [name, f"{value:.7g}", "at bound" if is_bound else f"{error:.4g}"]
            for name, value, error, is_bound in zip(self.names, *columns, strict=True)
        ]
        blocks: list[Block] = [f"{self.status.name}, with log evidence {self.log_evidence:.10g} by {method}."]
        blocks.append([["", "learned", "std error"], *rows])
        if self.left_out.any():
            advice = (
                f"{self.left_out.sum():,} of the problems could not be fitted, so these figures are for the others "
                "alone. Mend them, or leave them out with mask= or where=."
            )
            blocks.append(Advice("", advice))
        elif not self.converged:
            blocks.append(Advice("", " ".join(self.notes) or self.status.advice))
        return blocks + describe(self.fit)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return as_html(self._describe())


@documented(FitOptions)
def empirical_bayes(
    model: Model,
    data: Any,
    *,
    learn: Mapping[str, Constraint | None],
    shared: Any,
    by: str | Iterable[str] | None = None,
    mask: Any = None,
    per_group: str | Iterable[str] = (),
    batch_ndim: int = 1,
    where: Any = None,
    quadrature: int | None = None,
    **options: Unpack[FitOptions],
) -> EmpiricalBayesResult:
    """Maximise the summed evidence over the entries of `shared` that `learn` names, starting from their values there.

    Args:
        learn: name to constraint or `None`. The entries may enter the prior or the likelihood, which must be
            normalised in them.
        by: with it, `data` is a table as for `fit_groups`. Without it, `data` is as for `fit_batch`.
        quadrature: Gauss-Hermite nodes for each parameter. 1 is Laplace's method. By default there are as many as
            keep their error under a tenth of a standard error.
        options: those of `fit_batch`, for the fits of the problems. `tolerance` holds for the hyperparameters too.

    Example:
        >>> mean = jaxmap.likelihoods.Normal(lambda a, data: a, scale=1.0)
        >>> model = jaxmap.Model(mean, jaxmap.priors.Normal(0, "tau"), init=0.0)
        >>> y = np.array([-3.0, -1.0, 1.0, 3.0])
        >>> learned = jaxmap.empirical_bayes(model, {"y": y}, learn={"tau": jaxmap.positive}, shared={"tau": 1.0})
        >>> round(float(learned.hyperparameters["tau"]), 3)
        2.0
    """
    parsed = Options.parse(options)
    if by is not None and (mask is not None or where is not None or batch_ndim != 1):
        raise ValueError("mask, where and batch_ndim are for arrays. With by=, drop those rows from the table.")
    if by is None and per_group:
        raise ValueError("per_group names columns of a table, so it needs by=.")
    batch = array_batch(data, shared, batch_ndim, where) if by is None else grouped_batch(data, by, shared, per_group)
    return learn_from(model, batch, mask, learn, quadrature, parsed)


def learn_from(
    model: Model, batch: Batch, mask: Any, learn: Mapping[str, Constraint | None], nodes: int | None, parsed: Options
) -> EmpiricalBayesResult:
    space = Hyperparameters(learn, batch)
    batch = replace(batch, shared=batch.shared | space.entries(space.start))
    # The evidence is a sum over the batch and needs every digit, so float32 serves only the last fit.
    inner = replace(
        parsed, dtype=FLOAT64, jacobian=True, errors="auto", progress=False, tolerance=min(parsed.tolerance, 1e-3)
    )
    plan = prepare(model, batch, inner, mask)
    # The search moves the margins of its space, so a second one begins with a copy.
    return plan.on_a_sound_route(lambda plan: _learn(plan, copy.copy(space), nodes, parsed))


def _learn(plan: Plan, space: Hyperparameters, nodes: int | None, parsed: Options) -> EmpiricalBayesResult:
    total, batch = _TotalEvidence(plan, space, nodes), plan.batch
    start, stride = space.start, len(batch.ids) // _SAMPLE
    if stride > 2:
        rough, point = space.maximise(lambda x: total.expand(x, stride), start, 0.5, _MOST_STEPS // 8, settle=False)
        start = point if rough.status == Status.CONVERGED and not rough.at_bound.any() else start
    answer, point = space.settle(total.expand, start, parsed.tolerance, _MOST_STEPS)
    notes: tuple[str, ...] = ()
    if nodes is None and not total.gaussian:
        answer, point, notes = _refined(total, answer, point, parsed.tolerance)

    left_out = total.failures != Status.CONVERGED
    starts = plan.layout.unflatten(total.modes.reshape(*batch.shape, plan.layout.size))
    final = replace(batch, shared=batch.shared | space.entries(point))
    options = parsed if left_out.any() else replace(parsed, init=starts, starts=1)
    fitted = prepare(plan.model, final, options, fault=plan.fault).on_a_sound_route(fit_chunks)
    values, errors, is_bound = (
        {name: leaf[()] for name, leaf in space.layout.unflatten(flat).items()}
        for flat in (answer.params, answer.std_errors, answer.at_bound)
    )
    status = Status(int(total.failures.max() if left_out.any() else answer.status))
    fit, evidence = replace(result_of(fitted), hyperparameters=values), float(answer.log_likelihood)
    return EmpiricalBayesResult(
        values, errors, is_bound, answer.covariance, space.layout.names, status, evidence, total.nodes,
        left_out.reshape(batch.shape), fit, notes,
    )  # fmt: skip


def _refined(
    total: "_TotalEvidence", answer: Answer, point: np.ndarray, tolerance: float
) -> tuple[Answer, np.ndarray, tuple[str, ...]]:
    """The answer with so many nodes that more would not move it, or else a failure and its reason."""
    while answer.status == Status.CONVERGED:
        nodes = rules.finer(total.nodes, total.dimensions)
        if nodes is None:
            note = (
                f"The error of this method could not be shown to be small within {rules.MOST_IN_ALL:,} nodes, "
                f"or {rules.MOST_NODES} for each parameter. To accept it, pass quadrature={total.nodes}."
            )
            unknown = {name: np.nan * getattr(answer, name) for name in ("std_errors", "covariance")}
            return answer._replace(status=Status.STALLED, **unknown), point, (note,)
        here = total.expand(point, nodes=nodes)
        if here.gradient @ answer.covariance @ here.gradient < _QUADRATURE_ERROR**2:  # never so on a bound
            break
        total.nodes = nodes
        answer, point = total.space.settle(total.expand, point, tolerance, _MOST_STEPS)
        if answer.log_likelihood - here.value < _QUADRATURE_ERROR**2 / 2:
            break
    return answer, point, ()


class _TotalEvidence:
    """The summed evidence as a function of the hyperparameters. Each fit begins at the problem's last good mode."""

    def __init__(self, plan: Plan, space: Hyperparameters, nodes: int | None) -> None:
        coordinates = plan.support.coordinates()
        self.plan, self.space, held = plan, space, plan.support.held
        self.free = np.ones(coordinates.size, bool) if held is None else ~held
        self.dimensions = int(self.free.sum())
        self.gaussian = all(fitter.posterior.quadratic for fitter in plan.fitters)
        self.nodes = nodes if nodes is not None else 1 if self.gaussian else _NODES.get(self.dimensions, 1)
        if not isinstance(self.nodes, int | np.integer) or not rules.is_allowed(int(self.nodes), self.dimensions):
            raise ValueError(
                f"quadrature is {nodes!r}, but it must be a whole number from 1 to {rules.MOST_NODES} that gives "
                f"at most {rules.MOST_IN_ALL:,} nodes over the {self.dimensions} parameters."
            )
        self._block_size: int | None = None  # that of the first rule to need one, so that it is compiled once
        posterior = plan.fitters[0].posterior
        for name in space.layout.shapes.keys() - posterior.reads:
            raise ValueError(
                f"learn names {name!r}, but the model never reads it, so the evidence does not depend on it."
            )
        for name in space.layout.shapes.keys() - plan.batch.shared.keys():
            raise ValueError(f"learn names {name!r}, which has a value for each observation, so the mask splits it.")
        if coordinates.kinked or posterior.numerical or posterior.misfit:
            raise ValueError(
                "empirical_bayes needs a smooth, normalised model that JAX can differentiate. It cannot take "
                "priors.Laplace, outside code with no derivative rule, or likelihoods.Normal with no scale: "
                'give that a scale such as "noise", put it in shared, and learn it.'
            )
        if coordinates.size > DENSE_SIZE:
            raise ValueError(f"empirical_bayes needs a dense Hessian, so at most {DENSE_SIZE:,} parameters a problem.")
        first = fit_chunks(plan, covariance=False).answers
        self.modes, self.failures = first.params, np.where(first.status == Status.SKIPPED, 0, first.status)

    def expand(self, point: np.ndarray, stride: int = 1, nodes: int | None = None) -> Expansion:
        """Over every `stride`th problem. It is NaN if a problem that could be fitted at the start now fails."""
        plan, learned, sums = self.plan, self.space.layout, []
        values, slopes = self.space.values(point)
        blocks = self._blocks(nodes or self.nodes)

        def add(chunk: Chunk) -> None:
            is_sound = self.failures[chunk.rows] == Status.CONVERGED
            chunk = chunk if is_sound.all() else chunk.take(np.flatnonzero(is_sound))
            if chunk.size:
                chunk = chunk._replace(shared=learned.unflatten(values))
                self.modes[chunk.rows], terms = plan.run(_expand, chunk, self.modes[chunk.rows], blocks, learned)
                sums.append((chunk.ids[0], terms))

        plan.for_each_chunk(add, stride)
        with np.errstate(all="ignore"):
            nothing = [[np.nan, np.zeros(learned.size), np.zeros((learned.size,) * 2)]]
            value, gradient, hessian = map(sum, zip(*[terms for _, terms in sorted(sums)] or nothing, strict=True))
            return Expansion(point, np.float64(value), slopes * gradient, np.outer(slopes, slopes) * hessian)

    def _blocks(self, nodes: int) -> Sequence[rules.Block | None]:
        if nodes == 1:
            return [None]
        self._block_size = self._block_size or min(nodes**self.dimensions, rules.LARGEST_BLOCK)
        return rules.blocks(nodes, self.free, self._block_size)


def _expand(
    fitter: Fitter,
    chunk: Chunk,
    device: Device,
    modes: np.ndarray,
    blocks: Sequence[rules.Block | None],
    learned: Layout,
) -> Any:
    """A chunk's new modes, and its summed evidence with the gradient and the Hessian."""
    with np.errstate(all="ignore"):
        if not fitter.posterior.quadratic:  # or else the evidence's own Newton step is the whole fit
            answer = fitter.refit(chunk, modes, device)
            good = answer.status == Status.CONVERGED
            modes = np.where(good[:, None], answer.params, modes)
            if not good.all():
                return modes, [np.full((learned.size,) * order, np.nan) for order in range(3)]
        parts: Any = [evidence_of_chunk(fitter, chunk, device, modes, block, learned) for block in blocks]
        return modes, [term.sum(0) for term in rules.pooled(parts)]
