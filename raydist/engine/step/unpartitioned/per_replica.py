"""`PerReplicaStep`: a `ModelSpec`'s step under `strategy.run`, with TensorFlow's meaning."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import copies, gradients
from raydist.engine.comm.communicator import current, on_host
from raydist.engine.compat import keras_compat, replica_compat
from raydist.engine.inputs.batches import Rows
from raydist.engine.model import metrics
from raydist.engine.model.metrics import Results, Totals
from raydist.engine.model.resolved import as_python, unique
from raydist.engine.step import calls, one_process
from raydist.engine.step.batch import Batch
from raydist.engine.step.step_input import StepInput
from raydist.engine.step.unpartitioned import joining, noise
from raydist.engine.step.unpartitioned.joining import Joining
from raydist.engine.step.unpartitioned.whole import Updates
from raydist.engine.step.update import Updater
from raydist.engine.types import Function, Gradient, Nest, Optimizer, Tensor, Variable
from raydist.errors import ConfigError, ModelError


class PerReplicaStep:
    """The `Step` of a `ModelSpec` that is eager on several replicas, or asks for the replica.

    Args:
        recorded: For a dry run, a list that gets the updates, which are then not applied.
    """

    lasts = frozenset[str]()

    def __init__(
        self, updater: Updater, feed: StepInput, training: bool, recorded: Updates | None = None
    ) -> None:
        self._built = built = updater.built
        self._updater = updater
        self._feed = feed
        self._training = training
        self._recorded = recorded
        self.notes = set[str]()
        if built.uses_xla:
            self.notes.add("jit_compile=True is left out, since the step runs on each replica")
        if built.num_microbatches > 1:
            why = "is eager on several replicas" if built.eager else "asks for the replica context"
            raise ConfigError(
                f"accumulate can't be honoured with a ModelSpec's step that {why}. Leave one out."
            )

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        with joining.intercepting(self._built):
            return self._built.replicas.run(lambda _: self._on_replica(rows, step))

    def results(self, totals: Totals) -> Results:
        with keras.StatelessScope(totals):
            found = metrics.results(self._built.resolved, training=self._training)
            return {name: tf.convert_to_tensor(value) for name, value in found.items()}

    def _on_replica(self, rows: Rows, step: Tensor) -> dict[str, Tensor]:
        built, comm = self._built, self._built.replicas.comm
        reader, packed, span, count, first = self._feed.own(rows)
        with on_host():
            share, active = count / rows.totals, count > 0 if self._feed.guarded else None
            size = span.stop - span.start
        size = int(size) if tf.executing_eagerly() else size
        part = noise.RowRange(first, size, rows.totals)
        real = None
        first_row = first
        if comm.fixed_shapes:
            # What is gathered has each core's padding in it, and the noise of one process has none.
            part = noise.RowRange(first, size, comm.size * size, False)
            first_row = current.id * size
            real = tf.range(size) < count if self._feed.guarded else None
        batch = Batch(reader, packed, span, count, rows.totals, first_row, step, self._training)
        joined = Joining(built, part, share, rows.totals, active, real, self.notes)
        with (
            built.seeds.in_use(),
            self._taking_turns(),
            self._with_common_statistics(share),
            self._without_trace_unless(active),
            joining.joined(joined),
        ):
            terms = self._take(batch, joined)
        return {name: _muted(active, term) for name, term in terms.items()}

    def _take(self, batch: Batch, joined: Joining) -> dict[str, Tensor]:
        resolved = self._built.resolved
        apply = functools.partial(self._apply, joined.active)
        if step := resolved.custom_step(training=self._training):
            with calls.handling(apply=apply if self._training else None, gather=joined.gather):
                return calls.scalars(as_python(step, eager=tf.executing_eagerly())(batch))
        weights = self._built.trainable if self._training else []
        with tf.GradientTape(watch_accessed_variables=self._training) as tape:
            with calls.handling(gather=joined.gather):
                losses, counts = one_process.row_losses(resolved, batch)
            loss = joined.mean_loss(losses, counts)
            for term in (term for root in unique(resolved.roots) for term in root.losses):
                loss += joined.scale(tf.cast(tf.reduce_sum(term), loss.dtype))
            scaled = resolved.optimizer.scale_loss(loss) if weights else None
        if weights:
            apply(resolved.optimizer, tape.gradient(scaled, weights), weights)
        return {"loss": tf.cast(loss, tf.float64)}

    def _apply(
        self,
        active: Tensor | None,
        optimizer: Optimizer,
        grads: Sequence[Gradient],
        weights: list[Variable],
    ) -> None:
        calls.check_listed(self._built.resolved, optimizer)
        if self._recorded is not None:
            self._recorded.append((optimizer, weights))
            return
        if not optimizer.built:
            raise ModelError(
                f"The optimizer {optimizer.name!r} is not built. Call its build(variables) in model_fn."
            )
        shaped = map(gradients.with_static_shape, grads, weights)
        with joining.joined(None):
            self._updater.update(optimizer, [_muted(active, each) for each in shaped], weights)

    def _taking_turns(self) -> contextlib.AbstractContextManager[None]:
        """Local replicas share one model, and swap turns at every `merge_call`."""

        def merge_call(original: Function, /, *args: Any, **kwargs: Any) -> Nest:
            with keras_compat.keeping_added_losses(self._built.resolved.layers):
                return original(*args, **kwargs)

        if self._built.replicas.local == 1:
            return contextlib.nullcontext()
        return replica_compat.patched_replica_context("merge_call", merge_call)

    @contextlib.contextmanager
    def _with_common_statistics(self, share: Tensor) -> Iterator[None]:
        """Batch norms that saw only their replica's rows still end with one set of moving statistics."""
        norms = self._built.resolved.batch_norms if self._training else []
        statistics = [each for norm in norms for each in norm.non_trainable_weights]
        before = copies.read(statistics)
        yield
        changes = [
            gradients.zero_unless(share > 0, (new - old) * tf.cast(share, old.dtype))
            for new, old in zip(copies.read(statistics), before, strict=True)
        ]
        summed = gradients.all_reduce(self._built.replicas.comm, changes)
        for variable, old, change in zip(statistics, before, summed, strict=True):
            copies.of(variable).assign(old + change)

    @contextlib.contextmanager
    def _without_trace_unless(self, active: Tensor | None) -> Iterator[None]:
        """A stand-in row changes no variable, and gives zeros to the step's own all-reduces."""
        if active is None:
            yield
            return

        def all_reduce(original: Function, op: str, value: Nest, options: object = None) -> Nest:
            return original(op, tf.nest.map_structure(lambda x: _muted(active, x), value), options)

        # The metrics see to that themselves, since some are given all replicas' rows.
        theirs = {id(v) for metric in joining.metrics_of(self._built) for v in metric.variables}
        local = [v for v in self._built.variables.local.values() if id(v) not in theirs]
        current.active = active
        try:
            with (
                joining.undone_unless(active, local),
                replica_compat.patched_replica_context("all_reduce", all_reduce),
            ):
                yield
        finally:
            del current.active


def _muted(active: Tensor | None, value: Gradient) -> Gradient:
    return value if active is None else gradients.zero_unless(active, value)
