"""The entries that empirical Bayes learns, and how it reaches a variance of zero.

A prior of no width cannot be evaluated, and a very narrow one loses every digit of its derivatives. So the search
stays a margin away from each bound. If it ends on that margin, the margin shrinks until that gains no more evidence.
A start in the wrong units is such a narrow prior too, so a bound is believed only after a look at wider ones.
"""

from collections.abc import Callable, Mapping

import numpy as np

from jaxmap import constraints
from jaxmap.base.names import choices, is_reference
from jaxmap.constraints import Constraint
from jaxmap.data.batch import Batch
from jaxmap.inference.outer import Expansion, maximise
from jaxmap.model import Model
from jaxmap.objective.coordinates import Layout
from jaxmap.objective.support import Support
from jaxmap.solvers.answer import Answer
from jaxmap.status import Status

_FIRST_MARGIN, _SHRINK, _MOST_ROUNDS = 1e-3, 0.03, 20  # margins are shares of the start's distance from the bound
_WIDENING, _MOST_WIDENINGS = 10.0, 60  # of a scale, at each look
_CLEAR_FALL = 1.0  # in log evidence, after which no wider scale is tried
_MOST_RESTARTS = 4
_RIDGE = 1e-6  # added to a matrix's diagonal, as a share of it


class Hyperparameters:
    def __init__(self, learn: Mapping[str, Constraint | None], batch: Batch) -> None:
        if not isinstance(learn, Mapping) or not learn:
            raise TypeError('learn must map names to a constraint or None: {"tau": jaxmap.positive}.')
        for name, constraint in learn.items():
            if name not in batch.shared:
                raise ValueError(
                    f"learn names {name!r}, which is not shared. Only an entry of shared= can be learned, and its "
                    f"value there is the start. {choices(name, batch.shared)}"
                )
            if not isinstance(constraint, Constraint | None) or any(
                map(is_reference, (constraint or constraints.real).stated_bounds())
            ):
                raise TypeError(f"learn[{name!r}] is {constraint!r}. Use None, or a constraint with numbers for ends.")
        starts = {name: batch.shared[name].astype(float) for name in sorted(learn)}
        self.learn, self.layout = dict(learn), Layout.of(starts)
        self.start, self.margin = np.hstack([value.ravel() for value in starts.values()]), _FIRST_MARGIN

        support = Support(Model(lambda *_: 0, init=starts, constraints=learn), self.layout)
        self.low, self.high = np.full((2, self.layout.size), [[-np.inf], [np.inf]])
        self.diagonal = np.zeros(self.layout.size, bool)
        for name, low, high, diagonal in zip(
            starts, *map(self.layout.split, (self.low, self.high, self.diagonal)), strict=True
        ):
            constraint, start = learn[name] or constraints.real, starts[name]
            if not constraint.has_own_box:
                lowest, highest = constraint.stated_bounds()
                low[...] = -np.inf if lowest is None else lowest
                high[...] = np.inf if highest is None else highest
            diagonal[...] = constraint.variances(start.shape)
            if not (np.all((low < start) & (start < high)) and support.allows(name, start, {})):
                raise ValueError(
                    f"shared[{name!r}] is {start}, but a start must be finite and strictly inside its constraint."
                )

    def values(self, point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the model sees at a point of the search, and its slope in each element."""
        slopes = 1 + _RIDGE * self.diagonal
        return slopes * point + self.margin**2 * self.start * self.diagonal, slopes

    def entries(self, point: np.ndarray) -> dict[str, np.ndarray]:
        return self.layout.unflatten(self.values(point)[0])

    def settle(
        self, expand: Callable[[np.ndarray], Expansion], point: np.ndarray, tolerance: float, steps: int
    ) -> tuple[Answer, np.ndarray]:
        """`maximise`, and again from wherever a wider scale has more evidence than a bound or a failure."""
        for _ in range(_MOST_RESTARTS):
            answer, point = self.maximise(expand, point, tolerance, steps, settle=True)
            if answer.status == Status.CONVERGED and not self._is_narrow(answer, point):
                return answer, point
            wider, best = point, float(answer.log_likelihood)
            for index in np.flatnonzero(np.isfinite(self.low) | np.isfinite(self.high) | self.diagonal):
                wider, best = self._widened(expand, wider, best, int(index), tolerance)
            if wider is point:
                return answer, point
            moved = wider != point
            point, self.start, self.margin = wider, np.where(moved, wider, self.start), _FIRST_MARGIN
            point = np.clip(point, *self._inner_bounds())
        return answer._replace(status=np.int8(Status.MAX_STEPS)), point

    def _widened(
        self, expand: Callable[[np.ndarray], Expansion], point: np.ndarray, best: float, index: int, tolerance: float
    ) -> tuple[np.ndarray, float]:
        """The point with most evidence as one element moves away from its nearer bound, if that gains anything."""
        low, high = (0.0, np.inf) if self.diagonal[index] else (self.low[index], self.high[index])
        value = self.values(point)[0][index]
        bound, factor = low if value - low < high - value else high, _WIDENING ** (1 + self.diagonal[index])
        found, trial, needed = point, point.copy(), best + 0.1 * tolerance
        for _ in range(_MOST_WIDENINGS):
            trial[index] = value = bound + factor * (value - bound)
            evidence = float(expand(trial.copy()).value) if low < value < high else np.nan
            if not evidence > best - _CLEAR_FALL:
                break
            if evidence > max(best, needed):
                found, best = trial.copy(), evidence
        return found, best

    def _inner_bounds(self) -> list[np.ndarray]:
        return [
            end + self.margin * np.nan_to_num(self.start - end, posinf=0, neginf=0) for end in (self.low, self.high)
        ]

    def _is_narrow(self, answer: Answer, point: np.ndarray) -> bool:
        return bool(answer.at_bound.any() or np.any(point[self.diagonal] < self.margin**2 * self.start[self.diagonal]))

    def maximise(
        self,
        expand: Callable[[np.ndarray], Expansion],
        point: np.ndarray,
        tolerance: float,
        steps: int,
        *,
        settle: bool,
    ) -> tuple[Answer, np.ndarray]:
        """The answer, with its bounds exact, and the point of the search. To `settle` is to shrink the margin."""
        inside = {n: constraints.interval(f"low {n}", f"high {n}") for n, c in self.learn.items() if _is_an_interval(c)}
        last = -np.inf
        for _ in range(_MOST_ROUNDS):
            low, high = self._inner_bounds()
            bounds = {
                f"{side} {n}": v
                for side, end in [("low", low), ("high", high)]
                for n, v in self.layout.unflatten(end).items()
            }
            answer, point = maximise(expand, point, self.layout, self.learn | inside, bounds, tolerance, steps)
            gained = answer.status == Status.CONVERGED and answer.log_likelihood - last > 0.1 * tolerance
            if not (settle and gained and self._is_narrow(answer, point)):
                break
            last, self.margin = answer.log_likelihood, self.margin * _SHRINK
        else:  # the evidence is still rising, so it is infinite on the bound
            unknown = {name: np.nan * getattr(answer, name) for name in ("std_errors", "covariance")}
            answer = answer._replace(status=np.int8(Status.NO_MODE), **unknown)
        bound = np.where(answer.params <= low, self.low, np.where(answer.params >= high, self.high, answer.params))
        return answer._replace(params=np.where(answer.at_bound, bound, self.values(answer.params)[0])), point


def _is_an_interval(constraint: Constraint | None) -> bool:
    return constraint is not None and constraint != constraints.real and not constraint.has_own_box
