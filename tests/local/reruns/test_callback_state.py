"""What a callback has gathered outlasts a restart, or the job refuses to go on without it."""

import collections
import dataclasses
import datetime
import enum
import json
import pathlib
import queue
import random
import types
import typing

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import unchanged
from fit_parts import Crash, X, Y, network
from sklearn.preprocessing import StandardScaler

import raydist
from raydist.checkpoint import hook_state
from raydist.engine.callbacks import state
from raydist.fitting import earlier_calls

Point = collections.namedtuple("Point", "epoch loss")
Stage = enum.Enum("Stage", "WARM COOL")


@dataclasses.dataclass
class Best:
    loss: float
    at: tuple


def drawn(generator):
    generator.random()
    return generator


VALUES = {
    "deque": lambda: collections.deque([1, (2, 3)], maxlen=2),
    "set": lambda: {1, "a", frozenset([2])},
    "keys": lambda: {(1, 2): 3, 0.5: None, "raydist.kind": "lost"},
    "Counter": lambda: collections.Counter("aab"),
    "defaultdict": lambda: collections.defaultdict(list, {1: [2]}),
    "OrderedDict": lambda: collections.OrderedDict(b=1, a=2),
    "namedtuple": lambda: Point(1, 0.5),
    "objects": lambda: [Best(0.5, (1,)), types.SimpleNamespace(stage=Stage.COOL)],
    "scalars": lambda: [np.float32(0.1), np.int8(3), np.bool_(True), 1j, b"\xff", range(3), 2**70],
    "arrays": lambda: [np.array(["a", "é"]), np.ones(2, complex), np.array(2.0), np.zeros((0, 2))],
    "times": lambda: [
        datetime.datetime(2020, 1, 2, 3),
        datetime.timedelta(1),
        np.datetime64("2020"),
    ],
    "path": lambda: pathlib.Path("best/1.keras"),
    "tensors": lambda: [tf.constant(1.5), tf.constant([1, 2]), tf.constant(["a"])],
    "pandas": lambda: [
        pd.DataFrame({"a": [1.5], 2: ["b"]}, index=[7]).rename(columns=str),
        pd.Series([1]),
    ],
    "Random": lambda: drawn(random.Random(1)),
    "RandomState": lambda: drawn(np.random.RandomState(1)),
    "Generator": lambda: drawn(np.random.default_rng(1)),
}


@pytest.mark.parametrize("name", VALUES)
def test_a_common_kind_of_value_comes_back_from_json_as_it_was(name):
    callback, fresh, model, arrays = (
        keras.callbacks.Callback(),
        keras.callbacks.Callback(),
        network(),
        {},
    )
    kept = state.CallbackState(callback, model)
    kept.begin(callback.on_train_begin, has_first_rate=True)
    callback.value = VALUES[name]()
    stored = json.loads(json.dumps(hook_state.pack(kept.get(), "hook", arrays)))
    assert state.restore(fresh, model, hook_state.unpack(stored, arrays)) == []
    if hasattr(fresh.value, "random"):
        assert fresh.value.random() == callback.value.random()
    else:
        assert (
            fresh.value == callback.value
            if name == "set"
            else repr(fresh.value) == repr(callback.value)
        )


class Tracker:
    def __init__(self, path, decay):
        self.decay, self.level, self.log = decay, 0.0, open(path, "a")  # noqa: SIM115


class Averages(keras.callbacks.Callback):
    """Ends on a blend of all that it has gathered, each part in another kind of attribute."""

    of_class: typing.ClassVar = []

    def __init__(self, path):
        super().__init__()
        self.last, self.tracker = collections.deque(maxlen=2), Tracker(path, 0.5)
        self.of_class.clear()
        self.epochs, self.waiting = [], queue.Queue()
        self.odd = pd.get_dummies(pd.Series([*"ab"]), sparse=True)
        self.large, self.mean = np.zeros(20_000), keras.metrics.Mean()

    def on_train_begin(self, logs=None):
        self.first, self.head = self.model.get_weights(), self.model.layers[-1]
        self.twin = keras.models.clone_model(self.model)
        self.twin.set_weights(self.first)
        self.size = float(np.abs(self.first[0]).mean())

    def on_epoch_begin(self, epoch, logs=None):
        self.batches = []
        self.epochs.append(self.batches)

    def on_train_batch_end(self, batch, logs=None):
        self.batches.append(batch)

    def on_epoch_end(self, epoch, logs=None):
        weights, tracker = self.model.get_weights(), self.tracker
        self.last.append(weights)
        self.of_class.append(epoch)
        self.waiting.put(epoch)
        self.large[-1] += logs["loss"]
        self.mean.update_state(logs["loss"])
        tracker.level = tracker.decay * tracker.level + logs["loss"]
        print(epoch, file=tracker.log, flush=True)
        self.twin.set_weights(list(map(np.add, self.twin.get_weights(), weights)))

    def on_train_end(self, logs=None):
        scale = self.large[-1] + self.tracker.level + float(self.mean.result())
        scale += self.size + len(self.of_class) + self.waiting.qsize() + sum(map(len, self.epochs))
        parts = zip(self.first, self.twin.get_weights(), *self.last, strict=True)
        self.model.set_weights([sum(each) / scale for each in parts])
        self.tracker.log.close()


@pytest.fixture
def script(tmp_path, monkeypatch):
    def run(callback, crash_at=None, fit=raydist.fit):
        monkeypatch.setattr(earlier_calls, "_finished", {})
        keras.utils.set_random_seed(3)
        stored = {"model_dir": tmp_path / "job", "checkpoints": raydist.Checkpoints(every_steps=1)}
        options = {"shuffle": False, **(stored if fit is raydist.fit else {})}
        fit(model := network(), X, Y, 12, 3, 0, [callback, Crash(crash_at)], **options)
        return model.get_weights()

    return run


def test_a_resumed_callback_ends_as_in_keras(script, tmp_path, warnings_logged):
    expected = script(Averages(tmp_path / "log"), fit=keras.Model.fit)
    with pytest.raises(ZeroDivisionError):
        script(Averages(tmp_path / "log"), crash_at=6)
    unchanged.assert_same(script(Averages(tmp_path / "log")), expected)
    assert warnings_logged() == []
    unchanged.assert_same(script(Averages(tmp_path / "log")), expected)


class Scaling(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.scaler, self.unused = StandardScaler(), StandardScaler()

    def on_epoch_end(self, epoch, logs=None):
        self.scaler.partial_fit([[logs["loss"]]])


class Rates(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rates = (0.1**power for power in range(9))


@pytest.mark.parametrize(("kind", "name"), [(Scaling, "Scaling.scaler"), (Rates, "Rates.rates")])
def test_state_that_is_not_held_is_named_and_refuses_a_resume(script, warnings_logged, kind, name):
    with pytest.raises(ZeroDivisionError):
        script(kind(), crash_at=4)
    assert [f"hold {name}, so" in each for each in warnings_logged()] == [True]
    with pytest.raises(raydist.CheckpointError, match=rf"doesn't hold {name}\. .*get_state"):
        script(kind(), crash_at=None)


def test_a_finished_call_goes_on_without_such_an_attribute(script):
    weights = script(Scaling())
    unchanged.assert_same(script(again := Scaling()), weights, tolerance=0)
    assert (hasattr(again, "scaler"), hasattr(again, "unused")) == (False, True)


@pytest.mark.slow
def test_a_callback_may_say_what_its_state_is(script):
    class Stated(Scaling):
        def get_state(self):
            return vars(self.scaler)

        def set_state(self, state):
            vars(self.scaler).update(state)

    script(theirs := Stated(), fit=keras.Model.fit)
    with pytest.raises(ZeroDivisionError):
        script(Stated(), crash_at=4)
    script(ours := Stated())
    assert (ours.scaler.n_samples_seen_, ours.scaler.mean_) == (
        3,
        pytest.approx(theirs.scaler.mean_),
    )
