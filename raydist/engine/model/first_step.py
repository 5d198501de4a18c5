"""Makes the variables that Keras would make in a model's first step, and changes none."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.model import inlining, reachable
from raydist.engine.model.resolved import as_python
from raydist.engine.types import Function, KerasModel, Nest, Optimizer, Tensor, Variable


def build(model: KerasModel, step: Function, element: Nest) -> bool:
    """Tries `step` on one batch. Returns whether it draws from Keras's global seed generator."""
    reached, thread = reachable.find({"model": model}), threading.get_ident()
    existing = [v for v in reached.all_variables() if keras_compat.stored(v) is not None]
    applied: dict[Optimizer, list[Variable]] = {}

    def apply(
        optimizer: Optimizer, _: Function, grads: object, trainable_variables: Sequence[Any] = ()
    ) -> None:
        applied.setdefault(optimizer, list(trainable_variables or ()))

    def is_active() -> bool:
        return threading.get_ident() == thread

    def gradient(compute: Function, target: Nest, sources: Nest) -> Nest:
        return tf.nest.map_structure(_ones_like, sources) if is_active() else compute()

    def run(element: Nest) -> None:
        as_python(step, eager=model.run_eagerly)(element)

    counters = {key: value for key, value in reached.attributes().items() if type(value) is int}
    # Keras's scope keeps its own variables from changing, and makes the new ones as it ends.
    unguarded = [v for v in existing if isinstance(v, tf.Variable)]
    with (
        copies.restoring(unguarded) if model.run_eagerly else contextlib.nullcontext(),
        keras.StatelessScope(collect_losses=True) as scope,
        keras.SymbolicScope(),
        copies.alone(existing, 0),
        keras_compat.patched_methods(list(reached.optimizers.values()), "apply", apply),
        tf_compat.patched_gradients(gradient, lambda original, *a, **k: original(*a, **k)),
        inlining.inlined(is_active),
    ):
        if model.run_eagerly:
            run(element)
            reached.set_attributes(counters)
        else:
            tf.function(run, autograph=False).get_concrete_function(element)
        generator = keras_compat.existing_seed_generator()
        draws = generator is not None and scope.get_current_value(generator.state) is not None
    for optimizer, weights in applied.items():
        if weights and not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(weights)
    return draws


def _ones_like(source: Any) -> Tensor:
    is_variable = isinstance(source, keras.Variable | tf.Variable)
    return tf.ones(source.shape, source.dtype) if is_variable else tf.ones_like(source)
