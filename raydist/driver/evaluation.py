"""Scores a checkpoint or the live weights on an input, and schedules validation in training."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from raydist.checkpoint.record import Record
from raydist.checkpoint.shards import Damaged
from raydist.checkpoint.state import State
from raydist.checkpoint.store import Saved, Store
from raydist.config import Checkpoints
from raydist.data.options import InputOptions
from raydist.data.order import Cursor
from raydist.data.replay import ReplayBuffer
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.driver.health import Times
from raydist.driver.inputs import loaders
from raydist.driver.inputs.loaders import Loader
from raydist.driver.progress import TrainState
from raydist.driver.runner import CompletedRun, Runner
from raydist.driver.state import transfer
from raydist.errors import CheckpointError, ConfigError, InputError
from raydist.hooks.base import EvaluationHook
from raydist.hooks.monitoring import BestMetric, value_of
from raydist.messages import TEST, HookCall, Metrics, StepKind
from raydist.util.log import Waiting, logger
from raydist.worker.worker import Worker

_POLL_SECS = 1.0


@dataclasses.dataclass
class PassProgress:
    """Records how far one pass over an input has come, so that it can go on after a failure.

    Attributes:
        cursor: The input's position, or `None` at its start.
        sums: The total of each value that the steps report, weighted by their rows.
    """

    cursor: Cursor | None = None
    steps: int = 0
    rows: int = 0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    scores: Metrics = dataclasses.field(default_factory=dict)
    is_over: bool = False


@dataclasses.dataclass(frozen=True)
class EvaluationOptions:
    """Holds the options of one evaluation.

    Attributes:
        steps: The most batches to score.
        check: Is called before each run, and raises if a signal has come.
        restores: Whether the workers' state is put back afterwards.
        on_open: Is given the opened input before any row is read.
        kind: The step to take. With `PREDICT`, the pass is a prediction.
        on_built: Is called once the workers have the model.
        on_run: Is given each run, which counts as done only if this returns.
        progress: Where an earlier attempt has got to. The pass keeps it up to date.
    """

    steps: int | None = None
    check: Callable[[], None] = lambda: None
    hooks: Sequence[EvaluationHook] = ()
    restores: bool = True
    on_open: Callable[[loaders.Loader], object] = lambda loader: None
    kind: StepKind = TEST
    on_built: Callable[[], object] = lambda: None
    on_run: Callable[[CompletedRun], object] = lambda run: None
    progress: PassProgress | None = None


def evaluate_live(
    executor: Executor, input: InputOptions, state: TrainState, options: EvaluationOptions
) -> Metrics:
    """Scores the weights that the workers hold, between two runs of training."""
    executor.require_in_step("evaluate")
    try:
        with state.times.spending("evaluation"):
            return evaluate(executor, input, state.record, None, options)
    except BaseException:
        if options.restores:  # The workers may still have the weights that were being scored.
            executor.mark_out_of_step()
        raise


def evaluate(
    executor: Executor,
    input: InputOptions,
    record: Record,
    weights: State | None,
    options: EvaluationOptions,
) -> Metrics:
    """Makes one pass over the input, and returns the scores with the `step` and the `rows` used.

    With `weights=None`, it scores the weights that the workers hold.
    """
    progress = options.progress or PassProgress()

    def seek(loader: loaders.Loader) -> None:
        if loader.iterator.is_endless and options.steps is None:
            raise ConfigError(
                "The input_fn never ends, so say how many batches to score: steps=..."
            )
        options.on_open(loader)
        start = loader.iterator.start
        cursor = progress.cursor or start
        if not loader.batches.seek(cursor, executor.topology(), end_epoch=start.epoch + 1):
            raise InputError(
                "A worker was lost, and the input can't go on from there, since it gives other rows "
                "each time that it is read. Take any shuffling out of it, or give that a seed."
            )

    is_live = weights is None
    with loaders.opened(
        executor, input, record, seek, training=False, may_release=not is_live
    ) as loader:
        group = executor.group
        options.on_built()
        if options.restores:
            uses_averages = all(hook.uses_averages for hook in options.hooks)
            used = weights and transfer.delivered(group, weights.for_use())
            group.call(Worker.begin_evaluation, used, uses_averages)
        executor.set_up(HookCall(None, "", record.step, record.epoch, {}, tuple(group.workers)))
        executor.mark_written()
        _run_batches(executor, loader.batches, options, progress, is_live=is_live)
        if options.restores:
            group.call(Worker.end_evaluation)
            executor.mark_written()
        return {**progress.scores, "step": record.step, "rows": progress.rows}


def _run_batches(
    executor: Executor,
    batches: ReplayBuffer,
    options: EvaluationOptions,
    progress: PassProgress,
    *,
    is_live: bool,
) -> None:
    """Runs the pass's steps and hooks, from where `progress` stands."""
    runner = Runner(executor, batches, Times(), options.kind)
    waiting = Waiting()
    trigger = schedule.Trigger([hook.every_steps for hook in options.hooks], None, 0)
    epoch = batches.cursor.epoch
    while not progress.is_over:
        options.check()
        for hook in options.hooks:
            hook.before_run(progress.steps)
        with executor.stepping("evaluate") if is_live else contextlib.nullcontext():
            run = runner.run(progress.steps, [options.steps, trigger.next_step(progress.steps)])
        options.on_run(run)
        progress.cursor = run.end
        progress.steps += len(run.sizes)
        progress.rows += int(run.sizes.sum())
        progress.sums = schedule.add_weighted(progress.sums, run.result.values, run.sizes)
        means = {name: total / progress.rows for name, total in progress.sums.items()}
        progress.scores = means | run.result.metrics
        progress.is_over = run.end.epoch != epoch or progress.steps == options.steps
        for hook in options.hooks:
            progress.is_over |= bool(hook.after_run(progress.steps, progress.scores))
        waiting.tick(lambda: f"the pass over the input, at batch {progress.steps}")


def follow(
    store: Store, score: Callable[[Saved], Metrics], timeout_secs: float | None
) -> Iterator[Metrics]:
    """Yields the scores of each checkpoint that another job writes, from the newest one on.

    It skips those that are deleted before their turn. It ends once the job has finished, or when
    no checkpoint has come for `timeout_secs`.
    """
    done = max(store.steps(), default=0) - 1
    has_yielded = False
    while True:
        waiting = Waiting(first_secs=5)
        deadline = time.monotonic() + (timeout_secs or math.inf)
        while not (later := [step for step in store.steps() if step > done]):
            record = store.newest_record() if has_yielded else None
            if record and record.finished and record.step <= done:
                return
            if time.monotonic() > deadline:
                logger.info("no new checkpoint came for %g s", timeout_secs)
                return
            waiting.tick(lambda: f"a new checkpoint in {store.model_dir}")
            time.sleep(_POLL_SECS)
        done = later[0]
        try:
            saved = store.newest(done, checked=False)
        except CheckpointError as error:
            logger.warning("%s", error)
            continue
        if not saved or saved.record.is_only_epoch_start:
            continue
        try:
            scores = score(saved)
        except Damaged:
            if not store.suspect(saved.folder):
                raise
            done -= 1  # The step is looked up again, and this time the store checks its files.
            continue
        has_yielded = True
        yield scores


@dataclasses.dataclass(frozen=True)
class Validation:
    """Says which inputs are scored during training, and when.

    Attributes:
        inputs: The inputs, by the prefix of their scores' names, such as "val_".
        trigger: When to score. With `None`, that is at the end of each epoch.
        steps: The most batches to score of each input.
        in_epoch: Tells whether an epoch of `fit`, counted from 0, ends with a validation. As in
            Keras, that takes the weights as they are, and what it writes to variables stays.
    """

    inputs: Mapping[str, InputOptions]
    trigger: schedule.Trigger | None
    steps: int | None
    in_epoch: Callable[[int], bool] | None = None

    def next_step(self, step: int) -> int | None:
        """Returns the next step at which the trigger fires, if it counts steps."""
        return self.trigger.next_step(step) if self.trigger else None

    def is_due(self, state: TrainState) -> bool:
        """Tells whether a validation follows the run that has just ended."""
        record = state.record
        trigger = self.trigger
        if self.in_epoch:
            return record.ends_epoch and self.in_epoch(record.epoch - 1)
        is_due = trigger.fires(record.step, time.monotonic()) if trigger else record.ends_epoch
        return is_due or bool(state.goal_reached())

    def is_due_at_end(self, record: Record) -> bool:
        """Tells whether the step at which training has ended still has to be scored."""
        last_epoch = record.epoch - 1 if record.ends_epoch else record.epoch
        is_due = not self.in_epoch or self.in_epoch(last_epoch)
        return is_due and not record.is_scored

    def score(
        self,
        executor: Executor,
        state: TrainState,
        check: Callable[[], None],
        begin_hooks: Callable[[], list[EvaluationHook]],
        on_open: Callable[[str, Loader], object],
    ) -> Metrics:
        """Evaluates each input with the workers' weights, and returns the scores with prefixes.

        `begin_hooks` returns the hooks for one input. `on_open` is given each prefix and its
        loader.
        """
        scores: Metrics = {}
        for prefix, input in self.inputs.items():
            hooks = begin_hooks()
            watch = functools.partial(on_open, prefix)
            options = EvaluationOptions(
                self.steps, check, hooks, restores=not self.in_epoch, on_open=watch
            )
            found = evaluate_live(executor, input, state, options)
            del found["step"], found["rows"]
            for hook in hooks:
                hook.end(found)
            scores |= {prefix + name: value for name, value in found.items()}
        return scores


def new_best(record: Record, policy: Checkpoints) -> dict[str, object] | None:
    """Returns a new `Record.best` if this step is the best by `policy.best`, or else `None`."""
    name = policy.best
    if not name or not (record.is_scored if name.startswith("val_") else record.ends_epoch):
        return None
    best = BestMetric(name, policy.mode)
    best.resume(**record.best)
    if not best.update(value_of(record.logs, name)):
        return None
    return {"metric": name, "mode": best.mode, "value": best.value}
