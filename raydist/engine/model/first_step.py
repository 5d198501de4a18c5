"""Makes the variables that Keras would make in a model's first step, and changes none."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat, tf_compat, trace_compat
from raydist.engine.model import reachable
from raydist.engine.model.resolved import as_python
from raydist.engine.types import Function, KerasModel, Nest, Optimizer, Tensor, Variable

# No script is likely to use this seed, so ops that have it share no state with the script's.
_SEED = 2**31 - 2


def build(model: KerasModel, step: Function, element: Nest) -> tuple[bool, list[Tensor]]:
    """Makes the variables that Keras would make in a model's first `step`, and changes none.

    Returns whether the step draws from Keras's global seed generator, and the resource handles that
    its graph uses.
    """
    generator = keras_compat.existing_seed_generator()
    reached = reachable.find({"model": model, "seed_generator": generator})
    applied: dict[Optimizer, list[Variable]] = {}
    graphs: list[tf.Graph] = []

    def apply(
        optimizer: Optimizer, _: Function, grads: object, trainable_variables: Sequence[Any] = ()
    ) -> None:
        applied.setdefault(optimizer, list(trainable_variables or ()))

    def run(element: Nest) -> None:
        as_python(step, eager=model.run_eagerly)(element)

    def run_once(element: Nest) -> None:
        # TensorFlow traces a function again if that has made variables, which takes as long.
        if not graphs:
            graphs.append(tf.compat.v1.get_default_graph())
            run(element)

    with (
        keras_compat.patched_methods(list(reached.optimizers.values()), "apply", apply),
        keras_compat.recording_draws() as drawn,
        trace_compat.tracing_anew(),
        trace_compat.as_plain_variables(),
    ):
        if model.run_eagerly:
            # The caller's `tf.random` must not advance, unless a layer is built from it here.
            is_built = all(layer.built for layer in keras_compat.all_layers(model))
            with (
                _undoing_step(reached),
                tf_compat.seeded(_SEED) if is_built else contextlib.nullcontext(),
            ):
                run(element)
        else:
            tf.function(run_once, autograph=False).get_concrete_function(element)
    for optimizer, weights in applied.items():
        if weights and not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(weights)
    handles = [x for graph in graphs for x in graph.external_captures if x.dtype == tf.resource]
    return keras_compat.existing_seed_generator() in drawn, handles


@contextlib.contextmanager
def _undoing_step(reached: reachable.Reached) -> Iterator[None]:
    """Undoes an eager step's changes to variables and integer attributes.

    The attributes of a layer that is built meanwhile keep their new values.
    """
    settled = {path for path, owner in reached.owners.items() if not keras_compat.will_build(owner)}
    counters: reachable.PlainAttributes = {
        key: value
        for key, value in reached.attributes().items()
        if type(value) is int and key.rpartition("/")[0] in settled
    }
    with contextlib.ExitStack() as stack:

        def create(create_next: Function, **options: Any) -> tf.Variable:
            variable = create_next(**options)
            stack.enter_context(copies.restoring([variable]))
            return variable

        stack.enter_context(copies.restoring(reached.all_variables()))
        with tf.variable_creator_scope(create):
            yield
    for key, value in reachable.changed(reached.attributes(), counters).items():
        reached.assign(key, value)
