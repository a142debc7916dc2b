"""How many problems run side by side, and how many make a chunk. Both follow from the model, not from the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxmap.graphs import equations, variables
from jaxmap.objective.tracing import Traced


@dataclass(frozen=True)
class Sizes:
    """Powers of two, so that each divides the next."""

    hessian_lanes: int
    lanes: int
    capacity: int
    on_cpu: bool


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
    return Sizes(hessian_lanes, lanes, capacity, on_cpu)


def _moving_elements(function: Traced) -> int:
    """The size of the largest array that depends on the parameters."""
    jaxpr = function.graph.jaxpr
    moving, largest = set(jaxpr.invars[: len(jaxpr.invars) - len(function.graph.reads)]), 1
    for equation in jaxpr.eqns:
        if not moving.isdisjoint(variables(equation.invars)):
            moving.update(equation.outvars)
            largest = max([largest] + [var.aval.size for var in equation.outvars])
    return largest
