"""Programs with custom steps, for the tests of several tiers."""

import keras
import models
import numpy as np
import oracle
import tensorflow as tf
from keras import layers

import raydist

HOW = tf.VariableAggregation


def numbers(count=12, batch_size=4):
    return raydist.Input({"x": np.arange(count, dtype="float32")}, batch_size=batch_size)


def replica():
    return tf.cast(tf.distribute.get_replica_context().replica_id_in_sync_group, tf.float32)


def mirrored(value, how):
    return tf.Variable(value, trainable=False, aggregation=how)


def on_read(value, how):
    return tf.Variable(
        value, trainable=False, aggregation=how, synchronization=tf.VariableSynchronization.ON_READ
    )


def counting(hooks=lambda state: ()):
    state = {
        "rows": on_read(np.int64(2**60), HOW.SUM),
        "mean": on_read(0.0, HOW.MEAN),
        "first": on_read(0.0, HOW.ONLY_FIRST_REPLICA),
        "total": mirrored(0.0, HOW.SUM),
    }

    def train_step(batch):
        x = batch.features["x"]
        state["rows"].assign_add(tf.size(x, tf.int64))
        state["mean"].assign(replica() + 1)
        state["first"].assign(replica() + 5)
        state["total"].assign_add(tf.reduce_sum(x + 1))

    return raydist.ModelSpec(train_step=train_step, state=state, chief_hooks=hooks(state))


def optimizer():
    return keras.optimizers.Adam(0.01, global_clipnorm=0.5)


def uncompiled():
    return keras.Sequential([keras.Input((6,)), *models.regularized(), layers.Dense(1)])


def squared(model, batch):
    return tf.square(model(batch.inputs, training=batch.training) - batch.labels)[:, 0]


def with_steps():
    model, adam, mae = uncompiled(), optimizer(), keras.metrics.Mean(name="mae")

    def eval_step(batch):
        losses = squared(model, batch)
        mae.update_state(tf.sqrt(losses))
        share = tf.cast(tf.size(losses), tf.float32) / batch.global_size
        return tf.reduce_sum(losses * batch.weights) / batch.global_size + share * sum(model.losses)

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = eval_step(batch)
        weights = model.trainable_weights
        raydist.apply_gradients(adam, tape.gradient(loss, weights), weights)
        return loss

    return raydist.ModelSpec(
        model, optimizer=adam, train_step=train_step, eval_step=eval_step, metrics=[mae]
    )


def taking_turns():
    """Two optimizers, of which the second works only on odd steps, and on a plain variable."""
    model = keras.Sequential([keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(1)])
    offset = tf.Variable(0.0)
    first, second = keras.optimizers.SGD(0.05), keras.optimizers.Adam(0.1)

    def train_step(batch):
        with tf.GradientTape(persistent=True) as tape:
            loss = keras.losses.MeanSquaredError()(batch.labels, model(batch.inputs) + offset)
        weights = model.trainable_weights
        grads, grad = tape.gradient(loss, weights), tape.gradient(loss, offset)
        raydist.apply_gradients(first, grads, weights)
        if batch.step % 2 == 1:
            raydist.apply_gradients(second, [grad], [offset])
        return {"fit_loss": loss, "seen": tf.reduce_sum(batch.weights)}

    return raydist.ModelSpec(
        model, optimizer={"a": first, "b": second}, train_step=train_step, state={"offset": offset}
    )


def assert_took_turns(trainer, steps):
    """Returns the last loss."""
    spec, columns = oracle.build(taking_turns), models.table(50)
    weights, offset = spec.model.trainable_weights, spec.state["offset"]
    for step in range(steps):
        x, y = (columns[name][step % 5 * 12 :][:12] for name in ("x", "value"))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(spec.model(x) + offset - y))
        *grads, grad = tape.gradient(loss, [*weights, offset])
        spec.optimizer["a"].apply(grads, weights)
        if step % 2:
            spec.optimizer["b"].apply([grad], [offset])
    oracle.assert_weights(trainer.variables(), [*spec.model.get_weights(), offset.numpy()])
    return float(loss)


class Root(layers.Layer):
    """At zero its value is finite and its gradient is not."""

    def call(self, x):
        return tf.sqrt(tf.abs(x))


def rooted():
    return models.regressor(
        models.optimizers.Adam,
        hidden=lambda: [
            layers.Dense(4, use_bias=False),
            Root(),
            layers.BatchNormalization(synchronized=True),
        ],
    )


def with_zeros_in(row):
    columns = models.table(48)
    columns["x"][row] = 0
    return columns


def rows_of(columns):
    return raydist.Input(columns, features="x", label="value", batch_size=12)


def noisy_tagger():
    """It has a masked loss, noise and batch norm."""
    middle = [layers.Dense(4, "tanh"), layers.Dropout(0.3), layers.BatchNormalization()]
    embedded = [keras.Input((7,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True)]
    model = keras.Sequential([*embedded, *middle, layers.Dense(3)])
    model.compile(models.sgd(), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def with_loss_object(model_fn, *, asks, metrics=list):
    """A step that leaves all joining of replicas to Keras's own objects."""
    model, tracker, metrics = model_fn(), keras.metrics.Mean(name="tracked"), metrics()

    def train_step(batch):
        if asks:
            replica()
        with tf.GradientTape() as tape:
            predictions = model(batch.inputs, training=True)
            loss = model.loss(batch.labels, predictions)
        weights = model.trainable_weights
        raydist.apply_gradients(model.optimizer, tape.gradient(loss, weights), weights)
        tracker.update_state(loss)
        for metric in metrics:
            metric.update_state(batch.labels, predictions)
        return loss

    return raydist.ModelSpec(model, train_step=train_step, metrics=[tracker, *metrics])


def assert_trains_as_keras(trainer, model_fn, features="tokens", label="tags"):
    """The batches are uneven, and the last has two rows. Returns both sides' metrics."""
    case = models.Case(None, (features,), label, rows=24, batch_size=11)
    result = trainer.train(case.input(), epochs=1)
    model, losses = oracle.build(model_fn), []
    for start in range(0, 24, 11):
        model.reset_metrics()
        x, y = (case.columns()[name][start:][:11] for name in (features, label))
        losses.append(model.train_on_batch(x, y, return_dict=True))
    oracle.assert_weights(trainer.variables(), model.get_weights())
    wanted = [each["loss"] for each in losses]
    assert result.history["loss"].to_pylist() == oracle.close(wanted)
    assert result.metrics["tracked"] == oracle.close(np.mean(wanted))
    return result.metrics, losses
