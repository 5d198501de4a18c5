"""Graphs that test one corner of the partitioner each."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import simulated
import tensorflow as tf

from raydist.engine.partition import report
from raydist.engine.partition.layout import Layout

X = np.random.default_rng(0).normal(size=(7, 4, 4, 2)).astype("float32")


def with_gradient(fn):
    def step(x):
        made = fn(x)
        return made, tf.gradients(tf.sin(tf.nest.flatten(made)[0]), x)

    return step


@pytest.mark.parametrize(("is_training", "rate"), [(True, 1.0), (True, 0.1), (False, 1.0)])
def test_fused_batch_norm_is_divided(is_training, rate):
    def step(x):
        vectors = [tf.constant(each) for each in ([1.0, 2], [3.0, 4], [0.1, 0.2], [0.5, 2])]
        options = {"is_training": is_training, "exponential_avg_factor": rate}
        made = tf.compat.v1.nn.fused_batch_norm(x, *vectors, **options)
        return made, tf.gradients(tf.sin(made[0]), [x, *vectors[:2]])

    assert simulated.Step(step, X).check((4, 3)).partition.divided({"rows": 256}) > 0.95


def test_keras_ctc_loss_is_divided():
    labels = np.random.default_rng(0).integers(1, 4, (7, 2), "int32")

    def step(x, labels):
        loss = keras.losses.CTC()(labels, tf.reshape(x, [-1, 8, 4]))
        return loss, tf.gradients(loss, x)

    assert simulated.Step(step, X, labels).check((4, 0, 3)).partition.divided({"rows": 256}) > 0.95


def test_all_sizes_may_be_open():
    def fn(x):
        x = tf.ensure_shape(x, [None, None, None, 2])
        rows = tf.nn.conv2d(x, X[:2, :2, :2], 1, "SAME") + x
        return tf.reshape(rows - tf.reduce_mean(rows, [0, 1]), [tf.shape(x)[0], -1])

    outcome = simulated.Step(with_gradient(fn), X, is_open="all").check((2, 5))
    assert outcome.partition.divided({"rows": 256}) > 0.95


def test_text_is_gathered_for_an_op_with_no_rule():
    words = np.array(["a b", "", "é", "c d e", "\0"], object)
    step = simulated.Step(lambda x: tf.strings.split(tf.strings.upper(x)).to_tensor(), words)
    step.check((2, 0, 3))


def test_what_could_fail_stays_in_its_branch():
    def step(x):
        return tf.cond(tf.shape(x)[1] < 2, lambda: tf.squeeze(x, 1), lambda: x[:, 0])

    simulated.Step(step, X, is_open="all").check((4, 3))


def test_an_assertion_gathers_no_rows_and_still_fails():
    def step(x):
        tf.debugging.assert_less(x, limit, "too large")
        return tf.reduce_sum(x)

    limit = tf.Variable(9.0)
    traced = simulated.Step(step, X)
    partition = traced.check((4, 3)).partition
    assert report.of(partition, partition.for_replicas(Layout(2)), {"rows": 7}, Layout(2)).bytes < 9
    limit.assign(X.max())
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        traced.run((4, 3), microbatches=2)


def test_python_is_called_once_on_all_rows():
    calls = []

    def noted(x):
        calls.append(len(x))
        return tf.cumsum(x)

    step = simulated.Step(with_gradient(lambda x: tf.py_function(noted, [x], x.dtype)), X)
    calls.clear()
    step.check((3, 2, 2))
    assert calls == [7]


def test_a_loop_whose_condition_is_broadcast_runs_for_each_micro_batch():
    def step(x):
        limit = tf.reduce_sum(weights @ weights)
        start = tf.constant(0.0), x
        return tf.while_loop(lambda at, _: at < limit, lambda at, x: (at + 4, tf.sin(x)), start)

    weights = tf.Variable(np.ones((2, 2), "float32"))
    simulated.Step(step, X).check((4, 3), microbatches=2)


def test_a_lookup_before_an_update_sees_the_old_table_in_every_pass():
    def step(ids):
        before = tf.gather(table, ids)
        simulated.descend([tf.reduce_sum(before) * table], [table])
        return tf.reduce_sum(before * tf.gather(table, ids))

    table = tf.Variable([0.1, 0.2, 0.3])
    simulated.Step(step, np.arange(7) % 3).check((4, 3), microbatches=2)


def test_sizes_are_as_wide_as_their_type():
    def step(x):
        rows = tf.shape(x, tf.int64)[0]
        return rows * 2**40 + 1, tf.constant(2**30) * tf.constant(4)

    simulated.Step(step, X).check((4, 3))


def described_graph():
    def step(x, y):
        joined = tf.concat([x, y], 1)
        rows = tf.reshape(joined, [tf.shape(x)[0], -1]) * tf.cast(tf.size(x) * tf.size(y), x.dtype)
        return rows[::-1], tf.reduce_max(x + y, 0) / tf.reduce_sum(y), tf.nn.moments(joined, [0])

    layout = Layout(3, 2, has_empty=True)
    graph = simulated.Step(step, X, X, is_open="all").partition(layout).for_replicas(layout)
    numbers = {
        value: at for at, value in enumerate(x for node in graph.walk() for x in node.outputs)
    }
    return str([(node.op, [numbers.get(value) for value in node.inputs]) for node in graph.walk()])


@pytest.mark.slow
def test_every_process_makes_the_same_graph():
    code = "import test_partitioned_graphs as tests; print(tests.described_graph())"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == described_graph()


@pytest.mark.parametrize(
    "fn",
    [lambda x: tf.reduce_prod(x, 1), lambda x: tf.signal.frame(x, 2, 1, axis=1)],
    ids=["product", "frames"],
)
def test_shapes_that_a_graph_computes_are_followed(fn):
    assert not simulated.Step(with_gradient(fn), X).check((4, 3)).collectives
