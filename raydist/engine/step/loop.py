"""Defines `Step`, the checks around a step, and the `Loop` that runs several steps in one call."""

from collections.abc import Callable
from typing import Protocol

import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.comm.communicator import on_host
from raydist.engine.compat import tf_compat
from raydist.engine.inputs.batches import Rows
from raydist.engine.model.metrics import Results, Totals
from raydist.engine.partition.random_ops import grow_counters
from raydist.engine.step.update import Updater
from raydist.engine.types import ConcreteFunction, Function, Nest, Tensor
from raydist.errors import ModelError
from raydist.messages import is_loss


class Step(Protocol):
    """Runs one step of training or evaluation on all local replicas.

    Attributes:
        lasts: The names of the results that are reported from the last step, not averaged over
            steps.
        notes: Warnings for the user.
    """

    lasts: frozenset[str]
    notes: set[str]

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        """Returns each local replica's term of each result, as a float64 scalar."""

    def results(self, totals: Totals) -> Results:
        """Computes the metrics' results from their variables' totals, when a run ends."""


class CheckedStep:
    """Wraps a `Step` as the body of a loop, and checks that its losses and gradients are finite.

    With `nonfinite="skip"`, it undoes a step in which they are not.

    Attributes:
        names: The names of the step's results, once it has been traced or run.
    """

    def __init__(self, step: Step, updater: Updater, training: bool) -> None:
        self.step = step
        self.built = updater.built
        self._updater = updater
        self._training = training
        self.names: list[str] | None = None

    def __call__(self, rows: Rows, step: Tensor) -> Tensor:
        """Runs the step, and returns a row for each local replica.

        A row has the results, and then a number that is above 0 if something wasn't finite.
        """
        built = self.built
        replicas = built.replicas
        skips = self._training and built.config.nonfinite == "skip"
        draws = built.resolved.draws
        saved = [v for v in built.variables.by_key.values() if v is not draws] if skips else []
        counters = [draws] if skips else []
        drawn = [copies.read(counters, index) for index in range(replicas.local)]
        before = [copies.read(saved, index) for index in range(replicas.local)]
        results = self.step(rows, step)
        if self.names is None:
            self.names = list(results[0])
        names = self.names
        if any(set(result) != set(names) for result in results):
            raise ModelError("A step must return the same names every time, and on every replica.")

        def row(index: int) -> Tensor:
            losses = [value for name, value in results[index].items() if is_loss(name)]
            bad = self._updater.take_nonfinite()
            bad += sum(tf.cast(~tf.math.is_finite(loss), tf.float64) for loss in losses)
            if skips:
                keep = replicas.comm.all_reduce(bad) == 0
                copies.restore_unless(keep, saved, before[index])
                _restore_counters(keep, copies.of(draws), *drawn[index])
            return tf.stack([*(results[index][name] for name in names), bad])

        return tf.stack(replicas.run(row))


def _restore_counters(keep: Tensor, counters: tf.Variable, before: Tensor) -> None:
    """Restores the counters of random draws, unless `keep` is true.

    A step may have added counters. Those start at zero, so padding `before` avoids a `tf.cond`, for
    which a GPU would wait.
    """
    now = counters.read_value()
    counters.assign(tf.where(keep, now, grow_counters(before, tf.size(now))))


def trace(loop: Function, signature: Rows) -> ConcreteFunction:
    """Traces `loop(rows, offset, steps, step)`. `Loop.run` describes the arguments."""
    scalars = [tf.TensorSpec((), dtype) for dtype in (tf.int32, tf.int32, tf.int64)]
    with tf_compat.ordered_sums():
        return tf.function(loop, autograph=False).get_concrete_function(signature, *scalars)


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
        scalars = arguments(offset, steps, step)
        if self._run == self._loop:
            return self._loop(rows, *scalars)
        return tf_compat.call_unchecked(self._run, rows, scalars)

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
