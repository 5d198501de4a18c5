"""`Loop`, and the one that CPUs and GPUs take."""

from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from raydist.engine.comm.communicator import on_host
from raydist.engine.inputs.batches import Rows
from raydist.engine.model.metrics import Results
from raydist.engine.step.step import CheckedStep, trace
from raydist.engine.types import Nest, Tensor


class Loop(Protocol):
    """Several steps of training or evaluation in one call.

    Coping with micro-batches that have no rows costs a little, and only a very short batch needs
    it. So a guarded loop is a separate one, which is built when it is first used.
    """

    body: CheckedStep

    def run(self, rows: Rows, offset: int, steps: int, step: int) -> tuple[Tensor, Results]:
        """What `body` gave in each step, summed over replicas, and the metrics' results."""


def arguments(offset: int, steps: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    with on_host():
        return tf.constant(offset), tf.constant(steps), tf.constant(step, tf.int64)


class DefaultLoop:
    """A `Loop` for any shapes: one graph for all local replicas, or with no `signature` eager."""

    def __init__(self, body: CheckedStep, signature: Rows | None) -> None:
        self.body = body
        self._run = trace(self._loop, signature) if signature else self._loop

    def run(self, rows: Rows, offset: int, steps: int, step: int) -> Nest:
        return self._run(rows, *arguments(offset, steps, step))

    def _loop(self, shard: Rows, offset: Tensor, steps: Tensor, step: Tensor) -> Nest:
        def take_step(done: Tensor, table: tf.TensorArray) -> tf.TensorArray:
            with on_host():
                now = step + tf.cast(done, tf.int64)
            return table.write(done, self.body(of_step(shard, offset + done), now))

        table = repeat(0, steps, take_step, tf.TensorArray(tf.float64, size=steps)).stack()
        built, finish = self.body.built, self.body.step.results
        return built.replicas.run(lambda i: built.metrics.reduce(i, table[:, i], finish))[0]


def of_step(shard: Rows, at: Tensor) -> Rows:
    return Rows(shard.packed, *(by_step[at] for by_step in shard[1:]))


def repeat(start: int, stop: Tensor, body: Callable[[Tensor, Nest], Nest], carried: Nest) -> Nest:
    """`carried = body(i, carried)` in the graph."""
    # One iteration at a time: they share collective keys, and overlap would undo the memory saved.
    return tf.while_loop(
        lambda i, _: i < stop,
        lambda i, carried: (i + 1, body(i, carried)),
        (tf.constant(start), carried),
        parallel_iterations=1,
    )[1]
