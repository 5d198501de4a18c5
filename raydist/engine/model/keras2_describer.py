"""Describes the layers, losses and optimizers of Keras 2 as settings."""

import contextlib
from typing import Any

from raydist.engine.compat import keras2_compat, keras_compat
from raydist.engine.compat.keras2_compat import Keras2Object, is_a
from raydist.engine.describer import KerasDescriber
from raydist.recipe import code


class Keras2Describer(KerasDescriber):
    """Describes Keras 2's objects as `KerasDescriber` does those of Keras 3."""

    def add_attributes(self, path: str, value: Any) -> None:
        if is_a(value, "Metric"):
            return  # It changes no weight.
        super().add_attributes(path, value)
        if is_a(value, "Layer"):
            self._add_keras2_layer(path, value)
        elif is_a(value, "Optimizer"):
            self._add_keras2_optimizer(path, keras2_compat.inner_optimizer(value))
        elif is_a(value, "Loss") and (function := keras_compat.wrapped_function(value)):
            self.add(f"{path}.fn", function)

    def _add_keras2_optimizer(self, path: str, optimizer: Keras2Object) -> None:
        rate = keras2_compat.learning_rate_source(optimizer)
        if callable(rate):
            self.add(f"{path}.learning_rate", rate, is_argument=True)
        # Whether XLA compiles the update depends on the devices that this process sees.
        self.settings.pop(f"{path}.jit_compile", None)
        # A legacy optimizer keeps its arguments in variables, whose values only its config shows.
        for name, argument in optimizer.get_config().items():
            if name not in ("name", "learning_rate", "jit_compile"):
                self.add(f"{path}.{name}", argument, is_argument=True)

    def _add_keras2_layer(self, path: str, layer: Keras2Object) -> None:
        if layer.dtype_policy.name != "float32":
            self.settings[f"{path}.dtype"] = layer.dtype_policy.name
        if hasattr(layer, "get_vocabulary"):
            with contextlib.suppress(Exception):  # It may have none yet.
                name = f"the vocabulary of {path}"
                self.add_digest(name, layer, lambda: list(map(str, layer.get_vocabulary())))
        for at, child in enumerate(keras2_compat.child_layers(layer)):
            self.add(f"{path}.layers[{at}]", child)
        if calls := keras2_compat.wiring(layer):
            described = Keras2Describer().describe({"": calls})
            version = keras2_compat.library().__version__
            self.settings[f"the wiring of {path}"] = code.digest(described, version)
