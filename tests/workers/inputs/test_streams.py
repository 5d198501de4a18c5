"""`stream=True`: which rows come, with no model, and then training on them."""

import dataclasses
import functools
import gc
import os
import threading
import time

import numpy as np
import oracle
import pipelines
import pytest
import ray
import stepped
from faults import Faults
from pipelines import examples, numbers, uneven, uneven_ids
from processes import eventually
from ray.experimental import internal_kv

import raydist
from raydist.data import order
from raydist.data.executor.dataset_run import nondeterminism_error
from raydist.data.replay import ReplayBuffer
from raydist.data.sharding import Topology
from raydist.data.streams.dataset import StreamedDataset
from raydist.data.streams.iterator import StreamIterator

MODEL = functools.partial(stepped.model_fn, {"dropout": 0.0})


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(order, "STREAM_WINDOW_ROWS", 50)


def walk(source, workers=1, *, cursor=None, epochs=1, **options):
    """Each step's ids, and the cursor after it. `None` if the rows are not those of `cursor`."""
    input = raydist.Input(source, stream=True, **options)
    dataset = StreamedDataset(
        input, batch_size=6, seed=3, topology=Topology(workers, 1, 1), epoch=0
    )
    batches = ReplayBuffer(StreamIterator(dataset, dataset.schema))
    if not batches.seek(cursor or dataset.start, dataset.topology, epochs):
        dataset.cancel()
        return None
    steps, cursors = [], []
    while batches.cursor.epoch < epochs:
        run, ids = batches.take(1), []
        for shard in (handle.get() for handle in run.shards):
            start, size = (
                each[run.offset].item() for each in (shard.slices.starts, shard.slices.sizes)
            )
            ids += shard.columns["id"][start : start + size].tolist()
        steps.append(ids)
        cursors.append(batches.cursor)
    dataset.cancel()
    return steps, cursors


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_row_comes_once_in_an_order_that_blocks_and_workers_do_not_change(shuffle):
    steps, cursors = walk(uneven(160, 2), epochs=2, shuffle=shuffle)
    assert (steps, cursors) == walk(uneven(160, 23), 3, epochs=2, shuffle=shuffle)
    first, second = np.concatenate(steps).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == uneven_ids(160)
    assert (first != second and first != sorted(first)) if shuffle else first == uneven_ids(160)
    assert [len(step) for step in steps] == ([6] * 21 + [1]) * 2


@pytest.mark.parametrize(("rows", "drop_remainder"), [(48, False), (49, False), (53, True)])
def test_the_last_step_ends_the_epoch_at_a_windows_edge(rows, drop_remainder):
    steps, cursors = walk(numbers(rows), 2, shuffle=True, drop_remainder=drop_remainder)
    used = np.concatenate(steps)
    assert len(set(used)) == len(used) == (48 if drop_remainder else rows)
    assert [each.epoch for each in cursors] == [0] * (len(steps) - 1) + [1]


def test_a_streams_order_and_checksum_never_change():
    """A checkpoint's cursor is a position in this order, with this checksum."""
    steps, cursors = walk(numbers(60), shuffle=True)
    assert (steps[0], cursors[0].fingerprint) == ([10, 31, 14, 23, 5, 25], 1071626741)


def test_it_goes_on_from_the_middle_or_says_that_the_rows_differ():
    steps, cursors = walk(uneven(160), shuffle=True)
    for done in (3, 8, 21):
        assert walk(uneven(160, 9), 2, cursor=cursors[done - 1], shuffle=True)[0] == steps[done:]
    swapped = uneven(160).map(lambda row: {"id": {1: 2, 2: 1}.get(row["id"], row["id"])})
    for source in swapped, uneven(50):
        assert walk(source, cursor=cursors[17], shuffle=True) is None


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_task_that_runs_again_must_give_the_same_blocks(tmp_path, is_sorted):
    def source(again):
        (tmp_path / "trap").touch()
        rows = (numbers(1, 1).sort("id") if is_sorted else numbers(1, 1)).map_batches(
            functools.partial(pipelines.dying_midway, tmp_path / "trap", ids, again)
        )
        rows.context.target_max_block_size = 800
        # This is a step of its own, so raydist never sees the blocks that differ.
        return rows.map_batches(functools.partial(pipelines.dawdle, 0), num_cpus=0.5)

    ids = list(range(400))
    assert np.concatenate(walk(source(ids))[0]).tolist() == ids
    assert not (tmp_path / "trap").exists()
    # The lengths and the first rows stay the same, but row 99 would come twice and row 399 never.
    with pytest.raises(raydist.WorkerError, match="gave other ones when Ray made them again"):
        walk(source([*range(99), 399, *range(100, 399), 99]))


def test_the_checksums_of_a_streams_blocks_end_with_it():
    def stored():
        gc.collect()
        return set(internal_kv._internal_kv_list("raydist/blocks/"))

    source, one = raydist.Input(numbers(9), stream=True), Topology(1, 1, 1)
    before = stored()
    dataset = StreamedDataset(source, batch_size=6, seed=0, topology=one, epoch=0)
    assert stored() - before
    dataset.cancel()
    del dataset
    eventually(lambda: not stored() - before)


def test_seeded_files_are_shuffled_anew_in_each_epoch_and_alike_after_a_restart(tmp_path):
    numbers(80, 8).write_parquet(tmp_path)
    files = ray.data.read_parquet(tmp_path, shuffle=ray.data.FileShuffleConfig(seed=1))
    steps, cursors = walk(files, epochs=2)
    assert steps[:14] != steps[14:]
    assert walk(files, epochs=2, cursor=cursors[17])[0] == steps[18:]


def keras_on(epochs):
    model = oracle.build(MODEL)
    for rows in epochs:
        model.fit(rows["x"], rows["y"], batch_size=12, shuffle=False, verbose=0)
    return model


@pytest.mark.parametrize(
    "workers",
    [0, pytest.param(2, marks=pytest.mark.core)],
)
def test_training_evaluating_and_predicting_match_keras(make_trainer, workers):
    epochs = [examples({"id": np.array(uneven_ids(150 + 9 * at)) + 1000 * at}) for at in range(3)]
    model, data = (
        keras_on(epochs),
        raydist.Input(pipelines.seeded, label="y", batch_size=12, stream=True),
    )
    with make_trainer(MODEL, workers) as trainer:
        trainer.train(data, steps=3)
        result = trainer.train_and_evaluate(data, data, epochs=3)
        oracle.assert_weights(trainer.variables(), model.get_weights())
        loss = model.evaluate(epochs[0]["x"], epochs[0]["y"], verbose=0)
        assert result.metrics["val_loss"] == pytest.approx(loss, rel=1e-5)
        assert trainer.evaluate(data, steps=2)["rows"] == 24
        if not workers:
            found = np.stack([row["prediction"] for row in trainer.predict(data).take_all()])
            np.testing.assert_allclose(found, model.predict(epochs[0]["x"], verbose=0), atol=1e-6)


def test_a_random_pipeline_runs_once_in_each_epoch_however_many_calls_it_takes(
    make_trainer, tmp_path
):
    source = lambda epoch: pipelines.random_rows(tmp_path / str(epoch), 120, 5)  # noqa: E731
    data = raydist.Input(source, label="y", batch_size=12, stream=True)
    with make_trainer(MODEL, 2) as trainer:
        assert trainer.verify(data)
        for last in (3, 14, 20):
            trainer.train(data, max_steps=last)
    epochs = [pipelines.saved_rows(tmp_path / name) for name in "01"]
    assert [len(rows["x"]) for rows in epochs] == [120, 120]
    oracle.assert_weights(trainer.variables(), keras_on(epochs).get_weights())


def test_a_new_trainer_on_other_workers_goes_on_in_the_middle(make_trainer, warnings_logged):
    def train(name, workers, **goal):
        data = raydist.Input(
            pipelines.seeded,
            label="y",
            batch_size=12,
            stream=True,
            shuffle=True,
            transform=pipelines.jitter,
        )
        with make_trainer(MODEL, workers, name=name) as trainer:
            trainer.train(data, **goal)
        return trainer.variables()

    train("broken", 2, max_steps=16)
    oracle.assert_weights(train("broken", 3, epochs=2), list(train("whole", 0, epochs=2).values()))
    assert not warnings_logged()


def test_a_random_pipeline_whose_rows_are_lost_goes_back_to_its_epochs_start(
    make_trainer, tmp_path, warnings_logged
):
    def lose(context):
        raise nondeterminism_error()

    data = raydist.Input(
        pipelines.random_rows(tmp_path / "rows", 360, 9), label="y", batch_size=12, stream=True
    )
    with make_trainer(MODEL, checkpoints=raydist.Checkpoints(every_steps=20)) as trainer:
        assert trainer.train(data, epochs=1, hooks=[Faults({21: lose})]).step == 30
    lost, again = warnings_logged()
    assert "go on from step 20" in lost and "goes back to step 0" in again


def test_a_dropped_stream_ends_at_once_and_wider_rows_get_their_own_windows(
    make_trainer, monkeypatch
):
    def train(width, **goal):
        wide = numbers(4000, 400).map_batches(
            lambda batch: {**examples(batch), "w": np.ones((len(batch["id"]), width))}
        )
        data = raydist.Input(
            wide.limit(goal.pop("rows")),
            label="y",
            features="x",
            batch_size=12,
            stream=True,
            transform=pipelines.jitter,
        )
        trainer.train(data, **goal)
        return trainer._store.newest().record.cursor.order.window_rows

    monkeypatch.setattr(order, "STREAM_WINDOW_ROWS", 6000)
    threads, trainer = set(threading.enumerate()), make_trainer(MODEL)
    gc.disable()
    try:
        assert train(1, rows=24, epochs=1) == 6000
        assert train(10_000, rows=4000, steps=2) < 1000
        eventually(
            lambda: (
                not [each for each in set(threading.enumerate()) - threads if "data" in each.name]
            )
        )
    finally:
        gc.enable()


def test_a_steps_cpus_still_set_its_threads():
    def threads(batch):
        return {"id": np.full(len(batch["id"]), int(os.environ["OMP_NUM_THREADS"]))}

    assert walk(numbers(6).map_batches(threads, num_cpus=2))[0] == [[2] * 6]


def test_fit_to_tf_and_class_names_take_a_stream(make_trainer):
    rows = examples({"id": np.arange(70)})
    data = raydist.Input(numbers(70).map_batches(examples), label="y", batch_size=12, stream=True)
    for _ in range(2):
        np.testing.assert_array_equal(np.concatenate(list(data.to_tf())), rows["x"])
    model = oracle.build(MODEL)
    raydist.fit(model, data, epochs=2, verbose=0)
    oracle.assert_weights(dict(enumerate(model.get_weights())), keras_on([rows] * 2).get_weights())
    named = numbers(300, 6).map(lambda row: {**row, "kind": "ab"[row["id"] > 290]})
    assert raydist.Input(named, label="kind", stream=True).class_names() == ["a", "b"]


def test_a_slow_pipeline_is_input_wait_and_no_stall(make_trainer, warnings_logged):
    slow = numbers(144, 12).map_batches(functools.partial(pipelines.dawdle, 1))
    data = raydist.Input(slow.map_batches(examples), label="y", batch_size=12, stream=True)
    with make_trainer(MODEL, 2, recovery=raydist.Recovery(stall_secs=2, max_failures=0)) as trainer:
        times = trainer.train(data, epochs=1).times
    assert times["input"] > 2 > times["compute"]
    assert not warnings_logged()


def test_an_endless_pipeline_is_run_only_a_little_ahead(make_trainer, tmp_path):
    def endless(batch):
        while True:
            with (tmp_path / "made").open("a") as marks:
                marks.write("x")
            yield {"x": np.zeros((100_000, 6), "float32"), "y": np.zeros((100_000, 1), "float32")}

    data = raydist.Input(numbers(1, 1).map_batches(endless), label="y", batch_size=12, stream=True)
    with make_trainer(MODEL) as trainer:
        assert trainer.train(data, max_steps=40).step == 40
        made, before = (tmp_path / "made").stat().st_size, 0
        while made > before:
            time.sleep(0.5)
            made, before = (tmp_path / "made").stat().st_size, made
            assert made * 2_800_000 < ray.cluster_resources()["object_store_memory"] / 2


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_in_the_pipeline_shows_the_traceback_once(make_trainer, capfd, stream):
    broken = numbers(200, 10).map_batches(functools.partial(pipelines.refuse_row, 150))
    data = raydist.Input(broken.map_batches(examples), label="y", batch_size=12, stream=stream)
    with pytest.raises(raydist.InputError, match="KeyError: 'no word for 150'") as caught:
        make_trainer(MODEL).train(data, epochs=1)
    assert str(caught.value).count("in refuse_row") == 1
    assert "refuse_row" not in "".join(capfd.readouterr())


def test_what_holds_a_dataset_whole_is_named(make_trainer, monkeypatch, warnings_logged):
    from raydist.data.executor.nodes import Nodes

    data = raydist.Input(numbers(70).map_batches(examples), label="y", batch_size=12)
    mixed = dataclasses.replace(data, source=data.source.random_shuffle(seed=0), stream=True)
    assert make_trainer(MODEL, name="mixed").train(mixed, epochs=1).step == 6
    monkeypatch.setattr(Nodes, "store_bytes", lambda _: 1000)
    assert make_trainer(MODEL).train(data, epochs=1).step == 6
    shuffle, large = warnings_logged()
    assert "RandomShuffle waits for all rows" in shuffle
    assert "too large for the object store" in large and "stream=True" in large


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: "rows.parquet", {}, "stream=True needs a ray.data.Dataset"),
        (lambda: lambda day: numbers(9), {}, "two arguments, named epoch and seed"),
        (lambda: lambda: [1], {}, "must return a ray.data.Dataset; got a list"),
        (lambda: pipelines.seeded, {"stream": False}, "add stream=True"),
        (lambda: numbers(9), {"shard": "off"}, "can't honour shard='off'"),
        (lambda: uneven(1), {}, "has no rows"),
        (lambda: pipelines.seeded, {"batch_size": 500, "drop_remainder": True}, "leaves nothing"),
    ],
)
def test_a_bad_stream_is_refused(make_trainer, source, options, message):
    with pytest.raises((raydist.ConfigError, raydist.InputError), match=message):
        data = raydist.Input(
            source(), **{"label": "y", "batch_size": 12, "stream": True, **options}
        )
        make_trainer(MODEL).train(data, epochs=1)
