"""One worker's model, and the orders that it takes."""

import itertools
import zlib
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist import checks
from raydist.checkpoint.state import Arrays, State
from raydist.data.layout import Columns, Layout, Shard
from raydist.engine import limits, metrics, variables
from raydist.engine import model as models
from raydist.engine.network import Network, as_tensors
from raydist.engine.replicas import Replicas
from raydist.engine.step import Loop, Rows
from raydist.errors import ModelError
from raydist.messages import Built, Recipe, Report, Run


@dataclass(frozen=True)
class Staged:
    """A shard that is ready to be computed on."""

    layout: Layout
    rows: Rows
    totals: list[int]


def stage(shard: Shard) -> Staged:
    """Safe to call from another thread while a run computes."""
    cuts = as_tensors({"starts": shard.starts, "sizes": shard.sizes, "totals": shard.totals})
    return Staged(shard.layout, Rows(as_tensors(shard.columns), **cuts), shard.totals.tolist())


class Engine:
    """All workers get the same calls in the same order, so they agree on every collective."""

    def __init__(
        self, recipe: Recipe, replicas: Replicas, layout: Layout, sample: Columns, *, training: bool
    ) -> None:
        if recipe.config.deterministic:
            tf.config.experimental.enable_op_determinism()
        self._replicas = replicas
        self._net = net = Network(recipe, replicas, layout, sample, training=training)
        self._loops: dict[tuple[Layout, bool, bool], Loop] = {}
        self._metric_totals = self._read(net.variables.metrics)
        self._set_aside: list[tuple[Any, Any]] = []
        per_execution = net.model.steps_per_execution
        self.built = Built(
            steps_per_run=recipe.config.steps_per_run
            or (per_execution if per_execution > 1 else None),
            scales_loss=isinstance(net.model.optimizer, keras.optimizers.LossScaleOptimizer),
            limits=limits.find(net, net.bind(layout)(as_tensors(sample))),
        )

    def run(self, order: Run, staged: Staged) -> Report:
        if order.reset_metrics:
            self._net.metrics.reset()
        losses, done = [], 0
        totals = staged.totals[order.offset : order.offset + order.steps]
        for guarded, group in itertools.groupby(totals, lambda rows: rows < self._net.slots):
            steps = len(list(group))
            loop = self._loop(staged.layout, training=order.training, guarded=guarded)
            some, metric_totals, results = loop.run(
                staged.rows,
                tf.constant(order.offset + done),
                tf.constant(steps),
                tf.constant(order.step + done, tf.int64),
            )
            _check_reported(loop)
            losses.append(some.numpy())
            done += steps
        if order.training:
            self._metric_totals = metric_totals
        return Report(np.concatenate(losses), metrics.plain(results))

    def _loop(self, layout: Layout, *, training: bool, guarded: bool) -> Loop:
        key = (layout, training, guarded)
        if key not in self._loops:
            models.check_step(self._net.model, training=training)
            self._loops[key] = Loop(self._net, layout, training=training, guarded=guarded)
        return self._loops[key]

    def snapshot(self) -> State:
        """Needs no collective, so one worker may take it alone."""
        own = self._net.variables
        groups = {
            "model": variables.named(own.model, self._read(own.model)),
            "optimizer": variables.named(own.optimizer, self._read(own.optimizer)),
            "metrics": variables.named(own.metrics, self._metric_totals),
        }
        return State(groups, own.average_names())

    def fingerprints(self) -> dict[str, tuple[int, ...]]:
        """A checksum of each replica's copy of each weight that no optimizer keeps in step."""
        loose = self._net.model.non_trainable_weights
        return {
            name: tuple(
                zlib.crc32(np.asarray(self._replicas.copy(variable, index)).tobytes())
                for index in range(self._replicas.local)
            )
            for name, variable in zip(variables.names(loose), loose, strict=True)
        }

    def restore(self, state: State) -> bool:
        """Returns whether the metrics in progress fit too. If not, they start again."""
        own = self._net.variables
        self._assign(variables.matched("model", own.model, state.groups["model"]))
        self._assign(variables.matched("optimizer", own.optimizer, state.groups["optimizer"]))
        if variables.differs(own.metrics, state.groups["metrics"]):
            return False
        self._metric_totals = list(state.groups["metrics"].values())
        self._net.metrics.restore(self._metric_totals)
        return True

    def begin_evaluation(self, weights: Arrays | None) -> None:
        """Swaps in `weights`, or else the moving averages of the live ones, if there are any."""
        own = self._net.variables
        if weights is None:
            pairs = [(weight, self._read([average])[0]) for weight, average in own.averages]
        else:
            pairs = variables.matched("model", own.model, weights)
        # A layer may write to a weight even when it isn't training.
        touched = variables.unique(
            [*(each for each, _ in pairs), *self._net.model.non_trainable_weights]
        )
        self._set_aside = list(zip(touched, self._read(touched), strict=True))
        self._assign(pairs)

    def end_evaluation(self) -> None:
        """Puts back all that training had."""
        self._assign(self._set_aside)
        self._set_aside = []
        self._net.metrics.restore(self._metric_totals)

    def _read(self, some: list[Any]) -> list[Any]:
        return [self._replicas.copy(variable, 0).read_value() for variable in some]

    def _assign(self, pairs: list[tuple[Any, Any]]) -> None:
        for variable, value in pairs:
            for index in range(self._replicas.local):
                self._replicas.copy(variable, index).assign(value)


def _check_reported(loop: Loop) -> None:
    if loop.unreported:
        raise ModelError(
            f"compute_metrics returns {checks.listed(sorted(loop.unreported))}, but no metric of "
            "the model has that name, so it can't be reduced over workers. Keep each value in a "
            "keras.metrics.Metric of that name, as an attribute of the model."
        )
