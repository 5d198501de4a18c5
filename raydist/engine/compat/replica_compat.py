"""Holds the patches for steps that aren't partitioned: those on each replica, and eager ones."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import keras
import tensorflow as tf
from keras.src.losses import loss as loss_module
from tensorflow.python.framework import op_callbacks, random_seed
from tensorflow.python.ops import gen_stateless_random_ops_v2

from raydist.engine.compat.patching import patched
from raydist.engine.types import Function

# The stateless random functions whose first argument is the shape to draw.
_SHAPED_DRAWS = (
    (gen_stateless_random_ops_v2, "stateless_random_uniform_v2"),
    (gen_stateless_random_ops_v2, "stateless_random_uniform_int_v2"),
    (gen_stateless_random_ops_v2, "stateless_random_normal_v2"),
    (gen_stateless_random_ops_v2, "stateless_truncated_normal_v2"),
    (tf.random, "stateless_gamma"),
    (tf.random, "stateless_binomial"),
)
# The stateful random ops, and the name that a warning gives each.
_STATEFUL_DRAWS = {
    "RandomUniform": "random_uniform",
    "RandomUniformInt": "random_uniform_int",
    "RandomStandardNormal": "random_standard_normal",
    "TruncatedNormal": "truncated_normal",
    "RandomGamma": "random_gamma",
    "RandomPoissonV2": "random_poisson_v2",
    "RandomShuffle": "random_shuffle",
    "Multinomial": "multinomial",
}


@contextlib.contextmanager
def patched_losses(
    call: Function, reduce: Function, scale: Function, unscale: Function
) -> Iterator[None]:
    """Wraps Keras's losses, which reduce over a replica's rows and divide by the replica count."""
    with (
        patched(keras.losses.Loss, "__call__", call),
        patched(loss_module, "reduce_weighted_values", reduce),
        patched(loss_module, "scale_loss_for_distribution", scale),
        patched(loss_module, "unscale_loss_for_distribution", unscale),
    ):
        yield


@contextlib.contextmanager
def patched_layers(moments: Function, add_loss: Function) -> Iterator[None]:
    """Wraps batch norm's statistics and `add_loss`, which see only a replica's rows."""
    with (
        patched(keras.layers.BatchNormalization, "_moments", moments),
        patched(keras.Layer, "add_loss", add_loss),
    ):
        yield


@contextlib.contextmanager
def patched_draws(shaped: Function, categorical: Function, on_stateful: Function) -> Iterator[None]:
    """Wraps stateless random functions, and calls `on_stateful(name)` after each stateful op."""

    def on_op(op_type: str | bytes, *_: object, **__: object) -> None:
        # An eager op that misses TensorFlow's fast path gives its type as bytes.
        if name := _STATEFUL_DRAWS.get(tf.compat.as_str(op_type)):
            on_stateful(name)

    wrapped = [(owner, name, shaped) for owner, name in _SHAPED_DRAWS]
    wrapped.append((tf.random, "stateless_categorical", categorical))
    with contextlib.ExitStack() as stack:
        for owner, name, wrapper in wrapped:
            stack.enter_context(patched(owner, name, wrapper))
        # The threads that a strategy starts for its replicas inherit this callback.
        op_callbacks.add_op_callback(on_op)
        stack.callback(op_callbacks.remove_op_callback, on_op)
        yield


def patched_replica_context(method: str, wrapper: Function) -> AbstractContextManager[None]:
    """Wraps the current replica context's `all_reduce` or `merge_call`, which have no hook."""
    return patched(tf.distribute.get_replica_context(), method, wrapper)


def seeded_on_first_draw(seed: int) -> AbstractContextManager[None]:
    """Seeds `tf.random` when the block first draws from it.

    Seeding drops TensorFlow's cached kernels, so a step that draws nothing is spared it.
    """
    pending = [seed]

    def get_seed(original: Function, op_seed: int | None) -> object:
        if pending:
            tf.random.set_seed(pending.pop())
        return original(op_seed)

    return patched(random_seed, "get_seed", get_seed, this_thread=True)
