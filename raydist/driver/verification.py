"""Implements `Trainer.verify`: takes the same few steps on the workers and here, and compares."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from raydist.checkpoint import state as states
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import Arrays, State
from raydist.checkpoint.store import Saved
from raydist.config import Recovery, WarmStart
from raydist.data.options import InputOptions
from raydist.driver.executor import Executor
from raydist.driver.health import Times
from raydist.driver.inputs import loaders
from raydist.driver.recovery import with_recovery
from raydist.driver.runner import Runner
from raydist.driver.state import restore, warm_start
from raydist.errors import ConfigError
from raydist.messages import TRAIN, Activations, HookCall, Metrics, ModelFactory, is_loss
from raydist.worker.worker import Worker

_TOLERANCE = 1e-5
_NARROW_TOLERANCE = 1e-2  # For a model that computes in 16 bits.
# A gap counts as rounding up to this many times the gap that the weights' last bit causes.
_ROUNDING_FACTOR = 10


@dataclasses.dataclass(frozen=True)
class Verification:
    """Reports what `Trainer.verify` found. It is true if the workers agree with one process.

    Attributes:
        agrees: Whether no difference is more than rounding.
        gap: The largest difference in any weight, loss or metric.
        largest: The name of the value with that difference.
        first: The first layer, loss, metric or weight that differs, or `None`.
        steps: How many steps were compared.
        workers: How many workers took them.
    """

    agrees: bool
    gap: float
    largest: str
    first: str | None
    steps: int
    workers: int

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        who = "1 worker" if self.workers == 1 else f"{self.workers} workers"
        steps = "1 step" if self.steps == 1 else f"{self.steps} steps"
        lines = [
            f"{who} and one process {'agree' if self.agrees else 'DIFFER'} over {steps}.",
            f"  largest gap:      {self.gap:.2g}, in {self.largest}",
        ]
        if self.first:
            lines.append(f"  first difference: {self.first}")
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class _Trajectory:
    """Holds a few steps' first state, each step's logs, and the last weights and activations."""

    start: State
    logs: list[Metrics]
    weights: Arrays
    activations: list[Activations]
    rows: int

    def values(self) -> Iterator[tuple[str, int, np.ndarray]]:
        """Yields the name, step and value of each loss and metric, and then of each weight."""
        for step, logs in enumerate(self.logs, 1):
            for name in sorted(logs, key=lambda name: not is_loss(name)):
                kind = "the loss" if name == "loss" else f"the metric {name!r}"
                yield f"{kind} at step {step}", step, np.asarray(logs[name], np.float64)
        for name, value in self.weights.items():
            yield f"the weight {name!r}", 1, value


@dataclasses.dataclass(frozen=True)
class _Gap:
    """Holds the largest difference in one value between two trajectories, and the value's step."""

    size: float
    step: int
    is_over_tolerance: bool


@dataclasses.dataclass
class Verifier:
    """Compares the workers with one process, from `saved` or a fresh state. It stores nothing."""

    executor: Executor
    input: InputOptions
    saved: Saved | None
    warm_start: WarmStart | None

    def run(self, steps: int) -> Verification:
        executor = self.executor
        # A GPU's usual rounding would hide a fault, or be taken for one.
        factory = dataclasses.replace(executor.factory, tensor_float=False)
        # The reference, like plain Keras, has each batch whole and rounds no gradient.
        plain = _with_config(factory, accumulate=1, gradient_dtype=None, batch_norm=None)
        alone = Executor(plain, None, executor.params, Recovery(), executor.datasets)
        try:
            with executor.using_factory(factory):
                return self._compare(alone, steps)
        finally:
            alone.replace()

    def _compare(self, alone: Executor, steps: int) -> Verification:
        """Takes the steps on the workers and on `alone`, and judges each gap between the two."""
        executor = self.executor
        start = self.saved.state.loaded() if self.saved else None
        distributed = with_recovery(
            executor, lambda: self._take_steps(executor, start, steps), lambda _: 0
        )
        # A TPU multiplies in bfloat16.
        is_tpu = executor.request and executor.request.accelerator == "TPU"
        tolerance = _NARROW_TOLERANCE if executor.model.is_narrow or is_tpu else _TOLERANCE
        reference = self._take_steps(alone, distributed.start, steps)
        gaps = _gaps(distributed, reference, tolerance)
        differing = [name for name, gap in gaps.items() if gap.is_over_tolerance]
        if differing:
            nudged = _gaps(
                self._take_steps(alone, _nudged(distributed.start), steps), reference, tolerance
            )
            differing = [
                name
                for name in differing
                if not gaps[name].size <= _ROUNDING_FACTOR * nudged[name].size
            ]
        first = differing[0] if differing else None
        # Recording the layers' outputs calls Python, which a TPU's cores can't do.
        if first and not is_tpu:
            first = (
                self._first_differing_layer(alone, distributed.start, gaps[first].step, tolerance)
                or first
            )
        largest = max(gaps, key=lambda name: gaps[name].size)
        workers = len(executor.group.workers)
        return Verification(not first, gaps[largest].size, largest, first, steps, workers)

    def _first_differing_layer(
        self, alone: Executor, start: State, step: int, tolerance: float
    ) -> str | None:
        """Takes the steps up to `step` again, and names the first layer whose output differs."""
        from raydist.engine.model import activations

        distributed = self._take_steps(self.executor, start, step, records_activations=True)
        reference = self._take_steps(alone, start, step, records_activations=True)
        whole = reference.activations[0]
        tolerance = max(tolerance, 1e-4)
        found = activations.first_difference(
            whole, distributed.activations, reference.rows, tolerance
        )
        return found and f"the layer {found[0]}, by {found[1]:.2g} at step {step}"

    def _take_steps(
        self,
        executor: Executor,
        start: State | None,
        steps: int,
        *,
        records_activations: bool = False,
    ) -> _Trajectory:
        """Builds the model anew, and trains it on the input's first batches, one step in a run."""
        record = self.saved.record if self.saved else restore.first_record()

        def seek(loader: loaders.Loader) -> None:
            first = loader.iterator.start
            if first.shard != "data" and executor.request:
                raise ConfigError(
                    f"With shard={first.shard!r} the rows of a step depend on the worker count, so "
                    'one process can\'t take the same steps. Verify with shard="data".'
                )
            loader.batches.seek(first, executor.topology(), None)

        executor.forget_model()
        with loaders.opened(executor, self.input, record, seek, training=True) as loader:
            start = self._load_start(executor, start, record)
            runner = Runner(executor, loader.batches, Times(), TRAIN)
            runs = []
            for step in range(record.step, record.step + steps):
                if records_activations and step == record.step + steps - 1:
                    executor.group.call(Worker.record_activations)
                runs.append(runner.run(step, [step + 1]))
            end = executor.snapshot(check=False)[0].weights()
            return _Trajectory(
                start,
                [{n: v for n, v in run.metrics.items() if n != "last_loss"} for run in runs],
                states.loaded(end),
                executor.group.call(Worker.activations),
                int(runs[-1].sizes.sum()),
            )

    def _load_start(self, executor: Executor, start: State | None, record: Record) -> State:
        """Gives the workers `start`, or with `None` a fresh job's state, and returns that state."""
        group = executor.group
        call = HookCall(None, "init_fn", record.step, record.epoch, {}, tuple(group.workers))
        if start:
            group.call(Worker.restore, start, [[] for _ in executor.model.hooks])
        else:
            weights = warm_start.read(self.warm_start) if self.warm_start else {}
            group.call(
                Worker.restart_optimizers, restore.begin(executor, self.warm_start, weights, call)
            )
        executor.set_up(call)
        return start or executor.snapshot(check=False)[0].loaded()


def _with_config(factory: ModelFactory, **changes: object) -> ModelFactory:
    config = dataclasses.replace(factory.config, **changes)  # type: ignore[arg-type]
    return dataclasses.replace(factory, config=config)


def _gaps(distributed: _Trajectory, reference: _Trajectory, tolerance: float) -> dict[str, _Gap]:
    """Returns the gap in each loss, metric and weight, by name."""
    found = {}
    for (name, step, one), (_, _, other) in zip(
        distributed.values(), reference.values(), strict=True
    ):
        one = one.astype(np.float64)
        other = other.astype(np.float64)
        is_same = (one == other) | (np.isnan(one) & np.isnan(other))
        gaps = np.nan_to_num(np.abs(one[~is_same] - other[~is_same]), nan=np.inf, posinf=np.inf)
        gap = float(gaps.max(initial=0))
        scale = np.abs(other[np.isfinite(other)]).max(initial=1)
        found[name] = _Gap(gap, step, bool(gap > tolerance * scale))
    return found


def _nudged(state: State) -> State:
    """Returns the state with the last bit of each weight changed.

    Training from it shows how large a gap mere rounding can cause. With Adam, that may be large.
    """
    rng = np.random.default_rng(0)

    def nudged(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        signs = rng.integers(0, 2, array.shape, np.int8) * 2 - 1
        return np.asarray(array + np.spacing(array) * signs * (array != 0), array.dtype)

    weights = {
        key: nudged(np.asarray(value))
        for key, value in state.by_key().items()
        if key.startswith(("model:", "state:"))
    }
    return state.with_values(weights)
