"""Table files, each as a relation that DuckDB can query, whose cells are called c0, c1 and so on.

No text of the user's enters the SQL: columns go by their places, and paths are passed as values.
"""

import csv
import glob
import gzip
import itertools
import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxmap.names import choices

_DELIMITERS, _MOST_TITLE_ROWS, _LONGEST_LINE = ",;\t|", 200, 2**21
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class Source:
    """`cells` is a view with a column for each of the `headings`, and `overflow`, for cells beyond the last."""

    path: Path
    headings: list[str]
    delimiter = ""

    def locate(self, column: int, cell: str) -> str:
        """Where a column first holds this text."""
        raise NotImplementedError

    def find(self, name: str, others: Collection[str] = ()) -> int:
        """A column's place. Letter case and spaces count only where they tell two apart. `others` are known names."""
        exact = [place for place, heading in enumerate(self.headings) if heading == name]
        found = exact or [place for place, heading in enumerate(self.headings) if _folded(heading) == _folded(name)]
        if len(found) > 1:
            places = " and ".join(str(place + 1) for place in found)
            raise ValueError(f"{name!r} could be any of the columns {places} of {self.path}. Rename all but one.")
        if not found:
            known = [*filter(None, self.headings), *others]
            undecoded = "\ufffd" in "".join(known)
            hint = ' The file is not in UTF-8: name its encoding, as in encoding = "cp1252".' * undecoded
            raise ValueError(f"{self.path} has no column {name!r}. {choices(name, known)}{hint}")
        return found[0]


def open_source(database: Any, path: Path, wanted: Collection[str], encoding: str, scratch: Path) -> Source:
    """`wanted` are names that the header should hold."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"PAR1":
        return _Parquet(database, path)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{path} is a workbook or an archive. Save the table as CSV, TSV or Parquet.")
    opener = gzip.open if magic[:2] == b"\x1f\x8b" else open
    return _Text(database, path, opener, wanted, encoding, scratch / "rows.csv")


class _Parquet(Source):
    def __init__(self, database: Any, path: Path) -> None:
        import pyarrow.parquet

        self.path, self._database = path, database
        self.headings = [name.strip() for name in pyarrow.parquet.read_schema(path).names]
        columns = ", ".join(f"#{place + 1} AS c{place}" for place in range(len(self.headings)))
        table = database.read_parquet(glob.escape(str(path.resolve())), hive_partitioning=False)
        table.project(f"{columns}, NULL::VARCHAR AS overflow").create_view("cells")

    def locate(self, column: int, cell: str) -> str:
        numbered = f"SELECT c{column}::VARCHAR AS cell, row_number() OVER () AS row FROM cells"
        query = f"SELECT min(row) FROM ({numbered}) WHERE cell = ?"
        return f"row {self._database.execute(query, [cell]).fetchall()[0][0]}"


class _Text(Source):
    """The rows below the header are first copied, in UTF-8 with one kind of line end."""

    def __init__(
        self, database: Any, path: Path, opener: Any, wanted: Collection[str], encoding: str, copy: Path
    ) -> None:
        self.path, self._copy = path, copy
        with opener(path, "rb") as raw:
            encoding = encoding or json.detect_encoding(raw.read(4))  # UTF-8, unless a byte-order mark says otherwise
        # A byte that is not text matters only in a column that is used, and is caught there.
        with (
            opener(path, "rt", encoding=encoding, errors="replace") as file,
            copy.open("w", encoding="utf-8", newline="") as rows,
        ):
            top = [line.lstrip("\ufeff") for _ in range(_MOST_TITLE_ROWS) if (line := file.readline(_LONGEST_LINE))]
            self.delimiter, self._above, self.headings = _find_header(top, wanted, path)
            quoted, tail = False, ""
            for block in itertools.chain(["".join(top[self._above :])], iter(lambda: file.read(2**20), "")):
                rows.write(block)
                quoted, tail = quoted or '"' in block, tail[-(2**16) :] + block[-(2**16) :]
            # DuckDB silently drops all that follows a quote left open. This blank row turns that into an error.
            rows.write('\n"\t"\n' * quoted)
        self._refuse_totals(tail)
        count = len(self.headings)
        columns = {f"c{place}": "VARCHAR" for place in range(count + 2)}
        table = database.read_csv(
            glob.escape(str(copy)), auto_detect=False, header=False, columns=columns, delimiter=self.delimiter,
            quotechar='"', escapechar='"', lineterminator="\\n", null_padding=True, parallel=not quoted,
        )  # fmt: skip
        spare = f"c{count}, c{count + 1}"
        table.project(f"* EXCLUDE ({spare}), coalesce({spare}) AS overflow").create_view("cells")

    def locate(self, column: int, cell: str) -> str:
        with self._copy.open(encoding="utf-8", newline="") as file:
            reader = csv.reader(file, delimiter=self.delimiter, skipinitialspace=True)
            for number, row in enumerate(reader, self._above + 1):
                cells = row[column:] if column >= len(self.headings) else row[column : column + 1]
                if cell.strip() in map(str.strip, cells):
                    return f"row {number}"
        return "a row"

    def _refuse_totals(self, tail: str) -> None:
        rows = [row for row in _rows(tail.splitlines()[-50:], self.delimiter) if any(row)]
        for place, cell in enumerate(rows[-1][:2] if len(rows) > 2 else ()):
            if _TOTAL.fullmatch(cell) and not any(row[place : place + 1] == [cell] for row in rows[:-1]):
                raise ValueError(
                    f"The last row of {self.path} is marked {cell!r}, so it looks like totals and not data. Delete it."
                )


def _rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    for line in lines:
        reader = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
        yield [cell.strip() for cell in next(reader, [])]


def _find_header(top: list[str], wanted: Collection[str], path: Path) -> tuple[str, int, list[str]]:
    """The delimiter, the lines up to the header's end, and the headings.

    The header is the line that holds the most of the wanted names and, of those, is the first of the usual width.
    """
    names, candidates = set(map(_folded, wanted)), []
    for delimiter in _DELIMITERS:
        rows = list(_rows(top, delimiter))
        widths = sorted(len(row) for row in rows if any(row))
        for index, row in enumerate(rows):
            if any(row):
                usual, filled = widths[len(widths) // 2], sum(map(bool, row))
                score = len(names.intersection(map(_folded, row))), min(filled, usual), -index
                candidates.append((score, delimiter, index))
    if not candidates:
        raise ValueError(f"{path} is empty.")
    _, delimiter, index = max(candidates, key=lambda candidate: candidate[0])
    reader = csv.reader(top[index:], delimiter=delimiter, skipinitialspace=True)  # a quoted heading may span lines
    headings = [heading.strip() for heading in next(reader)]
    return delimiter, index + reader.line_num, headings


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
