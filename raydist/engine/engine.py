"""One worker's model, and the orders that it takes."""

import itertools
import zlib
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist import checks
from raydist.checkpoint.state import State
from raydist.data.layout import Cuts, Shard
from raydist.engine import limits, metrics, variables
from raydist.engine import model as models
from raydist.engine.network import Network
from raydist.engine.pipeline import Pipeline
from raydist.engine.replicas import Replicas
from raydist.engine.step import Loop, Reader, Rows
from raydist.errors import ModelError
from raydist.messages import Built, Recipe, Report, Run


@dataclass(frozen=True)
class Staged:
    """Rows that are ready to be computed on. Those with one `key` can share a compiled loop."""

    key: Any
    reader: Reader
    rows: Rows
    short: list[bool]
    notes: frozenset[str] = frozenset()


class Engine:
    """All workers get the same calls in the same order, so they agree on every collective."""

    def __init__(
        self, recipe: Recipe, replicas: Replicas, example: Shard | Pipeline, *, training: bool
    ) -> None:
        if recipe.config.deterministic:
            tf.config.experimental.enable_op_determinism()
        self._replicas = replicas
        self._prefetch = recipe.config.prefetch_to_device
        self._net = net = Network(recipe, replicas, example, training=training)
        self._loops: dict[tuple[Any, bool, bool], Loop] = {}
        self._metric_totals = self._read(net.variables.metrics)
        self._set_aside: list[tuple[Any, Any]] = []
        self._about = variables.about(net.model, self._read)
        per_execution = net.model.steps_per_execution
        self.built = Built(
            steps_per_run=recipe.config.steps_per_run
            or (per_execution if per_execution > 1 else None),
            scales_loss=isinstance(net.model.optimizer, keras.optimizers.LossScaleOptimizer),
            limits=limits.find(net, net.example),
            inputs=models.describe_inputs(net.example[0]),
            side_by_side=net.bind(example.layout).side_by_side
            if isinstance(example, Shard)
            else (),
        )

    def stage(self, shard: Shard) -> Staged:
        """Safe to call from another thread while a run computes."""
        binding, notes = self._net.bind(shard.layout), set[str]()
        columns = self._replicas.place(binding.pack(shard, notes), to_device=self._prefetch)
        return Staged(
            shard.layout,
            binding,
            _rows(columns, shard.cuts),
            shard.cuts.short.tolist(),
            frozenset(notes),
        )

    def stage_pulled(self, pipeline: Pipeline, columns: list[Any], cuts: Cuts) -> Staged:
        if not isinstance(pipeline.sample, tuple) or len(pipeline.sample) < 2:
            self._net.refuse_unlabelled("Have the input_fn yield (features, labels).")
        return Staged(
            pipeline.info.spec, pipeline.elements, _rows(columns, cuts), cuts.short.tolist()
        )

    def run(self, order: Run, staged: Staged) -> Report:
        if order.reset_metrics:
            self._net.metrics.reset()
        losses, done, notes = [], 0, set(staged.notes)
        for guarded, group in itertools.groupby(
            staged.short[order.offset : order.offset + order.steps]
        ):
            steps = len(list(group))
            loop = self._loop(staged, training=order.training, guarded=guarded)
            some, metric_totals, results = loop.run(
                staged.rows,
                tf.constant(order.offset + done),
                tf.constant(steps),
                tf.constant(order.step + done, tf.int64),
            )
            _check_reported(loop)
            losses.append(some.numpy())
            notes |= loop.notes
            done += steps
        if order.training:
            self._metric_totals = metric_totals
        return Report(np.concatenate(losses), metrics.plain(results), frozenset(notes))

    def _loop(self, staged: Staged, *, training: bool, guarded: bool) -> Loop:
        key = (staged.key, training, guarded)
        if key not in self._loops:
            models.check_step(self._net.model, training=training)
            self._loops[key] = Loop(self._net, staged.reader, training=training, guarded=guarded)
        return self._loops[key]

    def snapshot(self) -> State:
        """Needs no collective, so one worker may take it alone."""
        own = self._net.variables
        groups = {
            "model": variables.named(own.model, self._read(own.model)),
            "optimizer": variables.named(own.optimizer, self._read(own.optimizer)),
            "metrics": variables.named(own.metrics, self._metric_totals),
        }
        return State(groups, own.average_names(), self._about)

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

    def restore(self, state: State) -> list[str]:
        """Returns what the user should know about changes to `model_fn` that are honoured."""
        own, notes = self._net.variables, []
        self._assign(variables.matched("model", own.model, state.groups["model"]))
        variables.check_same_training(own.model, self._about, state.about)
        pairs = variables.matched("optimizer", own.optimizer, state.groups["optimizer"])
        old, new = state.about.get("learning_rate"), self._about["learning_rate"]
        if None not in (old, new) and old != new:
            pairs = [(each, new if each is own.learning_rate else value) for each, value in pairs]
            notes.append(
                f"model_fn's learning rate was {old:g} and is now {new:g}, which applies from here"
            )
        self._assign(pairs)
        if variables.differs(own.metrics, state.groups["metrics"]):
            self._net.metrics.reset()
            return [*notes, "the model's metrics have changed, so they start again from here"]
        self._metric_totals = list(state.groups["metrics"].values())
        self._net.metrics.restore(self._metric_totals)
        return notes

    def begin_evaluation(self, state: State | None) -> None:
        """Swaps in the weights of `state`, or else the moving averages of the live ones, if there are any."""
        own = self._net.variables
        if state is None:
            pairs = [(weight, self._read([average])[0]) for weight, average in own.averages]
        else:
            pairs = variables.matched("model", own.model, state.groups["model"])
            variables.check_same_vocabularies(self._about["vocabularies"], state.about)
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
        with self._replicas.alone(self._net.everything, 0):
            if models.refresh_constants(self._net.model):
                self._loops.clear()


def _rows(columns: list[Any], cuts: Cuts) -> Rows:
    with tf.device("CPU:0"):
        return Rows(
            columns, *map(tf.constant, (cuts.elements, cuts.starts, cuts.sizes, cuts.totals))
        )


def _check_reported(loop: Loop) -> None:
    if loop.unreported:
        raise ModelError(
            f"compute_metrics returns {checks.listed(sorted(loop.unreported))}, but no metric of "
            "the model has that name, so it can't be reduced over workers. Keep each value in a "
            "keras.metrics.Metric of that name, as an attribute of the model."
        )
