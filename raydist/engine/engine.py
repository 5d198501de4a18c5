"""One worker's program, and the runs that it takes."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.data.schema import Shard, Slices
from raydist.data.sharding import build_slices
from raydist.engine import dry_run, exactness
from raydist.engine.comm import writes
from raydist.engine.comm.replicas import Replicas
from raydist.engine.inputs import pipeline
from raydist.engine.model import build as models
from raydist.engine.model import metrics, variables
from raydist.engine.model.built import BuiltModel
from raydist.engine.state.model_state import ModelState
from raydist.engine.step.loop import Loop
from raydist.engine.step.microbatches import Parts, Reader, Rows
from raydist.engine.step.tpu import StaticLoop
from raydist.messages import ModelFactory, ModelInfo, RunRequest, RunResult, Write


@dataclass(frozen=True)
class Staged:
    """Rows that are ready to be computed on. Those with one `key` can share a compiled loop."""

    key: Any
    reader: Reader
    rows: Rows
    slices: Slices
    notes: frozenset[str] = frozenset()


class Engine:
    """All workers get the same calls in the same order, so they agree on every collective.

    Attributes:
        is_compiling: Set while a loop is traced and first run, which may take long.
    """

    def __init__(
        self,
        factory: ModelFactory,
        replicas: Replicas,
        example: Shard | pipeline.Pipeline,
        *,
        training: bool,
    ) -> None:
        if factory.config.deterministic:
            tf.config.experimental.enable_op_determinism()
        self._factory, self._replicas, self._example, self._training = (
            factory,
            replicas,
            example,
            training,
        )
        self.net = BuiltModel(factory, replicas, example, training=training)
        self._loops: dict[tuple[Any, ...], Loop | StaticLoop] = {}
        # Each replica starts with the initial value, which a sum would count several times.
        for variable in self.net.variables.local.values():
            replicas.set_total(variable, replicas.read([variable])[0])
        self.holdings = ModelState(self.net)
        self.is_compiling = False

    def blueprint(self) -> dict[str, str]:
        """What must be the same on all workers before any of them takes a step."""
        about, own = self.holdings.about, self.net.variables
        return {
            **{
                f"variable {name!r}": f"{variables.described(each)}{'' if each.trainable else ', frozen'}"
                for name, each in own.weights.items()
            },
            **{
                f"the vocabulary of {name!r}": f"checksum {each:08x}"
                for name, each in about["vocabularies"].items()
            },
            "the optimizer": f"{about['optimizers']} at {about['learning_rates']}",
            "the metrics' variables": str(len(own.groups["metrics"])),
            "the hooks": str([type(each).__name__ for each in self.net.program.spec.hooks]),
        }

    def rehearse(self, *, find_limits: bool) -> ModelInfo:
        net, example = self.net, self._example
        if net.program.is_custom:
            staged = self._stage_example()
            dry_run.rehearse(
                self._factory, net, staged.reader, staged.rows, training=self._training
            )
            if self._training and any(not each.variables for each in net.program.spec.metrics):
                dry_run.rehearse(self._factory, net, staged.reader, staged.rows, training=False)
            self.holdings = ModelState(net)
        per_execution = getattr(net.model, "steps_per_execution", None) or 1
        return ModelInfo(
            steps_per_run=net.config.steps_per_run
            or (per_execution if per_execution > 1 else None),
            limits=exactness.find(net, net.example) if find_limits else (),
            inputs=models.describe_inputs(net.example[0]),
            batch=models.describe_inputs(net.example),
            features=net.bind(example.layout).columns if isinstance(example, Shard) else (),
        )

    def stage(self, shard: Shard) -> Staged:
        """Safe to call from another thread while a run computes."""
        binding, notes = self.net.bind(shard.layout), set[str]()
        packed = self._replicas.place(
            binding.pack(shard, notes), to_device=self.net.config.prefetch_to_device
        )
        return Staged(
            shard.layout,
            binding,
            _rows(packed, shard.slices),
            shard.slices,
            frozenset(notes),
        )

    def stage_pulled(self, source: pipeline.Pipeline, packed: list[Any], slices: Slices) -> Staged:
        if not isinstance(source.sample, tuple) or len(source.sample) < 2:
            self.net.refuse_unlabelled("Have the input_fn yield (features, labels).")
        return Staged(source.info.spec, source.elements, _rows(packed, slices), slices)

    def try_on(self, example: Shard) -> None:
        self.net.bind(example.layout).try_on(example)

    def run(self, order: RunRequest, staged: Staged) -> RunResult:
        if order.reset_metrics:
            self.net.metrics.reset()
        waited, short, rows_each = self.net.update.waited, staged.slices.short, 0
        if self._replicas.is_static:
            # A short last batch is padded to the size that was compiled already.
            rows_each = max(
                -(-order.batch_size // self._replicas.count), int(staged.slices.sizes.max())
            )
            short = staged.slices.sizes.min(axis=(1, 2)) < rows_each
        tables, done, notes, known = [], 0, set(staged.notes), len(self._loops)
        for guarded, group in itertools.groupby(
            short[order.offset : order.offset + order.steps].tolist()
        ):
            steps = len(list(group))
            loop = self._loop(staged, rows_each, training=order.training, guarded=guarded)
            at = (
                tf.constant(order.offset + done),
                tf.constant(steps),
                tf.constant(order.step + done, tf.int64),
            )
            table, results = loop.run(staged.rows, *at)
            tables.append(table.numpy())
            self.is_compiling = False
            notes |= loop.notes
            done += steps
        *values, bad = np.concatenate(tables).T
        return RunResult(
            dict(zip(loop.names or (), values, strict=True)),
            bad > 0,
            metrics.plain(results),
            frozenset(notes),
            compiled=len(self._loops) > known,
            reducing=self.net.update.waited - waited,
            rates=self.holdings.rates() if order.training and not self._replicas.first else {},
        )

    def refresh(self) -> None:
        """Call it after weights were assigned from outside."""
        with self._replicas.alone(self.net.everything, 0):
            if models.refresh_constants(self.net.program):
                self._loops.clear()

    @contextlib.contextmanager
    def between_runs(self, totals: Mapping[str, Any]) -> Iterator[list[Write]]:
        """For users' code that has the live model."""
        with writes.between_runs(self._replicas, self.net.variables.by_key, totals) as written:
            yield written
        variables.check_same_trainable(self.net.variables, self.holdings.about["trainable"])
        self.refresh()

    def _loop(
        self, staged: Staged, rows_each: int, *, training: bool, guarded: bool
    ) -> Loop | StaticLoop:
        key = (staged.key, training, guarded, rows_each)
        if key not in self._loops:
            self.is_compiling = True
            self.net.program.check_step(training=training)
            parts = Parts(self.net, staged.reader, training=training, guarded=guarded)
            self._loops[key] = (
                StaticLoop(parts, rows_each)
                if rows_each
                else Loop(parts, traced=not self.net.eager)
            )
        return self._loops[key]

    def _stage_example(self) -> Staged:
        """One step in which every replica has all the example's rows."""
        example, local = self._example, self._replicas.local
        rows = (
            len(example.ids)
            if isinstance(example, Shard)
            else int(pipeline.rows_in(example.sample))
        )
        held = np.full((1, 1, local), rows)
        (slices,) = build_slices(0, np.zeros_like(held), held, self.net.parts)
        if isinstance(example, Shard):
            return self.stage(
                Shard(example.layout, example.columns, slices, example.ids, example.widths)
            )
        return self.stage_pulled(example, example.stand_in(), slices)


def _rows(packed: list[Any], slices: Slices) -> Rows:
    with tf.device("CPU:0"):
        return Rows(
            packed, *map(tf.constant, (slices.elements, slices.starts, slices.sizes, slices.totals))
        )
