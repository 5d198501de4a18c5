"""`Worker`: an engine, its input and its hooks, behind the calls that the driver makes."""

import dataclasses
import math
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from raydist.checkpoint import warm
from raydist.checkpoint.arrays import Piece, StateValue
from raydist.checkpoint.record import Record
from raydist.checkpoint.shards import InFile
from raydist.checkpoint.state import Checksums, ReplicaValues, State
from raydist.data.replay import RunShards
from raydist.data.sharding import Topology
from raydist.data.tasks import Handle
from raydist.messages import (
    Activations,
    Array,
    HookCall,
    HookReply,
    InputFn,
    ModelFactory,
    ModelInfo,
    PipelineInfo,
    Pull,
    Pulled,
    RunRequest,
    RunResult,
    UserCode,
    WorkerConfig,
)
from raydist.recipe.phases import Fingerprint, Settings
from raydist.worker.hooks import WorkerHooks
from raydist.worker.inputs import Prefetcher

if TYPE_CHECKING:
    from raydist.engine.comm.replicas import Replicas
    from raydist.engine.engine import Engine
    from raydist.engine.inputs.batches import ShardReader
    from raydist.engine.shipping.delivered import Delivery, PythonChanges


def load_engine() -> None:
    """Imports the engine into a process of raydist's own, without what Keras needs only for plots."""
    os.environ["RAYDIST_LAZY_IMPORTS"] = "1"
    import raydist.engine.engine  # noqa: F401

    os.environ.pop("RAYDIST_LAZY_IMPORTS", None)


@dataclasses.dataclass(frozen=True)
class WorkerSnapshot:
    """One worker's part of a snapshot.

    Attributes:
        state: The variables, from the chief only. Large and sharded arrays are still on the workers.
        copies: This worker's copies of the replica-local variables.
        hooks: The state of each of its hooks.
        checksums: The result of `Worker.checksums`, if it was asked for.
    """

    state: State | None
    copies: dict[str, ReplicaValues]
    hooks: list[object]
    checksums: tuple[Checksums, Checksums]


class Worker:
    """What the driver calls, in a Ray actor or in its own process. TensorFlow loads on `join`."""

    _replicas: "Replicas"
    _engine: "Engine"

    def __init__(self) -> None:
        self._inputs = Prefetcher()

    def join(self, config: WorkerConfig | None, listener: socket.socket | None = None) -> None:
        """With no `config` there is no strategy."""
        from raydist.engine.comm import group_setup, replicas

        self._rank = config.rank if config else 0
        self._uses_ray = config is not None
        self._replicas = group_setup.join(config, listener) if config else replicas.Replicas()

    def devices(self) -> int:
        return self._replicas.local

    def try_all_reduce(self, dtype: str, size: int) -> tuple[float, bool]:
        """The seconds that an all-reduce of so many bytes takes, and whether its sum is right."""
        from raydist.engine.comm import trial

        return trial.all_reduce(self._replicas, dtype, size)

    def tpu_refusal(self) -> Exception | None:
        from raydist.engine.step import tpu

        return tpu.refusal(self._engine.built)

    def build(
        self,
        factory: ModelFactory,
        example: Handle,
        training: bool,
        reader: "ShardReader | None" = None,
    ) -> dict[str, str]:
        """Returns what must match the others'."""
        from raydist.engine.engine import Engine

        self._inputs.staged.clear()
        self._engine = Engine(factory, self._replicas, example.get(), training, reader)
        self._hooks = WorkerHooks(self._engine, self._rank)
        return self._engine.fingerprint()

    def dry_run(self) -> ModelInfo:
        hooks, scaffold = self._hooks.describe()
        return dataclasses.replace(self._engine.dry_run(), hooks=hooks, scaffold=scaffold)

    def adopt(self, sparse_keys: frozenset[str]) -> bool:
        """Finishes the model. Returns whether it has sharded variables, and so needs its peers."""
        return self._engine.adopt(sparse_keys)

    def connect_to_peers(self, fetch: Callable[[int, Piece], Array]) -> None:
        """Takes the function that reads a piece of a sharded variable from the worker of a rank."""
        self._engine.state.pieces.fetch_from_peer = fetch

    def describe_model(self, factory: ModelFactory) -> Settings:
        """Calls `model_fn` only to describe what it returns."""
        from raydist.engine.model import built

        return built.describe(factory, self._replicas)

    def describe_input_fn(self, source: InputFn) -> Fingerprint:
        """Calls an `input_fn` only to describe its dataset."""
        from raydist.engine.inputs import epochs, fingerprints

        return fingerprints.of_input_fn(source, lambda: epochs.first_epoch(source))

    def describe_pipeline(self, name: str) -> Fingerprint:
        return self._inputs.pipelines[name].fingerprint()

    def record_activations(self) -> None:
        """In the run that follows, whose step is traced anew."""
        self._engine.activations = {}

    def activations(self) -> Activations:
        return self._engine.activations or {}

    def check_example(self, example: Handle, reader: "ShardReader | None" = None) -> None:
        shard = example.get()
        self._engine.built.stager.reader(shard.schema, reader).check(shard)

    def deliver(self, delivery: "Delivery") -> None:
        self._engine.delivered.add(delivery)

    def set_for_python(self, changes: "PythonChanges") -> None:
        self._engine.delivered.set_for_python(changes)

    def forget_step(self, training: bool) -> None:
        self._engine.forget_step(training)

    def reset_metrics(self, values: Mapping[str, StateValue]) -> None:
        """Takes what the `reset_metrics` of the caller's model has left."""
        self._engine.delivered.reset_held_metrics()
        self._engine.state.load_state_dict(values)

    @property
    def phase(self) -> str:
        """What a long call is busy with. Another thread may ask."""
        is_compiling = hasattr(self, "_engine") and self._engine.is_compiling
        return "compiling" if is_compiling else "input" if self._inputs.is_waiting else "working"

    def open_pipeline(self, name: str, source: InputFn, topology: Topology) -> PipelineInfo:
        return self._inputs.open_pipeline(
            name, source, topology, self._rank, uses_ray=self._uses_ray
        )

    def pull(self, name: str, pull: Pull) -> Pulled | None:
        """Returns what a block of a pipeline holds, or `None` if it is not read yet."""
        return self._inputs.pull(name, pull)

    def first_pull(self, name: str, pull: Pull) -> Pulled | None:
        """Is `pull` under a name that the watchdog gives more time, since it may begin a pass."""
        return self.pull(name, pull)

    def pipeline_ends(self, name: str, seconds: float) -> bool:
        return self._inputs.pipelines[name].ends_within(seconds)

    def run(self, request: RunRequest, rows: RunShards) -> RunResult:
        started = time.monotonic()
        staged = self._inputs.stage(rows, self._engine.built.stager, request.training)
        waited = time.monotonic() - started
        result = self._engine.run(request, staged)
        if self._rank:
            result = dataclasses.replace(result, values={}, metrics={})
        return dataclasses.replace(result, waited=waited, seconds=time.monotonic() - started)

    def snapshot(self, check: bool, most_bytes: float = math.inf) -> WorkerSnapshot:
        state = self._engine.state
        checksums = state.checksums() if check and self._replicas.count > 1 else ({}, {})
        copies = state.state_dict()
        hooks = self._hooks.states()
        chiefs = None if self._rank else state.snapshot(most_bytes)
        return WorkerSnapshot(chiefs, copies, hooks, checksums)

    def read_pieces(self, pieces: Sequence[Piece]) -> list[Array]:
        """Returns the bytes of pieces that this worker has. Another thread may ask between runs."""
        return list(map(self._engine.state.pieces.read, pieces))

    def can_read(self, file: InFile) -> bool:
        """Tells whether a checkpoint's file is within this worker's reach."""
        return file.is_in_reach()

    def restore(self, state: State, hook_states: Sequence[Sequence[object]]) -> list[str]:
        """Returns what the user should know about changes to `model_fn`."""
        notes = self._engine.state.restore(state)
        self._engine.refresh()
        self._hooks.set_states(hook_states)
        return notes

    def state_dict(self, keys: Sequence[str] | None = None) -> dict[str, ReplicaValues]:
        """Returns each local replica's copy of these variables, by default of the replica-local ones."""
        return self._engine.state.state_dict(keys)

    def load_state_dict(self, values: Mapping[str, StateValue | ReplicaValues]) -> None:
        """Sets variables by key. Whatever a hook or a callback writes reaches a worker this way."""
        self._engine.state.load_state_dict(values)
        self._engine.refresh()

    def set_attributes(self, attributes: dict[str, Any], remade: Sequence[str]) -> None:
        """Takes the plain attributes that a callback has set, and the steps that it had traced anew."""
        self._engine.state.attributes.apply(attributes, remade)

    def attributes(self) -> dict[str, Any]:
        """The model's plain attributes that have changed."""
        return self._engine.state.attributes.changes()

    def load_weights(self, state: State, slots: Literal["none", "averages", "all"]) -> None:
        """The weights of `state`, and some of its optimizers' `slots`."""
        self._engine.state.load_weights(state, slots)
        self._engine.refresh()

    def learning_rates(self) -> dict[str, Array]:
        return self._engine.state.learning_rates()

    def checksums(self) -> tuple[Checksums, Checksums]:
        return self._engine.state.checksums()

    def restart_optimizers(self, before: Checksums) -> None:
        self._engine.state.restart_optimizers(before)
        self._engine.refresh()

    def warm_start_targets(self) -> dict[str, warm.Wanted]:
        return self._engine.state.warm_start_targets()

    def begin_evaluation(self, state: State | None, uses_averages: bool) -> None:
        self._engine.state.begin_evaluation(state, uses_averages)
        self._engine.refresh()

    def end_evaluation(self) -> None:
        self._inputs.staged.pop(False, None)
        self._engine.state.end_evaluation()
        self._engine.refresh()

    def call_hook(self, call: HookCall) -> HookReply:
        return self._hooks.call(call)

    def end_hooks(self, call: HookCall) -> None:
        self._hooks.end_after_error(call)

    def start_profile(self) -> None:
        from raydist.engine.profiler import Profiler

        self._profiler = Profiler()

    def stop_profile(self) -> bytes:
        return self._profiler.stop()

    def export(
        self, factory: ModelFactory, record: Record, state: State, signatures: UserCode
    ) -> dict[str, bytes]:
        """The files of a SavedModel that has each of the chief's replicas' variables."""
        from raydist.engine import export

        return export.per_replica(factory, record, state, signatures.value, self._replicas)
