"""A batch that an `input_fn` made is one step, whatever made it and whatever its size."""

import keras
import numpy as np
import oracle
import pytest
import tensorflow as tf

import raydist

Dataset = tf.data.Dataset


def sentences():
    return Dataset.range(14).map(
        lambda i: (tf.range(i % 5 + 1) + i % 3, tf.cast([i], "float32") / 9)
    )


def generated():
    def batches():
        rng = np.random.default_rng(0)
        for rows in (0, 3, 1, 6, 2):
            yield rng.integers(7, size=(rows, rows + 1)), rng.normal(size=(rows, 1))

    specs = tf.TensorSpec((None, None), tf.int64), tf.TensorSpec((None, 1))
    return Dataset.from_generator(batches, output_signature=specs)


PIPELINES = {
    "generated": generated,
    "bucketed": lambda: sentences().bucket_by_sequence_length(
        lambda words, _: tf.size(words), [3], [4, 2]
    ),
    "ragged_windows": lambda: sentences().group_by_window(
        lambda words, _: words[0], lambda _, alike: alike.ragged_batch(3), 3
    ),
    "stored_as_batches": lambda: Dataset.from_tensor_slices(
        (np.arange(24).reshape(4, 3, 2) % 7, np.ones((4, 3, 1), "float32"))
    ),
}


class Bag(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = self.add_weight(shape=(7, 1), name="table")

    def call(self, words):
        return tf.reduce_sum(tf.gather(self.table, words), axis=1)


def model_fn():
    model = Bag()
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.slow
def test_it_trains_resumes_and_evaluates_as_keras_does(make_trainer, name):
    data, reference = raydist.Input(PIPELINES[name]), oracle.build(model_fn)
    batches = [batch for batch in PIPELINES[name]() if len(batch[1])]
    reference.run_eagerly = True
    for batch in batches * 2:
        reference.train_on_batch(*batch)
    sizes = []
    for limit in ({"steps": 2}, {"epochs": 2}):
        with make_trainer(model_fn) as trainer:
            sizes += trainer.train(data, **limit).history["rows"].to_pylist()
    assert sizes == [len(labels) for _, labels in batches] * 2
    oracle.assert_weights(trainer.variables(), reference.get_weights())
    errors = np.concatenate([reference(words) - labels for words, labels in batches])
    assert trainer.evaluate(data)["loss"] == pytest.approx(np.mean(errors**2), abs=1e-5)
