"""Implements `Input.to_tf`, which gives the features as a `tf.data.Dataset` in this process."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from raydist.config import Config
from raydist.data.schema import Schema, SchemaError, Shard
from raydist.engine.compat import tf_compat
from raydist.engine.inputs.batches import BatchLocation, whole_batches
from raydist.engine.inputs.binding import Binding
from raydist.engine.inputs.epochs import first_epoch
from raydist.engine.types import Dataset, Nest, Tensor
from raydist.messages import InputFn

_as_written = tf.autograph.experimental.do_not_convert


def pipeline_features(input_fn: Callable[..., Dataset]) -> Dataset:
    """Returns the features of an `input_fn`'s first epoch."""
    source = InputFn(input_fn, None, "auto", Config().seed, False, tf_compat.global_seed())
    return first_epoch(source).map(_as_written(lambda *element: element[0]))


def column_features(
    schema: Schema,
    read: Callable[[Schema], Iterator[Shard]],
    explain: Callable[[SchemaError], Exception],
    steps: int | None,
) -> Dataset:
    """Returns the batches of features of the shards that `read` yields.

    Args:
        explain: Turns a `SchemaError` into the error to raise.
        steps: The number of batches, if it is known.
    """
    schema = Schema(tuple(map(schema.column, schema.features)), schema.features, True, ())
    binding = Binding(None, schema, custom=False, side_by_side=True)

    def shards() -> Iterator[Nest]:
        try:
            for shard in read(schema):
                yield tuple(binding.pack(shard, set())), whole_batches(shard.slices)
        except SchemaError as error:
            raise explain(error) from None

    def batches(packed: Nest, spans: tuple[Tensor, ...]) -> Dataset:
        inputs = _as_written(lambda *span: binding.batch(packed, BatchLocation(*span))[0])
        return tf.data.Dataset.from_tensor_slices(spans).map(inputs)

    signature = tuple(binding.signature), (tf.TensorSpec((None,), tf.int32),) * 3
    dataset = tf.data.Dataset.from_generator(shards, output_signature=signature)
    dataset = dataset.flat_map(_as_written(batches))
    return dataset.apply(tf.data.experimental.assert_cardinality(steps)) if steps else dataset
