"""A model's own `train_step` or `test_step`, on each replica, with the answer of one process."""

import tensorflow as tf

from raydist.engine.comm import gradients
from raydist.engine.comm.communicator import current
from raydist.engine.compat import tf_compat
from raydist.engine.inputs.batches import Rows
from raydist.engine.model.loss import Microbatch
from raydist.engine.step import custom, own_code
from raydist.engine.step.microbatches import Microbatches
from raydist.engine.step.own_code import Site
from raydist.engine.step.update import MovingStatistics, Updater
from raydist.engine.types import Gradient, Nest, Optimizer, Tensor, Variable
from raydist.errors import ModelError


class OwnStep:
    """The `Step` of a model that overrides Keras's.

    Gradients are reduced where the step asks for them, so that it clips and edits the whole batch's.
    """

    def __init__(self, microbatches: Microbatches, updater: Updater) -> None:
        self._microbatches, self._updater = microbatches, updater
        self._built = microbatches.built
        self.unreported: set[str] = set()

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        with own_code.intercepting(self._built.resolved):
            return self._built.replicas.run(lambda _: self._on_replica(rows, step))

    def _on_replica(self, rows: Rows, step: Tensor) -> dict[str, Tensor]:
        built, microbatches = self._built, self._microbatches
        training = microbatches.training
        statistics = MovingStatistics(built, training)
        with microbatches.cut(rows, step, 0, built.replicas.comm.all_reduce) as (microbatch, batch):
            active = microbatch.rows > 0 if microbatches.guarded else None
            sums = built.sums.get(training, {})
            call = _ReplicaCall(microbatch, self._updater, active, sums, microbatches.notes)
            step_fn = built.model.train_step if training else built.model.test_step
            terms, built.metrics.returned[training] = call.run(step_fn, batch.element)
        if statistics.variables:
            statistics.apply(self._updater.all_reduce(statistics.changes(rows)))
        return {name: custom.muted(active, term) for name, term in custom.scalars(terms).items()}


class _ReplicaCall(own_code.Call):
    """A call on one replica's rows. Unless it is `active`, they are only a stand-in."""

    def __init__(
        self,
        microbatch: Microbatch,
        updater: Updater,
        active: Tensor,
        sums: dict[Site, bool],
        notes: set[str],
    ) -> None:
        super().__init__(microbatch)
        self._updater, self._active, self._sums = updater, active, sums
        self._notes = notes

    def check_jacobian(self) -> None:
        if self._updater.built.replicas.count > 1:
            raise ModelError(
                "The model's step takes a jacobian by variables, which can't be reduced over "
                "workers. Take a gradient of the whole batch's loss: tape.gradient(...)."
            )

    def is_sum(self, site: Site, value: Tensor) -> bool | None:
        return self._sums.get(site)

    def all_reduce(self, site: Site, grads: list[Gradient], weight: Tensor) -> list[Gradient]:
        if self._updater.built.replicas.count == 1:
            return grads
        if grads and tf.compat.v1.get_default_graph() is not current.graph:
            self._notes.add(
                "the model's step takes gradients inside an `if` or a loop on tensors. All workers "
                "must go the same way there: let it depend on a counter, never on the rows"
            )

        def summed(terms: list[Gradient]) -> list[Gradient]:
            terms = [custom.muted(self._active, term) for term in terms]
            return self._updater.all_reduce(terms, weight)

        dense = [at for at, gradient in enumerate(grads) if isinstance(gradient, tf.Tensor)]
        if not (dense and tf_compat.is_tape_recording()):
            return summed(grads)

        # A gradient of this gradient may follow. A mean over replicas is its own derivative.
        @tf.custom_gradient  # type: ignore[untyped-decorator]
        def differentiable(*terms: Tensor) -> Nest:
            def backward(*upstream: Tensor) -> list[Gradient]:
                shaped = map(
                    gradients.with_static_shape, map(tf.convert_to_tensor, upstream), terms
                )
                muted = [custom.muted(self._active, each) for each in shaped]
                means = self._updater.all_reduce(muted, self.microbatch.share)
                factor = tf.math.divide_no_nan(weight, self.microbatch.share)
                return [gradients.scaled(mean, factor) for mean in means]

            return summed(list(terms)), backward

        result = summed([None if at in dense else each for at, each in enumerate(grads)])
        for at, gradient in zip(dense, differentiable(*(grads[at] for at in dense)), strict=True):
            result[at] = gradient
        return result

    def merge(self, summed: list[Gradient], sources: list[object]) -> list[Gradient]:
        return self._updater.merge(summed, sources)

    def apply(self, optimizer: Optimizer, grads: list[Gradient], weights: list[Variable]) -> None:
        if not optimizer.built:
            raise ModelError(
                f"The optimizer {optimizer.name!r} is not used in the first step, so its variables "
                "are not known. Call its build(variables) before training."
            )
        self._updater.apply(optimizer, grads, weights)
