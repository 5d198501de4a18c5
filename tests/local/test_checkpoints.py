"""Saving, finding and resuming."""

import shutil
import time
from pathlib import Path

import models
import oracle
import pytest

import raydist
from raydist.checkpoint.store import Store

FIXTURES = Path(__file__).parents[1] / "fixtures"


def shuffled(batch_size=11):
    return raydist.Input(
        models.table(60), features="x", label="value", batch_size=batch_size, shuffle=True
    )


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


def test_unusable_folders_are_reported(make_trainer, tmp_path):
    with pytest.raises(raydist.CheckpointError, match="has no checkpoint"):
        make_trainer(models.regressor).variables()
    with pytest.raises(raydist.CheckpointError, match="is not a checkpoint"):
        make_trainer(models.regressor).variables(checkpoint=tmp_path)
    (tmp_path / "job").write_text("a file")
    with pytest.raises(raydist.CheckpointError, match="model_dir"):
        make_trainer(models.regressor).train(shuffled(), steps=1)
