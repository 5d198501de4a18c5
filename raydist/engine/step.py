"""One step, for any number of replicas, and the compiled loop around it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import keras
import tensorflow as tf

from raydist.engine import gradients, keras_private, loss, seeds
from raydist.engine.network import Network
from raydist.engine.replicas import zero_unless


class Reader(Protocol):
    """Cuts batches out of rows that were packed to fit `signature`."""

    signature: Any

    def batch(self, packed: Any, element: Any, start: Any, stop: Any) -> tuple[Any, Any, Any]:
        """Inputs, labels and weights."""


class Rows(NamedTuple):
    """Each local replica's packed rows, and `Cuts`. Within a step, those have lost their first axis."""

    packed: list[Any]
    elements: Any
    starts: Any
    sizes: Any
    totals: Any


class Loop:
    """Takes several steps of training or evaluation in one call.

    A `guarded` loop also copes with parts that have no rows. That costs a little, and only a very
    short batch needs it, so it is a separate function that is traced when first used.
    """

    def __init__(self, network: Network, reader: Reader, *, training: bool, guarded: bool) -> None:
        self._net = network
        self._replicas = network.replicas
        self._reader = reader
        self._training = training
        self._guarded = guarded
        self._weights = network.model.trainable_weights if training else []
        self.unreported: set[str] = set()
        self.notes: set[str] = set()
        signature = _signature(reader, network)
        self._divisors = self._count_divisors(signature) if network.parts > 1 else 0
        self.run: Any = self._run
        if not network.eager:
            scalars = [tf.TensorSpec((), kind) for kind in (tf.int32, tf.int32, tf.int64)]
            self.run = tf.function(self._run, autograph=False).get_concrete_function(
                signature, *scalars
            )
            self.notes.update(seeds.unsaved_noise(self.run.graph) if training else ())

    def _run(self, shard: Rows, offset: Any, steps: Any, step: Any) -> Any:
        def body(done: Any, losses: Any) -> tuple[Any, Any]:
            at = offset + done
            rows = Rows(shard.packed, *(each[at] for each in shard[1:]))
            return done + 1, losses.write(done, self._step(rows, step + tf.cast(done, tf.int64)))

        losses = tf.TensorArray(tf.float64, size=steps, element_shape=[self._replicas.local])
        losses = _repeat(0, steps, body, losses).stack()
        return self._replicas.each(lambda i: self._net.metrics.reduce(i, losses[:, i]))[0]

    def _step(self, rows: Rows, step: Any) -> Any:
        """Returns each local replica's term of the global loss."""
        each, net = self._replicas.each, self._net
        shares_statistics = self._training and net.statistics and self._replicas.count > 1
        before = each(lambda i: self._read(net.statistics, i)) if shares_statistics else None
        totals = self._total_divisors(rows, step) if self._divisors else None
        sums = self._over_parts(lambda i, part: self._compute(rows, step, i, part, totals))
        if self._weights:
            each(lambda i: self._apply(rows, i, sums[i][1:], before[i] if before else []))
        elif before:
            each(lambda i: self._apply(rows, i, [], before[i]))
        return tf.stack([terms[0] for terms in sums])

    def _over_parts(self, compute: Callable[[int, Any], list[Any]]) -> list[list[Any]]:
        """For each local replica, the sums over its parts of what `compute` returns."""
        first = self._replicas.each(lambda i: compute(i, 0))
        if self._net.parts == 1:
            return first

        def body(part: Any, sums: list[list[Any]]) -> tuple[Any, list[list[Any]]]:
            def added(i: int) -> list[Any]:
                return list(map(gradients.add, sums[i], _present(compute(i, part))))

            return part + 1, self._replicas.each(added)

        # A loop can't carry the `None` of a weight that has no gradient.
        sums = _repeat(1, self._net.parts, body, [_present(terms) for terms in first])
        return [
            [None if term is None else next(summed) for term in terms]
            for terms, summed in zip(first, map(iter, sums), strict=True)
        ]

    def _compute(self, rows: Rows, step: Any, index: int, part: Any, totals: Any) -> list[Any]:
        """One part's term of the loss, then of each gradient. It also updates the metrics."""
        model = self._net.model
        total = (
            self._replicas.sum
            if self._net.parts == 1
            else loss.replayer(totals[index] if totals else ())
        )
        with self._part(rows, step, index, part, total) as (share, batch):
            with tf.GradientTape(watch_accessed_variables=self._training) as tape:
                predictions, value = loss.forward(model, share, batch, training=self._training)
                if self._weights:
                    scaled = model.optimizer.scale_loss(loss.objective(value, share))
            found = tape.gradient(scaled, self._weights) if self._weights else []
            with loss.computing(share):
                logs = model.compute_metrics(batch[0], batch[1], predictions, batch[2])
                if type(model).compute_metrics is not keras.Model.compute_metrics:
                    self.unreported.update(set(logs) - set(model.get_metrics_result()))
        terms = [
            loss.reported(value, share),
            *map(gradients.with_static_shape, found, self._weights),
        ]
        if self._guarded:
            return [None if term is None else zero_unless(share.rows > 0, term) for term in terms]
        return terms

    @contextlib.contextmanager
    def _part(
        self, rows: Rows, step: Any, index: int, part: Any, total: Callable[[Any], Any]
    ) -> Iterator[tuple[loss.Part, Any]]:
        """Cuts out one part's batch and seeds its noise. A stand-in row leaves no trace."""
        net = self._net
        start, size = rows.starts[index, part], rows.sizes[index, part]
        stop = start + (tf.maximum(size, 1) if self._guarded else size)
        batch = self._reader.batch(rows.packed[index], rows.elements[index], start, stop)
        share = loss.Part(size, size / rows.totals, total)
        net.seeds.reset(index, step, part)
        with (
            keras_private.using_global_seed_generator(net.seeds.generator),
            self._replicas.taking_turns(net.model),
        ):
            if not self._guarded:
                yield share, batch
                return
            written = [*net.statistics, *net.variables.metrics]
            before = self._read(written, index)
            with self._replicas.muted_unless(size > 0):
                yield share, batch
            for variable, old in zip(written, before, strict=True):
                copy = self._replicas.copy(variable, index)
                copy.assign(tf.where(size > 0, copy, old))

    def _total_divisors(self, rows: Rows, step: Any) -> list[list[Any]]:
        """The global divisors of the losses, which the first part's gradient already needs.

        They come from masks and weights, so TensorFlow prunes most of this extra forward pass.
        """

        def divisors(index: int, part: Any) -> list[Any]:
            found: list[Any] = []
            with self._part(rows, step, index, part, loss.recorder(found)) as (share, batch):
                self._dry_run(share, batch)
            return found

        sums = self._over_parts(divisors)
        return self._replicas.each(lambda i: gradients.sum_over_replicas(self._replicas, sums[i]))

    def _count_divisors(self, signature: Rows) -> int:
        """How many of the model's losses divide by something other than the number of rows."""
        found: list[Any] = []

        def trace(packed: Any, at: Any) -> None:
            found.clear()
            share = loss.Part(tf.constant(1), tf.constant(1, tf.float64), loss.recorder(found))
            with self._replicas.alone(self._net.everything, 0):
                self._dry_run(share, self._reader.batch(packed, at, at, at + 1))

        if self._net.eager:
            return 1  # The model may not be traceable, and an extra pass is only slower.
        tf.function(trace, autograph=False).get_concrete_function(
            signature.packed[0], tf.TensorSpec((), tf.int32)
        )
        return len(found)

    def _dry_run(self, share: loss.Part, batch: Any) -> None:
        with self._net.dry():
            predictions, _ = loss.forward(self._net.model, share, batch, training=self._training)
            # A `Loss` may serve as a metric too.
            with loss.computing(share):
                self._net.model.compute_metrics(batch[0], batch[1], predictions, batch[2])

    def _apply(self, rows: Rows, index: int, local: list[Any], before: list[Any]) -> None:
        """Reduces the gradients and the changes to moving statistics together, and applies both."""
        statistics = self._net.statistics if before else []
        share = tf.reduce_sum(rows.sizes[index]) / rows.totals
        changes = [
            (new - old) * tf.cast(share, old.dtype)
            for new, old in zip(self._read(statistics, index), before, strict=True)
        ]
        summed = gradients.sum_over_replicas(self._replicas, [*local, *changes])
        for variable, old, change in zip(statistics, before, summed[len(local) :], strict=True):
            self._replicas.copy(variable, index).assign(old + change)
        if local and self._net.update:
            self._net.update.apply(index, summed[: len(local)])

    def _read(self, variables: list[Any], index: int) -> list[Any]:
        return [self._replicas.copy(variable, index).read_value() for variable in variables]


def _repeat(
    start: int, stop: Any, body: Callable[[Any, Any], tuple[Any, Any]], carried: Any
) -> Any:
    # One iteration at a time: they share collective keys, and overlap would undo the memory saved.
    loop = tf.while_loop(
        lambda i, _: i < stop, body, (tf.constant(start), carried), parallel_iterations=1
    )
    return loop[1]


def _present(terms: list[Any]) -> list[Any]:
    return [term for term in terms if term is not None]


def _signature(reader: Reader, network: Network) -> Rows:
    """With the number of rows and steps left open, one trace serves every shard."""
    local = network.replicas.local
    parts = tf.TensorSpec((None, local, network.parts), tf.int32)
    elements, totals = tf.TensorSpec((None, local), tf.int32), tf.TensorSpec((None,), tf.int32)
    return Rows([reader.signature] * local, elements, parts, parts, totals)
