"""Digits of agreement with NIST's certified regressions, on default settings.

    python -m benchmarks.nist FOLDER

FOLDER holds nist_nls/problems.json and nist_lls/problems.json: for each problem, its `model` as a Python
expression, its data and NIST's figures. The expressions are evaluated, so use only files that you trust.
"""

import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jaxmap

FUNCTIONS = {"exp": jnp.exp, "sin": jnp.sin, "cos": jnp.cos, "arctan": jnp.arctan, "pi": np.pi}


def digits(found, certified):
    """The log relative error of the worst element, or the log absolute error where the certified value is 0."""
    certified = np.asarray(certified)
    error = np.abs(found - certified) / np.where(certified == 0, 1, np.abs(certified))
    return float(-np.log10(np.max(np.maximum(np.nan_to_num(error, nan=1.0), 1e-15))))


def solve(problem, start, *, plain=False, units=1.0):
    """Fit with each parameter measured in `units`. Returns the result, and its estimates and errors in NIST's."""
    names = problem.get("parameters") or [f"b{i + 1}" for i in range(problem["k"])]
    data = {name: np.array(values, float) for name, values in problem.items() if name[0] in "xy"}
    data["y"] = np.log(data["y"]) if problem.get("response") == "log(y)" else data["y"]
    data["units"] = np.broadcast_to(units, len(names))

    def predict(b, data):
        return eval(problem["model"], FUNCTIONS | data | dict(zip(names, b * data["units"], strict=True)))

    def squares(b, data):
        return -0.5 * (data["y"] - predict(b, data)) ** 2

    model = jaxmap.Model(squares if plain else jaxmap.likelihoods.Normal(predict), init=np.array(start) / units)
    result = jaxmap.fit(model, data)
    return result, result.params * units, result.std_errors * units


def main(folder):
    nonlinear, linear = (json.loads((folder / kind / "problems.json").read_text()) for kind in ("nist_nls", "nist_lls"))
    reached = {False: 0, True: 0}
    for name, problem in nonlinear.items():
        row = f"{name:10}"
        for plain in reached:
            for start in ("start1", "start2"):
                result, params, errors = solve(problem, problem[start], plain=plain)
                found = digits(params, problem["certified"])
                reached[plain] += found >= 4 and result.converged
                of_errors = "" if plain else f"/{digits(errors, problem['certified_sd']):4.1f}"
                row += f" | {result.status.name:14} {found:4.1f}{of_errors} {result.steps:4}"
        print(row, flush=True)
    print(f"4 digits: {reached[False]} of 54 through likelihoods.Normal, {reached[True]} from a plain function")
    for name, problem in linear.items():
        result, params, errors = solve(problem, np.zeros(problem["k"]))
        found = digits(params, problem["certified"]), digits(errors, problem["certified_sd"])
        print(f"{name:10} {result.status.name:14} estimates {found[0]:4.1f}, errors {found[1]:4.1f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
