"""Any data that Keras's `fit` takes, read in the caller's process and packed for the workers."""

import dataclasses
import itertools
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.data import dealt
from raydist.data.dealt import Dealt
from raydist.data.schema import EXAMPLE_ROWS
from raydist.data.sharding import Topology
from raydist.engine.compat import keras_data_compat, tf_compat, tf_data_compat
from raydist.engine.describer import KerasDescriber
from raydist.engine.inputs import fingerprints
from raydist.engine.inputs.batches import rows_of
from raydist.engine.inputs.elements import leaves_of
from raydist.engine.types import Array, Nest
from raydist.errors import InputError
from raydist.recipe.phases import Fingerprint, Settings

BLOCK_BYTES = 32 << 20
BLOCK_BATCHES = 4096
# Shapes that vary mostly show in so many batches, which saves tracing the step twice.
_FIRST_BATCHES = 4
_GATHERED_BYTES_A_SECOND = 500 << 20

Leaves = list[Any]
"""A batch, flat: arrays, ragged and sparse tensors, and `None`."""


@dataclasses.dataclass(frozen=True)
class Block:
    """Batches that follow one another in an epoch.

    Attributes:
        overran: Whether Keras would have asked for another after the last.
    """

    spec: Nest
    batches: Sequence[Leaves]
    rows: Array
    size: int
    is_last: bool
    overran: bool

    def deal(self, topology: Topology) -> list[Dealt]:
        bounds, slices = dealt.deal(self.rows, topology)
        stand_in = _components(self.batches[0], 0, 1)
        shares = []
        for rank, own in enumerate(slices):
            parts = map(_components, self.batches, *bounds[:, rank : rank + 2].T.tolist())
            shares.append(Dealt(self.spec, list(map(_packed, zip(stand_in, *parts))), own))  # noqa: B905
        return shares

    def head(self) -> "Block":
        return dataclasses.replace(self, batches=self.batches[:1], rows=self.rows[:1])

    def example(self) -> Dealt:
        first = dataclasses.replace(self.head(), rows=np.minimum(self.rows[:1], EXAMPLE_ROWS))
        return first.deal(Topology(1, 1, 1))[0]

    def first_batch(self) -> Nest:
        flat = zip(self._first(), tf.nest.flatten(self.spec), strict=True)
        tensors = [
            tf.constant(x, spec.dtype) if isinstance(x, np.ndarray) else x for x, spec in flat
        ]
        return tf.nest.pack_sequence_as(self.spec, tensors)

    def checksum(self) -> int:
        """Of the first batch."""
        total = 0
        for array in _components(self._first(), 0, int(self.rows[0])):
            data = b"".join(array.ravel()) if array.dtype == object else array.tobytes()
            total = zlib.crc32(data, total)
        return total

    def _first(self) -> Leaves:
        return self.batches[0]


@dataclasses.dataclass(frozen=True)
class _ArrayBlock(Block):
    """A block of `arrays`, whose `batches` hold only the indices of their rows."""

    arrays: Leaves

    def deal(self, topology: Topology) -> list[Dealt]:
        bounds, slices = dealt.deal(self.rows, topology)
        shares = []
        for rank, own in enumerate(slices):
            spans = zip(self.batches, bounds[:, rank : rank + 2].tolist(), strict=True)
            parts = [self.batches[0][0][:1], *(ids[start:stop] for (ids,), (start, stop) in spans)]
            indices, rows = np.concatenate(parts), np.array(list(map(len, parts)))
            packed = []
            for array in (array for array in self.arrays if array is not None):
                shapes = np.column_stack([rows, np.tile(array.shape[1:], (len(rows), 1))])
                packed.append(_joined(array.take(indices, 0, mode="clip").ravel(), shapes))
            shares.append(Dealt(self.spec, packed, own))
        return shares

    def _first(self) -> Leaves:
        return [None if array is None else array[self.batches[0][0]] for array in self.arrays]


class KerasData:
    """The epochs of `fit`'s data, one after another. The arguments are those of Keras's iterator.

    Attributes:
        steps: The batches of an epoch, if Keras would know.
    """

    def __init__(self, *, training: bool, **arguments: Any) -> None:
        with tf.device("CPU:0"):
            self._reader = reader = keras_data_compat.EpochReader(**arguments)
        self.steps, self.end = reader.steps, reader.end
        self.has_short_batch = reader.has_short_batch
        self._training, self._specs, self._shapes = training, list[Any](), list[Any]()
        stages = tf_data_compat.upstream(
            [] if reader.dataset is None else [reader.dataset]
        ).values()
        used = [tf_data_compat.used_by(stage) for stage in stages]
        self._variables = [variable for variables, _ in used for variable in variables]
        has_state = self._variables or any(functions for _, functions in used)
        self._can_skip = not (has_state or arguments["steps_per_epoch"])
        self._arguments = arguments
        if training:
            reader.reset()

    def settings(self) -> Settings:
        """Describes how the data is batched, and the stages of a `tf.data` pipeline."""
        reader, given = self._reader, self._arguments
        options = {"steps_per_epoch": given["steps_per_epoch"]}
        if reader.given is not None and self._training:
            options |= {"batch_size": reader.batch_size, "shuffle": given["shuffle"]}
        if isinstance(given["x"], keras.utils.PyDataset):
            options["the number of batches"] = reader.steps
        options["class_weight"] = sorted((given.get("class_weight") or {}).items()) or None
        found = KerasDescriber().describe({k: x for k, x in options.items() if x is not None})
        is_pipeline = isinstance(given["x"], tf.data.Dataset)
        return found | (fingerprints.pipeline_settings(given["x"]) if is_pipeline else {})

    def fingerprint(self) -> Fingerprint:
        """Sums up the rows, without reading a batch. It has no settings."""
        reader, given = self._reader, self._arguments
        if reader.given is not None:
            arrays = reader.given if reader.arrays is None else reader.arrays
            return fingerprints.of_arrays(arrays, is_shuffled=given["shuffle"] is True)
        if isinstance(given["x"], tf.data.Dataset):
            return fingerprints.of_pipeline(given["x"])
        return Fingerprint(unknown=f"it comes from a {type(given['x']).__name__}")

    def begin(self) -> None:
        if not self._training:
            self._reader.reset()
        with tf.device("CPU:0"):
            self._batches: Iterator[Nest] = self._reader.begin()
        self._next: list[Nest] = []

    def skip(self) -> None:
        """The rest of an epoch. It is read only if later epochs may depend on that."""
        with tf.device("CPU:0"):
            if self._can_skip:
                self._reader.skip()
            for _ in self._batches:
                pass

    def pull(self, seconds: float) -> Block:
        """For about so long. Another thread may call it."""
        if self._reader.arrays is not None:
            return self._pull_indices(min(seconds * _GATHERED_BYTES_A_SECOND, BLOCK_BYTES))
        deadline, size, batches, rows = time.monotonic() + seconds, 0, list[Leaves](), []
        least = 1 if self._specs else _FIRST_BATCHES
        # The driver keeps a model's variables up to date only if it sees them used.
        tf_compat.touch(self._variables)
        with tf.device("CPU:0"):
            for element in itertools.chain(self._next, self._batches):
                is_full = len(batches) >= least and time.monotonic() > deadline
                if is_full or len(batches) == BLOCK_BATCHES or size > BLOCK_BYTES:
                    self._next = [element]
                    break
                leaves = [_on_host(leaf) for leaf in tf.nest.flatten(element)]
                if count := _rows(leaves):
                    self._note_shapes(element, leaves)
                    batches.append(leaves)
                    rows.append(count)
                    size += sum(map(_bytes_in, leaves))
            else:
                self._next = []
        spec = tf.nest.pack_sequence_as(self._structure, self._specs) if batches else None
        return Block(spec, batches, np.array(rows), size, not self._next, self._reader.overran)

    def _pull_indices(self, most_bytes: float) -> Block:
        arrays = tf.nest.flatten(self._reader.arrays)
        with tf.device("CPU:0"):
            batches = self._next or list(itertools.islice(self._batches, 1))
            batch_bytes = sum(x[:1].nbytes for x in arrays if x is not None) * sum(
                map(len, batches)
            )
            count = max(min(int(most_bytes / max(batch_bytes, 1)), BLOCK_BATCHES), 1)
            batches += itertools.islice(self._batches, count)
        batches, self._next = batches[:count], batches[count:]
        specs = [
            None if x is None else tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in arrays
        ]
        spec, rows = tf.nest.pack_sequence_as(self._reader.arrays, specs), list(map(len, batches))
        indices, is_last = [[batch] for batch in batches], not self._next
        return _ArrayBlock(spec, indices, np.array(rows), 8 * sum(rows), is_last, False, arrays)

    def _note_shapes(self, element: Nest, leaves: Leaves) -> None:
        """As in Keras, an axis has a static size until a batch comes with another."""
        shapes = [None if leaf is None else leaf.shape[1:] for leaf in leaves]
        if shapes == self._shapes:
            return
        specs = list(map(_spec_of, tf.nest.flatten(element)))
        joined = [
            new and new.most_specific_common_supertype([old])
            for new, old in zip(specs, self._specs or specs, strict=True)
        ]
        self._structure, self._specs, self._shapes = element, joined, shapes


def split_validation(arrays: Nest, validation_split: float) -> tuple[Nest, Nest]:
    return tuple(keras_data_compat.train_validation_split(arrays, validation_split))


def unpack(data: Nest) -> tuple[Nest, Nest, Nest]:
    return tuple(keras.utils.unpack_x_y_sample_weight(data))


def _on_host(leaf: Any) -> Any:
    if isinstance(leaf, tf.Tensor):
        return tf_compat.view(leaf)
    return None if isinstance(leaf, tf.experimental.Optional) else leaf


def _spec_of(leaf: Any) -> tf.TypeSpec | None:
    if leaf is None or isinstance(leaf, tf.experimental.Optional):
        return None
    shape = [None, *leaf.shape[1:]]
    if isinstance(leaf, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, leaf.dtype, leaf.ragged_rank, leaf.row_splits.dtype)
    kind = tf.SparseTensorSpec if isinstance(leaf, tf.SparseTensor) else tf.TensorSpec
    return kind(shape, leaf.dtype)


def _rows(leaves: Leaves) -> int:
    shapes = [tuple(x.shape) for x in leaves if x is not None]
    counts = {shape[0] if shape else None for shape in shapes}
    if len(counts) != 1 or None in counts:
        raise InputError(
            f"A batch has parts of the shapes {shapes}, so it can't be cut into rows for the workers. "
            "Each must have the batch's rows as its first axis: batch the data, and repeat for each "
            "row a value that is the same for all."
        )
    return int(counts.pop() or 0)


def _bytes_in(leaf: Any) -> int:
    if not isinstance(leaf, np.ndarray):
        return sum(_bytes_in(np.asarray(part)) for part in leaves_of(leaf))
    return sum(map(len, leaf.ravel())) if leaf.dtype == object else leaf.nbytes


def _components(leaves: Leaves, start: int, stop: int) -> list[Array]:
    """Some rows, as dense arrays."""
    arrays = []
    for leaf in leaves:
        if isinstance(leaf, np.ndarray):
            arrays.append(leaf[start:stop])
        else:
            arrays += [part.numpy() for part in leaves_of(rows_of(leaf, start, stop))]
    return arrays


def _packed(arrays: Sequence[Array]) -> tuple[Array, Array, Array]:
    values = np.concatenate([array.ravel() for array in arrays])
    return _joined(values, np.array([array.shape for array in arrays]))


def _joined(values: Array, shapes: Array) -> tuple[Array, Array, Array]:
    shapes = shapes.astype(np.int64)
    return values, np.concatenate([[0], np.cumsum(shapes.prod(axis=1))]), shapes
