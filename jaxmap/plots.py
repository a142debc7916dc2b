"""Pictures of a `Result`. Each function returns a Matplotlib figure, which a notebook shows and `savefig` writes."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np

from jaxmap.base.types import Function
from jaxmap.result import Result
from jaxmap.results.curves import LARGEST, Curves
from jaxmap.results.summary import labels_of, sample_of_modes
from jaxmap.status import Status

_GOOD, _BAD, _INK = "#2a6fb0", "#c8502c", "#333333"
_COLUMNS, _MOST_PARAMETERS, _MOST_POINTS = 4, 24, 1000


class Figure(matplotlib.figure.Figure):
    def _repr_svg_(self) -> str:
        """Text stays text, so the browser's fonts draw any script."""
        stream = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            self.savefig(stream, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        return stream.getvalue()[stream.getvalue().index("<svg") :]


def statuses(result: Result) -> Figure:
    """How many problems ended with each status."""
    counts = {status: int(n) for status in Status if (n := np.count_nonzero(result.flat.status == status))}
    figure = Figure((7, 0.3 + 0.35 * max(len(counts), 1)), layout="constrained")
    axes, colours = figure.subplots(), [_GOOD if status == Status.CONVERGED else _BAD for status in counts]
    bars = axes.barh([status.name.lower() for status in counts], list(counts.values()), color=colours)
    axes.bar_label(bars, [f"{count:,}" for count in counts.values()], padding=4)
    axes.set(xticks=[], xmargin=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


def parameters(result: Result) -> Figure:
    """A histogram of each parameter's modes, over the problems that converged."""
    good, names = sample_of_modes(result), result.names[:_MOST_PARAMETERS]
    figure, panels = _panels(len(names), 2.1)
    for index, (axes, name) in enumerate(zip(panels, names, strict=True)):
        modes = np.asarray(result.flat.params[good, index], float)
        values = modes[np.abs(modes) < LARGEST]
        # A few wild modes would squeeze the rest into one bar.
        tail = max(0.05, 1 / (len(values) - 1)) if len(values) > 4 else 0.05
        low, high = np.quantile(values, [tail, 1 - tail]) if len(values) else (0, 0)
        shown = values[np.abs(values - np.clip(values, low, high)) <= 3 * (high - low)]
        middle, half = (shown.max() + shown.min()) / 2 if len(shown) else 0, np.ptp(shown) / 2 if len(shown) else 0
        half = max(half * (1 + 1e-9), 1e-6 * abs(middle)) or 0.5
        axes.hist(shown, min(40, max(5, math.isqrt(len(shown)))), range=(middle - half, middle + half), color=_GOOD)
        beyond = len(modes) - len(shown)
        axes.set_title(f"{name} ({beyond:,} off the scale)" if beyond else name, size=10, parse_math=False)
    return figure


def fits(
    result: Result,
    which: str | Sequence[int] = "typical",
    *,
    count: int = 4,
    x: str | None = None,
    predict: Function | None = None,
    observed: str | None = None,
) -> Figure:
    """Data against the fitted mean, with its 95% band.

    Args:
        which: "typical" or "worst", by the log likelihood per observation; "failed"; or places in the flattened batch.
        x: the entry along the horizontal axis. By default, the one with the most distinct values that the mean reads.
        predict, observed: the mean as a function of `(params, data)`, and the entry that it predicts. One of
            `jaxmap.likelihoods` knows both.
    """
    curves = Curves(result, x, predict, observed)
    ids = _choose(result, which, count) if isinstance(which, str) else np.arange(len(result.flat.status))[list(which)]
    figure, panels = _panels(len(ids), 2.5)
    for axes, index, labels in zip(panels, ids, labels_of(result, ids), strict=True):
        curve, status = curves(int(index)), Status(int(result.flat.status[index]))
        colour, step = _GOOD if status == Status.CONVERGED else _BAD, 1 + len(curve.x) // _MOST_POINTS
        axes.fill_between(curve.grid, curve.low, curve.high, color=colour, alpha=0.25, linewidth=0)
        axes.plot(curve.grid, curve.mean, color=colour)
        if len(np.unique(curve.grid)) == 1:  # too narrow for a line or a band
            axes.errorbar(curve.grid, curve.mean, curve.high - curve.mean, fmt="_", markersize=20, color=colour)
        axes.plot(curve.x[::step], curve.y[::step], "o", color=_INK, markersize=3)
        axes.set_xscale("log" if curve.logarithmic else "linear")
        name = "".join(c if c.isprintable() else " " for c in ", ".join(map(str, labels)))
        title = name if len(name) <= 30 else name[:29] + "…"
        if status != Status.CONVERGED:
            title += f"\n{status.name.lower()}"
        if curve.off_the_scale:
            title += f"\n{curve.off_the_scale:,} off the scale"
        axes.set_title(title, size=10, parse_math=False)
        axes.set_xlabel(curve.x_name, parse_math=False)
        axes.set_ylabel(curves.y_name, parse_math=False)
    return figure


def _choose(result: Result, which: str, count: int) -> np.ndarray:
    flat, rows = result.flat, result.batch and result.batch.rows
    if which == "failed":
        return np.flatnonzero((flat.status != Status.CONVERGED) & (flat.status != Status.SKIPPED))[:count]
    if which not in ("typical", "worst"):
        raise ValueError(f'which is {which!r}, but it must be "typical", "worst", "failed" or a list of places.')
    lengths = rows.lengths if rows else np.ones(1)
    good = np.flatnonzero((flat.status == Status.CONVERGED) & (lengths > 0))
    order = good[np.argsort((flat.log_likelihood / np.maximum(lengths, 1))[good], kind="stable")]
    return order[0 if which == "worst" else max(0, (len(order) - count) // 2) :][:count]


def _panels(count: int, height: float) -> tuple[Figure, list[Any]]:
    columns = max(1, min(count, _COLUMNS))
    rows = max(1, math.ceil(count / columns))
    figure = Figure((2.7 * columns, height * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    return figure, panels
