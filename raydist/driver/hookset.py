"""Calls the hooks of one call of `train` when they are due, and gets and sets their states."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from raydist.checkpoint import hook_state
from raydist.checkpoint.state import Arrays
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.hooks.base import Context, EvaluationHook, Hook, SaveListener
from raydist.hooks.callbacks import KerasCallbacks
from raydist.messages import HookCall, HookInfo

if TYPE_CHECKING:
    from ray.train import Checkpoint


def hook_call(context: Context, hook: int | None = None, event: str = "") -> HookCall:
    """Returns a request to call hook number `hook` on workers, or with `None` the scaffold."""
    workers = tuple(context.workers)
    return HookCall(hook, event, context.step, context.epoch, dict(context.metrics), workers)


class _WorkerHookProxy(Hook):
    """Stands in the driver for a hook of the `ModelSpec`, and sends it the events that it uses."""

    def __init__(
        self, index: int, info: HookInfo, executor: Executor, on_write: Callable[[], None]
    ) -> None:
        super().__init__(every_steps=info.every_steps, every_secs=info.every_secs)
        self._index = index
        self.info = info
        self._executor = executor
        self._on_write = on_write

    def _send(self, context: Context, event: str) -> None:
        # A worker has to know that a hook has begun, to end it after an error.
        if event not in self.info.events and not (event == "begin" and "end" in self.info.events):
            return
        with self._executor.stepping("call a hook"):
            call = hook_call(context, self._index, event)
            replies = self._executor.call_hook(call, chief_only=self.info.chief_only)
        if any(reply.stop for reply in replies):
            context.stop()
        if any(reply.save for reply in replies):
            context.save()
        if any(reply.written or reply.deferred for reply in replies):
            self._on_write()

    begin = functools.partialmethod(_send, event="begin")
    before_run = functools.partialmethod(_send, event="before_run")
    after_run = functools.partialmethod(_send, event="after_run")
    end = functools.partialmethod(_send, event="end")


class HookSet:
    """Calls all hooks in order. Those on workers come first, so the others see what they wrote."""

    def __init__(self, hooks: Sequence[Hook], listeners: Sequence[SaveListener]) -> None:
        self._hooks = hooks
        self._listeners = listeners
        self._on_workers: list[_WorkerHookProxy] = []
        self._triggers: dict[int, schedule.Trigger] = {}
        self._begun: list[Hook | SaveListener] = []

    def have_stopped_job(self) -> bool:
        """Tells whether a hook's restored state says that the job is over."""
        return any(hook.has_stopped_job() for hook in self._hooks)

    def have_last_work(self) -> bool:
        """Tells whether a hook has work to do before the last save, such as an export."""
        return any(hook.has_last_work() for hook in self._hooks)

    def call(self, event: Callable[[Hook, Context], None], context: Context) -> None:
        """Calls the method `event`, such as `Hook.before_job`, of each hook on the driver."""
        for hook in self._hooks:
            getattr(hook, event.__name__)(context)

    def begin_on_workers(
        self, context: Context, executor: Executor, on_write: Callable[[], None]
    ) -> None:
        """Calls `begin` of the hooks on workers. Each new group of workers needs this."""
        self._on_workers = self._on_workers or [
            _WorkerHookProxy(index, info, executor, on_write)
            for index, info in enumerate(executor.model.hooks)
        ]
        for hook in self._on_workers:
            hook.begin(context)

    def begin(self, context: Context) -> None:
        """Calls `begin` of the driver's hooks and listeners that have not begun yet."""
        everyone: list[Hook | SaveListener] = [*self._hooks, *self._listeners]
        for hook in everyone[len(self._begun) :]:
            hook.begin(context)
            self._begun.append(hook)

    def due_steps(self, step: int) -> list[int | None]:
        """Returns the coming steps at which hooks want a run to end."""
        asked = [hook.next_due_step(step) for hook in self._hooks]
        return [
            *(due for due in asked if due and due > step),
            *(trigger.next_step(step) for _, trigger in self._with_triggers()),
        ]

    def before_run(self, context: Context) -> None:
        for hook in (*self._on_workers, *self._hooks):
            hook.before_run(context)

    def after_run(self, context: Context) -> None:
        """Calls `after_run` of each hook that is due at this step."""
        step = context.step
        for hook, trigger in self._with_triggers():
            if trigger.fires(step, time.monotonic()) or hook.next_due_step(step - 1) == step:
                hook.after_run(context)

    def before_evaluation(self, context: Context) -> list[EvaluationHook]:
        """Calls `before_evaluation` of each hook, and returns the evaluation hooks they give."""
        returned = [hook.before_evaluation(context) for hook in self._hooks]
        return [each for each in returned if each]

    def before_save(self, context: Context) -> None:
        for listener in self._listeners:
            listener.before_save(context)

    def after_save(self, context: Context, checkpoint: "Checkpoint | None") -> None:
        """Tells the listeners of a save. One that returns true stops the job."""
        for listener in self._listeners:
            if listener.after_save(context, checkpoint):
                context.stop()

    def end_on_workers(self, context: Context) -> None:
        for hook in reversed(self._on_workers):
            hook.end(context)

    def end_on_workers_after_error(self, context: Context, executor: Executor) -> None:
        """Tries to end the hooks on workers. It hides their errors, since one is on its way."""
        if self._on_workers:
            with contextlib.suppress(Exception):
                executor.end_hooks(hook_call(context, event="end"))

    @contextlib.contextmanager
    def ending(self, context: Context) -> Iterator[None]:
        """Calls `end` after the block on all that have begun, in reverse, even if some raise."""
        try:
            yield
        finally:
            with contextlib.ExitStack() as stack:
                for hook in self._begun:
                    stack.callback(hook.end, context)

    def get_states(
        self, on_workers: Sequence[Sequence[object]]
    ) -> tuple[dict[str, object], Arrays]:
        """Returns all hooks' states by name as plain data, and the arrays taken out of them.

        `on_workers` has, for each hook on workers, its states by rank.
        """
        states = {name: hook.get_state() for name, hook in self._by_state_name().items()}
        names = worker_hook_names([hook.info for hook in self._on_workers])
        for name, by_rank in zip(names, on_workers, strict=False):
            if any(state is not None for state in by_rank):
                states[name] = by_rank
        arrays: Arrays = {}
        kept = [name for name in states if states[name] is not None]
        return {name: hook_state.pack(states[name], name, arrays) for name in kept}, arrays

    def set_states(self, stored: dict[str, object], arrays: Arrays) -> None:
        """Gives each hook on the driver its state from `get_states`, if it has one."""
        for name, hook in self._by_state_name().items():
            if name in stored:
                hook.set_state(hook_state.unpack(stored[name], arrays))

    def rewind(self, stored: dict[str, object], arrays: Arrays) -> None:
        """Sets the states, and also rewinds Keras's callbacks so that their events come again.

        It is for a job that takes an epoch's steps anew. After a failure, no callback is called
        twice.
        """
        self.set_states(stored, arrays)
        for name, hook in self._by_state_name().items():
            if isinstance(hook, KerasCallbacks) and name in stored:
                hook.rewind(hook_state.unpack(stored[name], arrays))

    def _by_state_name(self) -> dict[str, Hook]:
        """Returns the driver's hooks by the names under which their states are stored."""
        names = _numbered(
            [
                hook.state_name if isinstance(hook, KerasCallbacks) else type(hook).__name__
                for hook in self._hooks
            ]
        )
        return dict(zip(names, self._hooks, strict=True))

    def _with_triggers(self) -> Iterator[tuple[Hook, schedule.Trigger]]:
        """Yields each hook with the trigger of its `after_run`, whose clock starts at first use."""
        for hook in (*self._on_workers, *self._hooks):
            if id(hook) not in self._triggers:
                self._triggers[id(hook)] = schedule.Trigger(
                    [hook.every_steps], hook.every_secs, time.monotonic()
                )
            yield hook, self._triggers[id(hook)]


def worker_hook_names(infos: Sequence[HookInfo]) -> list[str]:
    """Returns the names under which the states of the hooks on workers are stored."""
    return _numbered([f"worker {info.name}" for info in infos])


def _numbered(names: Sequence[str]) -> list[str]:
    """Makes names unique by numbering the repeats: "Log", "Log 2".

    A stored state thus goes back to a hook of the same class, even if others have come or gone.
    """
    seen: collections.Counter[str] = collections.Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} {seen[name]}")
    return numbered
