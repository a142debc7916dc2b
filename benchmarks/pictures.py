"""Draw the pictures in docs/: python -m benchmarks.pictures. The speeds are read from docs/benchmarks.md."""

import re
from pathlib import Path

import pandas as pd

import jaxmap
from jaxmap import plots
from jaxmap.cli.config import read_config
from jaxmap.cli.formulas import Formula

ROOT = Path(__file__).parents[1]


def fits():
    config = read_config(ROOT / "configs" / "dose_response.toml")
    model, table = (
        Formula(config.model, config.parameters, config.shared).model,
        pd.read_csv(config.folder / config.data),
    )
    return plots.fits(jaxmap.fit_groups(model, table.dropna(), by=config.by, shared=config.shared))


def speed():
    page = (ROOT / "docs" / "benchmarks.md").read_text("utf-8").partition("## On a GPU")[0]
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\| [\d,]+ \| `\w+` \| ([\d.]+) \|", page, re.MULTILINE)
    figure = plots.Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(
        axes.barh([name for name, _ in rows], [float(ratio) for _, ratio in rows], color="#2a6fb0"), padding=3
    )
    axes.axvline(1, color="#cccccc", linewidth=1, zorder=0)
    axes.set(xlabel="jaxmap's speed on two cores, as a multiple of the fastest tuned peer's", xmargin=0.07)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    for draw in (speed, fits):
        draw().savefig(ROOT / "docs" / f"{draw.__name__}.png", dpi=90, metadata={"Software": None})
