"""Constraints and kinked priors, read off the sites of a NumPyro model."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap import constraints, priors
from jaxmap.base.names import look_up
from jaxmap.compiler.graphs import primitives
from jaxmap.compiler.tracing import Graph, trace
from jaxmap.constraints import Constraint
from jaxmap.numpyro_models.adapters import Angle, Transformed
from jaxmap.numpyro_models.program import Program
from jaxmap.numpyro_models.sites import (
    SIDES,
    Site,
    base_of,
    end_of,
    extreme_of,
    is_circular,
    support_of,
)

_ONLY_COPY = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}


class Reader:
    """Reads supports and priors off the sites, as numbers or as functions of each problem's data."""

    def __init__(self, program: Program, start: dict[str, Any], data: dict[str, Any]) -> None:
        self.program, self.start, self.data = program, start, data

    def _graph(self, name: str, pick: Callable[[Site], Any]) -> tuple[Graph, list[str]]:
        """Of what `pick` finds in a site, and the parameters on which that depends."""

        def function(_: Any, entries: Any) -> Any:
            return pick(self.program.sites({n: entries[f" {n}"] for n in self.start}, entries)[name])

        graph = trace(function, None, self.data | {f" {n}": value for n, value in self.start.items()}).graph
        return graph, [entry[1:] for entry in graph.reads if entry.startswith(" ")]

    def value(self, name: str, pick: Callable[[Site], Any]) -> Any:
        """What `pick` finds in a site, or `None` if that depends on another parameter.

        It is a function of the data even if it reads none, since it may use a length.
        """
        if self._graph(name, pick)[1]:
            return None
        return lambda params, data: pick(self.program.sites(self.start if params is None else params, data)[name])

    def narrowed(self, supports: dict[str, Constraint], name: str, site: Site) -> dict[str, Constraint]:
        """If a parameter is itself an end of this observed site's support, the observations are a bound for it."""
        for side in filter(functools.partial(hasattr, support_of(site)), SIDES):
            graph, moving = self._graph(name, functools.partial(end_of, side))
            if len(moving) != 1 or not primitives(graph.jaxpr) <= _ONLY_COPY or np.ndim(self.start[moving[0]]):
                continue
            own, extreme = supports[moving[0]], self.value(name, functools.partial(extreme_of, side))
            if extreme is not None and type(own) in (Constraint, constraints.Interval):
                low, high = own.stated_bounds()
                ends = (low, _tighter(jnp.minimum, high, extreme)), (_tighter(jnp.maximum, low, extreme), high)
                supports = supports | {moving[0]: constraints.interval(*ends[SIDES.index(side)])}
        return supports

    def constraint(self, name: str, site: Site) -> Constraint:
        from numpyro.distributions import biject_to
        from numpyro.distributions import constraints as theirs

        support = support_of(site)
        known = {
            type(theirs.real): constraints.real,
            type(theirs.simplex): constraints.simplex,
            type(theirs.ordered_vector): constraints.ordered,
            type(theirs.positive_definite): constraints.positive_definite,
        }
        if type(support) in known:
            return known[type(support)]
        if is_circular(support):
            return Angle()
        if any(support is plain for plain in (theirs.positive, theirs.nonnegative, theirs.unit_interval)):
            return constraints.interval(*(getattr(support, side, None) for side in SIDES))
        ends = {side: self.value(name, functools.partial(end_of, side)) for side in SIDES if hasattr(support, side)}
        if any(end is None for end in ends.values()):
            raise ValueError(
                f"The support of {name!r} depends on another parameter. Sample it on a fixed range, and rescale."
            )
        if ends:
            return constraints.interval(ends.get("lower_bound"), ends.get("upper_bound"))
        return Transformed(repr(support), biject_to(support))

    def kinked_prior(self, name: str, site: Site) -> priors.Laplace | None:
        from numpyro.distributions import Laplace

        if site["type"] != "sample" or type(base_of(site["fn"])) is not Laplace or site["scale"] is not None:
            return None
        loc, scale = (self.value(name, lambda site, a=a: getattr(base_of(site["fn"]), a)) for a in ("loc", "scale"))  # type: ignore[misc]
        return None if loc is None or scale is None else priors.Laplace(loc, scale)


def _tighter(pick: Callable[[Array, Array], Array], end: Any, other: Any) -> Any:
    return other if end is None else lambda params, data: pick(look_up(end, params, data), other(params, data))
