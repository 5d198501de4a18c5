"""Puts the replicas' rows of the tensors that steps have returned back in order."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from raydist.messages import Array, ReturnedRows

ByReplica = Sequence[Mapping[Hashable, ReturnedRows]]


def by_step(returned: ByReplica, steps: int) -> list[dict[Hashable, Array]]:
    """Returns each step's tensors by name."""
    found: list[dict[Hashable, Array]] = [{} for _ in range(steps)]
    for name in returned[0]:
        parts = zip(*(_split(replica[name]) for replica in returned), strict=True)
        for tensors, of_replicas in zip(found, parts, strict=True):
            # The other axes of a part with no rows may come from a dummy row.
            tensors[name] = np.concatenate([x for x in of_replicas if len(x)] or of_replicas[:1])
    return found


def in_stretches(returned: ByReplica, steps: int) -> list[dict[Hashable, Array]]:
    """Returns all steps' tensors joined as one, or step by step if their rows differ in shape."""
    joined = {}
    for name in returned[0]:
        shapes = np.stack([replica[name].shapes for replica in returned], axis=1)
        inner = shapes[0, 0, 1:]
        if (shapes[..., 1:] != inner).any():
            return by_step(returned, steps)
        counts = shapes[..., 0]
        owners = np.repeat(np.tile(np.arange(len(returned)), steps), counts.ravel())
        rows = np.empty((len(owners), *inner), returned[0][name].values.dtype)
        for at, replica in enumerate(returned):
            rows[owners == at] = replica[name].values.reshape(counts[:, at].sum(), *inner)
        joined[name] = rows
    return [joined]


def _split(rows: ReturnedRows) -> list[Array]:
    shapes = rows.shapes.tolist()
    if len(shapes) == 1:
        return [rows.values.reshape(shapes[0])]
    parts = np.split(rows.values, np.cumsum(rows.shapes.prod(axis=1))[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
