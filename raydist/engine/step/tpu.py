"""The loop as a TPU needs it: every shape fixed, and a run as one loop on each core.

The host pads each replica's rows to one size with copies of a real row, which then weigh nothing.
"""

import contextlib
import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from raydist import checks
from raydist.engine.comm.communicator import current
from raydist.engine.comm.replicas import TpuReplicas
from raydist.engine.inputs.batches import ReadyBatch, Rows, Span, map_present
from raydist.engine.model import padding
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.loss import Microbatch, Total
from raydist.engine.model.metrics import Results
from raydist.engine.step.batch import Batch
from raydist.engine.step.microbatches import Microbatches, repeat
from raydist.engine.step.step import CheckedStep
from raydist.engine.step.update import Updater
from raydist.engine.types import Nest, Tensor
from raydist.errors import ConfigError, InputError

# What one launch on the cores takes, unless `steps_per_run` says otherwise.
_STEPS = 32


@dataclasses.dataclass
class _PaddedMicrobatches(Microbatches):
    """Micro-batches that the host has cut and padded. If `guarded`, some rows are padding."""

    @contextlib.contextmanager
    def cut(
        self, rows: Rows, step: Tensor, number: Tensor, total: Total
    ) -> Iterator[tuple[Microbatch, Batch]]:
        size, span = rows.sizes[current.index, 0], Span(0, 0, self.static_rows)
        real = tf.range(self.static_rows) < size if self.guarded else None
        # What is gathered has each core's padding in it, and the noise of one process has none.
        first_row, padded = (
            current.id * self.static_rows,
            self.built.replicas.count * self.static_rows,
        )
        batch = Batch(
            self.reader, rows.packed, span, size, rows.totals, first_row, step, self.training
        )
        joined = self._joined(rows.firsts, self.static_rows, padded, None)
        with self.built.seeds.in_use(), joined:
            yield Microbatch(size, size / rows.totals, total, real=real), batch


class TpuLoop:
    """A `Loop` in which each replica has `padded_rows` rows, of which some may be padding."""

    def __init__(self, microbatches: Microbatches, updater: Updater, padded_rows: int) -> None:
        self._built = built = microbatches.built
        self._reader, self._training = microbatches.reader, microbatches.training
        _check(built, padded=microbatches.guarded, training=self._training)
        assert isinstance(built.replicas, TpuReplicas)
        self._cores, self._padded_rows = built.replicas, padded_rows
        self._steps = built.config.steps_per_run or _STEPS
        padded = _PaddedMicrobatches(
            built, ReadyBatch(self._reader), self._training, microbatches.guarded, padded_rows
        )
        self.body = CheckedStep(padded, updater, traced=True)
        self._launch = self.body.trace(self._loop, microbatches.signature)

    def run(self, rows: Rows, offset: int, steps: int, step: int) -> tuple[Tensor, Results]:
        tables = []
        for done in range(0, steps, self._steps):
            bounds = map(tf.constant, (offset + done, min(steps - done, self._steps)))
            tables.append(self._launch(rows, *bounds, tf.constant(step + done, tf.int64)))
        return tf.concat(tables, 0), self._built.metrics.local_results(training=self._training)

    def _loop(self, rows: Rows, offset: Tensor, steps: Tensor, step: Tensor) -> Tensor:
        # The stacks are always as high, so that nothing is compiled again for a shorter run.
        at = offset + tf.minimum(tf.range(self._steps), steps - 1)
        sizes, firsts, totals = (tf.gather(x, at) for x in (rows.sizes, rows.firsts, rows.totals))
        with tf.device("CPU:0"):
            stacks = [self._stacked(rows, at, core) for core in range(self._cores.local)]

        def on_core(
            stack: Nest, sizes: Tensor, firsts: Tensor, totals: Tensor, steps: Tensor, step: Tensor
        ) -> Nest:
            def take_step(done: Tensor, table: tf.TensorArray) -> tf.TensorArray:
                leaves = iter(stack)
                packed = map_present(lambda _: tf.gather(next(leaves), done), stacks[0])
                size = tf.fill([self._cores.local, 1], tf.gather(sizes, done))
                now = Rows(
                    packed, None, None, size, tf.gather(firsts, done), tf.gather(totals, done)
                )
                row = self.body(now, step + tf.cast(done, tf.int64))[0]
                return table.write(done, tf.cast(row, tf.float32))

            return repeat(0, steps, take_step, tf.TensorArray(tf.float32, size=self._steps)).stack()

        arguments = [
            (_leaves(stack), sizes[:, core, 0], firsts[:, core, 0], totals, steps, step)
            for core, stack in enumerate(stacks)
        ]
        tables = self._cores.launch(on_core, arguments)
        with tf.device("CPU:0"):
            return tf.add_n([tf.cast(table[:steps], tf.float64) for table in tables])

    def _stacked(self, rows: Rows, at: Tensor, core: int) -> Nest:
        """One core's padded batch and features, for each of the steps `at`."""

        def padded(step: Tensor) -> Nest:
            start, size = rows.starts[step, core, 0], tf.maximum(rows.sizes[step, core, 0], 1)
            where = rows.packed[core], Span(rows.elements[step, core], start, start + size)
            features = self._reader.features(*where) if self._built.resolved.is_custom else None
            picks = tf.minimum(tf.range(self._padded_rows), size - 1)
            batch = self._reader.batch(*where)
            return map_present(lambda leaf: tf.gather(_fixed(leaf), picks), (batch, features))

        first = padded(at[0])
        dtypes = [leaf.dtype for leaf in _leaves(first)]
        stacks = iter(tf.map_fn(lambda step: _leaves(padded(step)), at, fn_output_signature=dtypes))
        return map_present(lambda x: tf.ensure_shape(next(stacks), [self._steps, *x.shape]), first)


def _leaves(nest: Nest) -> list[Tensor]:
    return [leaf for leaf in tf.nest.flatten(nest) if leaf is not None]


def _fixed(tensor: Tensor) -> Tensor:
    is_dense = isinstance(tensor, tf.Tensor) and tensor.dtype != tf.string
    if not (is_dense and tensor.shape[1:].is_fully_defined()):
        raise InputError(
            f"A TPU takes numbers in fixed shapes, but the batch has {tensor.dtype.name} of shape "
            f"{tensor.shape}. Give the model's input a fixed length and the Input pad=..., and "
            "turn text into ids in a transform."
        )
    return tensor


def _check(built: BuiltModel, *, padded: bool, training: bool) -> None:
    if built.eager:
        raise ConfigError("run_eagerly can't be honoured on a TPU. Leave it out.")
    if padded and (causes := padding.changed_by(built, training=training)):
        raise InputError(
            "On a TPU a batch that is short, or that the cores don't divide, is padded, and that "
            f"would change {checks.listed(causes, 3)}. Use drop_remainder=True, and a batch_size "
            "that is a multiple of the number of cores."
        )


def refusal(built: BuiltModel, *, padded: bool, training: bool) -> Exception | None:
    """What `TpuLoop` would raise, for a model on any device."""
    reader = built.example.reader

    def cut(packed: Nest, at: Tensor) -> None:
        where = packed, Span(at, at, at + 1)
        features = reader.features(*where) if built.resolved.is_custom else None
        map_present(_fixed, (reader.batch(*where), features))

    try:
        _check(built, padded=padded, training=training)
        signature = reader.signature, tf.TensorSpec((), tf.int32)
        tf.function(cut, autograph=False).get_concrete_function(*signature)
    except (ConfigError, InputError) as error:
        return error
    return None
