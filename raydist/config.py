"""A job's options."""

from dataclasses import dataclass

from raydist import checks
from raydist.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Config:
    """How steps are computed.

    Attributes:
        seed: Decides the initial weights, the order of shuffled rows and all noise.
        steps_per_run: The most steps in one compiled loop. It changes speed, never results.
            `None` aims at runs of half a second.
        eager: Run steps op by op, for debugging.
        accumulate: Cut each replica's rows into this many parts, computed one after another,
            to save memory. It is still one step.
        deterministic: Make TensorFlow use deterministic kernels, for the rest of the process.
        prefetch_to_device: Copy the coming steps' rows to each replica's device ahead of time.
            Without it they stay in host memory until their step.
    """

    seed: int = 0
    steps_per_run: int | None = None
    eager: bool = False
    accumulate: int = 1
    deterministic: bool = False
    prefetch_to_device: bool = True

    def __post_init__(self) -> None:
        for name, least in (("seed", 0), ("accumulate", 1)):
            object.__setattr__(self, name, checks.whole(name, getattr(self, name), least=least))
        if self.seed >= 2**32:
            raise ConfigError(f"seed must be below 2**32; got {self.seed}.")
        steps = checks.optional_whole("steps_per_run", self.steps_per_run)
        object.__setattr__(self, "steps_per_run", steps)
        for name in ("eager", "deterministic", "prefetch_to_device"):
            checks.flag(name, getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """When checkpoints are written, and which are kept. One is also written when `train` ends.

    Attributes:
        every_steps: Save at each multiple of this step.
        every_secs: Save when this long has passed. Every 10 minutes if neither is set.
        keep: How many of the newest checkpoints stay.
        keep_every_steps: Also save at each multiple of this step, and keep those for good.
    """

    every_steps: int | None = None
    every_secs: float | None = None
    keep: int = 5
    keep_every_steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("every_steps", "keep_every_steps"):
            object.__setattr__(self, name, checks.optional_whole(name, getattr(self, name)))
        checks.optional_seconds("every_secs", self.every_secs)
        checks.whole("keep", self.keep)
