"""`Loops`: one model's compiled loops, and the choice of one for each step."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator

import numpy as np
import tensorflow as tf

from raydist.engine.inputs.batches import Rows, ShardReader
from raydist.engine.inputs.staging import Staged
from raydist.engine.partition.division import Layout
from raydist.engine.step import loop
from raydist.engine.step.feed import Feed
from raydist.engine.step.loop import DefaultLoop, Loop
from raydist.engine.step.partitioned import PartitionedStep
from raydist.engine.step.program import BatchForm, Trace
from raydist.engine.step.programs import Programs
from raydist.engine.step.step import CheckedStep, Step, trace
from raydist.engine.step.update import Updater
from raydist.engine.types import Array, Function, Tensor
from raydist.messages import RunRequest


class Loops:
    """All workers must make the same loops in the same order, since that numbers the collectives.

    So only what all know decides which loop a step takes.

    Attributes:
        is_compiling: Set while a loop is traced and first run.
        count: How many have been made.
    """

    def __init__(self, updater: Updater, trace: Trace) -> None:
        self._updater, self._built = updater, updater.built
        layout = Layout(self._built.replicas.count, self._built.num_microbatches)
        self.programs = Programs(trace, layout)
        self._feed = functools.cache(functools.partial(Feed, self._built))
        self._loops: dict[Hashable, Loop] = {}
        self._measurers: dict[ShardReader, Function] = {}
        self.is_compiling, self.count = False, 0

    def forget(self) -> None:
        """The model has changed, so its steps are traced anew."""
        self._loops.clear()
        self.programs.forget()

    def sparse_weights(self, reader: ShardReader) -> set[int]:
        """Returns the ids of the weights whose gradients are sparse, as far as an open trace tells."""
        found: set[int] = set()
        # A step that can't be traced so says why when it is first taken.
        with contextlib.suppress(Exception):
            found = self.programs.program(self._feed(reader, False).form, True).sparse_weights()
        return found

    def for_run(self, request: RunRequest, staged: Staged) -> Iterator[tuple[Loop, int, int]]:
        """Yields each loop to run, with the request's steps before it and its own."""
        steps = slice(request.offset, request.offset + request.steps)
        totals, short = staged.slices.totals[steps], staged.slices.short[steps]
        self.is_compiling = True
        form = self._feed(staged.reader, False).form
        measure = functools.partial(self._measure, request, staged)
        forms, numbers = self.programs.choose(
            form, request.training, totals, request.batch_size, measure
        )
        changes = np.flatnonzero(np.diff(2 * numbers + short)) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), request.steps]):
            feed, form = self._feed(staged.reader, bool(short[start])), forms[numbers[start]]
            key = feed, form, request.training, request.batch_size
            self.is_compiling = key not in self._loops
            if self.is_compiling:
                body = CheckedStep(self._step(*key), self._updater, request.training)
                self._loops[key] = DefaultLoop(body, feed.signature)
                self.count += 1
            yield self._loops[key], start, stop - start
            self.is_compiling = False

    def _step(self, feed: Feed, form: BatchForm, training: bool, batch_size: int) -> Step:
        return PartitionedStep(self._updater, self.programs, feed, form, training, batch_size)

    def _measure(self, request: RunRequest, staged: Staged) -> Array:
        """Returns for each step the shapes of its global batch, which no worker knows alone."""
        feed, replicas = self._feed(staged.reader, True), self._built.replicas

        def measure(shard: Rows, offset: Tensor, steps: Tensor, _: Tensor) -> Tensor:
            def add(done: Tensor, table: tf.TensorArray) -> tf.TensorArray:
                rows = loop.of_step(shard, offset + done)
                # Each replica takes part in the exchange, so each one's answer is used.
                return table.write(
                    done, tf.reduce_max(replicas.run(lambda _: feed.shapes(rows)), 0)
                )

            return loop.repeat(0, steps, add, tf.TensorArray(tf.int32, size=steps)).stack()

        if staged.reader not in self._measurers:
            self._measurers[staged.reader] = trace(measure, feed.signature)
        arguments = loop.arguments(request.offset, request.steps, 0)
        return np.asarray(self._measurers[staged.reader](staged.rows, *arguments))
