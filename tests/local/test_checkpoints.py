"""Saving, finding and resuming."""

import shutil
import time
from pathlib import Path

import keras
import models
import oracle
import pytest
import sharding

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


class Pair(keras.Model):
    def __init__(self, names):
        super().__init__()
        for name in names:
            setattr(self, name, keras.layers.Dense(6))

    def call(self, x):
        return self.second(self.first(x))[:, :1]


def with_layers(*made):
    return lambda: models.regressor(hidden=lambda: [make() for make in made])


def dense(name=None):
    return lambda: keras.layers.Dense(6, name=name)


def adam(**options):
    return lambda: models.regressor(lambda: keras.optimizers.Adam(**options))


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        (
            with_layers(dense("a"), dense("b")),
            with_layers(dense("b"), dense("a")),
            "'a:Dense/kernel'.*'b:Dense/kernel'",
        ),
        (
            with_layers(keras.layers.LayerNormalization),
            with_layers(lambda: keras.layers.GroupNormalization(2)),
            "layer_normalization/gamma.*group_normalization/gamma",
        ),
        (
            lambda: models.subclassed(lambda: Pair(["first", "second"])),
            lambda: models.subclassed(lambda: Pair(["second", "first"])),
            "'first:Dense/kernel'.*'second:Dense/kernel'",
        ),
        (adam(use_ema=True), adam(amsgrad=True), "another optimizer.*kernel/average"),
    ],
)
def test_a_changed_structure_is_refused_though_all_shapes_match(make_trainer, before, after, named):
    make_trainer(before).train(shuffled(), steps=1)
    with pytest.raises(raydist.CheckpointError, match=named):
        make_trainer(after).train(shuffled(), steps=1)


def test_kerases_counters_and_layers_without_weights_change_no_name(make_trainer):
    def model_fn(params):
        for _ in range(params):
            keras.layers.Dense(1), keras.Sequential()
        inner = keras.Sequential(
            [first := keras.layers.Dense(6), *[keras.layers.Identity()] * params]
        )
        return models.regressor(
            hidden=lambda: [inner, keras.layers.Dense(6, name=f"{first.name}_b")]
        )

    for step in (0, 1):
        assert make_trainer(model_fn, params=step).train(shuffled(), steps=1).step == step + 1


def test_a_frozen_base_is_stored_once_and_a_checkpoint_can_be_taken_whole(make_trainer, tmp_path):
    def model_fn():
        base = [keras.layers.Dense(200, "tanh", trainable=False) for _ in range(9)]
        return models.regressor(hidden=lambda: base)

    for steps in (3, 6):
        trainer = make_trainer(model_fn, checkpoints=raydist.Checkpoints(every_steps=1))
        checkpoint = trainer.train(shuffled(), max_steps=steps).checkpoint
    weights = trainer.variables(checkpoint=checkpoint)
    stored = sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())
    assert 1 < stored / sum(each.nbytes for each in weights.values()) < 1.1
    (tmp_path / "latest").symlink_to(checkpoint.folder)
    oracle.assert_same_bits(trainer.variables(checkpoint=tmp_path / "latest"), weights)
    copies = (
        checkpoint.to_directory(tmp_path / "one"),
        shutil.copytree(checkpoint.path, tmp_path / "two"),
    )
    shutil.rmtree(tmp_path / "job")
    for copy in copies:
        oracle.assert_same_bits(trainer.variables(checkpoint=copy), weights)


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


def test_format_2_resumes(make_trainer, tmp_path):
    """The fixture is the "table_frozen" case after 7 steps, which 3 workers wrote as a large state."""
    shutil.copytree(FIXTURES / "format-2", tmp_path / "job")
    assert {each.name[:6] for each in tmp_path.rglob("*.bin")} == {"arrays", "shard-", "shared"}
    trainer = make_trainer(sharding.FROZEN.model_fn)
    assert len(trainer.train(sharding.FROZEN.input(), max_steps=models.STEPS).history) == 13
    oracle.assert_weights(trainer.variables(), oracle.expected("table_frozen").weights)


def test_unusable_folders_are_reported(make_trainer, tmp_path):
    with pytest.raises(raydist.CheckpointError, match="has no checkpoint"):
        make_trainer(models.regressor).variables()
    with pytest.raises(raydist.CheckpointError, match="is not a checkpoint"):
        make_trainer(models.regressor).variables(checkpoint=tmp_path)
    (tmp_path / "job").write_text("a file")
    with pytest.raises(raydist.CheckpointError, match="model_dir"):
        make_trainer(models.regressor).train(shuffled(), steps=1)
