"""Cutting a part of a batch into chunks."""

import math
from collections.abc import Callable, Iterator, Sequence

from jaxmap.engine.sizing import Sizes

_LEAST_SECONDS = 1e-6  # that a chunk is taken to last, whatever the clock says
_LEAST_TILES = 2  # in a chunk, or else its lanes would stand idle


class Cutter:
    """A chunk fills one call of the compiled program.

    Where each chunk has a cost of its own, a file or a trip to a worker, chunks grow until one takes `seconds` or
    holds `most` problems.
    """

    def __init__(self, sizes: Sizes, seconds: float, most: int) -> None:
        self.sizes, self.seconds, self.most, self.size = sizes, seconds, most, sizes.capacity

    def record(self, count: int, seconds: float) -> None:
        """Learn from a chunk that has been done."""
        wanted = min(count * self.seconds / max(seconds, _LEAST_SECONDS), self.most)
        self.size = self.sizes.capacity * max(1, int(wanted / self.sizes.capacity))

    def cut(self, count: int, width: Callable[[], int], finished: Sequence[range] = ()) -> Iterator[range]:
        """Positions that cover so many problems once. Those that a checkpoint has `finished` are kept as they are."""
        first = 0
        for positions in finished:
            if positions and first <= positions.start and positions.stop <= count:
                yield from self._fill(range(first, positions.start), width)
                yield positions
                first = positions.stop
        yield from self._fill(range(first, count), width)

    def _fill(self, rest: range, width: Callable[[], int]) -> Iterator[range]:
        """Rounds of equal chunks that come out even over the workers."""
        while rest:
            workers = width()
            rounds = math.ceil(len(rest) / (self.size * workers))
            even = math.ceil(len(rest) / (rounds * workers))
            least = min(self.sizes.capacity, _LEAST_TILES * self.sizes.lanes)
            size = max(even, least) if self.sizes.on_cpu else self.size  # a whole chunk is copied to a GPU anyway
            taken, rest = rest[: size * workers], rest[size * workers :]
            yield from (taken[first : first + size] for first in range(0, len(taken), size))
