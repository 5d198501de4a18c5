"""Layers, losses and metrics whose result would depend on how a batch is cut."""

import keras
import tensorflow as tf
from keras import layers, ops

import raydist


class Drawing(layers.Layer):
    """Adds `draw(x, seed)` in training."""

    def __init__(self, draw, **options):
        super().__init__(**options)
        self.draw, self.seeds = draw, keras.random.SeedGenerator(11)

    def call(self, x, training=False):
        return x + 0.3 * ops.cast(self.draw(x, self.seeds), x.dtype) if training else x


def _rows(x):
    return ops.shape(x)[0]


random = keras.random
DRAWS = {
    "normal": lambda x, seed: random.normal(ops.shape(x), seed=seed),
    "unseeded": lambda x, _: random.uniform(ops.shape(x)),
    "integers": lambda x, seed: random.randint((_rows(x), 1), 0, 3, seed=seed),
    "shared": lambda x, seed: random.normal(x.shape[1:], seed=seed),
    "samples_first": lambda x, seed: ops.mean(random.normal((3, *ops.shape(x)), seed=seed), 0),
    "truncated": lambda x, seed: random.truncated_normal(ops.shape(x), seed=seed),
    "categorical": lambda x, seed: random.categorical(ops.zeros_like(x), 1, seed=seed),
    "gamma": lambda x, seed: random.gamma(ops.shape(x), 2.0, seed=seed) / 3,
    "beta": lambda x, seed: random.beta(ops.shape(x), 2.0, 3.0, seed=seed),
    "binomial": lambda x, seed: random.binomial(ops.shape(x), 2.0, 0.4, seed=seed),
    "stacked": lambda x, seed: ops.subtract(
        *ops.split(random.normal((2 * _rows(x), x.shape[1]), seed=seed), 2)
    ),
}


class Adding(layers.Layer):
    def __init__(self, term, **options):
        super().__init__(**options)
        self.term = term

    def call(self, x):
        self.add_loss(self.term(x))
        return x


def summed(x):
    return 0.003 * ops.sum(ops.square(x))


def averaged(x):
    return 0.1 * ops.mean(ops.abs(x))


class Centring(layers.Layer):
    """It mixes rows. With `gathers` it does so rightly."""

    def __init__(self, gathers=False, **options):
        super().__init__(**options)
        self.gathers = gathers

    def call(self, x):
        return x - ops.mean(raydist.gather(x) if self.gathers else x, axis=0)

    def compute_output_shape(self, shape):
        return shape


class Aside(layers.Layer):
    """Its weights learn from a small sum alone."""

    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 1), initializer="ones")

    def call(self, x):
        scaled = ops.matmul(x, self.kernel)
        self.add_loss(
            1e-7 * ops.sum(ops.square(scaled) + 1e4 * (scaled - ops.stop_gradient(scaled)))
        )
        return x


class AlwaysNormed(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.norm = layers.BatchNormalization()

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x, training=True)


def spread(y_true, y_pred):
    return ops.square(ops.var(y_pred) - ops.var(y_true)) + ops.mean(ops.abs(y_true - y_pred))


def contrastive(y_true, y_pred):
    """A value for each row, which depends on all the others."""
    logits = ops.matmul(y_pred, ops.transpose(y_true))
    return ops.logsumexp(logits, axis=1) - ops.sum(y_pred * y_true, axis=1)


class Contrastive(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return contrastive(y_true, y_pred)


def dice(y_true, y_pred):
    return keras.losses.Dice()(ops.sigmoid(y_true), ops.sigmoid(y_pred))


def plain_mean(y_true, y_pred):
    return ops.mean(ops.square(y_true - y_pred))


def root_mean_square(y_true, y_pred):
    return ops.sqrt(plain_mean(y_true, y_pred))


class Extreme(keras.metrics.Metric):
    def __init__(self, name, first, pick):
        super().__init__(name=name)
        self.first, self.pick = first, pick
        self.value = self.add_weight(name="value", initializer=keras.initializers.Constant(first))

    def update_state(self, y_true, y_pred, sample_weight=None):
        errors = ops.reshape(ops.abs(y_true - y_pred), [-1])
        self.value.assign(self.pick(ops.append(errors, ops.reshape(self.value, [1]))))

    def reset_state(self):
        self.value.assign(self.first)

    def result(self):
        # Given the variable itself, Keras would log the validation's value for the training's.
        return ops.convert_to_tensor(self.value) + 0


def worst():
    return Extreme("worst", 0.0, ops.max)


def least():
    return Extreme("least", 100.0, ops.min)


class Median(keras.metrics.Metric):
    """It collects all errors, in a variable that grows."""

    def __init__(self):
        super().__init__(name="median")
        self.errors = tf.Variable(tf.zeros([0]), shape=[None], trainable=False)

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.errors.assign(tf.concat([self.errors, tf.reshape(abs(y_true - y_pred), [-1])], 0))

    def reset_state(self):
        self.errors.assign(tf.zeros([0]))

    def result(self):
        return tf.sort(tf.concat([[0.0], self.errors], 0))[tf.size(self.errors) // 2]


class Smoothed(keras.metrics.Metric):
    """Its states add up, but don't begin at 0."""

    def __init__(self):
        super().__init__(name="smoothed")
        self.above, self.rows = (self.add_weight(initializer="ones") for _ in range(2))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.above.assign_add(ops.sum(ops.sigmoid(y_pred - y_true)))
        self.rows.assign_add(ops.sum(ops.ones_like(y_pred)))

    def reset_state(self):
        for variable in self.variables:
            variable.assign(1.0)

    def result(self):
        return self.above / self.rows
