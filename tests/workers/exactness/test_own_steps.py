"""A model's own steps run as written, and give the answer of one process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import unchanged
from keras import layers, ops

import raydist

RNG = np.random.default_rng(0)
# The last batch has one row, so two of three workers have none.
X, Y = RNG.normal(size=(15, 3)).astype("f4"), RNG.integers(0, 2, (15, 1)).astype("f4")
BATCH = 7
# As in Keras's guides, a tracker that is a global.
SEEN = keras.metrics.Mean(name="seen")


class Small(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = layers.Dense(4, "tanh"), layers.Dense(1, "sigmoid")

    def call(self, x):
        return self.head(self.hidden(x))

    def descend(self, tape, target):
        grads = tape.gradient(target, self.trainable_variables)
        self.optimizer.apply_gradients(zip(grads, self.trainable_variables, strict=True))


class Sums(Small):
    """A summed loss and then one for each row, with the compiled metrics beside plain results."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x)
            total = tf.reduce_sum((predicted - y) ** 2) / BATCH
        self.optimizer.learning_rate.assign(0.9 * self.optimizer.learning_rate)
        self.descend(tape, total)
        with tf.GradientTape() as tape:
            by_row = 0.1 * keras.losses.binary_crossentropy(y, self(x))
        self.descend(tape, by_row)
        for metric in self.metrics:
            metric.update_state(*[total] if metric.name == "loss" else [y, predicted])
        late = tf.shape(x)[0] * tf.cast(self.optimizer.iterations > 2, tf.int32)
        return {**self.get_metrics_result(), "total": total, "count": tf.shape(x)[0], "late": late}


class SecondOrder(Small):
    """A penalty on the weights' gradient, and a gradient by the inputs that is used as it is."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = self.compute_loss(y=y, y_pred=self(x))
            *grads, by_input = inner.gradient(loss, [*self.trainable_variables, x])
            moved = self.compute_loss(y=y, y_pred=self(x + 5 * tf.stop_gradient(by_input)))
            penalized = moved + sum(tf.reduce_sum(grad**2) for grad in grads)
        self.descend(outer, penalized)
        return {"penalized": penalized}


class OldHabits(Small):
    """`tf.function`s, a static batch size, a global tracker, a sparse gradient and a counter."""

    def __init__(self):
        super().__init__()
        self.table, self.steps = layers.Embedding(2, 3), tf.Variable(0.0, trainable=False)

    def call(self, x):
        return super().call(x + self.table(ops.cast(x[:, 0] > 0, "int32")))

    @tf.function
    def update(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self(x) - y) ** 2) / float(x.shape[0])
        self.descend(tape, loss)
        return loss

    @tf.function
    def train_step(self, data):
        self.steps.assign_add(1.0)
        if self.steps > 1:
            SEEN.update_state(self.update(*data))
        return {"seen": SEEN.result()}


class Eager(Small):
    """Python's own numbers, which the step and a callback both change."""

    scale, calls = 1.0, 0

    def train_step(self, data):
        x, y = data
        self.calls += 1
        with tf.GradientTape() as tape:
            loss = self.scale / self.calls * ops.mean((self(x.numpy()) - y) ** 2)
        self.descend(tape, loss)
        return {"error": float(loss)}


class Settings:
    """The script sets this, and a worker's own import would not."""

    power = 1


class OwnLoss(Small):
    """Keras's step, around a loss that is a sum and a result that no metric holds."""

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.sum(ops.abs(y - y_pred) ** Settings.power)

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return {**super().compute_metrics(x, y, y_pred), "level": ops.mean(y_pred)}


@pytest.mark.parametrize(
    ("kind", "workers", "devices"),
    [
        (SecondOrder, 3, 1),
        (OldHabits, 2, 1),
        (Eager, 2, 1),
        (OwnLoss, 2, 1),
        (Sums, 2, 2),
    ],
)
def test_a_step_ends_as_in_keras(make_trainer, pool, warnings_logged, kind, workers, devices):
    pool.devices = devices

    def program(fit):
        SEEN.reset_state()
        Settings.power = 2
        model, rows = kind(), 14 if kind is OldHabits else 15
        model(X[:1])
        metrics = [keras.metrics.AUC(name="auc")] if kind is Sums else None
        optimizer = keras.optimizers.SGD(0.1, momentum=0.5, clipnorm=0.3)
        optimizer.build(model.trainable_variables)
        model.compile(optimizer, "mse", metrics=metrics, run_eagerly=kind is Eager)
        ramp = keras.callbacks.LambdaCallback(lambda epoch, _: setattr(model, "scale", 1.0 + epoch))
        history = fit(model, X[:rows], Y[:rows], BATCH, epochs=2, verbose=0, callbacks=[ramp])
        counters = getattr(model, "steps", 0), model.calls if kind is Eager else 0
        return model, history, [float(SEEN.result()), *map(float, counters)]

    unchanged.compare(program, workers)
    assert ["in this process" in each for each in warnings_logged()] == [True] * (kind is Eager)


class ByRow(Small):
    def train_step(self, data):
        def of_row(x):
            with tf.GradientTape() as tape:
                loss = ops.sum(self(x[None]))
            return tf.clip_by_norm(tape.gradient(loss, self.head.bias), 0.1)

        self.optimizer.apply([ops.mean(tf.map_fn(of_row, data[0]), axis=0)], [self.head.bias])
        return {}


def test_a_gradient_inside_a_loop_over_the_rows(make_trainer):
    def program(fit):
        model = ByRow()
        model(X)
        model.compile("sgd")
        return model, fit(model, X, Y, BATCH, verbose=0)

    unchanged.compare(program, 2)


class Pair(keras.Model):
    """Two optimizers, noise, no `call`, and layers that only the step builds."""

    def __init__(self):
        super().__init__()
        start = keras.initializers.GlorotUniform
        self.encoder = layers.Dense(2, kernel_initializer=start(1))
        self.decoder = layers.Dense(3, kernel_initializer=start(2))
        self.seeds = keras.random.SeedGenerator(5)
        self.rules = keras.optimizers.Adam(0.02), keras.optimizers.SGD(0.1, momentum=0.5)
        self.error = keras.metrics.Mean(name="error")

    def predict_step(self, x):
        return {"rebuilt": self.decoder(self.encoder(x))}

    def test_step(self, x):
        self.error.update_state(ops.mean((self.predict_step(x)["rebuilt"] - x) ** 2, axis=1))
        return {"error": self.error.result()}

    def train_step(self, x):
        with tf.GradientTape(persistent=True) as tape:
            code = self.encoder(x) + 0.1 * keras.random.normal(
                (ops.shape(x)[0], 2), seed=self.seeds
            )
            error = ops.mean((self.decoder(code) - x) ** 2)
        for rule, layer in zip(self.rules, (self.encoder, self.decoder), strict=True):
            rule.apply(tape.gradient(error, layer.trainable_weights), layer.trainable_weights)
        self.error.update_state(error)
        return {"error": self.error.result()}


def pair():
    model = Pair()
    model.compile()
    return model


def test_a_trainer_resumes_scores_loads_and_exports_such_a_model(make_trainer, tmp_path):
    model, rows = pair(), raydist.Input({"x": X}, batch_size=BATCH)
    history = model.fit(X, batch_size=BATCH, epochs=2, shuffle=False, verbose=0)
    make_trainer(pair, 2).train(rows, max_steps=2)
    trainer = make_trainer(pair, 3)
    assert trainer.train(rows, epochs=2).metrics == pytest.approx(
        {"error": history.history["error"][-1]}, abs=1e-5
    )
    unchanged.assert_same(trainer.load_model().get_weights(), model.get_weights())
    assert trainer.evaluate(rows)["error"] == pytest.approx(model.evaluate(X, verbose=0), abs=1e-5)
    trainer.export(tmp_path / "export")
    served = tf.saved_model.load(tmp_path / "export").signatures["serving_default"](x=X)
    unchanged.assert_same(served, model.predict_step(X))
