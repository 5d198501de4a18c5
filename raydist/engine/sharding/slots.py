"""Decides which of an optimizer's slots are sharded, and shards them.

Making a large slot is put off until that is known, so that a sharded one is never whole.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Sequence

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint import arrays
from raydist.checkpoint.arrays import StateValue
from raydist.engine.comm import copies, gradients
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat, optimizer_compat, variable_compat
from raydist.engine.sharding import initializers, inspection, layout, storage
from raydist.engine.sharding.inspection import WeightUpdate
from raydist.engine.sharding.layout import ShardLayout
from raydist.engine.sharding.optimizer import ShardedOptimizer
from raydist.engine.sharding.storage import ShardedStorage
from raydist.engine.types import Optimizer, Tensor, Variable
from raydist.errors import ConfigError, ModelError

# A smaller slot isn't worth making twice.
_LEAST_DEFERRED = 1 << 14


class DeferredSlot:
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
        variable_compat.attach_storage(slot, self, shape, keras_compat.stored(slot))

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

    Each must go through `materialize` or `shard_slot` later.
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
        if (
            not (initializers.is_constant(resolved) and is_plain)
            or math.prod(shape) < _LEAST_DEFERRED
        ):
            return original(optimizer, shape, initializer, *args, **options)
        with keras_compat.no_stateless_scope():
            slot = original(optimizer, (0,), "zeros", *args, **options)
        DeferredSlot(slot, shape, resolved, replicas)
        return slot

    if replicas.count == 1 or replicas.comm.fixed_shapes:
        return contextlib.nullcontext()
    return optimizer_compat.patched_new_slots(add_variable)


def defer_missing(variables: Iterable[Variable], replicas: Replicas) -> None:
    """Gives their whole shape to the variables that came from the driver with no rows.

    They read as zeros until the driver sends their values.
    """
    for each in variables:
        is_keras = isinstance(each, keras.Variable) and not variable_compat.storage_of(each)
        if is_keras and each.value.shape != each.shape:
            DeferredSlot(each, each.shape, "zeros", replicas)
            if replicas.count == 1:
                materialize(each)


def is_untouched(slot: Variable) -> bool:
    """Returns whether a slot is known to hold the constant that it began with."""
    owner = variable_compat.storage_of(slot)
    return isinstance(owner, DeferredSlot) and not owner.is_made


def materialize(slot: Variable) -> None:
    """Makes a deferred slot an ordinary one."""
    owner = variable_compat.storage_of(slot)
    if isinstance(owner, DeferredSlot):
        variable_compat.detach_storage(slot, owner.whole())


def shard_slot(slot: keras.Variable, cut: ShardLayout, replicas: Replicas, fix: str) -> None:
    """Shards a slot. If it is still deferred, only this worker's shards are ever allocated."""
    owner = variable_compat.storage_of(slot)
    if isinstance(owner, DeferredSlot) and not owner.is_made:
        ShardedStorage(slot, cut, replicas, fix, lambda at: owner.constant(cut.shape_of(at)))
    else:
        ShardedStorage(slot, cut, replicas, fix)


# With less state than this, a second exchange in each step costs more than a shorter update saves.
LEAST_BYTES = 4 << 20
_WHOLE_OPTIMIZER = "Use Config(shard_optimizer=False)."
_WHOLE_TABLE = "Use keras.layers.Embedding."


def is_large(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer has enough state for sharding to pay."""
    return _bytes(optimizer.variables) >= LEAST_BYTES


def shard(
    optimizer: Optimizer, replicas: Replicas, wanted: bool | None, sparse: Collection[int]
) -> ShardedOptimizer | None:
    """Shards an optimizer's slots, and returns its wrapper, or `None` if nothing is sharded.

    The slots of a sharded table are always split as its rows are.

    Args:
        wanted: Whether to shard the other weights' slots, or `None` for where that pays.
        sparse: The ids of the weights with sparse gradients, which would have to be gathered whole.
    """
    tables = [each for each in optimizer_compat.weights_of(optimizer) if storage.of(each)]
    if not (tables or wanted or (wanted is None and is_large(optimizer))):
        return None
    try:
        updates = inspection.updates(optimizer)
    except inspection.NotShardableError as error:
        cause = f"the optimizer {optimizer.name!r} may need all variables at once: {error}."
        if tables:
            raise ModelError(
                f"ShardedEmbedding can't be trained, since {cause} {_WHOLE_TABLE}"
            ) from None
        if wanted:
            raise ConfigError(
                f"shard_optimizer can't be honoured, since {cause} Leave it out."
            ) from None
        return None
    others = [each for each in updates if _can_shard(each) and not storage.of(each.weight)]
    if not wanted:
        others = [each for each in others if id(each.weight) not in sparse and each.slots]
        pays = _bytes([slot for each in others for slot in each.slots]) >= LEAST_BYTES
        if wanted is not None or not pays:
            others = []
    buckets = _buckets(others, replicas)
    layouts = {id(weight): cut for bucket in buckets for weight, cut in bucket}
    for update in updates:
        table = storage.of(update.weight)
        if table and not update.is_elementwise:
            raise ModelError(
                f"The optimizer {optimizer.name!r} needs all rows of {update.weight.path!r} at once, "
                f"as for a norm. Use one like Adam or Adagrad for a ShardedEmbedding."
            )
        cut = table.layout if table else layouts.get(id(update.weight))
        if cut:
            for slot in update.slots:
                fix = _WHOLE_TABLE if table else _WHOLE_OPTIMIZER
                shard_slot(slot, cut.for_slot(tuple(slot.shape)), replicas, fix)
    return ShardedOptimizer(optimizer, replicas, buckets) if buckets or tables else None


def _can_shard(update: WeightUpdate) -> bool:
    """Returns whether a weight is a mirrored array of floats, whose slots can be split."""
    weight = update.weight
    is_mirrored = copies.is_distributed(weight) and not copies.is_local(weight)
    is_real = copies.backing(weight).dtype.is_floating
    return is_mirrored and is_real and len(weight.shape) > 0 and math.prod(weight.shape) > 0


def _buckets(
    updates: Sequence[WeightUpdate], replicas: Replicas
) -> list[list[tuple[Variable, ShardLayout]]]:
    """Lays out the weights' shards, and groups the weights into buckets that travel together.

    In each bucket, the values of one replica come before those of the next.
    """
    cut = [each.weight for each in updates if each.is_elementwise]
    whole = [each.weight for each in updates if not each.is_elementwise]
    found = []
    for bucket in _grouped(cut, replicas.comm.bucket_bytes):
        layouts = layout.evenly([tuple(each.shape) for each in bucket], replicas.count)
        found.append(list(zip(bucket, layouts, strict=True)))
    layouts = layout.whole([tuple(each.shape) for each in whole], replicas.count)
    by_id = dict(zip(map(id, whole), layouts, strict=True))
    # These buckets are larger, so that several replicas send their weights at the same time.
    for bucket in _grouped(whole, replicas.comm.bucket_bytes * replicas.count):
        pairs = [(weight, by_id[id(weight)]) for weight in bucket]
        found.append(sorted(pairs, key=lambda pair: pair[1].bounds.count(0)))
    return found


def _grouped(weights: Sequence[Variable], limit: int) -> list[list[Variable]]:
    sizes = [(copies.backing(weight).dtype, _bytes([weight])) for weight in weights]
    return [[weights[at] for at in bucket] for bucket in gradients.plan_buckets(sizes, limit)]


def _bytes(variables: Sequence[Variable]) -> int:
    return sum(math.prod(each.shape) * copies.backing(each).dtype.size for each in variables)
