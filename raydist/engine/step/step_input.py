"""Cuts a replica's part of the global batch out of its worker's shard, inside the graph."""

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from raydist.engine.comm import sums
from raydist.engine.comm.communicator import current, on_host, pad, sizes_to_host
from raydist.engine.inputs.batches import BatchLocation, BatchReader, HostReader, Rows, ShardReader
from raydist.engine.model.built import BuiltModel
from raydist.engine.partition.resharding import shape_of, zero_unless
from raydist.engine.step import forms
from raydist.engine.step.program import ROWS, BatchForm
from raydist.engine.types import Nest, Tensor

Sizes = dict[tuple[Hashable, ...], Tensor]
"""The sizes and offsets that a replica's graph takes, by the names of its "given" nodes."""


class OwnRows(NamedTuple):
    """Locates a replica's rows of one step.

    Attributes:
        span: Where the rows lie in `packed`.
        real: How many of them are not padding.
        first: The index of the first one in the global batch.
    """

    reader: BatchReader
    packed: Nest
    span: BatchLocation
    real: Tensor
    first: Tensor


@dataclasses.dataclass
class _TensorPart:
    """Holds a replica's part of one dense tensor.

    Attributes:
        first: Where its rows begin among those of all replicas.
        count: How many real rows it has.
        shape: The shape of the whole tensor, over all replicas.
    """

    tensor: Tensor
    first: Tensor
    count: Tensor
    shape: list[Tensor]


class StepInput:
    """Gives a step its batch, from one reader's shards. Call its methods inside `Replicas.run`.

    Attributes:
        has_padding: Whether a replica may have no rows. It is then given a dummy row.
        form: The open form of all the reader's batches.
    """

    def __init__(self, built: BuiltModel, reader: ShardReader, has_padding: bool) -> None:
        self._built = built
        self._comm = built.replicas.comm
        self.reader = reader
        self.has_padding = has_padding
        self.form = forms.form_of(reader, with_features=built.resolved.is_custom)

    @property
    def signature(self) -> Rows:
        """Returns a shard's specs. Rows and steps are left open, so one trace serves all."""
        local = self._built.replicas.local
        bounds = tf.TensorSpec((None, local, self._built.num_microbatches), tf.int32)
        elements = tf.TensorSpec((None, local), tf.int32)
        totals = tf.TensorSpec((None,), tf.int32)
        return Rows([self.reader.signature] * local, elements, bounds, bounds, bounds, totals)

    def inputs(
        self, rows: Rows, form: BatchForm, used: Collection[int]
    ) -> tuple[list[Tensor], Sizes]:
        """Returns this replica's tensors for a step that was traced for `form`, and their sizes.

        Only the tensors whose indices are in `used` are aligned with the other replicas'.
        """
        parts = self._parts(rows, used)
        tensors = [part.tensor for part in parts]
        sizes = Sizes()
        pairs = enumerate(zip(self.form.operands, form.operands, strict=True))
        whole = [at for at, (own, wanted) in pairs if own.cut != wanted.cut and at in used]
        for at, tensor in zip(whole, self._all_gather([parts[at] for at in whole]), strict=True):
            tensors[at] = tensor
        for at, (part, operand) in enumerate(zip(parts, self.form.operands, strict=True)):
            if operand.cut != "whole":
                sizes["first", at] = part.first
                sizes["count", at] = part.count
                sizes["size", operand.shape[0]] = part.shape[0]
        sizes["size", ROWS] = rows.totals
        for tensor, operand in zip(tensors, form.operands, strict=True):
            static = [size if isinstance(size, int) else None for size in operand.shape]
            if operand.cut != "whole" and self._comm.size > 1:
                static[0] = None
            tensor.set_shape(static)
        return tensors, sizes

    def whole(self, rows: Rows) -> forms.DenseBatchReader:
        """Gathers the global batch on every replica, and returns a reader of it."""
        parts = self._parts(rows, range(len(self.form.operands)))
        gathered = iter(self._all_gather([part for part in parts if part.shape]))
        tensors = [next(gathered) if part.shape else part.tensor for part in parts]
        return forms.DenseBatchReader(self.form, tensors)

    def shapes(self, rows: Rows) -> Tensor:
        """Returns the shapes of the global batch's dense tensors, concatenated."""
        parts = self._parts(rows, range(len(self.form.operands)))
        with on_host():
            return tf.stack([size for part in parts for size in part.shape])

    def own(self, rows: Rows) -> OwnRows:
        """Returns where this replica's rows are, without reading them."""
        built = self._built
        index = current.index
        with on_host():
            start = rows.starts[index, 0]
            first = rows.firsts[index, 0]
            count = tf.reduce_sum(rows.sizes[index])
            size = tf.maximum(count, 1) if self.has_padding else count
            span = BatchLocation(rows.elements[index], start, start + size)
        reader = self.reader if built.config.prefetch_to_device else HostReader(self.reader)
        return OwnRows(reader, rows.packed[index], span, count, first)

    def _parts(self, rows: Rows, used: Collection[int]) -> list[_TensorPart]:
        """Reads this replica's part of each dense tensor, and aligns those in `used` if need be."""
        reader, packed, span, count, first = self.own(rows)
        operands = self.form.operands
        batch = forms.read(reader, packed, span, with_features=self._built.resolved.is_custom)
        with on_host():
            tensors = forms.flatten(batch, span.stop - span.start)
        parts = []
        for tensor, operand in zip(tensors, operands, strict=True):
            shape = shape_of(tensor)
            if operand.cut == "share":
                with on_host():
                    parts.append(_TensorPart(tensor, 0, shape[0] * tf.minimum(count, 1), shape))
            else:
                parts.append(_TensorPart(tensor, first, count, shape and [rows.totals, *shape[1:]]))
        # Columns come padded to the global batch's longest list, but each pipeline pads its own.
        is_settled = all(
            operands[at].cut == "rows" and not (self.form.is_element and None in operands[at].shape)
            for at in used
        )
        if self._comm.size > 1 and not is_settled:
            self._align(parts, used)
        return parts

    def _align(self, parts: Sequence[_TensorPart], used: Collection[int]) -> None:
        """Changes the replicas' parts in place, so that together they form one batch.

        It shifts sparse indices, pads inner axes alike, gives empty parts a dummy row, and
        broadcasts the tensors that aren't split.
        """
        operands = self.form.operands
        sparse = [
            at for x, at in forms.leaf_offsets(self.form) if isinstance(x, tf.SparseTensorSpec)
        ]
        sparse = [at for at in sparse if at + 1 in used]
        cut = sorted(at for at in {*used, *sparse} if operands[at].cut != "whole")
        is_any_empty = self._measure([parts[at] for at in cut], [operands[at].cut for at in cut])
        for at in sparse:
            with on_host():
                column = tf.one_hot(0, parts[at + 1].tensor.shape[1], dtype=tf.int64)
                parts[at + 1].tensor += column * tf.cast(parts[at].first, tf.int64)
        members = [parts[at] for at in cut]
        for part in members:
            part.tensor = _padded(part.tensor, part.count, 0, [part.count, *part.shape[1:]])
        if self.has_padding or any(operands[at].cut == "share" for at in cut):
            kept = [part.tensor for part in members]
            filled = tf.cond(is_any_empty, lambda: self._with_dummy_rows(members), lambda: kept)
            for part, tensor in zip(members, tf.nest.flatten(filled), strict=True):
                part.tensor = tensor
        scalars = [parts[at] for at in used if operands[at].cut == "whole"]
        terms = [zero_unless(_has_first_row(part), part.tensor) for part in scalars]
        for part, tensor in zip(scalars, sums.all_sum(self._comm, terms), strict=True):
            part.tensor = tensor

    def _measure(self, parts: Sequence[_TensorPart], cuts: Sequence[str]) -> Tensor:
        """Exchanges sizes with the other replicas, and sets each part's `shape` and `first`.

        Returns whether any replica has a part with no rows.
        """
        with on_host():
            own = []
            for part in parts:
                own.append(part.count)
                # A dummy row's sizes must not count.
                own += [size * tf.minimum(part.count, 1) for size in part.shape[1:]]
            term = tf.one_hot(current.id, self._comm.size, dtype=tf.int32)[:, None] * (own or [1])
            term = tf.cast(term, tf.float64)
        table = sizes_to_host(sums.all_sum(self._comm, [term])[0])
        with on_host():
            columns = iter(tf.unstack(table, axis=1))
            counts = []
            for part, cut in zip(parts, cuts, strict=True):
                counts.append(next(columns))
                if cut == "share":
                    part.first = tf.reduce_sum(counts[-1][: current.id]) * tf.minimum(part.count, 1)
                    part.shape[0] = tf.reduce_sum(counts[-1])
                for axis in range(1, len(part.shape)):
                    longest = tf.reduce_max(next(columns))
                    part.shape[axis] = part.tensor.shape[axis] or longest
            return tf.equal(tf.reduce_min(counts or [1]), 0)

    def _with_dummy_rows(self, parts: Sequence[_TensorPart]) -> list[Tensor]:
        """Returns the parts' tensors, with a dummy row in each that is empty.

        The dummy is the batch's first row, which is sure to suit the step's shapes.
        """
        terms = []
        for part in parts:
            with on_host():
                own = tf.cast(_has_first_row(part), tf.int32)
                wanted = tf.minimum(part.shape[0], 1)
            terms.append(_padded(part.tensor, own, 0, [wanted, *part.shape[1:]]))
        filled = []
        for part, row in zip(parts, sums.all_sum(self._comm, terms), strict=True):
            with on_host():
                missing = 1 - tf.minimum(part.count, 1)
            filled.append(tf.concat([part.tensor, row[:missing]], 0))
            filled[-1].set_shape([None, *part.tensor.shape[1:]])
        return filled

    def _all_gather(self, parts: Sequence[_TensorPart]) -> list[Tensor]:
        """Returns the whole tensor of each part."""
        if self._comm.size == 1:
            return [part.tensor for part in parts]
        terms = [_padded(part.tensor, part.count, part.first, part.shape) for part in parts]
        return sums.all_sum(self._comm, terms)


def _has_first_row(part: _TensorPart) -> Tensor:
    with on_host():
        return tf.equal(part.first, 0) & (part.count > 0)


def _padded(tensor: Tensor, count: Tensor, first: Tensor, shape: Sequence[Tensor]) -> Tensor:
    """Returns zeros of this `shape`, with the tensor's first `count` rows from row `first`."""
    own = tf.shape(tensor)
    with on_host():
        before = tf.stack([first, *[0] * (len(shape) - 1)])
        kept = tf.minimum(own, tf.stack([count, *shape[1:]]))
        widths = tf.stack([before, tf.stack(shape) - before - kept], 1)
    real = tf.slice(tensor, [0] * len(shape), kept)
    padded = pad(real, widths)
    padded.set_shape([None, *tensor.shape[1:]] if tf.inside_function() else None)
    return padded
