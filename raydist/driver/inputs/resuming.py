"""What becomes of an epoch whose input gives other rows when it is read again."""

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


def going_back(saved: Cursor) -> str:
    """Says why a job goes back to its epoch's start."""
    is_dataset = saved.order.is_stream or saved.order.rows
    fix = "Give the Dataset's shuffles a seed" if saved.order.rows else _STREAM_FIX
    return (
        f"the input gives other rows than before, so epoch {saved.epoch + 1} can't go on with those "
        f"that it had left, and its steps are taken anew. {fix if is_dataset else _FIX}"
    )


def go_on_anyway(
    seek: Callable[[Cursor], bool], cursor: Cursor, start: Cursor, *, is_same: bool
) -> str:
    """Finds a place for a job that can't go back, and returns what to tell the user of it.

    If it `is_same` input, it goes on by counting batches. A stream has no order to count in.
    """
    epoch, is_stream = cursor.epoch + 1, cursor.order.is_stream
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
