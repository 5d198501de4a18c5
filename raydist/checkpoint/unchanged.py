"""Finds the arrays that don't change from save to save, so that checkpoints can share them."""

from raydist.checkpoint import arrays
from raydist.checkpoint.state import State

# Below this, it is worth more that a checkpoint's folder is whole by itself.
_LEAST_BYTES = 16 << 10


class Unchanged:
    """Compares each save with the one before, and the first with the state that training began on.

    A wrong guess costs only room: what is stored once is found by its SHA-256.
    """

    def __init__(self, step: int, first: State) -> None:
        self._step = step
        self._checksums = _checksums(first)

    def of(self, step: int, state: State) -> set[str]:
        """Their keys."""
        now = _checksums(state)
        values = state.by_key()
        found = {key for key in now if now[key] == self._checksums.get(key)}
        if step == self._step:  # That shows nothing, so go by what can't be trained.
            weights = (key for key in values if key.startswith(("model:", "state:")))
            trainable = zip(weights, state.about.get("trainable", ()), strict=False)
            found &= {key for key, is_trainable in trainable if not is_trainable}
        self._step = step
        self._checksums = now
        return found if sum(values[key].nbytes for key in found) >= _LEAST_BYTES else set()


def _checksums(state: State) -> dict[str, int | None]:
    return {
        key: value.checksum if isinstance(value, arrays.LazyArray) else arrays.checksum(value)
        for key, value in state.by_key().items()
        if value.shape and not key.startswith(("metrics:", "replicas:"))
    }
