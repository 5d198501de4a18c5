"""Handles resuming in mid-epoch when the input gives other rows than it did before."""

import dataclasses
from collections.abc import Callable

from raydist.data.order import Cursor

_FIX = (
    "Unless you have edited it, it draws in a way that can't be repeated. To spare the lost steps, "
    "call keras.utils.set_random_seed at the top of the script, sort what comes from a set, and "
    "give each Python generator a seeded default_rng of its own"
)
_STREAM_FIX = (
    "For it to go on where it stopped, give the source as a function of epoch and seed and draw "
    "only from those, or move what is random into transform, which has an rng"
)


def going_back_warning(saved: Cursor) -> str:
    """Returns the warning that says why a job goes back to its epoch's start."""
    is_dataset = saved.order.is_stream or saved.order.rows
    fix = "Give the Dataset's shuffles a seed" if saved.order.rows else _STREAM_FIX
    return (
        f"the input gives other rows than before, so epoch {saved.epoch + 1} can't go on with those "
        f"that it had left, and its steps are taken anew. {fix if is_dataset else _FIX}"
    )


def go_on_anyway(
    seek: Callable[[Cursor], bool], cursor: Cursor, start: Cursor, *, is_same: bool
) -> str:
    """Seeks to a place for a job that can't go back, and returns the warning for the user.

    If the input `is_same`, the job tries to go on after as many batches as it had done. Otherwise
    the epoch starts again, as it always does for a stream, which has no order to count in.
    """
    epoch = cursor.epoch + 1
    is_stream = cursor.order.is_stream
    if is_same and not is_stream and seek(dataclasses.replace(cursor, fingerprint=0)):
        return (
            f"the input gives other batches than before, so the rest of epoch {epoch} is not the "
            f"rows that it had left. {_FIX}"
        )
    seek(dataclasses.replace(start, epoch=cursor.epoch))
    return (
        f"the input gives other rows than before, so epoch {epoch} starts again from its first "
        f"row. {_STREAM_FIX if is_stream else _FIX}"
    )
