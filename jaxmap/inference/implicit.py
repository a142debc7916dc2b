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

from jaxmap.compiler.routes import plain_is_asked_for
from jaxmap.compiler.runtime import require_own_process
from jaxmap.compiler.snapshots import Snapshot
from jaxmap.compiler.tracing import trace
from jaxmap.engine.attempts import Attempt, find_solver, plan_attempts
from jaxmap.engine.devices import default_devices
from jaxmap.engine.starts import given_leaves
from jaxmap.inference.embedded import in_program_solver
from jaxmap.model import Model
from jaxmap.names import named_leaves
from jaxmap.objective.coordinates import Layout, flatten
from jaxmap.objective.posterior import Posterior, trace_posterior
from jaxmap.objective.problem import Problem
from jaxmap.objective.support import Support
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
    require_own_process()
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
        tracer = functools.partial(trace, params=layout.example(dtype), data=data, snapshot=Snapshot((model, solver)))
        posterior = trace_posterior(model, support, getattr(solver, "update", None), tracer)
        if posterior.numerical:
            raise ValueError(
                "mode needs a model that JAX can differentiate twice. Give it a jax.custom_jvp written in JAX."
            )
        attempts = _in_one_program(plan_attempts(solver, posterior, replace(parsed, dtype=np.dtype(float))), dtype)
        settings = attempts, parsed.tolerance, parsed.max_steps, parsed.seed, plain_is_asked_for()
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
    solve = in_program_solver(default_devices()[0], *settings)
    (found, whitener), status = solve(*lax.stop_gradient((posterior, data, start)))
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
