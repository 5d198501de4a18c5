"""The step as a TPU needs it: every shape fixed, and a run as one loop on each core.

The host pads each replica's rows to one size with copies of a real row, which then weigh nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import tensorflow as tf

from raydist import checks
from raydist.engine import exactness
from raydist.engine.comm.replicas import Replicas, backing, here
from raydist.engine.compat import keras_compat
from raydist.engine.step import loss
from raydist.engine.step.batch import Batch
from raydist.engine.step.loop import Loop
from raydist.engine.step.microbatches import Parts, Rows, repeat
from raydist.errors import ConfigError, InputError

if TYPE_CHECKING:
    from raydist.engine.model.built import BuiltModel

T = TypeVar("T")

# What one launch on the cores takes, unless `steps_per_run` says otherwise.
_STEPS = 32


class TpuReplicas(Replicas):
    """One host's TPU cores. The strategy traces a step once, for all of them."""

    is_static = True

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy)
        self._is_tpu = isinstance(strategy, tf.distribute.TPUStrategy)

    @property
    def id(self) -> Any:
        return getattr(here, "core", self.index)

    def place(self, arrays: Any, *, to_device: bool) -> list[Any]:
        return super().place(arrays, to_device=False)

    def launch(self, fn: Callable[..., Any], by_core: Sequence[Any]) -> list[Any]:
        """`fn(its arguments)` on every core."""

        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def on_core(arguments: Any) -> Any:
            here.core = tf.distribute.get_replica_context().replica_id_in_sync_group
            here.index = 0 if self._is_tpu else int(tf.get_static_value(here.core))
            try:
                return (fn if self._is_tpu or self.count == 1 else _apart(fn))(*arguments)
            finally:
                del here.core, here.index

        spread = self._strategy.experimental_distribute_values_from_function(
            lambda context: by_core[context.replica_id_in_sync_group]
        )
        # One core is a strategy's plainest case, which XLA can compile on a CPU too.
        compiled = self.count == 1 and not self._is_tpu
        run = tf.function(self._strategy.run, jit_compile=True, autograph=False)
        results = (run if compiled else self._strategy.run)(on_core, args=(spread,))
        return list(self._strategy.experimental_local_results(results))

    def each(self, fn: Callable[[int], T]) -> list[T]:
        if not hasattr(here, "core"):
            return super().each(fn)
        return [fn(self.index)] * self.local

    def sum(self, value: Any) -> Any:
        if not self._is_tpu or self.count == 1:
            return super().sum(value)
        narrow = {tf.float64: tf.float32, tf.int64: tf.int32}.get(value.dtype, value.dtype)
        context = tf.distribute.get_replica_context()
        return tf.cast(context.all_reduce("SUM", tf.cast(value, narrow)), value.dtype)

    @contextlib.contextmanager
    def _abreast(self) -> Iterator[None]:
        """Every collective is inside a core's loop, where replicas can't meet."""
        yield

    def _copy(self, value: Any, index: int) -> Any:
        on_tpu = self._is_tpu and hasattr(here, "core")
        return backing(value) if on_tpu else super()._copy(value, index)


def _apart(fn: Callable[..., Any]) -> Any:
    """CPUs' collectives meet only in loops of the same name, and inlining would rename them."""
    return tf.function(fn, autograph=False, experimental_attributes={"_noinline": True})


class _Padded:
    """A `Reader` of one core's stacks, which hold a padded batch for each step."""

    signature = None

    def __init__(self, require_inputs: Callable[[], None]) -> None:
        self.require_inputs = require_inputs

    def batch(self, packed: Any, element: Any, start: Any, stop: Any) -> Any:
        return packed[0]

    def features(self, packed: Any, element: Any, start: Any, stop: Any) -> Any:
        return packed[1]


class _MaskedParts(Parts):
    """If `guarded`, some rows are padding."""

    rows_each: int

    @contextlib.contextmanager
    def one(
        self, rows: Rows, step: Any, part: Any, total: Callable[[Any], Any]
    ) -> Iterator[tuple[loss.Microbatch, Batch]]:
        net, index = self.net, self.net.replicas.index
        size = rows.sizes[index, 0]
        real = tf.range(self.rows_each) < size if self.guarded else None
        where = rows.packed, 0, 0, self.rows_each
        batch = Batch(self.reader, where, size, rows.totals, step, training=self.training)
        net.seeds.reset(index, step, part)
        with keras_compat.using_global_seed_generator(net.seeds.generator):
            yield loss.Microbatch(size, size / rows.totals, total, real=real), batch


class StaticLoop:
    """Stands in for a `Loop`. Each replica has `rows_each` rows, of which some may be padding."""

    def __init__(self, parts: Parts, rows_each: int) -> None:
        self._net = net = parts.net
        _check(net, padded=parts.guarded, training=parts.training)
        assert isinstance(net.replicas, TpuReplicas)
        self._cores, self._reader, self._training = net.replicas, parts.reader, parts.training
        self._rows_each, self._steps = rows_each, net.config.steps_per_run or _STEPS
        reader = _Padded(parts.reader.require_inputs)
        masked = _MaskedParts(net, reader, training=parts.training, guarded=parts.guarded)
        masked.rows_each = rows_each
        self._loop = Loop(masked, traced=True, compiled=False)
        scalars = [tf.TensorSpec((), kind) for kind in (tf.int32, tf.int32, tf.int64)]
        self._launch = tf.function(self._run, autograph=False).get_concrete_function(
            parts.signature, *scalars
        )
        if parts.training and net.rehearsed is None:
            self._loop.check(self._launch)
        self.names, self.notes = self._loop.names, self._loop.notes

    def run(self, rows: Rows, offset: Any, steps: Any, step: Any) -> tuple[Any, Any]:
        tables = [
            self._launch(rows, offset + done, tf.minimum(steps - done, self._steps), step + done)
            for done in range(0, int(steps), self._steps)
        ]
        return tf.concat(tables, 0), self._net.metrics.local_results(training=self._training)

    def _run(self, rows: Rows, offset: Any, steps: Any, step: Any) -> Any:
        # The stacks are always as high, so that nothing is compiled again for a shorter run.
        at = offset + tf.minimum(tf.range(self._steps), steps - 1)
        sizes, totals = (tf.gather(each, at) for each in (rows.sizes, rows.totals))
        with tf.device("CPU:0"):
            stacks = [self._stacked(rows, at, core) for core in range(self._cores.local)]
        present = [[each for each in tf.nest.flatten(own) if each is not None] for own in stacks]

        def on_core(stack: Any, sizes: Any, totals: Any, steps: Any, step: Any) -> Any:
            def one(done: Any) -> Any:
                leaves = iter(stack)
                packed = tf.nest.map_structure(
                    lambda each: None if each is None else tf.gather(next(leaves), done), stacks[0]
                )
                size = tf.fill([self._cores.local, 1], tf.gather(sizes, done))
                now = Rows(packed, None, None, size, tf.gather(totals, done))
                return tf.cast(self._loop.one(now, step + tf.cast(done, tf.int64))[0], tf.float32)

            table = tf.TensorArray(tf.float32, size=self._steps)
            return repeat(
                0, steps, lambda done, t: (done + 1, t.write(done, one(done))), table
            ).stack()

        tables = self._cores.launch(
            on_core,
            [(own, sizes[:, core, 0], totals, steps, step) for core, own in enumerate(present)],
        )
        with tf.device("CPU:0"):
            return tf.add_n([tf.cast(each[:steps], tf.float64) for each in tables])

    def _stacked(self, rows: Rows, at: Any, core: int) -> Any:
        def padded(step: Any) -> Any:
            start, size = rows.starts[step, core, 0], tf.maximum(rows.sizes[step, core, 0], 1)
            where = rows.packed[core], rows.elements[step, core], start, start + size
            features = self._reader.features(*where) if self._net.program.is_custom else None
            picks = tf.minimum(tf.range(self._rows_each), size - 1)
            return tf.nest.map_structure(
                lambda each: None if each is None else tf.gather(_fixed(each), picks),
                (self._reader.batch(*where), features),
            )

        first = padded(at[0])
        stacked = iter(
            tf.map_fn(
                lambda step: [each for each in tf.nest.flatten(padded(step)) if each is not None],
                at,
                fn_output_signature=[e.dtype for e in tf.nest.flatten(first) if e is not None],
            )
        )
        return tf.nest.map_structure(
            lambda each: (
                None if each is None else tf.ensure_shape(next(stacked), [self._steps, *each.shape])
            ),
            first,
        )


def _fixed(tensor: Any) -> Any:
    is_dense = isinstance(tensor, tf.Tensor) and tensor.dtype != tf.string
    if not (is_dense and tensor.shape[1:].is_fully_defined()):
        raise InputError(
            f"A TPU takes numbers in fixed shapes, but the batch has {tensor.dtype.name} of shape "
            f"{tensor.shape}. Give the model's input a fixed length and the Input pad=..., and "
            "turn text into ids in a transform."
        )
    return tensor


def _check(net: "BuiltModel", *, padded: bool, training: bool) -> None:
    for name, is_set in (("eager", net.eager), ("accumulate", net.parts > 1)):
        if is_set:
            raise ConfigError(f"{name} can't be honoured on a TPU. Leave it out.")
    if padded and (causes := exactness.changed_by_padding(net, training=training)):
        raise InputError(
            "On a TPU a batch that is short, or that the cores don't divide, is padded, and that "
            f"would change {checks.listed(causes, 3)}. Use drop_remainder=True, and a batch_size "
            f"that is a multiple of {net.replicas.count}."
        )
