"""What sharding decides and computes before any worker is needed."""

import os
import zipfile
from pathlib import Path

import keras
import numpy as np
import oracle
import pytest
import sharding
from hypothesis import given
from hypothesis import strategies as st

import raydist
from raydist.engine.sharding import initializers, inspection, layout

SHAPES = st.lists(st.lists(st.integers(1, 90), min_size=1, max_size=3).map(tuple), min_size=1)


@given(SHAPES, st.integers(2, 9))
def test_layouts_cover_each_value_once_and_evenly(shapes, replicas):
    cuts, wholes = layout.evenly(shapes, replicas), layout.whole(shapes, replicas)
    for each in (*cuts, *wholes):
        assert sum(np.prod(each.shape_of(r)) for r in range(replicas)) == np.prod(each.shape)
    assert np.ptp(np.diff(layout.buffer_bounds(cuts))) <= 64
    assert np.ptp(np.diff(layout.buffer_bounds(wholes))) <= max(map(np.prod, shapes))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_some_rows_are_drawn_as_in_the_whole_table(dtype):
    drawn = [getattr(keras.initializers, name)(seed=3) for name in initializers._DRAWN]
    for initializer in (*drawn, keras.initializers.Constant(2.0)):
        assert initializers.can_skip(initializer)
        whole = initializer((50, 3), dtype)
        np.testing.assert_array_equal(
            initializers.rows(initializer, (50, 3), dtype, range(17, 33)), whole[17:33]
        )


def test_the_listed_optimizers_are_elementwise_and_the_others_are_told_apart():
    def found(optimizer, inspect):
        optimizer.build([keras.Variable(np.ones((3, 4), "float32"), name="w")])
        (update,) = inspect(optimizer)
        return update.is_elementwise, sorted(slot.name for slot in update.slots)

    for kind in filter(None, (getattr(keras.optimizers, n, None) for n in inspection.ELEMENTWISE)):
        listed = found(kind(use_ema=True), inspection.updates)
        assert listed[0] and listed == found(kind(use_ema=True), inspection.traced), kind
    kinds = sharding.SignMomentum, sharding.Normalized, sharding.ByShape, keras.optimizers.Lamb
    assert [found(kind(0.1), inspection.updates)[0] for kind in kinds] == [
        True,
        False,
        False,
        False,
    ]


def test_in_one_process_and_in_an_export_the_layer_is_kerases(make_trainer, tmp_path):
    layer = raydist.layers.ShardedEmbedding(3, 2)
    assert type(layer) is keras.layers.Embedding
    assert isinstance(layer, raydist.layers.ShardedEmbedding)
    assert not isinstance(keras.layers.Embedding(3, 2), raydist.layers.ShardedEmbedding)
    trainer = make_trainer(sharding.recommender)
    trainer.train(sharding.SMALL.input(), steps=1)
    trainer.export(file := tmp_path / "model.keras")
    assert b"raydist" not in zipfile.ZipFile(file).read("config.json")
    oracle.assert_weights(trainer.variables(), keras.saving.load_model(file).get_weights(), atol=0)


class Over(raydist.Hook):
    """As early stopping does, it ends the job for good."""

    every_steps, is_over = 1, False

    def after_run(self, context):
        if context.step == 3:
            self.is_over = True
            context.stop()

    def get_state(self):
        return self.is_over

    def set_state(self, state):
        self.is_over = state

    def has_stopped_job(self):
        return self.is_over


@pytest.mark.slow
def test_a_job_that_a_hook_has_ended_makes_a_corrupt_last_checkpoint_again(make_trainer):
    trainer = make_trainer(sharding.LARGE.model_fn, checkpoints=raydist.Checkpoints(every_steps=2))
    first = trainer.train(sharding.LARGE.input(), hooks=[Over()])
    weights = trainer.variables()
    with max(Path(first.checkpoint.path).iterdir(), key=os.path.getsize).open("r+b") as file:
        file.seek(4000)
        file.write(b"spoilt")
    assert trainer.train(sharding.LARGE.input(), hooks=[Over()]).history["step"].to_pylist() == [3]
    oracle.assert_same_bits(trainer.variables(), weights)
