"""What a custom step calls."""

from collections.abc import Iterable
from typing import Any


def apply_gradients(optimizer: Any, grads: Iterable[Any], variables: Iterable[Any]) -> None:
    """Sums `grads` over all replicas, and only then clips, checks and applies them.

    Call it in a `train_step`, with the gradients of this replica's term of the loss.
    """
    from raydist.engine.step import calls

    calls.apply_gradients(optimizer, list(grads), list(variables))


def gather(tensor: Any) -> Any:
    """All replicas' rows of `tensor`, in the order of the global batch. It has a gradient.

    Call it in a step, a layer or a loss, in the same order on all replicas. In one process, and in
    `predict` or an export, it returns `tensor`.
    """
    from raydist.engine.step import calls

    return calls.gather(tensor)
