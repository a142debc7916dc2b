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
from jax.custom_derivatives import SymbolicZero

from jaxmap.compiler.routes import plain_is_asked_for
from jaxmap.compiler.runtime import require_own_process
from jaxmap.data.batch import Form
from jaxmap.data.entries import as_numbers
from jaxmap.engine.attempts import Attempt, find_solver, plan_attempts
from jaxmap.engine.devices import default_devices
from jaxmap.engine.feed import build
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
from jaxmap.solvers.linalg import dot, norm
from jaxmap.solvers.polish import Polish
from jaxmap.status import Status

_HONOURED = ("solver", "tolerance", "max_steps", "init", "seed", "fixed", "jacobian")
_CONSTANT = "#constant "  # with its place, a name that no entry has
_MOST_SHIFT = 0.04  # posterior standard deviations, as the verdict allows for rounding in float32


def mode(model: Model, data: Any, *, return_status: bool = False, **options: Any) -> Any:
    """The mode of one problem, for use under `jit`, `vmap`, `grad` and `jvp`, in the caller's precision.

    It can be differentiated with respect to any entry of `data`, values in `fixed`, and what the model closes over.
    A failed fit gives NaN, and so do its derivatives unless it is masked out. `return_status` adds its `Status` code.
    """
    require_own_process()
    dtype = np.dtype(jnp.result_type(float))
    parsed = Options.parse({"dtype": dtype} | options)
    for name in options.keys() - _HONOURED:
        raise TypeError(f"mode cannot honour {name}=. It takes {', '.join(_HONOURED)}, and the caller's precision.")
    if not isinstance(data, Mapping):
        raise TypeError(f'data must be a dict of arrays such as {{"y": y}}, not {type(data).__name__}.')

    with jax.default_matmul_precision("highest"):
        given = {name: _as_array(name, value) for name, value in data.items()}
        form = Form({name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in given.items()}, {}, (), None, None, {})
        layout, fixed, start = _start(model, given, form, parsed)
        support, solver = Support(model, layout, fixed, parsed.jacobian), find_solver(model, parsed)
        make = functools.partial(trace_posterior, model, support, getattr(solver, "update", None))
        feed, posterior = build(form, dtype, layout.example(dtype), make)
        if posterior.numerical:
            raise ValueError(
                "mode needs a model that JAX can differentiate twice. Give it a jax.custom_jvp written in JAX."
            )
        attempts = _in_one_program(plan_attempts(solver, posterior, replace(parsed, dtype=np.dtype(float))), dtype)
        settings = attempts, parsed.tolerance, parsed.max_steps, parsed.seed, plain_is_asked_for()
        entries = {name: _in_type(given[name], feed.examples[name].dtype) for name in posterior.reads}
        lost = {name: error for name in entries if (error := _rounding(given[name], entries[name])) is not None}
        lost |= _rounding_of_constants(posterior)
        params, status = _mode(posterior.guarded(), entries, start, lost, settings)
    return (params, status) if return_status else params


def _in_one_program(attempts: list[Attempt], dtype: np.dtype) -> tuple[Attempt, ...]:
    """The first search with the full Newton's method and, if that was a quick one, Newton's method alone."""
    first = attempts[0]._replace(dtype=dtype, finish=replace(attempts[0].finish, wary=False))
    if not isinstance(first.finish, Polish):
        return (first,)
    sure = first._replace(finish=Newton(), search_steps=0, newton_steps=DEFAULT_STEPS)
    return (first._replace(finish=Newton()), sure) if first.search else (sure,)


def _as_array(name: str, value: Any) -> Any:
    """JAX's arrays as they are, and anything else as NumPy's, which still has all its digits."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    array = as_numbers(value)
    if array is None:
        raise TypeError(f"data[{name!r}] is not a rectangular array of real numbers.")
    return array


def _in_type(array: Any, dtype: Any) -> Array:
    with np.errstate(over="ignore"):
        return jnp.asarray(array.astype(dtype) if array.dtype != dtype else array)


def _rounding(given: Any, entry: Array) -> Array | None:
    """What an entry lost on its way to float32, if it may have lost anything."""
    if entry.dtype != np.float32 or np.can_cast(given.dtype, np.float32):
        return None
    if isinstance(given, jax.Array):
        return (given - entry.astype(given.dtype)).astype(np.int32).astype(np.float32)
    with np.errstate(all="ignore"):
        error = np.nan_to_num(given - given.astype(np.float32).astype(float))
    return _in_type(error, np.float32) if error.any() else None


def _rounding_of_constants(posterior: Posterior) -> dict[str, Array]:
    """What the arrays that the likelihood closes over may have lost. The trace has them only as they were rounded."""
    lost = {}
    for place, array in enumerate(posterior.log_likelihood.constants):
        if isinstance(array, np.ndarray) and array.dtype == np.float32:
            steps = np.nan_to_num(np.spacing(np.asarray(array)))
            if np.any(np.abs(steps) > 1) or np.any(array != np.round(array)):
                shares = np.random.default_rng(0).uniform(-0.5, 0.5, array.shape)
                lost[f"{_CONSTANT}{place}"] = jnp.asarray(shares * steps, np.float32)
    return lost


def _start(model: Model, data: dict[str, Any], form: Form, options: Options) -> tuple[Layout, dict[str, Any], Array]:
    def evaluated(init: Any) -> Any:
        if not callable(init):
            return init
        feed, traced = build(form, options.dtype, None, lambda trace: trace(lambda _, data: init(data)))
        return traced(None, {name: _in_type(data[name], feed.examples[name].dtype) for name in traced.graph.reads})

    own, given = evaluated(model.init), evaluated(options.init)
    layout = Layout.of(own)
    fixed = given_leaves("fixed", options.fixed, layout)
    values = named_leaves(own) | given_leaves("init", given, layout) | fixed
    return (
        layout,
        fixed,
        flatten([jnp.broadcast_to(jnp.asarray(values[n], float), shape) for n, shape in layout.leaves]),
    )


@functools.partial(jax.jit, static_argnums=4)
def _mode(
    posterior: Posterior, data: dict[str, Any], start: Array, lost: dict[str, Array], settings: Any
) -> tuple[Any, Array]:
    solve, inputs = in_program_solver(default_devices()[0], *settings), (posterior, data, start)
    (found, whitener), status = solve(*lax.stop_gradient(inputs))
    if lost:
        moved = _is_moved_by(lost, Problem(*lax.stop_gradient(inputs)), found, whitener)
        status = jnp.where(moved & (status == Status.CONVERGED), jnp.int8(Status.STALLED), status)
    return _attached(inputs, (found, whitener), status == Status.CONVERGED), status


def _is_moved_by(lost: dict[str, Array], problem: Problem, z: Array, whitener: Array | None) -> Array:
    """Whether the mode depends on digits that the data have lost. Whole units may decide a comparison too."""

    function = problem.posterior.log_likelihood
    constants = {f"{_CONSTANT}{place}": array for place, array in enumerate(function.constants)}

    def gradient(entries: dict[str, Array]) -> Array:
        changed = replace(function, constants=[entries.get(name, array) for name, array in constants.items()])
        posterior = replace(problem.posterior, log_likelihood=changed)
        return jax.grad(Problem(posterior, problem.data | entries, problem.start).value)(z)

    rounded = {name: (problem.data | constants)[name] for name in lost}
    whole = {name: jnp.where(jnp.abs(error) >= 1, jnp.sign(error), 0) for name, error in lost.items()}
    stepped = {
        name: jnp.where(whole[name] == 0, a, jnp.nextafter(a, whole[name] * np.inf)) for name, a in rounded.items()
    }
    there, slope = jax.jvp(gradient, (stepped,), ({name: lost[name] * (whole[name] == 0) for name in lost},))
    change = jnp.where(on_edge(problem, z), 0, there + slope - gradient(rounded))
    return ~(norm(change if whitener is None else dot(whitener.T, change)) <= _MOST_SHIFT)


@jax.custom_jvp
def _attached(inputs: Any, end: Any, converged: Array) -> Any:
    """The parameters at the end of a fit, as a function of its inputs."""
    return jax.tree.map(lambda leaf: jnp.where(converged, leaf, jnp.nan), _implicit(*inputs, *end))


@functools.partial(_attached.defjvp, symbolic_zeros=True)
def _attached_jvp(primals: Any, tangents: Any) -> Any:
    """A failed fit is cut off from its inputs, since its NaN would reach them even through a weight of 0."""
    inputs, end, converged = primals
    leaves = jax.tree.leaves(inputs)
    tree: Any = jax.tree.structure(inputs)
    moves = {
        place: tangent
        for place, tangent in enumerate(tree.flatten_up_to(tangents[0]))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }

    def params(moving: dict[int, Array]) -> Any:
        gated = {place: jnp.where(converged, x, lax.stop_gradient(x)) for place, x in moving.items()}
        return _implicit(*tree.unflatten([gated.get(place, x) for place, x in enumerate(leaves)]), *end)

    with jax.default_matmul_precision("highest"):  # this rule may run long after `mode` has returned
        _, slopes = jax.jvp(params, ({place: leaves[place] for place in moves},), (moves,))
    any_move = sum(jnp.sum(tangent) for tangent in moves.values())
    slopes = jax.tree.map(
        lambda a: jnp.where(converged, a, 0) + _nan_if_used(jnp.broadcast_to(any_move, a.shape), converged), slopes
    )
    return _attached(inputs, end, converged), slopes


def _nan_if_used(tangent: Array, converged: Array) -> Array:
    """0, or NaN for a failed fit whose derivative is asked for. In reverse, a mask leaves it a weight of 0 or NaN."""

    def solve(_: Any, weight: Array) -> Array:
        return jnp.where(~converged & (jnp.abs(weight) > 0), jnp.nan, jnp.zeros_like(weight))

    return lax.custom_linear_solve(lambda x: x, tangent, solve, symmetric=True)


def _implicit(posterior: Posterior, data: dict[str, Any], start: Array, found: Array, whitener: Array | None) -> Any:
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
    return problem.params(place(y, limits.lower, limits.upper))


def _linear_solver(problem: Problem, whitener: Any, held: Array) -> Callable[[Callable[[Array], Array], Array], Array]:
    """Solves with the Hessian. The verdict's factor is within the tolerance of it, and one refinement squares that."""

    def rough(target: Array) -> Array:
        return jnp.where(held, target, dot(whitener, dot(whitener.T, jnp.where(held, 0, target))))

    def refined(times: Callable[[Array], Array], target: Array) -> Array:
        return (first := rough(target)) + rough(target - times(first))

    def iterated(times: Callable[[Array], Array], target: Array) -> Array:
        tolerance = float(jnp.finfo(target.dtype).eps) ** 0.6
        return jax.scipy.sparse.linalg.cg(times, target, tol=tolerance, M=None if whitener is None else rough)[0]

    # Estimated noise adds a term that the factor lacks.
    solve = iterated if whitener is None or problem.posterior.misfit else refined
    return lambda times, target: lax.custom_linear_solve(times, target, solve, symmetric=True)
