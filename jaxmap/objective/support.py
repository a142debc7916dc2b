"""Where a model's parameters may lie, and where their prior has a kink."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap import constraints, priors
from jaxmap.compiler.runtime import precision
from jaxmap.constraints import BUILT_IN, Constraint, Interval, Ordered, Simplex
from jaxmap.model import Model
from jaxmap.names import by_leaf, is_reference, look_up, look_up_variable, named_leaves
from jaxmap.objective.coordinates import Coordinates, Layout, Limits, flatten
from jaxmap.overrides import inherits

_DENSITY = "logpdf", "log_density"  # the methods that decide a prior


class Support:
    """Where each parameter may lie: the model's constraints, narrowed by the supports of its priors."""

    def __init__(self, model: Model, layout: Layout, fixed: Collection[str] = (), jacobian: bool = False) -> None:
        self.layout, self.fixed, self.jacobian = layout, tuple(fixed), jacobian
        self.priors = model.priors(layout.example(np.dtype("float32")))
        self.start_priors = model.start_priors(layout.example(np.dtype("float32")))
        declared = by_leaf(model.constraints, layout.shapes, "constraints")
        self.constraints: dict[str, list[Constraint]] = {}
        self.maps: dict[str, Constraint] = {}
        for name, shape in layout.leaves:
            given = [declared.get(name, constraints.real), self.priors.get(name, priors.Prior()).support]
            joint = {c for c in given if c != constraints.real and type(c) is not Interval}
            if len({type(c) for c in joint}) > 1 or (joint and self._kink(name)):
                raise ValueError(f"The prior of {name!r} does not go with its constraint, {given[0]!r}. Change one.")
            self.constraints[name], self.maps[name] = given, next(iter(joint), constraints.real)
            own = self.maps[name]
            if inherits(own, Constraint, ["to_box"]) and not inherits(own, Constraint, ["to_value"]):
                raise TypeError(f"The constraint {own!r} of {name!r} has its own to_value, so it needs its own to_box.")
            try:
                self.maps[name].box_shape(shape)
            except ValueError as error:
                raise ValueError(f"Parameter {name!r}: {error}. Change its init.") from None

    def _kink(self, name: str) -> priors.Laplace | None:
        prior = self.priors.get(name)
        return prior if isinstance(prior, priors.Laplace) and name not in self.fixed else None

    @property
    def kinked(self) -> list[str]:
        return [name for name in self.maps if self._kink(name)]

    def coordinates(self) -> Coordinates:
        free = [name for name in self.maps if name not in self.fixed]
        bounded = any(map(self.is_constrained, free))
        maps = tuple(self.maps[name] if name in free else None for name in self.maps)
        capped = self.has_own_maps or any(c.ends()[1] is not None for name in free for c in self.constraints[name])
        return Coordinates(self.layout, maps, bounded, capped, bool(self.kinked))

    @property
    def has_own_maps(self) -> bool:
        return any(type(constraint) not in BUILT_IN for constraint in self.maps.values())

    def own_maps(self, params: Any, data: Any) -> Any:
        """All that those constraints compute, which may change between two fits."""
        outputs = []
        for name, value in named_leaves(params).items():
            if type(own := self.maps[name]) not in BUILT_IN:
                z = own.to_box(value)
                flags = own.redundant(z), own.folded(z, z), own.at_bound(z > 0)
                outputs.append((own.to_value(z), own.log_jacobian(z, z), flags))
        return outputs

    def is_spread(self, name: str) -> bool:
        """Whether `starts=n` may have a range or a prior over which to spread a parameter."""
        joint = self.maps[name]
        elementwise = inherits(joint, Constraint, ["to_value"]) or isinstance(joint, Ordered | Simplex)
        return name not in self.fixed and elementwise and bool(np.any(self.is_covered(name)))

    def is_covered(self, name: str) -> Any:
        """Which of its elements are spread, and so need no jitter. An end that depends on the data counts as finite."""
        joint, shape, prior = self.maps[name], self.layout.shapes[name], self.start_priors.get(name)
        if isinstance(joint, Simplex):
            return True
        if not inherits(joint, Constraint, ["to_value"]) and not isinstance(joint, Ordered):
            return False
        if prior is not None and not inherits(prior, priors.Prior, ["marginal"]):
            return True
        named = [end for constraint in self.constraints[name] for end in constraint.ends()]
        low, high = (
            functools.reduce(pick, [0.0 if is_reference(end) else end for end in ends if end is not None], infinity)
            for pick, ends, infinity in ((np.maximum, named[::2], -np.inf), (np.minimum, named[1::2], np.inf))
        )
        with precision(np.dtype("float64")):
            low, high = joint.value_ends(shape, low, high)
        return np.isfinite(low) & np.isfinite(high)

    def ends(self, name: str, data: Any) -> tuple[Array, Array]:
        """The lowest and the highest value of each element of a parameter."""
        low, high = self.maps[name].value_ends(self.layout.shapes[name], *self._stated_ends(name, data))
        return self._spread(name, low, data), self._spread(name, high, data)

    def _stated_ends(self, name: str, data: Any) -> tuple[Array, Array]:
        low, high = jnp.array(-jnp.inf), jnp.array(jnp.inf)
        for lowest, highest in (constraint.ends() for constraint in self.constraints[name]):
            low = low if lowest is None else jnp.maximum(low, self._spread(name, lowest, data))
            high = high if highest is None else jnp.minimum(high, self._spread(name, highest, data))
        return self._spread(name, low, data), self._spread(name, high, data)

    def is_settled_by(self, name: str, entries: Collection[str]) -> bool:
        """Whether these entries of `data` are enough to tell a parameter's bounds."""
        ends = (end for constraint in self.constraints[name] for end in constraint.ends())
        return all(end in entries for end in ends if is_reference(end))

    def is_constrained(self, name: str) -> bool:
        return any(constraint != constraints.real for constraint in self.constraints[name])

    def describe(self, name: str) -> str:
        return " and ".join(repr(c) for c in self.constraints[name] if c != constraints.real)

    def allows(self, name: str, value: np.ndarray, shared: dict[str, Any]) -> bool:
        """Whether a value lies inside, as far as the shared entries can tell."""
        if not self.is_constrained(name) or not self.is_settled_by(name, shared):
            return True
        with precision(np.dtype("float64")):
            return bool(self._holds(name, jnp.asarray(value), shared))

    def _holds(self, name: str, value: Array, data: Any) -> Array:
        z = self.maps[name].to_box(value)
        lower, upper = self.maps[name].bounds(value.shape, *self._stated_ends(name, data))
        return jnp.all((z >= lower) & (z <= upper))

    def holds_fixed(self, params: Any, data: Any) -> Array:
        leaves = named_leaves(params)
        return jnp.all(jnp.stack([self._holds(n, leaves[n], data) for n in self.fixed if self.is_constrained(n)]))

    def _spread(self, name: str, argument: Any, data: Any) -> Array:
        value, shape = look_up(argument, None, data), self.layout.shapes[name]
        try:
            return jnp.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(
                f"A bound or prior of {name!r} has shape {value.shape}, but {name!r} has {shape}."
            ) from None

    def limits(self, params: Any, data: Any) -> dict[bool, Limits]:
        """By `jacobian`, since the evidence may want unconstrained space after the model has changed."""
        return {jacobian: self._limits(data, jacobian) for jacobian in (False, True)}

    def _limits(self, data: Any, jacobian: bool) -> Limits:
        parts: list[list[Array]] = []
        for name, shape in self.layout.leaves:
            if name not in self.fixed:
                constraint, kink = self.maps[name], self._kink(name)
                weight = self._kink_weight(name, kink, data) if kink else 0.0
                centre = self._spread(name, kink.loc, data) if kink else 0.0
                bounds = constraint.open_bounds if jacobian else constraint.bounds
                values = (*bounds(shape, *self._stated_ends(name, data)), weight, centre)
                parts.append([jnp.broadcast_to(jnp.asarray(v, float), constraint.box_shape(shape)) for v in values])
        return Limits(*map(flatten, zip(*parts, strict=True)))

    def _kink_weight(self, name: str, prior: priors.Laplace, data: Any) -> Array:
        """Half the jump in the slope at `loc`. That of a subclass is measured, and its smooth part cancels out."""
        scale = self._spread(name, look_up_variable(prior.scale, None, data), data)
        if inherits(prior, priors.Laplace, _DENSITY):
            return 1 / scale
        centre, slope = self._spread(name, prior.loc, data), jax.grad(lambda x: prior.log_density(x, None, data))
        return (slope(_beside(centre, -1)) - slope(_beside(centre, 1))) / 2

    def smooth_log_prior(self, model: Model) -> Callable[[Any, Any], Array]:
        """The log prior without the terms that `limits` describes."""
        if not self.kinked:
            return model.total_log_prior

        def term(name: str, x: Array, params: Any, data: Any) -> Array:
            prior, kink = self.priors[name], self._kink(name)
            if kink is None:
                return prior.log_density(x, params, data)
            centre = self._spread(name, kink.loc, data)
            if inherits(prior, priors.Laplace, _DENSITY):
                return prior.log_density(centre, params, data)
            x = x + jnp.where(x == centre, _beside(centre, 1) - centre, 0)  # so that both kinks show the same side
            return prior.log_density(x, params, data) + jnp.sum(
                self._kink_weight(name, kink, data) * jnp.abs(x - centre)
            )

        def log_prior(params: Any, data: Any) -> Array:
            leaves = named_leaves(params)
            return sum((term(name, leaves[name], params, data) for name in self.priors), jnp.zeros(()))

        return log_prior


def _beside(centre: Array, side: int) -> Array:
    """A rounding error away."""
    limits = jnp.finfo(centre.dtype)
    return centre + side * (2 * limits.eps * jnp.abs(centre) + limits.tiny**0.25)
