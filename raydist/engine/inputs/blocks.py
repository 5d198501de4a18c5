"""Batches of nested tensors on the host: reading them in blocks, and cutting those into shards."""

import dataclasses
import math
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.data import spread
from raydist.data.columns import Ragged
from raydist.data.schema import EXAMPLE_ROWS, Cut, Nesting, Schema, Shard, Slices
from raydist.data.sharding import Topology
from raydist.engine.compat import tf_compat
from raydist.engine.inputs.batches import rows_of
from raydist.engine.inputs.elements import leaves_of, share_of
from raydist.engine.types import Array, Nest
from raydist.errors import InputError

BLOCK_BYTES = 32 << 20
BLOCK_BATCHES = 4096

Components = list[Any]
"""A batch, flat: arrays, and ragged and sparse tensors."""
BatchRange = tuple[Components, int, int]
"""A batch, and the first and the end of some of its rows."""


@dataclasses.dataclass(frozen=True)
class Block:
    """Batches that follow one another in an epoch.

    Attributes:
        rows: The rows of each batch. They are those of its first tensor that has an axis.
        checksums: That of the epoch's earlier batches, and then the one after each batch.
    """

    nesting: Nesting
    batches: Sequence[Components]
    rows: Array
    size: int
    is_last: bool
    checksums: Array

    def split(self, topology: Topology) -> list[Shard]:
        """Returns each worker's rows of all batches."""
        bounds, slices = spread.divide(self.rows, topology)
        shards = []
        for rank, own in enumerate(slices):
            starts, stops = bounds[:, rank : rank + 2].T.tolist()
            pieces = zip(self.batches, starts, stops, strict=True)
            shards.append(self._shard([(self.batches[0], 0, 1), *pieces], own))
        return shards

    def whole(self, stand_in: Components) -> Shard:
        """Returns all rows, for the worker that has read them. Its slices are yet to be filled in."""
        (slices,) = spread.divide(self.rows, Topology(1, 1, 1))[1]
        pieces = ((batch, 0, rows) for batch, rows in zip(self.batches, self.rows, strict=True))
        return self._shard([(stand_in, 0, 1), *pieces], slices)

    def head(self) -> "Block":
        return dataclasses.replace(self, batches=self.batches[:1], rows=self.rows[:1])

    def example(self) -> Shard:
        """Returns the first rows. Parts of unequal length may refer to each other, and stay whole."""
        most = math.inf if "share" in self.nesting.cuts else EXAMPLE_ROWS
        first = dataclasses.replace(self.head(), rows=np.array([min(self.rows[0], most)]))
        return dataclasses.replace(first.split(Topology(1, 1, 1))[0], batch_rows=int(self.rows[0]))

    def first_parts(self) -> Components:
        return self.batches[0]

    def first_checksum(self) -> int:
        """Returns that of an epoch's first batch, or the one that stands for all its batches."""
        return int(self.checksums[0]) or checksum(self.first_parts())

    def first_batch(self) -> Nest:
        parts = iter(self.first_parts())

        def tensor(spec: tf.TypeSpec | None) -> Any:
            part = spec and next(parts)
            return tf.constant(part, spec.dtype) if spec and isinstance(part, np.ndarray) else part

        return tf.nest.map_structure(tensor, self.nesting.spec)

    def _shard(self, pieces: Sequence[BatchRange], slices: Slices) -> Shard:
        cuts, stored = self.nesting.cuts, []
        if "share" in cuts:
            totals = [_rows_in(batch) for batch, _, _ in pieces]
        for at, cut in enumerate(cuts):
            if cut == "rows":
                arrays = [_dense(batch[at], slice(start, stop)) for batch, start, stop in pieces]
            elif cut == "whole":
                arrays = [_dense(batch[at]) for batch, _, _ in pieces]
            else:
                arrays = [
                    _share(batch[at], start, stop, total)
                    for (batch, start, stop), total in zip(pieces, totals, strict=True)
                ]
            for each in zip(*arrays, strict=True):
                stored.append((np.concatenate([x.ravel() for x in each]), [x.shape for x in each]))
        return shard_of(self.nesting, stored, slices)


class BlockReader:
    """Reads an epoch's batches in blocks. It looks one batch ahead, to know which block is the last.

    Args:
        nesting: Has the spec of all batches. Without it, that is learnt from the batches so far.

    Attributes:
        sums_up: Whether blocks get checksums.
    """

    def __init__(self, nesting: Nesting | None = None, *, sums_up: bool = False) -> None:
        self.nesting = nesting
        self._is_fixed = nesting is not None
        self.sums_up = sums_up
        self._shapes: list[object] = []

    def begin(self, elements: Iterable[Nest], order: int | None = None) -> None:
        """Begins an epoch. If it has a checksum of its `order`, that stands for all its batches."""
        self._elements = _with_rows(elements)
        self._checksum = order or 0
        self._order = order
        self._next: tuple[Nest, Components, int] | None = None

    def read(self, count: int = BLOCK_BATCHES, seconds: float = math.inf, least: int = 1) -> Block:
        """Returns `count` batches if there are so many. With `seconds`, it may stop after `least`."""
        deadline = time.monotonic() + seconds
        batches = list[Components]()
        rows = []
        size = 0
        checksums, sums_up = [self._checksum], self.sums_up and self._order is None
        with tf.device("CPU:0"):
            self._next = self._next or next(self._elements, None)
            while self._next and len(batches) < count:
                element, parts, length = self._next
                self._note_form(element, parts, length)
                batches.append(parts)
                rows.append(length)
                size += sum(map(_bytes_in, parts))
                checksums.append(checksum(parts, checksums[-1]) if sums_up else checksums[-1])
                self._next = next(self._elements, None)
                is_full = seconds < math.inf and size > BLOCK_BYTES
                if is_full or (len(batches) >= least and time.monotonic() > deadline):
                    break
        self._checksum, nesting = checksums[-1], self.nesting or nesting_of(None)
        return Block(
            nesting, batches, np.array(rows, int), size, not self._next, np.array(checksums)
        )

    def _note_form(self, element: Nest, parts: Components, rows: int) -> None:
        """As in Keras, an axis has a static size until a batch comes with another."""
        cuts = [_cut_of(part, rows) for part in parts]
        shapes = [*cuts, *(() if self._is_fixed else (part.shape[1:] for part in parts))]
        if shapes == self._shapes:
            return
        self._shapes = shapes
        known = self.nesting
        if known:
            cuts = [
                new if old == "rows" else old for old, new in zip(known.cuts, cuts, strict=True)
            ]
        spec = known.spec if known and self._is_fixed else tf.nest.map_structure(_spec_of, element)
        if known and not self._is_fixed:
            pairs = zip(tf.nest.flatten(spec), tf.nest.flatten(known.spec), strict=True)
            joined = [new and new.most_specific_common_supertype([old]) for new, old in pairs]
            spec = tf.nest.pack_sequence_as(spec, joined)
        self.nesting = nesting_of(spec, cuts)


def nesting_of(spec: Nest, cuts: Sequence[Cut] = ()) -> Nesting:
    """Without `cuts`, each tensor has the batch's rows."""
    present = [each for each in tf.nest.flatten(spec) if each is not None]
    return Nesting(tuple(cuts or ["rows" for _ in present]), repr(spec), spec)


def shard_of(nesting: Nesting, stored: Sequence[tuple[Array, Any]], slices: Slices) -> Shard:
    """Makes a shard of each dense tensor's flat values, and its shape in each stored batch."""
    shapes = {str(at): np.array(each, np.int64) for at, (_, each) in enumerate(stored)}
    columns = {
        name: Ragged(values, np.concatenate([[0], np.cumsum(shapes[name].prod(axis=1))]))
        for name, (values, _) in zip(shapes, stored, strict=True)
    }
    return Shard(Schema(nesting=nesting), dict(columns), slices, np.arange(0), shapes)


def checksum(parts: Components, before: int = 0) -> int:
    """Adds a batch to a checksum. Checkpoints store the result."""
    for array in (array for part in parts for array in _dense(part)):
        data = b"".join(array.ravel()) if array.dtype == object else np.ascontiguousarray(array)
        before = zlib.crc32(
            data if isinstance(data, bytes) else data.ravel().view("u1").data, before
        )
    return before


def _with_rows(elements: Iterable[Nest]) -> Iterator[tuple[Nest, Components, int]]:
    """A batch with no rows is no step."""
    for element in elements:
        parts = [
            tf_compat.view(leaf) if isinstance(leaf, tf.Tensor) else leaf
            for leaf in tf.nest.flatten(element)
            if not (leaf is None or isinstance(leaf, tf.experimental.Optional))
        ]
        if rows := _rows_in(parts):
            yield element, parts, rows


def _rows_in(parts: Components) -> int:
    for part in parts:
        if len(part.shape):
            return int(part.shape[0])
    raise InputError("A batch has only scalars, and so no rows. Batch the data: .batch(n).")


def _cut_of(part: Any, rows: int) -> Cut:
    return "whole" if not len(part.shape) else "rows" if part.shape[0] == rows else "share"


def _spec_of(leaf: Any) -> tf.TypeSpec | None:
    if leaf is None or isinstance(leaf, tf.experimental.Optional):
        return None
    return with_open_rows(tf.type_spec_from_value(leaf))


def with_open_rows(spec: tf.TypeSpec | None) -> tf.TypeSpec | None:
    """Returns the spec of any share of a part, or `None` if the part has no tensor."""
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec | tf.SparseTensorSpec):
        return spec if leaves_of(spec) else None
    shape = [None, *spec.shape[1:]][: len(spec.shape)]
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    kind = tf.SparseTensorSpec if isinstance(spec, tf.SparseTensorSpec) else tf.TensorSpec
    return kind(shape, spec.dtype)


def _bytes_in(part: Any) -> int:
    return sum(sum(map(len, x.ravel())) if x.dtype == object else x.nbytes for x in _dense(part))


def _dense(part: Any, rows: slice | None = None) -> list[Array]:
    """Returns the dense arrays that make up a part, or some of its rows."""
    if isinstance(part, np.ndarray):
        return [part if rows is None else part[rows]]
    with tf.device("CPU:0"):
        some = part if rows is None else rows_of(part, rows.start, rows.stop)
    return list(map(tf_compat.view, leaves_of(some)))


def _share(part: Any, start: int, stop: int, total: int) -> list[Array]:
    """Cuts a part that has a length of its own, and adds what `Elements` needs to cut it further."""
    length = part.shape[0]
    rows = slice(share_of(start, total, length), share_of(stop, total, length))
    return [*_dense(part, rows), np.array([start, total, length], np.int64)]
