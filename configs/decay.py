"""Fit 200,000 simulated decay curves, a few of which hold no signal or a missing value."""

import jax.numpy as jnp
import numpy as np

import jaxmap
from jaxmap import likelihoods, priors


def curve(params, data):
    return params["a"] * jnp.exp(-params["k"] * data["t"])


model = jaxmap.Model(
    likelihoods.Normal(curve, scale="noise"),
    {"k": priors.LogNormal(0, 1)},
    init={"a": 1.0, "k": 0.5},
    constraints={"a": jaxmap.positive},
)

if __name__ == "__main__":
    rng, t = np.random.default_rng(0), np.linspace(0, 3, 16)
    a, k = rng.lognormal(0.5, 0.3, (2, 200_000, 1))
    a[:20] = 0
    y = rng.normal(a * np.exp(-k * t), 0.05)
    y[[1000, 2000], 3] = np.nan
    print(jaxmap.fit_batch(model, {"y": y}, shared={"t": t, "noise": 0.05}).summary())
