"""The replicas in this process, and the strategy that joins them to the other workers'."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.comm.ring import Ring
from raydist.engine.compat import keras_compat, tf_compat

T = TypeVar("T")

here = threading.local()
"""In a replica's thread: its `replicas`, its `index` among the local ones, and if it is `active`."""

# Far from the keys that the strategy counts up from 1.
_GATHER_GROUP = 1 << 20
_GATHER_SIZES = [eighths << shift for shift in range(5, 28) for eighths in range(8, 16)]


class Replicas:
    """Runs code on each local replica. With no strategy there is one, and nothing to reduce.

    Attributes:
        count: The replicas of all workers.
        local: The replicas of this worker.
        first: The job-wide id of local replica 0.
        ring: What carries raydist's own sums, if the strategy's collectives don't.
        is_static: Whether steps need fixed shapes.
    """

    is_static = False

    def __init__(self, strategy: Any = None, rank: int = 0, ring: Ring | None = None) -> None:
        self.ring = ring
        self._strategy = strategy
        self.is_distributed = strategy is not None
        self.count: int = strategy.num_replicas_in_sync if strategy else 1
        self.devices: Sequence[str] = (
            strategy.extended.worker_devices if strategy else [_default_device()]
        )
        self.local = len(self.devices)
        self.first = rank * self.local
        self._gathers = [0] * self.local
        # With one each, a replica's gathers are ordered among themselves and not after another's.
        self.tokens = [_token(device) for device in self.devices] if self.count > 1 else []

    @property
    def index(self) -> int:
        """Inside `each`: which local replica this is."""
        return getattr(here, "index", 0)

    @property
    def id(self) -> Any:
        """Inside `each`: which of the job's replicas this is."""
        return self.first + self.index

    def place(self, arrays: Any, *, to_device: bool) -> list[Any]:
        """For each local replica, a structure of arrays as tensors. Text always stays on the host."""

        def on_host(array: Any) -> Any:
            return tf.convert_to_tensor(array, tf.string if array.dtype == object else None)

        def copied(device: str) -> Any:
            with tf.device(device):
                return tf.nest.map_structure(
                    lambda x: x if x.dtype == tf.string else tf.identity(x), host
                )

        with tf.device("CPU:0"):
            host = tf.nest.map_structure(lambda x: x if tf.is_tensor(x) else on_host(x), arrays)
        return [copied(device) if to_device else host for device in self.devices]

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self._strategy.scope() if self._strategy else contextlib.nullcontext()

    def each(self, fn: Callable[[int], T]) -> list[T]:
        """`fn(local index)`, on every local replica."""
        if not self._strategy:
            return [fn(0)]
        results: dict[int, T] = {}

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def on_replica(index: int) -> None:
            here.replicas, here.index, here.graph = self, index, tf.compat.v1.get_default_graph()
            results[index] = fn(index)

        indices = self._strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group - self.first
        )
        self._strategy.run(on_replica, args=(indices,))
        return [results[index] for index in range(self.local)]

    def sum(self, value: Any) -> Any:
        """Inside `each`: the sum over all replicas. In a loop, its shape must stay the same."""
        if self.count == 1:
            return value
        if self.ring:
            return self._around(self.ring.sum, value, value.shape)
        with self._abreast():
            return tf_compat.all_reduce(self._strategy, value)

    def _around(self, call: Callable[[Any], Any], value: Any, shape: Any) -> Any:
        if tf.executing_eagerly():
            return tf.constant(call(np.asarray(value)))
        # Writing to the token before and after keeps the calls in the same order on all workers.
        (token,) = self.tokens
        with tf.control_dependencies([token.assign(0, read_value=False)]):
            result = tf.numpy_function(call, [tf.stop_gradient(value)], value.dtype)
        with tf.control_dependencies([result]):
            token.assign(0, read_value=False)
        result.set_shape(shape)
        return result

    @contextlib.contextmanager
    def _abreast(self) -> Iterator[None]:
        """Local replicas trace a collective side by side, unless it is inside an `if`.

        Stateful ops run in the order of tracing. One replica's that follow the collective must not
        come before another's that lead up to it.
        """
        can_meet = (
            self.local > 1
            and not tf.executing_eagerly()
            and here.graph is tf.compat.v1.get_default_graph()
        )
        meet = tf.distribute.get_replica_context().merge_call if can_meet else lambda _: None
        meet(lambda _: None)
        yield
        meet(lambda _: None)

    def gather(self, words: Any, longest: Any) -> Any:
        """Inside `each`: a row for each replica, which starts with its float32 `words`.

        TensorFlow ties a collective's key to the first shape that it sees, and the strategy's own
        gather has one key for a whole loop. So sizes are rounded up, and each has its own key.
        """
        if self.ring:
            padded = tf.pad(words, [[0, longest - tf.size(words)]])
            return self._around(self.ring.gather, padded, (self.count, None))
        self._gathers[self.index] += 1
        grade = tf.searchsorted(_GATHER_SIZES, [longest + 1])[0]
        own = tf.concat([[float(self.first + self.index)], words], 0)
        own = tf.pad(own, [[0, tf.gather(_GATHER_SIZES, grade) - tf.size(own)]])[None]
        if tf.executing_eagerly():
            # Local replicas take turns then, so none may block in an op.
            return tf.distribute.get_replica_context().all_gather(own, 0)[:, 1:]
        with self._abreast():
            gathered = tf.raw_ops.CollectiveGatherV2(
                input=own,
                group_size=self.count,
                group_key=_GATHER_GROUP,
                instance_key=self._gathers[self.index] % 1024 * len(_GATHER_SIZES) + grade,
                ordering_token=[self.tokens[self.index].handle],
                communication_hint="ring",
            )
        return tf.gather(gathered, tf.argsort(gathered[:, 0]))[:, 1:]

    def copy(self, variable: Any, index: int) -> Any:
        """The plain TensorFlow variable that holds one replica's copy of a variable."""
        return self._copy(backing(variable), index)

    def read(self, variables: Iterable[Any], index: int = 0) -> list[Any]:
        return [self.copy(variable, index).read_value() for variable in variables]

    def set_total(self, variable: Any, value: Any) -> None:
        """Makes a variable read as `value`. Of a replica-local sum, the first replica holds it all."""
        is_split = is_local(variable) and aggregation(variable) == "sum"
        for index in range(self.local):
            copy = self.copy(variable, index)
            copy.assign(tf.zeros_like(copy) if is_split and self.first + index else value)

    def _copy(self, value: Any, index: int) -> Any:
        if not isinstance(value, tf.distribute.DistributedValues):
            return value
        return self._strategy.experimental_local_results(value)[index]

    @contextlib.contextmanager
    def alone(self, variables: Sequence[Any], index: int) -> Iterator[None]:
        """Shows Keras one replica's copies as plain variables, with no strategy in sight.

        What Keras does in here is what it does in one process. No collective may run in here.
        """
        with (
            keras_compat.backed_by(variables, lambda value: self._copy(value, index)),
            tf_compat.no_strategy(),
        ):
            yield

    @contextlib.contextmanager
    def taking_turns(self, layers: Sequence[Any]) -> Iterator[None]:
        """Inside `each`: local replicas share one model, and swap turns at every `merge_call`."""
        if self.local == 1:
            yield
            return
        context = tf.distribute.get_replica_context()
        original = context.merge_call

        def merge_call(*args: Any, **kwargs: Any) -> Any:
            with keras_compat.keeping_added_losses(layers):
                return original(*args, **kwargs)

        context.merge_call = merge_call
        try:
            yield
        finally:
            del context.merge_call

    @contextlib.contextmanager
    def muted_unless(self, active: Any) -> Iterator[None]:
        """Inside `each`: unless `active`, this replica gives zeros to the model's all-reduces."""
        if self.count == 1:
            yield
            return
        context = tf.distribute.get_replica_context()
        original = context.all_reduce

        def all_reduce(reduce_op: Any, value: Any, options: Any = None) -> Any:
            muted = tf.nest.map_structure(lambda each: zero_unless(active, each), value)
            return original(reduce_op, muted, options)

        context.all_reduce, here.active = all_reduce, active
        try:
            yield
        finally:
            del context.all_reduce, here.active


def backing(variable: Any) -> Any:
    """The TensorFlow variable that a variable of either library comes down to."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def is_local(variable: Any) -> bool:
    return bool(backing(variable).synchronization == tf.VariableSynchronization.ON_READ)


def aggregation(variable: Any) -> str:
    return str(backing(variable).aggregation.name.lower())


def _token(device: str) -> Any:
    with tf.device(device):
        return tf.Variable(0.0, trainable=False)


def _default_device() -> str:
    return "GPU:0" if tf.config.list_logical_devices("GPU") else "CPU:0"


def zero_unless(active: Any, value: Any) -> Any:
    """A selection, not a product: zero times NaN is NaN."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(zero_unless(active, value.values), value.indices, value.dense_shape)
    return tf.where(active, value, tf.zeros_like(value))
