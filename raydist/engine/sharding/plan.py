"""Decides what of an optimizer is sharded, and cuts its slots."""

import math
from collections.abc import Collection, Sequence

from raydist.engine.comm import copies, gradients
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import optimizer_compat
from raydist.engine.sharding import inspection, layout, slots, variable
from raydist.engine.sharding.inspection import Update
from raydist.engine.sharding.layout import ShardLayout
from raydist.engine.sharding.optimizer import ShardedOptimizer
from raydist.engine.types import Optimizer, Variable
from raydist.errors import ConfigError, ModelError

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
    tables = [each for each in optimizer_compat.optimized(optimizer) if variable.of(each)]
    if not (tables or wanted or (wanted is None and is_large(optimizer))):
        return None
    try:
        updates = inspection.updates(optimizer)
    except inspection.Entangled as error:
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
    others = [each for each in updates if _can_shard(each) and not variable.of(each.weight)]
    if not wanted:
        others = [each for each in others if id(each.weight) not in sparse and each.slots]
        pays = _bytes([slot for each in others for slot in each.slots]) >= LEAST_BYTES
        if wanted is not None or not pays:
            others = []
    buckets = _buckets(others, replicas)
    layouts = {id(weight): cut for bucket in buckets for weight, cut in bucket}
    for update in updates:
        table = variable.of(update.weight)
        if table and not update.is_elementwise:
            raise ModelError(
                f"The optimizer {optimizer.name!r} needs all rows of {update.weight.path!r} at once, "
                f"as for a norm. Use one like Adam or Adagrad for a ShardedEmbedding."
            )
        cut = table.layout if table else layouts.get(id(update.weight))
        if cut:
            for slot in update.slots:
                fix = _WHOLE_TABLE if table else _WHOLE_OPTIMIZER
                slots.shard_slot(slot, cut.for_slot(tuple(slot.shape)), replicas, fix)
    return ShardedOptimizer(optimizer, replicas, buckets) if buckets or tables else None


def _can_shard(update: Update) -> bool:
    """Returns whether a weight is a mirrored array of floats, whose slots can be split."""
    weight = update.weight
    is_mirrored = copies.is_distributed(weight) and not copies.is_local(weight)
    is_real = copies.backing(weight).dtype.is_floating
    return is_mirrored and is_real and len(weight.shape) > 0 and math.prod(weight.shape) > 0


def _buckets(
    updates: Sequence[Update], replicas: Replicas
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
