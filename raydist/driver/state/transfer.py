"""Gets a state from the workers and to them, with only a small one passing through this process."""

import dataclasses
import heapq
import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from raydist.checkpoint import arrays
from raydist.checkpoint.arrays import LazyArray, MemoryPiece, Piece, StateValue
from raydist.checkpoint.shards import FilePiece
from raydist.checkpoint.state import State
from raydist.cluster.group import Held, Parcel, Safety, WorkerGroup
from raydist.messages import Part
from raydist.util.log import logger
from raydist.worker.worker import Worker

Sharded = Mapping[str, Sequence[tuple[int, Part]]]


def plan(
    sizes: Mapping[str, int], sharded: Sharded, alike: Collection[str], workers: int
) -> list[list[Part]]:
    """By rank, the parts that a worker gives of arrays of these sizes.

    That is its own shards, and an even share of what all have `alike`. The chief gives the rest.
    """
    found: list[list[Part]] = [[] for _ in range(workers)]
    anyones = []
    for key, size in sizes.items():
        parts = [Part(key, span.start, span.stop) for span in arrays.spans(0, size)]
        if key in alike:
            anyones += parts
            continue
        for rank, part in sharded.get(key, [(0, part) for part in parts]):
            found[rank].append(part)
    loads = sorted((sum(p.stop - p.start for p in own), rank) for rank, own in enumerate(found))
    for part in anyones:
        load, rank = loads[0]
        found[rank].append(part)
        heapq.heapreplace(loads, (load + part.stop - part.start, rank))
    return found


def parcels(parts: Sequence[Part]) -> list[Parcel]:
    """Small parts travel together."""
    found: list[list[Part]] = []
    room = 0
    for part in parts:
        if not found or part.stop - part.start > room:
            found.append([])
            room = arrays.PIECE_BYTES
        found[-1].append(part)
        room -= part.stop - part.start
    return list(found)


def collect(
    group: WorkerGroup, state: State, sharded: Sharded, alike: Collection[str], safety: Safety
) -> State:
    """`state`, with the arrays that it only describes. Those of a large one stay on the workers' nodes."""
    wanted = {key: x for key, x in state.by_key().items() if isinstance(x, LazyArray)}
    if not wanted:
        return state
    sizes = {key: value.nbytes for key, value in wanted.items()}
    by_rank = plan(sizes, sharded, alike, len(group.workers))
    is_small = not state.is_large
    held: Held
    if is_small:
        read = itertools.chain(*group.call(Worker.read_own_parts, by_rank))
        pairs = zip(itertools.chain(*by_rank), read, strict=True)
        held = {part: (MemoryPiece(data), 0) for part, data in pairs}
    else:
        held = group.hold(list(map(parcels, by_rank)), safety)
    by_key: dict[str, list[tuple[Piece, int]]] = {key: [] for key in wanted}
    for part in sorted(held, key=lambda part: part.start):
        by_key[part.key].append(held[part])
    found: dict[str, StateValue] = {}
    for key, own in by_key.items():
        pieces = tuple(piece for piece, _ in own)
        checksum = sum(each for _, each in own)
        value = dataclasses.replace(wanted[key], pieces=pieces, checksum=checksum % 2**64)
        found[key] = np.asarray(value) if is_small else value
    return state.with_values(found)


def within_reach(group: WorkerGroup, values: Mapping[str, StateValue]) -> dict[str, StateValue]:
    """Workers read a checkpoint's files themselves. If one can't, this process reads them."""
    stored = {
        key: value
        for key, value in values.items()
        if isinstance(value, LazyArray) and any(isinstance(p, FilePiece) for p in value.pieces)
    }
    first = next((value.pieces[0] for value in stored.values()), None)
    if not isinstance(first, FilePiece) or all(group.call(Worker.reaches, first)):
        return dict(values)
    logger.info("not all workers can reach %s, so the driver relays it", first.folder)
    return {**values, **relayed(group, stored)}


def relayed(group: WorkerGroup, values: Mapping[str, StateValue]) -> dict[str, StateValue]:
    """Spreads their pieces over the workers' nodes, so that each worker can take those that it needs."""
    ranks = itertools.cycle(range(len(group.workers)))
    found = dict[str, StateValue]()
    for key, value in values.items():
        sent = (group.relay(piece, next(ranks)) for piece in arrays.pieces_of(value))
        found[key] = LazyArray(value.dtype, value.shape, tuple(itertools.chain(*sent)))
    return found


def delivered(group: WorkerGroup, state: State) -> State:
    return state.with_values(within_reach(group, state.by_key()))
