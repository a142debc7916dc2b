"""Where a model's parameters may lie, and where their prior has a kink."""

from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap import constraints, priors
from jaxmap.compiler.runtime import precision
from jaxmap.constraints import Constraint, Interval
from jaxmap.model import Model
from jaxmap.names import by_leaf, is_reference, look_up, look_up_variable, named_leaves
from jaxmap.objective.coordinates import Coordinates, Layout, Limits, flatten


class Support:
    """Where each parameter may lie: the model's constraints, narrowed by the supports of its priors."""

    def __init__(self, model: Model, layout: Layout, fixed: Collection[str] = (), jacobian: bool = False) -> None:
        self.layout, self.fixed, self.jacobian = layout, tuple(fixed), jacobian
        self.priors = model.priors(layout.example(np.dtype("float32")))
        declared = by_leaf(model.constraints, layout.shapes, "constraints")
        self.constraints: dict[str, list[Constraint]] = {}
        self.maps: dict[str, Constraint] = {}
        for name, shape in layout.leaves:
            given = [declared.get(name, constraints.real), self.priors.get(name, priors.Prior()).support]
            joint = {c for c in given if c != constraints.real and not isinstance(c, Interval)}
            if len({type(c) for c in joint}) > 1 or (joint and self._kink(name)):
                raise ValueError(f"The prior of {name!r} does not go with its constraint, {given[0]!r}. Change one.")
            self.constraints[name], self.maps[name] = given, next(iter(joint), constraints.real)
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
        capped = any(c.ends()[1] is not None for name in free for c in self.constraints[name])
        return Coordinates(self.layout, maps, bounded, capped, bool(self.kinked))

    def ends(self, name: str, data: Any) -> tuple[Array, Array]:
        """The lowest and the highest value of each element of a parameter."""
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
            z = np.asarray(self.maps[name].to_box(jnp.asarray(value)))
            lower, upper = map(np.asarray, self.maps[name].bounds(value.shape, *self.ends(name, shared)))
        return bool(np.all((z >= lower) & (z <= upper)))

    def _spread(self, name: str, argument: Any, data: Any) -> Array:
        value, shape = look_up(argument, None, data), self.layout.shapes[name]
        try:
            return jnp.broadcast_to(value, shape)
        except ValueError:
            raise ValueError(
                f"A bound or prior of {name!r} has shape {value.shape}, but {name!r} has {shape}."
            ) from None

    def limits(self, params: Any, data: Any) -> Limits:
        parts: list[list[Array]] = []
        for name, shape in self.layout.leaves:
            if name not in self.fixed:
                constraint, kink = self.maps[name], self._kink(name)
                weight = 1 / self._spread(name, look_up_variable(kink.scale, None, data), data) if kink else 0.0
                centre = self._spread(name, kink.loc, data) if kink else 0.0
                bounds = constraint.open_bounds if self.jacobian else constraint.bounds
                values = (*bounds(shape, *self.ends(name, data)), weight, centre)
                parts.append([jnp.broadcast_to(jnp.asarray(v, float), constraint.box_shape(shape)) for v in values])
        return Limits(*map(flatten, zip(*parts, strict=True)))

    def smooth_log_prior(self, model: Model) -> Callable[[Any, Any], Array]:
        """The log prior without the terms that `limits` describes."""
        if not self.kinked:
            return model.total_log_prior

        def log_prior(params: Any, data: Any) -> Array:
            leaves = named_leaves(params) | {
                n: self._spread(n, self.priors[n].arguments()["loc"], data) for n in self.kinked
            }
            return sum((p.log_density(leaves[name], params, data) for name, p in self.priors.items()), jnp.zeros(()))

        return log_prior
