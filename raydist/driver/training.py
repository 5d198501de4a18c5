"""The training loop, and how it goes on after a failure."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

from raydist.checkpoint.state import Arrays
from raydist.checkpoint.store import Saved, Store
from raydist.config import Checkpoints, WarmStart
from raydist.data.options import InputOptions
from raydist.driver import evaluation, schedule, starting, times
from raydist.driver.context import DriverContext
from raydist.driver.executor import Executor
from raydist.driver.health import Failures
from raydist.driver.hookset import HookSet
from raydist.driver.interrupts import Interrupts
from raydist.driver.judging import Judge, Validation
from raydist.driver.keeper import Keeper
from raydist.driver.result import History, Result
from raydist.driver.runner import Runner
from raydist.driver.saving import Saver
from raydist.driver.supply import ReadAgain, Supply
from raydist.errors import ConfigError, WorkerLostError
from raydist.hooks.status import Status
from raydist.log import logger
from raydist.messages import HookCall
from raydist.worker.worker import Worker


@dataclasses.dataclass(frozen=True)
class Plan:
    """What one call of `train` was asked to do."""

    input: InputOptions
    goal: schedule.Goal
    hooks: HookSet
    policy: Checkpoints
    validation: Validation | None
    warm_start: WarmStart | None
    delay_secs: float | None


class Training:
    """One call of `train`, from a checkpoint or from nothing, up to a goal.

    Attributes:
        stop_at: The step at which a hook asked to stop. It outlasts a failure.
        failed: The step and the cause of each failure.
    """

    def __init__(self, executor: Executor, store: Store, saved: Saved | None, plan: Plan) -> None:
        self._executor, self._plan, self.hooks = executor, plan, plan.hooks
        self.store, self.goal, self.validation = store, plan.goal, plan.validation
        self.record = self._first_record = saved.record if saved else starting.first_record()
        self.times = times.Times()
        history = History(self.record.step, store.tail.rows)
        self.keeper = Keeper(executor, store, saved, plan.policy, plan.hooks, history, self.times)
        self.runner = Runner(executor, history, self.times)
        self.context = DriverContext(self)
        self._judge, self.saver = Judge(self, plan.policy), Saver(self, plan.policy)
        self._interrupts = Interrupts(self.keeper.save_latest)
        self._failures = Failures(executor.recovery.max_failures)
        self._called = time.monotonic()
        self._first_step = self.record.step
        self._warm: Arrays = {}
        self._as_built: Any = None
        self._in_step = self.has_begun = self._has_advised = False
        self.stop_at: int | None = None
        self.failed: list[tuple[int, str]] = []

    def run(self) -> Result:
        (status,) = self.hooks.of_kind(Status)
        self._set_hook_states()
        if self.hooks.have_stopped():
            self.stop_at = self.record.step
        owes_finish = self.record.step and not self.record.finished and self._has_last_work()
        if (reason := self._stop_reason()) and not owes_finish:
            logger.info(
                "nothing to do: the job is at step %d, and stopped there by %s; allow more to go on",
                self.record.step,
                reason,
            )
            status.mend(self.context)
            return self._result(reason)
        with (
            self._interrupts,
            status.recording(self.context),
            self._ending_worker_hooks(),
            self.saver.on_error(self._interrupts),
        ):
            if self._plan.warm_start and not self.keeper.latest:
                self._warm = starting.read_source(self._plan.warm_start)
            with self.hooks.ending(self.context):
                self._until_done()
            self.saver.maybe_save()
            self.store.flush()
            self._interrupts.check()
        self._executor.holds = None if self.keeper.is_changed else self.keeper.folder
        self.hooks.after_job(self.context)
        return self._result(self._stop_reason() or "hook")

    def _until_done(self) -> None:
        while True:
            try:
                supply = self._open()
                with supply.explaining():
                    self._connect(supply)
                    with self.times.spending("hooks"):
                        change = self._take_runs()
                        if change is None:
                            return self._finish()
                logger.info("%s: the workers are replaced at step %d", change, self.record.step)
                self._executor.replace()
            except ReadAgain:
                continue
            except WorkerLostError as lost:
                self._roll_back(lost)

    def _take_runs(self) -> str | None:
        """Until the job stops, or the group has to be replaced, for which it returns the reason."""
        hooks, keeper, context = self.hooks, self.keeper, self.context
        while not self._stop_reason():
            joins_at = self._stagger()
            if change := self._executor.change_wanted():
                # The wait for other nodes may be long, so the step is also stored.
                self.saver.save()
                keeper.snapshot(self.record)
                hooks.end_on_workers(context)
                return change
            hooks.before_run(context)
            self.saver.maybe_save()
            if self._stop_reason():
                break
            step = self.record.step
            triggers = [keeper.trigger, self.validation and self.validation.trigger]
            landings = [each.next_step(step) for each in triggers if each]
            with self.risking("train"):
                self.record = self.runner.run(
                    self.record,
                    [*landings, *hooks.landings(step), self.goal.last_step, self.stop_at, joins_at],
                )
            hooks.after_run(context, evaluated=self._judge.after_run())
            self.store.flush(wait=False)
            self._advise()
            keeper.save_wanted |= keeper.trigger.fires(self.record.step, time.monotonic())
            if not self._stop_reason():
                self.saver.maybe_save()
                if keeper.is_snapshot_due():
                    keeper.snapshot(self.record)
        return None

    def _finish(self) -> None:
        self.runner.history.note(self.record.metrics)
        if not self._interrupts.pending:
            if self._has_last_work():
                self.keeper.snapshot(self.record)
            self._judge.finish()
            self.hooks.finish(self.context)
            self.update(finished=True)
        elif self.goal.reached(self.record.step, self.record.epoch) and not self._has_last_work():
            self.update(finished=True)
        self.saver.save()
        self.keeper.note_finish(self.record)
        self.saver.flush()
        self.hooks.end_on_workers(self.context)

    def _has_last_work(self) -> bool:
        """Whether more than a save follows the last step. A job that is cut off there owes it."""
        return bool(self.validation) or self.hooks.have_last_work()

    def _open(self) -> Supply:
        self._interrupts.deferred = False
        self._stagger()
        supply = self._executor.open(self._plan.input, self.record, training=True)
        self._interrupts.listen()
        if supply.is_endless and self.goal.epochs is not None and self.goal.last_step is None:
            raise ConfigError("The input_fn never ends, so epochs can't be reached. Use max_steps.")
        return supply

    def _connect(self, supply: Supply) -> None:
        """Starts the reading, and meanwhile brings the workers to the job's state."""
        executor, latest, context = self._executor, self.keeper.latest, self.context
        cursor, news = schedule.resume(self.record.cursor, supply.start)
        stream = supply.steps(cursor, self.goal.epochs)
        if latest is None:
            executor.forget_model()
        built = executor.build(supply, training=True)
        self.runner.connect(stream)
        context.workers = tuple(executor.group.workers)
        self.update(
            cursor=stream.cursor,
            inputs=self.record.inputs or built.inputs,
            features=built.features,
            columns=supply.columns,
            classes={**self.record.classes, **supply.classes},
        )
        if latest is None:
            self._as_built = starting.start_afresh(
                executor, self._plan.warm_start, self._warm, self.call(None, "init_fn")
            )
        elif self.has_begun or executor.holds != self.keeper.folder:
            logger.info("resuming from step %d", latest.record.step)
            starting.restore(executor, latest)
        executor.holds = None
        executor.set_up(self.call(None, ""))
        if news:
            executor.warn_once(news)
        left = None if self.goal.epochs is None else stream.steps_left(self.goal.epochs)
        ends = [self.goal.last_step, None if left is None else self.record.step + left]
        context._last_step = min((each for each in ends if each is not None), default=None)
        self._in_step = True
        self.hooks.begin_on_workers(context, built.hooks)
        if not self.has_begun:
            self._begin()
        self._interrupts.deferred = True

    def _begin(self) -> None:
        self._judge.begin()
        left = (self._plan.delay_secs or 0) - (time.monotonic() - self._called)
        if left > 0:
            logger.info(
                "waiting %.1f s more before training, for delay_secs=%g",
                left,
                self._plan.delay_secs,
            )
            time.sleep(left)
        self.hooks.begin(self.context)
        if self.keeper.latest is None:
            self._executor.group.call(Worker.restart_optimizers, self._as_built)
        self.keeper.snapshot(self.record)
        self.has_begun, self._warm = True, {}

    def _roll_back(self, lost: WorkerLostError) -> None:
        self._in_step = False
        self._executor.replace(lost)
        self._interrupts.check()
        latest, failed_at = self.keeper.latest, self.record.step
        self.record = latest.record if latest else self._first_record
        self.failed.append((failed_at, str(lost)))
        self.runner.history.forget_after(self.record.step)
        self.keeper.save_wanted = False
        self._set_hook_states()
        self._failures.add(lost, self.record.step)
        logger.warning(
            "%s\nThe workers are replaced, and go on from step %d.", lost, self.record.step
        )

    @contextlib.contextmanager
    def _ending_worker_hooks(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.hooks.has_some_on_workers and not self._interrupts.insists:
                with contextlib.suppress(Exception):
                    self._executor.end_hooks(self.call(None, "end"))
            raise

    def _advise(self) -> None:
        if not self._has_advised and (line := times.advice(self.times.seconds())):
            self._has_advised = True
            logger.info("%s", line)

    def _stagger(self) -> int | None:
        """Sets how many workers there should be by now, and returns the step at which that changes."""
        config, request = self._executor.factory.config, self._executor.request
        is_over = config.stagger == "time" and self._first_step > 0
        if not (config.stagger and request) or self._plan.delay_secs is not None or is_over:
            return None
        self._executor.most, joins_at = schedule.staggered(
            config, request.workers, self.record.step, time.monotonic() - self._called
        )
        return joins_at

    def _set_hook_states(self) -> None:
        if latest := self.keeper.latest:
            self.hooks.set_states(latest.record.hooks, latest.state.groups["hooks"])

    def evaluate(self, input: InputOptions, steps: int | None = None) -> dict[str, Any]:
        with self.risking("evaluate") as executor, self.times.spending("evaluation"):
            return evaluation.evaluate(
                executor, input, self.record, None, steps, self._interrupts.check
            )

    def update(self, **fields: Any) -> None:
        self.record = dataclasses.replace(self.record, **fields)

    def call(self, hook: int | None, event: str) -> HookCall:
        context = self.context
        return HookCall(
            hook,
            event,
            context.step,
            context.epoch,
            dict(context.metrics),
            tuple(context.workers),
            {},
        )

    def workers(self, action: str) -> Executor:
        if not self._in_step:
            raise ConfigError(f"Can't {action} after an error: the workers' state is not known.")
        return self._executor

    @contextlib.contextmanager
    def risking(self, action: str) -> Iterator[Executor]:
        """If this fails, the workers may be left anywhere in it."""
        executor, self._in_step = self.workers(action), False
        yield executor
        self._in_step = True

    def _stop_reason(self) -> str | None:
        is_stopped = self._interrupts.pending or (
            self.stop_at is not None and self.record.step >= self.stop_at
        )
        return self.goal.reached(self.record.step, self.record.epoch) or (
            "hook" if is_stopped else None
        )

    def _result(self, reason: str) -> Result:
        return Result(
            step=self.record.step,
            metrics=self.record.logs,
            history=self.runner.history.table(),
            checkpoint=self.saver.checkpoint(),
            stop_reason=reason,
            times=self.times.seconds(),
        )
