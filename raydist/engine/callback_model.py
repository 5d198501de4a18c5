"""A copy of the job's model in the driver, for Keras callbacks to read and to change."""

import dataclasses

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint.state import State
from raydist.engine.compat import keras_compat
from raydist.engine.inputs.batches import map_present
from raydist.engine.model import build, variables
from raydist.engine.types import Tensor, Variable
from raydist.errors import ModelError
from raydist.messages import ModelFactory, ModelInfo


class CallbackModel:
    """The model that callbacks see in the driver. It stays off any GPU, which a worker here may need."""

    def __init__(self, factory: ModelFactory, info: ModelInfo, state: State) -> None:
        with tf.device("CPU:0"):
            resolved = build.rebuild(factory, info.inputs, state)
            self.model = resolved.model
            if self.model is None:
                raise ModelError("Keras callbacks need a model, and the ModelSpec has none.")
            # Callbacks ask the built metrics whether more is better.
            if resolved.uses_compiled_loss(training=True):
                with build.building(factory):
                    batch = map_present(_zeros, build.symbolic(info.batch))
                    keras_compat.build(self.model, *batch)
        if getattr(self.model, "optimizer", None) is None:
            self.model.optimizer = resolved.optimizer
        self._variables = variables.Variables(resolved)
        self._trainable = variables.trainable(self._variables)

    def load(self, state: State, rates: dict[str, float]) -> None:
        for group in (*variables.WEIGHTS, "optimizer"):
            if not self._variables.differs(group, state.groups[group]):
                self._variables.load_state_dict(self._variables.matched(state, group))
        for name, variable in self._rate_variables().items():
            variable.assign(rates[name])
        self._loaded, self._rates = state, self.rates()

    def rates(self) -> dict[str, float]:
        return {name: float(variable.numpy()) for name, variable in self._rate_variables().items()}

    def changes(self) -> tuple[State | None, dict[str, float]]:
        """The weights, if any is not as it was loaded, and the learning rates that are not."""
        variables.check_same_trainable(self._variables, self._trainable)
        groups, is_same = {}, True
        for group in variables.WEIGHTS:
            old, keys = self._loaded.groups[group], self._variables.keys(group)
            now = self._variables.state_dict(keys)
            groups[group] = new = dict(zip(old, map(np.asarray, now.values()), strict=True))
            is_same &= all(np.array_equal(new[name], old[name], equal_nan=True) for name in old)
        rates = {name: rate for name, rate in self.rates().items() if rate != self._rates[name]}
        return None if is_same else dataclasses.replace(self._loaded, groups=groups), rates

    def _rate_variables(self) -> dict[str, Variable]:
        found = {name: variables.rate_variable(o) for name, o in self._variables.rates.items()}
        return {name: rate for name, rate in found.items() if rate is not None}


def _zeros(spec: keras.KerasTensor) -> Tensor:
    zeros = tf.zeros([size or 1 for size in spec.shape], spec.dtype)
    if spec.ragged:
        return tf.RaggedTensor.from_tensor(zeros)
    return tf.sparse.from_dense(zeros) if spec.sparse else zeros
