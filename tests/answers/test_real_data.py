"""Public data sets, against published fits and figures computed independently with SciPy."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import expit, gammaln
from numpy.testing import assert_allclose

import jaxmap
from jaxmap import Model, Status, fit_batch, fit_groups, likelihoods, priors

pytestmark = pytest.mark.slow


def pasilla(folder):
    counts = pd.read_csv(folder / "counts" / "pasilla_gene_counts.tsv", sep="\t", index_col=0)
    samples = pd.read_csv(folder / "counts" / "pasilla_samples.csv")
    factors, treated = samples["size_factor_all"].to_numpy(), samples["condition"].eq("treated").to_numpy()
    mean = (counts / factors).mean(axis=1).to_numpy()

    def log_likelihood(p, d):
        y, log_mean, size = d["y"], jnp.log(factors) + p["b0"] + p["b1"] * treated, jnp.exp(-p["log_alpha"])
        log_total = jnp.logaddexp(log_mean, -p["log_alpha"])
        ways = gammaln(y + size) - gammaln(size) - gammaln(y + 1)
        return ways - size * (p["log_alpha"] + log_total) + y * (log_mean - log_total)

    model = Model(
        log_likelihood,
        {"b0": priors.Normal(0, 15), "b1": priors.Cauchy(0, 0.2), "log_alpha": priors.Normal("trend", 0.7)},
        init=lambda d: {"b0": jnp.log(jnp.mean(d["y"] / factors) + 0.1), "b1": 0.0, "log_alpha": d["trend"]},
    )
    logs = [np.log((counts / factors).loc[:, side].mean(axis=1).to_numpy() + 0.1) for side in (~treated, treated)]
    data = {"y": counts.to_numpy(), "trend": np.log(0.015 + 2.3 / np.maximum(mean, 0.1))}
    return model, data, counts.index, {"b0": logs[0], "b1": logs[1] - logs[0]}


def test_pasilla(data_folder):
    model, data, genes, from_means = pasilla(data_folder)
    result = fit_batch(model, data)
    assert result.converged.sum() == 14_599
    gene = result.to_frame().set_index(genes).loc["FBgn0000017"].drop("status").astype(float)
    assert_allclose(
        gene[["b0", "b1", "log_alpha", "log_posterior"]], [8.43341, -0.13632, -4.53254, -56.43063], atol=2e-5
    )
    assert_allclose(gene[["b0_se", "b1_se", "log_alpha_se"]], [0.05154, 0.07829, 0.46896], rtol=1e-3)
    zeros = np.stack(list(result.params.values()), 1)[data["y"].sum(1) == 0]
    assert_allclose(zeros, np.tile([-5.6152, -0.00021, 3.13676], (2240, 1)), atol=1e-4)
    best = fit_batch(model, data, starts=[{"b1": 0.0}, from_means])
    assert (best.modes_found == 2).sum() >= 18
    assert best.log_posterior.sum() == pytest.approx(-405302.625, abs=0.01)
    assert fit_batch(model, data, init={"b0": 0.0, "b1": 0.0, "log_alpha": 0.0}).converged.all()


def test_diffusion_tensors(data_folder):
    scan = np.load(data_folder / "dmri" / "small_64D.npz")

    def signal(p, d):
        return p["S0"] * jnp.exp(-d["b"] * jnp.sum(d["g"] @ p["D"] * d["g"], 1))

    def shape(p, d):
        diffusivity = jnp.trace(p["D"]) / 3
        return jnp.sqrt(1.5 * jnp.sum((p["D"] - diffusivity * jnp.eye(3)) ** 2) / jnp.sum(p["D"] ** 2)), diffusivity

    model = Model(
        likelihoods.Normal(signal, scale=20),
        init=lambda d: {"S0": d["y"].max(), "D": np.eye(3)},
        constraints={"D": jaxmap.positive_definite},
    )
    shared = {"b": scan["bvals"] / 1000, "g": scan["bvecs"]}
    result = fit_batch(model, {"y": scan["signal"]}, shared=shared, batch_ndim=3)
    assert result.converged.all()
    assert result.params["S0"][5, 5, 5] == pytest.approx(140.066, abs=1e-3)
    assert_allclose(np.array(result.derive(shape))[..., 5, 5, 5], [[0.63962, 0.60672], [0.12561, 0.14772]], rtol=5e-4)
    assert result.log_likelihood.sum() == pytest.approx(-290556.218, abs=2e-3)
    assert result.at_bound["D"].any((-1, -2)).sum() == 30


def test_t1_maps(data_folder):
    table = pd.read_csv(data_folder / "dmri" / "t1_vfa.csv")

    def signal(p, d):
        angle, decay = jnp.deg2rad(d["flip_angle_deg"]), jnp.exp(-d["TR_s"] * p["R1"])
        return p["S0"] * jnp.sin(angle) * (1 - decay) / (1 - decay * jnp.cos(angle))

    model = Model(
        likelihoods.Normal(signal, observed="signal"),
        init=lambda d: {"S0": 10 * d["signal"].max(), "R1": 1.0},
        constraints=jaxmap.positive,
    )
    frame = fit_groups(model, table, by=["set", "voxel"]).to_frame().merge(table)
    assert frame["status"].eq("converged").all()
    worst = (frame["R1"] / frame["R1_ref_per_s"] - 1).abs().groupby(frame["set"]).max()
    assert (worst < pd.Series({"brain": 3.3e-5, "prostate": 5e-6, "quiba": 0.033})).all()


def test_apeglm_modes(data_folder):
    folder = data_folder / "counts" / "deseq2_reference"
    counts = likelihoods.NegativeBinomial(
        lambda p, d: d["factors"] * jnp.exp(d["x"] @ jnp.append(p["others"], p["last"])), size="size"
    )
    for name, expected in json.loads((folder / "computed_map.json").read_text()).items():
        case = (folder / name).parent
        y, samples, factors, alpha = (
            pd.read_csv(case / f"{file}.csv", index_col=0)
            for file in ("counts", "samples", "r_test_size_factors", "r_test_dispersions")
        )
        columns = [np.ones(len(samples)), samples["condition"] == "B"]
        if case.name in ("multi_factor", "continuous"):
            columns.insert(1, samples["group"] == "Y")
        x = np.column_stack(columns + ([samples["measurement"]] if case.name == "continuous" else []))
        prior = {"others": priors.Normal(0, 15), "last": priors.Cauchy(0, "scale")}
        model = Model(counts, prior, init={"others": np.zeros(x.shape[1] - 1), "last": 0.0})
        shared = {"x": x, "factors": factors.iloc[:, 0], "scale": expected["cauchy_scale"]}
        result = fit_batch(model, {"y": y, "size": 1 / alpha.iloc[:, 0]}, shared=shared)
        assert_allclose(result.params["last"] / np.log(2), expected["log2FoldChange"], atol=2e-5)
        assert_allclose(result.std_errors["last"] / np.log(2), expected["lfcSE"], rtol=1e-3)


STARTS = {
    "Theoph": [-2.5, 0.5, -3],
    "Indometh": [3, 1, 0.5, -1],
    "Orange": [200, 700, 350],
    "CO2": [30, -4.5, 50],
    "Soybean": [20, 55, 8],
    "Puromycin": [200, 0.1],
    "DNase": [0, 2, 1, 1],
}


@pytest.mark.parametrize("name", STARTS)
def test_nlslist_fits(data_folder, name):
    reference = json.loads((data_folder / "grouped" / "reference.json").read_text())[name]
    table, names = pd.read_csv(data_folder / "grouped" / f"{name}.csv"), reference["parameters"]

    def predict(b, d):
        return eval(reference["model"], {"exp": jnp.exp, "log": jnp.log} | d | dict(zip(names, b, strict=True)))

    model = Model(likelihoods.Normal(predict, observed=reference["response"]), init=np.array(STARTS[name], float))
    result = fit_groups(model, table, by=reference["group"])
    for index, label in enumerate(map(str, result.groups)):
        if published := reference["published"].get(label):
            assert result.converged[index]
            assert_allclose(result.params[index], published, rtol=5e-3, atol=1e-3)
            assert_allclose(result.std_errors[index], reference["computed"][label]["se"], rtol=1e-3)
        elif label in reference["published"]:  # nlsList fails here too
            assert not result.converged[index]


def test_batting(data_folder):
    table = pd.read_csv(data_folder / "batting" / "batting.csv.gz", usecols=["playerID", "AB", "H"])
    hits = likelihoods.Binomial(lambda theta, d: expit(theta), trials="AB", observed="H")
    pooled = fit_groups(Model(hits, priors.Normal(-1.275903, 0.281396), init=0.0), table, by="playerID")
    aaron = pooled.groups == "aaronha01"
    assert pooled.converged.all()
    assert_allclose([pooled.params[aaron], pooled.std_errors[aaron]], [[-0.825778], [0.019495]], rtol=1e-4)
    alone = np.bincount(fit_groups(Model(hits, init=0.0), table, by="playerID").status)
    assert alone[[Status.CONVERGED, Status.NOT_IDENTIFIED, Status.NO_MODE]].tolist() == [15_420, 2765, 2800]
