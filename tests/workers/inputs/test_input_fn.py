"""An `input_fn` and its tf.data pipeline."""

import functools
import os

import models
import oracle
import probes
import pytest
import tensorflow as tf
from probes import eight, labelled
from reading import saved

import raydist

PAIRS = [[0, 1], [2, 3], [4, 5], [6, 7]]


def lines(folder):
    files = tf.data.Dataset.from_tensor_slices(sorted(map(str, folder.iterdir())))
    return files.flat_map(tf.data.TextLineDataset).map(
        lambda each: tf.strings.to_number(each, tf.int64)
    )


def numbered(folder, *ranges):
    return saved(
        folder, {f"{at}.txt": "".join(f"{row}\n" for row in rows) for at, rows in enumerate(ranges)}
    )


def seen(make_trainer, input_fn, workers=2, *, shard="auto", **options):
    trainer = make_trainer(probes.counter, workers, **options)
    return probes.steps_seen(trainer.train(raydist.Input(input_fn, shard=shard), epochs=1))


@pytest.mark.parametrize(
    ("shard", "files", "steps"),
    [
        pytest.param("data", 2, PAIRS, marks=pytest.mark.core),
        ("off", 2, [[row, row] for row in range(8)]),
        ("file", 2, [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("auto", 2, [[0, 4], [1, 5], [2, 6], [3, 7]]),
        ("auto", 1, PAIRS),
        ("auto", 0, PAIRS),
    ],
)
def test_the_ways_to_shard(make_trainer, tmp_path, shard, files, steps):
    folder = numbered(tmp_path / "data", *([range(4), range(4, 8)] if files == 2 else [range(8)]))
    assert (
        seen(
            make_trainer,
            lambda: (lines(folder) if files else eight()).batch(2).map(labelled),
            shard=shard,
        )
        == steps
    )


BATCHINGS = {
    "behind_prefetch": lambda: eight().batch(3).map(labelled).prefetch(2),
    "padded": lambda: eight().map(lambda x: (x[None], x)).padded_batch(3),
    "fused": lambda: eight().apply(tf.data.experimental.map_and_batch(lambda x: (x[None], x), 3)),
    "inside_a_function": lambda: eight().take(1).flat_map(lambda _: eight().batch(3)).map(labelled),
    "last_of_two": lambda: eight().batch(5).unbatch().batch(3).map(labelled),
}


@pytest.mark.parametrize("name", BATCHINGS)
def test_the_last_batching_is_the_global_batch(make_trainer, name):
    assert seen(make_trainer, BATCHINGS[name]) == [[0, 1, 2], [3, 4, 5], [6, 7]]


@pytest.mark.parametrize("shard", ["data", "context"])
def test_a_batch_size_that_the_spec_fixes_is_divided(make_trainer, shard):
    def batches(rows, size):
        return rows.batch(size, drop_remainder=True).map(labelled)

    def own(context):
        return batches(eight().shard(2, context.input_pipeline_id), 3)

    source = own if shard == "context" else lambda: batches(eight(), 6)
    assert list(map(sorted, seen(make_trainer, source))) == [list(range(6))]


def by_thirds(rows):
    """Batches of the ids that leave the same remainder, of at most 3, 1 and 2 rows."""
    return rows.group_by_window(
        lambda row: row % 3,
        lambda _, alike: alike.batch(9),
        window_size_func=lambda key: tf.gather(tf.constant([3, 1, 2], tf.int64), key),
    ).map(labelled)


def test_batches_of_no_one_size_are_steps_on_any_worker_count(make_trainer, tmp_path):
    folder = numbered(tmp_path / "data", range(4), range(4, 8))
    data, steps = raydist.Input(lambda: by_thirds(lines(folder))), []
    for workers, limit in ((2, {"steps": 2}), (0, {"steps": 1}), (2, {"epochs": 1})):
        with make_trainer(probes.counter, workers) as trainer:
            steps += probes.steps_seen(trainer.train(data, **limit))
    assert steps == [ids.numpy().tolist() for _, ids in data.source()]
    assert trainer.evaluate(data)["rows"] == 8
    twice = seen(make_trainer, data.source, shard="off", name="off")
    assert sorted(row for step in twice for row in step) == sorted([*range(8)] * 2)
    with pytest.raises(ValueError, match='Use shard="data"'):
        seen(make_trainer, data.source, shard="file", name="file")


@pytest.mark.parametrize(
    ("shard", "in_file"), [("data", True), ("auto", True), ("auto", False), ("context", True)]
)
def test_each_worker_caches_its_own_rows(make_trainer, tmp_path, shard, in_file):
    folder = numbered(tmp_path / "data", range(3), range(3, 8))
    path, log = str(tmp_path / "cache") if in_file else "", tmp_path / "decoded"

    def decode(row):
        with log.open("a") as file:
            file.write(f"{row}\n")
        return row

    def batches(rows):
        rows = rows.map(lambda row: tf.reshape(tf.numpy_function(decode, [row], tf.int64), []))
        return rows.cache(path).shuffle(8).batch(2).map(labelled)

    data = raydist.Input(lambda context: batches(eight().shard(2, context.input_pipeline_id)))
    if shard != "context":
        data = raydist.Input(lambda: batches(lines(folder)), shard=shard)
    trainer = make_trainer(probes.counter, 2)
    trainer.train(data, epochs=6)
    assert probes.counts(trainer) == [6] * 8
    assert len(log.read_text().split()) < 3 * 8


@pytest.mark.group(2, 2)
def test_with_a_context_data_is_not_sharded_twice(make_trainer):
    def input_fn(context, params):
        assert (context.num_input_pipelines, context.num_replicas_in_sync) == (2, 4)
        own = tf.data.Dataset.range(params).shard(2, context.input_pipeline_id)
        return own.batch(context.get_per_replica_batch_size(4)).map(labelled)

    trainer = make_trainer(probes.counter, 2, devices=2, params=7)
    result = trainer.train(raydist.Input(input_fn), epochs=1)
    assert probes.steps_seen(result) == [[0, 1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("kind", ["data", "file", "context"])
def test_uneven_workers_finish_together_and_resume(make_trainer, tmp_path, kind):
    folder = numbered(tmp_path / "data", range(3), range(3, 103))

    def whole():
        return lines(folder).shuffle(50).batch(5).map(labelled)

    def own(context):
        rows = range(3, 103) if context.input_pipeline_id else range(3)
        return tf.data.Dataset.range(rows.start, rows.stop).shuffle(50).batch(5).map(labelled)

    data = raydist.Input(own) if kind == "context" else raydist.Input(whole, shard=kind)
    model_fn = functools.partial(probes.counter, 103)
    losses = []
    for limit in ({"steps": 1}, {"steps": 6}, {"epochs": 2}):
        with make_trainer(model_fn, 2) as trainer:
            losses += trainer.train(data, **limit).history["loss"].to_pylist()
    assert probes.counts(trainer) == [2] * 103
    assert trainer.evaluate(data)["rows"] == 103
    unbroken = make_trainer(model_fn, 2, name="unbroken").train(data, epochs=2)
    assert losses == unbroken.history["loss"].to_pylist()
    assert losses[: len(losses) // 2] != losses[len(losses) // 2 :]


@pytest.mark.parametrize(
    ("workers", "devices", "prefetch"),
    [
        (0, 1, True),
        pytest.param(3, 1, True, marks=[pytest.mark.core, pytest.mark.slow]),
        (2, 2, False),
    ],
)
def test_an_endless_weighted_pipeline_matches_keras(make_trainer, workers, devices, prefetch):
    case, expected = models.CASES["reduction_mean"], oracle.expected("reduction_mean")

    def input_fn():
        columns = case.columns()
        rows = tf.data.Dataset.from_tensor_slices((columns["x"], columns["value"], columns["w"]))
        return rows.batch(case.batch_size).repeat()

    config, data = raydist.Config(prefetch_to_device=prefetch), raydist.Input(input_fn)
    trainer = make_trainer(case.model_fn, workers, devices=devices, config=config)
    trainer.train(data, max_steps=models.STEPS)
    oracle.assert_weights(trainer.variables(), expected.weights)
    assert trainer.evaluate(data, steps=5)["loss"] == pytest.approx(
        expected.scores["loss"], abs=1e-5
    )
    with pytest.raises(raydist.ConfigError, match=r"never ends.*steps="):
        trainer.evaluate(data)
    with pytest.raises(raydist.ConfigError, match=r"never ends.*max_steps"):
        trainer.train(data, epochs=9)


def test_fewer_files_than_workers_gives_both_counts(make_trainer, tmp_path):
    folder = numbered(tmp_path / "data", range(8))
    with pytest.raises(
        ValueError, match=r"each of the 2 workers.*says: Could not.*only has 1 file"
    ):
        seen(make_trainer, lambda: lines(folder).batch(2).map(labelled), shard="file")


def test_a_batch_that_the_context_cannot_divide(make_trainer):
    with pytest.raises(ValueError, match=r"batch of 3 among 2 replicas.*multiple of 2"):
        seen(make_trainer, lambda context: eight().batch(context.get_per_replica_batch_size(3)))


def test_pipelines_that_differ_between_workers(make_trainer):
    with pytest.raises(ValueError, match="same kind of pipeline on every worker"):
        seen(make_trainer, lambda: eight().batch(os.getpid()).map(labelled), shard="off")
