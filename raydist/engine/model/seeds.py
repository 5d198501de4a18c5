"""Random state, derived anew for each step so that no checkpoint has to hold it."""

from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.model import variables
from raydist.engine.model.resolved import ResolvedSpec

_STATEFUL = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


def unsaved_noise(graph: Any) -> list[str]:
    """A warning if a traced step draws from TensorFlow's stateful generators."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(each.node_def for each in definition.library.function)]
    used = {node.op for nodes in bodies for node in nodes if node.op.startswith(_STATEFUL)}
    return [
        f"the model draws from tf.random ({op}), whose state no checkpoint holds, so a resumed job "
        "draws other numbers. Use keras.random, with a keras.random.SeedGenerator"
        for op in sorted(used - {"RandomGammaGrad", "RandomIndexShuffle"})[:1]
    ]


class Seeds:
    """The seed generators of a model's layers, and the global one behind `seed=None`.

    Make it in the strategy's scope.
    """

    def __init__(self, program: ResolvedSpec, replicas: Replicas, seed: int) -> None:
        self._replicas = replicas
        self._seed = seed
        self.generator = keras_compat.global_seed_generator()
        generators = [
            generator
            for layer in program.layers
            for generator in keras_compat.own_seed_generators(layer)
        ]
        generators += [
            each for each in program.state.values() if isinstance(each, keras.random.SeedGenerator)
        ]
        self.states = variables.unique(each.state for each in [self.generator, *generators])
        # Layers given the same seed must still draw alike, as when they flip an image and its mask.
        self._own = [replicas.copy(state, 0).numpy() for state in self.states]

    def reset(self, index: int, step: Any, part: Any) -> None:
        """Gives local replica `index` its state for one part of one step."""
        replica = tf.cast(self._replicas.id, tf.int64)
        # Keras cuts a state down to 31 bits, so each word is hashed instead of counted up.
        key = tf.stack([step, tf.cast(part, tf.int64) * 2**32 + replica])
        drawn = tf.random.stateless_uniform([2], key, 0, 2**62, dtype=tf.int64)
        for state, own in zip(self.states, self._own, strict=True):
            value = drawn + tf.constant([own[0], own[1] + (self._seed << 12)], tf.int64)
            self._replicas.copy(state, index).assign(tf.cast(value, state.dtype))
