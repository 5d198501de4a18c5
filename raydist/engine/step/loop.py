"""Defines `Step`, the checks around a step, and the `Loop` that runs several steps in one call."""

from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from raydist.engine.comm.communicator import on_host
from raydist.engine.inputs.batches import Rows
from raydist.engine.model.metrics import Results
from raydist.engine.step.step import CheckedStep, trace
from raydist.engine.types import Nest, Tensor


class Loop(Protocol):
    """Runs several steps of training or evaluation in one call.

    Handling replicas or micro-batches with no rows costs a little, and only a very short batch
    needs it. So the loop that pads them is a separate one, which is built when it is first used.
    """

    body: CheckedStep

    def run(self, rows: Rows, offset: int, steps: int, step: int) -> tuple[Tensor, Results]:
        """Returns each step's row from `body`, summed over replicas, and the metrics' results.

        Args:
            offset: The index in `rows` of the first step to run.
            steps: How many steps to run.
            step: The number of steps done before these.
        """


def arguments(offset: int, steps: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the scalar arguments of `Loop.run` as tensors on the host."""
    with on_host():
        return tf.constant(offset), tf.constant(steps), tf.constant(step, tf.int64)


class DefaultLoop:
    """Implements `Loop` for CPUs and GPUs, as one graph for all local replicas and any shapes.

    With no `signature`, it runs eagerly.
    """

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
        built = self.body.built
        finish = self.body.step.results
        return built.replicas.run(lambda i: built.metrics.reduce(i, table[:, i], finish))[0]


def of_step(shard: Rows, at: Tensor) -> Rows:
    """Selects the row bounds of the shard's step `at`."""
    return Rows(shard.packed, *(by_step[at] for by_step in shard[1:]))


def repeat(start: int, stop: Tensor, body: Callable[[Tensor, Nest], Nest], carried: Nest) -> Nest:
    """Runs `carried = body(i, carried)` in a `tf.while_loop`, and returns the last value."""
    # One iteration at a time: they share collective keys, and overlap would undo the memory saved.
    return tf.while_loop(
        lambda i, _: i < stop,
        lambda i, carried: (i + 1, body(i, carried)),
        (tf.constant(start), carried),
        parallel_iterations=1,
    )[1]
