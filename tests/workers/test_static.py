"""The static-shape step that TPUs take, on CPUs: compiled by XLA, and on several logical devices."""

import dataclasses
import sys

import models
import oracle
import pytest
import test_steps
from ray.train import ScalingConfig
from test_same_answer import check
from test_scripts import ROOT, run

import raydist
from raydist import trainer

pytestmark = pytest.mark.slow
ON_ONE_CORE = ["class_weights", "reduction_sum", "sorted_labels", "ema"]
ON_FOUR = [
    "reduction_mean_with_sample_weight",
    "masked_weighted",
    "sparse_uneven",
    "two_heads_listed",
]


@pytest.fixture
def make_static(make_trainer):
    """XLA compiles the loop of one core. Several cores need collectives, which it lacks on CPUs."""

    def make(model_fn, *_, devices=1, **options):
        made = make_trainer(model_fn, 1, devices=devices, **options)
        made._executor.request = dataclasses.replace(made._executor.request, accelerator="STATIC")
        return made

    return make


@pytest.mark.parametrize("name", ON_ONE_CORE + ON_FOUR)
def test_padded_batches_match_keras(make_static, monkeypatch, name):
    # The last batch of each epoch has two rows.
    case = models.CASES[name]
    monkeypatch.setitem(
        models.CASES, f"{name}, padded", dataclasses.replace(case, rows=4 * case.batch_size + 2)
    )
    check(make_static, f"{name}, padded", 1, 4 if name in ON_FOUR else 1)


def test_a_run_longer_than_one_launch_with_an_add_loss_and_no_padding(make_static):
    data = raydist.Input(
        models.table(400), features="x", label="value", batch_size=4, drop_remainder=True
    )
    made = make_static(lambda: models.regressor(hidden=lambda: [models.Penalized(8, "tanh")]))
    made.train(data, epochs=1)
    model = oracle.build(lambda: models.regressor(hidden=lambda: [models.Penalized(8, "tanh")]))
    model.fit(data.source["x"], data.source["value"], batch_size=4, shuffle=False, verbose=0)
    oracle.assert_weights(made.variables(), model.get_weights())


def test_a_custom_step_masks_by_its_weights(make_static):
    made = make_static(test_steps.taking_turns, devices=4)
    history = made.train(models.Case(None, rows=50).input(), max_steps=5).history
    assert history["seen"].to_pylist() == [12, 12, 12, 12, 2]
    test_steps.assert_took_turns(made, 5)


class OnlyInTraining(models.layers.Layer):
    def call(self, x, training=False):
        if training:
            self.add_loss(models.ops.mean(x**2))
        return x


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden": lambda: models.normed(False)}, "batch norm"),
        ({"hidden": models.regularized}, "activity regularizer"),
        ({"hidden": lambda: [OnlyInTraining()]}, "add_loss"),
        ({"metrics": [lambda y, prediction: prediction[0, 0]]}, "the metric"),
    ],
)
def test_models_that_padding_would_change_are_told_to_drop_the_remainder(
    make_static, options, cause
):
    with pytest.raises(raydist.InputError, match=rf"{cause}.*drop_remainder"):
        make_static(lambda: models.regressor(**options)).train(
            models.Case(None, rows=50).input(), epochs=1
        )


def test_a_slice_of_several_hosts_is_refused_by_name():
    scaling = ScalingConfig(
        use_tpu=True, num_workers=2, topology="2x2x2", accelerator_type="TPU-V4"
    )
    with pytest.raises(raydist.ConfigError, match=r"TPU-V4 2x2x2 .* takes 2 hosts"):
        trainer.from_scaling(scaling)


def test_steps_trace_under_the_real_tpu_strategy(tmp_path):
    """One fused sum, and further ones for a masked loss's divisor and for sparse rows."""
    names = ["adam", "masked_weighted", "sparse_adam"]
    done = run([sys.executable, ROOT / "tests/tpu_trace.py", tmp_path, *names], tmp_path)
    assert done.stdout.split() == ["1", "4", "3"]
