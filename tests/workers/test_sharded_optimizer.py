"""A sharded optimizer gives Keras's answer, from a share of the state on each worker."""

import oracle
import pytest
import sharding
from models import GRID

EXTENDED = pytest.mark.extended
IN_CI = {
    ("adamw_global_clipnorm_ema", 1): pytest.mark.core,
    ("lamb_clipnorm_ema", 1): (),
    ("own_elementwise", 1): (),
    ("loss_scale_accumulation", 2): (),
}


@pytest.mark.parametrize(
    ("name", "workers", "devices"),
    [
        pytest.param(name, *shape, marks=IN_CI.get((name, shape[1]), EXTENDED))
        for shape in ((3, 1), (2, 2))
        for name in sharding.OPTIMIZERS
    ],
)
def test_each_optimizer_matches_keras(make_trainer, warnings_logged, name, workers, devices):
    oracle.assert_matches_keras(
        make_trainer, f"sharded_{name}", workers, devices, shard_optimizer=True
    )
    assert warnings_logged() == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "sparse_uneven" else EXTENDED) for name in GRID]
)
def test_each_kind_of_model_matches_keras(make_trainer, name):
    oracle.assert_matches_keras(make_trainer, name, 3, shard_optimizer=True)
