"""Decides which checkpoints to keep."""

from collections.abc import Iterable, Sequence

from raydist.config import Checkpoints


def expendable(steps: Sequence[int], policy: Checkpoints, pinned: Iterable[int] = ()) -> set[int]:
    """Returns those of the saved `steps` whose checkpoints may be deleted."""
    every = policy.keep_every_steps
    old = {step for step in sorted(set(steps))[: -policy.keep] if not every or step % every}
    return old - set(pinned)
