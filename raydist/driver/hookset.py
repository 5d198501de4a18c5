"""The hooks of one call of `train`: when each is called, and its state."""

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from raydist.checkpoint import plain
from raydist.checkpoint.state import Arrays
from raydist.driver import schedule
from raydist.driver.executor import Executor
from raydist.hooks.base import Context, EvaluationHook, Hook, SaveListener
from raydist.hooks.callbacks import KerasCallbacks
from raydist.messages import HookCall, HookInfo

if TYPE_CHECKING:
    from ray.train import Checkpoint


def hook_call(context: Context, hook: int | None = None, event: str = "") -> HookCall:
    workers = tuple(context.workers)
    return HookCall(hook, event, context.step, context.epoch, dict(context.metrics), workers)


class _WorkerHook(Hook):
    """The driver's proxy for a hook of the `ModelSpec`. It sends only the events that one uses."""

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
        self._on_workers: list[_WorkerHook] = []
        self._triggers: dict[int, schedule.Trigger] = {}
        self._begun: list[Hook | SaveListener] = []

    def have_stopped_job(self) -> bool:
        return any(hook.has_stopped_job() for hook in self._hooks)

    def have_last_work(self) -> bool:
        return any(hook.has_last_work() for hook in self._hooks)

    def call(self, event: Callable[[Hook, Context], None], context: Context) -> None:
        """For an event that only hooks on the driver get."""
        for hook in self._hooks:
            getattr(hook, event.__name__)(context)

    def begin_on_workers(
        self, context: Context, executor: Executor, on_write: Callable[[], None]
    ) -> None:
        """For each new group of workers."""
        self._on_workers = self._on_workers or [
            _WorkerHook(index, info, executor, on_write)
            for index, info in enumerate(executor.model.hooks)
        ]
        for hook in self._on_workers:
            hook.begin(context)

    def begin(self, context: Context) -> None:
        """Once, however often the workers are replaced."""
        everyone: list[Hook | SaveListener] = [*self._hooks, *self._listeners]
        for hook in everyone[len(self._begun) :]:
            hook.begin(context)
            self._begun.append(hook)

    def due_steps(self, step: int) -> list[int | None]:
        asked = [hook.next_due_step(step) for hook in self._hooks]
        return [
            *(due for due in asked if due and due > step),
            *(trigger.next_step(step) for _, trigger in self._timed()),
        ]

    def before_run(self, context: Context) -> None:
        for hook in (*self._on_workers, *self._hooks):
            hook.before_run(context)

    def after_run(self, context: Context) -> None:
        step = context.step
        for hook, trigger in self._timed():
            if trigger.fires(step, time.monotonic()) or hook.next_due_step(step - 1) == step:
                hook.after_run(context)

    def before_evaluation(self, context: Context) -> list[EvaluationHook]:
        return list(filter(None, (hook.before_evaluation(context) for hook in self._hooks)))

    def before_save(self, context: Context) -> None:
        for listener in self._listeners:
            listener.before_save(context)

    def after_save(self, context: Context, checkpoint: "Checkpoint | None") -> None:
        for listener in self._listeners:
            if listener.after_save(context, checkpoint):
                context.stop()

    def end_on_workers(self, context: Context) -> None:
        for hook in reversed(self._on_workers):
            hook.end(context)

    def end_on_workers_after_error(self, context: Context, executor: Executor) -> None:
        if self._on_workers:
            with contextlib.suppress(Exception):
                executor.end_hooks(hook_call(context, event="end"))

    @contextlib.contextmanager
    def ending(self, context: Context) -> Iterator[None]:
        """Calls `end` of all that have begun, in reverse, whatever any of them raises."""
        try:
            yield
        finally:
            with contextlib.ExitStack() as stack:
                for hook in self._begun:
                    stack.callback(hook.end, context)

    def get_states(
        self, on_workers: Sequence[Sequence[object]]
    ) -> tuple[dict[str, object], Arrays]:
        """`on_workers` has each worker hook's states, by rank."""
        states = {name: hook.get_state() for name, hook in self._named().items()}
        names = worker_hook_names([hook.info for hook in self._on_workers])
        for name, by_rank in zip(names, on_workers, strict=False):
            if any(state is not None for state in by_rank):
                states[name] = by_rank
        arrays: Arrays = {}
        kept = [name for name in states if states[name] is not None]
        return {name: plain.pack(states[name], name, arrays) for name in kept}, arrays

    def set_states(self, stored: dict[str, object], arrays: Arrays) -> None:
        for name, hook in self._named().items():
            if name in stored:
                hook.set_state(plain.unpack(stored[name], arrays))

    def rewind(self, stored: dict[str, object], arrays: Arrays) -> None:
        """Sets the states for a job that goes back further than a failure does, so that calls come again."""
        self.set_states(stored, arrays)
        for name, hook in self._named().items():
            if isinstance(hook, KerasCallbacks) and name in stored:
                hook.rewind(plain.unpack(stored[name], arrays))

    def _named(self) -> dict[str, Hook]:
        names = _numbered(
            [
                hook.state_name if isinstance(hook, KerasCallbacks) else type(hook).__name__
                for hook in self._hooks
            ]
        )
        return dict(zip(names, self._hooks, strict=True))

    def _timed(self) -> Iterator[tuple[Hook, schedule.Trigger]]:
        for hook in (*self._on_workers, *self._hooks):
            if id(hook) not in self._triggers:
                self._triggers[id(hook)] = schedule.Trigger(
                    [hook.every_steps], hook.every_secs, time.monotonic()
                )
            yield hook, self._triggers[id(hook)]


def worker_hook_names(infos: Sequence[HookInfo]) -> list[str]:
    return _numbered([f"worker {info.name}" for info in infos])


def _numbered(names: Sequence[str]) -> list[str]:
    """A state goes back to the hook of the same class, so other hooks may come and go."""
    seen: collections.Counter[str] = collections.Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} {seen[name]}")
    return numbered
