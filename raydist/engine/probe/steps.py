"""Calls each kind of step on some rows, for a `Trial`. No update is applied."""

import dataclasses
import math

import tensorflow as tf

from raydist.engine.inputs.batches import ReadyBatch, Span, rows_in, unpacked
from raydist.engine.model import loss
from raydist.engine.model.built import BuiltModel
from raydist.engine.model.resolved import as_python
from raydist.engine.probe.trial import Trial
from raydist.engine.step import custom, own_code
from raydist.engine.step.batch import Batch
from raydist.engine.step.forward import Forward
from raydist.engine.step.own_code import Site
from raydist.engine.step.update import Updater
from raydist.engine.types import Gradient, Nest, Optimizer, Tensor, Variable
from raydist.errors import ModelError

# Twice the rows give twice a sum. A penalty on weights that is added to it takes a little from that.
_SUM_RATIO = 1.8


@dataclasses.dataclass
class TriedStep:
    """The job's step of training or evaluation.

    Attributes:
        sums: For a model's own step, which of its numbers are sums over rows, and not means.
    """

    built: BuiltModel
    updater: Updater
    training: bool
    sums: dict[Site, bool] = dataclasses.field(default_factory=dict)

    @property
    def is_own(self) -> bool:
        return self.built.resolved.has_own_step(training=self.training)

    @property
    def name(self) -> str:
        resolved, model = self.built.resolved, type(self.built.model).__name__
        if self.is_own:
            return f"{model}.{'train' if self.training else 'test'}_step"
        if resolved.custom_step(training=self.training):
            return f"the {'train' if self.training else 'eval'}_step"
        return "the loss_fn" if resolved.spec.loss_fn else f"{model}.compute_loss"

    def example(self) -> Nest:
        """The rows that the model was built on, as `call` takes them."""
        example = self.built.example
        if self.is_own or not self.built.resolved.is_custom:
            return example.element, None
        rows = example.stage().rows
        span = Span(rows.elements[0, 0], 0, int(rows_in(example.element)))
        return example.element, example.reader.features(rows.packed[0], span)

    def call(self, trial: Trial, rows: Nest, *, differentiates: bool) -> None:
        """It fills in the trial's terms."""
        element, features = rows
        if self.is_own:
            return self._call_own(trial, element)
        built, part, microbatch = self.built, trial.part, trial.microbatch
        size, total, first = map(tf.constant, (part.rows, part.total, part.first_row))
        reader, step = ReadyBatch(built.example.reader), tf.constant(0, tf.int64)
        packed = unpacked(element), features
        batch = Batch(
            reader, packed, Span(0, 0, part.rows), size, total, first, step, self.training
        )
        if step_fn := built.resolved.custom_step(training=self.training):
            self.updater.recorded = []
            try:
                terms = custom.call(as_python(step_fn, eager=True), microbatch, batch, self.updater)
            finally:
                self.updater.recorded = None
            trial.terms = {f"the result {name!r}": float(term) for name, term in terms.items()}
            return None
        forward = Forward(built, self.training, eager=True)
        with tf.GradientTape(watch_accessed_variables=differentiates) as tape:
            predictions, value = forward(microbatch, batch)
        if differentiates:
            tape.gradient(value, built.trainable)
        forward.measure(microbatch, batch, predictions)
        trial.terms = {"the loss": float(loss.reported(value, microbatch))}
        return None

    def _call_own(self, trial: Trial, element: Nest) -> None:
        whole = trial.whole.own_call if trial.whole else None
        trial.own_call = call = _OwnCall(trial.microbatch, self.sums, whole, trial.part.is_constant)
        model = self.built.model
        with own_code.intercepting(self.built.resolved):
            call.run(model.train_step if self.training else model.test_step, element)
        if whole and set(call.reduced) != set(whole.reduced):
            raise ModelError(
                f"{self.name} takes gradients by variables for each row, or "
                "only for some batches. Workers have other rows, and would not take them together. "
                "Take them of the whole batch, and put a condition into the loss: tf.where(...)."
            )
        trial.terms = {
            site: value * (1.0 if self.sums.get(site) else trial.share)
            for site, value in call.values.items()
        }


class _OwnCall(own_code.Call):
    """A part gets the gradients of the `whole`. If it `learns`, that is its own rows twice."""

    def __init__(
        self,
        microbatch: loss.Microbatch,
        sums: dict[Site, bool],
        whole: "_OwnCall | None",
        learns: bool,
    ) -> None:
        super().__init__(microbatch)
        self.values: dict[Site, float] = {}
        self.grads: dict[Site, list[Gradient]] = {}
        self.reduced: list[Site] = []
        self.sums, self._whole, self._learns = sums, whole, learns

    def is_sum(self, site: Site, value: Tensor) -> bool | None:
        self.values[site] = part = float(value)
        whole = self._whole.values.get(site) if self._whole and self._learns else None
        if whole and part and math.isfinite(whole / part):
            self.sums.setdefault(site, whole / part > _SUM_RATIO)
        return self.sums.get(site)

    def all_reduce(self, site: Site, grads: list[Gradient], weight: Tensor) -> list[Gradient]:
        self.reduced += [site] if grads else []
        return (self._whole or self).grads.setdefault(site, grads)

    def apply(self, optimizer: Optimizer, grads: list[Gradient], weights: list[Variable]) -> None:
        pass
