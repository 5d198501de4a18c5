"""The ready hooks, listeners, and hooks' state."""

import functools
import signal
import threading
import time
import types

import keras
import models
import numpy as np
import oracle
import pytest
import tensorflow as tf
from probes import events_in

import raydist
from raydist import hooks
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Store

CASE = models.Case(models.regressor)
# Other labels, so the loss on them gets worse as training goes on.
VALID = raydist.Input(
    {"x": CASE.columns()["x"], "value": -CASE.columns()["value"]}, label="value", batch_size=30
)


def test_stop_at(make_trainer):
    trainer = make_trainer(models.regressor, config=raydist.Config(steps_per_run=100))
    assert trainer.train(CASE.input(), hooks=[hooks.StopAt(step=13)]).step == 13
    started = time.monotonic()
    assert trainer.train(CASE.input(), hooks=[hooks.StopAt(secs=0.5)]).stop_reason == "hook"
    assert time.monotonic() - started >= 0.5


def scripted(losses):
    """A step's loss is the next of `losses`."""

    def model_fn():
        steps = tf.Variable(0)

        def train_step(batch):
            steps.assign_add(1)
            return tf.gather(losses, batch.step)

        return raydist.ModelSpec(
            optimizer=keras.optimizers.SGD(1.0), train_step=train_step, state={"steps": steps}
        )

    return model_fn


@pytest.mark.parametrize(
    ("options", "step"),
    [
        ({"patience": 2}, 6),
        ({"patience": 2, "min_delta": 1.5}, 4),
        ({"when": "no_increase", "patience": 1}, 2),
        ({"when": "below", "threshold": 2.5}, 4),
        ({"when": "above", "threshold": 6}, 7),
    ],
)
def test_stop_on_metric_stays_stopped(make_trainer, options, step):
    def train(**limit):
        hook = hooks.StopOnMetric("loss", every_steps=1, **options)
        return make_trainer(scripted([5.0, 3, 4, 2, 3, 3, 7, 0])).train(
            CASE.input(), hooks=[hook], **limit
        )

    train(max_steps=1)
    assert [(each.step, each.stop_reason) for each in (train(), train())] == [(step, "hook")] * 2


def test_the_best_checkpoint_is_kept_and_can_be_made_the_newest(make_trainer):
    policy = raydist.Checkpoints(every_steps=1, keep=1, best="val_mae")
    trainer = make_trainer(models.regressor, checkpoints=policy)
    stop = hooks.StopOnMetric("val_loss", patience=2, restore_best=True)
    result = trainer.train_and_evaluate(CASE.input(), VALID, hooks=[stop])
    scores = result.history.drop_null()["val_loss"].to_pylist()
    assert (result.step, len(scores), min(scores)) == (15, 3, scores[0])
    assert result.metrics["val_loss"] == scores[-1]
    assert trainer.evaluate(VALID)["loss"] == scores[0]
    assert trainer.evaluate(VALID, checkpoint="best")["step"] == 5
    with pytest.raises(raydist.ConfigError, match="Call train_and_evaluate"):
        trainer.train(CASE.input(), steps=1)


def test_reduce_on_plateau(make_trainer):
    rates = []
    for max_steps in (3, 8):
        own = [
            hooks.ReduceOnPlateau("loss", patience=2, factor=0.5, min_rate=0.3, every_steps=1),
            hooks.Every(
                lambda context: rates.append(round(float(context.get("learning_rate")), 2))
            ),
        ]
        make_trainer(scripted([5.0, 3, 4, 4, 2, 3, 3, 3])).train(
            CASE.input(), max_steps=max_steps, hooks=own
        )
    assert rates == [1, 1, 1, 0.5, 0.5, 0.5, 0.3, 0.3]


def test_listeners_are_called_in_order_and_may_stop(make_trainer):
    events = []

    class Listener(hooks.SaveListener):
        def begin(self, context):
            events.append("begin")

        def before_save(self, context):
            events.append(f"before {context.step}")

        def after_save(self, context, checkpoint):
            assert trainer.variables(checkpoint=checkpoint.path)
            events.append(f"after {context.step}")
            return context.step == 4

        def end(self, context):
            events.append("end")

    trainer = make_trainer(models.regressor, checkpoints=raydist.Checkpoints(every_steps=2))
    assert trainer.train(CASE.input(), listeners=[Listener()]).step == 4
    assert events == ["begin", "before 2", "after 2", "before 4", "after 4", "end"]


def test_wait_for_step_blocks_at_500_and_releases_at_1100(tmp_path):
    store = Store(tmp_path)
    waiter = threading.Thread(
        target=hooks.WaitForStep(1000, tmp_path).begin, args=[None], daemon=True
    )
    waiter.start()
    for step, seconds, blocks in ((500, 1.5, True), (1100, 30, False)):
        store.save(Record(step), State({}, {}))
        store.flush()
        waiter.join(seconds)
        assert waiter.is_alive() == blocks


@pytest.mark.slow
def test_a_delay_counts_the_start_up(make_trainer, monkeypatch, caplog):
    def slow_model_fn():
        time.sleep(1)
        return models.regressor()

    events, started = [], time.monotonic()
    clock = types.SimpleNamespace(monotonic=time.monotonic, sleep=events.append)
    monkeypatch.setattr("raydist.driver.loop.time", clock)
    make_trainer(slow_model_fn).train(
        CASE.input(), steps=1, delay_secs=600, hooks=[hooks.Every(lambda _: events.append("step"))]
    )
    (left,) = [each.args[0] for each in caplog.records if "delay_secs" in each.getMessage()]
    assert events == [left, "step"]
    assert 1 <= 600 - left <= time.monotonic() - started


def test_tf_config_gets_a_warning(make_trainer, monkeypatch, warnings_logged):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["nowhere:1"]}}')
    assert make_trainer(models.regressor).train(CASE.input(), steps=1).step == 1
    assert "TF_CONFIG is set, and is ignored" in warnings_logged()[0]


class Keeping(raydist.Hook):
    def __init__(self, state):
        self.state = state

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def test_hook_state_is_plain_data(make_trainer):
    train = functools.partial(make_trainer(models.regressor).train, CASE.input(), steps=1)
    train(hooks=[Keeping({"a": [np.arange(3), np.float32(0.5)]})])
    train(hooks=[hook := Keeping(None)])
    np.testing.assert_equal(hook.state, {"a": [np.arange(3), 0.5]})
    with pytest.raises(raydist.ConfigError, match=r"Keeping 2.get_state\(\) must give"):
        train(hooks=[hook, Keeping({1, 2})])


def test_an_error_saves_the_job_and_a_second_try_makes_up_its_last_work(make_trainer, tmp_path):
    def train():
        exporters = [hooks.ExportFinal(tmp_path / "out/final.keras")]
        trainer = make_trainer(models.regressor)
        return trainer.train_and_evaluate(CASE.input(), VALID, epochs=2, exporters=exporters)

    (tmp_path / "out").write_text("a file in the way")
    with pytest.raises(raydist.CheckpointError, match="Can't write the export"):
        train()
    assert hooks.status.read(str(tmp_path / "job"))["state"] == "failed"
    (tmp_path / "out").unlink()
    result = train()
    assert (result.step, len(result.history), (tmp_path / "out/final.keras").exists()) == (
        10,
        0,
        True,
    )
    assert "val_loss" not in make_trainer(models.regressor).train(CASE.input(), steps=1).metrics


@pytest.mark.parametrize("step", [10, 15])
@pytest.mark.slow
def test_a_signal_costs_no_evaluation(make_trainer, step):
    class Signal(raydist.Hook):
        def before_run(self, context):
            if context.step == step - 1:
                signal.raise_signal(signal.SIGTERM)

    def train(name, *others):
        trainer = make_trainer(models.regressor, name=name)
        own = [hooks.ReduceOnPlateau("val_loss", patience=1), *others]
        return trainer.train_and_evaluate(
            CASE.input(), VALID, epochs=3, hooks=own
        ).metrics, trainer.variables()

    with pytest.raises(SystemExit, match="143"):
        train("broken", Signal(every_steps=1))
    broken, whole = train("broken"), train("whole")
    assert broken[0] == whole[0]
    oracle.assert_same_bits(broken[1], whole[1])


def test_a_hook_serves_a_second_job_afresh(make_trainer):
    own = [hooks.StopOnMetric("loss", patience=1, every_steps=1)]
    for name in ("one", "other"):
        assert (
            make_trainer(scripted([5.0, 3, 4]), name=name).train(CASE.input(), hooks=own).step == 3
        )


def test_a_job_that_stops_on_a_saved_step_is_finished_and_scored(make_trainer, tmp_path):
    trainer = make_trainer(models.regressor, checkpoints=raydist.Checkpoints(every_steps=3))
    own = [hooks.StopAt(step=3), hooks.TensorBoard()]
    trainer.train_and_evaluate(CASE.input(), VALID, hooks=own)
    assert [step for step, _ in events_in(tmp_path / "job/tensorboard/validation", "loss")] == [3]
    trainer.train(CASE.input(), hooks=[hooks.StopAt(step=6)])
    assert [each["step"] for each in trainer.follow(CASE.input())] == [6]
