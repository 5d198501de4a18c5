"""Lets a Dataset's tasks call objects in the driver, which Ray itself has no way to reach."""

import asyncio
import functools
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydist.cluster import failure
from raydist.runtime import connection

_served = weakref.WeakValueDictionary[str, "Served"]()
_thread = ThreadPoolExecutor(1, "raydist-predict")


class Served:
    """Wraps a function of the driver, for as long as it lives. Pickled, it calls that remotely."""

    def __init__(self, fn: Callable[[Any], Any]) -> None:
        self.fn = fn
        self._name = uuid.uuid4().hex
        self._relay = _relay_of(connection.current_job())
        _served[self._name] = self

    def __reduce__(self) -> tuple[object, ...]:
        return functools.partial, (_call, self._relay, self._name)

    def __deepcopy__(self, memo: object) -> "Served":
        return self


def _call(relay: str, name: str, request: object) -> Any:
    reply: Any = ray.get(ray.get_actor(relay, "raydist").ask.remote(name, request))
    if isinstance(reply, failure.Failure):
        raise reply.to_error()
    return reply


class _RelayActor:
    """Holds the tasks' requests until the driver has answered them. It is a Ray actor."""

    def __init__(self) -> None:
        self._requests = asyncio.Queue[tuple[str, object, asyncio.Future[object]]]()

    async def ask(self, name: str, request: object) -> object:
        reply = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((name, request, reply))
        return await reply

    async def next_request(self) -> tuple[str, object]:
        name, request, self._reply = await self._requests.get()
        return name, request

    async def answer(self, reply: object) -> tuple[str, object]:
        """Answers the last request, and returns the next."""
        self._reply.set_result(reply)
        return await self.next_request()


@functools.lru_cache(1)
def _relay_of(ray_job: object) -> str:
    """Starts a Ray job's relay on the driver's node, so that it lasts as long, and returns its name.

    Ray warns of an actor that is given a handle or a reference as it is made.
    """
    name = uuid.uuid4().hex
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"name": name, "namespace": "raydist", "num_cpus": 0, "scheduling_strategy": here}
    relay: Any = ray.remote(_RelayActor).options(**options).remote()
    _listen(relay, relay.next_request.remote())
    return name


def _listen(relay: Any, request: Any) -> None:
    """Has the request served once it comes. No thread waits in Ray, which would hold up its end."""

    def on_done(done: Future[tuple[str, object]]) -> None:
        if not done.exception():  # The relay ends with its Ray job.
            _thread.submit(_serve, relay, *done.result())

    request.future().add_done_callback(on_done)


def _serve(relay: Any, name: str, request: object) -> None:
    try:
        if name not in _served:
            raise LookupError("The process that made these predictions has dropped their Dataset.")
        reply = _served[name].fn(request)
    except Exception as error:
        reply = failure.for_another_process(error)
    _listen(relay, relay.answer.remote(reply))
