"""A NumPyro model as a `Model`. NumPyro is imported only when this is used."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmap import constraints, priors
from jaxmap.compiler.runtime import precision
from jaxmap.compiler.tracing import trace
from jaxmap.constraints import Constraint, Shape
from jaxmap.data.entries import as_columns, as_numbers
from jaxmap.engine.evaluation import FLOAT64
from jaxmap.model import Model

Sites = dict[str, dict[str, Any]]


def from_numpyro(model_fn: Callable[..., Any], example_data: Any) -> Model:
    """Latent sites become parameters, their supports constraints, and observed sites and factors the likelihood.

    `model_fn` takes the entries of `example_data`, which is one problem's, as keyword arguments. The start is
    the median of the prior. Plain Python values that the model needs as such, like a plate's size, stay as given.
    """
    given = as_columns(example_data, "example_data")
    arrays = {name: array for name, value in given.items() if (array := as_numbers(value)) is not None}
    with precision(FLOAT64):
        program = _Program(model_fn, tuple(arrays), {name: given[name] for name in given.keys() - arrays.keys()})
        arrays = {name: a.astype(float if a.dtype.kind == "f" else a.dtype) for name, a in arrays.items()}
        program = _with_constants(program, arrays, {n: v for n, v in given.items() if isinstance(v, int | np.integer)})
        start = jax.tree.map(np.asarray, jax.jit(program.start)(arrays))
        latent = {name: site for name, site in program.sites(start, arrays).items() if name in start}
        if not latent:
            raise ValueError("The NumPyro model has no latent site, so there is nothing to fit.")
        reader = _Reader(program, start, arrays)
        supports = {name: reader.constraint(name, site) for name, site in latent.items()}
        lasso = {name: prior for name, site in latent.items() if (prior := reader.kinked_prior(name, site))}
    smooth = [name for name in latent if name not in lasso]
    log_prior: Any = functools.partial(program.log_density, smooth)
    if lasso:  # the solver must know of a kink by name, and then the other priors go by name too
        log_prior = lasso | {name: _SitePrior(functools.partial(program.log_density, [name])) for name in smooth}
    init = program.start if reader.bounds_read_data else start
    return Model(functools.partial(program.log_density, None), log_prior, init=init, constraints=supports)


@dataclass(frozen=True)
class _Program:
    function: Callable[..., Any]
    entries: tuple[str, ...]
    constants: dict[str, Any]

    def sites(self, params: Mapping[str, Any] | None, data: Mapping[str, Any]) -> Sites:
        """The model's sites, with the latent ones at `params` or else at the prior's median."""
        import numpyro
        from numpyro.handlers import seed, substitute

        if params is None:
            model = substitute(seed(self.function, 0), substitute_fn=_median)
        else:
            model = substitute(self.function, dict(params))
        # Validation would hide an edge of a support, and is on by default in only some releases.
        with numpyro.validation_enabled(False):
            return numpyro.handlers.trace(model).get_trace(**{n: data[n] for n in self.entries}, **self.constants)

    def start(self, data: Mapping[str, Any]) -> dict[str, Array]:
        sites = self.sites(None, data)
        for name, site in sites.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(f"The plate {name!r} subsamples, so the posterior is random. Drop subsample_size.")
        return {
            name: jnp.asarray(site["value"], float)
            for name, site in sites.items()
            if site["type"] == "param" or (site["type"] == "sample" and not site["is_observed"])
        }

    def log_density(self, names: list[str] | None, params: Any, data: Mapping[str, Any]) -> Array:
        """Of these sites, or of the observed ones."""
        total = jnp.zeros(())
        for name, site in self.sites(params, data).items():
            if site["type"] == "sample" and (site["is_observed"] if names is None else name in names):
                terms, value, own = site["fn"].log_prob(site["value"]), site["value"], site["fn"].shape()
                if site["is_observed"] and np.prod(np.broadcast_shapes(jnp.shape(value), own)) > max(
                    jnp.size(value), np.prod(own)
                ):
                    raise ValueError(
                        f"The site {name!r} observes shape {jnp.shape(value)}, but its distribution has {own}."
                    )
                total += jnp.sum(terms if site["scale"] is None else site["scale"] * terms)
        for (
            name,
            value,
        ) in self.constants.items():  # a problem that gives another value must not be fitted with this one
            if name in data and isinstance(value, int | np.integer):
                total += jnp.where(jnp.all(data[name] == value), 0.0, jnp.nan)
        return total


def _median(site: dict[str, Any]) -> Any:
    from numpyro.infer import init_to_median

    if site["type"] == "sample" and not site["is_observed"] and site["fn"].support.is_discrete:
        raise ValueError(f"The latent site {site['name']!r} is discrete, so it has no mode to climb to. Sum it out.")
    return init_to_median(site, num_samples=51)


def _with_constants(program: _Program, arrays: dict[str, Any], whole: dict[str, Any]) -> _Program:
    """Hold those whole numbers constant without which the model cannot be traced."""

    def holding(names: Mapping[str, Any]) -> _Program:
        return _Program(
            program.function, tuple(n for n in program.entries if n not in names), program.constants | {**names}
        )

    held = dict(whole)
    for name in whole:
        others = {key: value for key, value in held.items() if key != name}
        try:
            jax.eval_shape(holding(others).start, arrays)
        except Exception:
            continue
        held = others
    return holding(held)


class _Reader:
    """Reads supports and priors off the sites, as numbers or as functions of each problem's data."""

    def __init__(self, program: _Program, start: dict[str, Any], data: dict[str, Any]) -> None:
        self.program, self.start, self.data, self.bounds_read_data = program, start, data, False

    def value(self, name: str, pick: Callable[[dict[str, Any]], Any]) -> Any:
        """What `pick` finds in a site, or `None` if that depends on another parameter."""

        def function(params: Any, data: Any) -> Any:
            return pick(self.program.sites(self.start if params is None else params, data)[name])

        graph = trace(
            lambda _, data: function({n: data[f" {n}"] for n in self.start}, data),
            None,
            self.data | {f" {n}": v for n, v in self.start.items()},
        ).graph
        if any(entry.startswith(" ") for entry in graph.reads):
            return None
        return function if graph.reads else jax.tree.map(np.asarray, function(None, self.data))

    def constraint(self, name: str, site: dict[str, Any]) -> Constraint:
        from numpyro.distributions import biject_to
        from numpyro.distributions import constraints as theirs

        support = _support(site)
        known = {
            type(theirs.real): constraints.real,
            type(theirs.simplex): constraints.simplex,
            type(theirs.ordered_vector): constraints.ordered,
            type(theirs.positive_definite): constraints.positive_definite,
        }
        if type(support) in known:
            return known[type(support)]
        ends = {
            side: self.value(name, lambda site, side=side: getattr(_support(site), side))  # type: ignore[misc]
            for side in ("lower_bound", "upper_bound")
            if hasattr(support, side)
        }
        if any(end is None for end in ends.values()):
            raise ValueError(
                f"The support of {name!r} depends on another parameter. Sample it on a fixed range, and rescale."
            )
        self.bounds_read_data |= any(map(callable, ends.values()))
        if ends:
            return constraints.interval(ends.get("lower_bound"), ends.get("upper_bound"))
        return _Transformed(repr(support), biject_to(support))

    def kinked_prior(self, name: str, site: dict[str, Any]) -> priors.Laplace | None:
        from numpyro.distributions import Laplace

        if site["type"] != "sample" or type(_base(site["fn"])) is not Laplace or site["scale"] is not None:
            return None
        loc, scale = (self.value(name, lambda site, a=a: getattr(_base(site["fn"]), a)) for a in ("loc", "scale"))  # type: ignore[misc]
        return None if loc is None or scale is None else priors.Laplace(loc, scale)


def _base(distribution: Any) -> Any:
    from numpyro.distributions import ExpandedDistribution, Independent

    while isinstance(distribution, ExpandedDistribution | Independent):
        distribution = distribution.base_dist
    return distribution


def _support(site: dict[str, Any]) -> Any:
    from numpyro.distributions import constraints as theirs

    support = site["fn"].support if site["type"] == "sample" else site["kwargs"].get("constraint", theirs.real)
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


@dataclass(frozen=True, eq=False)
class _SitePrior(priors.Prior):
    function: Callable[[Any, Any], Array]

    def log_density(self, x: Any, params: Any = None, data: Any = None) -> Array:
        return self.function(params, data)


@dataclass(frozen=True)
class _Transformed(Constraint):
    """Any other support, such as a correlation matrix's, through NumPyro's own map. Its edge cannot be reached."""

    name: str
    transform: Any = field(compare=False)

    def box_shape(self, shape: Shape) -> Shape:
        return tuple(self.transform.inverse_shape(shape))

    def to_value(self, z: Array) -> Array:
        return self.transform(z)

    def to_box(self, value: Array) -> Array:
        return self.transform.inv(value)

    def bounds(self, shape: Shape, low: Any, high: Any) -> tuple[Any, Any]:
        return -np.inf, np.inf

    def at_bound(self, on_edge: Array) -> Array:
        return jnp.zeros(self.transform.forward_shape(on_edge.shape), bool)

    def log_jacobian(self, z: Array, of_bounds: Array) -> Array:
        return jnp.sum(self.transform.log_abs_det_jacobian(z, self.transform(z)))

    def __repr__(self) -> str:
        return self.name
