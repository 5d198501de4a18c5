"""Calls the hooks and the scaffold of a `ModelSpec` on one worker."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from raydist.errors import ConfigError
from raydist.hooks import variables
from raydist.hooks.base import Context, overrides
from raydist.messages import HookCall, HookInfo, HookReply, Metrics

if TYPE_CHECKING:
    from raydist.engine.engine import Engine

_EVENTS = ("begin", "before_run", "after_run", "end")


class WorkerContext:
    """Serves as the `hooks.Context` of a hook on a worker, with `rank` added.

    Requests to stop or save go back to the driver in the reply.
    """

    def __init__(self, engine: "Engine", rank: int, call: HookCall, reply: HookReply) -> None:
        self._engine = engine
        self._reply = reply
        self.rank = rank
        self.workers = call.workers
        self.step = call.step
        self.epoch = call.epoch
        self.metrics = call.metrics

    def stop(self) -> None:
        self._reply.stop = True

    def save(self) -> None:
        self._reply.save = True

    def get(self, name: str) -> Any:
        state = self._engine.state
        found = self._engine.built.variables
        if name in found.rates:
            return state.learning_rates()[name][()]
        return np.asarray(found.by_key[variables.find(state.named, name).key].numpy())[()]

    def set(self, name: str, value: object) -> None:
        key, array = variables.checked(self._engine.state.named, name, value)
        self._engine.built.variables.by_key[key].assign(array)

    def evaluate(self, input: object) -> Metrics:
        raise ConfigError("Only a hook on the driver can evaluate. Pass it to train(hooks=...).")

    def __getattr__(self, name: str) -> NoReturn:
        fix = " Pass the hook to train(hooks=...)." if name in vars(Context) else ""
        raise AttributeError(f"The context of a hook on a worker has no {name!r}.{fix}")


class WorkerHooks:
    """Holds one worker's hooks and scaffold, which the driver calls between runs."""

    def __init__(self, engine: "Engine", rank: int) -> None:
        self._engine = engine
        self._rank = rank
        self._spec = engine.built.resolved.spec
        self._hooks = [*self._spec.hooks, *self._spec.chief_hooks]
        self._begun: set[int] = set()

    def describe(self) -> tuple[tuple[HookInfo, ...], tuple[str, ...]]:
        """Returns a description of each hook, and the names of the scaffold's functions."""
        hooks = []
        for index, hook in enumerate(self._hooks):
            name = type(hook).__name__
            chief_only = index >= len(self._spec.hooks)
            events = tuple(e for e in _EVENTS if overrides(hook, e))
            hooks.append(HookInfo(name, chief_only, hook.every_steps, hook.every_secs, events))
        names = "init_fn", "local_init_fn"
        return tuple(hooks), tuple(n for n in names if getattr(self._spec.scaffold, n, None))

    def call(self, call: HookCall) -> HookReply:
        """Calls a hook's method or a scaffold's function, and returns its requests and writes."""
        reply = HookReply()
        with self._engine.between_runs(call.local, reply):
            if call.hook is None:
                getattr(self._spec.scaffold, call.event)()
            else:
                if call.event == "end":
                    self._begun.discard(call.hook)
                context = WorkerContext(self._engine, self._rank, call, reply)
                getattr(self._hooks[call.hook], call.event)(context)
                if call.event == "begin":
                    self._begun.add(call.hook)
        return reply

    def end_after_error(self, call: HookCall) -> None:
        """Calls `end` on each hook that has begun, the last one first.

        The other workers can't be asked now, so a replica-local variable reads as this worker's
        copy.
        """
        own = self._engine.state.state_dict()
        local = {key: dataclasses.replace(each, aggregation="none") for key, each in own.items()}
        for hook in sorted(self._begun, reverse=True):
            self.call(dataclasses.replace(call, hook=hook, local=local))

    def states(self) -> list[object]:
        return [hook.get_state() for hook in self._hooks]

    def set_states(self, by_hook: Sequence[Sequence[object]]) -> None:
        """Restores each hook's state by rank. A rank that wasn't saved takes the chief's."""
        for hook, by_rank in zip(self._hooks, by_hook, strict=True):
            rank = self._rank if self._rank < len(by_rank) else 0
            state = by_rank[rank] if by_rank else None
            if state is not None:
                hook.set_state(state)
