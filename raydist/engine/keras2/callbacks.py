"""Gives each Keras 2 callback a stand-in of Keras 3, which passes the events on to it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras2_compat, keras_compat
from raydist.engine.compat.keras2_compat import Keras2Object, StandIn
from raydist.engine.compat.keras2_data_compat import Keras2Reader
from raydist.engine.keras2.bridge import Bridge
from raydist.engine.types import Function
from raydist.errors import ConfigError, ModelError

Logs = dict[str, Any]

_STEPS = ("train", "test", "predict")
_EDGES = ("begin", "end")
# raydist treats these callbacks in a way of their own, so a stand-in derives from its namesake.
_KNOWN = (
    *("CSVLogger", "ProgbarLogger", "History"),
    *("LearningRateScheduler", "ReduceLROnPlateau", "EarlyStopping"),
)


@dataclasses.dataclass
class Relay:
    """Passes the events of one call to its Keras 2 callbacks, with Keras 2's numbers and logs.

    Attributes:
        readers: By step, the data that it reads, unless that is an `Input`.
        callback_list: Keras 2's list of the callbacks, with its `History` and progress bar.
    """

    bridge: Bridge
    readers: Mapping[str, Keras2Reader]
    given: Any
    verbose: int

    def __post_init__(self) -> None:
        model = self.bridge.original
        kinds = keras2_compat.library().callbacks
        self._is_set_up = isinstance(self.given, kinds.CallbackList)
        self.callback_list = self.given
        if not self._is_set_up:
            _check(self.given)
            self.callback_list = kinds.CallbackList(
                self.given, add_history=True, add_progbar=self.verbose != 0, model=model
            )
        self._loss = model.compiled_loss
        self._steps: int | None = None
        self._has_trained = False

    def stand_ins(self) -> list[keras.callbacks.Callback]:
        """Returns a Keras 3 callback for each of the call's."""
        return list(map(self._stand_in, self.callback_list.callbacks))

    def ordered(self, logs: Mapping[str, Any], step: str) -> Logs:
        """Returns a step's logs in Keras 2's order, with NumPy arrays for those that aren't numbers."""
        known = self.bridge.result_names
        names = [*known.get(step, ()), *(f"val_{name}" for name in known.get("test", ()))]
        return {name: _as_logged(logs[name]) for name in (*names, *logs) if name in logs}

    def _stand_in(self, callback: Keras2Object) -> keras.callbacks.Callback:
        """Returns an object that shares the callback's attributes and has the name of its class.

        So checkpoints hold those attributes, and a call that is cut short is undone, as in Keras 3.
        """
        kinds = keras2_compat.library().callbacks
        if isinstance(callback, kinds.TensorBoard):
            keras2_compat.leave_out_op_graph(callback)
        known = [name for name in _KNOWN if isinstance(callback, getattr(kinds, name))]
        base = getattr(keras.callbacks, known[0] if known else "Callback")
        events = [f"on_{part}_{edge}" for part in (*_STEPS, "epoch") for edge in _EDGES]
        for step in _STEPS:
            if _acts_on_batches(callback, step):
                events += [f"on_{step}_batch_{edge}" for edge in _EDGES]
        methods: dict[str, Function] = {
            event: functools.partial(self._send, callback, event) for event in events
        }
        methods["set_model"] = lambda _: None
        methods["set_params"] = functools.partial(self._set_params, callback)
        methods[keras2_compat.BAR_UPDATE] = functools.partial(self._update_bar, callback)
        for name in "get_state", "set_state":
            if hasattr(callback, name):
                methods[name] = getattr(callback, name)
        # A property wins over the shared attributes, among which a `LambdaCallback` has its events.
        members = {
            name: _constant(each) for name, each in {**methods, "original": callback}.items()
        }
        kind = type(type(callback).__name__, (StandIn, base), {"__module__": __name__, **members})
        made: keras.callbacks.Callback = object.__new__(kind)
        made.__dict__ = vars(callback)
        return made

    def _set_params(self, callback: Keras2Object, params: Mapping[str, Any]) -> None:
        self._steps = params["steps"]
        if not self._is_set_up:
            callback.set_params({**params, "verbose": self.verbose})

    def _update_bar(self, bar: Keras2Object, batch: int, logs: Logs | None) -> None:
        step = "train" if "train" in self.readers or self._has_trained else "test"
        keras2_compat.update_bar(bar, batch, self.ordered(logs or {}, step))

    def _send(
        self, callback: Keras2Object, event: str, *args: Any, logs: Logs | None = None
    ) -> None:
        """Calls one method of a callback. The `logs` may also come as the last of the `args`."""
        model = self.bridge.original
        _, part, *_ = event.split("_")
        count = int(part == "epoch" or "batch" in event)
        numbers = list(args[:count])
        logs = args[count] if len(args) > count else logs
        logs = {} if logs is None else logs
        if part != "predict":
            # Later callbacks must see what this one adds, so the dict stays the same object.
            in_order = self.ordered(logs, "test" if part == "test" else "train")
            logs.clear()
            logs.update(in_order)
        if event.endswith("batch_end"):
            numbers = [self._last_batch(part, numbers[0])]
        callbacks = self.callback_list.callbacks
        if callback is callbacks[0]:
            self._before(event)
        keras_compat.set_untracked(model, "stop_training", self.bridge.stop_training)
        getattr(callback, event)(*numbers, logs)
        if model.compiled_loss is not self._loss:
            raise ModelError("A callback has compiled the model anew. Call fit again for that.")
        keras_compat.set_untracked(self.bridge, "stop_training", model.stop_training)
        if callback is callbacks[-1]:
            self._after(event)

    def _last_batch(self, step: str, batch: int) -> int:
        """Returns the number of an execution's last batch, which Keras 3 rounds up at the end."""
        steps = self.readers[step].steps if step in self.readers else None
        steps = self._steps if step == "train" else steps
        return min(batch, steps - 1) if steps and self.bridge.steps_per_execution > 1 else batch

    def _before(self, event: str) -> None:
        """Does what Keras 2's `fit` does just before it sends an event."""
        model = self.bridge.original
        self._has_trained |= event == "on_epoch_begin"
        is_new = isinstance(model.optimizer, keras2_compat.library().optimizers.Optimizer)
        if event == "on_train_end" and self._has_trained and is_new:
            model.optimizer.finalize_variable_values(model.trainable_variables)

    def _after(self, event: str) -> None:
        """Does what Keras 2's `fit` does once all callbacks have had an event."""
        model = self.bridge.original
        reader = self.readers.get("train")
        if event == "on_train_begin":
            epoch, step = keras2_compat.backed_up_position(model, self._steps)
            if step:
                raise ConfigError(
                    "BackupAndRestore can't go on in the middle of an epoch here. Leave it out, and "
                    "give model_dir=..., which can."
                )
            keras2_compat.set_backed_up_epochs(self.bridge, epoch)
        elif event == "on_epoch_end" and reader and not model.stop_training:
            reader.tell_end()
            keras_compat.set_untracked(self.bridge, "stop_training", reader.ran_out)


def _check(callbacks: Any) -> None:
    for each in tf.nest.flatten(callbacks) if callbacks else ():
        if not keras2_compat.is_a(each, "Callback"):
            kind = f"{type(each).__module__}.{type(each).__name__}"
            raise ConfigError(
                f"The callbacks of a Keras 2 model must be tf_keras.callbacks.Callback; got a {kind}."
            )


def _acts_on_batches(callback: Keras2Object, step: str) -> bool:
    """Returns whether each batch has to wait for the callback. Keras's own bar needs only some."""
    kinds = keras2_compat.library().callbacks
    if type(callback) is kinds.ProgbarLogger:
        return False
    is_board = isinstance(callback, kinds.TensorBoard) and step == "train"
    return (is_board and callback.update_freq != "epoch") or keras2_compat.acts_on_batches(
        callback, step
    )


def _as_logged(value: Any) -> Any:
    return (
        np.asarray(value, np.float32) if isinstance(value, list) or tf.is_tensor(value) else value
    )


def _constant(value: Callable[..., Any] | Keras2Object) -> property:
    return property(lambda _: value)
