"""The step as GPUs take it, on logical devices that stand in for them.

`shared_workers` has `gpu_graph` read each loop that runs on several logical devices, in any test.
These are the models, inputs and options that no other test gives them.
"""

import functools

import keras
import models
import numpy as np
import oracle
import parts
import pytest
import specs
import tensorflow as tf
import unchanged
from keras import layers
from shared_workers import scaling_of

import raydist

pytestmark = pytest.mark.group(2, 2)


@pytest.mark.replicas
@pytest.mark.parametrize("name", ["sequences", "accumulate_draws", "xla_dropout_maximum"])
def test_more_models(make_trainer, name):
    oracle.assert_matches_keras(make_trainer, name, 2, 2)


@pytest.mark.replicas
def test_options_that_change_the_step(make_trainer):
    options = {"nonfinite": "skip", "prefetch_to_device": False, "batch_norm": "global"}
    oracle.assert_matches_keras(make_trainer, "worker_without_rows", 2, 2, **options)


@pytest.mark.replicas
def test_stateful_draws_and_a_skipped_step(make_trainer):
    def model_fn():
        noise = parts.Drawing(lambda x, _: tf.random.normal(tf.shape(x), seed=3))
        return models.regressor(hidden=lambda: [noise])

    columns, found = models.table(36), []
    columns["value"][15] = 1e30
    for workers, devices in (2, 2), (0, 1):
        config = raydist.Config(nonfinite="skip")
        trainer = make_trainer(model_fn, workers, devices=devices, name=str(workers), config=config)
        trainer.train(specs.rows_of(columns), epochs=1)
        found.append(trainer.variables())
    oracle.assert_weights(found[0], found[1].values())


@pytest.mark.parametrize("name", ["gan", "bucketed_lstm", "mixed_precision"])
def test_programs(make_trainer, pool, name):
    pool.devices = 2
    fit = functools.partial(raydist.fit, scaling=scaling_of(2))
    unchanged.assert_same(unchanged.outcome(name, fit), unchanged.in_keras(name))


KINDS = (
    "bool",
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "float16",
    "float64",
)


def of_every_kind():
    inputs = {kind: keras.Input((2,), dtype=kind) for kind in KINDS}
    parts = [keras.ops.cast(each, "float32") for each in inputs.values()]
    inputs |= {f"{kind}_as_float": keras.Input((2,)) for kind in KINDS}
    parts += list(inputs.values())[len(KINDS) :]
    inputs["ids"] = keras.Input((None,), dtype="int64")
    inputs["word"] = keras.Input((1,), dtype="string")
    for ids in inputs["ids"], layers.StringLookup(vocabulary=["a", "b"])(inputs["word"]):
        parts.append(layers.GlobalAveragePooling1D()(layers.Embedding(4, 2, mask_zero=True)(ids)))
    # Its variables, and so its gradients, are bfloat16.
    narrow = layers.Dense(1, dtype="bfloat16")(layers.Concatenate()(parts))
    model = keras.Model(inputs, keras.ops.cast(narrow, "float32"))
    model.compile(keras.optimizers.SGD(0.001), "mse")
    return model


@pytest.mark.parametrize("source", ["columns", "input_fn"])
def test_inputs_of_every_type(make_trainer, source):
    numbers = np.arange(32).reshape(16, 2) % 3
    x = {kind: numbers.astype(kind) for kind in KINDS}
    x |= {f"{kind}_as_float": numbers.astype(kind) for kind in KINDS}
    x |= {"ids": [[1, 2], [3]] * 8, "word": ["a", "b"] * 8}
    y = np.linspace(0, 1, 16, dtype="float32")

    def input_fn():
        dense = {**x, "ids": tf.ragged.constant(x["ids"], tf.int64).to_tensor()}
        dense["word"] = np.array(x["word"])[:, None]
        return tf.data.Dataset.from_tensor_slices((dense, y)).batch(8)

    data = raydist.Input(input_fn)
    if source == "columns":
        data = raydist.Input({**x, "y": y}, label="y", batch_size=8, pad={"ids": 0})
    found = []
    for workers, devices in (2, 2), (0, 1):
        trainer = make_trainer(of_every_kind, workers, devices=devices, name=str(workers))
        found.append(trainer.train(data, epochs=1).history["loss"].to_pylist())
    # bfloat16 has 8 bits.
    assert found[0] == pytest.approx(found[1], rel=2**-6)
