"""The evidence p(data) of each problem, by Laplace's method or adaptive quadrature, and its exact derivatives.

With f the negative log posterior over the unconstrained coordinates u, u* its minimum and W W' = inverse(f''(u*)),

    p(data) = |W| (2 pi)^(k/2) sum_j w_j exp(|x_j|^2 / 2 - f(u* + W x_j))

over Gauss-Hermite nodes x_j with weights w_j. One node, at 0, gives Laplace's method.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap.data.batch import Ids, as_index
from jaxmap.engine.evaluation import FLOAT64
from jaxmap.engine.fitter import Fitter
from jaxmap.engine.job import Job
from jaxmap.engine.kernels import Kernel
from jaxmap.engine.lanes import map_tiles
from jaxmap.engine.sizing import Sizes
from jaxmap.matrices import inverse_cholesky, log_diagonal
from jaxmap.objective.coordinates import Layout
from jaxmap.objective.derivatives import DENSE_SIZE
from jaxmap.objective.posterior import Posterior
from jaxmap.objective.problem import Problem
from jaxmap.objective.rewrite import rewritten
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
                return Problem(posterior, shared | entries | data, params, on_cpu=self.sizes.on_cpu)

            problem = problem_at(values)
            mode = problem.unconstrain(problem.first_point())
            root = _root(problem, mode)[0]
            inverse = jnp.sum(root[:, None] * root[..., None], 0) if mode.size <= 16 else root.T @ root
            mode = mode - dot(inverse, jax.grad(problem.unconstrained_value)(mode))
            if not self.learned:
                return log_evidence(problem, mode, inverse, self.nodes, 0)

            def first_order(values: Array) -> tuple[Array, tuple[Array, Array]]:
                value, slope = jax.value_and_grad(lambda v: log_evidence(problem_at(v), mode, inverse, self.nodes, 2))(
                    values
                )
                return slope, (value, slope)

            second: Any = jax.jacfwd if problem.derivatives.forward else jax.jacrev
            hessian, (value, slope) = second(first_order, has_aux=True)(values)
            return value, slope, hessian

        return map_tiles(
            lambda row: (rewritten(one) if self.sizes.on_cpu else one)(*row), inputs, count, self.sizes.lanes
        )


def evidence_of_chunks(job: Job, nodes: int, learned: Layout | None) -> Callable[[Fitter, Ids, Any, Any], Any]:
    """A function of a fitter, some of its problems, their modes, and the flattened values of the learned entries."""
    size, kernels = job.support.coordinates().size, {}
    if size > DENSE_SIZE:
        raise ValueError(f"The evidence needs a dense Hessian, and {size:,} parameters are over {DENSE_SIZE:,}.")
    for fitter in job.fitters:
        feed, posterior = fitter.traced(FLOAT64)
        sizes = fitter.sizes(FLOAT64, job.device)
        shrink = 2 ** int(math.log2(max(1, nodes**size * (learned.size if learned else 1) / 16)))
        program = Evidence(nodes, learned, replace(sizes, lanes=max(1, sizes.hessian_lanes // shrink)))
        inputs = feed.own(posterior.reads), jax.ShapeDtypeStruct((job.layout.size,), FLOAT64)
        kernels[fitter] = Kernel(program, inputs, FLOAT64, job.device)

    def evaluate(fitter: Fitter, ids: Ids, modes: Any, values: Any) -> Any:
        feed, posterior = fitter.traced(FLOAT64)
        common = posterior, feed.shared(posterior.reads), values
        return kernels[fitter](common, (fitter.part.read(feed.own(posterior.reads), ids), modes))

    return evaluate


def laplace_evidence(job: Job, flat: Answer) -> np.ndarray:
    """For `Result.log_evidence`. A constrained model is first refitted in unconstrained space, from its modes."""
    if job.support.coordinates().bounded and not job.options.jacobian:
        starts = job.layout.unflatten(flat.params.reshape(*job.batch.shape, job.layout.size))
        job = Job(job.model, job.batch, replace(job.options, jacobian=True, solver="auto", init=starts, starts=1))
        flat = job.run()
    evaluate, evidence = evidence_of_chunks(job, 1, None), np.full(job.batch.count, np.nan)

    def fill(fitter: Fitter, ids: Ids) -> None:
        evidence[as_index(ids)] = evaluate(fitter, ids, flat.params[as_index(ids)], np.zeros(0))

    job.for_each_chunk(fill, progress=False)
    # At the kink of a Laplace prior there is no Hessian to approximate with.
    return np.where((flat.status == Status.CONVERGED) & ~flat.at_bound.any(1), evidence, np.nan)
