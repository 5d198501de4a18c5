"""A loop that is written by hand gets the answer of `tf.function` from `raydist.function`."""

import functools

import pytest
import tensorflow as tf
import tf_keras
from models import keras
from shared_workers import scaling_of
from test_evaluate_and_predict import X, Y, assert_same, classifier

import raydist
from raydist.cluster.request import ResourceRequest
from raydist.driver import launch

layers = keras.layers
# The last batch has one row, so some workers have none.
BATCHES = [(X[at : at + 20], Y[at : at + 20]) for at in (0, 20, 40)]


def guide(function, folder):
    """A training and a test step, metrics, a changing rate, and the loop's own checkpoints."""
    model = classifier(layers.BatchNormalization(), layers.Dropout(0.3))
    optimizer, accuracy = keras.optimizers.SGD(0.1, 0.9), keras.metrics.SparseCategoricalAccuracy()
    loss_of = keras.losses.SparseCategoricalCrossentropy()

    @function
    def train(x, y):
        with tf.GradientTape() as tape:
            predicted = model(x, training=True)
            loss = loss_of(y, predicted)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        accuracy.update_state(y, predicted)
        return loss

    test = function(lambda x, y: accuracy.update_state(y, model(x)))
    seen = []
    for epoch in range(2):
        seen += [train(x, y) for x, y in BATCHES[::2]]
        seen.append(accuracy.result())
        accuracy.reset_state()
        seen += [test(X, Y), accuracy.result(), model(X[:2]), model.predict(X[:2], verbose=0)]
        optimizer.learning_rate.assign(optimizer.learning_rate / 2)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
        if epoch == 0:
            path = checkpoint.write(str(folder / "state"))
    seen.append(model.get_weights())
    checkpoint.read(path)
    return seen, train(*BATCHES[0]), [each.numpy() for each in optimizer.variables]


class Linear(tf.Module):
    def __init__(self, inputs, outputs):
        self.w = tf.Variable(tf.random.stateless_normal((inputs, outputs), (inputs, 1)))

    def __call__(self, x):
        return tf.tanh(x @ self.w)


def gan(function, folder):
    """Plain modules in two steps, of which one has no batch. Both draw from `tf.random`."""
    maker, judge = Linear(2, 5), Linear(5, 1)
    optimizer, steps = keras.optimizers.Adam(0.01), tf.Variable(0)

    class Steps:
        @function
        def of_judge(self, real, *, scale, log=True):
            with tf.GradientTape() as tape:
                fake = maker(tf.random.normal((real.shape[0], 2)))
                loss = tf.reduce_mean(judge(fake) - judge(real * scale))
            judge.w.assign_sub(0.1 * tape.gradient(loss, judge.w))
            steps.assign_add(1)
            return {"loss": loss, "scores": judge(real), "nothing": None} if log else ()

    @function
    def of_maker(module):
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(judge(module(tf.random.normal((6, 2)))))
        optimizer.apply([tape.gradient(loss, module.w)], [module.w])
        return loss, steps

    own, seen = Steps(), []
    for _ in range(3):
        seen += [own.of_judge(X[:7], scale=tf.range(5.0)), of_maker(maker)]
    tf.random.set_seed(1)
    seen.append(of_maker(maker))
    own.of_judge(X[:7], scale=tf.ones(5), log=False)
    return seen, maker.w.numpy(), judge.w.numpy(), steps.numpy()


def strategy(function, folder):
    """Keras 2 under a strategy with one replica, as TensorFlow's tutorial has it."""
    tf_keras.utils.set_random_seed(0)
    mirrored = tf.distribute.MirroredStrategy(["CPU:0"])
    with mirrored.scope():
        old = tf_keras.Sequential([tf_keras.layers.Dense(5, input_shape=(5,))])
        new = classifier()
        optimizers = tf_keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.01)
        mean = tf_keras.metrics.Mean()

    def on_replica(x, y):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, new(old(x)))
            loss = tf.nn.compute_average_loss(losses, global_batch_size=20)
        weights = old.trainable_weights, new.trainable_weights
        for optimizer, *pair in zip(optimizers, tape.gradient(loss, weights), weights, strict=True):
            optimizer.apply_gradients(zip(*pair, strict=True))
        mean.update_state(losses)
        return loss

    @function
    def step(batch):
        return mirrored.reduce("SUM", mirrored.run(on_replica, args=batch), axis=None)

    data = tf.data.Dataset.from_tensor_slices((X[:40], Y[:40])).batch(20)
    losses = list(map(step, mirrored.experimental_distribute_dataset(data)))
    return losses, mean.result(), old.get_weights(), new.get_weights()


def sequences(function, folder):
    """An `input_signature` with open sizes, ragged rows, a table, and Python that counts traces."""
    embedding, optimizer = layers.Embedding(9, 3), keras.optimizers.Adagrad(0.1)
    table, traces = layers.StringLookup(vocabulary=["a", "b"]), []
    signature = [
        tf.TensorSpec([None, None], tf.int64),
        tf.RaggedTensorSpec([None, None], tf.string),
        tf.TensorSpec([], tf.float32),
    ]

    @function
    @tf.function(input_signature=signature)
    def step(ids, words, rate):
        traces.append(1)
        with tf.GradientTape() as tape:
            loss = rate * tf.reduce_sum(embedding(ids) ** 2)
        optimizer.apply(tape.gradient(loss, embedding.weights), embedding.weights)
        of_any_rank = tf.numpy_function(abs, [loss], tf.float32, stateful=False)
        return of_any_rank, words.with_flat_values(table(words.flat_values))

    seen = []
    for rows in (4, 1, 5):
        words = tf.ragged.constant([["a", "c", "b"][: 1 + at % 3] for at in range(rows)])
        seen.append(step(Y[: rows * rows].reshape(rows, rows), words, 0.1 * rows))
    return seen, embedding.get_weights(), len(traces)


def environment(function, folder):
    """One step plays in a Python object that the loop resets, and another learns from that."""
    moves, gain = [], tf.Variable(1.0)

    def move(amount):
        moves.append(amount)
        return sum(moves)

    play = function(lambda: tf.numpy_function(move, [gain], tf.float32))
    learn = function(lambda reward: gain.assign_add(reward))
    seen = []
    for _ in range(2):
        moves.clear()
        seen += [learn(play()) + 0 for _ in range(2)]
    return seen, moves


@pytest.mark.parametrize(
    ("loop", "workers", "devices"),
    [
        pytest.param(guide, 2, 1, marks=pytest.mark.core),
        (gan, 2, 2),
        (strategy, 2, 1),
        (environment, 2, 1),
        (sequences, 3, 1),
    ],
)
def test_a_loop_gets_the_answer_of_one_process(
    make_trainer, pool, tmp_path, loop, workers, devices
):
    pool.devices = devices

    def run(function):
        keras.utils.set_random_seed(0)
        return loop(function, tmp_path)

    found = run(functools.partial(raydist.function, scaling=scaling_of(workers)))
    assert_same(found, run(raydist.function))


@pytest.mark.group(1, 4)
def test_a_tpus_step_returns_tensors_too(make_trainer, monkeypatch, tmp_path):
    """It has fixed shapes, and pads each core's rows."""
    request = ResourceRequest(1, {"CPU": 1}, devices=4, accelerator="STATIC")
    monkeypatch.setattr(launch, "from_scaling", lambda _: request)
    model = classifier()
    found = raydist.predict(model, X[:14], 8, verbose=0, scaling=scaling_of(1))
    assert_same(found, model.predict(X[:14], 8, verbose=0))

    def run(scaling):
        module = Linear(5, 2)

        @raydist.function(scaling=scaling)
        def step(x, rate):
            module.w.assign_add(rate * tf.reduce_mean(module(x), 0, keepdims=True) * module.w)
            return module(x)

        return [step(X[:7], tf.constant(0.5)) for _ in range(2)], module.w.numpy()

    assert_same(run(scaling_of(1)), run(None))


def test_a_saved_model_has_the_function_and_the_newest_values(make_trainer, tmp_path):
    class Counter(tf.Module):
        def __init__(self):
            self.total = tf.Variable(0.0)

        @raydist.function(scaling=scaling_of(2))
        @tf.function(input_signature=[tf.TensorSpec([None])])
        def add(self, x):
            return self.total.assign_add(tf.reduce_sum(x))

    counter = Counter()
    counter.add([1.0, 2.0])
    tf.saved_model.save(counter, tmp_path)
    assert float(tf.saved_model.load(tmp_path).add([4.0])) == 7
    # With no function to trace, the variable is first used inside the export's own graph.
    counter.add([5.0])
    tf.saved_model.save(tf.train.Checkpoint(total=counter.total), tmp_path)
    assert float(tf.saved_model.load(tmp_path).total.numpy()) == 8


def test_the_state_outlasts_an_error_and_other_uses_of_the_workers(make_trainer):
    total, scaling = tf.Variable(0.0), scaling_of(2)

    @raydist.function(scaling=scaling)
    def add(x):
        total.assign_add(tf.reduce_sum(tf.gather([1.0, 2.0], x)))
        return total * 2

    add(tf.constant([0, 1]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        add(tf.constant([7, 7]))
    add(tf.constant([1, 1]))
    raydist.predict(classifier(), X, verbose=0, scaling=scaling)
    add(tf.constant([0, 0]))
    with tf.GradientTape() as tape:
        doubled = add(tf.constant([0, 0]))
    assert (float(tape.gradient(doubled, total)), float(total)) == (2, 11)
    with pytest.raises(raydist.ModelError, match=r"step\(next\(iterator\)\)"):
        raydist.function(lambda rows: next(rows), scaling=scaling)(iter(tf.data.Dataset.range(2)))
