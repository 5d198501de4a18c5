"""A `ShardedEmbedding` gives `Embedding`'s answer, from a share of the rows on each worker."""

import keras
import models
import numpy as np
import oracle
import pytest
import sharding
import tensorflow as tf
from test_speed import BytesSent

import raydist

SMALL = sharding.SMALL


@pytest.mark.parametrize(
    ("name", "workers", "devices"),
    [
        ("table_adam_global_clipnorm", 3, 1),
        ("table_adam_clipnorm_ema", 2, 2),
        ("table_regularizer_constraint_accumulate", 2, 1),
        ("table_own_optimizer_short", 2, 1),
    ],
)
def test_matches_keras(make_trainer, warnings_logged, name, workers, devices):
    """In the oracle's process the layer is Keras's own."""
    oracle.assert_matches_keras(make_trainer, name, workers, devices)
    assert warnings_logged() == []


@pytest.mark.parametrize(("workers", "eager"), [(2, False), (3, True)])
def test_a_models_own_step_gets_the_whole_gradient(make_trainer, workers, eager):
    case = models.CASES["table_own_step"]
    trainer = make_trainer(case.model_fn, workers, config=raydist.Config(eager=eager))
    trainer.train(case.input(), max_steps=models.STEPS)
    oracle.assert_weights(trainer.variables(), oracle.expected("table_own_step").weights)


def test_a_worker_has_its_share_and_sends_what_is_touched(make_trainer, tmp_path):
    def sent(rows):
        def model_fn():
            hooks = [BytesSent(tmp_path / "sent")]
            return raydist.ModelSpec(sharding.recommender(rows), chief_hooks=hooks)

        trainer = make_trainer(model_fn, 3, name=str(rows))
        trainer.train(SMALL.input(), steps=1)
        return int((tmp_path / "sent").read_text()), sharding.bytes_held(trainer)

    small, large = sent(1000), sent(90_000)
    assert small[0] == large[0]
    for held in large[1]:
        assert held["model"] == pytest.approx(30_000 * 16 * 4, rel=0.01)
        assert held["optimizer"] == pytest.approx(2 * held["model"], rel=0.01)


class Meddling(raydist.Hook):
    """On a worker. It reads the table and a slot whole, and writes to both."""

    every_steps = 2

    def __init__(self, model):
        self.table, self.optimizer = model.get_layer("table"), model.optimizer
        self.look_up = tf.function(lambda ids: self.table(ids))

    def after_run(self, context):
        row, slot = self.look_up(np.array([888]))[0], self.optimizer.variables[2]
        self.table.set_weights([self.table.get_weights()[0] + row + slot.numpy()])
        slot.assign(slot.numpy()[::-1])


@pytest.mark.parametrize(("kind", "workers"), [("chief_hooks", 3), ("hooks", 2)])
def test_hooks_and_evaluation_see_the_whole_table(make_trainer, kind, workers):
    def model_fn():
        model = sharding.recommender(optimizer=lambda: keras.optimizers.Adam(0.01, **sharding.EMA))
        return raydist.ModelSpec(model, **{kind: [Meddling(model)]})

    def train(workers):
        seen = []
        hook = raydist.hooks.Every(
            lambda context: seen.extend(context.weights().values()), every_steps=3
        )
        trainer = make_trainer(
            model_fn, workers, name=str(workers), config=raydist.Config(shard_optimizer=True)
        )
        result = trainer.train_and_evaluate(SMALL.input(), SMALL.input(), max_steps=6, hooks=[hook])
        return [result.metrics["val_loss"], *seen, *trainer.variables().values()]

    oracle.assert_weights(train(workers), train(0))


def test_xla_compiles_a_step_with_a_sharded_table(make_trainer):
    def compiled():
        model = sharding.recommender()
        model.jit_compile = True
        return model

    trainer = make_trainer(compiled, 2)
    trainer.train(SMALL.input(), max_steps=models.STEPS)
    oracle.assert_weights(trainer.variables(), oracle.expected("recommender").weights)


def tied():
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = raydist.layers.ShardedEmbedding(9, 4)

        def call(self, tokens):
            return self.table(tokens)[:, 0] @ keras.ops.transpose(self.table.embeddings)

    return models.subclassed(Tied)


REFUSED = {
    "can use it whole.*tied weights": tied,
    "needs all rows": lambda: sharding.recommender(optimizer=keras.optimizers.Lamb),
    "overrides 'apply'": lambda: sharding.recommender(optimizer=sharding.Centring),
    "constraint mixes rows": lambda: sharding.recommender(embeddings_constraint="max_norm"),
    "regularizer is no sum": lambda: sharding.recommender(embeddings_regularizer=tf.norm),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_needs_the_whole_table_is_refused(make_trainer, cause):
    with pytest.raises(ValueError, match=cause):
        make_trainer(REFUSED[cause], 2).train(SMALL.input(), steps=1)


def test_an_unknown_id_is_an_error(make_trainer):
    rows = raydist.Input({"x": np.full((4, 7), 10), "y": np.ones(4)}, label="y", batch_size=4)
    with pytest.raises(
        raydist.WorkerError, match=r"table.* was given an id that is not in \[0, 1000\).*these ids"
    ):
        make_trainer(SMALL.model_fn, 2).train(rows, steps=1)


def test_a_job_goes_on_with_more_workers_than_its_tables_have_rows(make_trainer):
    for steps, workers in ((5, 2), (12, 3), (models.STEPS, 3)):
        with make_trainer(sharding.TINY.model_fn, workers) as trainer:
            trainer.train(sharding.TINY.input(), max_steps=steps)
    oracle.assert_weights(trainer.variables(), oracle.expected("table_tiny").weights)
