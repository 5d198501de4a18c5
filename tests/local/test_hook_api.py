"""A user's hook can do all that the ready ones do, and an iterator goes on from any position."""

import keras
import models
import numpy as np
import oracle
import probes
import pytest
import tensorflow as tf

import raydist
from raydist.checkpoint.record import Record
from raydist.config import Config, Recovery
from raydist.driver.executor import Executor
from raydist.driver.inputs import loaders
from raydist.messages import ModelFactory

CASE = models.Case(models.regressor)
EVENTS = ("before_job", "begin", "after_evaluation", "after_run", "before_last_save", "end")


def trainer_in(folder):
    return raydist.Trainer(models.regressor, folder, config=Config(eager=True))


class Recorder(raydist.Hook):
    every_steps = 100

    def __init__(self):
        self.events, self.is_over = [], False
        for name in (*EVENTS, "after_job"):
            setattr(self, name, lambda context, name=name: self.events.append((name, context.step)))

    def next_due_step(self, step):
        return 3 if step < 3 else None

    def get_state(self):
        return True

    def set_state(self, state):
        self.is_over = state

    def has_stopped_job(self):
        return self.is_over


def test_events_come_in_the_documented_order(tmp_path):
    hook = Recorder()
    trainer_in(tmp_path).train_and_evaluate(CASE.input(), CASE.input(), max_steps=7, hooks=[hook])
    assert hook.events == [
        *[("before_job", 0), ("begin", 0), ("after_run", 3), ("after_evaluation", 5)],
        *[("after_evaluation", 7), ("before_last_save", 7), ("end", 7), ("after_job", 7)],
    ]
    again = Recorder()
    assert trainer_in(tmp_path).train(CASE.input(), hooks=[again]).stop_reason == "hook"
    assert again.events == [("before_job", 7)]


def test_the_context_reads_changes_keeps_and_exports_the_weights(tmp_path):
    seen = {}

    class Own(raydist.Hook):
        every_steps = 1

        def before_job(self, context):
            with pytest.raises(raydist.ConfigError, match="before `begin`"):
                context.weights()

        def after_run(self, context):
            seen[context.step] = context.step_values, context.ends_epoch, context.rows
            if context.step == 2:
                with context.model() as model:
                    model.layers[-1].bias.assign([7.0])
                seen["weights"] = context.weights()
                context.keep_checkpoint("mine")
                context.export(tmp_path / "two.keras")

        def before_last_save(self, context):
            assert (context.total_epochs, context.total_steps, context.scores) == (1, 5, None)
            assert context.learning_rates == {"learning_rate": pytest.approx(0.05)}
            assert (context.load_checkpoint("other"), context.load_checkpoint("mine")) == (
                False,
                True,
            )

    trainer = trainer_in(tmp_path / "job")
    history = trainer.train(CASE.input(), epochs=1, hooks=[Own()]).history.to_pydict()
    for step, loss, rows in zip(history["step"], history["loss"], history["rows"], strict=True):
        (values, sizes), ends_epoch, total = seen[step]
        assert (list(values["loss"]), list(sizes), ends_epoch) == ([loss], [rows], step == 5)
        assert total == sum(history["rows"][:step])
    assert list(seen["weights"].values())[-1] == 7
    oracle.assert_same_bits(trainer.variables(), seen["weights"])
    exported = keras.saving.load_model(tmp_path / "two.keras").get_weights()
    oracle.assert_weights(exported, list(seen["weights"].values()), atol=0)


@pytest.mark.parametrize("hook", [Recorder(), raydist.hooks.Progress(), raydist.hooks.Log()])
def test_a_hook_that_needs_the_driver_is_refused_on_workers(hook):
    with pytest.raises(raydist.ConfigError, match="runs on the driver"):
        raydist.ModelSpec(models.regressor(), hooks=[hook])


def input_fn():
    return tf.data.Dataset.range(11).shuffle(11).batch(3).map(probes.labelled)


@pytest.mark.parametrize(
    "input",
    [
        raydist.Input(
            {"x": np.arange(11), "y": np.arange(11)}, label="y", batch_size=3, shuffle=True
        ),
        raydist.Input(input_fn),
    ],
    ids=["columns", "input_fn"],
)
def test_an_iterator_goes_on_from_every_position(input):
    def rest(batches):
        steps = []
        while (state := batches.cursor).epoch < 2:
            steps.append((state, batches.take(1).sizes.tolist()))
        return steps

    executor = Executor(ModelFactory(lambda: probes.counter(11), Config()), None, None, Recovery())
    with loaders.opened(executor, input, Record(), lambda _: None, training=True) as loader:
        batches, topology = loader.batches, executor.topology()
        assert batches.seek(loader.iterator.start, topology, end_epoch=2)
        whole = rest(batches)
        assert [sizes for _, sizes in whole] == [[3], [3], [3], [2]] * 2
        for at, (state, _) in enumerate(whole):
            assert batches.seek(state, topology, end_epoch=2)
            assert rest(batches) == whole[at:]


def test_a_kept_checkpoint_keeps_its_weights_when_its_step_is_saved_again(tmp_path):
    """The loss falls to the last step, and the other hook puts back its first, the highest."""
    policy, data = raydist.Checkpoints(best="val_loss", keep=1), CASE.input()
    worst = raydist.hooks.StopOnMetric("val_loss", when="no_increase", restore_best=True)
    trainer = raydist.Trainer(
        models.regressor, tmp_path, config=Config(eager=True), checkpoints=policy
    )
    history = trainer.train_and_evaluate(data, data, epochs=2, hooks=[worst]).history
    first, last = history["val_loss"].drop_null().to_pylist()
    assert last < first
    found = [trainer.evaluate(data, checkpoint=name) for name in ("best", "StopOnMetric val_loss")]
    assert [(scores["step"], scores["loss"]) for scores in found] == [(10, last), (5, first)]
    assert trainer.evaluate(data)["loss"] == first


def test_ready_hooks_keep_their_ways_with_subclasses_callbacks_and_errors(tmp_path):
    logged, ends = [], []

    class Counting(raydist.hooks.Log):
        def after_run(self, context):
            logged.append(context.step)
            super().after_run(context)

        def end(self, context):
            ends.append(context.is_finished)
            super().end(context)

    class Stopping(keras.callbacks.Callback):
        def on_test_end(self, logs=None):
            self.model.stop_training = True

    trainer, data = trainer_in(tmp_path), CASE.input()
    hooks = [Counting(every_steps=2), raydist.hooks.KerasCallbacks([Stopping()])]
    assert trainer.train_and_evaluate(data, data, epochs=3, hooks=hooks).step == 5
    assert logged == [2, 4, 5]

    class Nesting(raydist.Hook):
        def before_run(self, context):
            with context.model(), context.model():
                pass

    with pytest.raises(raydist.ConfigError, match="in use already"):
        trainer.train(data, steps=1, hooks=[Counting(), Nesting()])
    assert ends == [True, False]
