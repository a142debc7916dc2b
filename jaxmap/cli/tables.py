"""A table file as a batch of groups. Rows stream through to files on disk, so memory grows only with the groups."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxmap.cli import cells
from jaxmap.cli.sources import Source
from jaxmap.data.batch import Batch
from jaxmap.data.groups import rows_of_groups
from jaxmap.engine.answers import free_memory
from jaxmap.engine.devices import core_count
from jaxmap.files import disk_array

ROWS_AT_ONCE = 2**18


def connect(scratch: Path) -> Any:
    threads = min(core_count(), 8)
    settings = {
        "threads": threads,
        "memory_limit": f"{min(free_memory() // 2, max(2**30, threads * 2**28))}B",  # past which it sorts on disk
        "temp_directory": str(scratch / "sorting"),
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
    }
    database = duckdb.connect(config=settings)  # type: ignore[arg-type]
    database.execute("SET enable_progress_bar = false; SET streaming_buffer_size = '64MB'")
    return database


class Table(NamedTuple):
    batch: Batch
    labels: pa.Table  # a row for each group
    rows: int
    left_out: int


@dataclass(frozen=True)
class _Labels:
    """A column of labels that becomes NumPy's only a few at a time."""

    column: Any

    def __getitem__(self, index: Any) -> np.ndarray:
        return (self.column[index] if isinstance(index, slice) else self.column.take(index)).to_numpy()


class _BadCell(ValueError):
    pass


class _Runs(NamedTuple):
    """Rows on disk, and each run of them that has the same labels."""

    labels: pa.Table
    lengths: np.ndarray
    columns: list[np.ndarray]
    whole: list[bool]  # whether a column holds only whole numbers
    seen: int


def read_groups(
    database: Any, source: Source, by: dict[str, int], numbers: dict[str, int], per_group: Collection[str],
    shared: dict[str, np.ndarray], decimal: str, scratch: Path,
) -> Table:  # fmt: skip
    """`by` and `numbers` give the places of the columns. A row that lacks any of them is left out."""
    places = list(dict.fromkeys(numbers.values()))

    def read(marks: dict[int, str | None]) -> tuple[_Runs, np.ndarray]:
        keys = [f"k{i}" for i in range(len(by))]
        of_cells = functools.partial(cells.query, database, source, [*by.values()], marks)
        for query in _arrangements(database, of_cells, keys):
            runs = _stream(database, query, source, keys, scratch)
            if runs and (order := _order(database, runs.labels, bool(source.delimiter))) is not None:
                return runs, order
        raise AssertionError("sorting brings each group's rows together")

    found = None
    if not decimal and source.delimiter != ";":
        with contextlib.suppress(_BadCell):
            found = read(dict.fromkeys(places))
    runs, order = found or read(
        dict.fromkeys(places, decimal) if decimal else cells.find_marks(database, source, places)
    )
    firsts, lengths = (np.cumsum(runs.lengths) - runs.lengths), runs.lengths
    if not lengths.sum():
        reason = (
            f"each of its {runs.seen:,} rows lacks one of {[*by, *numbers]}" if runs.seen else "it has only a header"
        )
        raise ValueError(f"There is nothing to fit in {source.path}: {reason}.")

    labels = runs.labels.take(order).rename_columns(list(by)) if by else pa.table({})
    columns = {name: _typed(runs, places.index(place), scratch) for name, place in numbers.items()}
    own = {
        name: _one_each(name, columns.pop(name), firsts, lengths, runs.labels)[order]
        for name in per_group
        if name in numbers
    }
    rows = rows_of_groups(columns, firsts[order], lengths[order])
    groups: Any = {name: _Labels(labels[name]) for name in by}
    batch = Batch((len(order),), range(len(order)), own, shared, rows, groups, scratch=scratch)
    return Table(batch, labels, runs.seen, runs.seen - int(lengths.sum()))


def _arrangements(database: Any, query: Callable[..., str], keys: list[str]) -> Iterator[str]:
    """Ever costlier ways to bring each group's rows together, the first of which is that they already are."""
    yield query(trim=False)
    database.execute(f"CREATE OR REPLACE TEMPORARY TABLE rows AS {query(trim=True)}")
    for order in (f"hash({', '.join(keys)})", ", ".join(keys)):  # hashes sort faster, but two may be the same
        yield f"FROM rows ORDER BY {order}, rowid"


def _stream(database: Any, query: str, source: Source, keys: list[str], scratch: Path) -> _Runs | None:
    """It gives up at once if the first block shows that some group's rows lie apart."""
    reader, seen, last = database.sql(query).to_arrow_reader(ROWS_AT_ONCE), 0, None
    heads, lengths = list[Any](), list[np.ndarray]()
    names = [name for name in reader.schema.names if name.startswith("v")]
    whole = [True] * len(names)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context((scratch / name).open("wb")) for name in names]
        for block in reader:
            _raise_faults(block["fault"], source)
            seen += len(block)
            for key in keys:
                block = block.filter(block[key].is_valid()) if block[key].null_count else block
            if not len(block):
                continue
            values = [block[name].to_numpy(zero_copy_only=False) for name in names]
            kept = ~np.logical_or.reduce([np.isnan(column) for column in values])
            for index, (file, column) in enumerate(zip(files, values, strict=True)):
                column = column if kept.all() else column[kept]
                whole[index] = whole[index] and bool(np.all((np.abs(column) < 2**53) & (np.floor(column) == column)))
                file.write(column.data)
            changes = np.arange(len(block)) == 0
            for key in keys:
                changes[1:] |= pc.not_equal(block[key][1:], block[key][:-1]).to_numpy(zero_copy_only=False)
            starts = np.flatnonzero(changes)
            labels, counts = block.select(keys).take(starts), np.add.reduceat(kept, starts, dtype=np.int64)
            if last is not None and (not keys or labels.slice(0, 1).equals(last)):
                lengths[-1][-1] += counts[0]
                labels, counts = labels.slice(1), counts[1:]
            if keys and not heads and _order(database, pa.Table.from_batches([labels]), False) is None:
                return None
            if len(counts):
                heads.append(labels)
                lengths.append(counts)
                last = labels.slice(len(counts) - 1)
    all_labels = pa.Table.from_batches(heads, pa.schema([reader.schema.field(key) for key in keys]))
    _refuse_undecoded(all_labels, source)
    counts = np.concatenate([np.zeros(0, np.int64), *lengths])
    columns = [np.asarray(np.memmap(scratch / name, float, "r")) if counts.sum() else np.zeros(0) for name in names]
    return _Runs(all_labels, counts, columns, whole, seen)


def _raise_faults(faults: Any, source: Source) -> None:
    if faults.null_count < len(faults):
        place, _, cell = faults.drop_null()[0].as_py().partition(":")
        where = f"{source.path}, {source.locate(int(place), cell)}"
        if int(place) == len(source.headings):
            raise ValueError(f"{where} has more cells than the header. Quote any that holds {source.delimiter!r}.")
        raise _BadCell(f"{where}, column {source.headings[int(place)]!r}: {cell.strip()[:80]!r} is not a number.")


def _refuse_undecoded(labels: pa.Table, source: Source) -> None:
    for column in labels.columns if source.delimiter else ():
        for label in column.filter(pc.match_substring(column, "\ufffd"))[:1]:
            raise ValueError(
                f"The label {label.as_py()!r} in {source.path} is not in UTF-8. Name its encoding in the config, "
                'as in encoding = "cp1252".'
            )


def _order(database: Any, labels: pa.Table, trimmed: bool) -> np.ndarray | None:
    """The runs in the order of their labels, numbers by value. `None` if two are the same, or need to be `trimmed`."""
    if not labels.num_columns:
        return np.zeros(1, int)
    if trimmed and any(pc.any(pc.not_equal(c, pc.utf8_trim(c, cells.SPACES))).as_py() for c in labels.columns):
        return None
    runs = labels.append_column("run", pa.array(np.arange(len(labels))))
    keys = ", ".join(f"TRY_CAST({key} AS DOUBLE), {key}" for key in labels.column_names)
    order = database.cursor().from_arrow(runs).order(keys).project("run").fetchnumpy()["run"]
    in_order = labels.take(order)
    same = np.logical_and.reduce([pc.equal(column[1:], column[:-1]).to_numpy() for column in in_order.columns])
    return None if same.any() else order


def _typed(runs: _Runs, index: int, scratch: Path) -> np.ndarray:
    """Whole numbers become integers, so that a model can index with them."""
    column = runs.columns[index]
    if not runs.whole[index]:
        return column
    integers = disk_array(scratch, column.shape, np.dtype(np.int64))
    np.copyto(integers, column, casting="unsafe")
    return integers


def _one_each(name: str, column: np.ndarray, firsts: np.ndarray, lengths: np.ndarray, labels: pa.Table) -> np.ndarray:
    filled = np.flatnonzero(lengths)
    low, high = np.minimum.reduceat(column, firsts[filled]), np.maximum.reduceat(column, firsts[filled])
    for run in filled[low != high][:1]:
        group = ", ".join(repr(labels[key][run].as_py()) for key in labels.column_names)
        raise ValueError(
            f"The column {name!r} must have one value for each group, but it varies within {group or 'the table'}."
        )
    values = np.full(len(lengths), np.nan) if len(filled) < len(lengths) else low
    values[filled] = low
    return values
