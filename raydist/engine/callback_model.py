"""A copy of the job's model in the driver, for Keras callbacks to read and to change."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.checkpoint.state import State
from raydist.engine.compat import keras_compat
from raydist.engine.model import build as models
from raydist.engine.model import variables
from raydist.errors import ModelError
from raydist.messages import ModelFactory, ModelInfo


class CallbackModel:
    """It stays off any GPU, which a worker on this node may need."""

    def __init__(self, factory: ModelFactory, built: ModelInfo, state: State) -> None:
        with tf.device("CPU:0"):
            program = models.rebuild(factory, built.inputs, state)
            self.model = program.model
            if self.model is None:
                raise ModelError("Keras callbacks need a model, and the ModelSpec has none.")
            # Callbacks ask the built metrics whether more is better.
            if program.uses_compiled_loss(training=True):
                with models.building(factory):
                    batch = tf.nest.map_structure(_zeros, models.symbolic(built.batch))
                    keras_compat.build(self.model, *batch)
        if getattr(self.model, "optimizer", None) is None:
            self.model.optimizer = program.optimizer
        self._own = variables.Variables(program)
        self._trainable = variables.trainable(self._own)

    def load(self, state: State, rates: dict[str, Any]) -> None:
        own = self._own
        for group in ("model", "state", "optimizer"):
            for variable, value in (
                ()
                if own.differs(group, state.groups[group])
                else own.matched(group, state.groups[group])
            ):
                variable.assign(value)
        for name, variable in self._rate_variables().items():
            variable.assign(rates[name])
        self._loaded, self._rates = state, self.rates()

    def rates(self) -> dict[str, float]:
        return {name: float(variable.numpy()) for name, variable in self._rate_variables().items()}

    def changes(self) -> tuple[State | None, dict[str, float]]:
        """The weights, if any is not as it was loaded, and the learning rates that are not."""
        variables.check_same_trainable(self._own, self._trainable)
        old = self._loaded.groups
        now = {
            group: dict(
                zip(
                    old[group],
                    (np.asarray(each) for each in self._own.groups[group].values()),
                    strict=True,
                )
            )
            for group in ("model", "state")
        }
        is_same = all(
            np.array_equal(each, old[group][name], equal_nan=True)
            for group in now
            for name, each in now[group].items()
        )
        rates = {name: rate for name, rate in self.rates().items() if rate != self._rates[name]}
        return None if is_same else dataclasses.replace(self._loaded, groups=now), rates

    def _rate_variables(self) -> dict[str, Any]:
        found = {name: variables.rate_variable(each) for name, each in self._own.rates.items()}
        return {name: each for name, each in found.items() if each is not None}


def _zeros(spec: Any) -> Any:
    if spec is None:
        return None
    zeros = tf.zeros([size or 1 for size in spec.shape], spec.dtype)
    if spec.ragged:
        return tf.RaggedTensor.from_tensor(zeros)
    return tf.sparse.from_dense(zeros) if spec.sparse else zeros
