"""On real GPUs and TPUs: `make test-hardware`. Each skips where Ray finds none."""

import models
import oracle
import pytest
import ray
from ray.train import ScalingConfig

import raydist
from raydist.doctor.examine import examine
from raydist.runtime import connection

pytestmark = [pytest.mark.hardware, pytest.mark.timeout(600)]
NAMES = [
    "adam",
    "accumulate_global_clipnorm",
    "layers_momentum_uneven",
    "masked_weighted",
    "sparse_uneven",
]


@pytest.fixture(scope="module", autouse=True)
def oracle_on_the_cpu():
    import tensorflow as tf

    tf.config.experimental.enable_tensor_float_32_execution(False)
    with tf.device("CPU:0"):
        yield


def scaling_on(kind, workers=1, each=1):
    connection.connect()
    if ray.cluster_resources().get(kind, 0) < workers * each:
        pytest.skip(f"needs {workers * each} {kind}")
    return ScalingConfig(
        num_workers=workers, resources_per_worker={kind: each}, **{f"use_{kind.lower()}": True}
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("kind", "workers", "each", "tolerance"),
    # A TPU multiplies in bfloat16.
    [("GPU", 1, 1, 1e-5), ("GPU", 2, 1, 1e-5), ("GPU", 1, 2, 1e-5), ("TPU", 1, 1, 2e-2)],
)
def test_matches_keras(tmp_path, name, kind, workers, each, tolerance):
    model_fn, scaling = models.CASES[name].model_fn, scaling_on(kind, workers, each)
    with raydist.Trainer(model_fn, tmp_path, scaling=scaling) as trainer:
        trainer.train(models.CASES[name].input(), max_steps=models.STEPS)
    oracle.assert_weights(trainer.variables(), oracle.expected(name).weights, atol=tolerance)


@pytest.mark.parametrize("kind", ["GPU", "TPU"])
def test_the_doctor_finds_nothing(kind):
    scaling_on(kind)
    assert examine(print) == []


def test_a_deterministic_job_resumes_bit_for_bit(tmp_path):
    options = {"scaling": scaling_on("GPU"), "config": raydist.Config(deterministic=True)}
    found = {}
    for name, max_steps in (("whole", 9), ("broken", 4), ("broken", 9)):
        with raydist.Trainer(models.noisy, tmp_path / name, **options) as trainer:
            trainer.train(models.Case(None).input(), max_steps=max_steps)
        found[name] = trainer.variables()
    oracle.assert_same_bits(found["broken"], found["whole"])
