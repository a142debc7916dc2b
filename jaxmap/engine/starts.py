"""Where each problem begins: the model's `init`, overridden by the options `init`, `starts` and `fixed`."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtri

from jaxmap.base.names import by_leaf, named_leaves
from jaxmap.base.types import Device, Params
from jaxmap.data.batch import Batch, Form
from jaxmap.data.entries import as_numbers
from jaxmap.engine.evaluator import Evaluator
from jaxmap.engine.spreading import Spreader, design
from jaxmap.objective.coordinates import Layout
from jaxmap.objective.support import Support
from jaxmap.options import Options


@dataclass(frozen=True)
class Start:
    """Values of leaves and elements, shared or leading with the problem axes, and a function of data for the rest."""

    values: dict[str, np.ndarray]
    function: Any
    jitter: np.ndarray | None = None  # standard normal draws, for the coordinates that cannot be spread
    shares: np.ndarray | None = None  # for each element, as `spreading` describes

    def split(self, layout: Layout) -> tuple["Start", dict[str, np.ndarray]]:
        """The start without the values that each problem has of its own, and those values."""
        own = {name: value for name, value in self.values.items() if value.shape != layout.shape_of(name)}
        return replace(self, values={name: value for name, value in self.values.items() if name not in own}), own


def find_layout(init: Any, form: Form) -> Layout:
    if callable(init):
        layout = Layout.of(Evaluator(lambda _, data: init(data), None, form).outputs)
    else:
        layout = Layout.of(
            jax.tree.map_with_path(lambda path, v: _numbers(f"init{jax.tree_util.keystr(path)}", v), init)
        )
    if not layout.size:
        raise ValueError('init holds no parameters. Give starting values, such as init={"a": 1.0}.')
    return layout


def plan_starts(init: Any, options: Options, support: Support, batch: Batch) -> list[Start]:
    layout = support.layout
    fixed = _values("fixed", options.fixed, support, batch)

    def start(role: str, given: Any) -> Start:
        if callable(given):
            return Start(fixed, given)
        values = _values(role, given, support, batch) | fixed
        if not callable(init):
            rest = {name: value for name, value in named_leaves(init).items() if name not in values}
            values |= _values("init", rest, support, batch)
        return Start(values, init if layout.shapes.keys() - values.keys() else None)

    if not isinstance(options.starts, int | np.integer):
        return [start(f"starts[{index}]", given) for index, given in enumerate(options.starts)]
    first = start("init", options.init)
    if options.starts == 1:
        return [first]
    # Every problem gets the same design, so that its answer does not depend on its place in the batch.
    others = [
        replace(first, jitter=_jitter(support, shares), shares=shares)
        for shares in design(int(options.starts) - 1, layout.size, options.seed)
    ]
    return [replace(first, jitter=np.zeros(support.coordinates().size)), *others]


def _jitter(support: Support, shares: np.ndarray) -> np.ndarray:
    parts = []
    for (name, shape), own in zip(support.layout.leaves, support.layout.split(shares), strict=True):
        if name not in support.dropped:
            draws = np.resize(ndtri(own), support.maps[name].box_shape(shape))
            parts.append(np.where(support.is_covered(name), 0, draws).ravel())
    return np.concatenate(parts)


def given_values(role: str, given: Any, layout: Layout) -> dict[str, Any]:
    """By the names of leaves and elements, from a pytree like `init` or a dict that names some of the parameters."""
    named = _dotted(given) if isinstance(given, Mapping) else {}
    elements = {name: value for name, value in named.items() if layout.element(name)}
    if not elements:
        return _given_leaves(role, given, layout)
    leaves = by_leaf({name: value for name, value in named.items() if name not in elements}, layout.shapes, role)
    return leaves | {name: value for name, value in elements.items() if value is not None}


def _dotted(given: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in given.items():
        named |= _dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return named


def _given_leaves(role: str, given: Any, layout: Layout) -> dict[str, Any]:
    named = given is None or isinstance(given, Mapping)
    if not (named and jax.tree_util.treedef_is_leaf(layout.tree)):
        with contextlib.suppress(ValueError):
            return dict(zip(layout.shapes, layout.tree.flatten_up_to(given), strict=True))
    if not named:
        raise ValueError(f"{role} must be shaped like the model's init, or be a dict of some of {list(layout.shapes)}.")
    return by_leaf(given, layout.shapes, role)


def _numbers(role: str, value: Any) -> np.ndarray:
    array = as_numbers(value)
    if array is None:
        raise TypeError(f"{role} is {value!r}, but it must be a real number or an array of them.")
    return array


def _values(role: str, given: Any, support: Support, batch: Batch) -> dict[str, np.ndarray]:
    """Checked values. One that belongs to a single problem may be bad, and then costs only that problem."""
    values = {}
    for name, value in given_values(role, given, support.layout).items():
        array, shape, label = _numbers(f"{role}[{name!r}]", value), support.layout.shape_of(name), f"{role}[{name!r}]"
        if array.shape in (shape, ()):
            array = np.broadcast_to(array.astype(float), shape)
            if not np.isfinite(array).all():
                raise ValueError(f"{label} is not finite: {value!r}. Give a finite value.")
            if not support.allows(name, array, batch.shared):
                raise ValueError(f"{label} is {value!r}, which lies outside {support.describe(name)}. Move it inside.")
        elif array.shape != batch.shape + shape:
            each = f", or {batch.shape + shape} for a value per problem" if batch.shape else ""
            raise ValueError(f"{label} has shape {array.shape}, but it needs shape {shape}{each}.")
        values[name] = array
    return values


class StartReader:
    """One start's flattened parameters, for problems of one part."""

    def __init__(self, start: Start, layout: Layout, form: Form, spreader: Spreader | None) -> None:
        self.start, self.layout, self.spreader = start, layout, None if start.shares is None else spreader
        self.evaluator = start.function and Evaluator(lambda _, data: start.function(data), None, form)
        if self.evaluator and Layout.of(self.evaluator.outputs) != layout:
            found = Layout.of(self.evaluator.outputs).shapes
            raise ValueError(f"init gives the shapes {found}, but every problem needs the same ones, {layout.shapes}.")

    @property
    def evaluators(self) -> list[Evaluator]:
        return list(filter(None, [self.evaluator, self.spreader.evaluator if self.spreader else None]))

    def __call__(
        self, own: dict[str, np.ndarray], data: dict[str, np.ndarray], count: int, device: Device
    ) -> np.ndarray:
        points = self._given(own, data, count, device)
        if self.spreader is None or self.start.shares is None:
            return points
        return self.spreader(self.start.shares, points, data, device)

    def _given(self, own: dict[str, np.ndarray], data: dict[str, np.ndarray], count: int, device: Device) -> np.ndarray:
        derived = named_leaves(self.evaluator(None, data, count, device)) if self.evaluator else {}
        points = self.layout.assemble(derived | self.start.values | own, (count,), np)
        return points if points.dtype.kind == "f" else points.astype(float)


def traced_start(
    init: Any, options: Options, evaluate: Callable[[Any], Params]
) -> tuple[Layout, dict[str, Any], Array]:
    """For `mode`, whose values may be traced: the layout, what is fixed, and the flattened start.

    `evaluate` gives the value of a function of the data.
    """
    own, given = (evaluate(each) if callable(each) else each for each in (init, options.init))
    layout = Layout.of(own)
    fixed = given_values("fixed", options.fixed, layout)
    values = named_leaves(own) | given_values("init", given, layout) | fixed
    return layout, fixed, layout.assemble({name: jnp.asarray(value, float) for name, value in values.items()}, (), jnp)
