"""How a fit ended, and what to try when it did not end well."""

from enum import IntEnum


class NoEvidence(ValueError):
    """A result cannot give its evidence, whatever its data are."""


class Status(IntEnum):
    """The outcome of one problem. Only `CONVERGED` comes with standard errors."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NO_MODE = 3
    NOT_IDENTIFIED = 4
    NON_FINITE = 5
    SKIPPED = 6

    @property
    def advice(self) -> str:
        """What the status means and, for a failure, what to try."""
        return _ADVICE[self]


_ADVICE = {
    Status.CONVERGED: "A verified local mode.",
    Status.MAX_STEPS: "The steps ran out. Raise max_steps, or start nearer the mode.",
    Status.STALLED: (
        "No step helps, yet this is not a smooth mode. Write a penalty with abs() as priors.Laplace, "
        "declare each edge of the domain in constraints, and smooth a comparison with a parameter by a sigmoid."
    ),
    Status.NO_MODE: (
        "The posterior keeps rising towards infinity or an edge, as with separated data or all-zero counts. "
        "Add a prior, or try another start. If a scale collapses to 0, as in a centred hierarchical model, "
        "learn it with empirical_bayes, or write each effect as that scale times a standard normal."
    ),
    Status.NOT_IDENTIFIED: (
        "The posterior is flat in some direction. Add a prior, hold a parameter with fixed=, or try another start."
    ),
    Status.NON_FINITE: (
        "The log posterior or its gradient is not finite at the start. Look for NaN or impossible values in the "
        "data (mask= leaves them out), and check that init lies inside the model's domain."
    ),
    Status.SKIPPED: "Left out by where=.",
}
