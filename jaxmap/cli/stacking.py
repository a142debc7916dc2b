"""The columns of cells that a config can name: those of the file, or those that `[stack]` makes of a wide one."""

import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jaxmap.cli.config import Stack
from jaxmap.cli.layout import ROW_NAMES, TOTAL, is_number
from jaxmap.cli.sources import VIEW, Notation, Source, Stored, bound

HEADING, CELL = "heading", "cell"  # the two stacked columns, in SQL
_BETWEEN = "\x1f"  # headings, which reach DuckDB far sooner as one text than as a list
_INDEX = re.compile(rf"{ROW_NAMES}|__index_level_\d+__|Unnamed: 0")  # as R and pandas write one
_TIMES = {Notation.TIME, Notation.DATE}


class Column(NamedTuple):
    cell: str  # its name in SQL
    heading: str
    place: int | None = None  # in the file, unless it is stacked
    stored: Stored | None = None


class Cells:
    """The rows of a source in long form. Each has its `line`, which is a `Reason` if it is no data, and its `place`."""

    def __init__(self, database: Any, source: Source, stack: Stack | None) -> None:
        self.source, self._database = source, database
        self._used: set[int] = set()
        self._stacked: dict[str, Column] = {}
        self.kept: Collection[int] = range(len(source.headings))
        self.notes = list(source.notes)
        self.has_replicates = False
        self._places: list[int] = []
        self._unnested = "0 AS place"
        self._wanted = "true"
        if stack:
            self._plan(stack)
        # A header comes to light by a heading that no row of data would hold.
        self.probe = next((p for p in self.kept if source.headings[p] and not is_number(source.headings[p])), None)
        self._line = source.reason(self.probe)

    def _plan(self, stack: Stack) -> None:
        source, headings = self.source, self.source.headings
        kept = {source.find(name) for name in stack.keep}
        kept |= {place for place, heading in enumerate(headings) if _INDEX.fullmatch(heading)}
        places, names, owner = list[int](), list[str](), None
        for place, heading in enumerate(headings):
            # A column with no heading is a replicate of the one on its left, unless an empty one parts them.
            if heading:
                owner = None if place in kept else heading
            elif not headings[place - 1] and not source.first_cells(place - 1):
                owner = None
            if owner:
                places.append(place)
                names.append(owner)
        if not places:
            raise ValueError(
                f"[stack] keeps every column of {source.path}, and so stacks none. {source.advice_on_headings()}"
            )
        for name in filter(TOTAL.fullmatch, names):
            raise ValueError(f"The column {name!r} of {source.path} looks like totals. Add it to keep in [stack].")
        for name in {stack.name, stack.value} & {headings[place] for place in kept}:
            raise ValueError(f"[stack] both keeps and makes a column called {name!r}. Choose another name.")

        values, stored = self._values(places)
        self.kept = sorted(kept)
        self._stacked = {stack.name: Column(HEADING, stack.name), stack.value: Column(CELL, stack.value, None, stored)}
        self._places = places
        self._unnested = (
            f"unnest({values}) AS cell, unnest(range({len(places)})) AS place, unnest({self._listed(names)}) AS heading"
        )
        self._wanted = "(line = 0 OR place = 0)"  # a line that is no data is counted once
        self.notes.append(f"Stacked {len(places):,} columns as {stack.name!r} and {stack.value!r}.")
        if unnamed := [place for place in places if not headings[place]]:
            self._unnested += f", unnest({self._listed([headings[place] for place in places])}) AS own_heading"
            self._wanted += " AND (own_heading != '' OR trim(cell) != '')"
            if count := sum(bool(source.first_cells(place)) for place in unnamed):
                self.has_replicates = True
                self.notes.append(f"Took {count:,} with no heading for replicates of the nearest on their left.")

    def _values(self, places: list[int]) -> tuple[str, Stored | None]:
        """A list of the stacked cells: numbers if they all are, and otherwise text."""
        kinds = [self.source.stored(place) for place in places]
        stored = [kind for kind in kinds if kind]
        notations = {kind.notation for kind in stored}
        if len(notations) > 1 and notations & _TIMES:
            name = next(
                self.source.headings[p] for p, k in zip(places, kinds, strict=True) if k and k.notation in _TIMES
            )
            raise ValueError(f"The column {name!r} of {self.source.path} holds times. Add it to keep in [stack].")
        if len(stored) < len(places):
            return self.source.cells(places), None
        numbers = (kind.number.format(self.source.cell(place)) for place, kind in zip(places, stored, strict=True))
        return f"[{', '.join(numbers)}]", Stored(
            "DOUBLE", notations.pop() if len(notations) == 1 else Notation.POINT, "{0}"
        )

    def _listed(self, texts: list[str]) -> str:
        joined = _BETWEEN.join(text.replace(_BETWEEN, " ") for text in texts)
        return f"string_split({bound(self._database, joined)}, '{_BETWEEN}')"

    @property
    def is_stacked(self) -> bool:
        return bool(self._stacked)

    def find(self, name: str, others: Collection[str] = ()) -> Column:
        if name in self._stacked:
            return self._stacked[name]
        place = self.source.find(name, [*others, *self._stacked])
        if place not in self.kept:
            raise ValueError(f"[stack] makes rows of the column {name!r}. To use it as a column, add it to keep.")
        heading = self.source.headings[place]
        if heading != name and (note := f"Took the column {heading!r} for {name!r}.") not in self.notes:
            self.notes.append(note)
        return self.at(place)

    def at(self, place: int) -> Column:
        self._used.add(place)
        return Column(f"kept{place}", self.source.headings[place], place, self.source.stored(place))

    def flags(self) -> dict[str, bool]:
        """Each column's name, and whether it looks as if it holds true and false."""
        source = self.source
        places = {source.headings[place]: place for place in self.kept if source.headings[place]}
        stacked = {
            name: column.cell == CELL and source.holds_flags(self._places[0]) for name, column in self._stacked.items()
        }
        return {name: source.holds_flags(place) for name, place in places.items()} | stacked

    def unnamed(self, used: Collection[int | None]) -> Iterator[tuple[str, Column]]:
        """Each column with no heading that is not stacked, and the heading on its left, if that is in use."""
        headings, stacked, owner = self.source.headings, set(self._places), 0
        for place, heading in enumerate(headings):
            owner = place if heading else owner
            if not heading and place not in stacked and (self.is_stacked or owner in used):
                yield headings[owner], self.at(place)

    def describe(self, column: Column, place: int) -> str:
        """Its name in the file, for a row with this `place`."""
        place = self._places[place] if column.place is None else column.place
        return f"column {self.source.headings[place]!r}" if self.source.headings[place] else f"column {place + 1}"

    def sql(self, *, numbered: bool, first: int | None = None) -> str:
        """Of all the file's rows, or of the `first` few. To number each `record` takes the reading to one thread."""
        kept = "".join(f"{self.source.cell(place)} AS kept{place}, " for place in sorted(self._used))
        rows = VIEW if first is None else f"(FROM {VIEW} LIMIT {first})"
        record = "row_number() OVER ()" if numbered else "0"
        lines = f"SELECT *, {record} AS record, ({self._line})::USMALLINT AS line FROM {rows}"
        return f"FROM (SELECT {kept}record, line, {self._unnested} FROM ({lines})) WHERE {self._wanted}"
