"""Decides from shapes alone whether a call is too small to gain from workers."""

from collections.abc import Mapping
from typing import Any

# Work is counted in multiplications. One process does this many in a fraction of a second, which is
# what it takes to hand a model to warm workers.
SMALL_WORK = 1e10
# What Keras spends on a batch, whatever the model.
_TRAINING_STEP_WORK = 1e8
_SCORING_STEP_WORK = 1e7
# A row counts for no more than this, since a few rows aren't worth sending a large model.
_MOST_ROW_WORK = 1e8
_UNBUILT_ROW_WORK = 1e7
# The backward pass takes twice the work of the forward one.
_TRAINING_PASSES = 3


def is_small(model: Any, method: str, arguments: Mapping[str, Any]) -> bool:
    """Returns whether a call of Keras's `method` with these arguments is too small for workers."""
    from raydist.engine.model import amounts

    is_training = method == "fit"
    steps = arguments.get("steps_per_epoch" if is_training else "steps")
    batch_size = arguments.get("batch_size")
    epochs = _count(arguments.get("epochs", 1)) - _count(arguments.get("initial_epoch", 0))
    x = arguments.get("x")
    if x is None or epochs <= 0:
        return True
    batches, rows = amounts.batches_and_rows(x, _count(batch_size), _count(steps))
    overhead = epochs * batches * (_TRAINING_STEP_WORK if is_training else _SCORING_STEP_WORK)
    passes = epochs * rows * (_TRAINING_PASSES if is_training else 1)
    # Most small calls end here, with no look at the layers.
    if overhead + passes * _MOST_ROW_WORK < SMALL_WORK:
        return True
    products = amounts.products_per_row(model)
    row_work = _UNBUILT_ROW_WORK if products is None else min(products, _MOST_ROW_WORK)
    return overhead + passes * row_work < SMALL_WORK


def _count(value: Any) -> int:
    """Returns an argument as a count, or 0 if it is none. The call itself refuses a bad one."""
    try:
        return max(int(value), 0)
    except (TypeError, ValueError, OverflowError):
        return 0
