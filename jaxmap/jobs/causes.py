"""Why a problem is `NON_FINITE`: the entry and the observation, where one is to blame."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmap.base.names import named_leaves
from jaxmap.base.precision import FLOAT64, precision
from jaxmap.base.types import Data, Device, Params
from jaxmap.compiler.graphs import replay
from jaxmap.compiler.indices import may_stray, reporting
from jaxmap.compiler.properties import entries_that_show_nan
from jaxmap.data.batch import Part, lone_batch
from jaxmap.engine.devices import default_devices
from jaxmap.engine.evaluator import Evaluator
from jaxmap.jobs.plan import Plan

_MOST_VALUES = 6  # of one observation, in a message


def cause_of_non_finite(plan: Plan, index: int) -> str | None:
    """For the problem at this place in the flattened batch. The cheapest inquiries come first."""
    number = next((number for number, part in enumerate(plan.parts) if index in part.ids), None)
    if number is None:
        return "it has too few rows for the model to run"
    return next(_Inquiry(plan, number, index).causes(), None)


class _Inquiry:
    def __init__(self, plan: Plan, part: int, index: int) -> None:
        batch, ids = plan.batch, range(index, index + 1)
        self.plan, self.part, self.ids = plan, part, ids
        self.fitter = plan.fitters[part]
        self.feed, self.posterior = self.fitter.traced(FLOAT64)
        length = int(batch.rows.lengths[index]) if batch.rows else 0
        own = Part(batch, ids, length).read(self.posterior.reads, ids)
        entries = batch.shared | {name: rows[0] for name, rows in own.items()}
        self.data = {name: entries[name] for name in sorted(self.posterior.reads) if name in self.feed.examples}
        # Under a mask, an observation is known by its place before any were left out.
        self.places = batch.rows.places(ids, length)[0] if batch.rows and batch.rows.masked else None

    def causes(self) -> Iterator[str]:
        yield from self._missing_values()
        chunk, device = self.plan.read(self.part, self.ids, self.ids), default_devices()[0]
        start = self.fitter.starts[0](chunk.starts[0], chunk.data, 1, device)[0]
        yield from self._bad_starts(self.plan.layout.unflatten(start))
        yield from self._stray_indices(self.plan.layout.unflatten(start))
        yield from self._bad_terms(start, device)

    def _element(self, name: str, place: Any) -> str:
        place = [int(index) for index in place]
        if self.places is not None and name in self.feed.form.row_names:
            place[0] = int(self.places[place[0]])
        return f"{name}[{', '.join(map(str, place))}]" if place else name

    def _where(self, name: str, wrong: np.ndarray, remark: str = "") -> Iterator[str]:
        for place in np.argwhere(wrong)[:1]:
            yield f"{self._element(name, place)} is {self.data[name][tuple(place)]:g}{remark}"

    def _missing_values(self) -> Iterator[str]:
        fatal = set(self.posterior.hide_nan).union(*(entries_that_show_nan(f.graph) for f in self.posterior.functions))
        for name, values in self.data.items():
            if name in fatal or name in self.feed.integers:
                yield from self._where(name, values != values)
            if name in self.feed.codes:
                yield from self._where(name, values != np.floor(values), ", but the model needs a whole number")

    def _bad_starts(self, params: Params) -> Iterator[str]:
        support = self.plan.support
        for name, value in named_leaves(params).items():
            fixed = support.is_fixed[support.layout.columns[name]]
            role = "fixed value" if fixed.all() else "start or fixed value" if fixed.any() else "start"
            if not np.isfinite(value).all():
                yield f"the {role} of {name!r} is not finite"
            if not support.allows(name, value, self.data):
                yield f"the {role} of {name!r} lies outside {support.describe(name)}"

    def _stray_indices(self, params: Params) -> Iterator[str]:
        if not any(may_stray(function.graph.jaxpr) for function in self.posterior.functions):
            return
        model, strays = self.plan.model, list[tuple[int, int]]()
        form = lone_batch(self.data).whole().form()
        evaluator = Evaluator(model.negative_log_posterior, self.plan.layout.example(FLOAT64), form)
        graph, constants = evaluator.traced.graph, evaluator.traced.constants
        entries = evaluator.feed.shared(graph.reads)
        arguments = [np.asarray(leaf, float) for leaf in jax.tree.leaves(params)] + [entries[n] for n in graph.reads]
        with precision(FLOAT64):
            apply = reporting(lambda index, length: strays.append((index, length)))
            jax.block_until_ready(jax.jit(functools.partial(replay, graph.jaxpr, apply=apply))(constants, arguments))
            jax.effects_barrier()
        for index, length in strays:
            remark = f"past the end of an axis of length {length}. Indices start at 0"
            for name in sorted(self.data.keys() & set(self.feed.integers)):
                yield from self._where(name, self.data[name] == index, f", which as an index is {remark}")
            yield f"the index {index} is {remark}"

    def _bad_terms(self, start: np.ndarray, device: Device) -> Iterator[str]:
        layout, likelihood = self.plan.layout, self.plan.model.log_likelihood
        family = self.plan.model.family

        def stages(point: Any, data: Data) -> list[Any]:
            """With estimated noise one bad prediction spoils every term, so the predictions are seen too."""
            functions = likelihood, family.predict if family else likelihood
            return [jnp.asarray(function(layout.unflatten(point), data), float) for function in functions]

        point = jax.ShapeDtypeStruct(start.shape, FLOAT64)

        def evaluate(data: dict[str, Any]) -> list[np.ndarray]:
            evaluator = Evaluator(stages, point, lone_batch(data).whole().form())
            return [rows[0] for rows in evaluator(start[None], {}, 1, device)]

        terms, means = evaluate(self.data)
        if np.isfinite(terms).all():
            return
        for kind, values in ("log likelihood", terms), ("prediction", means):
            bad = ~np.isfinite(values)
            if bad.any() and not bad.all():
                place = tuple(np.argwhere(bad)[0])
                observed = [name for name, array in self.data.items() if array.shape == values.shape][:_MOST_VALUES]
                given = " and ".join(f"{self._element(name, place)} is {self.data[name][place]:g}" for name in observed)
                yield f"at the start, the {kind} is {values[place]:g} where {given or f'its index is {place[0]}'}"
        for name, values in self.data.items():
            finite = np.isfinite(values)
            if not finite.all():  # infinity may be in order, as the end of an interval
                ordinary = np.where(finite, values, values[finite].max() if finite.any() else 1)
                if np.isfinite(evaluate(self.data | {name: ordinary})[0]).all():
                    yield from self._where(name, ~finite)
