"""Limits, hooks and what the user sees."""

import functools
import io

import models
import numpy as np
import oracle
import pytest
from ray.train import Checkpoint, ScalingConfig

import raydist
from raydist.driver import executor

CASE = models.Case(models.regressor)


class Recorder(raydist.Hook):
    def __init__(self, action=lambda context: None, **options):
        super().__init__(**options)
        self.events, self.metrics, self._action = [], [], action

    def begin(self, context):
        self.events.append(("begin", context.step))

    def before_run(self, context):
        self.events.append(("before", context.step))

    def after_run(self, context):
        self.events.append(("after", context.step))
        self.metrics.append(context.metrics)
        self._action(context)

    def end(self, context):
        self.events.append(("end", context.step))


def test_limits_are_totals_except_steps(make_trainer, monkeypatch):
    trainer, data = make_trainer(CASE.model_fn), CASE.input()
    calls = [
        {"max_steps": 3},
        {"steps": 4},
        {"epochs": 2},
        {"epochs": 9, "max_steps": 12, "steps": 5},
    ]
    results = [trainer.train(data, **limits) for limits in calls]
    assert [(each.step, each.stop_reason) for each in results] == [
        (3, "max_steps"),
        (7, "steps"),
        (10, "epochs"),
        (12, "max_steps"),
    ]
    assert results[1].history["step"].to_pylist() == [4, 5, 6, 7]
    assert results[1].history["epoch"].to_pylist() == [0, 0, 1, 1]
    assert results[1].history["mae"].is_valid().to_pylist() == [False, True, False, True]
    assert isinstance(results[0].checkpoint, Checkpoint)

    monkeypatch.setattr(
        executor, "start_pool", lambda *_: pytest.fail("a finished job started workers")
    )
    again = make_trainer(CASE.model_fn, 2).train(data, epochs=2)
    assert (again.step, again.metrics, len(again.history)) == (12, results[-1].metrics, 0)
    assert again.checkpoint.path == results[-1].checkpoint.path


def test_hooks_fire_in_order_and_at_their_steps(make_trainer):
    every_run, every_3 = Recorder(), Recorder(every_steps=3)
    trainer = make_trainer(CASE.model_fn, config=raydist.Config(steps_per_run=100))
    result = trainer.train(CASE.input(), max_steps=7, hooks=[every_run, every_3])
    # Runs end at multiples of 3, at the end of the epoch (5) and at the limit.
    runs = [(0, 3), (3, 5), (5, 6), (6, 7)]
    between = [event for start, stop in runs for event in (("before", start), ("after", stop))]
    assert every_run.events == [("begin", 0), *between, ("end", 7)]
    assert [step for name, step in every_3.events if name == "after"] == [3, 6]
    losses = result.history["loss"].to_numpy()
    assert [each["loss"] for each in every_run.metrics] == pytest.approx(
        [losses[a:b].mean() for a, b in runs]
    )
    assert [each["last_loss"] for each in every_run.metrics] == [losses[b - 1] for _, b in runs]


def test_end_runs_after_an_error_and_training_goes_on_from_the_checkpoint(make_trainer):
    def fail(context):
        raise KeyError("from the hook")

    hook = Recorder(fail, every_steps=7)
    case = models.CASES["adam"]
    trainer = make_trainer(case.model_fn, checkpoints=raydist.Checkpoints(every_steps=4))
    with pytest.raises(KeyError, match="from the hook"):
        trainer.train(case.input(), hooks=[hook])
    assert hook.events[-1] == ("end", 7)
    assert trainer.train(case.input(), max_steps=models.STEPS).history["step"][0].as_py() == 5
    oracle.assert_weights(trainer.variables(), oracle.expected("adam").weights)


def test_a_diverging_job_stops_and_saves_no_nan(make_trainer):
    model_fn = functools.partial(models.regressor, lambda: models.optimizers.SGD(1e6), hidden=list)
    trainer = make_trainer(model_fn, checkpoints=raydist.Checkpoints(every_steps=2))
    with pytest.raises(raydist.RaydistError, match=r"The loss was (inf|nan) at step \d"):
        trainer.train(CASE.input(), max_steps=50)
    assert all(np.isfinite(each).all() for each in trainer.variables().values())


def test_a_log_gets_plain_lines(make_trainer, caplog):
    result = make_trainer(CASE.model_fn).train(
        CASE.input(), epochs=2, hooks=[raydist.hooks.Log(every_steps=4)]
    )
    assert caplog.messages[0].startswith("features: 'x'")
    assert [line.split(", loss")[0] for line in caplog.messages[1:]] == [
        "step 4/10, epoch 1",
        "step 8/10, epoch 2",
        "step 10/10, epoch 2",
    ]
    assert f"loss {result.metrics['loss']:.4g}, " in caplog.messages[-1]
    assert "rows/s, 00:00 left, mae " in caplog.messages[-1]


def test_a_terminal_gets_one_bar(make_trainer, monkeypatch, caplog):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    make_trainer(CASE.model_fn).train(CASE.input(), epochs=2)
    assert terminal.getvalue().count("\n") == 1
    last = terminal.getvalue().split("\r")[-1]
    assert all(each in last for each in ("100%", "step 10/10", "epoch 2", "loss", "rows/s", "left"))
    assert [line.partition(":")[0] for line in caplog.messages] == ["features"]


def trainer_with(model_fn=CASE.model_fn, **options):
    return raydist.Trainer(model_fn, "unused", **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: raydist.Config(accumulate=0),
            "accumulate must be a whole number, 1 or more; got 0",
        ),
        (lambda: raydist.Config(seed=2**32), "seed must be below"),
        (lambda: raydist.Config(eager="yes"), "eager must be True or False"),
        (lambda: raydist.Checkpoints(keep=0), "keep must be"),
        (lambda: raydist.Checkpoints(every_secs=float("nan")), "every_secs must be"),
        (lambda: trainer_with(config={"seed": 1}), "config must be a raydist.Config; got a dict"),
        (lambda: trainer_with(models.regressor()), "model_fn must be a function"),
        (lambda: trainer_with(params={}).train(CASE.input()), "an argument named params"),
        (lambda: trainer_with(lambda params: None), "missing a required argument: 'params'"),
        (lambda: trainer_with(scaling=2), "must be a ray.train.ScalingConfig"),
        (
            lambda: trainer_with(scaling=ScalingConfig(accelerator_type="T4")),
            "accelerator_type needs",
        ),
        (lambda: trainer_with(recovery=raydist.Recovery(spares=1)), "need workers"),
        (lambda: trainer_with(warm_start=3), "warm_start must be a path"),
        (lambda: raydist.Checkpoints(mode="max"), "needs a metric"),
        (lambda: raydist.Config(stagger="soon"), "stagger must be one of"),
        (
            lambda: trainer_with(scaling=ScalingConfig(placement_strategy="X")),
            "placement_strategy must be",
        ),
        (lambda: trainer_with().train(CASE.input(), epochs=1.5), "epochs must be a whole number"),
        (lambda: trainer_with().train("data", epochs=1), "input must be a raydist.Input"),
        (lambda: trainer_with().train(raydist.Input({}), epochs=1), "needs a batch_size"),
        (lambda: trainer_with().train(CASE.input(), hooks=[print]), "must be a raydist.Hook"),
        (
            lambda: trainer_with().train(
                CASE.input(), hooks=[Recorder(every_steps=1, every_secs=1)]
            ),
            "Choose one",
        ),
    ],
)
def test_bad_options_are_refused(make, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(raydist.ConfigError, match=message):
        make()
    assert list(tmp_path.iterdir()) == []
