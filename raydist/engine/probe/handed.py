"""Compares what a whole batch and its parts hand to losses, metrics and gathers.

A part is answered from the whole, so a fault before a gather would not show in what follows it.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from raydist.engine.comm.peers import can_gather
from raydist.engine.model import activations
from raydist.engine.probe.trial import Fed, Trial
from raydist.engine.types import Array, Nest
from raydist.messages import CallSite


def whole_calls(whole: Trial, parts: Sequence[Trial]) -> frozenset[CallSite]:
    """Those that get the same in a part as in the whole: rows that were gathered, or no rows."""

    def is_same(fed: Fed, other: Fed | None) -> bool:
        ours, theirs = _arrays(fed.arguments), _arrays(other.arguments if other else ())
        return 0 < len(ours) == len(theirs) and all(
            one.size and one.shape == two.shape and np.allclose(one, two, 1e-3)
            for one, two in zip(ours, theirs, strict=True)
        )

    others = [{fed.site: fed for fed in (*part.losses, *part.metrics)} for part in parts]
    return frozenset(
        fed.site
        for fed in (*whole.losses, *whole.metrics)
        if all(is_same(fed, each.get(fed.site)) for each in others)
    )


def first_gap(whole: Trial, parts: Sequence[Trial], tolerance: float) -> tuple[str, float] | None:
    """The first taker whose parts are not the rows of its whole, and by how much."""
    calls = [trial.peers.handed for trial in (whole, *parts)]
    for handed in zip(*calls, strict=True) if len(set(map(len, calls))) == 1 else ():
        taker = handed[0][0]
        for wanted, *pieces in zip(*(_arrays(values) for _, values in handed), strict=False):
            if _pairs_rows(wanted, pieces, [part.share for part in parts]):
                return taker, math.inf
            if wanted.dtype.kind in "biu":  # Rounding may tip an argmax.
                continue
            first, *rest = ({taker: [activations.sample(each)]} for each in (wanted, *pieces))
            if found := activations.first_gap(first, rest, whole.part.rows, tolerance):
                return found
    return None


def _pairs_rows(wanted: Array, pieces: Sequence[Array], shares: Sequence[float]) -> bool:
    """Whether two of its axes grow with the rows, as those of a matrix of similarities do."""
    growing = [
        np.isclose(piece.shape, np.multiply(wanted.shape, share))
        for piece, share in zip(pieces, shares, strict=True)
        if piece.ndim == wanted.ndim and wanted.size
    ]
    return bool(growing) and np.all(growing, axis=0).sum() > 1


def _arrays(values: Nest) -> list[Array]:
    leaves = filter(can_gather, tf.nest.flatten(values))
    return [np.asarray(x, np.float64 if x.dtype.is_floating else None) for x in leaves]
