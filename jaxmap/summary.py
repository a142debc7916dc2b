"""A result, in words and a small table."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np

from jaxmap.status import Status

if TYPE_CHECKING:
    from jaxmap.result import Result

_MOST_PARAMETERS, _MOST_EXAMPLES = 20, 5


def summarise(result: "Result") -> str:
    flat = result.flat
    good, count = np.asarray(flat.status == Status.CONVERGED), len(flat.status)
    if result.shape:
        lines = [f"{good.sum():,} of {count:,} problems converged."]
        lines += _batch_table(result, good) if good.any() else []
    else:
        lines = [f"{result.status.name} after {result.steps} steps, with log posterior {result.log_posterior:.6g}."]
        lines += _lone_table(result)
    if flat.noise_scale is not None and good.any():
        typical = f"{np.median(flat.noise_scale[good]):.6g}" + " (median)" * bool(result.shape)
        lines += ["", f"The noise scale was estimated: {typical}."]
    if flat.modes_found is not None:
        several = np.flatnonzero(flat.modes_found > 1)
        if not result.shape:
            lines += ["", f"Distinct modes found: {result.modes_found}."]
        else:
            lines += ["", f"Several distinct modes were found for {len(several):,}{_which(result, several)}."]
    for status in list(Status)[1:]:
        ids = np.flatnonzero(flat.status == status)
        if len(ids):
            lines += ["", f"{status.name}: {len(ids):,}{_which(result, ids)}"] if result.shape else [""]
            lines += textwrap.wrap(status.advice, 100, initial_indent="  ", subsequent_indent="  ")
    return "\n".join([*lines, *(line for note in result.notes for line in ("", note))])


def _which(result: "Result", ids: np.ndarray) -> str:
    shown = ids[:_MOST_EXAMPLES]
    if result.labels is not None:
        columns = [column[shown].astype(object) for column in result.labels.values()]
    else:
        columns = [index.astype(object) for index in np.unravel_index(shown, result.shape)]
    names = [repr(row[0] if len(row) == 1 else row) for row in zip(*columns, strict=True)]
    return f" (at {', '.join(names)}{', ...' * (len(ids) > len(shown))})" if names else ""


def _lone_table(result: "Result") -> list[str]:
    flat = result.flat
    rows = [
        [f"{flat.params[0, i]:.6g}", "at bound" if flat.at_bound[0, i] else f"{flat.std_errors[0, i]:.6g}"]
        for i in range(min(result.layout.size, _MOST_PARAMETERS))
    ]
    return _table(result, ["estimate", "std error"], rows)


def _batch_table(result: "Result", good: np.ndarray) -> list[str]:
    flat, rows = result.flat, []
    for i in range(min(result.layout.size, _MOST_PARAMETERS)):
        errors = flat.std_errors[good, i]
        errors = errors[~np.isnan(errors)]
        numbers = [*np.quantile(flat.params[good, i], [0.05, 0.5, 0.95]), np.median(errors) if len(errors) else np.nan]
        rows.append([f"{number:.4g}" for number in numbers] + [f"{flat.at_bound[good, i].sum():,}"])
    return _table(result, ["5%", "median", "95%", "median error", "at bound"], rows)


def _table(result: "Result", headings: list[str], rows: list[list[str]]) -> list[str]:
    cells = [["", *headings]] + [[name, *row] for name, row in zip(result.names, rows, strict=False)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [
        name.ljust(first) + "".join(c.rjust(w + 3) for c, w in zip(row, widths, strict=True)) for name, *row in cells
    ]
    hidden = result.layout.size - len(rows)
    return ["", *lines] + [f"... and {hidden:,} more"] * (hidden > 0)
