"""Cuts the parts of a step out of a worker's rows, and keeps a stand-in row from leaving a trace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from raydist.engine.compat import keras_compat
from raydist.engine.model.built import BuiltModel
from raydist.engine.step import loss
from raydist.engine.step.batch import Batch


class Reader(Protocol):
    """Cuts batches out of rows that were packed to fit `signature`."""

    signature: Any

    def batch(self, packed: Any, element: Any, start: Any, stop: Any) -> tuple[Any, Any, Any]:
        """Inputs, labels and weights."""

    def features(self, packed: Any, element: Any, start: Any, stop: Any) -> Any: ...

    def require_inputs(self) -> None:
        """Says why there are no inputs, if there are none."""


class Rows(NamedTuple):
    """Each local replica's packed rows, and `Slices`. Within a step, those have lost their first axis."""

    packed: list[Any]
    elements: Any
    starts: Any
    sizes: Any
    totals: Any


class Parts:
    """If `guarded`, it also copes with parts that have no rows."""

    def __init__(
        self, network: BuiltModel, reader: Reader, *, training: bool, guarded: bool
    ) -> None:
        self.net = network
        self.reader = reader
        self.training = training
        self.guarded = guarded

    @property
    def signature(self) -> Rows:
        """With the number of rows and steps left open, one trace serves every shard."""
        local = self.net.replicas.local
        parts = tf.TensorSpec((None, local, self.net.parts), tf.int32)
        elements, totals = tf.TensorSpec((None, local), tf.int32), tf.TensorSpec((None,), tf.int32)
        return Rows([self.reader.signature] * local, elements, parts, parts, totals)

    @contextlib.contextmanager
    def one(
        self, rows: Rows, step: Any, part: Any, total: Callable[[Any], Any]
    ) -> Iterator[tuple[loss.Microbatch, Batch]]:
        """Inside `Replicas.each`: one part's share and batch, with its noise seeded."""
        net, replicas, index = self.net, self.net.replicas, self.net.replicas.index
        start, size = rows.starts[index, part], rows.sizes[index, part]
        stop = start + (tf.maximum(size, 1) if self.guarded else size)
        where = rows.packed[index], rows.elements[index], start, stop
        batch = Batch(self.reader, where, size, rows.totals, step, training=self.training)
        share = loss.Microbatch(size, size / rows.totals, total)
        net.seeds.reset(index, step, part)
        with (
            keras_compat.using_global_seed_generator(net.seeds.generator),
            replicas.taking_turns(net.program.layers),
        ):
            if not self.guarded:
                yield share, batch
                return
            with (
                self.undone_unless(size > 0, [*net.statistics, *net.variables.local.values()]),
                replicas.muted_unless(size > 0),
            ):
                yield share, batch

    @contextlib.contextmanager
    def undone_unless(self, active: Any, variables: list[Any]) -> Iterator[None]:
        replicas = self.net.replicas
        before = replicas.read(variables, replicas.index)
        yield
        for variable, old in zip(variables, before, strict=True):
            copy = replicas.copy(variable, replicas.index)
            copy.assign(tf.where(active, copy, old))

    def statistics_before(self) -> list[Any]:
        """Batch norm's moving statistics, if replicas have to agree on them after the step."""
        net = self.net
        return (
            net.replicas.read(net.statistics, net.replicas.index)
            if self.training and net.replicas.count > 1
            else []
        )

    def reduce_with_statistics(self, rows: Rows, values: list[Any], before: list[Any]) -> list[Any]:
        """Sums `values` over replicas. The changes to moving statistics go along, and are applied."""
        replicas, index = self.net.replicas, self.net.replicas.index
        statistics = self.net.statistics if before else []
        share = tf.reduce_sum(rows.sizes[index]) / rows.totals
        changes = [
            (new - old) * tf.cast(share, old.dtype)
            for new, old in zip(replicas.read(statistics, index), before, strict=True)
        ]
        summed = self.net.update.reduce([*values, *changes])
        for variable, old, change in zip(statistics, before, summed[len(values) :], strict=True):
            replicas.copy(variable, index).assign(old + change)
        return summed[: len(values)]


def repeat(start: int, stop: Any, body: Callable[[Any, Any], tuple[Any, Any]], carried: Any) -> Any:
    # One iteration at a time: they share collective keys, and overlap would undo the memory saved.
    loop = tf.while_loop(
        lambda i, _: i < stop, body, (tf.constant(start), carried), parallel_iterations=1
    )
    return loop[1]
