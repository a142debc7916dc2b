"""A NumPyro model as a `Model`. NumPyro is imported only when this is used."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap import priors
from jaxmap.base.names import look_up
from jaxmap.base.precision import FLOAT64, precision
from jaxmap.constraints import Constraint
from jaxmap.data.entries import as_columns, as_numbers
from jaxmap.model import Model
from jaxmap.numpyro_models.adapters import Draws, SitePrior
from jaxmap.numpyro_models.program import Program, with_constants
from jaxmap.numpyro_models.reader import Reader
from jaxmap.numpyro_models.sites import (
    is_observed,
    is_proper,
)


def from_numpyro(model_fn: Callable[..., Any], example_data: Any) -> Model:
    """Latent sites become parameters, their supports constraints, and observed sites and factors the likelihood.

    `model_fn` takes the entries of `example_data`, which is one problem's, as keyword arguments. The start is
    the median of the prior. Plain Python values that the model needs as such, like a plate's size, stay as given.

    Example:
        >>> import numpyro
        >>> import numpyro.distributions as dist
        >>> def shrunk(y):
        ...     numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0, 1)), 1), obs=y)
        >>> data = {"y": np.array([3.0, 6.0])}
        >>> round(float(jaxmap.fit(jaxmap.from_numpyro(shrunk, data), data).params["m"]), 3)
        3.0
    """
    given = as_columns(example_data, "example_data")
    arrays = {name: array for name, value in given.items() if (array := as_numbers(value)) is not None}
    with precision(FLOAT64):
        program = Program(model_fn, tuple(arrays), {name: given[name] for name in given.keys() - arrays.keys()})
        arrays = {name: a.astype(float if a.dtype.kind == "f" else a.dtype) for name, a in arrays.items()}
        program = with_constants(program, arrays, {n: v for n, v in given.items() if isinstance(v, int | np.integer)})
        start = jax.tree.map(np.asarray, jax.jit(program.start)(arrays))
        sites = program.sites(start, arrays)
        latent = {name: site for name, site in sites.items() if name in start}
        if not latent:
            raise ValueError("The NumPyro model has no latent site, so there is nothing to fit.")
        reader = Reader(program, start, arrays)
        supports = {name: reader.constraint(name, site) for name, site in latent.items()}
        for name in (name for name, site in sites.items() if is_observed(site)):
            supports = reader.narrowed(supports, name, sites[name])
        lasso = {name: prior for name, site in latent.items() if (prior := reader.kinked_prior(name, site))}
    smooth = [name for name in latent if name not in lasso]
    log_prior: Any = functools.partial(program.log_density, smooth)
    if lasso:  # the solver must know of a kink by name, and then the other priors go by name too
        log_prior = lasso | {name: SitePrior(functools.partial(program.log_density, [name])) for name in smooth}
    moves = any(callable(end) for constraint in supports.values() for end in constraint.stated_bounds())
    init = functools.partial(_start_inside, program, supports) if moves else start
    model = _Imported(functools.partial(program.log_density, None), log_prior, init=init, constraints=supports)
    model.drawn = {n: Draws(functools.partial(program.draws, n)) for n, site in latent.items() if is_proper(site)}
    return model


class _Imported(Model):
    drawn: dict[str, priors.Prior]

    def start_priors(self, params: Any) -> dict[str, priors.Prior]:
        return self.drawn


def _start_inside(program: Program, supports: dict[str, Constraint], data: Any) -> dict[str, Array]:
    """The prior's median, but where the observations rule that out."""

    def inside(value: Array, constraint: Constraint) -> Array:
        return jnp.clip(
            value, *(None if end is None else look_up(end, None, data) for end in constraint.stated_bounds())
        )

    return {name: inside(value, supports[name]) for name, value in program.start(data).items()}
