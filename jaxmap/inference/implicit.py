"""The mode as a pure JAX function, differentiated by the implicit function theorem.

At a mode the gradient g(z, data) is zero in every free coordinate, so dz = -inverse(H) (dg/ddata) ddata there. A
coordinate on a bound or a kink moves with that edge. Nothing of the path is kept, however many steps it took.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmap.engine.attempts import Attempt, find_solver, plan_attempts
from jaxmap.engine.devices import default_devices
from jaxmap.engine.program import Fit, Inputs
from jaxmap.engine.sizing import Sizes, choose_sizes
from jaxmap.engine.starts import given_leaves
from jaxmap.model import Model
from jaxmap.names import named_leaves
from jaxmap.objective.coordinates import Layout, flatten
from jaxmap.objective.posterior import Posterior, trace_posterior
from jaxmap.objective.problem import Problem
from jaxmap.objective.support import Support
from jaxmap.objective.tracing import trace
from jaxmap.options import Options
from jaxmap.solvers import Newton
from jaxmap.solvers.active_set import on_edge
from jaxmap.solvers.base import DEFAULT_STEPS
from jaxmap.solvers.linalg import dot
from jaxmap.solvers.polish import Polish
from jaxmap.status import Status

_HONOURED = ("solver", "tolerance", "max_steps", "init", "seed", "fixed", "jacobian")


def mode(model: Model, data: Any, *, return_status: bool = False, **options: Any) -> Any:
    """The mode of one problem, for use under `jit`, `vmap`, `grad` and `jvp`, in the caller's precision.

    It can be differentiated with respect to any entry of `data`, values in `fixed`, and what the model closes over.
    A failed fit gives NaN, and so do its derivatives. `return_status` adds its `Status` code.
    """
    dtype = np.dtype(jnp.result_type(float))
    parsed = Options.parse({"dtype": dtype} | options)
    for name in options.keys() - _HONOURED:
        raise TypeError(f"mode cannot honour {name}=. It takes {', '.join(_HONOURED)}, and the caller's precision.")
    if not isinstance(data, Mapping):
        raise TypeError(f'data must be a dict of arrays such as {{"y": y}}, not {type(data).__name__}.')

    with jax.default_matmul_precision("highest"):
        data = {name: _widened(jnp.asarray(value)) for name, value in data.items()}
        layout, fixed, start = _start(model, data, parsed)
        support, solver = Support(model, layout, fixed, parsed.jacobian), find_solver(model, parsed)
        tracer = functools.partial(trace, params=layout.example(dtype), data=data)
        posterior = trace_posterior(model, support, getattr(solver, "update", None), tracer)
        if posterior.numerical:
            raise ValueError("mode needs a model that JAX can differentiate. Give the outside code a jax.custom_jvp.")
        attempts = _in_one_program(plan_attempts(solver, posterior, replace(parsed, dtype=np.dtype(float))), dtype)
        settings = attempts, parsed.tolerance, parsed.max_steps, parsed.seed
        params, status = _mode(posterior, {name: data[name] for name in posterior.reads}, start, settings)
    return (params, status) if return_status else params


def _in_one_program(attempts: list[Attempt], dtype: np.dtype) -> tuple[Attempt, ...]:
    """The first search with the full Newton's method and, if that was a quick one, Newton's method alone."""
    first = attempts[0]._replace(dtype=dtype, finish=replace(attempts[0].finish, wary=False))
    if not isinstance(first.finish, Polish):
        return (first,)
    sure = first._replace(finish=Newton(), search_steps=0, newton_steps=DEFAULT_STEPS)
    return (first._replace(finish=Newton()), sure) if first.search else (sure,)


def _widened(array: Array) -> Array:
    """In the caller's precision, so that narrow integers do not overflow. Indices stay integers."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return array.astype(int) if jnp.issubdtype(array.dtype, jnp.integer) and array.dtype != np.uint32 else array


def _start(model: Model, data: dict[str, Any], options: Options) -> tuple[Layout, dict[str, Any], Array]:
    own, given = (init(data) if callable(init) else init for init in (model.init, options.init))
    layout = Layout.of(own)
    fixed = given_leaves("fixed", options.fixed, layout)
    values = named_leaves(own) | given_leaves("init", given, layout) | fixed
    return (
        layout,
        fixed,
        flatten([jnp.broadcast_to(jnp.asarray(values[n], float), shape) for n, shape in layout.leaves]),
    )


@functools.partial(jax.jit, static_argnums=3)
def _mode(posterior: Posterior, data: dict[str, Any], start: Array, settings: Any) -> tuple[Any, Array]:
    (found, whitener), status = _solver(*settings)(*lax.stop_gradient((posterior, data, start)))
    problem = Problem(posterior, data, start)
    limits, held = problem.limits, on_edge(problem, found) | problem.coordinates.redundant(found)

    def place(y: Array, lower: Array, upper: Array) -> Array:
        if not problem.has_edges:
            return y
        kink = jnp.where((found == limits.centre) & (limits.weight > 0), limits.centre, found)
        return jnp.where(
            found <= problem.lower, lower, jnp.where(found >= problem.upper, upper, jnp.where(held, kink, y))
        )

    def residual(y: Array) -> Array:
        return jnp.where(held, y - found, jax.grad(lambda y: problem.value(place(y, problem.lower, problem.upper)))(y))

    y = lax.custom_root(residual, found, lambda _, y: y, _linear_solver(problem, whitener, held))
    factor = jnp.where(status == Status.CONVERGED, 1, jnp.nan)
    return jax.tree.map(lambda leaf: factor * leaf, problem.params(place(y, limits.lower, limits.upper))), status


def _linear_solver(problem: Problem, whitener: Any, held: Array) -> Callable[[Callable[[Array], Array], Array], Array]:
    """Solves with the Hessian. The verdict's factor is within the tolerance of it, and one refinement squares that."""

    def rough(target: Array) -> Array:
        return jnp.where(held, target, dot(whitener, dot(whitener.T, jnp.where(held, 0, target))))

    def refined(times: Callable[[Array], Array], target: Array) -> Array:
        return (first := rough(target)) + rough(target - times(first))

    if whitener is None or problem.posterior.misfit:  # estimated noise adds a term that the factor lacks
        tolerance, start = float(jnp.finfo(problem.start.dtype).eps) ** 0.6, None if whitener is None else rough
        return lambda times, target: jax.scipy.sparse.linalg.cg(times, target, tol=tolerance, M=start)[0]
    return lambda times, target: lax.custom_linear_solve(times, target, refined, symmetric=True)


def _solver(attempts: tuple[Attempt, ...], tolerance: float, max_steps: int | None, seed: int) -> Any:
    """A function of one problem that gives its point and whitener, and its status. Under `vmap` it runs in lanes."""
    options, device = Options(tolerance=tolerance, max_steps=max_steps, seed=seed), default_devices()[0]

    def run(posterior: Posterior, shared: Any, own: Any, starts: Array, sizes: Sizes) -> Any:
        count, size = len(starts), posterior.coordinates.size
        program = Fit(attempts[0].search, attempts[0].finish, False, replace(sizes, capacity=count, own_options=False))
        common = attempts[0].common(posterior, shared, options, None)
        search_steps = jnp.array([attempt.search_steps for attempt in attempts], jnp.int32)

        def attempt(carry: Any) -> Any:
            index, points, status, spent, failing = carry
            ids, todo = jnp.nonzero(failing, size=count - count % -sizes.lanes)[0], failing.sum(dtype=jnp.int32)
            left = jnp.array([a.max_steps(options) for a in attempts], jnp.int32)[index] - spent * bool(max_steps)
            inputs = jax.tree.map(lambda a: a[ids], Inputs(own, starts, left))
            given = common._replace(search_steps=search_steps[index])
            endings = program.endings(given, inputs, todo)
            answers = program.answers(given, inputs, endings, todo)
            ids = jnp.where(jnp.arange(len(ids)) < todo, ids, count)
            found = (endings.x, endings.whitener), answers.status
            points, status = jax.tree.map(lambda old, new: old.at[ids].set(new, mode="drop"), (points, status), found)
            spent = spent.at[ids].add(answers.steps, mode="drop")
            failing = (status != Status.CONVERGED) & (status != Status.NON_FINITE) & (spent < (max_steps or np.inf))
            return index + 1, points, status, spent, failing

        whiteners = jnp.zeros((count, size, size), starts.dtype) if program.finish.dense else None
        blank = (
            (jnp.zeros((count, size), starts.dtype), whiteners),
            jnp.zeros(count, jnp.int8),
            jnp.zeros(count, jnp.int32),
        )
        carry = lax.while_loop(
            lambda c: (c[0] < len(attempts)) & c[-1].any(), attempt, (0, *blank, jnp.ones(count, bool))
        )
        return carry[1], carry[2]

    def solve_one(posterior: Posterior, data: dict[str, Any], start: Array) -> Any:
        found = run(posterior, data, {}, start[None], choose_sizes([], start.size, 0, None, device))
        return jax.tree.map(lambda a: a[0], found)

    def solve_batch(count: int, batched: Any, posterior: Posterior, data: dict[str, Any], start: Array) -> Any:
        if any(jax.tree.leaves(batched[0])):  # the model closes over a mapped value
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
            return _all_batched(jax.vmap(solve_one, axes)(posterior, data, start))
        own = {name: value for name, value in data.items() if batched[1][name]}
        starts = jnp.broadcast_to(start, (count, start.shape[-1]))
        sizes = choose_sizes(
            posterior.functions, start.shape[-1], sum(a.size for a in own.values()) // count, count, device
        )
        sizes = sizes.at_most(2 ** (count - 1).bit_length(), sizes.capacity)
        return _all_batched(run(posterior, {n: data[n] for n in data.keys() - own.keys()}, own, starts, sizes))

    solve = jax.custom_batching.custom_vmap(solve_one)
    solve.def_vmap(solve_batch)
    return solve


def _all_batched(outputs: Any) -> tuple[Any, Any]:
    return outputs, jax.tree.map(lambda _: True, outputs)
