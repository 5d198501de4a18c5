"""Defines `Input`, which says where rows come from and what role each column has."""

import dataclasses
import functools
from typing import Any

from raydist.data.options import InputOptions, is_input_fn


@dataclasses.dataclass(frozen=True, eq=False)
class Input(InputOptions):
    """Describes rows for training or evaluation. It can be used again, and starts over each time.

    Attributes:
        source: A path, glob or URI, or a list of them, of Parquet, CSV, JSON Lines or TFRecord
            files or of a folder of images; a `Csv`; a `ray.data.Dataset`; an Arrow table, a DataFrame
            or a dict of arrays; or an `input_fn` that returns a batched `tf.data.Dataset`. With
            `stream`, a Dataset or a function of `epoch` and `seed` that returns one.
        batch_size: The rows of one step, over all workers.
        label: A column, a list of columns to put side by side, or a dict of those by output name.
            If a compiled model has losses on several outputs, a list has a column for each, in order.
        features: The columns that the model gets. By default, all but the labels and weights.
        weight: The column of sample weights, or a dict of columns by output name.
        class_weight: A weight for each class, or a dict of those by output name. It weighs each
            row, or each position of a mask or a sequence.
        classes: The labels in the order of their indices, or a dict of those by output name.
            For a text label the default is its values, sorted.
        shuffle: Give the rows a new, seeded order in each epoch.
        shard: "data" gives each worker a slice of every batch, "file" gives it its own files and
            "off" gives it all rows. "auto" is "data", or for an `input_fn` TensorFlow's rule.
        drop_remainder: Leave out the last batch of each epoch if it is short.
        stream: Run the Dataset anew in each epoch, and never hold it whole.
        transform: `transform(batch, rng)` maps each global batch, a dict of arrays, to another with
            as many rows. It runs anew in each epoch. A class is built once in each of a pool of
            actors, and its instances are called so.
        columns: The columns to read. By default, those in use, or all for a `transform`.
        defaults: By column, the value that replaces a null or a NaN.
        pad: What short lists are padded with, or a dict of that by column. By default 0 or "".
    """

    source: Any = dataclasses.field(repr=False)

    def class_names(self) -> list[Any] | dict[str, list[Any]]:
        """Returns the labels in the order of their indices.

        With a dict of labels, it returns a dict of such lists.
        """
        from raydist.data import local

        return local.class_names(self)

    def to_tf(self) -> Any:
        """Returns one pass over the features, as a `tf.data.Dataset` for Keras's `adapt`.

        The rows are read in this process.

        It yields one tensor if the features are one column or go side by side, and else a dict.
        """
        from raydist.data import local
        from raydist.engine.inputs import to_tf

        if is_input_fn(self):
            return to_tf.pipeline_features(self.source)
        dataset = local.open_dataset(self)
        read = functools.partial(local.shards, dataset)
        steps = None if self.stream else dataset.sharding.steps_left(dataset.start)
        return to_tf.column_features(dataset.schema, read, dataset.explain, steps)
