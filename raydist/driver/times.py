"""Counts where a job's time goes, and advises on what to change if that is not computing."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

KINDS = ("input", "compute", "communication", "hooks", "checkpoints", "evaluation", "start")

_ADVICE = {
    "input": "waiting for input: add CPUs to the cluster, make the transform cheaper, or use Parquet",
    "communication": (
        "summing gradients: use a larger batch_size or fewer workers, or across hosts "
        'Config(gradient_dtype="bfloat16"), or "float16" on GPUs'
    ),
    "hooks": "hooks: call them less often, with every_steps or every_secs",
    "checkpoints": "saving: save less often, or to a faster store",
    "evaluation": "evaluating: do it less often, or on fewer batches with eval_steps",
}
# A shorter job says little about a long one.
_ADVICE_SECS = 30.0


class Times:
    """Counts a job's seconds by kind. A second counts once, for the innermost `spending` block."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds = dict.fromkeys(KINDS, 0.0)
        self._kind = "start"
        self._since = clock()
        self._has_advised = False

    @contextlib.contextmanager
    def spending(self, kind: str) -> Iterator[None]:
        """Counts the block's time as `kind`."""
        outer = self._switch(kind)
        try:
            yield
        finally:
            self._switch(outer)

    def move(self, kind: str, seconds: float) -> None:
        """Moves seconds from the current kind to `kind`, as when workers report a wait."""
        self._switch(self._kind)
        seconds = min(seconds, self._seconds[self._kind])
        self._seconds[self._kind] -= seconds
        self._seconds[kind] += seconds

    def seconds(self) -> dict[str, float]:
        """Returns the seconds so far, by kind."""
        self._switch(self._kind)
        return dict(self._seconds)

    def new_advice(self) -> str | None:
        """Returns the advice on speed the first time that there is any, and otherwise `None`."""
        line = None if self._has_advised else advice(self.seconds())
        self._has_advised |= bool(line)
        return line

    def _switch(self, kind: str) -> str:
        """Starts counting for `kind`, and returns the kind that was counted until now."""
        now = self._clock()
        before = self._kind
        self._seconds[before] += now - self._since
        self._kind = kind
        self._since = now
        return before


def advice(seconds: Mapping[str, float]) -> str | None:
    """Returns a line of advice if something takes longer than computing does, or else `None`."""
    steady = {kind: each for kind, each in seconds.items() if kind != "start"}
    kind = max(steady, key=steady.__getitem__)
    total = sum(steady.values())
    if kind == "compute" or total < _ADVICE_SECS:
        return None
    return f"{steady[kind] / total:.0%} of the time goes into {_ADVICE[kind]}"
