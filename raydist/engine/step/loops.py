"""`Loops`: one model's compiled loops, and the choice of one for each step."""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from raydist.engine.inputs.batches import Rows, ShardReader
from raydist.engine.inputs.staging import Staged
from raydist.engine.partition.division import Layout
from raydist.engine.step import forms, loop
from raydist.engine.step.loop import DefaultLoop, Loop
from raydist.engine.step.partitioned import PartitionedStep
from raydist.engine.step.program import BatchForm, Trace
from raydist.engine.step.programs import Programs
from raydist.engine.step.step import CheckedStep, Step, trace
from raydist.engine.step.step_input import StepInput
from raydist.engine.step.tpu import PaddedStepInput, TpuLoop
from raydist.engine.step.tracing import AsksForReplicaError
from raydist.engine.step.unpartitioned.per_replica import PerReplicaStep
from raydist.engine.step.unpartitioned.whole import Updates, WholeStep
from raydist.engine.step.update import Updater
from raydist.engine.types import Array, Function, Tensor
from raydist.errors import RaydistError
from raydist.messages import RunRequest


class _Choice(NamedTuple):
    """What decides a step's loop, beside the input and whether it trains.

    Attributes:
        form: What the batch is traced as, or `None` if the step isn't partitioned.
        guarded: Whether a replica has no rows, or on a TPU too few.
        fixed_rows: On a TPU, what each core's rows are padded to.
    """

    form: BatchForm | None
    guarded: bool
    fixed_rows: int = 0


class Loops:
    """All workers must make the same loops in the same order, since that numbers the collectives.

    So only what all know decides which loop a step takes.

    Attributes:
        is_compiling: Set while a loop is traced and first run.
        count: How many have been made.
    """

    def __init__(self, updater: Updater, trace: Trace) -> None:
        self._updater = updater
        self._built = updater.built
        layout = Layout(self._built.replicas.count, self._built.num_microbatches)
        self.programs = Programs(trace, layout)
        self._feed = functools.cache(functools.partial(StepInput, self._built))
        self._loops: dict[Hashable, Loop] = {}
        self._measurers: dict[ShardReader, Function] = {}
        self.is_compiling = False
        self.count = 0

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
        self.is_compiling = True
        done = 0
        for choice, steps in itertools.groupby(self._choices(request, staged)):
            key = (staged.reader, choice, request.training, request.batch_size)
            count = len([*steps])
            self.is_compiling = key not in self._loops
            if self.is_compiling:
                self._loops[key] = self._loop(*key)
                self.count += 1
            yield self._loops[key], done, count
            self.is_compiling = False
            done = done + count

    def rehearsal(self, staged: Staged, training: bool, recorded: Updates, *, eager: bool) -> Loop:
        """Returns a loop of a step that isn't partitioned, which only records its updates."""
        fixed_rows = int(staged.slices.sizes.max()) if self._built.replicas.comm.fixed_shapes else 0
        feed = self._feed_for(staged.reader, _Choice(None, False, fixed_rows))
        step = self._unpartitioned(feed, training, recorded, eager=eager)
        return self._around(step, feed, training, eager=eager)

    def _choices(self, request: RunRequest, staged: Staged) -> list[_Choice]:
        steps = slice(request.offset, request.offset + request.steps)
        training = request.training
        totals = staged.slices.totals[steps]
        form = self._feed(staged.reader, False).form
        is_partitioned = not (self._built.eager or self._asks_for_replica(form, training))
        if self._built.replicas.comm.fixed_shapes:
            usual = forms.with_rows(form, int(totals[0]))
            is_partitioned = is_partitioned and not self._asks_for_replica(usual, training)
            # One worker has all the cores, so it knows all their rows.
            sizes = staged.slices.sizes[steps].reshape(request.steps, -1).tolist()
            return [
                _Choice(
                    forms.with_rows(form, sum(each)) if is_partitioned else None,
                    min(each) < max(each),
                    max(each),
                )
                for each in sizes
            ]
        short = staged.slices.short[steps].tolist()
        if is_partitioned:
            measure = functools.partial(self._measure, request, staged)
            # A form with sizes may yet ask, if the open one failed before it came to that.
            with contextlib.suppress(AsksForReplicaError):
                found, at = self.programs.choose(
                    form, training, totals, request.batch_size, measure
                )
                return [_Choice(found[n], x) for n, x in zip(at, short, strict=True)]
        return [_Choice(None, each) for each in short]

    def _asks_for_replica(self, form: BatchForm, training: bool) -> bool:
        if not self._built.resolved.has_spec_step(training=training):
            return False
        try:
            self.programs.program(form, training)
        except RaydistError:
            raise
        except Exception as error:
            # Any other may be for want of a size, and else is raised again.
            return isinstance(error, AsksForReplicaError)
        return False

    def _loop(self, reader: ShardReader, choice: _Choice, training: bool, batch_size: int) -> Loop:
        feed = self._feed_for(reader, choice)
        eager = self._built.eager
        if choice.form is None:
            step = self._unpartitioned(feed, training, None, eager=eager)
        else:
            arguments = feed, choice.form, training, batch_size, choice.fixed_rows
            step = PartitionedStep(self._updater, self.programs, *arguments)
        return self._around(step, feed, training, eager=eager)

    def _feed_for(self, reader: ShardReader, choice: _Choice) -> StepInput:
        if choice.fixed_rows:
            return PaddedStepInput(self._built, reader, choice.guarded, choice.fixed_rows)
        return self._feed(reader, choice.guarded)

    def _unpartitioned(
        self, feed: StepInput, training: bool, recorded: Updates | None, *, eager: bool
    ) -> Step:
        built = self._built
        built.resolved.check_step(training=training)
        is_divided = built.resolved.has_spec_step(training=training) and built.replicas.count > 1
        kind = WholeStep if eager and not is_divided else PerReplicaStep
        return kind(self._updater, feed, training, recorded)

    def _around(self, step: Step, feed: StepInput, training: bool, *, eager: bool) -> Loop:
        body = CheckedStep(step, self._updater, training)
        if isinstance(feed, PaddedStepInput):
            return TpuLoop(body, feed)
        return DefaultLoop(body, None if eager else feed.signature)

    def _measure(self, request: RunRequest, staged: Staged) -> Array:
        """Returns for each step the shapes of its global batch, which no worker knows alone."""
        feed = self._feed(staged.reader, True)
        replicas = self._built.replicas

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
