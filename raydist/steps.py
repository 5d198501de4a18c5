"""Defines the functions that a user's custom step calls."""

from collections.abc import Iterable
from typing import Any


def apply_gradients(optimizer: Any, grads: Iterable[Any], variables: Iterable[Any]) -> None:
    """Has the optimizer clip, check and apply the gradients of the whole batch's loss.

    Call it in a `train_step`. In a step that runs on each replica, it first sums the replicas'
    gradients.
    """
    from raydist.engine.step import calls

    calls.apply_gradients(optimizer, list(grads), list(variables))


def gather(tensor: Any) -> Any:
    """Returns all replicas' rows of `tensor`, in the order of the global batch. It has a gradient.

    Only a step that runs on each replica needs it, and all replicas must call it in the same order.
    Any other step has the whole batch already, so there it returns `tensor`.
    """
    from raydist.engine.step import calls

    return calls.gather(tensor)
