"""The hooks and the scaffold of a `ModelSpec`, on one worker."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from raydist.errors import ConfigError
from raydist.hooks.base import Hook
from raydist.messages import HookCall, HookInfo, HookReply

if TYPE_CHECKING:
    from raydist.engine.engine import Engine

_EVENTS = ("begin", "before_run", "after_run", "end")


class WorkerContext:
    """Implements `hooks.Context`, with `rank` added. Requests go back to the driver."""

    def __init__(self, engine: "Engine", rank: int, call: HookCall, reply: HookReply) -> None:
        self._engine, self._reply = engine, reply
        self.rank = rank
        self.step, self.epoch, self.metrics, self.workers = (
            call.step,
            call.epoch,
            call.metrics,
            call.workers,
        )

    def stop(self) -> None:
        self._reply.stop = True

    def save(self) -> None:
        self._reply.save = True

    def get(self, name: str) -> Any:
        holdings = self._engine.holdings
        if name in self._engine.net.variables.rates:
            return holdings.get(name).values[0]
        return np.asarray(holdings.named(name).numpy())[()]

    def set(self, name: str, value: Any) -> None:
        variable, array = self._engine.holdings.checked(name, value)
        variable.assign(array)

    def evaluate(self, input: Any) -> dict[str, Any]:
        raise ConfigError("Only a hook on the driver can evaluate. Pass it to train(hooks=...).")


class WorkerHooks:
    def __init__(self, engine: "Engine", rank: int) -> None:
        self._engine, self._rank = engine, rank
        self._spec = spec = engine.net.program.spec
        self._hooks = [*spec.hooks, *spec.chief_hooks]
        self._begun: set[int] = set()

    def describe(self) -> tuple[tuple[HookInfo, ...], tuple[str, ...]]:
        """The hooks, and the names of the scaffold's functions."""
        hooks = tuple(
            HookInfo(
                type(hook).__name__,
                index >= len(self._spec.hooks),
                hook.every_steps,
                hook.every_secs,
                tuple(
                    name for name in _EVENTS if getattr(type(hook), name) is not getattr(Hook, name)
                ),
            )
            for index, hook in enumerate(self._hooks)
        )
        return hooks, tuple(
            name
            for name in ("init_fn", "local_init_fn")
            if getattr(self._spec.scaffold, name, None)
        )

    def call(self, call: HookCall) -> HookReply:
        reply = HookReply()
        with self._engine.between_runs(call.totals) as reply.writes:
            if call.hook is None:
                getattr(self._spec.scaffold, call.event)()
            else:
                if call.event == "end":
                    self._begun.discard(call.hook)
                getattr(self._hooks[call.hook], call.event)(
                    WorkerContext(self._engine, self._rank, call, reply)
                )
                if call.event == "begin":
                    self._begun.add(call.hook)
        return reply

    def end_after_error(self, call: HookCall) -> None:
        """No aggregate can be had now, so a replica-local variable reads as this worker's copy."""
        totals = {each.key: each.values[0] for each in self._engine.holdings.state_dict()}
        for hook in sorted(self._begun, reverse=True):
            self.call(dataclasses.replace(call, hook=hook, totals=totals))

    def states(self) -> list[Any]:
        return [hook.get_state() for hook in self._hooks]

    def set_states(self, by_hook: Sequence[Sequence[Any]]) -> None:
        """A worker that the saved job didn't have takes the chief's state."""
        for hook, by_rank in zip(self._hooks, by_hook, strict=True):
            if (
                by_rank
                and (state := by_rank[self._rank if self._rank < len(by_rank) else 0]) is not None
            ):
                hook.set_state(state)
