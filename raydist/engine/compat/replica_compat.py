"""The patches that last while a step runs on each replica's own rows, with no partitioner."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager

import keras
import tensorflow as tf
from keras.src.losses import loss as loss_module
from tensorflow.python.eager.polymorphic_function import polymorphic_function
from tensorflow.python.framework import random_seed
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops_v2

from raydist.engine.compat.patching import patched
from raydist.engine.types import Function

_STATELESS = ("random_uniform", "random_uniform_int", "random_normal", "truncated_normal")
_STATEFUL = (
    *("random_uniform", "random_uniform_int", "random_standard_normal", "truncated_normal"),
    *("random_gamma", "random_poisson_v2", "random_shuffle", "multinomial"),
)
apply_mask = loss_module.apply_mask


@contextlib.contextmanager
def patched_losses(
    call: Function, reduce: Function, scale: Function, unscale: Function
) -> Iterator[None]:
    """Keras reduces a loss over the rows that it is given, and divides it by the replica count."""
    with (
        patched(keras.losses.Loss, "__call__", call),
        patched(loss_module, "reduce_weighted_values", reduce),
        patched(loss_module, "scale_loss_for_distribution", scale),
        patched(loss_module, "unscale_loss_for_distribution", unscale),
    ):
        yield


@contextlib.contextmanager
def patched_layers(moments: Function, add_loss: Function, look_up: Function) -> Iterator[None]:
    """The first two take a replica's rows for the whole batch. An embedding reads its whole table."""
    with (
        patched(keras.layers.BatchNormalization, "_moments", moments),
        patched(keras.Layer, "add_loss", add_loss),
        patched(keras.layers.Embedding, "call", look_up),
    ):
        yield


@contextlib.contextmanager
def patched_draws(shaped: Function, categorical: Function, stateful: Function) -> Iterator[None]:
    """`shaped` gets the stateless random ops whose first argument is the shape of the draw."""
    with contextlib.ExitStack() as stack:
        for owner, form, names, wrapper in (
            (gen_stateless_random_ops_v2, "stateless_{}_v2", _STATELESS, shaped),
            (tf.random, "stateless_{}", ("gamma", "binomial"), shaped),
            (tf.random, "stateless_{}", ["categorical"], categorical),
            (gen_random_ops, "{}", _STATEFUL, stateful),
        ):
            for name in names:
                stack.enter_context(patched(owner, form.format(name), wrapper))
        yield


def patched_function_calls(call: Function) -> AbstractContextManager[None]:
    """A `tf.function` keeps its first trace, with whatever that captured."""
    return patched(polymorphic_function.Function, "__call__", call)


def patched_replica_context(method: str, wrapper: Function) -> AbstractContextManager[None]:
    """Layers call the context's `all_reduce` and `merge_call` themselves, with no hook."""
    return patched(tf.distribute.get_replica_context(), method, wrapper)


def seeded_on_first_draw(seed: int) -> AbstractContextManager[None]:
    """To seed `tf.random` drops TensorFlow's cached kernels, so a step that draws nothing is spared it."""
    pending = [seed]

    def get_seed(original: Function, op_seed: int | None) -> object:
        if pending:
            tf.random.set_seed(pending.pop())
        return original(op_seed)

    return patched(random_seed, "get_seed", get_seed, this_thread=True)
