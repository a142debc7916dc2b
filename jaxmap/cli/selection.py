"""The query that gives each row of a table its labels, its numbers, and the reason why it is fitted or not."""

import ast
import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from jaxmap.cli import cells as text
from jaxmap.cli.expressions import Expression
from jaxmap.cli.faults import Faults, Found, Reading
from jaxmap.cli.lines import LINE_BREAK
from jaxmap.cli.queries import Query, Term, Translator
from jaxmap.cli.sources import Notation, Reason, bound
from jaxmap.cli.stacking import Cells, Column

_SPELT_MANY_WAYS = {Notation.FLAG: "(?i)true|false", Notation.TIME: text.TIME, Notation.DATE: text.DATE}


class Request(NamedTuple):
    """What a config asks of a table."""

    by: list[str]
    numbers: list[str]
    made: Mapping[str, Expression]  # columns, each from those before it
    where: Expression | None
    missing: list[str]
    constants: Mapping[str, float | None]  # the other names of the config, with a value if rows may use it


class Selection:
    """Its query has the columns k0, k1, ... for the labels, v0, v1, ... for the numbers, and `reason`."""

    def __init__(self, database: Any, cells: Cells, request: Request, notations: Mapping[str, Notation]) -> None:
        self._cells, self._source, self._request, self.notations = cells, cells.source, request, notations
        self._database, self._bound = database, functools.cache(functools.partial(bound, database))
        self._query = Query()
        self.read: dict[Column, Term] = {}  # the columns that are read as numbers
        self._words: dict[tuple[str, str], Term] = {}  # whether a column holds a word
        self._made: dict[str, Column | Term] = {}
        self._translate = Translator(self._query, self._number, self._compared, self._labels_so_far)
        for name, expression in request.made.items():
            node = expression.node
            is_alias = isinstance(node, ast.Name) and node.id not in request.constants
            self._made[name] = self._find(str(expression.names[0])) if is_alias else self._translate(node)
        self.labels = list(map(self._label, request.by))
        self.numbers = list(map(self._number, request.numbers))
        self._keep = self._translate(request.where.node) if request.where else None
        terms = [*self.numbers, *filter(None, [self._keep])]
        self._pooled = [term.pools for term in terms if term.pools is not None]
        pooled = frozenset[str]().union(*self._pooled)
        readings = [Reading(c, self.notation(c), self._is_bad(c), c.cell in pooled) for c in self.read]
        self._faults = list(Faults(database, cells, readings, self._is_kept))

    def _find(self, name: str) -> Column | Term:
        if name in self._made:
            return self._made[name]
        if name not in self._request.constants:
            return self._cells.find(name, [*self._made, *self._request.constants])
        if (value := self._request.constants[name]) is None:
            raise ValueError(
                f"{name!r} is a parameter, an array or learned, so where, [columns] and text cannot go with it."
            )
        return self._query.number(self._bound(value))

    def _label(self, name: str) -> Term:
        found = self._find(name) if name in self._made else self._cells.find(name, self._made)
        if isinstance(found, Term):
            return found
        if found.stored or not self._source.delimiter:
            return self._query.define(found.cell)
        label = self._text(found)
        return self._query.define(f"nullif({label.name}, '')", label)

    def _labels_so_far(self) -> list[Term]:
        for name in self._request.by:
            if name in self._request.made and name not in self._made:
                raise ValueError(
                    f"by names {name!r}, so [columns] must make it before any sum, mean or max of a group."
                )
        return list(map(self._label, self._request.by))

    def _text(self, column: Column) -> Term:
        label = text.label(f"{column.cell}::VARCHAR", self._source.oddities)
        return self._query.define(f"replace({label}, '{LINE_BREAK}', chr(10))" if self._source.has_breaks else label)

    def _compared(self, name: str, word: str) -> Term:
        self._words[name, word] = self._has_text(name, word)
        return self._words[name, word]

    def _has_text(self, name: str, word: str) -> Term:
        column = self._find(name)
        if isinstance(column, Term):
            raise ValueError(f"{name!r} is a number, so it cannot be compared with the text {word!r}.")
        if column.stored:
            value = f"TRY_CAST({self._bound(word)} AS {column.stored.kind})"
            return self._query.flag(f"coalesce({column.cell} = {value}, {column.cell} IS NULL AND {not word})")
        label = self._text(column)
        tests = [f"coalesce({label.name}, '') = {self._bound(word.strip())}"]
        for notation, pattern in _SPELT_MANY_WAYS.items():
            if re.fullmatch(pattern, word):
                cell, value = (text.number(each, notation, "") for each in (column.cell, self._bound(word)))
                tests.append(f"coalesce(({cell}) = ({value}), false)")
        return self._query.flag("{0}", self._query.define(" OR ".join(tests), label))

    def unmatched(self) -> Iterator[str]:
        """A note for each word that is nowhere in its column, and so may be misspelt."""
        rows = self._query.sql(self._cells.sql(numbered=False))
        for (name, word), term in self._words.items():
            if not self._database.sql(f"SELECT 1 FROM ({rows}) WHERE {term.name} = 1 LIMIT 1").fetchall():
                yield f"No cell of {name!r} is {word!r}."

    def notation(self, column: Column) -> Notation:
        return column.stored.notation if column.stored else self.notations.get(column.cell, Notation.UNKNOWN)

    def _number(self, name: str) -> Term:
        column = self._find(name)
        if isinstance(column, Term):
            return column
        if column not in self.read:
            is_flag = self.notation(column) is Notation.FLAG
            self.read[column] = replace(self._value(column), reads=frozenset([column.cell]), is_flag=is_flag)
        return self.read[column]

    def _value(self, column: Column) -> Term:
        query, cell = self._query, column.cell
        if column.stored:
            value = query.define(column.stored.number.format(cell))
        else:
            reading = cell, self.notation(column), self._source.delimiter
            quick = query.define(text.plain_number(*reading, self._source.oddities))
            full = f"CASE WHEN NOT {self._is_missing(column)} THEN {text.number(*reading)} END"
            value = query.define(f"coalesce({quick.name}, {full})", quick)
        codes = "".join(f" OR {value.name} = '{code!r}'::DOUBLE" for code in self._missing_numbers())
        is_missing = f"isnan({value.name}){codes}"
        return query.define(f"CASE WHEN {is_missing} THEN NULL ELSE {value.name} END", value)

    def _missing_numbers(self) -> Iterator[float]:
        for word in self._request.missing:
            with contextlib.suppress(ValueError):
                yield float(word.replace(",", "."))

    def _is_missing(self, column: Column) -> str:
        """By its text."""
        word = f"lower({text.trimmed(f'{column.cell}::VARCHAR')})"
        others = "".join(f" OR {word} = lower({self._bound(each.strip())})" for each in self._request.missing)
        return f"({column.cell} IS NULL OR {word} IN {text.MISSING}{others})"

    def _is_bad(self, column: Column) -> str:
        """A cell with no value that is neither a word for a missing one nor a number that stands for that."""
        reading = column.cell, self.notation(column), self._source.delimiter
        number = column.stored.number.format(column.cell) if column.stored else text.number(*reading)
        is_unread = f"CASE WHEN NOT {self._is_missing(column)} THEN ({number}) IS NULL END"
        return f"CASE WHEN {self.read[column].name} IS NULL THEN {is_unread} END"

    @property
    def _is_kept(self) -> str:
        return f"{self._keep.name} IS DISTINCT FROM 0" if self._keep else "true"

    def _reason(self) -> str:
        needed = [*self.numbers, *filter(None, [self._keep])]
        whole = [f"{term.name} IS NOT NULL" for term in dict.fromkeys([*self.labels, *needed, *self.read.values()])]
        whole += [f"NOT coalesce({fault.condition}, false)" for fault in self._faults if not fault.is_in_a_number]
        cases = [
            (" AND ".join(["line = 0", self._is_kept, *whole]), Reason.FITTED),  # as most are, so it comes first
            ("line != 0", "line"),
            *((fault.condition, len(Reason) + number) for number, fault in enumerate(self._faults)),
            (f"NOT ({self._is_kept})", Reason.EXCLUDED),
            *((f"{term.name} IS NULL", Reason.UNLABELLED) for term in self.labels),
            *((f"{term.name} IS NULL", Reason.MISSING) for term in needed),
        ]
        return (
            f"(CASE {' '.join(f'WHEN {condition} THEN {reason}' for condition, reason in cases)} ELSE 0 END)::USMALLINT"
        )

    def sql(self) -> str:
        """In the order of the file."""
        outputs = [f"{term.name} AS k{number}" for number, term in enumerate(self.labels)]
        outputs += [f"{term.name} AS v{number}" for number, term in enumerate(self.numbers)]
        return self._select(outputs, numbered=bool(self._pooled))

    def _select(self, outputs: list[str], numbered: bool) -> str:
        rows = self._query.sql(self._cells.sql(numbered=numbered))
        order = "ORDER BY record, place" if self._pooled else ""
        return f"SELECT {', '.join(outputs)}, {self._reason()} AS reason FROM ({rows}) {order}"

    def explain_first_fault(self) -> str:
        shown = ", ".join(f"{fault.column.cell}::VARCHAR" for fault in self._faults)
        rows = self._select(["record", "place", f"[{shown}]::VARCHAR[]"], numbered=True)
        query = f"FROM ({rows}) WHERE reason >= {Reason.UNEVEN} LIMIT 1"
        record, place, shown, reason = self._database.sql(query).fetchall()[0]
        line, number = self._source.line_of(record), reason - len(Reason)
        if reason == Reason.UNEVEN:
            return self._source.explain_uneven(line)
        return self._faults[number].explain(Found(line, place, shown[number].strip()))
