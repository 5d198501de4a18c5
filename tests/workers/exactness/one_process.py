"""Programs whose answer depends on the whole batch. Each takes `fit`, and returns its model and history."""

import functools

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

import raydist

RNG = np.random.default_rng(5)
# In batches of 7 the last has one row, so that some replicas have none.
X, Y = RNG.normal(size=(15, 4)).astype("f4"), RNG.normal(size=(15, 1)).astype("f4")
SERIES = RNG.normal(size=(14, 3, 4)).astype("f4")
BATCH = 7
QUIET = {"epochs": 2, "shuffle": False, "verbose": 0}
PROGRAMS = {}


def program(fn):
    PROGRAMS[fn.__name__] = fn
    return fn


def sequential(*hidden, shape=(4,), rows=None, optimizer="sgd", **options):
    model = keras.Sequential([keras.Input(shape, batch_size=rows), *hidden, layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def applying(*functions):
    return [layers.Lambda(each, output_shape=lambda shape: shape) for each in functions]


@tf.custom_gradient
def centres_its_gradient(x):
    return tf.identity(x), lambda upstream: upstream - 0.5 * tf.reduce_mean(upstream, 0)


class Queue(layers.Layer):
    """It keeps the last rows, the greatest value and a count."""

    def build(self, shape):
        kept = {"initializer": "zeros", "trainable": False}
        self.last = self.add_weight(shape=(9, shape[1]), **kept)
        self.top, self.count = self.add_weight(**kept), self.add_weight(**kept)

    def call(self, x):
        moved = x + 0.1 * ops.mean(self.last, 0) - 0.1 * self.top
        self.last.assign(ops.concatenate([self.last, x])[-9:])
        self.top.assign(ops.maximum(self.top, ops.max(x)))
        self.count.assign_add(ops.sum(ops.ones_like(x[:, 0])))
        return moved

    def compute_output_shape(self, shape):
        return shape


@program
def layers_that_mix_rows(fit):
    mixers = applying(
        lambda x: x + 0.3 * ops.softmax(x @ ops.transpose(x)) @ x,
        lambda x: x + 0.2 * tf.roll(x, 1, 0) + 0.1 * tf.sort(x, 0),
        lambda x: tf.clip_by_norm(x, 3.0) + 0.1 * tf.cumsum(x),
        centres_its_gradient,
    )
    first = layers.Dense(5, "tanh", activity_regularizer=lambda a: ops.sum(ops.mean(a, 0) ** 4))
    model = sequential(first, *mixers, Queue())
    return model, fit(model, X, Y, BATCH, validation_data=(X, Y), **QUIET)


@program
def seeded_draws(fit):
    draws = applying(
        lambda x: x * tf.random.uniform(tf.shape(x), 0.5, 1.5, seed=1),
        lambda x: x + tf.random.normal(tf.shape(x), stddev=0.2),
        lambda x: x + tf.random.truncated_normal(tf.shape(x), stddev=0.2, seed=2),
        lambda x: x + 0.1 * tf.cast(tf.random.uniform([1], 0, 3, tf.int32, seed=3), x.dtype),
    )
    model = sequential(layers.Dense(5), *draws)
    return model, fit(model, X, Y, BATCH, validation_data=(X, Y), **QUIET)


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.table = layers.Embedding(3, 4)

    def call(self, x):
        return x + self.table(ops.arange(3)) + 0.1 * keras.random.normal((BATCH, 3, 4), seed=1)


@program
def a_constant_batch_size_and_a_stateful_layer(fit):
    hidden = Positions(), layers.GRU(3, stateful=True)
    model = sequential(*hidden, shape=(3, 4), rows=BATCH, optimizer="adam")
    return model, fit(model, SERIES, Y[:14], BATCH, **QUIET)


def in_python(x):
    return tf.ensure_shape(
        tf.py_function(lambda x: x - tf.reduce_mean(x, 0) / 2, [x], x.dtype), x.shape
    )


def until_small(x):
    halved = lambda x: [x / 2 + 0.01 * tf.reduce_mean(x, 0)]  # noqa: E731
    return tf.while_loop(lambda x: tf.reduce_max(abs(x)) > 0.6, halved, [x], maximum_iterations=9)[
        0
    ]


@program
def conditions_loops_and_python(fit):
    either = lambda x: tf.cond(tf.reduce_sum(x) > 0, lambda: x - ops.mean(x), lambda: x * 2)  # noqa: E731
    model = sequential(layers.Dense(5), *applying(either, until_small, in_python))
    return model, fit(model, X, Y, BATCH, **QUIET)


@program
def batch_norm_under_xla(fit):
    hidden = layers.Dense(5, "tanh"), layers.BatchNormalization(), layers.Dropout(0.2)
    model = sequential(*hidden, jit_compile=True, metrics=["mae"])
    return model, fit(model, X[:14], Y[:14], BATCH, **QUIET)


class Own(keras.Model):
    """Its step descends on `cost(net, data)`."""

    def __init__(self, cost, net=None):
        super().__init__()
        self.net = net or keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh")])
        self.cost, self.mean = cost, keras.metrics.Mean(name="mean")
        self.compile(keras.optimizers.SGD(0.05))

    def train_step(self, data):
        with tf.GradientTape() as tape:
            cost = self.cost(self.net, data)
        weights = self.net.trainable_weights
        self.optimizer.apply(tape.gradient(cost, weights), weights)
        return self.report(cost)

    def test_step(self, data):
        return self.report(self.cost(self.net, data))

    def report(self, cost):
        before = self.mean.result()
        self.mean.update_state(cost)
        after = self.mean.result()
        return {"cost": cost, "root": ops.sqrt(ops.abs(after)), "change": after - before}


@program
def weighted_means_and_jacobians(fit):
    def cost(net, data):
        x, y = data
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            outputs = net(x)
        slopes = tf.reduce_mean(tape.batch_jacobian(outputs, x) ** 2)
        errors, weights = ops.mean((outputs - y) ** 2, 1), ops.exp(x[:, 0])
        weighted = ops.sum(weights * errors) / ops.sum(weights)
        return weighted + slopes + tf.nn.compute_average_loss(errors)

    model = Own(cost)
    return model, fit(model, X, Y, BATCH, validation_data=(X, Y), **QUIET)


@program
def an_own_step_with_a_sharded_table_under_xla(fit):
    table = raydist.layers.ShardedEmbedding(5, 3)
    net = keras.Sequential([keras.Input((4,), dtype="int32"), table, layers.BatchNormalization()])
    model = Own(lambda net, ids: ops.mean(ops.tanh(net(ids, training=True) + 1)), net)
    model.jit_compile = True
    return model, fit(model, np.int32(abs(X[:14]) * 3) % 5, batch_size=BATCH, **QUIET)


class Noisy(layers.Layer):
    def __init__(self):
        super().__init__()
        self.generator = tf.random.Generator.from_seed(4)

    def call(self, x):
        return x + self.generator.normal(tf.shape(x), stddev=0.2)

    def compute_output_shape(self, shape):
        return shape


@program
def a_generator_of_tensorflows(fit):
    model = sequential(layers.Dense(3), Noisy())
    return model, fit(model, X, Y, BATCH, **QUIET)


@program
def text_that_is_split_in_the_model(fit):
    def with_the_first_rows_words(text):
        return tf.strings.lower(text) + " " + text[:1]

    vectorize = functools.partial(layers.TextVectorization, vocabulary=["a", "b", "c", "a b"])
    encoders = (
        vectorize(output_mode="count", ngrams=2),
        vectorize(output_mode="tf_idf", idf_weights=[0.1, 0.2, 0.3, 0.4], split="character"),
        vectorize(output_sequence_length=3, standardize=with_the_first_rows_words),
    )
    text = keras.Input((), dtype="string")
    # This one is padded to the batch's longest text.
    padded = ops.mean(layers.Embedding(6, 2)(vectorize()(text)), 1)
    joined = layers.Concatenate()([padded, *(ops.cast(each(text), "float32") for each in encoders)])
    model = keras.Model(text, layers.Dense(1)(joined / 9))
    model.compile("sgd", "mse")
    texts = tf.constant([" ".join("ABcd"[: 1 + at % 4][:: (-1) ** at]) for at in range(15)])
    return model, fit(model, texts, Y, BATCH, **QUIET)


class ClipsEachRow(Own):
    def train_step(self, x):
        weights = self.net.trainable_weights
        with tf.GradientTape() as tape:
            costs = self.cost(self.net, x)
        by_row = [tf.clip_by_norm(each, 0.3, [1]) for each in tape.jacobian(costs, weights)]
        self.optimizer.apply([ops.mean(each, 0) for each in by_row], weights)
        return self.report(ops.mean(costs))


@program
def a_gradient_for_each_row(fit):
    model = ClipsEachRow(lambda net, x: ops.sum(net(x) ** 2, 1))
    return model, fit(model, X, batch_size=BATCH, **QUIET)


def batches(*elements):
    spec = tf.nest.map_structure(
        lambda x: tf.TensorSpec([None] * (x.ndim > 0) + list(x.shape[1:]), x.dtype), elements[0]
    )
    return tf.data.Dataset.from_generator(lambda: elements, output_signature=spec).apply(
        tf.data.experimental.assert_cardinality(len(elements))
    )


@program
def unequal_parts_and_a_scalar(fit):
    def cost(net, data):
        queries, keys, heat = data
        return ops.mean(ops.logsumexp(net(queries) @ ops.transpose(net(keys)) / heat, 1))

    sizes = (7, 4, 0.5), (5, 1, 2.0), (1, 6, 1.5)
    model = Own(cost)
    data = batches(*((X[:n], X[-k:], np.float32(heat)) for n, k, heat in sizes))
    return model, fit(model, data, **QUIET)


@program
def graphs_as_batches(fit):
    def cost(net, graph):
        nodes, edges = graph
        messages = tf.gather(net(nodes), edges[:, 0])
        gathered = tf.math.unsorted_segment_sum(messages, edges[:, 1], tf.shape(nodes)[0])
        return ops.mean((gathered - 1) ** 2)

    edges = np.random.default_rng(1).integers
    model = Own(cost)
    data = batches(*((X[:n], edges(n, size=(count, 2))) for n, count in ((9, 14), (2, 5), (6, 2))))
    return model, fit(model, data, **QUIET)


@program
def rows_on_the_second_axis(fit):
    def cost(net, data):
        pair, others = data
        rows = int(pair.shape[1]) + int(others.shape[0])
        scores = net(pair[0]) @ ops.transpose(net(ops.concatenate([pair[1], others])))
        return -ops.trace(ops.log_softmax(scores)) / rows

    model = Own(cost)
    data = tf.data.Dataset.from_tensor_slices((X[:12].reshape(2, 2, 3, 4), X[:10].reshape(2, 5, 4)))
    return model, fit(model, data, **QUIET)


@program
def ragged_and_sparse_parts(fit):
    def cost(net, data):
        bags, table = data
        pooled = tf.reduce_sum(bags.with_flat_values(net(bags.flat_values)), 1)
        return ops.mean((pooled - ops.mean(pooled, 0) + tf.sparse.to_dense(table)[:, :1]) ** 2)

    bags = tf.RaggedTensor.from_row_lengths(X, [3, 0, 0, 5, 1, 2, 0, 0, 4])
    table = tf.sparse.from_dense(X[:9] * (X[:9] > 0.3))
    model = Own(cost)
    return model, fit(model, tf.data.Dataset.from_tensor_slices((bags, table)).batch(4), **QUIET)


class Tracking(layers.Layer):
    """Its Python function updates a metric, reads it, and writes a variable that the graph reads."""

    def build(self, shape):
        self.level = keras.metrics.Mean(name="level")
        self.shift = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

    def track(self, x):
        self.level.update_state(x**2)
        self.shift.assign(self.shift + 0.1 * self.level.result() * tf.reduce_mean(x, 0))
        return tf.zeros((), x.dtype)

    def call(self, x):
        self.level.update_state(x)
        # In Keras, only a dependency orders the function among the uses of a variable.
        x = x + 0.1 * tf.stop_gradient(self.level.result()) + self.shift
        return x + tf.reshape(tf.py_function(self.track, [tf.stop_gradient(x)], x.dtype), ())

    def compute_output_shape(self, shape):
        return shape


@program
def a_python_function_that_writes_variables(fit):
    model = sequential(layers.Dense(3), Tracking())
    history = fit(model, X, Y, BATCH, **QUIET)
    # Keras may read the result for its log before the function has run.
    del history.history["level"]
    return model, history, model.layers[1].level.result()


class Shaking(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        noise = tf.random.normal(variable.shape, seed=variable.shape.num_elements())
        super().update_step(gradient + noise, variable, learning_rate)


@program
def an_optimizer_and_a_constraint_that_draw(fit):
    shaken = lambda w: w + tf.random.uniform(w.shape, -0.01, 0.01, seed=9)  # noqa: E731
    model = sequential(layers.Dense(5, kernel_constraint=shaken), optimizer=Shaking())
    return model, fit(model, X[:14], Y[:14], BATCH, **QUIET)
