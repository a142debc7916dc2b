"""What the cells of a table mean, in SQL: labels, numbers as people write them, and missing values."""

from typing import Any

from jaxmap.cli.sources import Source

_MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'null', 'none', '.', '<na>')"
SPACES = " \t\u00a0"
_GAPS = " \u00a0\u202f\u2019''"  # between thousands, whatever the decimal mark


def _trimmed(place: int) -> str:
    return f"trim(c{place}::VARCHAR, '{SPACES}')"


def _label(place: int, trim: bool) -> str:
    edges = " OR ".join(f"{side}(c{place}, '{space}')" for side in ("prefix", "suffix") for space in SPACES)
    # Trimming every cell would be slow.
    return f"nullif(CASE WHEN {edges} THEN {_trimmed(place)} ELSE c{place} END, '')" if trim else f"c{place}"


def _grouped(mark: str) -> str:
    """A number with separators between its thousands, and this decimal mark."""
    other = "," if mark == "." else "."
    return rf"[-+]?[1-9]\d{{0,2}}([{other}{_GAPS}]\d{{3}})+([{mark}]\d*)?"


def _number(place: int, mark: str | None) -> str:
    """With no decimal `mark`, only plain numbers are read, which is much faster."""
    if mark is None:
        return f"TRY_CAST(c{place} AS DOUBLE)"
    cell, other = f"replace(lower({_trimmed(place)}), '\u2212', '-')", "," if mark == "." else "."
    plain = f"""CASE WHEN {cell} IN ('true', 'false') THEN ({cell} = 'true')::INTEGER::VARCHAR
        WHEN regexp_full_match({cell}, '{_grouped(mark)}') THEN regexp_replace({cell}, '[{other}{_GAPS}]', '', 'g')
        WHEN NOT contains({cell}, '{other}') THEN {cell} END"""
    return f"TRY_CAST(replace({plain}, ',', '.') AS DOUBLE)"


def query(database: Any, source: Source, labels: list[int], marks: dict[int, str | None], *, trim: bool) -> str:
    """Columns k0, k1, ... for the labels, v0, v1, ... for the numbers, and `fault`: a place, a colon and a bad cell.

    Blank rows are dropped. In a text file, a row that fills only the first of three or more cells is a note.
    Its labels lose the spaces around them if `trim` is set.
    """
    count, texts = len(source.headings), [kind == "VARCHAR" for kind in map(str, database.view("cells").types)]
    lone = (
        f"coalesce({', '.join(f'c{place}' for place in range(1, count))}, overflow) IS NULL"
        if count > 1
        else "overflow IS NULL"
    )
    note = lone if source.delimiter and count > 2 else "false"
    blank = f"CASE WHEN {lone} THEN coalesce({_trimmed(0)}, '') = '' ELSE false END" if source.delimiter else "false"
    # The header comes again where two exports were joined.
    again = f"c{next(iter(marks))} = getvariable('heading') AND TRY_CAST(getvariable('heading') AS DOUBLE) IS NULL"
    kept = f"NOT {blank} AND NOT coalesce({again}, false)" if source.delimiter else "true"
    database.execute("SET VARIABLE heading = ?", [source.headings[next(iter(marks))]])
    keys = [
        f"CASE WHEN NOT note THEN {_label(place, trim and bool(source.delimiter))} END AS k{i}"
        for i, place in enumerate(labels)
    ]
    values = [
        f"{_number(place, mark if texts[place] else None)} AS v{i}" for i, (place, mark) in enumerate(marks.items())
    ]
    faults = [f"WHEN overflow IS NOT NULL AND trim(overflow) != '' THEN '{count}:' || overflow"] + [
        f"WHEN CASE WHEN v{i} IS NULL AND NOT note THEN lower({_trimmed(place)}) NOT IN {_MISSING} END "
        f"THEN '{place}:' || c{place}::VARCHAR"
        for i, place in enumerate(marks)
    ]
    outputs = [*keys, *(f"v{i}" for i in range(len(marks))), f"CASE {' '.join(faults)} END AS fault"]
    return f"SELECT {', '.join(outputs)} FROM (SELECT *, {note} AS note, {', '.join(values)} FROM cells WHERE {kept})"


def find_marks(database: Any, source: Source, places: list[int]) -> dict[int, str | None]:
    """Each column's decimal mark, from its own cells or else from the others'. 1,234 alone does not tell."""

    def shows(place: int, mark: str) -> str:
        cell, other = f"replace({_trimmed(place)}, '\u2212', '-')", "," if mark == "." else "."
        pattern = rf"[-+]?[\d{other}{_GAPS}]*[{mark}]\d+([eE][-+]?\d+)?"
        return (
            f"count_if(regexp_full_match({cell}, '{pattern}') AND NOT regexp_full_match({cell}, '{_grouped(other)}'))"
        )

    def doubt(place: int) -> str:
        marks = ".," if source.delimiter == ";" else ","
        pattern = rf"[-+\x{{2212}}]?[1-9]\d{{0,2}}[{marks}]\d{{3}}"
        return f"min({_trimmed(place)}) FILTER (regexp_full_match({_trimmed(place)}, '{pattern}'))"

    columns = ", ".join(f"({shows(place, '.')}, {shows(place, ',')}, {doubt(place)})" for place in places)
    found = dict(zip(places, database.sql(f"SELECT {columns} FROM cells").fetchall()[0], strict=True))
    own = {place: "." if points >= commas else "," for place, (points, commas, _) in found.items() if points or commas}
    usual = set(own.values())
    for place, (_, _, cell) in found.items():
        if place not in own and cell and len(usual) != 1:
            raise ValueError(
                f"{source.path}, {source.locate(place, cell)}, column {source.headings[place]!r}: {cell!r} could be a "
                'decimal or thousands. Say which mark is the decimal one, with decimal = "," or decimal = ".".'
            )
    return {place: own.get(place, min(usual, default=".")) for place in places}
