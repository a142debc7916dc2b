"""How many problems run side by side, and how many make a chunk. On a CPU both follow from the model alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxmap.compiler.analysis import moving_variables
from jaxmap.compiler.graphs import inner_graphs, primitives
from jaxmap.compiler.tiles import Tile
from jaxmap.compiler.tracing import Traced

_LONG_AXIS = 96
FEWEST_LANES = 32  # LLVM unrolls a shorter loop, and then fails to vectorise it


@dataclass(frozen=True)
class Sizes:
    """Powers of two, so that each divides the next."""

    hessian_lanes: int
    lanes: int
    capacity: int
    on_cpu: bool
    long_axis: float = math.inf
    plain: bool = False  # the route by which the lanes are mapped and compiled

    @property
    def tile(self) -> Tile:
        return Tile(self.lanes, self.on_cpu, self.long_axis, self.plain)

    @property
    def hessian_tile(self) -> Tile:
        return replace(self.tile, lanes=self.hessian_lanes)

    def at_most(self, lanes: int, capacity: int) -> "Sizes":
        lanes, capacity = max(1, min(lanes, self.lanes)), max(1, min(capacity, self.capacity))
        return replace(self, hessian_lanes=min(lanes, self.hessian_lanes), lanes=lanes, capacity=capacity)

    def narrowed(self) -> "Sizes":
        """For a few problems."""
        return self.at_most(1, 256) if self.on_cpu else self.at_most(256, 1024)

    def halved(self) -> "Sizes":
        return replace(self.at_most(self.lanes // 2, self.capacity // 2), hessian_lanes=max(1, self.hessian_lanes // 2))


def _power_of_two(target: float, least: int, most: int) -> int:
    return min(most, max(least, 2 ** math.floor(math.log2(max(target, 1)))))


def choose_sizes(functions: Sequence[Traced], size: int, own_elements: int, count: int | None, device: Any) -> Sizes:
    """`size` counts the parameters and `own_elements` each problem's data. `count` is `None` for a lone problem."""
    sizes = _sizes(functions, size, own_elements, count, device)
    return replace(sizes, plain=any(function.graph.plain for function in functions))


def _sizes(functions: Sequence[Traced], size: int, own_elements: int, count: int | None, device: Any) -> Sizes:
    on_cpu = device.platform == "cpu"
    if count is None:
        return Sizes(1, 1, 1, on_cpu)
    used = {name for function in functions for name in primitives(function.graph.jaxpr)}
    if "pure_callback" in used:  # outside code runs one problem at a time, so an idle lane would cost a real call
        return Sizes(1, 1, 16, on_cpu)
    widest = max([size] + [_moving_elements(function) for function in functions])
    stored, sequential = own_elements + 4 * size**2 + 16, not used.isdisjoint({"scan", "while"})
    # A problem's own design matrix is multiplied where it lies, since moving its lanes costs as much as the product.
    design = "dot_general" in used and own_elements >= 4 * widest
    long_axis = math.inf if sequential else 32 if design else _LONG_AXIS
    if not on_cpu:
        # Lanes fill the card, within a quarter of its memory. A small batch gets one of a few smaller sizes.
        elements = (device.memory_stats() or {}).get("bytes_limit", 2**33) / 8 / 4
        most = 8 ** math.ceil(math.log2(max(count / 4, min(count, 2**15), 512)) / 3)
        capacity = _power_of_two(min(2**25, elements / 64) / (own_elements + size**2 + 16), 1, min(most, 2**18))
        lanes = _power_of_two(
            elements / (32 * widest * (1 + size)),
            1,
            min(max(capacity // (2 if sequential else 4), 2**12), capacity, 2**15),
        )
        return Sizes(lanes, lanes, capacity, on_cpu, long_axis)

    # Lanes stay in cache. A loop over time pays its overhead at every row, which only many lanes make up for.
    capacity, budget = _power_of_two(2**20 / stored, 1, 4096), 2**15 if sequential else 2**13
    room = min(budget / widest, 2**15 / max(own_elements, size**2))
    lanes = _power_of_two(room, FEWEST_LANES, min(capacity, 128)) if room >= (1 if sequential else 8) else 1
    hessian_lanes = _power_of_two(4 * budget / (widest * size), FEWEST_LANES, lanes)
    # A chunk of a costly model is short, so that progress shows and Ctrl-C is heard.
    cost = size * sum(_operations(function.graph.jaxpr) for function in functions)
    return Sizes(hessian_lanes, lanes, _power_of_two(2**29 / max(cost, 1), 2 * lanes, capacity), on_cpu, long_axis)


def _operations(graph: Any) -> int:
    """Roughly how many elements one evaluation computes. A `while` loop is taken to run 100 times."""
    total = 0
    for equation in graph.eqns:
        inner = sum(map(_operations, inner_graphs(equation)))
        repeats = 100 if equation.primitive.name == "while" else equation.params.get("length", 1)
        total += inner * repeats + sum(getattr(var.aval, "size", 0) for var in equation.outvars)
    return total


def _moving_elements(function: Traced) -> int:
    """The size of the largest array that depends on the parameters."""
    moving = moving_variables(function.graph.jaxpr, function.graph.parameters)
    return max([1] + [getattr(var.aval, "size", 0) for var in moving])
