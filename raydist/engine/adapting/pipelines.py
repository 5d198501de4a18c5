"""Reads the features of an `input_fn` as blocks of columns, in this process."""

from collections.abc import Callable, Collection, Iterator, Mapping

import tensorflow as tf

from raydist.data import columns as cols
from raydist.data.columns import Columns, Ragged, Values
from raydist.data.schema import STRING, Column
from raydist.engine.adapting.text import as_lists
from raydist.engine.inputs import to_tf
from raydist.engine.types import Dataset, Nest, Tensor
from raydist.errors import InputError
from raydist.util import checks

_UNNAMED = "features"


class PipelineColumns:
    """Holds the first epoch of an `input_fn`, as the `wanted` features or with `None` as all.

    Attributes:
        columns: The type and the shape of each feature, by its name.
    """

    def __init__(self, input_fn: Callable[..., Dataset], wanted: Collection[str] | None) -> None:
        self._dataset = to_tf.pipeline_features(input_fn)
        if self._dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise InputError("The input_fn's dataset has no end. End it with take(...) to adapt.")
        specs = _by_name(self._dataset.element_spec)
        if missing := [name for name in wanted or () if name not in specs]:
            raise InputError(
                f"The FeatureSpace has the features {checks.listed(missing)}, which the input_fn "
                "doesn't give. Its features must be a dict with those keys."
            )
        self.columns = {name: _describe(name, specs[name]) for name in wanted or specs}

    def blocks(self, most_bytes: int) -> Iterator[Columns]:
        """Yields the rows in blocks of whole batches, each until it has `most_bytes`."""
        batches: list[Columns] = []
        size = 0
        row_bytes = 0
        for element in self._dataset:
            tensors = _by_name(element)
            batch = {name: _as_values(tensors[name]) for name in self.columns}
            if not cols.count(batch):
                continue
            if batches and (size >= most_bytes or _item_shapes(batch) != _item_shapes(batches[0])):
                yield cols.concat(batches)
                batches = []
                size = 0
            if not batches:
                row_bytes = cols.row_bytes(cols.select(batch, slice(64)))
            batches.append(batch)
            size += row_bytes * cols.count(batch)
        if not batches:
            raise InputError("The input_fn's dataset has no rows.")
        yield cols.concat(batches)


def _by_name(features: Nest) -> Mapping[str, Nest]:
    return features if isinstance(features, Mapping) else {_UNNAMED: features}


def _describe(name: str, spec: Nest) -> Column:
    if not isinstance(spec, tf.TypeSpec) or not spec.shape.rank:
        raise InputError(
            "To adapt, an input_fn's features must be a batched tensor of a known rank, or a dict "
            f"of such; got {spec!r:.200}. End the pipeline with batch(...)."
        )
    shape = tuple(spec.shape[1:])
    if isinstance(spec, tf.SparseTensorSpec):
        shape = (None,)
    elif isinstance(spec, tf.RaggedTensorSpec):
        shape = (None, *shape[spec.ragged_rank :])
    return Column(name, STRING if spec.dtype == tf.string else spec.dtype.name, shape)


def _as_values(tensor: Tensor) -> Values:
    if isinstance(tensor, tf.Tensor):
        values: Values = tensor.numpy()
        return values
    lists = as_lists(tensor)
    return Ragged(lists.values.numpy(), lists.row_splits.numpy())


def _item_shapes(batch: Columns) -> list[tuple[int, ...]]:
    """Returns the shapes that must be equal for two batches to be joined."""
    return [
        cols.flat(each).shape[1 if isinstance(each, Ragged) else 2 :] for each in batch.values()
    ]
