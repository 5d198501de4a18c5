"""Records the data and the settings that a job was trained with, and compares such records."""

import dataclasses
from collections.abc import Mapping, Sequence

from raydist.recipe.rows import Checksum

Settings = dict[str, str]
"""Maps names that users can read, such as `optimizer.beta_1`, to values as text.

A value that is too long or too private to show is a digest, which starts with "#". One that depends
on a library's version ends with "@" and that version.
"""

TRAINING = ""
"""The key of the training data in `Phase.data`. Validation data goes by the prefix of its scores."""
KERAS_VERSION = "Keras's version"
METRICS = "the choice of metrics"


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Identifies one input, so that a later run can tell whether it has changed.

    Attributes:
        settings: The input's options, or the stages of its pipeline.
        rows: The number of rows, or 0 if that is not known.
        checksum: The checksum of the rows that the job has read.
        stamp: A digest of its files' names, sizes and times, or of the function that makes its
            rows.
        is_shuffled: Whether training shuffles the rows, so that their stored order hardly matters.
        unknown: Says which part of the input can't be compared, if any.
    """

    settings: Settings = dataclasses.field(default_factory=dict)
    rows: int = 0
    checksum: Checksum = dataclasses.field(default_factory=Checksum)
    stamp: str = ""
    is_shuffled: bool = False
    unknown: str | None = None

    @property
    def is_complete(self) -> bool:
        """Returns whether the checksum covers every row."""
        return not self.checksum.missing(0, self.rows)

    def changed_rows(self, old: "Fingerprint", *, in_any_order: bool = False) -> str | None:
        """Returns a phrase on how the rows differ from those of `old`, or `None` if not known to.

        Both checksums must cover the same ranges.
        """
        if not (self.rows and old.rows):
            return None
        if self.rows != old.rows:
            return f"had {old.rows} rows and now has {self.rows}"
        if self.checksum.unordered != old.checksum.unordered:
            return "has other values"
        is_moved = self.checksum.ordered != old.checksum.ordered
        return "has its rows in another order" if is_moved and not in_any_order else None


@dataclasses.dataclass(frozen=True)
class Phase:
    """A phase is a stretch of a job in which neither the data nor any setting changed.

    A script may call `train` several times, with other data in each. When it is run again, each call
    is compared with its own phase.

    Attributes:
        step: The steps done before it.
        epoch: The epochs done before it.
        edits: The settings of the model, its loss and its optimizer that differ from those of the
            phase before. One that is gone is `None`.
        data: Its training and validation data.
    """

    step: int
    epoch: int
    edits: dict[str, str | None]
    data: dict[str, Fingerprint]


def settings_after(phases: Sequence[Phase]) -> Settings:
    """Returns all settings of the last of these phases, which must begin with the job's first."""
    merged = {name: value for phase in phases for name, value in phase.edits.items()}
    return {name: value for name, value in merged.items() if value is not None}


def edits_between(old: Settings, new: Settings) -> dict[str, str | None]:
    """Returns the new value of each setting that differs, with `None` for one that is gone."""
    return {name: new.get(name) for name in {**new, **old} if old.get(name) != new.get(name)}


def up_to(phases: Sequence[Phase], step: int | None, epoch: int | None) -> Sequence[Phase]:
    """Returns the phases that a job went through before it reached either limit."""
    return [
        phase
        for phase in phases
        if (step is None or phase.step < step) and (epoch is None or phase.epoch < epoch)
    ]


def changes(old: Settings, new: Settings) -> Mapping[str, str]:
    """Returns a phrase for each setting that is known to differ, by the setting's name."""
    is_other_keras = len({old.get(KERAS_VERSION), new.get(KERAS_VERSION)} - {None}) > 1
    found = {}
    for name, now in edits_between(old, new).items():
        before = old.get(name)
        if name == KERAS_VERSION:
            continue
        if before is None or now is None:
            # Another version of Keras has other arguments.
            if not is_other_keras:
                found[name] = _phrase(name, before, now)
        elif _version(before) == _version(now):
            found[name] = _phrase(name, before, now)
    return found


def of_other_versions(old: Settings, new: Settings) -> list[str]:
    """Returns the settings that can't be compared, since a library's version has changed."""
    return [name for name in new if name in old and _version(old[name]) != _version(new[name])]


def _version(value: str) -> str:
    """Returns the library's version that a digest depends on, or ""."""
    return value.partition("@")[2] if value.startswith("#") else ""


def _phrase(name: str, before: str | None, now: str | None) -> str:
    """Says how one setting has changed. It shows the values unless either is a digest."""
    if any(value and value.startswith("#") for value in (before, now)):
        if before is None:
            return f"{name} is new"
        return f"{name} is gone" if now is None else f"{name} has changed"
    return f"{name} was {before or 'the default'} and is now {now or 'the default'}"
