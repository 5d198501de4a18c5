"""`Input.to_tf`: the features as a `tf.data.Dataset` in this process."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from raydist.config import Config
from raydist.data.schema import Schema, SchemaError, Shard
from raydist.engine.compat import tf_compat
from raydist.engine.inputs import converters
from raydist.engine.inputs.epochs import Epochs
from raydist.messages import InputFn

if TYPE_CHECKING:
    from raydist.data.dataset import ColumnDataset


def pipeline_features(input_fn: Callable[..., Any]) -> Any:
    source = InputFn(input_fn, None, "auto", Config().seed, False, tf_compat.global_seed())
    dataset = Epochs(source).dataset(0, tf.distribute.InputContext())
    return dataset.map(tf.autograph.experimental.do_not_convert(lambda *element: element[0]))


def column_features(
    feed: "ColumnDataset", read: Callable[["ColumnDataset", Schema], Iterator[Shard]]
) -> Any:
    features = feed.layout.features
    columns = [feed.layout.column(name) for name in features]
    layout = Schema(tuple(columns), features, True, ())
    is_one = len(columns) == 1 or converters.odd_one(columns) is None
    own = (
        [converters.plain(columns)]
        if is_one
        else [converters.plain([column]) for column in columns]
    )

    def shards() -> Iterator[Any]:
        for shard in read(feed, layout):
            try:
                packed = tuple(slot.pack(shard, set()) for slot in own)
            except SchemaError as misfit:
                raise feed.explain(misfit) from None
            yield packed, shard.slices.starts.ravel(), shard.slices.totals

    def batches(packed: Any, starts: Any, sizes: Any) -> Any:
        def batch(step: Any) -> Any:
            stop = starts[step] + sizes[step]
            cut = [
                slot.cut(each, step, starts[step], stop)
                for slot, each in zip(own, packed, strict=True)
            ]
            return cut[0] if is_one else dict(zip(features, cut, strict=True))

        return tf.data.Dataset.range(tf.size(sizes, tf.int64)).map(
            tf.autograph.experimental.do_not_convert(batch)
        )

    indices = tf.TensorSpec((None,), tf.int32)
    signature = (tuple(slot.signature() for slot in own), indices, indices)
    dataset = tf.data.Dataset.from_generator(shards, output_signature=signature)
    dataset = dataset.flat_map(tf.autograph.experimental.do_not_convert(batches))
    return dataset.apply(
        tf.data.experimental.assert_cardinality(feed.sharding.steps_left(feed.start))
    )
