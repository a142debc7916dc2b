"""The mean, and the mean and variance, of normal observations."""

from typing import Any

import numpy as np
from scipy.special import gammaln

from jaxmap.conjugate.common import LOG_TWO_PI, argument, numbers, pack, statuses
from jaxmap.result import Result


@np.errstate(all="ignore")
def normal_mean(x: Any, *, noise_scale: Any, prior_scale: Any, prior_mean: Any = 0.0) -> Result:
    """x_j ~ N(mean, noise_scale^2) and mean ~ N(prior_mean, prior_scale^2). An infinite `prior_scale` is flat."""
    x = np.atleast_1d(numbers("x", x))
    shape, count = x.shape[:-1], x.shape[-1]
    noise, centre = argument("noise_scale", noise_scale, shape), argument("prior_mean", prior_mean, shape, "finite")
    scale = argument("prior_scale", prior_scale, shape, "positive or infinite")
    variance = 1 / (count / noise**2 + 1 / scale**2)
    mean = variance * (x.sum(-1) / noise**2 + centre / scale**2)
    log_likelihood = -0.5 * np.sum((x - mean[..., None]) ** 2, -1) / noise**2 - count * (np.log(noise) + LOG_TWO_PI / 2)
    log_prior = np.where(np.isinf(scale), 0, -0.5 * ((mean - centre) / scale) ** 2 - np.log(scale) - LOG_TWO_PI / 2)
    flat = np.isinf(variance)
    fields = pack(
        {"x": x},
        {"mean": 0},
        statuses(shape, bad=~np.isfinite(log_likelihood + log_prior) & ~flat, flat=flat),
        modes=mean[..., None],
        covariance=variance[..., None, None],
        log_likelihood=log_likelihood,
        log_prior=log_prior,
        log_evidence=lambda: log_likelihood + log_prior + 0.5 * (LOG_TWO_PI + np.log(variance)),
    )
    return Result(**fields)


@np.errstate(all="ignore")
def normal(x: Any, *, prior_mean: Any, prior_count: Any, shape: Any, scale: Any) -> Result:
    """x_j ~ N(mean, variance), mean ~ N(prior_mean, variance / prior_count), variance ~ InverseGamma(shape, scale)."""
    x = np.atleast_1d(numbers("x", x))
    problems, count = x.shape[:-1], x.shape[-1]
    centre, weight = (
        argument("prior_mean", prior_mean, problems, "finite"),
        argument("prior_count", prior_count, problems),
    )
    a, b = argument("shape", shape, problems), argument("scale", scale, problems)
    mean = (x.sum(-1) + weight * centre) / (count + weight)
    squares, pull = np.sum((x - mean[..., None]) ** 2, -1), weight * (mean - centre) ** 2
    new_a, new_b = a + count / 2, b + (squares + pull) / 2
    variance = new_b / (new_a + 1.5)
    constant = a * np.log(b) - gammaln(a) + 0.5 * np.log(weight)
    posterior_constant = new_a * np.log(new_b) - gammaln(new_a) + 0.5 * np.log(count + weight)
    fields = pack(
        {"x": x},
        {"mean": 0, "variance": 0},
        statuses(problems, bad=~np.isfinite(variance)),
        modes=np.stack(np.broadcast_arrays(mean, variance), -1),
        covariance=np.stack([variance / (count + weight), variance**2 / (new_a + 1.5)], -1)[..., None] * np.eye(2),
        log_likelihood=-0.5 * (squares / variance + count * (LOG_TWO_PI + np.log(variance))),
        log_prior=constant - LOG_TWO_PI / 2 - (a + 1.5) * np.log(variance) - (b + pull / 2) / variance,
        log_evidence=lambda: constant - posterior_constant - count * LOG_TWO_PI / 2,
        ends=([-np.inf, 0], np.inf),
    )
    return Result(**fields)
