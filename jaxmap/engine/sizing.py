"""How many problems run side by side, and how many make a chunk. Both follow from the model, not from the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxmap.engine.lanewise import Tile
from jaxmap.graphs import equations, is_graph, variables
from jaxmap.objective.tracing import Traced


@dataclass(frozen=True)
class Sizes:
    """Powers of two, so that each divides the next."""

    hessian_lanes: int
    lanes: int
    capacity: int
    on_cpu: bool
    long_axis: float = math.inf

    @property
    def tile(self) -> Tile:
        return Tile(self.lanes, self.on_cpu, self.long_axis)

    @property
    def hessian_tile(self) -> Tile:
        return Tile(self.hessian_lanes, self.on_cpu, self.long_axis)

    def narrowed(self) -> "Sizes":
        """For a few problems."""
        lanes = 1 if self.on_cpu else min(self.hessian_lanes, 1024)
        return Sizes(lanes, lanes, min(self.capacity, 256 if self.on_cpu else 4096), self.on_cpu, self.long_axis)

    def halved(self) -> "Sizes":
        hessian_lanes, lanes, capacity = (max(1, n // 2) for n in (self.hessian_lanes, self.lanes, self.capacity))
        return Sizes(hessian_lanes, lanes, capacity, self.on_cpu, self.long_axis)


def _power_of_two(target: float, least: int, most: int) -> int:
    return max(least, min(most, 2 ** math.floor(math.log2(max(target, 1)))))


def choose_sizes(functions: Sequence[Traced], size: int, own_elements: int, count: int | None, device: Any) -> Sizes:
    """`size` counts the parameters and `own_elements` each problem's data. `count` is `None` for a lone problem."""
    on_cpu = device.platform == "cpu"
    if count is None:
        return Sizes(1, 1, 1, on_cpu)
    steps = [equation for function in functions for equation in equations(function.graph.jaxpr)]
    if any(equation.primitive.name == "pure_callback" for equation in steps):
        return Sizes(
            1, 1, 16, on_cpu
        )  # outside code runs one problem at a time, so an idle lane would cost a real call
    widest = max([size] + [_moving_elements(function) for function in functions])
    stored = own_elements + 4 * size**2 + 16
    if not on_cpu:
        # Lanes fill the card, within a quarter of its memory. Small batches get one of a few smaller sizes.
        elements = (device.memory_stats() or {}).get("bytes_limit", 2**33) / 8 / 4
        most = 16 ** math.ceil(math.log(max(count, 4096), 16))
        lanes = _power_of_two(elements / (32 * widest * (1 + size) + 8 * stored), 1, min(most, 2**17))
        return Sizes(lanes, lanes, min(most, 4 * lanes), on_cpu)
    capacity = _power_of_two(2**20 / stored, 1, 4096)
    # A loop over time pays its overhead at every row, which only many lanes make up for.
    sequential = any(equation.primitive.name in ("scan", "while") for equation in steps)
    budget = 2**15 if sequential else 2**13
    lanes = _power_of_two(min(budget / widest, 2**15 / max(own_elements, size**2)), 1, min(capacity, 128))
    hessian_lanes = _power_of_two(4 * budget / (widest * size), 1, lanes)
    lanes = lanes if lanes >= 8 else 1
    hessian_lanes = min(lanes, max(hessian_lanes, 32))
    import os

    lanes, hessian_lanes = int(os.environ.get("L", lanes)), int(os.environ.get("HL", hessian_lanes))
    # A chunk of a costly model is short, so that progress shows and Ctrl-C is heard.
    cost = size * sum(_operations(function.graph.jaxpr) for function in functions)
    return Sizes(
        hessian_lanes,
        lanes,
        _power_of_two(2**28 / max(cost, 1), min(capacity, 2 * lanes), capacity),
        on_cpu,
        math.inf if sequential else int(os.environ.get("LA", 96)),
    )


def _operations(graph: Any) -> int:
    """Roughly how many elements one evaluation computes. A `while` loop is taken to run 100 times."""
    total = 0
    for equation in graph.eqns:
        inner = sum(_operations(value) for value in equation.params.values() if is_graph(value))
        repeats = 100 if equation.primitive.name == "while" else equation.params.get("length", 1)
        total += inner * repeats + sum(getattr(var.aval, "size", 0) for var in equation.outvars)
    return total


def _moving_elements(function: Traced) -> int:
    """The size of the largest array that depends on the parameters."""
    jaxpr = function.graph.jaxpr
    moving, largest = set(jaxpr.invars[: len(jaxpr.invars) - len(function.graph.reads)]), 1
    for equation in jaxpr.eqns:
        if not moving.isdisjoint(variables(equation.invars)):
            moving.update(equation.outvars)
            largest = max([largest] + [var.aval.size for var in equation.outvars])
    return largest
