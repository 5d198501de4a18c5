"""Distributed variables keep TensorFlow's meaning in a step, and survive any worker count."""

import functools
import os

import keras
import models
import probes
import pytest
import tensorflow as tf
from models import with_words
from specs import HOW, counting, mirrored, numbers, replica

import raydist
from raydist.hooks import Every

SCATTERS = ("add", "sub", "mul", "div", "min", "max", "update")


def on_every_replica(trainer):
    """Each worker's own view, since a checkpoint would hide a difference."""
    return probes.arrays_by_worker(trainer, "state")


def writing():
    hows = (HOW.SUM, HOW.MEAN, HOW.ONLY_FIRST_REPLICA)
    state = {
        f"{method} {how.name}": mirrored(10.0, how)
        for method in ("assign", "assign_add", "assign_sub")
        for how in hows
    }
    state |= {
        f"scatter_{each} {how.name}": mirrored([4.0, 4.0], how)
        for each in SCATTERS
        for how in (HOW.NONE, HOW.ONLY_FIRST_REPLICA)
    }
    state["scatter_add SUM"] = mirrored([4.0, 4.0], HOW.SUM)

    def train_step(batch):
        for name, variable in state.items():
            value = 2.0 if name.endswith("NONE") else replica() + 2
            slices = tf.IndexedSlices(tf.stack([value]), tf.constant([1]))
            getattr(variable, name.split()[0])(slices if "scatter" in name else value)
        context = tf.distribute.get_replica_context()
        merged = context.merge_call(
            lambda strategy, each: strategy.reduce("SUM", each, None), (replica(),)
        )
        return {"ids": replica(), "count": context.num_replicas_in_sync, "merged": merged}

    return raydist.ModelSpec(train_step=train_step, state=state)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.group(2, 2)
def test_mirrored_writes_aggregate_over_the_whole_job(make_trainer, warnings_logged, eager):
    trainer = make_trainer(writing, 2, devices=2, config=raydist.Config(eager=eager))
    assert trainer.train(numbers(), steps=1).metrics == {"ids": 6, "count": 16, "merged": 24}
    # The four replicas write 2, 3, 4 and 5.
    wanted = {"scatter_add SUM": [4, 18]}
    for how, value in (("SUM", 14), ("MEAN", 3.5), ("ONLY_FIRST_REPLICA", 2)):
        wanted |= {
            f"assign {how}": value,
            f"assign_add {how}": 10 + value,
            f"assign_sub {how}": 10 - value,
        }
    for how in ("NONE", "ONLY_FIRST_REPLICA"):
        wanted |= {
            f"scatter_{each} {how}": [4, value]
            for each, value in zip(SCATTERS, (6, 2, 8, 2, 2, 4, 2), strict=True)
        }
    for held in (trainer.variables(), *on_every_replica(trainer)):
        assert {name: each.tolist() for name, each in held.items()} == wanted
    assert warnings_logged() == []


def summing(asks_for_replica):
    names = "share", "loss", "average", "gathered", "positions", "branch", "rows", "largest"
    state = {name: mirrored(0.0, HOW.MEAN if name == "largest" else HOW.SUM) for name in names}

    def train_step(batch):
        if asks_for_replica:
            replica()
        x = batch.features["x"]
        others, places = raydist.gather(x), batch.first_row + tf.range(tf.shape(x)[0])
        written = {
            "share": tf.reduce_sum(x) / batch.global_size,
            "loss": keras.losses.MeanSquaredError()(x[:, None], 2 * x[:, None]),
            "average": tf.nn.compute_average_loss(x, global_batch_size=7),
            "gathered": tf.reduce_sum(others),
            "positions": tf.reduce_sum(tf.gather(others[::-1], places) * x),
            "branch": tf.cond(batch.step >= 0, lambda: tf.reduce_sum(x), lambda: 0.0),
            "rows": tf.reduce_sum(batch.weights),
            "largest": tf.reduce_max(x),
        }
        for name, value in written.items():
            state[name].assign_add(value)

    return raydist.ModelSpec(train_step=train_step, state=state)


def test_each_replica_writes_what_a_step_on_its_own_rows_would(make_trainer):
    found = []
    for asks in False, True:
        trainer = make_trainer(functools.partial(summing, asks), 2, name=str(asks))
        trainer.train(numbers(7, 7), steps=1)
        found.append(trainer.variables())
    wanted = {"share": 3, "loss": 13, "average": 3, "gathered": 42, "positions": 35, "branch": 21}
    assert found == [pytest.approx(wanted | {"rows": 7, "largest": 4.5})] * 2


def refusing():
    state = {how.name: mirrored([1.0], how) for how in (HOW.SUM, HOW.MEAN)}

    def train_step(batch):
        for variable in state.values():
            for name in ("scatter_min", "scatter_max", "scatter_update"):
                with pytest.raises(NotImplementedError, match=name):
                    getattr(variable, name)(tf.IndexedSlices(tf.ones(1), tf.constant([0])))
        return 1.0

    return raydist.ModelSpec(train_step=train_step, state=state)


def test_three_scatters_refuse_sum_and_mean(make_trainer):
    eager = make_trainer(refusing, 2, name="eager", config=raydist.Config(eager=True))
    assert eager.train(numbers(), steps=1).metrics["loss"] == 2

    def model_fn():
        least = mirrored([1.0], HOW.SUM)

        def train_step(batch):
            least.scatter_min(tf.IndexedSlices(batch.features["x"][:1], tf.constant([0])))

        return raydist.ModelSpec(train_step=train_step, state={"least": least})

    with pytest.raises(NotImplementedError, match="scatter_min"):
        make_trainer(model_fn, 2).train(numbers(), steps=1)


def test_a_write_with_no_aggregation_stays_local_and_its_drift_is_named(
    make_trainer, warnings_logged
):
    def model_fn():
        last = tf.Variable(0.0)

        def train_step(batch):
            last.assign(replica() + 1)
            return 0.0

        return raydist.ModelSpec(train_step=train_step, state={"last": last})

    trainer = make_trainer(model_fn, 2)
    trainer.train(numbers(), steps=1)
    assert on_every_replica(trainer) == [{"last": 1}, {"last": 2}]
    (warning,) = warnings_logged()
    assert "'last'" in warning
    assert "give it an aggregation" in warning


def test_replica_local_totals_are_exact_on_any_worker_count(make_trainer):
    trainer = make_trainer(counting, 2)
    trainer.train(numbers(7), epochs=1)
    assert trainer.variables() == {"rows": 2**60 + 7, "mean": 1.5, "first": 5, "total": 28}
    # On 3 workers, the last batch leaves one with only a dummy row, which must not count.
    for epochs, workers in ((2, 3), (3, 0), (4, 2)):
        seen = []
        hook = Every(
            lambda context, seen=seen: seen.append(context.get("rows") - 2**60), every_steps=1
        )
        trainer = make_trainer(counting, workers)
        trainer.train(numbers(7, 5), epochs=epochs, hooks=[hook])
        assert seen == [7 * epochs - 2, 7 * epochs]
        assert trainer.variables()["total"] == 28 * epochs


def test_setting_a_sum_from_a_hook_keeps_its_total(make_trainer):
    trainer = make_trainer(counting, 3)
    trainer.train(
        numbers(), steps=3, hooks=[Every(lambda context: context.set("rows", 7), every_steps=2)]
    )
    assert trainer.variables()["rows"] == 11
    with pytest.raises(raydist.ConfigError, match=r"rows is int64 \(\), so it can't be set to 0.5"):
        trainer.train(numbers(), steps=1, hooks=[Every(lambda context: context.set("rows", 0.5))])


def outside_a_replica(state):
    def act(context):
        assert (state["rows"].numpy(), state["mean"].numpy()) == (2**60 + 4, 1.5)
        for method in (state["rows"].assign_add, state["rows"].assign_sub):
            with pytest.raises(ValueError, match="SUM"):
                method(1)
        state["rows"].assign(7)
        state["mean"].assign_add(10.0)
        state["first"].assign_sub(1.0)
        state["total"].assign(-1.0)
        assert (context.get("rows"), context.get("mean")) == (7, 11.5)

    return [Every(act)]


@pytest.mark.core
def test_the_chief_alone_reads_and_writes_from_outside_a_replica(make_trainer):
    trainer = make_trainer(functools.partial(counting, outside_a_replica), 2)
    trainer.train(numbers(), steps=1)
    assert on_every_replica(trainer) == [
        {"rows": 7, "mean": 11, "first": 4, "total": -1},
        {"rows": 0, "mean": 12, "first": 5, "total": -1},
    ]


def rank():
    return tf.distribute.get_strategy().cluster_resolver.task_id


WORDS = raydist.Input({"word": ["a", "b"], "y": [0.0, 1.0]}, label="y", batch_size=2)


def test_workers_with_other_models_or_vocabularies_are_named(make_trainer):
    wider = make_trainer(
        lambda: models.regressor(hidden=lambda: [keras.layers.Dense(8 + rank())]), 2
    )
    with pytest.raises(
        raydist.ModelError, match=r"on worker 1: .*dense/kernel' is float32 \(6, 9\) there"
    ):
        wider.train(models.Case(None).input(), steps=1)
    with pytest.raises(raydist.ModelError, match=r"on worker 1: .*vocabulary of 'string_lookup'"):
        make_trainer(lambda: with_words(["b", "a"] if rank() else ["a", "b"]), 2).train(
            WORDS, steps=1
        )


def test_unseeded_initial_values_become_the_chiefs(make_trainer):
    def model_fn():
        return raydist.ModelSpec(
            train_step=lambda batch: None, state={"own": tf.Variable(os.getpid())}
        )

    trainer = make_trainer(model_fn, 2)
    trainer.train(numbers(), steps=1)
    assert on_every_replica(trainer) == [{"own": trainer._executor.group.workers[0].pid}] * 2
