"""`Communicator`: the collectives between replicas, and the ways to carry them."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Protocol, TypeVar

import numpy as np
import tensorflow as tf

from raydist.engine.comm import links
from raydist.engine.comm.ring import Ring
from raydist.engine.compat import tf_compat
from raydist.engine.types import Array, Function, Graph, Nest, Strategy, Tensor, Variable

# A collective costs a fixed latency, so fewer is better; the cap bounds the packed copy.
BUCKET_BYTES = 32 << 20
# The ring's latency is far lower. Its small buckets travel while the next are computed, and a large
# gradient goes alone, with no packing. A ring of many workers needs larger ones.
_RING_BUCKET_BYTES, _BYTES_FOR_HOP = 4 << 20, 1 << 19
_UNCOPIED_BYTES = 1 << 20
# Far from the keys that the strategy counts up from 1.
_GROUP = 1 << 20
_SIZES = [eighths << shift for shift in range(5, 28) for eighths in range(8, 16)]
_KEYS = 2**31 // len(_SIZES)

T = TypeVar("T")
Bounds = Sequence[int]
"""Replica r's part of a vector goes from `bounds[r]` to `bounds[r + 1]`."""


class Communicator(Protocol):
    """The collectives between a job's replicas. All call them in one order, inside `Replicas.run`.

    Attributes:
        size: The replicas of all workers.
        bucket_bytes: The most that is worth packing into one all-reduce.
        fixed_shapes: Whether all shapes must be known when a step is compiled.
        tokens: The variables that it writes to in order to keep its calls in order.
        ring: The ring that carries the calls, if any. It counts their time and bytes.
    """

    size: int
    bucket_bytes: int = BUCKET_BYTES
    fixed_shapes: bool = False
    tokens: Sequence[Variable] = ()
    ring: Ring | None = None

    @property
    def variables(self) -> list[Variable]:
        """All that it writes to."""
        return list(self.tokens)

    def forget(self) -> None:
        """On all workers: frees what it has kept for the last model."""
        return

    def after(self, values: Sequence[Tensor]) -> contextlib.AbstractContextManager[object]:
        """Ops in here wait for these, if a collective holds up all computing.

        Each worker orders its ops in its own way. Where one computes before a collective what another
        computes after it, each waits for the other's turn, and that work takes twice as long.
        """
        return contextlib.nullcontext()

    def trips(self, items: Sequence[T]) -> list[Sequence[T]]:
        """In groups to send at once. One that goes alone travels while later ones are computed."""
        return [[item] for item in items]

    def meeting_in(self, loop: Callable[[], T]) -> T:
        """Makes a loop that has collectives in it."""
        return loop()

    def all_reduce(self, value: Tensor) -> Tensor:
        """The sum over all replicas. In a loop, its shape must stay the same."""

    def all_reduce_each(self, values: Sequence[Tensor]) -> list[Tensor]:
        return list(map(self.all_reduce, values))

    def all_reduce_any(self, vector: Tensor) -> Tensor:
        """Likewise for a vector whose length changes from step to step."""
        return self.all_reduce(vector)

    def all_gather(self, value: Tensor, longest: Tensor | None = None) -> Tensor:
        """A row for each replica, which starts with its `value`.

        Unless shapes are fixed, that is a float32 vector, and `longest` is the greatest length.
        """

    def reduce_scatter(self, vectors: Sequence[Tensor], bounds: Sequence[Bounds]) -> list[Tensor]:
        """This replica's part of each vector's sum."""
        return [
            self.all_reduce(vector)[cuts[current.id] : cuts[current.id + 1]]
            for vector, cuts in zip(vectors, bounds, strict=True)
        ]

    def join(
        self, parts: Sequence[Tensor], bounds: Sequence[Bounds], keys: Sequence[Hashable]
    ) -> list[Tensor]:
        """The vectors of which these are this replica's parts. `keys` name them from step to step."""
        return [
            self.all_reduce(tf.pad(part, [[cuts[current.id], cuts[-1] - cuts[current.id + 1]]]))
            for part, cuts in zip(parts, bounds, strict=True)
        ]


class _CurrentReplica(threading.local):
    """The replica whose code this thread runs.

    Attributes:
        index: Its place among this worker's replicas.
        id: Its place among the job's. On a TPU core that is a tensor.
        graph: The graph in which it was started.
        active: Whether it has rows, and so a say in what is aggregated.
    """

    index: int = 0
    id: int | Tensor = 0
    comm: Communicator | None = None
    graph: Graph | None = None
    active: bool | Tensor = True
    on_tpu_core = False


current = _CurrentReplica()


def on_host() -> contextlib.AbstractContextManager[object]:
    """For sizes and offsets, which kernels read from the host. One on a GPU would be copied back."""
    is_compiled = current.on_tpu_core or tf_compat.is_in_xla()
    return contextlib.nullcontext() if is_compiled else tf.device("CPU:0")


def sizes_to_host(sizes: Tensor) -> Tensor:
    """Those that replicas have exchanged. It adds no wait: the host has just waited for NCCL."""
    with on_host():
        return tf.cast(sizes, tf.int32, name="sizes_to_host")


def pad(tensor: Tensor, widths: Nest) -> Tensor:
    """Pads a tensor of any type with its zeros. A GPU pads int64 only as another type's bits."""
    if tensor.dtype == tf.int64:
        return tf.bitcast(tf.pad(tf.bitcast(tensor, tf.float64), widths), tf.int64)
    return tf.pad(tensor, widths, constant_values=tf.zeros((), tensor.dtype))


def not_inlined(fn: Function) -> Nest:
    """TensorFlow's collectives meet only in loops of the same name, and inlining would rename those."""
    return tf.function(fn, autograph=False, experimental_attributes={"_noinline": True})


class SingleCommunicator(Communicator):
    """The collectives of a job with one replica."""

    size = 1

    def all_reduce(self, value: Tensor) -> Tensor:
        return value

    def all_gather(self, value: Tensor, longest: Tensor | None = None) -> Tensor:
        return value[None]


class RingCommunicator(Communicator):
    """Collectives around raydist's own ring, between CPU workers with one replica each."""

    ring: Ring

    def __init__(self, strategy: Strategy, ring: Ring) -> None:
        self.ring = ring
        self.size = strategy.num_replicas_in_sync
        self.tokens = tf_compat.ordering_tokens(strategy)
        self.bucket_bytes = ring_bucket_bytes(links.hops(self.size))
        self._join_token = tf_compat.scratch_variable(tf.int32)
        self._joined: dict[Hashable, list[Variable]] = {}
        self._is_serial = tf.config.threading.get_inter_op_parallelism_threads() == 1

    def after(self, values: Sequence[Tensor]) -> contextlib.AbstractContextManager[object]:
        return tf.control_dependencies(list(values)) if self._is_serial else super().after(values)

    def trips(self, items: Sequence[T]) -> list[Sequence[T]]:
        """With one thread nothing can travel meanwhile, so all share one trip to Python."""
        return [items] if self._is_serial and items else super().trips(items)

    def all_reduce(self, value: Tensor) -> Tensor:
        return self._call([self.ring.sum], [value], [value.shape])[0]

    def all_reduce_each(self, values: Sequence[Tensor]) -> list[Tensor]:
        return self._call([self.ring.sum] * len(values), values, [each.shape for each in values])

    def gather_rows(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        """Of each, all replicas' rows, or none if any replica has none."""
        shapes = [(None, each.shape[1]) for each in matrices]
        return self._call([self.ring.gather_rows] * len(matrices), matrices, shapes)

    def all_gather(self, value: Tensor, longest: Tensor | None = None) -> Tensor:
        padded = tf.pad(value, [[0, longest - tf.size(value)]])
        return self._call([self.ring.gather], [padded], [(self.size, None)])[0]

    def reduce_scatter(self, vectors: Sequence[Tensor], bounds: Sequence[Bounds]) -> list[Tensor]:
        fns = [functools.partial(self.ring.reduce_scatter, bounds=cuts) for cuts in bounds]
        return self._call(fns, vectors, [[np.diff(cuts)[current.id]] for cuts in bounds])

    def join(
        self, parts: Sequence[Tensor], bounds: Sequence[Bounds], keys: Sequence[Hashable]
    ) -> list[Tensor]:
        """Workers may have the results' memory in common, so none of them may write to it.

        TensorFlow would, to the last slice of a tensor that is left. So each is kept for two steps.
        """
        pairs = zip(bounds, keys, strict=True)
        fns = [functools.partial(self.ring.join, bounds=cuts, key=key) for cuts, key in pairs]
        shapes = [cuts[-1:] for cuts in bounds]
        if self.ring.spans_nodes and not tf.executing_eagerly():
            return list(map(self._join_apart, fns, parts, shapes))
        kept = [self._kept(key, part.dtype) for key, part in zip(keys, parts, strict=True)]
        for newer, older in kept:
            older.assign(newer, read_value=False)
        results = self._call(fns, parts, shapes)
        for (newer, _), result in zip(kept, results, strict=True):
            newer.assign(result, read_value=False)
        return results

    def forget(self) -> None:
        self.ring.buffers.clear()
        self._joined.clear()

    @property
    def variables(self) -> list[Variable]:
        return [*self.tokens, self._join_token, *itertools.chain(*self._joined.values())]

    def _kept(self, key: Hashable, dtype: tf.DType) -> list[Variable]:
        if key not in self._joined:
            self._joined[key] = [tf_compat.scratch_variable(dtype) for _ in range(2)]
        return self._joined[key]

    def _join_apart(self, join: Callable[[Array], Array], part: Tensor, shape: object) -> Tensor:
        """On the ring's second lane, and not behind every gradient, as a stateful op would be.

        Reading the token keeps it in order, and keeps TensorFlow from folding it into a constant.
        The result must be used, or TensorFlow leaves the op out.
        """
        inputs = [tf.stop_gradient(part), self._join_token.read_value()]
        joined = tf.numpy_function(lambda own, _: join(own), inputs, part.dtype, stateful=False)
        with tf.control_dependencies([joined]):
            self._join_token.assign([0], read_value=False)
        joined.set_shape(shape)
        return joined

    def _call(
        self,
        fns: Sequence[Callable[[Array], Array]],
        values: Sequence[Tensor],
        shapes: Sequence[object],
    ) -> list[Tensor]:
        """Each function on its value."""
        if tf.executing_eagerly():
            return [tf.constant(fn(np.asarray(x))) for fn, x in zip(fns, values, strict=True)]
        (token,), results = self.tokens, list[Tensor]()
        for trip in self.trips(range(len(values))):
            # Writing to the token before and after keeps the calls in the same order on all workers.
            with tf.control_dependencies([token.assign(0, read_value=False)]):
                made = _in_python([fns[i] for i in trip], [values[i] for i in trip])
            with tf.control_dependencies(made):
                token.assign(0, read_value=False)
            results += made
        for result, shape in zip(results, shapes, strict=True):
            result.set_shape(shape)
        return results


def ring_bucket_bytes(hops: int) -> int:
    return min(max(_RING_BUCKET_BYTES, hops * _BYTES_FOR_HOP), BUCKET_BYTES)


def _in_python(fns: Sequence[Callable[[Array], Array]], values: list[Tensor]) -> list[Tensor]:
    """`numpy_function` copies what goes in, and `py_function` what comes out. Large values take both."""

    def fn(*arrays: Array) -> list[Array]:
        return [each(array) for each, array in zip(fns, arrays, strict=True)]

    values = list(map(tf.stop_gradient, values))
    dtypes = [value.dtype for value in values]
    handed = list[Sequence[Tensor]]()
    if sum((x.shape.num_elements() or 0) * x.dtype.size for x in values) < _UNCOPIED_BYTES:
        return list(tf.numpy_function(fn, values, dtypes))
    handing = tf.py_function(lambda *tensors: handed.append(tensors), values, [])
    with tf.control_dependencies([handing]):
        return list(tf.numpy_function(lambda: fn(*map(tf_compat.view, handed.pop())), [], dtypes))


class TensorFlowCommunicator(Communicator):
    """TensorFlow's collectives: NCCL between GPUs, and gRPC between CPUs that stand in for them.

    Its reduce-scatter is an all-reduce. TensorFlow's own runs on NCCL alone, and hands out the parts
    in an order of devices that it picks itself.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.size = strategy.num_replicas_in_sync
        # NCCL hangs unless all launch in one order, so ours take turns with the strategy's own.
        self.tokens = tf_compat.ordering_tokens(strategy)
        self._sites = [0] * len(self.tokens)

    def meeting_in(self, loop: Callable[[], T]) -> T:
        made: T = not_inlined(loop)()
        return made

    def all_reduce(self, value: Tensor) -> Tensor:
        if value.dtype == tf.bfloat16:
            # TensorFlow gives NCCL no bfloat16. Nor can replicas add its bits in shares, since
            # TensorFlow's all-to-all reaches only the GPUs of one process.
            return tf.cast(self.all_reduce(tf.cast(value, tf.float32)), value.dtype)
        with self._side_by_side():
            return tf_compat.all_reduce(self._strategy, value)

    def all_reduce_any(self, vector: Tensor) -> Tensor:
        if tf.executing_eagerly():
            return self.all_reduce(vector)
        padded, options = self._graded(vector, tf.size(vector))
        with self._side_by_side():
            summed = tf.raw_ops.CollectiveReduceV2(
                input=padded, merge_op="Add", final_op="Id", **options
            )
        return summed[: tf.size(vector)]

    def all_gather(self, value: Tensor, longest: Tensor | None = None) -> Tensor:
        assert longest is not None
        row, options = self._graded(tf.concat([[float(current.id)], value], 0), longest + 1)
        if tf.executing_eagerly():
            # Local replicas take turns then, so none may block in an op.
            return tf.distribute.get_replica_context().all_gather(row[None], 0)[:, 1:]
        with self._side_by_side():
            gathered = tf.raw_ops.CollectiveGatherV2(input=row[None], **options)
        # TensorFlow ranks devices by the links between them, so each row says whose it is.
        is_of = gathered[:, 0] == tf.range(self.size, dtype=tf.float32)[:, None]
        return tf.gather(gathered, tf.argmax(tf.cast(is_of, tf.float32), 1))[:, 1:]

    def join(
        self, parts: Sequence[Tensor], bounds: Sequence[Bounds], keys: Sequence[Hashable]
    ) -> list[Tensor]:
        return list(map(self._join, parts, bounds))

    def _join(self, own: Tensor, bounds: Bounds) -> Tensor:
        sizes = np.diff(bounds).tolist()
        # A gather pads each to the longest, and a sum sends everything twice.
        if own.dtype != tf.float32 or max(sizes) * self.size > 2 * bounds[-1]:
            return super().join([own], [bounds], [None])[0]
        with on_host():
            longest = tf.constant(max(sizes))
        rows = self.all_gather(tf.pad(own, [[0, max(sizes) - sizes[current.id]]]), longest)
        joined = tf.concat([rows[replica, :size] for replica, size in enumerate(sizes)], 0)
        return tf.reshape(joined, bounds[-1:])

    def _graded(self, vector: Tensor, length: Tensor) -> tuple[Tensor, dict[str, object]]:
        """It padded to `length` or a little more, and the options of a collective for that size.

        TensorFlow ties a collective's key to the first shape that it sees, and the strategy's own
        have one key for a whole loop. So sizes are rounded up, and each has its own key.
        """
        # All workers trace their collectives in one order, so the keys agree.
        self._sites[current.index] += 1
        with on_host():
            grade = tf.searchsorted(_SIZES, [length])[0]
            size = tf.gather(_SIZES, grade)
        return pad(vector, [[0, size - tf.size(vector)]]), {
            "group_size": self.size,
            "group_key": _GROUP,
            "instance_key": self._sites[current.index] % _KEYS * len(_SIZES) + grade,
            "ordering_token": [self.tokens[current.index].handle],
            "communication_hint": "nccl",
        }

    @contextlib.contextmanager
    def _side_by_side(self) -> Iterator[None]:
        """Local replicas trace a collective side by side, unless it is inside an `if`.

        Stateful ops run in the order of tracing. One replica's that follow the collective must not
        come before another's that lead up to it.
        """
        is_top_level = current.graph is tf.compat.v1.get_default_graph()
        can_meet = len(self.tokens) > 1 and not tf.executing_eagerly() and is_top_level
        meet = tf.distribute.get_replica_context().merge_call if can_meet else lambda _: None
        meet(lambda _: None)
        yield
        meet(lambda _: None)


class TpuCommunicator(Communicator):
    """Collectives between one host's TPU cores, or between CPUs that stand in for them."""

    fixed_shapes = True

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self.size = strategy.num_replicas_in_sync

    def all_reduce(self, value: Tensor) -> Tensor:
        if self.size == 1:
            return value
        if not isinstance(self._strategy, tf.distribute.TPUStrategy):
            # Every collective is inside a core's loop, where replicas can't meet.
            return tf_compat.all_reduce(self._strategy, value)
        narrow = {tf.float64: tf.float32, tf.int64: tf.int32}.get(value.dtype, value.dtype)
        context = tf.distribute.get_replica_context()
        return tf.cast(context.all_reduce("SUM", tf.cast(value, narrow)), value.dtype)

    def all_gather(self, value: Tensor, longest: Tensor | None = None) -> Tensor:
        is_mine = tf.reshape(tf.range(self.size) == current.id, [-1] + [1] * value.shape.rank)
        return self.all_reduce(tf.where(is_mine, value[None], tf.zeros_like(value[None])))
