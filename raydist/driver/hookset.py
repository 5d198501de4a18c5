"""The hooks of one call of `train`: when each is called, and its state."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from raydist.checkpoint import plain
from raydist.checkpoint.state import Arrays
from raydist.driver import schedule
from raydist.hooks.base import DriverHook, Hook, SaveListener
from raydist.messages import HookInfo

if TYPE_CHECKING:
    from raydist.driver.context import DriverContext


class _OnWorkers(Hook):
    """Stands for a hook of the `ModelSpec`. Workers are called only for what it overrides."""

    def __init__(self, index: int, info: HookInfo) -> None:
        super().__init__(every_steps=info.every_steps, every_secs=info.every_secs)
        self._index, self.info = index, info

    def begin(self, context: Any) -> None:
        self._call(context, "begin")

    def before_run(self, context: Any) -> None:
        self._call(context, "before_run")

    def after_run(self, context: Any) -> None:
        self._call(context, "after_run")

    def end(self, context: Any) -> None:
        self._call(context, "end")

    def _call(self, context: Any, event: str) -> None:
        # A worker has to know that a hook has begun, to end it after an error.
        if event in self.info.events or (event == "begin" and "end" in self.info.events):
            context._call_on_workers(self._index, event, chief_only=self.info.chief_only)


class HookSet:
    """Hooks on workers come first, so that those on the driver see what they wrote."""

    def __init__(self, hooks: Sequence[Hook], listeners: Sequence[SaveListener]) -> None:
        self._own, self.listeners = list(hooks), list(listeners)
        self._hosted: list[_OnWorkers] = []
        self._triggers: dict[int, schedule.Trigger] = {}
        self._begun: list[Hook | SaveListener] = []
        for hook in self.of_kind(DriverHook):
            hook._reset()

    @property
    def has_some_on_workers(self) -> bool:
        return bool(self._hosted)

    def of_kind(self, kind: type) -> list[Any]:
        return [hook for hook in self._own if isinstance(hook, kind)]

    def have_stopped(self) -> bool:
        return any(hook._has_stopped() for hook in self.of_kind(DriverHook))

    def have_last_work(self) -> bool:
        return any(hook._has_last_work for hook in self.of_kind(DriverHook))

    def begin_on_workers(self, context: "DriverContext", infos: Sequence[HookInfo]) -> None:
        """For each new group of workers."""
        self._hosted = self._hosted or [_OnWorkers(index, info) for index, info in enumerate(infos)]
        for hook in self._hosted:
            hook.begin(context)

    def begin(self, context: "DriverContext") -> None:
        """Once, however often the workers are replaced."""
        everyone: list[Hook | SaveListener] = [*self._own, *self.listeners]
        for each in everyone[len(self._begun) :]:
            each.begin(context)
            self._begun.append(each)

    def landings(self, step: int) -> list[int | None]:
        own = [hook._next_step(step) for hook in self.of_kind(DriverHook)]
        return [*own, *(trigger.next_step(step) for _, trigger in self._timed())]

    def before_run(self, context: "DriverContext") -> None:
        for hook in (*self._hosted, *self._own):
            hook.before_run(context)

    def after_run(self, context: "DriverContext", *, evaluated: bool) -> None:
        for hook, trigger in self._timed():
            is_due = trigger.fires(context.step, time.monotonic())
            if isinstance(hook, DriverHook):
                is_due |= (evaluated and hook._sees_evaluations) or hook._next_step(
                    context.step - 1
                ) == context.step
            if is_due:
                hook.after_run(context)

    def finish(self, context: "DriverContext") -> None:
        """Exporters come last, so that they get weights that another hook has put back."""
        for hook in self.of_kind(DriverHook):
            hook._finish(context)

    def after_job(self, context: "DriverContext") -> None:
        for hook in self.of_kind(DriverHook):
            hook._after_job(context)

    def end_on_workers(self, context: "DriverContext") -> None:
        for hook in reversed(self._hosted):
            hook.end(context)

    @contextlib.contextmanager
    def ending(self, context: "DriverContext") -> Iterator[None]:
        try:
            yield
        finally:
            with contextlib.ExitStack() as stack:
                for each in self._begun:
                    stack.callback(each.end, context)

    def states(self, on_workers: Sequence[Sequence[Any]]) -> tuple[dict[str, Any], Arrays]:
        named = {name: hook.get_state() for name, hook in self._named().items()}
        named |= {
            name: each
            for name, each in zip(
                hosted_names([hook.info for hook in self._hosted]), on_workers, strict=False
            )
            if any(one is not None for one in each)
        }
        arrays: Arrays = {}
        return {
            name: plain.pack(each, name, arrays) for name, each in named.items() if each is not None
        }, arrays

    def set_states(self, stored: dict[str, Any], arrays: Arrays) -> None:
        for name, hook in self._named().items():
            if name in stored:
                hook.set_state(plain.unpack(stored[name], arrays))

    def _named(self) -> dict[str, Hook]:
        return dict(
            zip(_numbered([type(hook).__name__ for hook in self._own]), self._own, strict=True)
        )

    def _timed(self) -> Iterator[tuple[Hook, schedule.Trigger]]:
        for hook in (*self._hosted, *self._own):
            if id(hook) not in self._triggers:
                self._triggers[id(hook)] = schedule.Trigger(
                    [hook.every_steps], hook.every_secs, time.monotonic()
                )
            yield hook, self._triggers[id(hook)]


def hosted_names(infos: Sequence[HookInfo]) -> list[str]:
    return _numbered([f"worker {info.name}" for info in infos])


def _numbered(names: Sequence[str]) -> list[str]:
    """A state goes back to the hook of the same class, so other hooks may come and go."""
    seen: collections.Counter[str] = collections.Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} {seen[name]}")
    return numbered
