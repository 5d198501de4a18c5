"""Runs `Tasks` on Ray Data, which schedules, retries and reports each of them."""

import dataclasses
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from typing import Any

import ray
from ray import cloudpickle

from raydist.data.executor import task
from raydist.data.executor.consumer import ExecutionConsumer
from raydist.data.executor.nodes import Nodes
from raydist.data.executor.objects import ObjectHandle
from raydist.data.tasks import Compute, Handle, Pending, Produce, set_outcome
from raydist.runtime import ray_data_compat
from raydist.util.log import Waiting

# A task that keeps killing its process must end in an error. Calls to an actor also use up
# tries until Ray has noticed that its node is gone.
_RETRIES, _ACTOR_RETRIES = 5, 12
# A pool grows when calls have waited this long for an actor.
_GROW_SECS = 1.0


@dataclasses.dataclass(eq=False)
class _Call:
    """Tracks one call of a function, which runs as a task of Ray Data.

    Attributes:
        code: A reference to the pickled function and the number of its results.
        results: A handle for each value, if their number is known in advance.
        outputs: Gives all the values' handles at once, each with its summary.
    """

    code: Any
    inputs: Sequence[Any]
    results: list[Pending]
    outputs: futures.Future[list[tuple[Handle, Any]]]

    def succeed(self, refs: Sequence[Any], report: task.CallReport) -> None:
        roots = frozenset([self.code]).union(*{each.if_ready().roots for each in self.inputs})
        values = [ObjectHandle(ref, roots, report.seconds) for ref in refs]
        set_outcome(self.results, values)
        self.outputs.set_result(list(zip(values, report.summaries, strict=True)))

    def fail(self, error: BaseException) -> None:
        set_outcome(self.results, error)
        self.outputs.set_exception(error)


class _Scheduler(ExecutionConsumer):
    """Hands each call to one Ray Data operator, once its inputs exist and a CPU is free.

    With `set_up` the operator has a pool of actors, and otherwise it runs plain tasks.
    """

    def __init__(self, nodes: Nodes, set_up: Callable[[], None] | None) -> None:
        self._set_up = set_up
        self._alive = nodes.alive()
        self._name = "raydist_transform" if set_up else "raydist_input"
        self._waiting: list[_Call] = []
        self._running: list[_Call] = []
        # By the number of each task: its call, and the values that it has yielded so far.
        self._attempts: dict[int, tuple[_Call, list[Any]]] = {}
        self._numbers = itertools.count()
        self._kept_up = time.monotonic()
        super().__init__(nodes, self._name, kills=True)

    def add(self, produce: Callable[..., Any], inputs: Sequence[Any], returns: int) -> _Call:
        """Queues `produce(*inputs)`, which yields pairs of a value and its summary."""
        code = ray.put((cloudpickle.dumps(produce), returns))
        call = _Call(code, inputs, [Pending() for _ in range(returns)], futures.Future())
        with self.changed:
            self._waiting.append(call)
            if self.has_ended:
                self._end()
            self.changed.notify_all()
        return call

    def _plan(self) -> tuple[Any, Sequence[Any]]:
        retries = _ACTOR_RETRIES if self._set_up else _RETRIES
        set_up = self._set_up and functools.partial(task.prepare, self._set_up)
        return ray_data_compat.open_plan(self._start, task.run, set_up, self._name, retries), ()

    def _has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def _start(self) -> list[Any] | None:
        """Returns the arguments of the next call that can start. Ray Data asks in each step."""
        with self.changed:
            if len(self._running) >= self._nodes.cpus():
                return None
            ready = (call for call in self._waiting if all(map(_has_ended, call.inputs)))
            call = next(ready, None)
            if call is None:
                return None
            self._waiting.remove(call)
            if failed := next((each for each in call.inputs if not each.if_ready()), None):
                call.fail(failed.exception())
                return None
            self._running.append(call)
            self._attempts[next(self._numbers)] = call, []
            return [call.code, *(each.if_ready().ref for each in call.inputs)]

    def after_step(self, execution: ray_data_compat.Execution) -> None:
        super().after_step(execution)
        if self._set_up is None:
            self._restart_after_loss()
        elif len(self._running) <= execution.pool_size():
            self._kept_up = time.monotonic()
        elif time.monotonic() - self._kept_up > _GROW_SECS:
            execution.grow_pool()
            self._kept_up = time.monotonic()

    def _restart_after_loss(self) -> None:
        """Starts all running tasks again if a node was lost. The first attempt to end counts.

        Ray doesn't say which tasks were on that node. If the node is cut off, Ray waits some 7
        minutes for such a task, though not for an actor.
        """
        before = self._alive
        self._alive = self._nodes.alive()
        if before - self._alive:
            with self.changed:
                self._waiting[:0] = self._running
                self._running.clear()

    def receive(self, ref: Any, metadata: Any) -> None:
        number = metadata.exec_stats.task_idx
        call, refs = self._attempts[number]
        if metadata.num_rows:
            refs.append(ref)
            return
        del self._attempts[number]
        if not call.outputs.done():
            report = ray.get(ref)
            with self.changed:
                queue = self._running if call in self._running else self._waiting
                queue.remove(call)
            if report.error:
                call.fail(report.error)
            else:
                call.succeed(refs, report)

    def _end(self) -> None:
        assert self.error
        for call in (*self._running, *self._waiting):
            call.fail(self.error)
        self._running = []
        self._waiting = []
        self._attempts = {}
        super()._end()


def _has_ended(handle: Any) -> bool:
    return not isinstance(handle, Pending) or handle.done()


class RayDataTasks:
    """Runs `Tasks` on Ray Data.

    They reserve no CPU and are in no placement group, so workers never starve them. `cpus` is as
    for `Nodes`.
    """

    def __init__(self, cpus: int | None = None) -> None:
        self.nodes = Nodes(cpus)
        self.memory = self.nodes.store_bytes()
        self._schedulers: dict[bool, _Scheduler] = {}
        weakref.finalize(self, _close, self._schedulers, wait=False)

    @property
    def parallelism(self) -> int:
        return self.nodes.cpus()

    def cancel(self) -> None:
        _close(self._schedulers, wait=True)

    def put(self, value: object) -> Handle:
        return ObjectHandle(ray.put(value))

    def submit(
        self,
        fn: Compute,
        inputs: Sequence[Handle],
        *,
        returns: int,
        set_up: Callable[[], None] | None = None,
    ) -> list[Handle]:
        produce = functools.partial(_without_summaries, fn)
        return list(self._scheduler(set_up).add(produce, inputs, returns).results)

    def produce(self, producers: Sequence[Produce]) -> Iterator[tuple[Handle, Any]]:
        parts = [self._scheduler(None).add(producer, [], 0).outputs for producer in producers]
        waiting = Waiting()
        for done, part in enumerate(parts):
            while not futures.wait([part], 0.25).done:
                waiting.tick(lambda: f"the input to be read: {done} of {len(parts)} parts")  # noqa: B023
            if part.exception():
                self.cancel()
            yield from part.result()

    def _scheduler(self, set_up: Callable[[], None] | None) -> _Scheduler:
        is_pool = set_up is not None
        if is_pool not in self._schedulers:
            self._schedulers[is_pool] = _Scheduler(self.nodes, set_up)
        return self._schedulers[is_pool]


def _without_summaries(fn: Compute, *inputs: object) -> Iterable[tuple[Any, None]]:
    return ((value, None) for value in fn(*inputs))


def _close(schedulers: dict[bool, _Scheduler], *, wait: bool) -> None:
    while schedulers:
        schedulers.popitem()[1].close(wait=wait)
