"""What stands before a `cache` runs once, and that changes no row."""

import contextlib

import numpy as np
import probes
import pytest
import tensorflow as tf
from probes import eight, labelled

import raydist
from raydist.data.sharding import Topology
from raydist.data.tasks import Ready
from raydist.engine.inputs.caches import Caches
from raydist.engine.inputs.epochs import EpochDatasets
from raydist.engine.inputs.pipeline import Pipeline
from raydist.messages import InputFn
from raydist.worker.worker import Worker

ALONE = Topology(1, 1, 1)


def through(function, rows):
    return rows.map(lambda row: tf.reshape(tf.numpy_function(function, [row], tf.int64), []))


def noted(decoded, ids=range(8)):
    rows = tf.data.Dataset.from_tensor_slices(np.array(ids))
    return through(lambda row: decoded.append(int(row)) or row, rows)


def source(input_fn, key=None):
    return InputFn(input_fn, None, "auto", 0, False, None, key=key)


def passes(input_fn, epochs, caches):
    own, context = EpochDatasets(source(input_fn)), tf.distribute.InputContext()
    return [list(own.dataset(epoch, context, caches).as_numpy_iterator()) for epoch in epochs]


def test_training_and_validation_decode_once_and_a_later_call_sees_new_data(make_trainer):
    trained, scored, ids = [], [], [0, 1, 2]
    train = raydist.Input(lambda: noted(trained).cache().shuffle(8).batch(4).map(labelled))
    valid = raydist.Input(lambda: noted(scored, ids).batch(3).map(labelled).cache())
    trainer = make_trainer(probes.counter)
    steps = probes.steps_seen(trainer.train_and_evaluate(train, valid, epochs=4))
    assert (trained, scored) == (list(range(8)), ids)
    assert len(set(map(tuple, steps))) > 2
    ids.append(3)
    assert trainer.evaluate(valid)["rows"] == 4


def two_caches():
    return tf.data.Dataset.zip(eight().shuffle(8).cache(), eight().cache().shuffle(8))


def one_generator_on_both_sides():
    rng = np.random.default_rng(0)
    rows = through(lambda _: rng.integers(99), eight()).cache()
    return through(lambda row: row + rng.integers(99), rows)


def read_by_the_function():
    rows = eight().shuffle(8).cache()
    return rows.shuffle(len(list(rows)))


@pytest.mark.parametrize("make", [two_caches, one_generator_on_both_sides, read_by_the_function])
def test_a_full_cache_gives_the_rows_that_a_restart_gets(make):
    afresh = passes(make, range(3), None)
    assert passes(make, range(3), Caches(0, 1)) == afresh
    assert passes(make, [2, 1], Caches(0, 1)) == [afresh[2], afresh[1]]
    assert afresh[1] != afresh[2]


def test_caches_go_with_the_input_or_the_call_that_they_were_for(monkeypatch):
    worker, closed = Worker(), []
    worker.join(None)
    monkeypatch.setattr(Caches, "close", lambda caches: closed.append(caches))

    def closes(name, *key):
        closed.clear()
        worker.open_pipeline(name, source(lambda: eight().cache().batch(2), key), ALONE)
        return len(closed)

    assert closes("training", "call", "a") == closes("evaluation", "call", "b") == 0
    assert closes("evaluation", "call", "b") == 0
    assert closes("evaluation", "call", "c") == 1
    assert closes("evaluation", "next call", "c") == 2


def test_only_a_dead_writers_lock_on_a_file_cache_is_removed(tmp_path):
    def input_fn():
        return eight().cache(str(tmp_path / "rows")).batch(2)

    with contextlib.closing(Pipeline(source(input_fn), ALONE, 0, Ready, with_checksums=False)):
        (tmp_path / "rows_0.lockfile").write_text("")
        with (
            contextlib.closing(Caches(0, 1)) as other,
            pytest.raises(tf.errors.AlreadyExistsError),
        ):
            passes(input_fn, [0], other)
    (tmp_path / "rows_0.lockfile").write_text("")
    with contextlib.closing(Caches(0, 1)) as caches:
        assert len(passes(input_fn, [0], caches)[0]) == 4
    assert (tmp_path / "rows.index").exists()


def test_a_finished_file_cache_serves_only_workers_that_read_all_rows(tmp_path):
    list(eight().cache(str(tmp_path / "rows")))
    for parts, expected in ((1, []), (2, list(range(8)))):
        decoded = []
        with contextlib.closing(Caches(1, parts)) as caches:
            passes(lambda: noted(decoded).cache(str(tmp_path / "rows")), [0, 1], caches)  # noqa: B023
        assert decoded == expected
