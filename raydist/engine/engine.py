"""`Engine`: one worker's model, and the runs that it takes."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from raydist.data.schema import Shard
from raydist.engine.comm import copies, writes
from raydist.engine.comm.communicator import TensorFlowCommunicator
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import tf_compat
from raydist.engine.inputs.staging import Staged
from raydist.engine.model import activations, build, variables
from raydist.engine.model.built import BuiltModel
from raydist.engine.probe.probe import Probe
from raydist.engine.probe.sandbox import sandbox
from raydist.engine.probe.steps import TriedStep
from raydist.engine.state.model_state import ModelState
from raydist.engine.state.parts import Parts
from raydist.engine.step.dry_run import dry_run
from raydist.engine.step.loop import Loop, build_loop
from raydist.engine.step.microbatches import Microbatches
from raydist.engine.step.update import Updater
from raydist.engine.types import Array
from raydist.messages import (
    Activations,
    ModelFactory,
    ModelInfo,
    RunRequest,
    RunResult,
    Splitting,
    Write,
)


class Engine:
    """A built model with its state and its compiled loops.

    All workers get the same calls in the same order, so they agree on every collective.

    Attributes:
        is_compiling: Set while a loop is traced and first run, which may take long.
        activations: If it isn't `None`, it is filled in with what the layers give in each run.
    """

    def __init__(
        self, factory: ModelFactory, replicas: Replicas, example: Shard, training: bool
    ) -> None:
        if factory.config.deterministic:
            tf.config.experimental.enable_op_determinism()
        tf.config.experimental.enable_tensor_float_32_execution(factory.tensor_float)
        replicas.comm.forget()
        with tf_compat.ordered_sums():
            self.built = built = BuiltModel(factory, replicas, example, training)
        self._training = training
        self._updater = Updater(built)
        self._loops: dict[Hashable, Loop] = {}
        # Each replica starts with the initial value, which a sum would count several times.
        built.variables.load_state_dict(built.variables.state_dict(built.variables.local))
        self.state = ModelState(built)
        self.activations: Activations | None = None
        self.is_compiling = self._needs_static_rows = False

    def fingerprint(self) -> dict[str, str]:
        """What must be the same on all workers before any of them takes a step."""
        about, found = self.state.about, {}
        for name, weight in self.built.variables.weights.items():
            frozen = "" if weight.trainable else ", frozen"
            found[f"variable {name!r}"] = variables.described(weight) + frozen
        for name, checksum in about["vocabularies"].items():
            found[f"the vocabulary of {name!r}"] = f"checksum {checksum:08x}"
        return found | {
            "the optimizer": f"{about['optimizers']} at {about['learning_rates']}",
            "the metrics' variables": str(len(self.built.variables.groups["metrics"])),
            "the hooks": str([type(hook).__name__ for hook in self.built.resolved.spec.hooks]),
        }

    def dry_run(self) -> ModelInfo:
        built, example = self.built, self.built.example
        if built.resolved.is_custom:
            staged = example.stage()
            dry_run(built, self._updater, staged, training=self._training)
            if self._training and not all(m.variables for m in built.resolved.spec.metrics):
                dry_run(built, self._updater, staged, training=False)
            self.state = ModelState(built)
        notes = self._probe() if built.is_cut else []
        has_own_step = built.resolved.has_own_step(training=True)
        if has_own_step and built.model.jit_compile and not built.factory.has_auto_xla:
            notes.append(
                "jit_compile=True is left out, since XLA can't reduce the gradients inside train_step"
            )
        is_nccl = isinstance(built.replicas.comm, TensorFlowCommunicator)
        if is_nccl and built.config.gradient_dtype == "bfloat16":
            notes.append(
                'between GPUs gradient_dtype="bfloat16" rounds the gradients but saves no bytes, '
                'since TensorFlow gives NCCL no such type. Use "float16"'
            )
        notes += [
            f"each worker makes the whole table of {table.name!r} for a moment, since its initializer "
            "can't be asked for some rows. Keras's uniform, normal and constant ones can"
            for table in built.tables
            if table.is_made_whole
        ]
        steps = getattr(built.model, "steps_per_execution", None) or 1
        return ModelInfo(
            steps_per_run=built.config.steps_per_run or (steps if steps > 1 else None),
            notes=tuple(notes),
            settings=built.settings,
            keys=tuple(built.variables.by_key),
            local_keys=frozenset(built.variables.local),
            inputs=build.describe_inputs(example.batch[0]),
            batch=build.describe_inputs(example.element),
            features=example.reader.columns,
            splitting=built.splitting,
            batch_norm=built.batch_norm,
            needs_xla=built.uses_xla or built.replicas.comm.fixed_shapes,
            can_accumulate=not (
                has_own_step or built.resolved.spec.train_step or built.replicas.comm.fixed_shapes
            ),
            is_narrow=built.resolved.is_narrow,
        )

    def adopt(self, splitting: dict[bool, Splitting]) -> bool:
        """The last of building. Returns whether any variable is sharded."""
        self.built.splitting = splitting
        if self._training:
            self.built.shard_optimizers()
            self.state.parts = Parts(self.built.variables, self.built.replicas)
        return bool(self.state.parts.sharded)

    def _probe(self) -> list[str]:
        """Finds how each step splits, and returns what the user should be warned of."""
        built, resolved, notes = self.built, self.built.resolved, []
        is_alike = False
        with sandbox(built):
            for training in (True, False) if self._training else (False,):
                step = TriedStep(built, self._updater, training)
                if is_alike:
                    built.splitting[False] = built.splitting[True]
                elif resolved.has_step(training=training):
                    probe = Probe(step)
                    built.splitting[training], built.sums[training] = probe.run(), step.sums
                    notes += probe.notes
                    is_alike = resolved.has_one_step and not probe.adds_losses
        return notes

    def run(self, request: RunRequest, staged: Staged) -> RunResult:
        if self.activations is None:
            return self._run(request, staged)
        with activations.recording(self.activations):
            return self._run(request, staged)

    def _run(self, request: RunRequest, staged: Staged) -> RunResult:
        replicas, slices = self.built.replicas, staged.slices
        if request.reset_metrics:
            self.built.metrics.reset()
        waited, short, padded_rows = self._updater.waited, slices.short, 0
        if replicas.comm.fixed_shapes:
            # A short last batch is padded to the size that was compiled already.
            padded_rows = max(-(-request.batch_size // replicas.count), int(slices.sizes.max()))
            short = slices.sizes.min(axis=(1, 2)) < padded_rows
        tables, done, notes, known = [], 0, set(staged.notes), len(self._loops)
        while done < request.steps:
            offset, step = request.offset + done, request.step + done
            loop = self._loop(request, staged, offset, padded_rows, bool(short[offset]))
            # All workers must end a loop at the same step, so only what all know may decide.
            kinds = slices.totals if self._needs_static_rows else short
            differs = kinds[offset : request.offset + request.steps] != kinds[offset]
            steps = int(np.argmax(np.append(differs, True)))
            table, metrics = loop.run(staged.rows, offset, steps, step)
            tables.append(table.numpy())
            self.is_compiling = False
            notes |= loop.body.notes
            done += steps
        *values, bad = np.concatenate(tables).T
        by_name = dict(zip(loop.body.names or (), values, strict=True))
        # Keras reports what a model's own step returned last, and no mean of it.
        is_own = self.built.resolved.has_own_step(training=request.training)
        lasts = {name: float(steps[-1]) for name, steps in by_name.items() if is_own}
        return RunResult(
            by_name,
            bad > 0,
            lasts | {name: value.numpy().tolist() for name, value in metrics.items()},
            frozenset(notes),
            compiled=len(self._loops) > known,
            reducing=self._updater.waited - waited,
            rates=self.state.learning_rates() if request.training and not replicas.rank else {},
        )

    def refresh(self) -> None:
        """Call it after weights were assigned from outside."""
        with copies.alone(self.built.all_variables, 0):
            if build.refresh_constants(self.built.resolved):
                self._loops.clear()

    @contextlib.contextmanager
    def between_runs(self, totals: Mapping[str, Array]) -> Iterator[list[Write]]:
        """For users' code that has the live model."""
        built = self.built
        with (
            writes.recording(built.variables.by_key, totals, built.replicas.rank) as written,
            self.state.lending(written),
        ):
            yield written
        variables.check_same_trainable(built.variables, self.state.about["trainable"])
        self.refresh()

    def _loop(
        self, request: RunRequest, staged: Staged, offset: int, padded_rows: int, guarded: bool
    ) -> Loop:
        built, training = self.built, request.training
        first_rows = request.batch_size if built.resolved.is_live else 0
        rows = max(int(staged.slices.sizes[offset].max()), 1) if self._needs_static_rows else 0
        # All workers must trace together, since that numbers TensorFlow's collectives.
        total = rows and int(staged.slices.totals[offset])
        key = (staged.key, training, guarded, padded_rows, rows, total, first_rows)
        if key in self._loops:
            return self._loops[key]
        self.is_compiling = True
        built.resolved.check_step(training=training)
        microbatches = Microbatches(built, staged.reader, training, guarded, rows, first_rows)
        try:
            loop = build_loop(microbatches, self._updater, padded_rows, traced=not built.eager)
        except (TypeError, ValueError):
            # Keras's first trace knows the number of rows, and code such as `x.shape[0]` needs it.
            has_one_size = built.replicas.local * built.num_microbatches == 1
            has_one_size &= staged.reader.is_by_row
            if rows or padded_rows or not (built.resolved.follows_keras and has_one_size):
                raise
        else:
            self._loops[key] = loop
            return loop
        self._needs_static_rows = True
        return self._loop(request, staged, offset, padded_rows, guarded)
