"""The tuned route agrees with plain JAX on models that nobody wrote."""

import pytest

from tests.compiler.compare import outcomes


@pytest.mark.parametrize(
    ("seeds", "fits", "wanted"),
    [
        (range(4), False, {"whole", "padded"}),
        pytest.param(range(4, 44), False, {"whole", "padded", "refused padding"}, marks=pytest.mark.slow),
        pytest.param(range(8), True, {"fitted"}, marks=pytest.mark.slow),
    ],
    ids=["a few", "more", "fits"],
)
def test_generated_models(seeds, fits, wanted):
    found = dict(outcomes(seeds, fits))
    assert not {seed: outcome for seed, outcome in found.items() if outcome.startswith("FAULT")}
    assert wanted <= set(found.values())
