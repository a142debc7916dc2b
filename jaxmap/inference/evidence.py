"""The evidence p(data) of each problem, by Laplace's method or adaptive quadrature, and its exact derivatives.

With f the negative log posterior over the unconstrained coordinates u, u* its minimum and W W' = inverse(f''(u*)),

    p(data) = |W| (2 pi)^(k/2) sum_j w_j exp(|x_j|^2 / 2 - f(u* + W x_j))

over Gauss-Hermite nodes x_j with weights w_j. One node, at 0, gives Laplace's method.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap.engine.evaluation import FLOAT64
from jaxmap.engine.fitter import Chunk, Fitter
from jaxmap.engine.job import Job
from jaxmap.engine.lanes import map_tiles
from jaxmap.engine.pieces import Piece
from jaxmap.engine.sizing import FEWEST_LANES, Sizes
from jaxmap.matrices import inverse_cholesky, log_diagonal
from jaxmap.objective.coordinates import Layout
from jaxmap.objective.derivatives import DENSE_SIZE
from jaxmap.objective.posterior import Posterior
from jaxmap.objective.problem import Problem
from jaxmap.objective.witness import Witness, unconstrained
from jaxmap.solvers.answer import Answer
from jaxmap.solvers.linalg import dot
from jaxmap.status import Status


def log_evidence(problem: Problem, mode: Array, inverse: Array, nodes: int, corrections: int) -> Array:
    """From the mode in `u`, and the inverse Hessian there.

    Each of the `corrections` is a Newton step with that fixed matrix. It leaves the mode where it is, and makes one
    more order of its derivatives with respect to the problem's data exact.
    """
    for _ in range(corrections):
        mode = mode - dot(inverse, jax.grad(problem.unconstrained_value)(mode))
    root, free = _root(problem, mode)
    points, weights = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=mode.size)))
    log_weights = np.sum(np.log(weights / weights.sum())[grid] + points[grid] ** 2 / 2, 1)
    values = jax.vmap(lambda x: problem.unconstrained_value(mode + dot(root.T, x * free)))(points[grid])
    # A held coordinate is not integrated over, so its nodes only repeat points.
    log_weights = log_weights - dot(points[grid] ** 2 / 2, ~free)
    return jax.nn.logsumexp(log_weights - values) + log_diagonal(root) + 0.5 * math.log(2 * math.pi) * free.sum()


def _root(problem: Problem, u: Array) -> tuple[Array, Array]:
    """W' at `u`, and which coordinates are free."""
    free = ~problem.coordinates.redundant(problem.first_point())
    hessian = (jax.jacfwd if problem.derivatives.forward else jax.jacrev)(jax.grad(problem.unconstrained_value))(u)
    return inverse_cholesky(hessian + jnp.diag(~free)), free


@dataclass(frozen=True)
class Evidence:
    """The program: each problem's log evidence and, if any entries are `learned`, its gradient and Hessian in them."""

    nodes: int
    learned: Layout | None
    sizes: Sizes

    def __call__(self, common: tuple[Posterior, dict[str, Any], Array], inputs: tuple[Any, Array], count: Array) -> Any:
        posterior, shared, values = common

        def one(data: dict[str, Any], params: Array) -> Any:
            def problem_at(values: Array) -> Problem:
                entries = self.learned.unflatten(values) if self.learned else {}
                return Problem(posterior, shared | entries | data, params)

            problem = problem_at(values)
            mode = problem.unconstrain(problem.first_point())
            root = _root(problem, mode)[0]
            inverse = jnp.sum(root[:, None] * root[..., None], 0) if mode.size <= 16 else root.T @ root
            height, gradient = jax.value_and_grad(problem.unconstrained_value)(mode)
            witness = Witness(mode, height, mode, gradient, root.T)
            mode = mode - dot(inverse, gradient)
            if not self.learned:
                return log_evidence(problem, mode, inverse, self.nodes, 0), witness

            def first_order(values: Array) -> tuple[Array, tuple[Array, Array]]:
                value, slope = jax.value_and_grad(lambda v: log_evidence(problem_at(v), mode, inverse, self.nodes, 2))(
                    values
                )
                return slope, (value, slope)

            second: Any = jax.jacfwd if problem.derivatives.forward else jax.jacrev
            hessian, (value, slope) = second(first_order, has_aux=True)(values)
            return (value, slope, hessian), witness

        return map_tiles(lambda row: one(*row), inputs, count, self.sizes.tile)


def evidence_of_chunk(
    fitter: Fitter, chunk: Chunk, device: Any, modes: np.ndarray, nodes: int = 1, learned: Layout | None = None
) -> Any:
    """Each problem's log evidence, from its mode. The values of any `learned` entries are in the chunk."""
    size, (feed, posterior) = fitter.posterior.coordinates.size, fitter.traced(FLOAT64)
    if size > DENSE_SIZE:
        raise ValueError(f"The evidence needs a dense Hessian, and {size:,} parameters are over {DENSE_SIZE:,}.")

    def program(sizes: Sizes) -> Evidence:
        shrink = 2 ** int(math.log2(max(1, nodes**size * (learned.size if learned else 1) / 16)))
        lanes = min(sizes.hessian_lanes, max(sizes.hessian_lanes // shrink, FEWEST_LANES if shrink <= 64 else 1))
        return Evidence(nodes, learned, replace(sizes, lanes=lanes))

    own = feed.own(posterior.reads)
    inputs = own, jax.ShapeDtypeStruct(modes.shape[1:], FLOAT64)
    kernel = fitter.kernel((nodes, learned), program, inputs, FLOAT64, device)
    values = np.hstack([np.zeros(0), *(chunk.shared[name].ravel() for name in (learned.shapes if learned else ()))])
    placed, shared = fitter.placed(chunk, FLOAT64, device)
    data = {name: chunk.data[name] for name in own}

    def check(_: Any, witness: Witness) -> bool:
        checker, at_a_mode = fitter.checker(FLOAT64, device), np.isfinite(witness.root).all((1, 2))
        rows, _ = checker.sample(data, at_a_mode, at_a_mode)
        return checker.compare(unconstrained, shared, data, modes, witness, rows)

    return kernel((placed, shared, values), (data, modes), None if fitter.plain else check)


def laplace_evidence(job: Job, flat: Answer) -> np.ndarray:
    """For `Result.log_evidence`. A constrained model is first refitted in unconstrained space, from its modes."""
    # The evidence may be asked for after the job's executor has closed and its checkpoint has gone.
    options = replace(job.options, executor=None, checkpoint=None, progress=False)
    refit = job.support.coordinates().bounded and not options.jacobian
    if refit:
        starts = job.layout.unflatten(flat.params.reshape(*job.batch.shape, job.layout.size))
        options = replace(options, jacobian=True, solver="auto", init=starts, starts=1)
    job = Job(job.model, job.batch, options, job.fault)
    return job.on_a_sound_route(lambda job: _at_modes(job, job.run(covariance=False) if refit else flat))


def _at_modes(job: Job, flat: Answer) -> np.ndarray:
    evidence = np.full(job.batch.count, np.nan)

    def fill(piece: Piece) -> None:
        evidence[piece.index] = job.workers.run(
            evidence_of_chunk, piece.part, job.read(piece), flat.params[piece.index]
        )

    job.for_each_piece(fill)
    # At the kink of a Laplace prior there is no Hessian to approximate with.
    return np.where((flat.status == Status.CONVERGED) & ~flat.at_bound.any(1), evidence, np.nan)
