"""What a fit returns."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxmap import uncertainty
from jaxmap.data.batch import Batch
from jaxmap.objective.coordinates import Layout
from jaxmap.solvers.answer import Answer
from jaxmap.status import Status
from jaxmap.summary import summarise

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The modes of a batch of problems. Every array is NumPy's and leads with the problem axes, `shape`."""

    shape: tuple[int, ...]
    layout: Layout
    flat: Answer  # a row for each problem, over the flattened parameters
    ends: tuple[np.ndarray, np.ndarray]  # the lowest and the highest value that each can take
    labels: Mapping[str, np.ndarray] | None = None  # the `by` columns of the groups
    notes: tuple[str, ...] = ()  # for the summary
    batch: Batch | None = None  # the data, which are not stored with the result
    find_evidence: Callable[[], np.ndarray] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"batch": None, "find_evidence": None}

    def _shaped(self, array: Any) -> Any:
        return None if array is None else array.reshape(self.shape + array.shape[1:])[()]

    def _tree(self, array: Any) -> Any:
        return self.layout.tree.unflatten([self._shaped(leaf) for leaf in self.layout.split(array)])

    @property
    def names(self) -> list[str]:
        """The flattened parameters, in the order of `covariance`."""
        return self.layout.names

    @property
    def params(self) -> Any:
        """The modes, as a pytree like `init`. For a problem that did not converge, the last point reached."""
        return self._tree(self.flat.params)

    @property
    def std_errors(self) -> Any:
        """Laplace standard errors: NaN where there is none, and 0 for a fixed parameter."""
        return self._tree(self.flat.std_errors)

    @property
    def covariance(self) -> Any:
        if self.flat.covariance is None:
            return np.broadcast_to(np.array(np.nan, self.flat.params.dtype), self.shape + (self.layout.size,) * 2)
        return self._shaped(self.flat.covariance)

    @property
    def at_bound(self) -> Any:
        """Which parameters lie on an edge or a kink. The others' errors are conditional on them."""
        return self._tree(self.flat.at_bound)

    @property
    def log_likelihood(self) -> Any:
        return self._shaped(self.flat.log_likelihood)

    @property
    def log_posterior(self) -> Any:
        """The log likelihood plus the log prior, not normalised."""
        return self._shaped(self.flat.log_posterior)

    @functools.cached_property
    def log_evidence(self) -> Any:
        """log p(data) by Laplace's method in unconstrained space, or exactly for a closed form. NaN with no mode."""
        if self.find_evidence is None:
            raise ValueError(
                "log_evidence needs the data, which a stored result does not hold. Read it before storing."
            )
        return self._shaped(self.find_evidence())

    @property
    def status(self) -> Any:
        """`Status` codes, or the `Status` itself for one problem."""
        return self._shaped(self.flat.status) if self.shape else Status(int(self.flat.status[0]))

    @property
    def converged(self) -> Any:
        return self._shaped(self.flat.status == Status.CONVERGED)

    @property
    def steps(self) -> Any:
        return self._shaped(self.flat.steps)

    @property
    def modes_found(self) -> Any:
        """How many distinct modes the starts reached."""
        found = self.flat.modes_found
        return self.converged.astype(np.int32) if found is None else self._shaped(found)

    @property
    def noise_scale(self) -> Any:
        """sqrt(RSS / (n - k)) if the noise was estimated, and otherwise `None`."""
        return self._shaped(self.flat.noise_scale)

    @property
    def degrees_of_freedom(self) -> Any:
        """n - k if the noise was estimated, and otherwise `None`."""
        return self._shaped(self.flat.degrees_of_freedom)

    @property
    def groups(self) -> Any:
        """The sorted labels of `fit_groups`: an array for one column, and an array of tuples for several."""
        if self.labels is None:
            return None
        columns = list(self.labels.values())
        tuples = zip(*(column.astype(object) for column in columns), strict=True)
        return columns[0] if len(columns) == 1 else np.fromiter(tuples, object, len(columns[0]))

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """`(low, high)`: Wald intervals on the log or logit scale of a bounded parameter, so they stay inside."""
        low, high = uncertainty.interval(self.flat, self.ends, level)
        return self._tree(low), self._tree(high)

    def derive(self, fn: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
        """`(values, errors)` of `fn(params, data)` for each problem, by the delta method."""
        if self.batch is None:
            raise ValueError("derive needs the data, which a stored result does not hold. Call it on a fresh result.")
        values, errors = uncertainty.derive(self.batch, self.layout, self.flat, fn)
        return jax.tree.map(self._shaped, values), jax.tree.map(self._shaped, errors)

    def summary(self) -> str:
        """The estimates and, for each kind of failure, how many, which, and what to try."""
        return summarise(self)

    def to_dict(self) -> dict[str, np.ndarray]:
        """The columns of `to_frame`, which any data frame library can take."""
        flat = self.flat
        columns = list((self.labels or {}).items())
        if len(self.shape) > 1:
            columns += [(f"index_{axis}", index.ravel()) for axis, index in enumerate(np.indices(self.shape))]
        for index, name in enumerate(self.names):
            columns += [(name, flat.params[:, index]), (f"{name}_se", flat.std_errors[:, index])]
        optional = {"noise_scale": flat.noise_scale, "modes_found": flat.modes_found}
        columns += [(name, values) for name, values in optional.items() if values is not None]
        statuses = np.array([status.name.lower() for status in Status], object)[flat.status]
        table: dict[str, Any] = {}
        for name, values in [*columns, ("log_posterior", flat.log_posterior), ("status", statuses)]:
            while name in table:
                name += "_"
            table[name] = values
        return table

    def to_frame(self) -> "pandas.DataFrame":
        """One row for each problem: its labels, `k` and `k_se` for each parameter, `log_posterior` and `status`."""
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_frame needs pandas. Install it, or use to_dict().") from error
        return pandas.DataFrame(self.to_dict())

    def __repr__(self) -> str:
        return self.summary()
