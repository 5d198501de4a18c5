"""`Step`, the choice of one, and the checks that go around any."""

import contextlib
from typing import Protocol

import tensorflow as tf

from raydist import checks
from raydist.engine.comm import copies
from raydist.engine.compat import tf_compat
from raydist.engine.inputs.batches import Rows
from raydist.engine.model import joining, seeds, variables
from raydist.engine.step.custom import CustomStep
from raydist.engine.step.default import DefaultStep
from raydist.engine.step.microbatches import Microbatches
from raydist.engine.step.own import OwnStep
from raydist.engine.step.update import Updater
from raydist.engine.types import ConcreteFunction, Function, Tensor
from raydist.errors import ModelError
from raydist.messages import is_loss


class Step(Protocol):
    """One step of training or evaluation, on all local replicas.

    It gets its batches from `Microbatches.cut`, and gives its gradients to the `Updater`.
    So every step also runs on a TPU, where only the micro-batches differ.

    Attributes:
        unreported: The names of results that it has computed, but that no metric holds.
    """

    unreported: set[str]

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        """Each local replica's term of each result, as a float64 scalar."""


def build_step(microbatches: Microbatches, updater: Updater, *, traced: bool) -> Step:
    """The one place where a step is chosen."""
    if step_fn := microbatches.built.resolved.custom_step(training=microbatches.training):
        return CustomStep(microbatches, updater, step_fn, traced=traced)
    if microbatches.built.resolved.has_own_step(training=microbatches.training):
        return OwnStep(microbatches, updater)
    return DefaultStep(microbatches, updater)


class CheckedStep:
    """The body of every loop: a `Step` whose results are checked, and which may be undone.

    Attributes:
        names: Of the step's results, once it has been traced or run.
        notes: What the user should be warned of.
    """

    def __init__(self, microbatches: Microbatches, updater: Updater, *, traced: bool) -> None:
        self._built, self._training = microbatches.built, microbatches.training
        self._updater = updater
        self.step = build_step(microbatches, updater, traced=traced)
        self.names: list[str] | None = None
        self.notes = microbatches.notes

    def __call__(self, rows: Rows, step: Tensor) -> Tensor:
        """By local replica: the results, then a number that is above 0 if something wasn't finite."""
        built, replicas = self._built, self._built.replicas
        skips = self._training and built.config.nonfinite == "skip"
        saved = list(built.variables.by_key.values()) if skips else []
        before = [copies.read(saved, index) for index in range(replicas.local)]
        splitting = built.splitting_of(training=self._training)
        with joining.intercepting(built, splitting) if built.is_cut else contextlib.nullcontext():
            results = self.step(rows, step)
        names = self.names = list(results[0]) if self.names is None else self.names
        if any(set(result) != set(names) for result in results):
            raise ModelError("A step must return the same names every time, and on every replica.")

        def row(index: int) -> Tensor:
            losses = [value for name, value in results[index].items() if is_loss(name)]
            bad = self._updater.take_nonfinite()
            bad += sum(tf.cast(~tf.math.is_finite(loss), tf.float64) for loss in losses)
            if skips:
                copies.restore_unless(replicas.comm.all_reduce(bad) == 0, saved, before[index])
            return tf.stack([*(results[index][name] for name in names), bad])

        return tf.stack(replicas.run(row))

    def trace(self, loop: Function, signature: Rows) -> ConcreteFunction:
        """Compiles a loop around this step, and looks for state that no checkpoint would hold."""
        scalars = [tf.TensorSpec((), dtype) for dtype in (tf.int32, tf.int32, tf.int64)]
        with tf_compat.ordered_sums():
            function = tf.function(loop, autograph=False).get_concrete_function(signature, *scalars)
        if not self._training or self._updater.recorded is not None:
            return function
        built = self._built
        self.notes.update(seeds.uncut_noise(function.graph, is_cut=built.is_cut))
        shared = [v for v in built.all_variables if copies.is_distributed(v)]
        known = (
            *(shared if built.replicas.strategy else built.all_variables),
            *self._updater.variables,
        )
        ids = {id(copy) for variable in known for copy in copies.all_of(variable)}
        if lost := [v for v in tf_compat.written_variables(function) if id(v) not in ids]:
            names = checks.listed(list(map(variables.path, lost)), 3)
            raise ModelError(
                f"The step writes to {names}, which no checkpoint would hold. List "
                "the variable, or the layer that has it, in raydist.ModelSpec(state={...})."
            )
        return function
