"""`Step`, and the checks that go around any."""

from typing import Protocol

import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import tf_compat
from raydist.engine.inputs.batches import Rows
from raydist.engine.model.metrics import Results, Totals
from raydist.engine.partition.draws import grown
from raydist.engine.step.update import Updater
from raydist.engine.types import ConcreteFunction, Function, Tensor
from raydist.errors import ModelError
from raydist.messages import is_loss


class Step(Protocol):
    """One step of training or evaluation, on all local replicas.

    Attributes:
        lasts: The names of the results of which the last step's is reported, and no mean.
        notes: What the user should be warned of.
    """

    lasts: frozenset[str]
    notes: set[str]

    def __call__(self, rows: Rows, step: Tensor) -> list[dict[str, Tensor]]:
        """Returns each local replica's term of each result, as a float64 scalar."""

    def results(self, totals: Totals) -> Results:
        """Returns the metrics' results, when a run ends."""


class CheckedStep:
    """The body of every loop: a `Step` whose results are checked, and which may be undone.

    Attributes:
        names: Of the step's results, once it has been traced or run.
    """

    def __init__(self, step: Step, updater: Updater, training: bool) -> None:
        self.step = step
        self.built = updater.built
        self._updater = updater
        self._training = training
        self.names: list[str] | None = None

    def __call__(self, rows: Rows, step: Tensor) -> Tensor:
        """By local replica: the results, then a number that is above 0 if something wasn't finite."""
        built, replicas = self.built, self.built.replicas
        skips = self._training and built.config.nonfinite == "skip"
        draws = built.resolved.draws
        saved = [v for v in built.variables.by_key.values() if v is not draws] if skips else []
        drawn = [copies.read([draws] * skips, index) for index in range(replicas.local)]
        before = [copies.read(saved, index) for index in range(replicas.local)]
        results = self.step(rows, step)
        names = self.names = list(results[0]) if self.names is None else self.names
        if any(set(result) != set(names) for result in results):
            raise ModelError("A step must return the same names every time, and on every replica.")

        def row(index: int) -> Tensor:
            losses = [value for name, value in results[index].items() if is_loss(name)]
            bad = self._updater.take_nonfinite()
            bad += sum(tf.cast(~tf.math.is_finite(loss), tf.float64) for loss in losses)
            if skips:
                keep = replicas.comm.all_reduce(bad) == 0
                copies.restore_unless(keep, saved, before[index])
                _restore_counters(keep, copies.of(draws), *drawn[index])
            return tf.stack([*(results[index][name] for name in names), bad])

        return tf.stack(replicas.run(row))


def _restore_counters(keep: Tensor, counters: tf.Variable, before: Tensor) -> None:
    """They grow with zeros, so they need no `if`, for which a GPU would wait."""
    now = counters.read_value()
    counters.assign(tf.where(keep, now, grown(before, tf.size(now))))


def trace(loop: Function, signature: Rows) -> ConcreteFunction:
    """Compiles a function of the rows, the first step's place in them, the steps and those done."""
    scalars = [tf.TensorSpec((), dtype) for dtype in (tf.int32, tf.int32, tf.int64)]
    with tf_compat.ordered_sums():
        return tf.function(loop, autograph=False).get_concrete_function(signature, *scalars)
