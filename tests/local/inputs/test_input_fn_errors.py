"""Pipelines that can't be used are refused with the reason."""

import models
import probes
import pytest
import tensorflow as tf
from probes import eight, labelled

import raydist
from raydist.engine.comm import group_setup
from raydist.messages import WorkerConfig


def test_features_alone_train_a_model_that_needs_no_label(make_trainer):
    def model_fn():
        return models.regressor(
            loss=lambda: None, hidden=lambda: [models.Penalized(8)], metrics=None
        )

    data = raydist.Input(lambda: tf.data.Dataset.from_tensor_slices(models.table(9)["x"]).batch(9))
    first, second = make_trainer(model_fn).train(data, epochs=2).history["loss"].to_pylist()
    assert second < first
    with pytest.raises(raydist.InputError, match=r"yield \(features, labels\)"):
        make_trainer(models.regressor, name="other").train(data, steps=1)


@pytest.mark.parametrize(
    ("input_fn", "shard", "message"),
    [
        (lambda: eight().map(labelled), "auto", r"no batch axis.*\.batch\(n\)"),
        (lambda context: eight().batch(2).map(lambda x: (x, x, x[0])), "auto", 'shard="data"'),
        (lambda: eight().window(2), "auto", "no batch axis"),
        (lambda: [eight(), eight()], "auto", "must return one tf.data.Dataset"),
        (lambda: eight().take(0).batch(2), "auto", "yields no rows"),
        (lambda context: eight().batch(2), "data", "shard its data twice"),
        (lambda context: eight(), "auto", "no batch axis"),
        (lambda mode: eight(), "auto", "can't be called"),
    ],
)
def test_unusable_pipelines(make_trainer, input_fn, shard, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(probes.counter).train(raydist.Input(input_fn, shard=shard), epochs=1)


def test_rows_that_the_model_cannot_take_as_batches_point_to_batch(make_trainer):
    rows = raydist.Input(lambda: eight().map(lambda _: (tf.ones(6), tf.ones(1))))
    with pytest.raises(ValueError, match=r"share no batch axis.*batch\(n\)"):
        make_trainer(models.regressor).train(rows, epochs=1)


def test_duplicate_devices():
    with pytest.raises(ValueError, match="would share a device"):
        group_setup.join(WorkerConfig(0, ("127.0.0.1:1", "127.0.0.1:1"), 1, 1))


def test_options_for_columns_are_refused():
    with pytest.raises(raydist.ConfigError, match="batch_size can't be used with an input_fn"):
        raydist.Input(eight, batch_size=2)
