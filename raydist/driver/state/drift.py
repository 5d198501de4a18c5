"""Notices replicas whose variables are no longer the same."""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from raydist.checkpoint.state import Array, Checksums
from raydist.cluster.group import WorkerGroup
from raydist.errors import WorkerLostError
from raydist.util import checks
from raydist.worker.worker import Worker

# Different processors round differently, and a GPU adds up sparse updates in no fixed order.
_ROUNDING = 1e-5


def _differing(by_worker: Sequence[Checksums]) -> list[str]:
    """Returns the keys of the variables whose checksums aren't the same on all replicas."""
    return [key for key in by_worker[0] if len({c for each in by_worker for c in each[key]}) > 1]


def check(
    group: WorkerGroup,
    checksums: Sequence[tuple[Checksums, Checksums]],
    warn: Callable[[str], None],
) -> None:
    """Raises `WorkerLostError` if replicas have drifted apart by more than rounding.

    After a smaller difference, all take the chief's value. Each worker gives two sets of
    `checksums`: for the variables that training keeps in sync, and for the rest, which only get a
    warning.
    """
    by_worker, unsynced = zip(*checksums, strict=True)
    for key in _differing(by_worker):
        copies = [(rank, each) for rank, own in enumerate(by_worker) for each in own[key]]
        majority = collections.Counter(each for _, each in copies).most_common(1)[0][0]
        outliers = sorted({rank for rank, each in copies if each != majority})
        ranks = sorted({0, next(rank for rank, each in copies if each == majority), *outliers})
        values = [each[key].values for each in group.call_on(ranks, Worker.state_dict, [key])]
        chiefs = values[0][0]
        gap = max(_relative_gap(chiefs, copy) for own in values for copy in own)
        worker = group.workers[outliers[0]]
        name = key.partition(":")[2]
        # Of two, nothing tells which is right.
        rest = "worker 0" if len(group.workers) == 2 and worker.rank else "the other replicas"
        more = f", as do workers {checks.listed(outliers[1:])}" if outliers[1:] else ""
        text = f"{worker.label} holds another value of {name!r} than {rest}{more}"
        if gap > max(_ROUNDING, 2**-7 if chiefs.dtype.itemsize == 2 else 0):
            raise WorkerLostError(
                f"{text}, by {gap:.2g} of its size. That state is not saved. Check the device, and "
                "that no hook or step assigns to the variable on some replicas only.",
                worker.rank,
            )
        warn(f"{text}, by no more than rounding. All replicas go on with the chief's")
        group.call(Worker.load_state_dict, {key: chiefs})
    for key in _differing(unsynced):
        warn(
            f"replicas hold different values of {key.partition(':')[2]!r}, and the first one's "
            "is saved. Each writes to it from its own rows: give it an aggregation, "
            "'mean', 'sum' or 'only_first_replica'"
        )


def _relative_gap(one: Array, other: Array) -> float:
    """Returns the largest difference, as a share of the largest value."""
    one = one.astype(np.float64)
    other = other.astype(np.float64)
    is_same = (one == other) | (np.isnan(one) & np.isnan(other))
    with np.errstate(all="ignore"):
        gap = np.abs(one - other)[~is_same].max(initial=0) / (np.nanmax(np.abs(one)) or 1e-30)
    return float(np.nan_to_num(gap, nan=np.inf, posinf=np.inf))
