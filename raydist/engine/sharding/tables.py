"""Makes the table of a `ShardedEmbedding` on workers, looks up its rows, and regularizes it."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.communicator import current
from raydist.engine.comm.replicas import Replicas
from raydist.engine.comm.sums import BatchCollectives
from raydist.engine.compat import optimizer_compat, variable_compat
from raydist.engine.layers import ShardedEmbedding
from raydist.engine.sharding import initializers, layout
from raydist.engine.sharding.storage import ShardedStorage
from raydist.engine.types import Function, Gradient, Layer, Tensor
from raydist.errors import ModelError

_PLAIN = "use keras.layers.Embedding"


class Table(ShardedStorage):
    """Stores an embedding table of which each replica has consecutive rows.

    Attributes:
        regularizer: The user's regularizer. The variable gets one that sums it over the replicas.
        is_made_whole: Whether the initializer has to make the whole table for a moment.
    """

    def __init__(
        self, layer: Layer, table: keras.Variable, replicas: Replicas, initializer: Function
    ) -> None:
        shape = layer.input_dim, layer.output_dim
        table_layout = layout.by_rows(shape, replicas.count)
        _check(layer, table, replicas)

        def first_rows(replica: int) -> Tensor:
            return initializers.rows(
                initializer, shape, table.dtype, rows_of(table_layout, replica)
            )

        fix = f"Call the layer to get rows. For more, such as tied weights, {_PLAIN}."
        super().__init__(table, table_layout, replicas, fix, first_rows)
        self.name = layer.name
        self.regularizer = table.regularizer
        self.is_made_whole = not initializers.can_skip(initializer)
        if self.regularizer:
            table.regularizer = lambda _: with_penalty_gradient(table, penalty(self))
        optimizer_compat.patch_for_sharded_weights()

    def fetch(self, ids: Tensor) -> Tensor:
        """Returns rows for a step that is not partitioned, or while the model is built."""
        if not current.comm:  # With no other worker to ask, any distinct rows will do.
            steps = np.sqrt(np.arange(self.layout.shape[1]) + 2.0)
            angles = tf.cast(ids[:, None] + 1, tf.float64) * steps
            return tf.cast(0.05 * tf.sin(angles), self.variable.dtype)
        if tf.compat.v1.get_default_graph() is not current.graph:
            raise ModelError(
                f"The layer {self.name!r} is used inside an `if` or a loop on tensors, in a step "
                f"that asks for the replica context. Call it before that, or {_PLAIN}."
            )
        return exchange_rows(self, ids)


def rows_of(table_layout: layout.ShardLayout, replica: int) -> range:
    """Returns the ids of the rows that a replica stores."""
    span = table_layout.span(replica)
    return range(span.start // table_layout.shape[1], span.stop // table_layout.shape[1])


def of(layer: Layer) -> Table | None:
    """Returns a layer's sharded table, or `None` if it has none."""
    if not isinstance(layer, ShardedEmbedding):
        return None
    tables = map(variable_compat.storage_of, layer.weights)
    return next((each for each in tables if isinstance(each, Table)), None)


@contextlib.contextmanager
def building(replicas: Replicas) -> Iterator[None]:
    """Makes each `ShardedEmbedding` that is built in the block allocate only this worker's rows."""

    def add_weight(
        original: Function, eagerly: Function, layer: Layer, /, *args: Any, **options: Any
    ) -> Any:
        if not isinstance(layer, ShardedEmbedding) or options.get("name") != "embeddings":
            return original(layer, *args, **options)
        table = eagerly(
            layer, **{**options, "shape": (0, layer.output_dim), "initializer": "zeros"}
        )
        Table(layer, table, replicas, layer.embeddings_initializer)
        return table

    if replicas.count == 1:
        yield
        return
    with variable_compat.patched_tables(add_weight):
        yield


def shard_built_table(layer: Layer, replicas: Replicas) -> None:
    """Shards the table of a `ShardedEmbedding` that `fit` has sent built and with no rows.

    The driver sends the rows later.
    """
    if isinstance(layer, ShardedEmbedding) and layer.built and replicas.count > 1 and not of(layer):
        Table(layer, layer.weights[0], replicas, keras.initializers.Zeros())


def look_up(layer: Layer, ids: Tensor, fetch: Function) -> Tensor:
    """Returns the table's rows for `ids`, given `fetch`, which does so for a vector of ids.

    The gradient is that of an `Embedding`: sparse, by ids in the whole table, with repeated ids not
    merged.
    """
    if isinstance(ids, tf.RaggedTensor):
        return ids.with_flat_values(look_up(layer, ids.flat_values, fetch))
    if isinstance(ids, tf.SparseTensor):
        raise ModelError(f"The layer {layer.name!r} takes dense or ragged ids, not sparse ones.")
    ids = tf.cast(ids, tf.int64)
    table = layer.weights[0]
    count, width = table.shape
    flat = tf.reshape(tf.where(ids < 0, ids + count, ids), [-1])
    rows = _with_gradient(
        table, fetch(flat), lambda upstream: (tf.convert_to_tensor(upstream), flat)
    )
    found = tf.reshape(rows, tf.concat([tf.shape(ids), [width]], 0))
    return tf.ensure_shape(found, ids.shape.concatenate(width))


def exchange_rows(table: Table, ids: Tensor) -> Tensor:
    """Returns the rows for this replica's ids, from the replicas that store them.

    All replicas learn the step's ids, and each fills in the rows that it has, once for each id.
    """
    peers = BatchCollectives(table.replicas.comm, None)
    own = rows_of(table.layout, current.id)
    if table.replicas.on_host:  # Keras raises only on a CPU too. A GPU gives zeros.
        count = table.layout.shape[0]
        unknown = tf.boolean_mask(ids, (ids < 0) | (ids >= count))
        text = f"The layer {table.name!r} was given an id that is not in [0, {count}). "
        text += "Raise its input_dim, or correct these ids:"
        tf.debugging.Assert(tf.size(unknown) == 0, [text, unknown])
    (all_ids,) = peers.gather([ids])
    # This replica's ids are among those already, so the order is the same on all replicas.
    ordered, places = tf.unique(tf.concat([all_ids, ids], 0), tf.int64)
    places = places[tf.size(all_ids) :]
    stored = tf.where((ordered >= own.start) & (ordered < own.stop))[:, 0]
    rows = tf.gather(copies.of(table.variable), tf.gather(ordered, stored) - own.start)
    wide = tf.stop_gradient(rows if rows.dtype.size >= 4 else tf.cast(rows, tf.float32))
    placed = tf.math.unsorted_segment_sum(wide, stored, tf.size(ordered))
    summed = table.replicas.comm.all_reduce_any(tf.reshape(placed, [-1]))
    return tf.cast(tf.gather(tf.reshape(summed, [-1, rows.shape[1]]), places), rows.dtype)


def _with_gradient(table: keras.Variable, value: Tensor, slices_of: Function) -> Tensor:
    """Returns `value`, and makes its gradient by the table the slices `slices_of(upstream)`."""
    shard = copies.of(table)
    variable_compat.watch(shard)

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def passed(_: Tensor, value: Tensor) -> tuple[Tensor, Function]:
        shape = tf.constant(tuple(table.shape))
        return tf.identity(value), lambda upstream: (
            tf.IndexedSlices(*slices_of(upstream), shape),
            None,
        )

    # It gets the handle, because reading a variable that has had sparse updates copies it.
    return passed(shard.handle, tf.stop_gradient(value))


def penalty(table: Table) -> Tensor:
    """Returns the regularizer's value for the whole table."""
    if not current.comm:
        return tf.zeros((), table.variable.dtype)
    return current.comm.all_reduce(table.regularizer(copies.of(table.variable)))


def with_penalty_gradient(table: keras.Variable, total: Tensor) -> Tensor:
    """Returns the regularizer's `total`, with a marker in place of its gradient by the table.

    The real gradient is dense, and as large as the table. The marker is one sparse row past the
    table's end, which holds the upstream gradient. `with_penalty` computes the real gradient of a
    replica's own rows, and scales it by that value.
    """
    count, width = table.shape
    past_end = tf.constant([count], tf.int64)
    return _with_gradient(table, total, lambda upstream: (tf.fill([1, width], upstream), past_end))


def with_penalty(own: Gradient, summed: tf.IndexedSlices, table: ShardedStorage) -> Gradient:
    """Adds the regularizer's dense gradient to a replica's shard of a table's gradient."""
    if not (isinstance(table, Table) and table.regularizer):
        return own
    is_past_end = tf.cast(summed.indices, tf.int64) == table.layout.shape[0]
    scale = tf.reduce_sum(tf.where(is_past_end, summed.values[:, 0], tf.zeros((), summed.dtype)))
    with tf.GradientTape() as tape:
        rows = copies.of(table.variable).read_value()
        tape.watch(rows)
        penalty = table.regularizer(rows)
    return tf.convert_to_tensor(own) + scale * tape.gradient(penalty, rows, None, "zero")


def _check(layer: Layer, table: keras.Variable, replicas: Replicas) -> None:
    """Raises if the layer can't be sharded."""
    problem = None
    if replicas.comm.fixed_shapes:
        problem = "a TPU's step has fixed shapes"
    elif layer.lora_rank or layer.lora_enabled or layer.quantization_mode:
        problem = "it has LoRA or is quantized"
    elif table.constraint and not _is_row_wise(
        table.constraint, table, functools.partial(tf.concat, axis=0)
    ):
        problem = "its constraint mixes rows, as one with axis=0 does and one with axis=1 doesn't"
    elif table.regularizer and not _is_row_wise(table.regularizer, table, tf.add_n):
        problem = "its regularizer is no sum over rows, as L1 and L2 are"
    if problem:
        raise ModelError(
            f"The layer {layer.name!r} can't be sharded: {problem}. Change that, or {_PLAIN}."
        )


def _is_row_wise(fn: Function, table: keras.Variable, combine: Function) -> bool:
    """Returns whether `fn` gives the same on some rows as on two parts of them, at any scale."""
    values = np.random.default_rng(0).normal(size=(7, table.shape[1]))
    with tf.init_scope():
        for scale in (1e-2, 1, 1e3):
            rows = tf.constant(values * scale, table.dtype)
            parts = combine([fn(rows[:2]), fn(rows[2:])])
            if not np.allclose(np.float64(fn(rows)), np.float64(parts), rtol=0.02, atol=0):
                return False
    return True
