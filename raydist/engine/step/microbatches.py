"""Cuts a step's micro-batches out of a worker's rows, and keeps a stand-in row from leaving a trace."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.comm.communicator import current
from raydist.engine.comm.peers import Peers
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.inputs.batches import BatchReader, HostReader, Rows, Span, StaticRows
from raydist.engine.model import joining, noise
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.loss import Microbatch, Total
from raydist.engine.step.batch import Batch
from raydist.engine.types import Function, Nest, Tensor, Variable


@dataclasses.dataclass
class Microbatches:
    """Where a step gets its batches. If `guarded`, it also copes with those that have no rows.

    Attributes:
        static_rows: The rows of every micro-batch, if the graph's shapes are to have that number.
        first_rows: Those of the input's first batch.
        notes: Filled in with what the user should be warned of.
    """

    built: BuiltModel
    reader: BatchReader
    training: bool
    guarded: bool
    static_rows: int = 0
    first_rows: int = 0
    notes: set[str] = dataclasses.field(default_factory=set)

    @property
    def signature(self) -> Rows:
        """With the number of rows and steps left open, one trace serves every shard."""
        local = self.built.replicas.local
        bounds = tf.TensorSpec((None, local, self.built.num_microbatches), tf.int32)
        elements, totals = tf.TensorSpec((None, local), tf.int32), tf.TensorSpec((None,), tf.int32)
        return Rows([self.reader.signature] * local, elements, bounds, bounds, bounds, totals)

    @contextlib.contextmanager
    def cut(
        self, rows: Rows, step: Tensor, number: Tensor, total: Total
    ) -> Iterator[tuple[Microbatch, Batch]]:
        """Inside `Replicas.run`: one of this replica's micro-batches, joined to the others."""
        built, index = self.built, current.index
        start, size = rows.starts[index, number], rows.sizes[index, number]
        stop = start + (tf.maximum(size, 1) if self.guarded else size)
        packed, span = rows.packed[index], Span(rows.elements[index], start, stop)
        reader = self.reader if built.config.prefetch_to_device else HostReader(self.reader)
        reader = StaticRows(reader, self.static_rows) if self.static_rows else reader
        first_row = rows.firsts[index, number]
        batch = Batch(reader, packed, span, size, rows.totals, first_row, step, self.training)
        microbatch = Microbatch(size, size / rows.totals, total)
        if built.resolved.is_live:
            weight = keras_compat.weight_in_output_loss(built.model, rows.totals, self.first_rows)
            microbatch.output_weight = weight * microbatch.share
        with built.seeds.in_use(), contextlib.ExitStack() as stack:
            count = (
                int(stop - start) if tf.executing_eagerly() else self.static_rows or stop - start
            )
            active = size > 0 if self.guarded else None
            stack.enter_context(self._joined(first_row, count, rows.totals, active))
            if built.num_microbatches > 1:
                # All micro-batches take their part of the same draws.
                is_last = tf.equal(number, built.num_microbatches - 1)
                stack.enter_context(undone_unless(is_last, built.seeds.states))
            if built.replicas.local > 1:
                stack.enter_context(_taking_turns(built))
            if self.guarded:
                stack.enter_context(undone_unless(active, self._written_by_own_rows()))
            if self.guarded and built.replicas.count > 1:
                stack.enter_context(_muted_unless(active))
            yield microbatch, batch

    @contextlib.contextmanager
    def _joined(
        self, first_row: Tensor, rows: Tensor, total: Tensor, active: Tensor | None
    ) -> Iterator[None]:
        built, splitting = self.built, self.built.splitting_of(training=self.training)
        if not built.is_cut:
            yield
            return
        part = noise.Part(first_row, rows, total, built.seeds.names, splitting.draws)
        part.uses_xla, part.can_skip = built.uses_xla, not built.replicas.comm.fixed_shapes
        peers = None if built.num_microbatches > 1 else Peers(built.replicas.comm, active)
        with (
            joining.joined(joining.Joining(built, splitting, part, peers, self.notes)),
            noise.drawing(part),
        ):
            yield

    def _written_by_own_rows(self) -> list[Variable]:
        built, splitting = self.built, self.built.splitting_of(training=self.training)
        joined = splitting.metrics if built.num_microbatches == 1 else ()
        gathered = {id(v) for at in joined for v in built.metrics.each[at].variables}
        local = [v for v in built.variables.local.values() if id(v) not in gathered]
        return [*built.statistics, *local]


@contextlib.contextmanager
def undone_unless(active: Tensor, variables: list[Variable]) -> Iterator[None]:
    before = copies.read(variables)
    yield
    copies.restore_unless(active, variables, before)


def _taking_turns(built: BuiltModel) -> contextlib.AbstractContextManager[None]:
    """Local replicas share one model, and swap turns at every `merge_call`."""
    layers = built.resolved.layers

    def merge_call(original: Function, /, *args: Any, **kwargs: Any) -> Nest:
        with keras_compat.keeping_added_losses(layers):
            return original(*args, **kwargs)

    return tf_compat.patched_replica_context("merge_call", merge_call)


@contextlib.contextmanager
def _muted_unless(active: Tensor) -> Iterator[None]:
    """Unless `active`, this replica gives zeros to the model's own all-reduces."""

    def all_reduce(original: Function, reduce_op: str, value: Nest, options: object = None) -> Nest:
        muted = tf.nest.map_structure(lambda leaf: gradients.zero_unless(active, leaf), value)
        return original(reduce_op, muted, options)

    current.active = active
    try:
        with tf_compat.patched_replica_context("all_reduce", all_reduce):
            yield
    finally:
        del current.active


def repeat(start: int, stop: Tensor, body: Callable[[Tensor, Nest], Nest], carried: Nest) -> Nest:
    """`carried = body(i, carried)` in the graph."""
    # One iteration at a time: they share collective keys, and overlap would undo the memory saved.
    return tf.while_loop(
        lambda i, _: i < stop,
        lambda i, carried: (i + 1, body(i, carried)),
        (tf.constant(start), carried),
        parallel_iterations=1,
    )[1]
