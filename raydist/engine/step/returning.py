"""Runs steps that return tensors, such as predictions, and collects each replica's rows of them."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from raydist.engine.comm.communicator import on_host
from raydist.engine.comm.replicas import TpuReplicas
from raydist.engine.compat import tf_compat, trace_compat
from raydist.engine.inputs.batches import BatchLocation, Rows
from raydist.engine.model.built import BuiltModel
from raydist.engine.step import loop
from raydist.engine.step.batch import Batch
from raydist.engine.step.partitioned import PartitionedStep
from raydist.engine.step.predictions import ColumnsStep
from raydist.engine.step.step_input import StepInput
from raydist.engine.step.tpu import PaddedStepInput
from raydist.engine.step.unpartitioned.whole_batch import EagerSeams
from raydist.engine.step.update import Updater
from raydist.engine.types import Array, Nest, Tensor
from raydist.messages import ReturnedRows

Returned = dict[Hashable, ReturnedRows]
ReturningLoop = Callable[[Rows, int, int, int], list[Returned]]
"""Takes the arguments of `Loop.run`, and gives what each local replica has returned.

All its steps get the same step number, which for a prediction is that of the weights.
"""
_OneStep = Callable[[Rows, int, int], Mapping[Hashable, Tensor]]


def compiled(step: PartitionedStep, step_input: StepInput, built: BuiltModel) -> ReturningLoop:
    """Returns the loop of a partitioned step, for this worker's kind of device."""
    if isinstance(built.replicas, TpuReplicas) and isinstance(step_input, PaddedStepInput):
        return functools.partial(_one_by_one, _on_cores(step, step_input, built.replicas))
    return CollectingLoop(step, step_input, built).run


class CollectingLoop:
    """Takes steps in one graph for all local replicas, and collects what each returns."""

    def __init__(self, step: PartitionedStep, step_input: StepInput, built: BuiltModel) -> None:
        self.built = built
        self._step = step
        self._run = loop.trace(self._loop, step_input.signature)

    def run(self, rows: Rows, offset: int, steps: int, step: int) -> list[Returned]:
        pairs = iter(tf_compat.call_unchecked(self._run, rows, loop.arguments(offset, steps, step)))
        return [
            {name: ReturnedRows(*map(tf_compat.view, next(pairs))) for name in self._step.dtypes}
            for _ in range(self.built.replicas.local)
        ]

    def _loop(self, shard: Rows, offset: Tensor, steps: Tensor, step: Tensor) -> Nest:
        def take_step(done: Tensor, collected: Nest) -> Nest:
            by_replica = self._step(loop.of_step(shard, offset + done), step)
            with on_host():
                results = [result for each in by_replica for result in each.values()]
                tensors = [tf.identity(result, "result_to_host") for result in results]
                return [
                    (values.write(done, tf.reshape(x, [-1])), shapes.write(done, tf.shape(x)))
                    for (values, shapes), x in zip(collected, tensors, strict=True)
                ]

        dtypes = list(self._step.dtypes.values()) * self.built.replicas.local
        with on_host():
            empty = [(_vectors(dtype, steps), _vectors(tf.int32, steps)) for dtype in dtypes]
        collected = loop.repeat(0, steps, take_step, empty)
        with on_host():
            return [(values.concat(), shapes.stack()) for values, shapes in collected]


def _vectors(dtype: tf.DType, size: Tensor) -> tf.TensorArray:
    return tf.TensorArray(dtype, size, infer_shape=False, element_shape=[None])


def _on_cores(step: PartitionedStep, step_input: PaddedStepInput, cores: TpuReplicas) -> _OneStep:
    """Returns one step on a TPU. Shapes are fixed there, so the first core returns all rows."""

    def on_core(packed: Nest, size: Tensor, first: Tensor, total: Tensor, now: Tensor) -> Nest:
        return list(step(Rows(packed, None, None, size, first, total), now)[0].values())

    def launch(rows: Rows, at: Tensor, _: Tensor, now: Tensor) -> Nest:
        arguments = []
        for core in range(cores.local):
            with tf.device("CPU:0"):
                packed = step_input.padded(rows, at, core)
            own = rows.sizes[at, core, 0], rows.firsts[at, core, 0]
            arguments.append((packed, *own, rows.totals[at], now))
        return cores.launch(on_core, arguments)[0]

    traced = loop.trace(launch, step_input.signature)
    return lambda rows, at, now: dict(
        zip(step.dtypes, traced(rows, *loop.arguments(at, 1, now)), strict=True)
    )


def eager_predictions(updater: Updater, step_input: StepInput) -> ReturningLoop:
    """Returns the loop of an eager model, in which each worker predicts the whole batch."""
    built = updater.built
    seams = EagerSeams(updater, None)

    def take_step(shard: Rows, at: int, now: int) -> Mapping[Hashable, Tensor]:
        rows = loop.of_step(shard, at)
        reader = built.replicas.run(lambda _: step_input.whole(rows))[0]
        zero = tf.constant(0)
        span = BatchLocation(zero, 0, rows.totals)
        step = tf.constant(now, tf.int64)
        batch = Batch(reader, None, span, None, rows.totals, zero, step, training=False)
        with (
            built.seeds.in_use(),
            trace_compat.as_plain_variables(),
            seams.tables_marked(are_sharded=bool(built.tables)),
        ):
            columns = ColumnsStep(built.resolved)(batch)
        return {name: x[:0] if built.replicas.rank else x for name, x in columns.items()}

    return functools.partial(_one_by_one, take_step)


def _one_by_one(
    take_step: _OneStep, rows: Rows, offset: int, steps: int, first: int
) -> list[Returned]:
    """Implements `ReturningLoop` in Python, for a step that returns its worker's rows."""
    by_step = [take_step(rows, offset + done, first) for done in range(steps)]
    flattened = [{name: _flat(x.numpy()) for name, x in each.items()} for each in by_step]
    return [joined(flattened)]


def _flat(array: Array) -> ReturnedRows:
    return ReturnedRows(array.ravel(), np.array([array.shape]))


def joined(parts: Sequence[Returned]) -> Returned:
    """Joins what one replica has returned in consecutive stretches of steps."""
    if len(parts) == 1:
        return parts[0]
    return {
        name: ReturnedRows(
            np.concatenate([part[name].values for part in parts]),
            np.concatenate([part[name].shapes for part in parts]),
        )
        for name in parts[0]
    }
