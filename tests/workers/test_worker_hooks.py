"""Hooks that run on workers, and hooks that reach them from the driver."""

import csv

import keras
import models
import oracle
import pytest
from probes import events_in

import raydist
from raydist import hooks

CASE = models.Case(models.regressor)
# Other labels, so the loss on them gets worse as training goes on.
VALID = raydist.Input(
    {"x": CASE.columns()["x"], "value": -CASE.columns()["value"]}, label="value", batch_size=30
)


class Diary(raydist.Hook):
    def __init__(self, folder, name, **options):
        super().__init__(**options)
        self.folder, self.name, self.calls = folder, name, 0

    def note(self, context, event):
        with (self.folder / f"{self.name}-{context.rank}").open("a") as file:
            file.write(f"{event} {context.step};")

    def begin(self, context):
        self.note(context, f"begin({self.calls})")

    def after_run(self, context):
        self.calls += 1 + context.rank
        self.note(context, "after")
        if context.step == 2:
            context.save()
        if context.step == 4 and context.rank == 1:
            context.stop()

    def end(self, context):
        self.note(context, "end")

    def get_state(self):
        return self.calls

    def set_state(self, state):
        self.calls = state


def with_diaries(params):
    model = models.regressor()
    bias = model.layers[-1].bias

    def local_init_fn():
        with (params / "starts").open("a") as file:
            file.write("x")

    scaffold = raydist.Scaffold(
        init_fn=lambda: bias.assign_add([100.0]), local_init_fn=local_init_fn
    )
    own, chiefs = [Diary(params, "all", every_steps=2)], [Diary(params, "chief", every_steps=3)]
    return raydist.ModelSpec(model, hooks=own, chief_hooks=chiefs, scaffold=scaffold)


@pytest.mark.core
def test_worker_hooks_and_the_scaffold(make_trainer, tmp_path):
    trainer = make_trainer(with_diaries, 2, params=tmp_path)
    assert trainer.train(CASE.input()).step == 4
    model = oracle.build(models.regressor)
    model.layers[-1].bias.assign([100.0])
    x, y, _ = oracle.arrays(CASE, model)
    model.fit(x[:24], y[:24], batch_size=12, shuffle=False, verbose=0)
    oracle.assert_weights(trainer.variables(checkpoint=2), model.get_weights())
    again = make_trainer(with_diaries, 2, params=tmp_path)
    again.train(CASE.input(), steps=1)
    assert list(again.variables().values())[-1] < 100
    assert {path.name: path.read_text() for path in tmp_path.iterdir() if path.is_file()} == {
        "all-0": "begin(0) 0;after 2;after 4;end 4;begin(2) 4;end 5;",
        "all-1": "begin(0) 0;after 2;after 4;end 4;begin(4) 4;end 5;",
        "chief-0": "begin(0) 0;after 3;end 4;begin(1) 4;end 5;",
        "starts": "xxxx",
    }


@pytest.mark.parametrize("workers", [0, 2])
def test_worker_hooks_end_after_an_error(make_trainer, tmp_path, workers):
    with pytest.raises(ZeroDivisionError):
        make_trainer(with_diaries, workers, params=tmp_path).train(
            CASE.input(), hooks=[hooks.Every(lambda _: 1 / 0)]
        )
    assert (tmp_path / f"all-{workers // 2}").read_text() == "begin(0) 0;end 1;"


def test_a_driver_hook_reads_and_sets_the_learning_rate(make_trainer):
    def halve(context):
        context.set("learning_rate", context.get("learning_rate") / 2)

    for epochs in (1, 3):
        trainer = make_trainer(models.regressor, 2)
        trainer.train(CASE.input(), epochs=epochs, hooks=[hooks.Every(halve, every_steps=5)])
    model = oracle.build(models.regressor)
    rates = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / 2**epoch)
    model.fit(
        *oracle.arrays(CASE, model)[:2],
        batch_size=12,
        epochs=3,
        shuffle=False,
        verbose=0,
        callbacks=[rates],
    )
    oracle.assert_weights(trainer.variables(), model.get_weights())
    with pytest.raises(raydist.ConfigError, match="follows a schedule"):
        make_trainer(models.noisy, name="other").train(CASE.input(), hooks=[hooks.Every(halve)])


def test_tensorboard_and_the_profiler(make_trainer, tmp_path):
    own = [hooks.TensorBoard(every_steps=2, histograms_every_steps=3), hooks.Profile(1, 3)]
    trainer = make_trainer(models.regressor, 2)
    result = trainer.train_and_evaluate(CASE.input(), VALID, max_steps=7, hooks=own)
    board = tmp_path / "job/tensorboard"
    assert [step for step, _ in events_in(board / "train", "loss")] == [2, 3, 4, 5, 6, 7]
    assert events_in(board / "train", "loss")[-1][1] == pytest.approx(
        result.history["loss"][-1].as_py()
    )
    assert events_in(board / "train", "learning_rate")[0][1] == pytest.approx(0.05)
    assert events_in(board / "train", "steps_per_sec")[0][1] > 0
    shares = {kind: events_in(board / "train", f"time/{kind}") for kind in result.times}
    assert {"input", "compute", "communication", "hooks", "checkpoints"} <= set(shares)
    assert {len(each) for each in shares.values()} == {6}
    assert all(0 < shares[kind][-1][1] < 1 for kind in ("compute", "communication"))
    assert [step for step, _ in events_in(board / "train", "sequential/dense/kernel")] == [3, 6]
    assert events_in(board / "validation", "loss")[-1] == (
        7,
        pytest.approx(result.metrics["val_loss"]),
    )
    assert [b"MatMul" in each.read_bytes() for each in board.rglob("*.xplane.pb")] == [
        True,
        True,
    ]
    scores = trainer.evaluate(VALID, name="held out")
    assert events_in(board / "held out", "mae") == [(7, pytest.approx(scores["mae"]))]


def callbacks_in(folder):
    folder.mkdir(exist_ok=True)
    return [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau("val_loss", patience=2, factor=0.5),
        keras.callbacks.CSVLogger(folder / "log.csv"),
        keras.callbacks.ModelCheckpoint(folder / "best.keras", monitor="mae", save_best_only=True),
        keras.callbacks.EarlyStopping("val_mae", patience=4, restore_best_weights=True),
    ]


@pytest.mark.core
def test_keras_callbacks_do_as_in_fit_even_across_a_crash(make_trainer, tmp_path):
    model = oracle.build(models.regressor)
    x, y, _ = oracle.arrays(CASE, model)
    model.fit(
        x,
        y,
        validation_data=(x, -y),
        batch_size=12,
        epochs=9,
        shuffle=False,
        verbose=0,
        callbacks=callbacks_in(tmp_path / "fit"),
    )

    def train(*others):
        trainer = make_trainer(models.regressor, 2, checkpoints=raydist.Checkpoints(every_steps=1))
        own = hooks.KerasCallbacks(callbacks_in(tmp_path / "ours"))
        return trainer, trainer.train_and_evaluate(
            CASE.input(), VALID, epochs=9, hooks=[own, *others]
        )

    with pytest.raises(ZeroDivisionError):
        train(hooks.Every(lambda _: 1 / 0, every_steps=13))
    trainer, result = train()
    assert (result.step, train()[1].step) == (25, 25)
    oracle.assert_weights(trainer.variables(), model.get_weights())
    ours, theirs = (
        list(csv.DictReader((tmp_path / name / "log.csv").read_text().splitlines()))
        for name in ("ours", "fit")
    )
    for one, other in zip(ours, theirs, strict=True):
        assert {name: float(each) for name, each in one.items()} == pytest.approx(
            {name: float(each) for name, each in other.items()}, abs=1e-5
        )
    ours, theirs = (
        keras.saving.load_model(tmp_path / name / "best.keras") for name in ("ours", "fit")
    )
    oracle.assert_weights(ours.get_weights(), theirs.get_weights())


def test_a_hook_stops_and_saves(make_trainer):
    def act(context):
        context.save() if context.step == 2 else context.stop()
        assert [worker.rank for worker in context.workers] == [0, 1]
        assert len({worker.pid for worker in context.workers}) == 2

    trainer = make_trainer(CASE.model_fn, 2)
    result = trainer.train(CASE.input(), hooks=[hooks.Every(act, every_steps=2)])
    assert (result.step, result.stop_reason) == (4, "hook")
    assert trainer.evaluate(CASE.input(), checkpoint=2)["step"] == 2


def test_evaluating_from_a_hook_changes_nothing(make_trainer):
    case, scores = models.CASES["ema"], []
    hook = hooks.Every(lambda context: scores.append(context.evaluate(case.input())), every_steps=4)
    trainer = make_trainer(case.model_fn, 2)
    result = trainer.train(case.input(), max_steps=models.STEPS, hooks=[hook])
    expected = oracle.expected("ema")
    oracle.assert_weights(trainer.variables(), expected.weights)
    assert result.metrics == pytest.approx(expected.epochs[-1], abs=1e-5)
    assert scores[-1] == pytest.approx({**expected.scores, "step": 20, "rows": 60}, abs=1e-5)
