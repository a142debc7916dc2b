"""Maximum a posteriori estimation on JAX, for one problem or millions, with verified modes and standard errors."""

from jaxmap import bases, conjugate, likelihoods, mixtures, priors, solvers
from jaxmap.constraints import interval, ordered, positive, positive_definite, simplex
from jaxmap.inference.empirical_bayes import empirical_bayes
from jaxmap.inference.fitting import fit, fit_batch, fit_groups
from jaxmap.inference.implicit import mode
from jaxmap.loading import load
from jaxmap.model import Model
from jaxmap.numpyro_models import from_numpyro
from jaxmap.result import Result
from jaxmap.status import Status

__version__ = "0.3.0"
__all__ = [
    "Model",
    "Result",
    "Status",
    "bases",
    "conjugate",
    "empirical_bayes",
    "fit",
    "fit_batch",
    "fit_groups",
    "from_numpyro",
    "interval",
    "likelihoods",
    "load",
    "mixtures",
    "mode",
    "ordered",
    "positive",
    "positive_definite",
    "priors",
    "simplex",
    "solvers",
]
