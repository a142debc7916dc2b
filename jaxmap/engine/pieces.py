"""Cutting a part of a batch into the pieces that are handed out."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxmap.data.batch import Ids, as_index
from jaxmap.engine.sizing import Sizes


class Piece(NamedTuple):
    part: int  # its number in the job
    span: range  # among that part's problems
    ids: Ids

    @property
    def index(self) -> Any:  # type: ignore[override]
        return as_index(self.ids)


class Cutter:
    """A piece fills one call of the compiled program.

    Where each piece has a cost of its own, a file or a trip to a worker, pieces grow until one takes `seconds` or
    holds `most` problems.
    """

    def __init__(self, sizes: Sizes, seconds: float, most: int) -> None:
        self.sizes, self.seconds, self.most, self.size = sizes, seconds, most, sizes.capacity

    def record(self, count: int, seconds: float) -> None:
        """Learn from a piece that has been done."""
        wanted = min(count * self.seconds / max(seconds, 1e-6), self.most)
        self.size = self.sizes.capacity * max(1, int(wanted / self.sizes.capacity))

    def spans(self, count: int, width: Callable[[], int], done: Sequence[range] = ()) -> Iterator[range]:
        """Spans that cover the problems once. Those that a checkpoint has `done` are kept as they are."""
        first = 0
        for span in [*done, range(count, count)]:
            if first <= span.start and span.stop <= count:
                yield from self._fill(range(first, span.start), width)
                yield from [span] * bool(span)
                first = span.stop

    def _fill(self, rest: range, width: Callable[[], int]) -> Iterator[range]:
        """Rounds of equal spans that come out even over the workers, and are not so small that lanes stand idle."""
        while rest:
            workers = width()
            rounds = math.ceil(len(rest) / (self.size * workers))
            size = max(math.ceil(len(rest) / (rounds * workers)), min(self.sizes.capacity, 2 * self.sizes.lanes))
            size = size if self.sizes.on_cpu else self.size  # a whole chunk is copied to a GPU, however full
            taken, rest = rest[: size * workers], rest[size * workers :]
            yield from (taken[first : first + size] for first in range(0, len(taken), size))
