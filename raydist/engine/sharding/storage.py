"""Stores a variable of which each replica has only a slice of the values."""

import contextlib
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint import arrays
from raydist.checkpoint.arrays import StateValue
from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import variable_compat
from raydist.engine.sharding.layout import ShardLayout
from raydist.engine.types import Array, Tensor, Variable
from raydist.errors import ModelError


class ShardedStorage:
    """Stores this worker's shards of a Keras variable, which keeps its name and whole shape.

    `copies.of` returns a replica's shard.

    Args:
        initial: Returns a replica's first values. By default they are a slice of the variable's.
        fix: What to tell a user whose step needs it whole.

    Attributes:
        was_set: Whether it has been assigned to from outside a step.
    """

    def __init__(
        self,
        variable: keras.Variable,
        layout: ShardLayout,
        replicas: Replicas,
        fix: str,
        initial: Callable[[int], Tensor] | None = None,
    ) -> None:
        self.variable = variable
        self.layout = layout
        self.replicas = replicas
        self._fix = fix
        self.was_set = False
        self._is_captured = False
        self._fetched: Array | None = None
        self._fetch: Callable[[], Array] | None = None
        self._whole_copy: tf.Variable | None = None
        self.shards = []
        for index, device in enumerate(replicas.devices):
            replica = replicas.first + index
            with tf.init_scope(), tf.device(device):
                own = initial(replica) if initial else self._shard_of(variable.numpy(), replica)
            self.shards.append(variable_compat.like(variable, own, device))
        stored = variable_compat.mirrored(replicas.strategy, self.shards)
        variable_compat.attach_storage(variable, self, layout.shape, stored)

    def refusal(self) -> ModelError:
        """Returns the error for code that needs the whole variable and can't have it."""
        return ModelError(
            f"{self.variable.path!r} is spread over the workers, so neither model_fn nor a step "
            f"can use it whole. {self._fix}"
        )

    def whole(self) -> tf.Variable:
        """Returns a whole copy, which it fetches on first use. It raises where none is allowed."""
        if self._fetch is None:
            raise self.refusal()
        self._is_captured |= tf.inside_function()
        return self._whole_copy if self._fetched is not None else self._refill(self._fetch)

    def _refill(self, fetch: Callable[[], Array]) -> tf.Variable:
        with tf.init_scope():
            self._fetched = fetch()
            if self._whole_copy is None:
                self._whole_copy = variable_compat.like(self.variable, self._fetched, "CPU:0")
            else:
                self._whole_copy.assign(self._fetched)
        return self._whole_copy

    def assign(self, value: StateValue | Tensor) -> None:
        """Assigns a whole value, of which it reads only this worker's shards.

        While a whole copy is allowed, the value goes to that copy instead.
        """
        if self._fetch or tf.inside_function():
            self.whole().assign(value)
            return
        for index, shard in enumerate(self.shards):
            shard.assign(self._shard_of(value, self.replicas.first + index))
        self.was_set = True

    @contextlib.contextmanager
    def allowing_whole_copy(
        self, fetch: Callable[[], Array], on_change: Callable[[Array], None]
    ) -> Iterator[None]:
        """Lets users' code read and write a whole copy of the variable, between runs.

        `fetch` is called only if the code asks for the value, and `on_change` gets the new value if
        the code has changed it. The shards stay as they are.
        """
        self._fetch = fetch
        try:
            if self._is_captured:  # A compiled function has the copy, and doesn't ask again.
                self._refill(fetch)
            yield
            if self._fetched is not None:
                value = np.asarray(self._whole_copy)
                if not np.array_equal(arrays.as_bytes(value), arrays.as_bytes(self._fetched)):
                    on_change(value)
        finally:
            self._fetch = None
            self._fetched = None
            if not self._is_captured:
                self._whole_copy = None

    @property
    def allows_whole_copy(self) -> bool:
        """Returns whether users' code may have a whole copy now."""
        return self._fetch is not None

    def _shard_of(self, value: StateValue | Tensor, replica: int) -> Array:
        """Returns a replica's shard of a whole value."""
        span = self.layout.span(replica)
        dtype = copies.backing(self.variable).dtype
        own = arrays.flat(value, span.start, span.stop).reshape(self.layout.shape_of(replica))
        return np.array(own, dtype.as_numpy_dtype)


def of(variable: Variable) -> ShardedStorage | None:
    """Returns a variable's sharded storage, or `None` if it is not sharded."""
    found = variable_compat.storage_of(variable)
    return found if isinstance(found, ShardedStorage) else None
