"""Without Ray too, the weights and figures are those of plain Keras."""

import oracle
import pytest


@pytest.mark.parametrize(
    ("name", "eager"),
    [
        ("ema", False),
        ("sparse_uneven", False),
        ("worker_without_rows", True),
        pytest.param("accumulate_masked_short", False, marks=pytest.mark.slow),
        pytest.param("accumulate_masked_short", True, marks=pytest.mark.slow),
        pytest.param("reductions_batch_norm_ema_overwrite", False, marks=pytest.mark.slow),
    ],
)
def test_the_mode_without_ray_matches_keras(make_trainer, name, eager):
    oracle.assert_matches_keras(make_trainer, name, 0, eager=eager)
