"""Decides which of an optimizer's slots are sharded, and shards them.

Making a large slot is put off until that is known, so that a sharded one is never whole.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint import arrays
from raydist.checkpoint.arrays import StateValue
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat, optimizer_compat, variable_compat
from raydist.engine.sharding import initial
from raydist.engine.sharding.layout import ShardLayout
from raydist.engine.sharding.variable import ShardedStorage
from raydist.engine.types import Tensor, Variable

# A smaller slot isn't worth making twice.
_LEAST_DEFERRED = 1 << 14


class Deferred:
    """Stores a slot that starts from a constant, and takes no memory until the slot is used.

    So a slot that is to be sharded is never whole.
    """

    def __init__(
        self, slot: keras.Variable, shape: Sequence[int], initializer: object, replicas: Replicas
    ) -> None:
        self._slot = slot
        self._initializer = initializer
        self._replicas = replicas
        self._made: tf.Variable | None = None
        variable_compat.hand_over(slot, self, shape, keras_compat.stored(slot))

    @property
    def is_made(self) -> bool:
        return self._made is not None

    def constant(self, shape: Sequence[int]) -> Tensor:
        """Returns the slot's initial value in this shape."""
        return keras.initializers.get(self._initializer)(shape, self._slot.dtype)

    def whole(self) -> tf.Variable:
        """Returns the whole slot, which it allocates on first use."""
        if self._made is None:
            made = []
            for device in self._replicas.devices:
                with tf.init_scope(), tf.device(device):
                    value = self.constant(self._slot.shape)
                made.append(variable_compat.like(self._slot, value, device))
            self._made = variable_compat.mirrored(self._replicas.strategy, made)
        return self._made

    def assign(self, value: StateValue | Tensor) -> None:
        self.whole().assign(np.asarray(value) if isinstance(value, arrays.LazyArray) else value)


def deferring(replicas: Replicas) -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which optimizers' new slots are deferred, if they are large.

    Each must go through `settle` or `shard_slot` later.
    """

    def add_variable(
        original: Callable[..., keras.Variable],
        optimizer: object,
        shape: Sequence[int],
        initializer: object = "zeros",
        *args: object,
        **options: object,
    ) -> keras.Variable:
        resolved = keras.initializers.get(initializer)
        is_plain = options.get("aggregation", "none") == "none" and len(args) < 2
        if not (initial.is_constant(resolved) and is_plain) or math.prod(shape) < _LEAST_DEFERRED:
            return original(optimizer, shape, initializer, *args, **options)
        with keras_compat.no_stateless_scope():
            slot = original(optimizer, (0,), "zeros", *args, **options)
        Deferred(slot, shape, resolved, replicas)
        return slot

    if replicas.count == 1 or replicas.comm.fixed_shapes:
        return contextlib.nullcontext()
    return optimizer_compat.patched_new_slots(add_variable)


def fill_in(variables: Iterable[Variable], replicas: Replicas) -> None:
    """Gives their whole shape to the variables that came from the driver with no rows.

    They read as zeros until the driver sends their values.
    """
    for each in variables:
        is_keras = isinstance(each, keras.Variable) and not variable_compat.storage_of(each)
        if is_keras and each.value.shape != each.shape:
            Deferred(each, each.shape, "zeros", replicas)
            if replicas.count == 1:
                settle(each)


def is_untouched(slot: Variable) -> bool:
    """Returns whether a slot is known to hold the constant that it began with."""
    owner = variable_compat.storage_of(slot)
    return isinstance(owner, Deferred) and not owner.is_made


def settle(slot: Variable) -> None:
    """Makes a deferred slot an ordinary one."""
    owner = variable_compat.storage_of(slot)
    if isinstance(owner, Deferred):
        variable_compat.take_back(slot, owner.whole())


def shard_slot(slot: keras.Variable, cut: ShardLayout, replicas: Replicas, fix: str) -> None:
    """Shards a slot. If it is still deferred, only this worker's shards are ever allocated."""
    owner = variable_compat.storage_of(slot)
    if isinstance(owner, Deferred) and not owner.is_made:
        ShardedStorage(slot, cut, replicas, fix, lambda at: owner.constant(cut.shape_of(at)))
    else:
        ShardedStorage(slot, cut, replicas, fix)
