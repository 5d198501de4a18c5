"""`StepInput`: cuts a replica's part of a global batch out of a worker's rows."""

import dataclasses
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from raydist.engine.comm import sums
from raydist.engine.comm.communicator import current, on_host, pad, sizes_to_host
from raydist.engine.inputs.batches import BatchLocation, BatchReader, HostReader, Rows, ShardReader
from raydist.engine.model.built import BuiltModel
from raydist.engine.partition.shares import shape_of, zero_unless
from raydist.engine.step import forms
from raydist.engine.step.program import ROWS, BatchForm
from raydist.engine.types import Nest, Tensor

Sizes = dict[tuple[Hashable, ...], Tensor]
"""What a replica's graph is told, by the names that its "given" nodes have."""


class OwnRows(NamedTuple):
    """Where a replica's rows of a step lie, how many of them are real, and their place in the batch."""

    reader: BatchReader
    packed: Nest
    span: BatchLocation
    real: Tensor
    first: Tensor


@dataclasses.dataclass
class _TensorPart:
    """A replica's part of one dense tensor.

    Attributes:
        first: Where its rows begin among those of all replicas.
        count: How many real rows it has.
        shape: That of the whole.
    """

    tensor: Tensor
    first: Tensor
    count: Tensor
    shape: list[Tensor]


class StepInput:
    """Where a step gets its batches. Its methods are for use inside `Replicas.run`.

    Attributes:
        guarded: Whether it copes with a replica that has no rows, which is given a stand-in.
        form: That of all its batches.
    """

    def __init__(self, built: BuiltModel, reader: ShardReader, guarded: bool) -> None:
        self._built = built
        self._comm = built.replicas.comm
        self.reader = reader
        self.guarded = guarded
        self.form = forms.form_of(reader, with_features=built.resolved.is_custom)

    @property
    def signature(self) -> Rows:
        """With the number of rows and steps left open, one trace serves every shard."""
        local = self._built.replicas.local
        bounds = tf.TensorSpec((None, local, self._built.num_microbatches), tf.int32)
        elements = tf.TensorSpec((None, local), tf.int32)
        totals = tf.TensorSpec((None,), tf.int32)
        return Rows([self.reader.signature] * local, elements, bounds, bounds, bounds, totals)

    def inputs(
        self, rows: Rows, form: BatchForm, used: Collection[int]
    ) -> tuple[list[Tensor], Sizes]:
        """Returns this replica's tensors for a step that was traced for `form`, and their sizes.

        Only those that are `used` are brought into line with the other replicas'.
        """
        parts = self._parts(rows, used)
        tensors = [part.tensor for part in parts]
        sizes = Sizes()
        pairs = enumerate(zip(self.form.operands, form.operands, strict=True))
        whole = [at for at, (own, wanted) in pairs if own.cut != wanted.cut and at in used]
        for at, tensor in zip(whole, self._joined([parts[at] for at in whole]), strict=True):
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

    def whole(self, rows: Rows) -> forms.Given:
        """Returns the global batch, on every replica."""
        parts = self._parts(rows, range(len(self.form.operands)))
        joined = iter(self._joined([part for part in parts if part.shape]))
        return forms.Given(self.form, [next(joined) if x.shape else x.tensor for x in parts])

    def shapes(self, rows: Rows) -> Tensor:
        """Returns the shapes of the global batch's dense tensors, end to end."""
        parts = self._parts(rows, range(len(self.form.operands)))
        with on_host():
            return tf.stack([size for part in parts for size in part.shape])

    def own(self, rows: Rows) -> OwnRows:
        built, index = self._built, current.index
        with on_host():
            start, first = rows.starts[index, 0], rows.firsts[index, 0]
            count = tf.reduce_sum(rows.sizes[index])
            size = tf.maximum(count, 1) if self.guarded else count
            span = BatchLocation(rows.elements[index], start, start + size)
        reader = self.reader if built.config.prefetch_to_device else HostReader(self.reader)
        return OwnRows(reader, rows.packed[index], span, count, first)

    def _parts(self, rows: Rows, used: Collection[int]) -> list[_TensorPart]:
        (reader, packed, span, count, first) = self.own(rows)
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
        """Makes the replicas' parts those of one batch."""
        operands = self.form.operands
        sparse = [at for x, at in forms.places(self.form) if isinstance(x, tf.SparseTensorSpec)]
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
        if self.guarded or any(operands[at].cut == "share" for at in cut):
            kept = [part.tensor for part in members]
            filled = tf.cond(is_any_empty, lambda: self._with_stand_ins(members), lambda: kept)
            for part, tensor in zip(members, tf.nest.flatten(filled), strict=True):
                part.tensor = tensor
        scalars = [parts[at] for at in used if operands[at].cut == "whole"]
        terms = [zero_unless(_has_first_row(part), part.tensor) for part in scalars]
        for part, tensor in zip(scalars, sums.all_sum(self._comm, terms), strict=True):
            part.tensor = tensor

    def _measure(self, parts: Sequence[_TensorPart], cuts: Sequence[str]) -> Tensor:
        """Gives the parts the shapes of the whole. Returns whether any replica's has no rows."""
        with on_host():
            own = [
                size
                for part in parts
                for size in (part.count, *(x * tf.minimum(part.count, 1) for x in part.shape[1:]))
            ]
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

    def _with_stand_ins(self, parts: Sequence[_TensorPart]) -> list[Tensor]:
        """A part with no rows gets the whole's first, which is sure to suit the step's shapes."""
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

    def _joined(self, parts: Sequence[_TensorPart]) -> list[Tensor]:
        if self._comm.size == 1:
            return [part.tensor for part in parts]
        terms = [_padded(part.tensor, part.count, part.first, part.shape) for part in parts]
        return sums.all_sum(self._comm, terms)


def _has_first_row(part: _TensorPart) -> Tensor:
    with on_host():
        return tf.equal(part.first, 0) & (part.count > 0)


def _padded(tensor: Tensor, count: Tensor, first: Tensor, shape: Sequence[Tensor]) -> Tensor:
    """Returns a tensor of that shape, which has `count` of these rows from `first` on, and zeros."""
    own = tf.shape(tensor)
    with on_host():
        before = tf.stack([first, *[0] * (len(shape) - 1)])
        kept = tf.minimum(own, tf.stack([count, *shape[1:]]))
        widths = tf.stack([before, tf.stack(shape) - before - kept], 1)
    real = tf.slice(tensor, [0] * len(shape), kept)
    padded = pad(real, widths)
    padded.set_shape([None, *tensor.shape[1:]] if tf.inside_function() else None)
    return padded
