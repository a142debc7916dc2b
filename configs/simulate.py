"""Write the tables beside this file. All of them are simulated."""

import csv
from pathlib import Path

import numpy as np


def dose_response(rng):
    """A screen of 240 compounds at 8 doses in duplicate. A few are inactive, and a few wells are lost."""
    yield "compound", "dose", "viability"
    doses = np.repeat(0.003 * 3.16 ** np.arange(8), 2)
    for compound in range(1, 241):
        bottom = 100 if compound % 40 == 0 else rng.uniform(0, 30)
        ec50, hill = rng.lognormal(-1.8, 0.9), rng.lognormal(0.1, 0.25)
        for dose in doses:
            viability = rng.normal(bottom + (100 - bottom) / (1 + (dose / ec50) ** hill), 5)
            yield f"C{compound:03}", f"{dose:.3g}", "" if rng.uniform() < 0.003 else f"{viability:.1f}"


def pharmacokinetics(rng):
    """One oral dose for each of 120 subjects, with 3 to 7 samples."""
    yield "subject", "dose", "hours", "conc"
    for subject in range(1, 121):
        dose, (ka, ke, volume) = rng.choice([100, 200]), np.exp(rng.normal([0.4, -2.3, 3.4], [0.4, 0.25, 0.2]))
        for t in np.sort(rng.choice([0.25, 0.5, 1, 2, 4, 8, 12, 24], rng.integers(3, 8), replace=False)):
            conc = dose / volume * ka / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))
            yield f"{subject:03}", dose, t, f"{rng.normal(conc, 0.15):.2f}"


def seasons(rng):
    """A year of temperatures at 40 stations, on 45 days each."""
    yield "station", "day", "celsius"
    for station in range(1, 41):
        level, swing, lag = rng.normal([11, 9, 20], [4, 2, 8])
        for day in np.sort(rng.choice(365, 45, replace=False)):
            yield f"S{station:02}", day, f"{rng.normal(level - swing * np.cos(2 * np.pi * (day - lag) / 365), 2):.1f}"


if __name__ == "__main__":
    for make in (dose_response, pharmacokinetics, seasons):
        with Path(__file__).with_name(f"{make.__name__}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(make(np.random.default_rng(0)))
