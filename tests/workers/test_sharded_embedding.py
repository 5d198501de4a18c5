"""A `ShardedEmbedding` gives `Embedding`'s answer, from a share of the rows on each worker."""

import oracle
import pytest
import sharding

IN_CI = {
    ("table_adam_global_clipnorm", 1): pytest.mark.core,
    ("table_regularizer_constraint_accumulate", 1): (),
    ("table_adam_clipnorm_ema", 2): (),
}


@pytest.mark.parametrize(
    ("name", "workers", "devices"),
    [
        pytest.param(name, *shape, marks=IN_CI.get((name, shape[1]), pytest.mark.extended))
        for shape in ((3, 1), (2, 2))
        for name in sharding.TABLES
    ],
)
def test_matches_keras(make_trainer, warnings_logged, name, workers, devices):
    """In the oracle's process the layer is Keras's own."""
    oracle.assert_matches_keras(make_trainer, name, workers, devices)
    assert warnings_logged() == []
