"""Evaluation: one pass over an input, with a checkpoint's weights or with the live ones."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.data.options import InputOptions
from raydist.data.replay import ReplayBuffer
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.driver.inputs import loaders
from raydist.driver.runner import Runner
from raydist.driver.state import transfer
from raydist.driver.times import Times
from raydist.driver.train_state import TrainState
from raydist.errors import ConfigError
from raydist.hooks.base import EvaluationHook
from raydist.messages import HookCall, Metrics
from raydist.util.log import Waiting
from raydist.worker.worker import Worker


@dataclasses.dataclass(frozen=True)
class Options:
    """How to evaluate.

    Attributes:
        steps: The most batches.
        check: Is called between runs, and may raise.
        restores: Whether the workers are left as they were.
        on_open: Is given the opened input before any row is read.
    """

    steps: int | None = None
    check: Callable[[], None] = lambda: None
    hooks: Sequence[EvaluationHook] = ()
    restores: bool = True
    on_open: Callable[[loaders.Loader], object] = lambda loader: None


def evaluate_live(
    executor: Executor, input: InputOptions, state: TrainState, options: Options
) -> Metrics:
    """During training."""
    executor.require_in_step("evaluate")
    try:
        with state.times.spending("evaluation"):
            return evaluate(executor, input, state.record, None, options)
    except BaseException:
        if options.restores:  # The workers may still have the weights that were being scored.
            executor.mark_out_of_step()
        raise


def evaluate(
    executor: Executor, input: InputOptions, record: Record, weights: State | None, options: Options
) -> Metrics:
    def seek(loader: loaders.Loader) -> None:
        if loader.iterator.is_endless and options.steps is None:
            raise ConfigError(
                "The input_fn never ends, so say how many batches to score: steps=..."
            )
        options.on_open(loader)
        start = loader.iterator.start
        loader.batches.seek(start, executor.topology(), end_epoch=start.epoch + 1)

    is_live = weights is None
    with loaders.opened(
        executor, input, record, seek, training=False, may_release=not is_live
    ) as loader:
        group = executor.group
        if options.restores:
            uses_averages = all(hook.uses_averages for hook in options.hooks)
            used = weights and transfer.delivered(group, weights.for_use())
            group.call(Worker.begin_evaluation, used, uses_averages)
        executor.set_up(HookCall(None, "", record.step, record.epoch, {}, tuple(group.workers)))
        executor.mark_written()
        scores, rows = _run(executor, loader.batches, options, is_live=is_live)
        if options.restores:
            group.call(Worker.end_evaluation)
            executor.mark_written()
        return {**scores, "step": record.step, "rows": rows}


def _run(
    executor: Executor, batches: ReplayBuffer, options: Options, *, is_live: bool
) -> tuple[Metrics, int]:
    runner = Runner(executor, batches, Times(), training=False)
    waiting = Waiting()
    trigger = schedule.Trigger([hook.every_steps for hook in options.hooks], None, 0)
    done = 0
    rows = 0
    epoch = batches.cursor.epoch
    is_stopped = False
    sums: dict[str, float] = {}
    while batches.cursor.epoch == epoch and done != options.steps and not is_stopped:
        options.check()
        for hook in options.hooks:
            hook.before_run(done)
        with executor.stepping("evaluate") if is_live else contextlib.nullcontext():
            run = runner.run(done, [options.steps, trigger.next_step(done)])
        done = done + len(run.sizes)
        rows = rows + int(run.sizes.sum())
        sums = schedule.add_up(sums, run.result.values, run.sizes)
        scores = {name: total / rows for name, total in sums.items()} | run.result.metrics
        for hook in options.hooks:
            is_stopped |= bool(hook.after_run(done, scores))
        waiting.tick(lambda: f"the evaluation, at batch {done}")  # noqa: B023
    return scores, rows
