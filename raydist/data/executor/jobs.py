"""`Tasks` on Ray Data, which schedules, retries and reports each of them."""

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
from raydist.data.executor.nodes import Nodes
from raydist.data.executor.objects import ObjectHandle
from raydist.data.executor.run import ExecutionConsumer
from raydist.data.tasks import Compute, Handle, Pending, Produce, settle
from raydist.runtime import ray_data_compat
from raydist.util.log import Waiting

# A task that keeps killing its process must end in an error. Calls to an actor also use up
# tries until Ray has noticed that its node is gone.
_RETRIES, _ACTOR_RETRIES = 5, 12
# A pool grows when jobs have waited this long for an actor.
_GROW_SECS = 1.0


@dataclasses.dataclass(eq=False)
class _Call:
    """A call of a function. `whole` gives all its values, each with its summary."""

    code: Any
    inputs: Sequence[Any]
    results: list[Pending]
    whole: futures.Future[list[tuple[Handle, Any]]]

    def succeed(self, refs: Sequence[Any], ending: task.Ending) -> None:
        roots = frozenset([self.code]).union(*{each.if_ready().roots for each in self.inputs})
        values = [ObjectHandle(ref, roots, ending.seconds) for ref in refs]
        settle(self.results, values)
        self.whole.set_result(list(zip(values, ending.summaries, strict=True)))

    def fail(self, error: BaseException) -> None:
        settle(self.results, error)
        self.whole.set_exception(error)


class _Stage(ExecutionConsumer):
    """An operator, which is handed each job once its inputs exist and a CPU is free for it."""

    def __init__(self, nodes: Nodes, set_up: Callable[[], None] | None) -> None:
        self._set_up = set_up
        self._alive = nodes.alive()
        self._name = "raydist_transform" if set_up else "raydist_input"
        self._waiting: list[_Call] = []
        self._running: list[_Call] = []
        # By the number of each task: its job, and what it has given so far.
        self._attempts: dict[int, tuple[_Call, list[Any]]] = {}
        self._numbers = itertools.count()
        self._kept_up = time.monotonic()
        super().__init__(nodes, self._name, kills=True)

    def add(self, produce: Callable[..., Any], inputs: Sequence[Any], returns: int) -> _Call:
        code = ray.put((cloudpickle.dumps(produce), returns))
        job = _Call(code, inputs, [Pending() for _ in range(returns)], futures.Future())
        with self.changed:
            self._waiting.append(job)
            if self.has_ended:
                self._end()
            self.changed.notify_all()
        return job

    def _plan(self) -> tuple[Any, Sequence[Any]]:
        retries = _ACTOR_RETRIES if self._set_up else _RETRIES
        set_up = self._set_up and functools.partial(task.prepare, self._set_up)
        return ray_data_compat.open_plan(self._start, task.run, set_up, self._name, retries), ()

    def _has_work(self) -> bool:
        return bool(self._waiting or self._running)

    def _start(self) -> list[Any] | None:
        """Returns the arguments of the next job that can start. Ray Data asks in each step."""
        with self.changed:
            ready = (job for job in self._waiting if all(map(_has_ended, job.inputs)))
            if len(self._running) >= self._nodes.cpus() or not (job := next(ready, None)):
                return None
            self._waiting.remove(job)
            if failed := next((each for each in job.inputs if not each.if_ready()), None):
                job.fail(failed.exception())
                return None
            self._running.append(job)
            self._attempts[next(self._numbers)] = job, []
            return [job.code, *(each.if_ready().ref for each in job.inputs)]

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
        """After the loss of a node, starts all running tasks again. The first to end counts.

        Ray doesn't say which of them were there. If the node is cut off, Ray waits some 7 minutes
        for such a task. For an actor it doesn't.
        """
        before = self._alive
        self._alive = self._nodes.alive()
        if before - self._alive:
            with self.changed:
                self._waiting[:0] = self._running
                self._running.clear()

    def receive(self, ref: Any, metadata: Any) -> None:
        number = metadata.exec_stats.task_idx
        job, refs = self._attempts[number]
        if metadata.num_rows:
            refs.append(ref)
            return
        del self._attempts[number]
        if not job.whole.done():
            ending = ray.get(ref)
            with self.changed:
                (self._running if job in self._running else self._waiting).remove(job)
            if ending.error:
                job.fail(ending.error)
            else:
                job.succeed(refs, ending)

    def _end(self) -> None:
        assert self.error
        for job in (*self._running, *self._waiting):
            job.fail(self.error)
        self._running = []
        self._waiting = []
        self._attempts = {}
        super()._end()


def _has_ended(handle: Any) -> bool:
    return not isinstance(handle, Pending) or handle.done()


class RayDataTasks:
    """`Tasks` on Ray Data. They take no CPU and join no placement group, so workers never starve them."""

    def __init__(self) -> None:
        self.nodes = Nodes()
        self.memory = self.nodes.store_bytes()
        self._stages: dict[bool, _Stage] = {}
        weakref.finalize(self, _close, self._stages, wait=False)

    @property
    def parallelism(self) -> int:
        return self.nodes.cpus()

    def cancel(self) -> None:
        _close(self._stages, wait=True)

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
        job = self._stage(set_up).add(functools.partial(_without_summaries, fn), inputs, returns)
        return list(job.results)

    def produce(self, producers: Sequence[Produce]) -> Iterator[tuple[Handle, Any]]:
        parts = [self._stage(None).add(producer, [], 0).whole for producer in producers]
        waiting = Waiting()
        for done, part in enumerate(parts):
            while not futures.wait([part], 0.25).done:
                waiting.tick(lambda: f"the input to be read: {done} of {len(parts)} parts")  # noqa: B023
            if part.exception():
                self.cancel()
            yield from part.result()

    def _stage(self, set_up: Callable[[], None] | None) -> _Stage:
        is_pool = set_up is not None
        if is_pool not in self._stages:
            self._stages[is_pool] = _Stage(self.nodes, set_up)
        return self._stages[is_pool]


def _without_summaries(fn: Compute, *inputs: object) -> Iterable[tuple[Any, None]]:
    return ((value, None) for value in fn(*inputs))


def _close(stages: dict[bool, _Stage], *, wait: bool) -> None:
    while stages:
        stages.popitem()[1].close(wait=wait)
