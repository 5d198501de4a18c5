"""The compiled loop around a step."""

from typing import Any

import tensorflow as tf

from raydist import checks
from raydist.engine.compat import tf_compat
from raydist.engine.model import seeds, variables
from raydist.engine.step.custom import CustomStep
from raydist.engine.step.default import DefaultStep
from raydist.engine.step.microbatches import Parts, Rows, repeat
from raydist.errors import ModelError
from raydist.messages import is_loss


class Loop:
    """Takes several steps of training or evaluation in one call.

    Coping with parts that have no rows costs a little, and only a very short batch needs it. So a
    guarded loop is a separate function, which is traced when it is first used.

    Attributes:
        run: Returns a row for each step, and the metrics' results. A row has the step's results
            in the order of `names`, and then a number that is above 0 if something wasn't finite.
    """

    def __init__(self, parts: Parts, *, traced: bool, compiled: bool = True) -> None:
        """Unless it is `compiled`, the caller traces `one` into a loop of its own."""
        self._parts = parts
        self._net = net = parts.net
        own = net.program.custom_step(training=parts.training)
        self._step = CustomStep(parts, own, traced=traced) if own else DefaultStep(parts)
        self.names: list[str] | None = None
        self.notes: set[str] = set()
        self.run: Any = self._run
        if traced and compiled:
            scalars = [tf.TensorSpec((), kind) for kind in (tf.int32, tf.int32, tf.int64)]
            self.run = tf.function(self._run, autograph=False).get_concrete_function(
                parts.signature, *scalars
            )
        if traced and compiled and parts.training and net.rehearsed is None:
            self.check(self.run)

    def _run(self, shard: Rows, offset: Any, steps: Any, step: Any) -> Any:
        def body(done: Any, table: Any) -> tuple[Any, Any]:
            rows = Rows(shard.packed, *(each[offset + done] for each in shard[1:]))
            return done + 1, table.write(done, self.one(rows, step + tf.cast(done, tf.int64)))

        net = self._net
        table = repeat(0, steps, body, tf.TensorArray(tf.float64, size=steps)).stack()
        if self._step.unreported:
            raise ModelError(
                f"compute_metrics returns {checks.listed(sorted(self._step.unreported))}, but no metric of "
                "the model has that name, so it can't be reduced over workers. Keep each value in a "
                "keras.metrics.Metric of that name, as an attribute of the model."
            )
        if net.rehearsed is not None:
            return table
        return net.replicas.each(
            lambda i: net.metrics.reduce(i, table[:, i], training=self._parts.training)
        )[0]

    def one(self, rows: Rows, step: Any) -> Any:
        net, replicas = self._net, self._net.replicas
        skips = self._parts.training and net.config.nonfinite == "skip"
        saved = list(net.variables.by_key.values()) if skips else []
        before = [replicas.read(saved, index) for index in range(replicas.local)]
        results = self._step(rows, step)
        if self.names is None:
            self.names = list(results[0])
        if any(set(each) != set(self.names) for each in results):
            raise ModelError("A step must return the same names every time, and on every replica.")

        def row(index: int) -> Any:
            values = results[index]
            losses = [each for name, each in values.items() if is_loss(name)]
            bad = net.update.take_nonfinite() + sum(
                tf.cast(~tf.math.is_finite(each), tf.float64) for each in losses
            )
            if skips:
                is_good = replicas.sum(bad) == 0
                for variable, old in zip(saved, before[index], strict=True):
                    copy = replicas.copy(variable, index)
                    copy.assign(tf.where(is_good, copy, old))
            return tf.stack([*(values[name] for name in self.names or ()), bad])

        return tf.stack(replicas.each(row))

    def check(self, function: Any) -> None:
        """Looks for state that a traced training loop would keep out of checkpoints."""
        self.notes.update(seeds.unsaved_noise(function.graph))
        net = self._net
        known = {
            id(net.replicas.copy(each, index))
            for each in (*net.everything, *net.update.own)
            for index in range(net.replicas.local)
        }
        known.update(map(id, net.replicas.tokens))
        if lost := [
            variables.path(each)
            for each in tf_compat.written_variables(function)
            if id(each) not in known
        ]:
            raise ModelError(
                f"The step writes to {checks.listed(lost, 3)}, which no checkpoint would hold. List "
                "the variable, or the layer that has it, in raydist.ModelSpec(state={...})."
            )
