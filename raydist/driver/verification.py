"""`Trainer.verify`: the same few steps on the workers and in this process, compared."""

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
from raydist.driver.inputs import loaders
from raydist.driver.recovery import with_recovery
from raydist.driver.runner import Runner
from raydist.driver.state import restore, warm_start
from raydist.driver.times import Times
from raydist.errors import ConfigError
from raydist.messages import Activations, HookCall, Metrics, ModelFactory, is_loss
from raydist.worker.worker import Worker

_TOLERANCE, _NARROW_TOLERANCE = 1e-5, 1e-2
# A gap counts as rounding up to so many times what a change in the weights' last bit makes.
_ROUNDING = 10


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `Trainer.verify` found. It is true if the workers agree with one process.

    Attributes:
        gap: The largest difference in any weight, loss or metric.
        largest: Which one that is.
        first: The first layer, loss, metric or weight that differs, or `None`.
        steps: How many were compared.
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
            *([f"  first difference: {self.first}"] if self.first else []),
        ]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class _Course:
    """Some steps: where they began, what each reported, and what they ended with."""

    start: State
    logs: list[Metrics]
    weights: Arrays
    activations: list[Activations]
    rows: int

    def values(self) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each one's name and step, in the order in which they come about."""
        for step, logs in enumerate(self.logs, 1):
            for name in sorted(logs, key=lambda name: not is_loss(name)):
                kind = "the loss" if name == "loss" else f"the metric {name!r}"
                yield f"{kind} at step {step}", step, np.asarray(logs[name], np.float64)
        for name, value in self.weights.items():
            yield f"the weight {name!r}", 1, value


@dataclasses.dataclass
class Verifier:
    """Runs from the newest checkpoint or from the job's first state, and stores nothing."""

    executor: Executor
    input: InputOptions
    saved: Saved | None
    warm_start: WarmStart | None

    def run(self, steps: int) -> Verification:
        executor = self.executor
        # A GPU's usual rounding would hide a fault, or be taken for one.
        factory = dataclasses.replace(executor.factory, tensor_float=False)
        # The one process that takes Keras's place has each batch whole, and rounds no gradient.
        plain = _with(factory, accumulate=1, gradient_dtype=None, batch_norm=None)
        alone = Executor(plain, None, executor.params, Recovery(), executor.datasets)
        try:
            with executor.using_factory(factory):
                return self._compare(alone, steps)
        finally:
            alone.replace()

    def _compare(self, alone: Executor, steps: int) -> Verification:
        executor = self.executor
        start = self.saved.state.loaded() if self.saved else None
        ours = with_recovery(executor, lambda: self._take(executor, start, steps), lambda _: 0)
        # A TPU multiplies in bfloat16.
        is_tpu = executor.request and executor.request.accelerator == "TPU"
        tolerance = _NARROW_TOLERANCE if executor.model.is_narrow or is_tpu else _TOLERANCE
        theirs = self._take(alone, ours.start, steps)
        gaps = _gaps(ours, theirs, tolerance)
        differing = [name for name, (_, _, is_over) in gaps.items() if is_over]
        if differing:
            nudged = _gaps(self._take(alone, _nudged(ours.start), steps), theirs, tolerance)
            differing = [n for n in differing if not gaps[n][0] <= _ROUNDING * nudged[n][0]]
        first = differing[0] if differing else None
        # A TPU's cores can't call Python.
        if first and not is_tpu:
            first = self._first_layer(alone, ours.start, gaps[first][1], tolerance) or first
        largest = max(gaps, key=lambda name: gaps[name][0])
        workers = len(executor.group.workers)
        return Verification(not first, gaps[largest][0], largest, first, steps, workers)

    def _first_layer(
        self, alone: Executor, start: State, step: int, tolerance: float
    ) -> str | None:
        """Takes the steps again, and compares what each layer gives in the last."""
        from raydist.engine.model import activations

        ours, theirs = (self._take(x, start, step, records=True) for x in (self.executor, alone))
        whole = theirs.activations[0]
        tolerance = max(tolerance, 1e-4)
        found = activations.first_gap(whole, ours.activations, theirs.rows, tolerance)
        return found and f"the layer {found[0]}, by {found[1]:.2g} at step {step}"

    def _take(
        self, executor: Executor, start: State | None, steps: int, *, records: bool = False
    ) -> _Course:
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
            start = self._begin(executor, start, record)
            runner = Runner(executor, loader.batches, Times(), training=True)
            runs = []
            for step in range(record.step, record.step + steps):
                if records and step == record.step + steps - 1:
                    executor.group.call(Worker.record_activations)
                runs.append(runner.run(step, [step + 1]))
            end = executor.snapshot(check=False)[0].weights()
            return _Course(
                start,
                [{n: v for n, v in run.metrics.items() if n != "last_loss"} for run in runs],
                states.loaded(end),
                executor.group.call(Worker.activations),
                int(runs[-1].sizes.sum()),
            )

    def _begin(self, executor: Executor, start: State | None, record: Record) -> State:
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


def _with(factory: ModelFactory, **changes: object) -> ModelFactory:
    config = dataclasses.replace(factory.config, **changes)  # type: ignore[arg-type]
    return dataclasses.replace(factory, config=config)


def _gaps(ours: _Course, theirs: _Course, tolerance: float) -> dict[str, tuple[float, int, bool]]:
    """By name: the gap, its step, and whether it is over the tolerance."""
    found = {}
    for (name, step, one), (_, _, other) in zip(ours.values(), theirs.values(), strict=True):
        one = one.astype(np.float64)
        other = other.astype(np.float64)
        is_same = (one == other) | (np.isnan(one) & np.isnan(other))
        gaps = np.nan_to_num(np.abs(one[~is_same] - other[~is_same]), nan=np.inf, posinf=np.inf)
        gap = float(gaps.max(initial=0))
        size = np.abs(other[np.isfinite(other)]).max(initial=1)
        found[name] = gap, step, bool(gap > tolerance * size)
    return found


def _nudged(state: State) -> State:
    """With the last bit of each weight changed. Adam can make a large gap of that, as of rounding."""
    rng = np.random.default_rng(0)

    def nudged(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        signs = rng.integers(0, 2, array.shape, np.int8) * 2 - 1
        return np.asarray(array + np.spacing(array) * signs * (array != 0), array.dtype)

    weights = (each for each in state.by_key().items() if each[0].startswith(("model:", "state:")))
    return state.with_values({key: nudged(np.asarray(value)) for key, value in weights})
