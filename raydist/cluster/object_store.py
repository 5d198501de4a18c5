"""Keeps pieces of a state in Ray's object store. The driver owns them, so they outlive workers."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raydist.checkpoint.arrays import PIECE_BYTES, Location, Lost, P, Piece, T, WorkerNode
from raydist.errors import WorkerLostError
from raydist.messages import COLD_SECS, Array
from raydist.runtime import ray_compat
from raydist.util.log import Waiting

# The timeout for fetching one piece. Ray takes about half of that to give up on a node.
FETCH_SECS = 90.0
_FIRST_CHOICE_SECS = 5.0


def here() -> str:
    """Returns the id of this process's node."""
    return str(ray.get_runtime_context().get_node_id())


@dataclass(frozen=True)
class NodeTasks(WorkerNode):
    """Runs functions on a worker's node as tasks, which go on while it trains or is replaced."""

    rank: int
    node: str

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        ref = _call.options(**_options_for(self.node)).remote(fn, args, kwargs)
        waiting = Waiting()
        deadline = time.monotonic() + COLD_SECS
        while not ray.wait([ref], timeout=1)[0]:
            waiting.tick(lambda: f"the node of worker {self.rank} to save its shard")
            if time.monotonic() > deadline:
                ray.cancel(ref, force=True)
                raise TimeoutError(f"its node has not finished in {COLD_SECS:.0f} s")
        try:
            result = ray.get(ref)
        except ray.exceptions.RayError as error:
            raise OSError(str(error).strip().splitlines()[-1]) from None
        if isinstance(result, Exception):
            raise result
        return cast(T, result)


@dataclass(frozen=True)
class InObjectStore(Location):
    """Refers to the array at `index` of an object that holds a batch of pieces.

    Attributes:
        copies: The node and the reference of each copy of the object.
        source: The node of the worker that the piece came from.
    """

    copies: tuple[tuple[str, Any], ...]
    index: int
    source: NodeTasks | None = None

    @property
    def worker_node(self) -> WorkerNode | None:
        return self.source

    def read(self, piece: Piece) -> Iterator[Array]:
        yield _fetch(self.copies)[self.index]


def batches(pieces: Sequence[Piece]) -> list[list[Piece]]:
    """Groups consecutive pieces, so that small ones share an object of at most `PIECE_BYTES`."""
    found: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if not found or piece.size > room:
            found.append([])
            room = PIECE_BYTES
        found[-1].append(piece)
        room -= piece.size
    return found


def _fetch(copies: Sequence[tuple[str, Any]]) -> Any:
    """Returns an object from this node if it has a copy, and else from any node that answers."""
    refs = [ref for _, ref in sorted(copies, key=lambda copy: copy[0] != here())]
    while refs:
        ready = ray.wait(refs[:1], timeout=_FIRST_CHOICE_SECS)[0]
        ready = ready or ray.wait(refs, timeout=FETCH_SECS)[0]
        if not ready:
            break
        with contextlib.suppress(ray.exceptions.RayError):
            return ray.get(ready[0], timeout=FETCH_SECS)
        refs.remove(ready[0])
    raise Lost("the nodes that held a part of the snapshot are all lost")


def copy(node: str, refs: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Starts to copy objects to a node. Returns a future for when that is done, and the copies."""
    options = _options_for(node) | {"num_returns": len(refs) + 1}
    made: Any = _copy.options(**options).remote(list(refs))
    return made[-1], made[:-1]


def second_nodes(nodes: Sequence[str]) -> list[str | None]:
    """Returns, by rank, the node that gets the second copy of a worker's pieces.

    Pieces on the driver's node need none, since losing that node ends the job.
    """
    distinct = list(dict.fromkeys(nodes))
    leaving = ray_compat.draining_nodes()
    found: dict[str, str | None] = {}
    for at, node in enumerate(distinct):
        others = (*distinct[at + 1 :], *distinct[:at])
        found[node] = next((other for other in others if other not in leaving), here())
    return [None if node == here() else found[node] for node in nodes]


def relay(piece: Piece, node: str, wait: Callable[[Any], object]) -> Iterator[Piece]:
    """Reads a piece here and sends it to a node, a block at a time."""
    start = piece.start
    for block in piece.blocks():
        ref = ray.put([block])
        if node != here():
            done, (ref,) = copy(node, [ref])
            wait(done)
        yield Piece(piece.key, start, start + len(block), InObjectStore(((node, ref),), 0))
        start += len(block)


@dataclass(frozen=True)
class ShardFetcher:
    """Reads other workers' shards between runs."""

    actors: Sequence[Any]

    def __call__(self, rank: int, piece: Piece) -> Array:
        # The peer answers in a thread of its own, since its main thread may be fetching shards too.
        call = self.actors[rank].call.options(concurrency_group="shards")
        try:
            found = ray.get(call.remote("read_pieces", [piece]), timeout=FETCH_SECS)
        except ray.exceptions.RayError:
            raise WorkerLostError(f"worker {rank} doesn't give its shard", rank) from None
        if not isinstance(found, list):
            raise found.to_error()
        return cast(Array, found[0])


def _options_for(node: str) -> dict[str, Any]:
    """Returns the options of a task that runs on `node`, or elsewhere if it is gone or draining."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=True)
    return {"scheduling_strategy": strategy, "num_cpus": 0, "max_retries": 0}


@ray.remote
def _call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns an error in place of raising it, so that Ray neither wraps nor logs it."""
    try:
        return fn(*args, **kwargs)
    except (OSError, Lost) as error:
        return error


@ray.remote
def _copy(refs: Sequence[Any]) -> Iterator[Any]:
    """Yields a copy of each object, and then `None` to signal that all are made."""
    for ref in refs:
        yield ray.get(ref, timeout=FETCH_SECS)
    yield None
