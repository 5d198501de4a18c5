"""Steps, layers and optimizers that need more than one worker's rows."""

import inspect

import keras
import models
import numpy as np
import oracle
import parts
import pytest
import scipy.sparse
import tensorflow as tf
import unchanged
from keras import layers, ops

import raydist

CASE = models.Case(None, rows=46, batch_size=11)
X, Y = (CASE.columns()[name] for name in ("x", "value"))


def matching():
    """Each row must pick its own label out of the whole batch's."""
    model, sgd = keras.Sequential([keras.Input((6,)), layers.Dense(6, "tanh")]), models.sgd()

    def train_step(batch):
        x = batch.inputs
        with tf.GradientTape() as tape:
            logits = tf.matmul(model(x), raydist.gather(model(-x[:, ::-1])), transpose_b=True)
            own = batch.first_row + tf.range(tf.shape(x)[0])
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(own, logits)
            loss = tf.reduce_sum(losses * batch.weights) / batch.global_size
        raydist.apply_gradients(sgd, tape.gradient(loss, model.weights), model.weights)
        return loss

    return raydist.ModelSpec(model, optimizer=sgd, train_step=train_step)


@pytest.mark.parametrize(("workers", "devices"), [(3, 1), (2, 2)])
def test_a_custom_step_gathers_rows(make_trainer, warnings_logged, workers, devices):
    trainer = make_trainer(matching, workers, devices=devices)
    history = trainer.train(CASE.input(), epochs=1).history
    spec, losses = oracle.build(matching), []
    for x in np.split(X, range(11, 46, 11)):
        with tf.GradientTape() as tape:
            logits = tf.matmul(spec.model(x), spec.model(-x[:, ::-1]), transpose_b=True)
            losses.append(-tf.reduce_mean(tf.linalg.diag_part(tf.nn.log_softmax(logits))))
        spec.optimizer.apply(tape.gradient(losses[-1], spec.model.weights), spec.model.weights)
    oracle.assert_weights(trainer.variables(), spec.model.get_weights())
    assert history["loss"].to_pylist() == oracle.close(list(map(float, losses)))
    assert warnings_logged() == []


class Critic(keras.Model):
    """Real and fake rows are stacked before dropout, and a gradient penalty passes batch norm."""

    def __init__(self):
        super().__init__()
        middle = [layers.Dense(4, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]
        self.net = keras.Sequential([keras.Input((6,)), *middle, layers.Dense(1, "tanh")])

    def train_step(self, real):
        with tf.GradientTape() as outer:
            scores = ops.split(self.net(ops.concatenate([real, real**2]), training=True), 2)
            with tf.GradientTape() as inner:
                inner.watch(real)
                squared = self.net(real, training=True) ** 2
            penalty = ops.mean(inner.gradient(squared, real) ** 2)
            loss = ops.mean(scores[0] - scores[1]) + penalty
        self.optimizer.apply(outer.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


class Views(keras.Model):
    """Two noisy views of each row are matched by a loss object, which couples rows."""

    def __init__(self):
        super().__init__()
        self.net = keras.Sequential([keras.Input((6,)), layers.GaussianNoise(0.3), layers.Dense(3)])

    def train_step(self, x):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(
                y=self.net(x, training=True), y_pred=self.net(x, training=True)
            )
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@pytest.mark.parametrize("kind", [Critic, Views])
def test_a_models_own_step_gets_the_whole_batch(make_trainer, warnings_logged, kind):
    def program(fit):
        model = kind()
        model.compile(keras.optimizers.SGD(0.02), parts.contrastive)
        return model, fit(model, X[:25], batch_size=10, epochs=2, verbose=0)

    unchanged.compare(program, 3)
    assert warnings_logged() == []


class Gathering(keras.Model):
    """It gathers the rows itself, for a loss and a metric that would count them twice."""

    def __init__(self, prepare=raydist.gather):
        super().__init__()
        self.net, self.prepare = keras.Sequential([keras.Input((6,)), layers.Dense(6)]), prepare
        self.match = parts.Contrastive()
        self.total = keras.metrics.Sum(name="total")

    def train_step(self, x):
        with tf.GradientTape() as tape:
            y, z = self.prepare(x), self.prepare(self.net(x))
            loss = self.match(y, z)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.total.update_state(ops.tanh(z) / 10)
        return {"loss": loss, "total": self.total.result()}


@pytest.mark.parametrize("prepare", [raydist.gather, lambda x: x - ops.mean(x, 0)])
def test_rows_that_a_step_has_gathered_or_mixed_count_once(make_trainer, warnings_logged, prepare):
    def program(fit):
        model = Gathering(prepare)
        model.compile(keras.optimizers.SGD(0.02))
        return model, fit(model, X[:22], batch_size=10, verbose=0)

    unchanged.compare(program, 3)
    assert warnings_logged() == []


def hardest(y_true, y_pred):
    errors = ops.reshape(ops.square(y_true - y_pred), [-1])
    return ops.mean(tf.math.top_k(errors, tf.minimum(tf.size(errors), 12))[0])


def unless_padding(y_true, y_pred):
    counts = ops.cast(y_true != -100, "float32")
    return ops.sum(counts * ops.square(y_true - y_pred)) / ops.sum(counts)


def mixing():
    mixers = [layers.MixUp(seed=1), layers.CutMix(seed=2)]
    return [layers.Dense(16), layers.Reshape((4, 4, 1)), *mixers, layers.Flatten()]


@pytest.mark.parametrize(
    "options",
    [
        {"loss": lambda: hardest},
        {"loss": lambda: unless_padding},
        {"hidden": mixing},
        # Beside the loss it is too small to show, but the layer before it has no other gradient.
        {"hidden": lambda: [parts.Aside()], "optimizer": lambda: keras.optimizers.SGD(0.1)},
    ],
    ids=["hardest", "padding", "mixing", "small_sum"],
)
def test_what_only_some_rows_show(make_trainer, warnings_logged, options):
    y = Y.copy()
    y[10:13] = -100 if options.get("loss", list)() is unless_padding else y[10:13]

    def program(fit):
        model = models.regressor(**options)
        return model, fit(model, X[:42], y[:42], 20, epochs=2, shuffle=False, verbose=0)

    unchanged.compare(program, 3)
    assert warnings_logged() == []


def test_batch_norm_that_always_trains_is_global_in_a_fresh_evaluation(make_trainer):
    def model_fn():
        x = keras.Input((6,))
        model = keras.Model(x, layers.Dense(1)(parts.AlwaysNormed()(x)))
        model.compile("sgd", "mse")
        return model

    with make_trainer(model_fn) as trainer:
        trainer.train(CASE.input(), steps=1)
        wanted = trainer.load_model().evaluate(X, Y, 11, verbose=0)
    assert make_trainer(model_fn, 2).evaluate(CASE.input())["loss"] == oracle.close(wanted)


OPTIMIZERS = [
    kind
    for kind in vars(keras.optimizers).values()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer)
    if "learning_rate" in inspect.signature(kind).parameters
]


class EachOptimizer(keras.Model):
    """For each optimizer, a table whose ids repeat and a kernel behind a sparse input."""

    def __init__(self):
        super().__init__()
        self.tables = [layers.Embedding(9, 1) for _ in OPTIMIZERS]
        self.kernels = [layers.Dense(1, use_bias=False) for _ in OPTIMIZERS]
        self.rules = [kind(learning_rate=0.01) for kind in OPTIMIZERS]
        for rule, table, kernel in zip(self.rules, self.tables, self.kernels, strict=True):
            table.build()
            kernel.build((None, 6))
            rule.build(table.weights + kernel.weights)

    def train_step(self, data):
        (tokens, x), y = data
        with tf.GradientTape() as tape:
            pairs = zip(self.tables, self.kernels, strict=True)
            outputs = [ops.sum(table(tokens), 1) + kernel(x) for table, kernel in pairs]
            loss = sum(ops.mean((output - y) ** 2) for output in outputs)
        weights = [t.weights + k.weights for t, k in zip(self.tables, self.kernels, strict=True)]
        for rule, grads, own in zip(self.rules, tape.gradient(loss, weights), weights, strict=True):
            rule.apply(grads, own)
        return {"loss": loss}


def test_each_optimizer_takes_sparse_gradients_as_in_keras(make_trainer, warnings_logged):
    def program(fit):
        model = EachOptimizer()
        model.compile()
        # A short last batch would have this long step traced again. The next test has one.
        x = CASE.columns()["tokens"][:44], scipy.sparse.csr_matrix(X * (X > 0))[:44]
        return model, fit(model, x, Y[:44], batch_size=11, verbose=0)

    assert len(OPTIMIZERS) > 12
    unchanged.compare(program, 2)
    assert warnings_logged() == []


def test_a_sparse_input_with_adam_and_clipping(make_trainer, warnings_logged):
    def program(fit):
        model = keras.Sequential([keras.Input((6,), sparse=True), layers.Dense(3), layers.Dense(1)])
        model.compile(keras.optimizers.Adam(0.01, clipnorm=0.5), "mse")
        return model, fit(model, scipy.sparse.csr_matrix(X * (X > 0)), Y, 11, verbose=0)

    unchanged.compare(program, 3)
    assert warnings_logged() == []


def test_batch_norm_and_dropout_at_each_time_step(make_trainer, warnings_logged):
    def hidden():
        middle = [layers.Dense(3, "tanh"), layers.BatchNormalization(), layers.Dropout(0.3)]
        each_step = layers.TimeDistributed(keras.Sequential(middle))
        return [layers.Reshape((2, 3)), each_step, layers.Flatten()]

    def program(fit):
        model = models.regressor(hidden=hidden)
        return model, fit(model, X[:27], Y[:27], 11, verbose=0)

    unchanged.compare(program, 2)
    assert warnings_logged() == []


class Sometimes(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norm = layers.BatchNormalization()

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x, training=False):
        return ops.cond(x[0, 0] > -9, lambda: self.norm(x, training=training), lambda: x)


def test_batch_norm_inside_an_if_and_an_added_variance(make_trainer, warnings_logged):
    def program(fit):
        hidden = [layers.Dense(4, "tanh"), Sometimes(), parts.Adding(ops.var)]
        model = models.regressor(hidden=lambda: hidden)
        return model, fit(model, X[:27], Y[:27], 11, verbose=0)

    unchanged.compare(program, 2)
    assert warnings_logged() == []


def normed_in_groups(model, x, y, groups):
    """Takes one step in which the batch norm is called on each group of rows by itself."""
    first, norm, last = model.layers
    with tf.GradientTape() as tape:
        moments = [tf.nn.moments(first(x[rows]), 0) for rows in groups]
        normed = [
            tf.nn.batch_normalization(first(x[rows]), *pair, norm.beta, norm.gamma, norm.epsilon)
            for rows, pair in zip(groups, moments, strict=True)
        ]
        loss = ops.mean((last(ops.concatenate(normed))[:, 0] - y.ravel()) ** 2)
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    for at, moving in enumerate((norm.moving_mean, norm.moving_variance)):
        new = sum(len(rows) * pair[at] for rows, pair in zip(groups, moments, strict=True)) / len(x)
        moving.assign(norm.momentum * moving + (1 - norm.momentum) * new)


@pytest.mark.parametrize(
    ("options", "workers", "groups"),
    [
        ({"batch_norm": "local"}, 3, 3),
        ({"accumulate": 2}, 3, 2),
        pytest.param({"accumulate": 2}, 0, 2, marks=pytest.mark.local),
        ({"accumulate": 2, "batch_norm": "local"}, 2, 4),
    ],
)
def test_batch_norm_in_parts_of_the_batch(make_trainer, options, workers, groups):
    def model_fn():
        hidden = [layers.Dense(4, "tanh"), layers.BatchNormalization(momentum=0.5)]
        return models.regressor(hidden=lambda: hidden)

    trainer = make_trainer(model_fn, workers, config=raydist.Config(**options))
    trainer.train(CASE.input(), steps=2)
    model = oracle.build(model_fn)
    for rows in slice(11), slice(11, 22):
        normed_in_groups(model, X[rows], Y[rows], np.array_split(np.arange(11), groups))
    oracle.assert_weights(trainer.variables(), model.get_weights())


def test_a_job_keeps_the_batch_norm_that_it_began_with(make_trainer, warnings_logged):
    def train(name, max_steps, batch_norm=None):
        config = raydist.Config(batch_norm=batch_norm)
        with make_trainer(models.noisy, 2, name=name, config=config) as trainer:
            trainer.train(CASE.input(), max_steps=max_steps)
            return trainer.variables()

    train("job", 2, "local")
    with pytest.raises(raydist.ConfigError, match='began with batch_norm="local"'):
        train("job", 4, "global")
    kept = train("job", 4)
    oracle.assert_same_bits(kept, train("local", 4, "local"))
    with pytest.raises(AssertionError):
        oracle.assert_weights(kept, list(train("global", 4).values()), atol=1e-3)
    assert warnings_logged() == []
