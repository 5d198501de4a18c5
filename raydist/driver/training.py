"""The training loop."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydist.checkpoint.record import Record
from raydist.checkpoint.store import Saved, Store
from raydist.config import Checkpoints
from raydist.data.input import Input
from raydist.driver import evaluation, schedule
from raydist.driver.context import DriverContext
from raydist.driver.crew import Crew
from raydist.driver.result import History, Result
from raydist.driver.supply import Supply
from raydist.errors import ConfigError, RaydistError
from raydist.hooks import Hook
from raydist.log import logger
from raydist.messages import Metrics, Report

DEFAULT_SAVE_SECS = 600


class Training:
    """One call of `train`, from a checkpoint or from nothing, up to a goal."""

    def __init__(self, crew: Crew, store: Store, saved: Saved | None, goal: schedule.Goal) -> None:
        self._crew = crew
        self._store = store
        self._goal = goal
        self._resume_from = saved
        self._folder = saved.folder if saved else None
        self.record = saved.record if saved else Record()
        self._saved_step = self.record.step
        self._history = History(self.record.step)
        self._workers_in_step = False
        self.run_metrics: Metrics = {}
        self.rows = 0
        self.input_secs = 0.0
        self.stop_requested = False

    def run(self, input: Input, hooks: Sequence[Hook], policy: Checkpoints) -> Result:
        if reason := self._stop_reason():
            logger.info(
                "nothing to do: the job is at step %d, and %s is reached", self.record.step, reason
            )
            return self._result(reason)
        supply = self._crew.open(input, self.record, training=True)
        with supply.explaining():
            return self._train(self._prepare(supply), hooks, policy)

    def _train(self, context: DriverContext, hooks: Sequence[Hook], policy: Checkpoints) -> Result:
        now = time.monotonic()
        secs = policy.every_secs or (None if policy.every_steps else DEFAULT_SAVE_SECS)
        saving = schedule.Trigger([policy.every_steps, policy.keep_every_steps], secs, now)
        triggers = [schedule.Trigger([hook.every_steps], hook.every_secs, now) for hook in hooks]
        with contextlib.ExitStack() as ending:
            ending.callback(self._store.flush)
            for hook in hooks:
                hook.begin(context)
                ending.callback(hook.end, context)
            while not self._stop_reason():
                for hook in hooks:
                    hook.before_run(context)
                if self.stop_requested:
                    break
                self._run_steps([each.next_step(self.record.step) for each in (saving, *triggers)])
                for hook, trigger in zip(hooks, triggers, strict=True):
                    if trigger.fires(self.record.step, time.monotonic()):
                        hook.after_run(context)
                if saving.fires(self.record.step, time.monotonic()):
                    self.save()
            self.save()
            self._store.flush()
        self._crew.holds = self._folder
        return self._result(self._stop_reason() or "hook")

    def save(self) -> None:
        if self.record.step != self._saved_step:
            self._check_workers("save")
            self._folder = self._store.save(self.record, self._crew.snapshot())
            self._saved_step = self.record.step

    def evaluate(self, input: Input) -> dict[str, Any]:
        self._check_workers("evaluate")
        supply = self._crew.open(input, self.record, training=False, may_release=False)
        self._workers_in_step = False
        scores = evaluation.evaluate(self._crew, supply, state=None, step=self.record.step)
        self._workers_in_step = True
        return scores

    def _prepare(self, supply: Supply) -> DriverContext:
        """Starts the reading, and meanwhile brings the workers to the job's state."""
        crew, saved = self._crew, self._resume_from
        if supply.is_endless and self._goal.epochs is not None and self._goal.last_step is None:
            raise ConfigError("The input_fn never ends, so epochs can't be reached. Use max_steps.")
        self._store.prepare()
        cursor, news = schedule.resume(self.record.cursor, supply.start)
        self._stream = supply.steps(cursor, self._goal.epochs)
        if saved is None:
            crew.forget_model()
        self._built = crew.build(supply, training=True)
        self.record = dataclasses.replace(
            self.record,
            cursor=self._stream.cursor,
            inputs=self.record.inputs or self._built.inputs,
            side_by_side=list(self._built.side_by_side),
            classes={**self.record.classes, **supply.classes},
        )
        self._pacer = schedule.Pacer(self._built.steps_per_run)
        if saved and crew.holds != saved.folder:
            logger.info("resuming from step %d", saved.record.step)
            for note in crew.group.call("restore", saved.state)[0]:
                logger.warning("%s", note)
        if news:
            logger.warning("%s", news)
        self._resume_from = None
        self._workers_in_step = True
        ends = [self._goal.last_step]
        if self._goal.epochs is not None:
            left = self._stream.steps_left(self._goal.epochs)
            ends.append(None if left is None else self.record.step + left)
        last_step = min((each for each in ends if each is not None), default=None)
        return DriverContext(self, crew.group.workers, last_step)

    def _run_steps(self, landings: Sequence[int | None]) -> None:
        self._check_workers("train")
        record, cursor = self.record, self._stream.cursor
        most = schedule.run_length(
            record.step, self._pacer.steps, [*landings, self._goal.last_step]
        )
        asked = time.monotonic()
        work = self._stream.take(most)
        new_epoch = cursor.position == 0
        started, self._workers_in_step = time.monotonic(), False
        report = self._crew.run(work, training=True, step=record.step, reset_metrics=new_epoch)
        self._pacer.observe(len(work.sizes), time.monotonic() - started)
        self._check_finite(report)
        ended = time.monotonic()
        self._stream.settle()
        self.input_secs += started - asked + report.waited + time.monotonic() - ended
        self._workers_in_step = True
        rows, loss_sum = int(work.sizes.sum()), float(report.losses @ work.sizes)
        self.rows += rows
        self.run_metrics = {
            "loss": loss_sum / rows,
            "last_loss": float(report.losses[-1]),
            **report.metrics,
        }
        self._history.add(cursor.epoch, work.sizes, report.losses, report.metrics)
        # Added one by one, so that the sum doesn't depend on the length of runs.
        terms = [0.0 if new_epoch else record.loss_sum, *(report.losses * work.sizes)]
        self.record = dataclasses.replace(
            record,
            step=record.step + len(work.sizes),
            cursor=self._stream.cursor,
            loss_sum=float(np.cumsum(terms)[-1]),
            loss_rows=rows + (0 if new_epoch else record.loss_rows),
            metrics=report.metrics,
        )

    def _check_finite(self, report: Report) -> None:
        """With loss scaling the optimizer skips such a step, so the weights are still sound."""
        bad = np.flatnonzero(~np.isfinite(report.losses))
        if len(bad) and not self._built.scales_loss:
            raise RaydistError(
                f"The loss was {report.losses[bad[0]]} at step {self.record.step + bad[0] + 1}, and "
                "nothing from then on is saved. Check that the labels fit the loss, or lower the "
                "learning rate, or clip the gradients."
            )

    def _check_workers(self, action: str) -> None:
        if not self._workers_in_step:
            raise ConfigError(f"Can't {action} after an error: the workers' state is not known.")

    def _stop_reason(self) -> str | None:
        reached = self._goal.reached(self.record.step, self.record.epoch)
        return reached or ("hook" if self.stop_requested else None)

    def _result(self, reason: str) -> Result:
        from ray.train import Checkpoint

        return Result(
            step=self.record.step,
            metrics=self.record.logs,
            history=self._history.table(),
            checkpoint=Checkpoint(self._folder, self._store.filesystem) if self._folder else None,
            stop_reason=reason,
        )
