"""A model, traced for data of given shapes, in the form that compiled programs take as an argument."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax

from jaxmap import likelihoods
from jaxmap.compiler.graphs import primitives
from jaxmap.compiler.properties import entries_that_hide_nan, is_quadratic
from jaxmap.compiler.tracing import Traced
from jaxmap.model import Model
from jaxmap.objective.coordinates import Coordinates, Layout
from jaxmap.objective.support import Support

Tracer = Callable[[Callable[[Any, Any], Any]], Traced]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Posterior:
    """Functions of `(params, data)`. Two posteriors with the same tree structure share compiled programs."""

    log_likelihood: Traced
    log_prior: Traced  # without the kinks of Laplace priors
    limits: Traced | None  # if there are bounds or kinks
    fisher: Traced | None  # if the likelihood knows its Fisher information
    misfit: Traced | None  # if the noise is estimated
    update: Traced | None  # one step of EM
    coordinates: Coordinates = field(metadata={"static": True})
    jacobian: bool = field(metadata={"static": True})
    least_squares: bool = field(metadata={"static": True})

    @property
    def functions(self) -> list[Traced]:
        return [
            f for f in (self.log_likelihood, self.log_prior, self.limits, self.fisher, self.misfit, self.update) if f
        ]

    @property
    def reads(self) -> set[str]:
        return {name for function in self.functions for name in function.graph.reads}

    @property
    def primitives(self) -> set[str]:
        return primitives(self.log_likelihood.graph.jaxpr) | primitives(self.log_prior.graph.jaxpr)

    @property
    def orders(self) -> int:
        """How many derivatives JAX can take, up to two."""
        return min(self.log_likelihood.graph.orders, self.log_prior.graph.orders)

    @property
    def numerical(self) -> bool:
        """Whether the Hessian, if not the gradient too, must come from differences."""
        return self.orders < 2

    @property
    def has_forward_mode(self) -> bool:
        return self.log_likelihood.graph.has_forward_mode and self.log_prior.graph.has_forward_mode

    @property
    def quadratic(self) -> bool:
        """Whether the smooth part is known to be quadratic in the box coordinates, as in a linear-Gaussian model."""
        linear = self.coordinates.is_identity and not self.jacobian
        return linear and is_quadratic(self.log_likelihood.graph) and is_quadratic(self.log_prior.graph)

    @functools.cached_property
    def hide_nan(self) -> list[str]:
        return sorted(entries_that_hide_nan(self.log_likelihood.graph) | entries_that_hide_nan(self.log_prior.graph))


def trace_posterior(model: Model, support: Support, update: Callable[..., Any] | None, trace: Tracer) -> Posterior:
    coordinates, family = support.coordinates(), model.log_likelihood
    estimated = isinstance(family, likelihoods.Normal) and family.scale is None
    return Posterior(
        log_likelihood=trace(model.total_log_likelihood),
        log_prior=trace(support.smooth_log_prior(model)),
        limits=trace(support.limits) if coordinates.bounded or coordinates.kinked else None,
        fisher=trace(family.fisher) if isinstance(family, likelihoods.Likelihood) else None,
        misfit=trace(family.misfit) if isinstance(family, likelihoods.Normal) and estimated else None,
        update=trace(_like_params(update)) if update else None,
        coordinates=coordinates,
        jacobian=support.jacobian and coordinates.bounded,
        least_squares=isinstance(family, likelihoods.Normal),
    )


def _like_params(update: Callable[..., Any]) -> Callable[..., Any]:
    def checked(params: Any, data: Any) -> Any:
        updated = update(params, data)
        if Layout.of(updated) != Layout.of(params):
            raise ValueError(
                f"m_step returned {Layout.of(updated).shapes}, but the parameters are {Layout.of(params).shapes}."
            )
        return updated

    return checked
