"""Runs an eager step, which has no graph to partition, on the whole batch in each worker."""

import contextlib
from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.comm import copies, gradients, sums
from raydist.engine.comm.communicator import current
from raydist.engine.compat import optimizer_compat, replica_compat, trace_compat
from raydist.engine.inputs.batches import BatchLocation, Rows
from raydist.engine.model import metrics
from raydist.engine.model.metrics import Results, Totals
from raydist.engine.sharding import storage as sharding
from raydist.engine.sharding import tables
from raydist.engine.step import one_process
from raydist.engine.step.batch import Batch
from raydist.engine.step.seams import SeamMarker
from raydist.engine.step.step_input import StepInput
from raydist.engine.step.update import Updater
from raydist.engine.types import Function, Gradient, Optimizer, Tensor, Variable

_NOTE = (
    "the model runs eagerly, so its step has no graph to divide. Each worker computes the whole "
    "batch at once, whatever accumulate and batch_norm say. For speed, leave out run_eagerly and "
    "Config(eager=True)"
)

Updates = list[tuple[Optimizer, list[Variable]]]
"""Each optimizer that a step has applied, and the weights that it was given."""


class WholeBatchStep:
    """Implements `Step` for an eager compiled model, and for any eager step on one replica.

    A worker's first replica computes it. The others take part only in the collectives.

    Args:
        recorded: For a dry run, a list that gets the updates, which are then not applied.
    """

    lasts = frozenset[str]()

    def __init__(
        self,
        updater: Updater,
        step_input: StepInput,
        training: bool,
        recorded: Updates | None = None,
    ) -> None:
        built = updater.built
        self._built = built
        self._input = step_input
        self._training = training
        self._seams = EagerSeams(updater, recorded)
        self._results: Results = {}
        self.notes = {_NOTE} if built.replicas.count * built.num_microbatches > 1 else set()

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        built = self._built
        replicas = built.replicas
        reader = replicas.run(lambda _: self._input.whole(rows))[0]
        zero = tf.constant(0)
        span = BatchLocation(zero, 0, rows.totals)
        batch = Batch(reader, None, span, None, rows.totals, zero, step, self._training)
        with (
            self._on_first_copies(),
            self._seeded(int(step)),
            built.seeds.in_use(),
            trace_compat.as_plain_variables(),
            self._seams.updates_marked(),
            self._seams.tables_marked(are_sharded=bool(built.tables)),
        ):
            outputs = one_process.step_of(built.resolved, self._training)(batch)
            self._results = {name: tf.convert_to_tensor(x) for name, x in outputs.lasts.items()}
        return [
            {name: gradients.zero_unless(replica == 0, x) for name, x in outputs.means.items()}
            for replica in range(replicas.first, replicas.first + replicas.local)
        ]

    def results(self, totals: Totals) -> Results:
        resolved = self._built.resolved
        if self._built.config.nonfinite != "skip":
            return self._results
        # The last step may have been undone.
        with keras.StatelessScope(totals):
            fresh = dict(resolved.model.get_metrics_result()) if resolved.is_compiled else {}
            fresh |= metrics.results(resolved, training=self._training, compiled=False)
            return {
                name: tf.convert_to_tensor(fresh.get(name, x)) for name, x in self._results.items()
            }

    @contextlib.contextmanager
    def _on_first_copies(self) -> Iterator[None]:
        """Gives each variable's first copy its whole value, and updates the others afterwards."""
        built = self._built
        replicas = built.replicas
        if replicas.count == 1:
            yield
            return
        summed = [v for v in built.variables.local.values() if metrics.is_summed(v)]
        totals = replicas.run(lambda _: sums.all_sum(replicas.comm, copies.read(summed)))[0]
        for variable, total in zip(summed, totals, strict=True):
            copies.of(variable, 0).assign(total)
        yield
        for variable in built.all_variables:
            first, *others = copies.local_copies(variable)
            if not sharding.of(variable):
                for copy in others:
                    copy.assign(first)
        for variable in summed:
            copies.assign_total(variable, copies.of(variable, 0).numpy(), replicas.rank)

    def _seeded(self, step: int) -> contextlib.AbstractContextManager[None]:
        """Seeds `tf.random` by the step's number, so all workers and a resumed job draw alike."""
        if self._built.resolved.is_live and not self._built.replicas.strategy:
            return contextlib.nullcontext()
        entropy = np.random.SeedSequence([self._built.config.seed % 2**32, self._training, step])
        return replica_compat.seeded_on_first_draw(int(entropy.generate_state(1)[0] >> 1))


class EagerSeams(SeamMarker):
    """Does the work of each seam at once on all local replicas, instead of marking it."""

    def __init__(self, updater: Updater, recorded: Updates | None) -> None:
        super().__init__(updater.built.resolved)
        self._updater = updater
        self._replicas = updater.built.replicas
        self._recorded = recorded
        self._is_applying = False

    def _apply(
        self,
        optimizer: Optimizer,
        original: Function,
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Variable] | None = None,
    ) -> None:
        if self._is_applying or not len(grads):
            original(grads, trainable_variables)
            return
        given = trainable_variables or optimizer_compat.weights_of(optimizer)
        weights = list(map(trace_compat.container_of, given))
        if self._recorded is not None:
            self._recorded.append((optimizer, weights))
            return

        def update(_: int) -> None:
            # Workers' kernels may round differently, so all apply the first replica's gradients.
            own = grads if current.id == 0 else [gradients.zero_unless(False, x) for x in grads]
            shaped = list(map(gradients.with_static_shape, own, weights))
            self._updater.update(optimizer, shaped, weights)

        self._is_applying = True
        try:
            self._replicas.run(update)
        finally:
            self._is_applying = False

    def _of_table(
        self, op: str, shape: tuple[int | None, ...], table: Variable, *ids: Tensor
    ) -> Tensor:
        (found,) = (each for each in self._updater.built.tables if each.variable is table)
        compute = tables.exchange_rows if op == "lookup" else tables.penalty
        return self._replicas.run(lambda _: compute(found, *ids))[0]
