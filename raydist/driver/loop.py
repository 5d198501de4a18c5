"""The training loop. It alone changes the job's progress; its helpers return values."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from raydist.checkpoint.arrays import Unreadable
from raydist.checkpoint.preparation import preparation_of
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import Arrays, Checksums, StateValues
from raydist.checkpoint.store import Saved, Store
from raydist.config import Checkpoints, WarmStart
from raydist.data.iterator import BatchIterator
from raydist.data.options import InputOptions
from raydist.data.order import Cursor
from raydist.driver import schedule
from raydist.driver.context import DriverContext
from raydist.driver.edits import Edits
from raydist.driver.executor import Executor
from raydist.driver.hookset import HookSet, hook_call
from raydist.driver.inputs import loaders, resuming
from raydist.driver.recovery import with_recovery
from raydist.driver.rerun import Rerun
from raydist.driver.result import History, Result
from raydist.driver.runner import Runner
from raydist.driver.signals import Signals
from raydist.driver.state import restore, warm_start
from raydist.driver.state.checkpointer import Checkpointer
from raydist.driver.train_state import TrainState
from raydist.driver.validation import Validation, new_best
from raydist.errors import CheckpointError, ConfigError, WorkerLostError
from raydist.hooks import best
from raydist.hooks.base import Hook, SaveListener
from raydist.hooks.callbacks import EpochCutShort
from raydist.hooks.status import Status
from raydist.recipe.phases import TRAINING, Settings
from raydist.util.log import logger
from raydist.worker.worker import Worker


@dataclass(frozen=True)
class TrainingPlan:
    """Holds what one call of `train` or of `fit` was asked to do. Only `fit` sets the last three.

    Attributes:
        settings: Those of the model, if it is the caller's own. Otherwise the workers describe it.
        first: What a fresh job starts from.
        is_stored: Whether the `model_dir` outlasts the call. If not, only what hooks ask for is saved.
    """

    input: InputOptions
    goal: schedule.Goal
    hooks: Sequence[Hook]
    policy: Checkpoints
    validation: Validation | None
    listeners: Sequence[SaveListener] = ()
    warm_start: WarmStart | None = None
    delay_secs: float | None = None
    settings: Settings | None = None
    first: Record = field(default_factory=restore.first_record)
    is_stored: bool = True

    @property
    def inputs(self) -> dict[str, InputOptions]:
        """Returns the training and validation inputs, by their keys in `Phase.data`."""
        return {TRAINING: self.input, **(self.validation.inputs if self.validation else {})}


class TrainingLoop:
    """One call of `train`, from a checkpoint or from nothing, up to a goal."""

    def __init__(
        self, executor: Executor, store: Store, saved: Saved | None, plan: TrainingPlan
    ) -> None:
        self._executor = executor
        self._plan = plan
        self._called = time.monotonic()
        self._first = saved.record if saved else plan.first
        history = History(self._first.step, store.tail.rows)
        self._state = state = TrainState(self._first, history, plan.goal, bool(plan.validation))
        self._status = Status()
        self._hooks = HookSet([*plan.hooks, self._status], plan.listeners)
        self._checkpointer = Checkpointer(
            executor,
            store,
            saved,
            plan.policy,
            self._hooks,
            history,
            state.times,
            saves_unasked=plan.is_stored,
        )
        self._edits = Edits(executor, self._first, is_stored=plan.is_stored)
        self._signals = Signals(self._checkpointer.save_latest)
        self._context = DriverContext(state, executor, self._checkpointer, self._signals.check)
        self._warm_weights: StateValues = {}
        self._first_hooks: tuple[dict[str, object], Arrays] = {}, {}
        self._has_begun = self._begin_writes = self._has_gone_back = False
        self._order_warning: str | None = None

    @property
    def record(self) -> Record:
        return self._state.record

    def run(self) -> Result:
        with contextlib.closing(self._checkpointer), contextlib.closing(self._context.model_access):
            return self._run()

    def _run(self) -> Result:
        hooks = self._hooks
        context = self._context
        checkpointer = self._checkpointer
        hooks.call(Hook.before_job, context)
        checkpointer.restore_hooks()
        # No worker may come to read the checkpoint, and find it damaged.
        is_over = self._stop_reason() or hooks.have_stopped_job()
        if is_over and (damage := checkpointer.find_damage()):
            self._fall_back(damage)
        if hooks.have_stopped_job():
            context.stop()
        if self._stop_reason() and checkpointer.latest:
            plan, is_large = self._plan, checkpointer.latest.state.is_large
            rerun = Rerun(
                self._executor, self._first, is_large=is_large, is_stopped=hooks.have_stopped_job()
            )
            rerun.check(checkpointer.store.model_dir, plan.goal, plan.inputs, plan.settings)
        # A job that was cut off after its last step still has its last evaluation or export to do.
        owes_finish = self._first.step and not self._first.finished and self._has_last_work()
        if (reason := self._stop_reason()) and not owes_finish:
            logger.info(
                "nothing to do: the job is at step %d, and stopped there by %s; allow more to go on",
                context.step,
                reason,
            )
            self._state.is_finished = self._first.finished
            self._status.correct(context)
            return self._result()
        with self._signals, self._status.recording(context), self._saving_on_error():
            if self._plan.warm_start and not checkpointer.latest:
                self._warm_weights = warm_start.read(self._plan.warm_start)
            with hooks.ending(context):
                with_recovery(self._executor, self._train, self._roll_back)
            self._maybe_save()
            checkpointer.wait()
            self._signals.check()
        hooks.call(Hook.after_job, context)
        self._maybe_save()
        checkpointer.wait()
        self._executor.mark_saved_as(None if checkpointer.is_changed else checkpointer.folder)
        return self._result()

    def _train(self) -> None:
        """From the newest snapshot to the end. After a lost worker it is called again."""
        state = self._state
        hooks = self._hooks
        context = self._context
        while True:  # Again for a resized group or an older state.
            with self._open_input() as loader:
                with state.times.spending("start"):
                    runner = self._start_workers(loader)
                if runner is None:
                    continue
                while not self._stop_reason() and not (change := self._group_change()):
                    hooks.before_run(context)
                    self._maybe_save()
                    if self._stop_reason():  # A hook may have asked for either.
                        break
                    with self._executor.stepping("train"):
                        state.advance(runner.run(state.record.step, self._due_steps()))
                    state.record = self._edits.noted_in(state.record)
                    if self._plan.validation and self._plan.validation.is_due(state):
                        self._validate()
                    self._keep_if_best()
                    hooks.after_run(context)
                    self._checkpointer.after_run(state.record.step)
                    if not self._stop_reason():  # The last save is `_finish`'s.
                        self._maybe_save()
                        self._maybe_snapshot(loader)
                if not self._stop_reason():
                    self._end_group(change)
                    continue
                try:
                    return self._finish()
                except EpochCutShort:
                    self._go_to_next_epoch(loader)

    def _roll_back(self, error: WorkerLostError) -> int:
        """Returns the step that the job goes on from."""
        self._signals.check()
        state = self._state
        state.failures.append((state.record.step, str(error)))
        state.record = self._checkpointer.roll_back() or self._first
        state.history.forget_after(state.record.step)
        return state.record.step

    def _fall_back(self, error: Unreadable) -> None:
        """To the newest whole checkpoint, or with none to the job's start."""
        state = self._state
        checkpointer = self._checkpointer
        plan = self._plan
        record = checkpointer.fall_back(error)
        if self._begin_writes and (record is None or record == self._first):
            raise CheckpointError(
                f"The job can't go on: {error}, and no checkpoint has what its hooks wrote as they "
                "began. Run it again."
            )
        if record and not self._has_begun:  # The call begins there instead.
            state.goal = plan.goal.earlier_by(self._first.step - record.step)
            self._plan = replace(plan, goal=state.goal)
        self._go_back_to(record or self._first, str(error))
        self._executor.forget_model()
        if record is None:
            self._hooks.set_states(*self._first_hooks)
            self._warm_weights = warm_start.read(plan.warm_start) if plan.warm_start else {}

    def _go_back_to(self, record: Record, cause: str) -> None:
        """Takes the progress of the checkpoint that the checkpointer has gone back to."""
        if not self._has_begun:
            self._first = record
            self._edits = Edits(self._executor, record, is_stored=self._plan.is_stored)
        logger.warning("the job goes back to step %d: %s", record.step, cause)
        self._state.record = record
        self._executor.mark_saved_as(None)
        self._state.history.go_back(record.step, self._checkpointer.store.tail.rows)

    @contextlib.contextmanager
    def _open_input(self) -> Iterator[loaders.Loader]:
        """Opens the training data at the job's position, and has the workers build the model."""
        executor, state = self._executor, self._state
        self._signals.deferred = False
        executor.limit_workers(self._stagger()[0])
        if self._checkpointer.latest is None:
            executor.forget_model()
        opening = loaders.opened(
            executor, self._plan.input, state.record, self._seek, training=True
        )
        with contextlib.ExitStack() as stack:
            with state.times.spending("start"):
                loader = stack.enter_context(opening)
            # Whatever isn't counted as something else is the driver's and the hooks' time.
            with state.times.spending("hooks"):
                yield loader

    def _seek(self, loader: loaders.Loader) -> None:
        """Puts the training data where the job stands, or the job where its data can go on."""
        self._signals.listen()
        goal, iterator = self._plan.goal, loader.iterator
        if iterator.is_endless and goal.epochs is not None and goal.last_step is None:
            raise ConfigError("The input_fn never ends, so epochs can't be reached. Use max_steps.")
        self._checkpointer.keeps_epoch_start = iterator.may_differ and not iterator.is_endless
        seek = functools.partial(
            loader.batches.seek, topology=self._executor.topology(), end_epoch=goal.epochs
        )
        saved = self._state.record.cursor
        cursor, self._order_warning = self._edits.resume(self._state.record, loader)
        is_restarted = saved and saved.position and not cursor.position
        if not is_restarted and seek(cursor):
            return
        is_same = self._edits.has_same_input
        if saved and is_same and self._go_back_in_epoch(saved, iterator):
            self._seek(loader)
        elif is_restarted:
            seek(cursor)
        else:
            self._order_warning = resuming.go_on_anyway(
                seek, cursor, iterator.start, is_same=is_same
            )

    def _go_back_in_epoch(self, saved: Cursor, iterator: BatchIterator) -> bool:
        """Goes back to the start of an epoch whose rows have come in another order, if it can."""
        if not self._checkpointer.keeps_epoch_start:
            return False
        # An endless epoch began with the job, and has no rows that it owes.
        has_end = self._plan.goal.epochs is not None or saved.epoch or iterator.has_end()
        if not (has_end and (record := self._checkpointer.go_back())):
            return False
        self._context.model_access.clear_journal()
        self._go_back_to(record, resuming.going_back(saved))
        self._has_gone_back = True
        return True

    def _start_workers(self, loader: loaders.Loader) -> Runner | None:
        """Brings the workers to the job's state, unless that is lost."""
        executor = self._executor
        state = self._state
        context = self._context
        latest = self._checkpointer.latest
        goal = self._plan.goal
        model = executor.model
        batches = loader.batches
        warning = self._order_warning
        cursor = state.record.cursor
        state.workers = tuple(executor.group.workers)
        state.record = replace(
            state.record,
            cursor=batches.cursor,
            inputs=state.record.inputs or model.inputs,
            features=model.features,
            preparation=preparation_of(self._plan.input, model.features),
            batch_norm=model.batch_norm or state.record.batch_norm,
            columns=loader.columns,
            classes={**state.record.classes, **loader.classes},
        )
        as_built = None
        if latest is None:
            call = hook_call(context, event="init_fn")
            as_built = restore.begin(executor, self._plan.warm_start, self._warm_weights, call)
        elif self._has_begun or executor.loaded_checkpoint != self._checkpointer.folder:
            logger.info("resuming from step %d", latest.record.step)
            try:
                restore.restore(executor, latest)
            except Unreadable as error:
                self._fall_back(error)
                return None
        if not self._has_begun:
            settings = self._plan.settings or model.settings
            has_told = bool(warning) or self._has_gone_back
            edited = self._edits.take(settings, has_told_of_order=has_told)
            # The checkpoint has just overwritten the script's new values of these variables.
            keys = {name: key for name, key in model.setting_keys.items() if name in edited}
            if keys:
                executor.load_state_dict({keys[x]: np.asarray(float(edited[x])) for x in keys})
        executor.set_up(hook_call(context))
        executor.mark_in_step()
        if warning:
            executor.warn_once(warning)
        left = None if goal.epochs is None else batches.steps_left(goal.epochs)
        state.last_step = schedule.first(
            goal.last_step, None if left is None else context.step + left
        )
        this, with_next = (batches.steps_left(context.epoch + more) for more in (1, 2))
        state.steps_per_epoch = None if this is None or with_next is None else with_next - this
        self._hooks.begin_on_workers(context, executor, self._checkpointer.mark_changed)
        if not self._has_begun or latest is None:
            self._begin(as_built)
        elif state.record.cursor != cursor:  # The input has had to start its epoch again.
            self._checkpointer.snapshot(state.record)
        self._signals.deferred = True
        return Runner(executor, batches, state.times, training=True)

    def _begin(self, as_built: Checksums | None) -> None:
        plan = self._plan
        if plan.policy.best:
            best.require_validation(self._context, plan.policy.best)
        if (left := (plan.delay_secs or 0) - (time.monotonic() - self._called)) > 0:
            logger.info(
                "waiting %.1f s more before training, for delay_secs=%g", left, plan.delay_secs
            )
            time.sleep(left)
        self._hooks.begin(self._context)
        self._begin_writes |= self._checkpointer.is_changed
        if as_built is not None:
            self._executor.group.call(Worker.restart_optimizers, as_built)
            self._executor.mark_written()
        self._checkpointer.snapshot(self._state.record)
        self._has_begun = True
        self._warm_weights = {}
        self._first_hooks = self._checkpointer.hook_states()

    def _due_steps(self) -> list[int | None]:
        """The coming steps at which a run has to end."""
        step, validation = self._state.record.step, self._plan.validation
        return [
            self._plan.goal.last_step,
            self._state.stop_at,
            self._stagger()[1],
            self._checkpointer.trigger.next_step(step),
            validation.next_step(step) if validation else None,
            *self._hooks.due_steps(step),
        ]

    def _validate(self) -> None:
        assert self._plan.validation
        hooks = functools.partial(self._hooks.before_evaluation, self._context)
        scores = self._plan.validation.score(
            self._executor, self._state, self._signals.check, hooks, self._edits.watch
        )
        record = self._edits.noted_in(self._state.record)
        self._state.record = replace(record, scores=scores, scored_at=record.step)
        self._state.history.note(scores)
        self._hooks.call(Hook.after_evaluation, self._context)

    def _keep_if_best(self) -> None:
        if found := new_best(self._state.record, self._plan.policy):
            self._state.record = replace(self._state.record, best=found)
            self._context.keep_checkpoint("best")

    def _save(self) -> None:
        if self._plan.is_stored:
            self._checkpointer.request_save()
        self._maybe_save()

    def _maybe_save(self) -> None:
        if self._checkpointer.take_request(self._state.record):
            self._hooks.before_save(self._context)
            self._executor.require_in_step("save")
            self._checkpointer.save(self._state.record)
            if self._plan.listeners:
                self._checkpointer.wait()
                self._hooks.after_save(self._context, self._checkpointer.checkpoint())

    def _maybe_snapshot(self, loader: loaders.Loader) -> None:
        latest = self._checkpointer.latest
        if latest and (cursor := latest.record.cursor) and loader.batches.release(cursor):
            self._checkpointer.request_snapshot()
        self._checkpointer.maybe_snapshot(self._state.record)

    def _group_change(self) -> str | None:
        """Why the workers should be replaced, if they should."""
        self._executor.limit_workers(self._stagger()[0])
        return self._executor.change_wanted()

    def _end_group(self, change: str | None) -> None:
        # The wait for other nodes may be long, so the step is also stored.
        self._save()
        self._checkpointer.snapshot(self._state.record)
        self._hooks.end_on_workers(self._context)
        logger.info("%s: the workers are replaced at step %d", change, self._context.step)
        self._executor.replace()

    def _go_to_next_epoch(self, loader: loaders.Loader) -> None:
        """Leaves out the rest of this epoch. The input is then opened again, as after a resize."""
        state = self._state
        cursor = replace(loader.iterator.start, epoch=state.record.epoch + 1)
        state.record = replace(state.record, cursor=cursor)
        state.stop_at = None
        self._checkpointer.snapshot(state.record)
        self._hooks.end_on_workers(self._context)

    def _finish(self) -> None:
        state, checkpointer = self._state, self._checkpointer
        state.history.note(state.record.metrics)
        if not self._signals.pending:
            if self._has_last_work():
                self._save_pinned()
                checkpointer.snapshot(state.record)
            if self._plan.validation and self._plan.validation.is_owed(state.record):
                self._validate()
                self._keep_if_best()
                self._save_pinned()
            self._hooks.call(Hook.before_last_save, self._context)
            state.record = replace(state.record, finished=True)
        elif state.goal_reached() and not self._has_last_work():  # The signal cut nothing short.
            state.record = replace(state.record, finished=True)
        self._save()
        checkpointer.mark_finished(state.record)
        checkpointer.wait()
        self._hooks.end_on_workers(self._context)
        state.is_finished = state.record.finished

    def _save_pinned(self) -> None:
        """A step that is to be kept is saved as it is, before a hook can put other weights back."""
        if self._checkpointer.new_pins and self._hooks.have_last_work():
            self._maybe_save()

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """Saves the newest snapshot and ends hooks on workers, unless told to stop at once."""
        try:
            yield
        except BaseException:
            if not self._signals.insists:
                self._signals.settle()
                self._checkpointer.try_to_save_latest()
                self._hooks.end_on_workers_after_error(self._context, self._executor)
            raise

    def _stagger(self) -> tuple[int | None, int | None]:
        """How many workers there may be by now, and the step at which that changes."""
        config, request = self._executor.factory.config, self._executor.request
        is_over = config.stagger == "time" and self._first.step > 0
        if not (config.stagger and request) or self._plan.delay_secs is not None or is_over:
            return None, None
        seconds = time.monotonic() - self._called
        return schedule.staggered(config, request.workers, self._state.record.step, seconds)

    def _has_last_work(self) -> bool:
        """Whether more than a save follows the last step. A job that is cut off there owes it."""
        return bool(self._plan.validation) or self._hooks.have_last_work()

    def _stop_reason(self) -> str | None:
        is_stopped = self._signals.pending or self._state.is_stopped()
        return self._state.goal_reached() or ("hook" if is_stopped else None)

    def _result(self) -> Result:
        state = self._state
        return Result(
            step=state.record.step,
            metrics=state.record.logs,
            history=state.history.table(),
            checkpoint=self._checkpointer.checkpoint(),
            stop_reason=self._stop_reason() or "hook",
            times=state.times.seconds(),
        )
