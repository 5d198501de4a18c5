"""Saving, finding and resuming."""

import json
import pickle
import shutil
import time
from pathlib import Path

import ml_dtypes
import models
import numpy as np
import oracle
import pytest

import raydist
from raydist.checkpoint import format
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Store

FIXTURES = Path(__file__).parents[1] / "fixtures"


def shuffled(batch_size=11):
    return raydist.Input(
        models.table(60), features="x", label="value", batch_size=batch_size, shuffle=True
    )


def test_resuming_mid_epoch_gives_the_same_bits(make_trainer):
    unbroken = make_trainer(models.noisy, 2, name="unbroken")
    whole = unbroken.train(shuffled(), epochs=3)
    losses = []
    for limit in ({"max_steps": 2}, {"max_steps": 15}, {"epochs": 3}):
        with make_trainer(models.noisy, 2) as trainer:
            result = trainer.train(shuffled(), **limit)
            losses += result.history["loss"].to_pylist()
    with pytest.raises(AssertionError):
        oracle.assert_same_bits(trainer.variables(checkpoint=15), unbroken.variables())
    oracle.assert_same_bits(trainer.variables(), unbroken.variables())
    assert losses == whole.history["loss"].to_pylist()
    assert result.metrics == pytest.approx(whole.metrics, rel=1e-6)


@pytest.mark.parametrize("name", ["ema", "gradient_accumulation_steps", "sorted_labels"])
def test_resuming_on_other_worker_counts_matches_keras(make_trainer, name):
    case, expected = models.CASES[name], oracle.expected(name)
    for workers, max_steps in ((2, 7), (0, 17), (3, models.STEPS)):
        with make_trainer(case.model_fn, workers) as trainer:
            result = trainer.train(case.input(), max_steps=max_steps)
    oracle.assert_weights(trainer.variables(), expected.weights)
    assert result.metrics == pytest.approx(expected.epochs[-1], abs=1e-5)


def test_evaluating_another_checkpoint_does_not_disturb_training(make_trainer):
    case = models.CASES["ema"]
    trainer = make_trainer(case.model_fn, 2)
    early = trainer.train(case.input(), steps=3).checkpoint
    before = trainer.evaluate(case.input())
    trainer.train(case.input(), steps=14)
    for checkpoint in (3, early, early.path, Path(early.path)):
        assert trainer.evaluate(case.input(), checkpoint=checkpoint) == before
    result = trainer.train(case.input(), steps=3)
    oracle.assert_weights(trainer.variables(), oracle.expected("ema").weights)
    assert result.metrics == pytest.approx(oracle.expected("ema").epochs[-1], abs=1e-5)


def test_a_changed_batch_size_is_reported_and_loses_no_row(make_trainer, warnings_logged):
    trainer = make_trainer(models.regressor)
    trainer.train(shuffled(), steps=2)
    assert trainer.train(shuffled(20), epochs=1).history["rows"].to_pylist() == [20, 18]
    assert "goes on after the 22 rows" in warnings_logged()[0]


def test_a_changed_model_is_refused(make_trainer):
    make_trainer(models.regressor).train(shuffled(), steps=1)
    wider = make_trainer(lambda: models.regressor(hidden=lambda: [models.layers.Dense(9)]))
    for call in (lambda: wider.train(shuffled(), steps=1), wider.load_model):
        with pytest.raises(
            raydist.CheckpointError, match=r"dense/kernel' is float32 \(6, 8\).*\(6, 9\)"
        ):
            call()
    with pytest.raises(raydist.CheckpointError, match="another optimizer"):
        make_trainer(lambda: models.regressor(models.optimizers.Adam)).train(shuffled(), steps=1)


def test_the_policy_decides_what_is_saved_and_kept(make_trainer, tmp_path):
    policy = raydist.Checkpoints(every_steps=2, keep=2, keep_every_steps=5)
    trainer = make_trainer(models.regressor, checkpoints=policy)
    notes = Path(trainer.train(shuffled(), steps=1).checkpoint.path) / "notes.txt"
    notes.write_text("mine")
    trainer.train(shuffled(), max_steps=13)
    assert sorted(
        int(each.parent.name.split("-")[1]) for each in tmp_path.rglob("manifest.json")
    ) == [
        5,
        10,
        12,
        13,
    ]
    assert list(notes.parent.iterdir()) == [notes]
    with pytest.raises(
        raydist.CheckpointError, match="no checkpoint of step 4, only of 5, 10, 12, 13"
    ):
        trainer.variables(checkpoint=4)
    make_trainer(models.regressor, checkpoints=raydist.Checkpoints(keep=1)).train(
        shuffled(), steps=1
    )
    assert Store(tmp_path / "job").steps() == [5, 10, 14]


def test_a_checkpoint_is_written_once_its_time_has_passed(make_trainer, tmp_path):
    policy = raydist.Checkpoints(every_secs=0.5, keep=9)
    wait = raydist.hooks.Every(lambda _: time.sleep(0.6), every_steps=2)
    make_trainer(models.regressor, checkpoints=policy).train(shuffled(), steps=5, hooks=[wait])
    assert {2, 4, 5} <= set(Store(tmp_path / "job").steps())


def test_format_1_resumes(make_trainer, tmp_path):
    """The fixture is the "ema" case after 7 steps."""
    shutil.copytree(FIXTURES / "format-1", tmp_path / "job")
    case = models.CASES["ema"]
    trainer = make_trainer(case.model_fn)
    assert len(trainer.train(case.input(), max_steps=models.STEPS).history) == 13
    oracle.assert_weights(trainer.variables(), oracle.expected("ema").weights)


ARRAYS = {
    "scalar": np.array(3),
    "empty": np.zeros((0, 2), "float32"),
    "narrow": np.arange(3).astype(ml_dtypes.bfloat16),
    "strided": np.arange(12.0).reshape(3, 4).T,
    "flags": np.array([True, False]),
}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "a job's $HOME [1]", raydist.Checkpoints())
    store.folders = []
    for step in (1, 2):
        store.save(Record(step), State({"model": ARRAYS}, {}))
        store.flush()
        store.folders.append(Path(store.last_written))
    return store


def test_arrays_come_back_as_they_were(store):
    saved = store.newest()
    assert saved.record == Record(2)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(saved.state.groups["model"][name], array, strict=True)


DAMAGE = {
    "cut arrays": (format.ARRAYS, lambda data: data[:-1]),
    "altered arrays": (format.ARRAYS, lambda data: b"\xff" + data[1:]),
    "cut manifest": (format.MANIFEST, lambda data: data[:50]),
    "altered manifest": (format.MANIFEST, lambda data: data.replace(b'"step": ', b'"step": 1')),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_passed_over_and_never_a_fresh_start(
    store, warnings_logged, damage
):
    name, change = DAMAGE[damage]
    older, newer = (folder / name for folder in store.folders)
    newer.write_bytes(change(newer.read_bytes()))
    assert store.newest().record.step == 1
    assert "is damaged" in warnings_logged()[0]
    older.write_bytes(change(older.read_bytes()))
    with pytest.raises(raydist.CheckpointError, match="No whole checkpoint"):
        store.newest()
    store = Store(store.model_dir)
    for step in range(3, 10):
        store.save(Record(step), State({}, {}))
    store.flush()
    assert newer.exists()


def test_python_objects_are_not_loaded_even_with_right_checksums(store, tmp_path, warnings_logged):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    pickled = np.frombuffer(pickle.dumps(Touches()), "uint8")
    store.save(Record(3), State({"model": {"kernel": pickled}}, {}))
    store.flush()
    path = Path(store.last_written, format.MANIFEST)
    manifest = json.loads(path.read_text())
    manifest["body"]["arrays"]["model"][0]["dtype"] = "object"
    manifest["sha256"] = format._digest(manifest["version"], manifest["body"])
    path.write_text(json.dumps(manifest))
    assert store.newest().record.step == 2
    assert "'kernel' is not an array of numbers" in warnings_logged()[0]
    assert not (tmp_path / "ran").exists()


def test_an_unfinished_checkpoint_is_not_seen(store):
    (store.folders[1] / format.MANIFEST).rename(store.folders[1] / f"{format.MANIFEST}.part")
    assert store.newest().record.step == 1


def test_a_newer_format_is_refused_by_name(store):
    path = store.folders[1] / format.MANIFEST
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 99}))
    with pytest.raises(raydist.CheckpointError, match=r"format 99.*Upgrade raydist"):
        store.newest()


def test_unusable_folders_are_reported(make_trainer, tmp_path):
    with pytest.raises(raydist.CheckpointError, match="has no checkpoint"):
        make_trainer(models.regressor).variables()
    with pytest.raises(raydist.CheckpointError, match="is not a checkpoint"):
        make_trainer(models.regressor).variables(checkpoint=tmp_path)
    (tmp_path / "job").write_text("a file")
    with pytest.raises(raydist.CheckpointError, match="model_dir"):
        make_trainer(models.regressor).train(shuffled(), steps=1)
