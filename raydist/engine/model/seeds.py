"""Random state that is derived anew for each step, so that no checkpoint has to hold it."""

from contextlib import AbstractContextManager

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.communicator import current
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.model.resolved import ResolvedSpec, unique
from raydist.engine.types import Graph, Tensor

_STATEFUL = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


def unsaved_noise(graph: Graph) -> list[str]:
    """A warning if a traced step draws from TensorFlow's stateful generators."""
    used = {node.op for node in tf_compat.op_nodes(graph) if node.op.startswith(_STATEFUL)}
    return [
        f"the model draws from tf.random ({op}), whose state no checkpoint holds, so a resumed job "
        "draws other numbers. Use keras.random, with a keras.random.SeedGenerator"
        for op in sorted(used - {"RandomGammaGrad", "RandomIndexShuffle"})[:1]
    ]


class Seeds:
    """The seed generators of a model's layers, and the global one behind `seed=None`.

    Make it in the strategy's scope.
    """

    def __init__(self, resolved: ResolvedSpec, seed: int) -> None:
        self._seed, self._are_derived = seed, not resolved.follows_keras
        self.generator = keras_compat.global_seed_generator()
        found = [g for layer in resolved.layers for g in keras_compat.own_seed_generators(layer)]
        found += [g for g in resolved.state.values() if isinstance(g, keras.random.SeedGenerator)]
        self.states = unique(generator.state for generator in [self.generator, *found])
        # Layers given the same seed must still draw alike, as when they flip an image and its mask.
        self._initial = [copies.of(state, 0).numpy() for state in self.states]

    def seeded(self, step: Tensor, microbatch: Tensor) -> AbstractContextManager[None]:
        """In here the current replica draws the noise of one micro-batch of one step."""
        if not self._are_derived:
            return keras_compat.using_global_seed_generator(self.generator)
        replica = tf.cast(current.id, tf.int64)
        # Keras cuts a state down to 31 bits, so each word is hashed instead of counted up.
        key = tf.stack([step, tf.cast(microbatch, tf.int64) * 2**32 + replica])
        drawn = tf.random.stateless_uniform([2], key, 0, 2**62, dtype=tf.int64)
        for state, initial in zip(self.states, self._initial, strict=True):
            value = drawn + tf.constant([initial[0], initial[1] + (self._seed << 12)], tf.int64)
            copies.of(state).assign(tf.cast(value, state.dtype))
        return keras_compat.using_global_seed_generator(self.generator)
