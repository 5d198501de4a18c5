"""Every row is used once, though a pipeline has another order in each process and in each run."""

import contextlib
import functools
import os

import keras
import numpy as np
import pipelines
import probes
import pytest
import tensorflow as tf
from faults import Faults
from fit_parts import Crash, Tally
from probes import labelled
from test_input_fn import lines, numbered

import raydist
from raydist.engine.inputs import inspection
from raydist.errors import WorkerLostError
from raydist.fitting import earlier_calls

ROWS = 24
MODEL = functools.partial(probes.counter, ROWS)
Dataset = tf.data.Dataset


def anyhow(values):
    """An order that no seed fixes, as that of a `set` of text."""
    return sorted(values, key=lambda _: os.urandom(8))


def generated(rows=None):
    spec = tf.TensorSpec((), tf.int64)
    return Dataset.from_generator(rows or (lambda: anyhow(range(ROWS))), output_signature=spec)


def from_generator():
    return generated().batch(4).map(labelled)


def from_list():
    return Dataset.from_tensor_slices(np.array(anyhow(range(ROWS)))).batch(4).map(labelled)


def per_worker(context):
    own = range(context.input_pipeline_id, ROWS, context.num_input_pipelines)
    return (
        Dataset.from_tensor_slices(np.array(own)).batch(99).flat_map(mixed).batch(2).map(labelled)
    )


def mixed(rows):
    found = tf.numpy_function(lambda each: np.array(anyhow(each)), [rows], tf.int64)
    return Dataset.from_tensor_slices(tf.ensure_shape(found, [None]))


def lose_a_worker(context):
    raise WorkerLostError("a worker died")


def going_back(warnings):
    return [each for each in warnings if "goes back to step" in each]


@pytest.mark.parametrize(
    ("input_fn", "workers"),
    [
        pytest.param(from_generator, 2, marks=pytest.mark.core),
        pytest.param(from_list, 0, marks=pytest.mark.local),
        (per_worker, 2),
    ],
)
def test_an_input_fn_through_restarts_and_a_failure(
    make_trainer, tmp_path, warnings_logged, input_fn, workers
):
    data, saving = raydist.Input(input_fn), raydist.Checkpoints(every_steps=4, keep=9)
    with make_trainer(MODEL, workers, checkpoints=saving) as trainer:
        trainer.train(data, max_steps=9)
    with make_trainer(MODEL, workers, checkpoints=saving) as trainer:
        result = trainer.train(data, epochs=3, hooks=[Faults({17: lose_a_worker})])
        assert trainer.evaluate(data)["rows"] == ROWS
    assert (result.step, probes.counts(trainer)) == (18, [3] * ROWS)
    # The shared workers outlive this loss, and so does their pass.
    assert len(going_back(warnings_logged())) == (1 if workers else 2)
    job = raydist.Job(tmp_path / "job")
    assert job.history["step"].to_pylist() == list(range(1, 19))
    assert job.checkpoints == [4, 8, 12, 16, 18]


@pytest.mark.parametrize("workers", [pytest.param(0, marks=pytest.mark.local), 2])
def test_one_trainer_goes_on_with_its_pass_from_call_to_call(
    make_trainer, warnings_logged, workers
):
    data, trainer = raydist.Input(from_generator), make_trainer(MODEL, workers)
    for _ in range(3):
        trainer.train(data, steps=2)
        trainer.evaluate(data, steps=1)
    assert probes.counts(trainer) == [1] * ROWS
    assert warnings_logged() == []


@pytest.mark.local
def test_the_steps_on_another_input_stay(make_trainer, warnings_logged):
    first = raydist.Input(lambda: generated(lambda: range(ROWS)).batch(4).map(labelled))
    make_trainer(MODEL).train(first, steps=2)
    trainer = make_trainer(MODEL)
    trainer.train(raydist.Input(from_generator), epochs=1)
    assert probes.counts(trainer) == [2] * 8 + [1] * 16
    assert "epoch 1 starts again" in warnings_logged()[-1]


@pytest.mark.local
@pytest.mark.parametrize("is_endless", [False, True])
def test_with_no_epochs_asked_for_only_a_pass_that_ends_is_taken_again(
    make_trainer, warnings_logged, monkeypatch, is_endless
):
    def rows():
        yield from anyhow(range(ROWS))
        while is_endless:
            yield 0

    monkeypatch.setattr("raydist.driver.inputs.pipelines._PROBE_SECS", 0.5)
    data = raydist.Input(lambda: generated(rows).batch(4).map(labelled))
    results = [make_trainer(MODEL).train(data, steps=3) for _ in range(2)]
    assert (results[1].step, len(results[1].history)) == (6, 3 if is_endless else 6)
    assert len(going_back(warnings_logged())) == (not is_endless)


def test_files_in_another_order_on_each_worker(make_trainer, tmp_path):
    folder = numbered(tmp_path / "data", *np.arange(ROWS).reshape(12, 2))

    def names():
        return anyhow(map(str, folder.iterdir()))

    def rows(files):
        numbers = files.flat_map(tf.data.TextLineDataset)
        return numbers.map(lambda each: tf.strings.to_number(each, tf.int64)).batch(4).map(labelled)

    def listed():
        return rows(Dataset.from_tensor_slices(names()))

    def yielded():
        return rows(Dataset.from_generator(names, output_signature=tf.TensorSpec((), tf.string)))

    def looked_up():
        table = tf.constant(names())
        return rows(Dataset.range(12).map(lambda at: table[at]))

    def own(context):
        return rows(Dataset.from_tensor_slices(names()).shard(2, context.input_pipeline_id))

    trainer = make_trainer(MODEL, 2)
    for epochs, input_fn in enumerate([listed, yielded, looked_up], 1):
        trainer.train(raydist.Input(input_fn), epochs=epochs)
        assert probes.counts(trainer) == [epochs] * ROWS
    for data in raydist.Input(listed, shard="file"), raydist.Input(own):
        with pytest.raises(raydist.InputError, match=r"another order on each worker.*Sort"):
            trainer.train(data, epochs=4)


def test_auto_shards_by_file_only_where_that_gives_the_same_rows(make_trainer, tmp_path):
    folder = numbered(tmp_path / "data", *np.arange(ROWS).reshape(4, 6))
    trainer = make_trainer(MODEL, 2)
    trainer.train(raydist.Input(lambda: lines(folder).skip(9).batch(4).map(labelled)), epochs=1)
    assert probes.counts(trainer) == [0] * 9 + [1] * 15


@pytest.mark.local
def test_a_race_ahead_of_a_choice_of_files_or_rows_is_seen():
    def names(**options):
        return Dataset.range(4).interleave(
            lambda at: Dataset.from_tensors(tf.as_string(at)), num_parallel_calls=2, **options
        )

    def read(files):
        return files.interleave(tf.data.TextLineDataset, num_parallel_calls=2, deterministic=False)

    assert inspection.has_fixed_file_order(read(names()))
    assert not inspection.has_fixed_file_order(read(names(deterministic=False)))
    assert not inspection.sources(read(names().shard(2, 0))).is_racy
    assert inspection.sources(read(names()).shard(2, 0)).is_racy


def noisy(seed=None):
    """Its labels differ in each run whatever the seed, as when threads race for the noise."""

    def augment(row):
        return row[None], tf.random.uniform([], dtype=tf.float64) + tf.timestamp() % 1

    return Dataset.range(ROWS).shuffle(ROWS, seed).map(augment, num_parallel_calls=2).batch(4)


@pytest.mark.local
@pytest.mark.filterwarnings("ignore:`shuffle=True`")
@pytest.mark.parametrize("seeds", ["input_fn", (1, 1), (1, 2), (None, None)], ids=str)
def test_parallel_noise_in_a_fixed_order_goes_on_where_it_stopped(
    tmp_path, monkeypatch, warnings_logged, seeds
):
    for seed, stop in zip(seeds, [9, None], strict=False):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        tf.random.set_seed(None)
        data = raydist.Input(noisy) if seeds == "input_fn" else noisy(seed)
        model, saving = MODEL(), raydist.Checkpoints(every_steps=2)
        with contextlib.suppress(ZeroDivisionError):
            options = {"verbose": 0, "model_dir": tmp_path, "checkpoints": saving}
            raydist.fit(model, data, epochs=2, callbacks=[Crash(stop)], **options)
    assert np.rint(-model.get_weights()[0].ravel()).tolist() == [2] * ROWS
    assert len(going_back(warnings_logged())) == (seeds in [(1, 2), (None, None)])


@pytest.mark.local
def test_going_back_leaves_one_start_and_the_checkpoints_that_were_to_stay(tmp_path, monkeypatch):
    saving = raydist.Checkpoints(every_steps=1, keep=1, keep_every_steps=8)
    for _ in range(3):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        with pytest.raises(ZeroDivisionError):
            options = {"verbose": 0, "model_dir": tmp_path, "checkpoints": saving}
            raydist.fit(MODEL(), epochs=2, callbacks=[Crash(11)], **DATA["arrays"](), **options)
    assert raydist.Job(tmp_path).checkpoints == [6, 8, 10]
    folder = tmp_path / "checkpoints"
    # The one that was asked for, and one with what the callbacks wrote as they began again.
    assert len(list(folder.glob("step-000000006-*"))) == 2
    undone = [mark.parent for mark in folder.glob("*/undone")]
    assert [raydist.Job(tmp_path).variables(each) != {} for each in undone] == [True, True]


class SameStart(keras.utils.PyDataset):
    """Only the batches after the first have another order in each run."""

    def __init__(self):
        super().__init__()
        self.ids = np.array([*range(4), *anyhow(range(4, ROWS))]).reshape(-1, 4)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        return self.ids[index][:, None], self.ids[index]


DATA = {
    "arrays": lambda: {"x": np.c_[anyhow(range(ROWS))], "y": np.zeros(ROWS), "batch_size": 4},
    "pipeline": lambda: {"x": Dataset.range(ROWS).shuffle(ROWS).batch(4).map(labelled)},
    "repeated": lambda: {"x": DATA["pipeline"]()["x"].repeat(3), "steps_per_epoch": 6},
    "same_start": lambda: {"x": SameStart(), "shuffle": False},
}


@pytest.mark.local
@pytest.mark.filterwarnings("ignore:`shuffle=True`")
@pytest.mark.parametrize(
    ("name", "crashes"),
    # The second crash of the first comes before any save, so its job is left at step 0.
    [("arrays", [3, 1]), ("pipeline", [9]), ("repeated", [9]), ("same_start", [9, 15])],
)
def test_fit_with_no_seed_goes_back_to_the_epochs_start_with_its_callbacks(
    tmp_path, monkeypatch, warnings_logged, name, crashes
):
    for seed, stop in enumerate([*crashes, None]):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        keras.utils.set_random_seed(seed)
        model, tally, saving = MODEL(), Tally(), raydist.Checkpoints(every_steps=2)
        options = {"epochs": 3, "verbose": 0, "model_dir": tmp_path, "checkpoints": saving}
        with contextlib.suppress(ZeroDivisionError):
            history = raydist.fit(model, callbacks=[tally, Crash(stop)], **DATA[name](), **options)
    assert np.rint(-model.get_weights()[0].ravel()).tolist() == [3] * ROWS
    assert (tally.batches, tally.epochs, history.epoch) == (18, [0, 1, 2], [0, 1, 2])
    assert list(tally.recent) == [*range(6)] * 3
    assert len(going_back(warnings_logged())) == (2 if name == "same_start" else 1)


def test_a_dataset_that_shuffles_with_no_seed(make_trainer):
    def anew(batch):
        ids = np.array(sorted(batch["id"], key=lambda _: os.urandom(8)))
        return {"x": ids[:, None], "y": ids}

    for goal in {"steps": 2}, {"epochs": 1}:
        data = raydist.Input(pipelines.numbers(ROWS, 1).map_batches(anew), label="y", batch_size=4)
        with make_trainer(MODEL) as trainer:
            trainer.train(data, **goal)
    assert probes.counts(trainer) == [1] * ROWS
