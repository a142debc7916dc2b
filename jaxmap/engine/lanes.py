"""Loops over the first `count` problems of a chunk, a few at a time, inside one compiled program.

A chunk's arrays have a fixed length and `count` is a run-time value, so a new batch size compiles nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmap.solvers.linalg import choose


def _take(tree: Any, ids: Array) -> Any:
    return jax.tree.map(lambda a: a.at[ids].get(mode="promise_in_bounds"), tree)


def _across(function: Callable[..., Any], lanes: int) -> Callable[..., Any]:
    """`function` over the leading axis. One lane is not mapped, so that its loops and branches stay real ones."""
    if lanes > 1:
        return jax.vmap(function)
    return lambda *trees: jax.tree.map(lambda a: a[None], function(*jax.tree.map(lambda a: a[0], trees)))


def _blank(shapes: Any, inputs: Any) -> Any:
    capacity = len(jax.tree.leaves(inputs)[0])
    return jax.tree.map(lambda a: jnp.zeros((capacity, *a.shape[1:]), a.dtype), shapes)


def map_tiles(function: Callable[[Any], Any], inputs: Any, count: Array, lanes: int) -> Any:
    """`function` of each problem's inputs. `lanes` divides the chunk's length."""
    mapped = jax.jit(_across(function, lanes), inline=True)  # traced once, for its shapes and for the loop

    def tile(first: Any) -> Any:
        return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, first, lanes), inputs)

    def fill(index: Array, outputs: Any) -> Any:
        first = index * lanes
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, first, 0), outputs, mapped(tile(first)))

    outputs = _blank(jax.eval_shape(mapped, tile(0)), inputs)
    return lax.fori_loop(0, (count + lanes - 1) // lanes, fill, outputs)


def run_lanes(
    begin: Callable[[Any, Any], Any],
    step: Callable[[Any, Any], Any],
    keep: Callable[[Any], Any],
    inputs: Any,
    seeds: Any,
    count: Array,
    lanes: int,
) -> Any:
    """Step each problem from `begin(inputs, seed)` until its state is `done`, and return `keep(state)`.

    Once a quarter of the lanes have finished, they are handed the next problems. So the cost follows the mean
    number of steps, while most steps gather and scatter nothing.
    """
    capacity = len(jax.tree.leaves(inputs)[0])
    begin_all = jax.jit(_across(begin, lanes), inline=True)
    step_all = _across(step if lanes == 1 else lambda given, s: choose(s.done, s, step(given, s)), lanes)

    def refill_and_run(carry: Any) -> Any:
        ids, queued, states, outputs = carry
        vacant = states.done
        places = jnp.cumsum(vacant, dtype=jnp.int32)
        ids, queued = jnp.where(vacant, queued + places - 1, ids), queued + places[-1]
        real, rows = ids < count, jnp.minimum(ids, count - 1)
        given = _take(inputs, rows)
        states = jax.vmap(choose)(vacant, begin_all(given, _take(seeds, rows)), states)
        states = states._replace(done=states.done | ~real)

        enough = jnp.where(queued < count, max(1, lanes // 4), lanes)
        states = lax.while_loop(
            lambda states: states.done.sum() < enough, lambda states: step_all(given, states), states
        )
        finished = jnp.where(states.done & real, ids, capacity)
        outputs = jax.tree.map(lambda a, b: a.at[finished].set(b, mode="drop"), outputs, keep(states))
        return ids, queued, states, outputs

    ids = jnp.zeros(lanes, jnp.int32)
    shapes = jax.eval_shape(begin_all, _take(inputs, ids), _take(seeds, ids))
    states = jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype), shapes)  # every lane starts out done
    start = (ids, jnp.int32(0), states, _blank(keep(shapes), inputs))
    return lax.while_loop(lambda carry: (carry[1] < count) | ~carry[2].done.all(), refill_and_run, start)[-1]
