"""`ShardedStorage`: a variable of which each replica holds a stretch of the values."""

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
    """The keeper of a Keras variable that still has its whole shape. `copies` gives its shards.

    Args:
        initial: Gives a replica's first values. By default they are cut from the variable's own.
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
        self.was_set = self._is_captured = False
        self._fetched: Array | None = None
        self._fetch: Callable[[], Array] | None = None
        self._lent: tf.Variable | None = None
        self.shards = []
        for index, device in enumerate(replicas.devices):
            replica = replicas.first + index
            with tf.init_scope(), tf.device(device):
                own = initial(replica) if initial else self._cut(variable.numpy(), replica)
            self.shards.append(variable_compat.like(variable, own, device))
        stored = variable_compat.mirrored(replicas.strategy, self.shards)
        variable_compat.hand_over(variable, self, layout.shape, stored)

    def refusal(self) -> ModelError:
        return ModelError(
            f"{self.variable.path!r} is spread over the workers, so neither model_fn nor a step "
            f"can use it whole. {self._fix}"
        )

    def whole(self) -> tf.Variable:
        if self._fetch is None:
            raise self.refusal()
        self._is_captured |= tf.inside_function()
        return self._lent if self._fetched is not None else self._refill(self._fetch)

    def _refill(self, fetch: Callable[[], Array]) -> tf.Variable:
        with tf.init_scope():
            self._fetched = fetch()
            if self._lent is None:
                self._lent = variable_compat.like(self.variable, self._fetched, "CPU:0")
            else:
                self._lent.assign(self._fetched)
        return self._lent

    def assign(self, value: StateValue | Tensor) -> None:
        """Only this worker's shards of it are read."""
        if self._fetch or tf.inside_function():
            self.whole().assign(value)
            return
        for index, shard in enumerate(self.shards):
            shard.assign(self._cut(value, self.replicas.first + index))
        self.was_set = True

    @contextlib.contextmanager
    def lent(
        self, fetch: Callable[[], Array], on_change: Callable[[Array], None]
    ) -> Iterator[None]:
        """Between runs, users' code gets a whole copy if it asks. The shards stay as they are."""
        self._fetch = fetch
        try:
            if self._is_captured:  # A compiled function has the copy, and doesn't ask again.
                self._refill(fetch)
            yield
            if self._fetched is not None:
                value = np.asarray(self._lent)
                if not np.array_equal(arrays.as_bytes(value), arrays.as_bytes(self._fetched)):
                    on_change(value)
        finally:
            self._fetch = self._fetched = None
            self._lent = self._lent if self._is_captured else None

    @property
    def is_lent(self) -> bool:
        return self._fetch is not None

    def _cut(self, value: StateValue | Tensor, replica: int) -> Array:
        span = self.layout.span(replica)
        dtype = copies.backing(self.variable).dtype
        own = arrays.flat(value, span.start, span.stop).reshape(self.layout.shape_of(replica))
        return np.array(own, dtype.as_numpy_dtype)


def of(variable: Variable) -> ShardedStorage | None:
    keeper = variable_compat.storage_of(variable)
    return keeper if isinstance(keeper, ShardedStorage) else None
