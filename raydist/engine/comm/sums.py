"""Sums and gathers tensors of any type and shape over all replicas, in few collectives.

Where all replicas but one give zeros, a sum is also a gather or a broadcast. So `all_sum` takes
text and booleans too, whose zeros are "" and False.
"""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from raydist.engine.comm import gradients
from raydist.engine.comm.communicator import Communicator, current, on_host, sizes_to_host
from raydist.engine.types import Function, Tensor


def all_sum(comm: Communicator, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns each tensor's sum over all replicas.

    A tensor must have one shape on all replicas, which may change from step to step.
    """
    texts = {at: _sum_text(comm, x) for at, x in enumerate(tensors) if x.dtype == tf.string}
    sent = {at: _sendable(x) for at, x in enumerate(tensors) if at not in texts}
    # A GPU can't split int64 as buckets are split.
    fixed = {at: x for at, x in sent.items() if x.shape.is_fully_defined() and x.dtype != tf.int64}
    totals = dict(zip(fixed, gradients.all_reduce(comm, list(fixed.values())), strict=True))
    for dtype in dict.fromkeys(x.dtype for at, x in sent.items() if at not in fixed):
        members = {at: x for at, x in sent.items() if at not in fixed and x.dtype == dtype}
        totals.update(zip(members, _sum_any(comm, list(members.values())), strict=True))
    return [
        texts[at] if at in texts else _cast_back(x.dtype, totals[at])
        for at, x in enumerate(tensors)
    ]


def _sendable(tensor: Tensor) -> Tensor:
    """Casts a tensor to float32, float64 or int64, which every communicator adds without loss."""
    dtype = tensor.dtype
    if dtype.is_complex:
        return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)])
    if dtype.size <= 2 or dtype.is_floating:
        return tensor if dtype == tf.float64 else tf.cast(tensor, tf.float32)
    return tf.cast(tensor, tf.int64)


def _cast_back(dtype: tf.DType, total: Tensor) -> Tensor:
    """Casts a sum back to the type that its tensor had before `_sendable`."""
    if dtype == tf.int32:
        return sizes_to_host(total)
    return tf.complex(*tf.unstack(total, 2)) if dtype.is_complex else tf.cast(total, dtype)


def _sum_any(comm: Communicator, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Sums tensors of one type, whose shapes may change between steps, in one collective."""
    packed = tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
    sizes = list(map(tf.size, tensors))
    with on_host():
        ends = tf.unstack(tf.cumsum([0, *sizes]), len(sizes) + 1)
    total = tf.ensure_shape(comm.all_reduce_any(packed), [None])
    parts = [total[start:stop] for start, stop in itertools.pairwise(ends)]
    return [tf.reshape(part, tf.shape(x)) for part, x in zip(parts, tensors, strict=True)]


def _sum_text(comm: Communicator, text: Tensor) -> Tensor:
    """Sums strings that only one replica each has: first their lengths, and then their bytes."""
    with on_host():
        flat = tf.reshape(text, [-1])
        own = tf.strings.length(flat)
    lengths = sizes_to_host(all_sum(comm, [tf.cast(own, tf.float64)])[0])
    with on_host():
        starts = tf.cumsum(lengths, exclusive=True)
        places = tf.ragged.range(starts, starts + own).flat_values
        codes = tf.io.decode_raw(tf.strings.reduce_join(flat), tf.uint8)
        term = tf.scatter_nd(places[:, None], tf.cast(codes, tf.float32), [tf.reduce_sum(lengths)])
    codes = sizes_to_host(all_sum(comm, [term])[0])
    with on_host():
        characters = tf.strings.reduce_join(
            tf.gather([bytes([code]) for code in range(256)], codes)
        )
        return tf.reshape(tf.strings.substr(characters, starts, lengths), tf.shape(text))


class BatchCollectives:
    """Sums and gathers tensors across replicas in the middle of a forward pass, with gradients.

    A replica that is not `active` contributes nothing.

    `exact_dtype` is the widest float that the devices can sum.
    """

    def __init__(self, comm: Communicator, active: Tensor | None) -> None:
        self._comm = comm
        self._active = active
        self.exact_dtype = tf.float32 if comm.fixed_shapes else tf.float64

    def sum(self, vector: Tensor) -> Tensor:
        """Returns the sum over all replicas. Its gradient is the sum of the replicas' gradients."""
        is_fixed = vector.shape.is_fully_defined()
        all_reduce = self._comm.all_reduce if is_fixed else self._comm.all_reduce_any

        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def summed(term: Tensor) -> tuple[Tensor, Function]:
            def backward(upstream: Tensor) -> Tensor:
                return self.sum(tf.ensure_shape(tf.convert_to_tensor(upstream), term.shape))

            return all_reduce(term), backward

        return summed(self._if_active(vector))

    def gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Returns all replicas' rows of each tensor, in order. Other axes are padded with zeros."""
        shapes, offsets = self._lay_out(tensors)
        placed = list(map(self._place, tensors, shapes, offsets))
        for dtype in dict.fromkeys(tensor.dtype for tensor in placed):
            members = [at for at, tensor in enumerate(placed) if tensor.dtype == dtype]
            packed = tf.concat([tf.reshape(placed[at], [-1]) for at in members], 0)
            pieces = tf.split(self.sum(packed), [tf.size(placed[at]) for at in members])
            for at, piece in zip(members, pieces, strict=True):
                placed[at] = tf.reshape(piece, shapes[at])
        return list(map(_like, placed, tensors))

    def _if_active(self, tensor: Tensor) -> Tensor:
        return tensor if self._active is None else gradients.zero_unless(self._active, tensor)

    def _lay_out(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns each tensor's gathered shape, and the offset of this replica's rows in it."""
        size = self._comm.size
        if self._comm.fixed_shapes:
            shapes = [[size * tensor.shape[0], *tensor.shape[1:]] for tensor in tensors]
            return shapes, [current.id * tensor.shape[0] for tensor in tensors]
        own = tf.cast(tf.concat(list(map(tf.shape, tensors)), 0), tf.float64)
        own = self._if_active(own)
        table = self._comm.all_reduce(tf.one_hot(current.id, size, dtype=tf.float64)[:, None] * own)
        tables = tf.split(sizes_to_host(table), [tensor.shape.rank for tensor in tensors], 1)
        shapes = [
            tf.concat([tf.reduce_sum(t[:, :1], 0), tf.reduce_max(t[:, 1:], 0)], 0) for t in tables
        ]
        return shapes, [tf.reduce_sum(each[: current.id, 0]) for each in tables]

    def _place(self, tensor: Tensor, shape: Tensor, offset: Tensor) -> Tensor:
        """Pads a tensor with zeros to its gathered shape, in a type that sums without loss."""
        is_short = tensor.dtype == tf.bool or (tensor.dtype.is_floating and tensor.dtype.size <= 4)
        tensor = tf.cast(tensor, tf.float32 if is_short else self.exact_dtype)
        if self._comm.fixed_shapes:
            is_mine = tf.range(self._comm.size) == current.id
            is_mine = tf.reshape(is_mine, [-1] + [1] * tensor.shape.rank)
            return tf.reshape(tf.where(is_mine, tensor[None], tf.zeros_like(tensor[None])), shape)
        rank = tensor.shape.rank
        if self._active is not None:
            with on_host():
                is_active = tf.cast(self._active, tf.int32)
            tensor = tf.slice(tensor, [0] * rank, tf.shape(tensor) * is_active)
        before = tf.stack([offset, *[0] * (rank - 1)])
        return tf.pad(tensor, tf.stack([before, shape - before - tf.shape(tensor)], 1))


def can_gather(value: object) -> bool:
    """Returns whether a value is a dense tensor of real numbers or booleans, and no scalar."""
    if not isinstance(value, tf.Tensor) or not value.shape.rank:
        return False
    return bool(value.dtype.is_floating or value.dtype.is_integer or value.dtype == tf.bool)


def _like(gathered: Tensor, tensor: Tensor) -> Tensor:
    """Gives a gathered tensor the type of `tensor`, and its static shape but for the rows."""
    gathered = tf.cast(gathered, tensor.dtype)
    if not tf.executing_eagerly():
        gathered.set_shape([None, *tensor.shape[1:]])
    return gathered
