"""Gives the modules of another process the values that they have in the driver."""

import contextlib
import dataclasses
import hashlib
import importlib
import os
import pickle
import string
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from raydist.errors import ConfigError
from raydist.serialization import environment, frameworks, pickling, places
from raydist.serialization.places import MISSING, Place

# A larger value waits in Ray's object store, since a worker's own import mostly gives the same.
_MOST_INLINE_BYTES = 1 << 20

# In the driver, by place: the Ray job, the checksum and the object of its last large value.
_stored: dict[Place, tuple[object, bytes, Any]] = {}
# In a worker, by place: the checksum of the driver's last value, and whether the worker has it.
_applied: dict[Place, tuple[bytes, bool]] = {}


@dataclasses.dataclass(frozen=True)
class Setting:
    """Describes the driver's value at one place. Each subclass is a way for a worker to match it.

    Attributes:
        checksum: Changes when the driver's value does.
        is_needed: Whether the job is refused if a worker can't have the value.
    """

    place: Place
    checksum: bytes
    is_needed: bool

    @property
    def is_new(self) -> bool:
        """Returns whether this process has yet to apply the setting, or needs it and failed to."""
        checksum, is_applied = _applied.get(self.place, (None, False))
        return checksum != self.checksum or (self.is_needed and not is_applied)

    def apply(self, own: Any, context: "_ApplyContext") -> str | None:
        """Makes this process's `own` value match the driver's, or returns why it can't."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Sent(Setting):
    """Carries a pickled value, which replaces the worker's own unless the two are equal.

    Attributes:
        identity: The value's `id` in the driver. Places that share an object there share one here.
        fallback_kind: If the value can't be unpickled, the worker's own will do if it is of this
            kind.
    """

    pickled: Any
    identity: int
    fallback_kind: str | None

    def apply(self, own: Any, context: "_ApplyContext") -> str | None:
        if own is not MISSING and pickling.try_pickle(own).checksum == self.checksum:
            return None
        try:
            if self.identity not in context.loaded:
                context.loaded[self.identity] = pickle.loads(_fetched(self.pickled))
            folders = context.folders(self.place.module)
            self.place.set(_merged(context.loaded[self.identity], own, folders))
        except Exception as error:
            if (
                self.identity not in context.loaded
                and frameworks.kind_of(own) == self.fallback_kind
            ):
                return None
            return f"can't be set there: {type(error).__name__}: {error}"
        return None


@dataclasses.dataclass(frozen=True)
class Deleted(Setting):
    """Deletes the value at a place that was sent before, and that the driver no longer has."""

    def apply(self, own: Any, context: "_ApplyContext") -> None:
        self.place.delete()


@dataclasses.dataclass(frozen=True)
class Resource(Setting):
    """Stands for a value that can't be sent, such as a lock, a connection or a model.

    The worker's import must make one of the same `kind`.

    Attributes:
        kind: The value's kind, or `None` if the script has replaced the one that the import made.
        unsendable: Names what can't be sent in the value, for the error message.
        keys: The keys of a container, whose items follow as settings of their own.
    """

    kind: str | None
    unsendable: str
    keys: list[str | int] | None

    def apply(self, own: Any, context: "_ApplyContext") -> str | None:
        is_alike = frameworks.kind_of(own) == self.kind
        if is_alike and self.keys is not None:
            for key in reversed([key for _, key, _ in places.members(own) if key not in self.keys]):
                self.place.at(key, "item").delete()
        return None if is_alike else f"holds a {self.unsendable}, which can't leave its process"


@dataclasses.dataclass(frozen=True)
class Large(Setting):
    """Stands for a value that is too large to send, so the worker's import must make the same."""

    def apply(self, own: Any, context: "_ApplyContext") -> str | None:
        is_same = pickling.try_pickle(own).checksum == self.checksum
        return None if is_same else f"takes more than {pickling.MOST_BYTES >> 20} MiB"


@dataclasses.dataclass(frozen=True)
class Secret(Setting):
    """Stands for a credential that is not from the environment. The worker's import must make it."""

    def apply(self, own: Any, context: "_ApplyContext") -> str | None:
        return None if hint(own) == self.checksum else "looks like a credential"


@dataclasses.dataclass(frozen=True)
class FromEnvironment(Setting):
    """Stands for a value with credentials from the environment, for which a worker takes its own.

    Attributes:
        variables: The names of the environment variables.
        template: If the value is a string, the string with the variables' names in place of their
            values.
        kind: For any other value, the kind that the worker's import must make, as for a `Resource`.
    """

    variables: list[str]
    template: str | None
    kind: str | None

    def apply(self, own: Any, context: "_ApplyContext") -> str | None:
        missing = [name for name in self.variables if name not in os.environ]
        if missing and self.is_needed:
            raise environment.lacking(missing, str(self.place))
        if self.template and not missing:
            self.place.set(string.Template(self.template).substitute(os.environ))
        is_applied = not missing and (self.template or frameworks.kind_of(own) == self.kind)
        return None if is_applied else "holds a credential"


def hint(secret: object) -> bytes:
    """Returns a checksum that shows a change, and is too short to confirm a guess of the secret."""
    return hashlib.sha256(repr(secret).encode()).digest()[:2]


def stored(place: Place, checksum: bytes, pickled: bytes) -> Any:
    """Returns a small pickle as it is, and a large one as a reference into Ray's object store."""
    ray = sys.modules["ray"]
    if len(pickled) <= _MOST_INLINE_BYTES or not ray.is_initialized():
        return pickled
    context = ray.get_runtime_context()
    key = (context.get_job_id(), context.get_node_id()), checksum
    if _stored.get(place, ())[:2] != key:
        _stored[place] = *key, ray.put(pickled)
    return _stored[place][2]


def _fetched(pickled: Any) -> Any:
    return pickled if isinstance(pickled, bytes) else sys.modules["ray"].get(pickled)


def own_folders() -> list[str]:
    """Returns this process's home folder and working folder."""
    return [os.path.expanduser("~"), os.path.abspath(".")]


@dataclasses.dataclass
class _ApplyContext:
    """Holds what the settings share while they are applied.

    Attributes:
        files: The file of each of the sender's modules.
        senders_folders: The sender's `own_folders`.
        loaded: The values that were unpickled so far, by their `id` in the sender.
    """

    files: Mapping[str, str]
    senders_folders: Sequence[str]
    loaded: dict[int, Any] = dataclasses.field(default_factory=dict)

    def folders(self, module: str) -> list[tuple[str, str]]:
        """Returns pairs of a folder of the sender's and the folder that corresponds to it here."""
        pairs = list(zip(self.senders_folders, own_folders(), strict=True))
        theirs = self.files.get(module, "")
        ours = getattr(sys.modules[module], "__file__", "")
        while theirs != ours and os.path.basename(theirs) == os.path.basename(ours) != "":
            theirs = os.path.dirname(theirs)
            ours = os.path.dirname(ours)
        return [pair for pair in (*pairs, (theirs, ours)) if pair[0] and pair[0] != pair[1]]


def _merged(sent: Any, own: Any, folders: list[tuple[str, str]], depth: int = 4) -> Any:
    """Returns the sent value, but keeps the worker's own parts wherever they mean the same.

    Code may compare an equal part by identity, as it does a sentinel. And a path may differ only
    because the module, or the home folder, lies elsewhere on this node.
    """
    if not depth or type(sent) is not type(own) or isinstance(sent, int | float):
        return sent
    if isinstance(sent, str | os.PathLike):
        return own if any(str(sent).replace(*pair, 1) == str(own) for pair in folders) else sent
    if pickling.try_pickle(sent).checksum == pickling.try_pickle(own).checksum:
        return own
    owns = {key: value for _, key, value in places.members(own)}
    parts = [
        (kind, key, value, _merged(value, owns.get(key, MISSING), folders, depth - 1))
        for kind, key, value in places.members(sent)
    ]
    if isinstance(sent, tuple):
        return tuple.__new__(type(sent), [kept for *_, kept in parts]) if parts else sent
    for kind, key, value, kept in parts:
        if kept is not value:
            places.set_member(sent, kind, key, kept)
    return sent


def apply(
    settings: Sequence[Setting], files: Mapping[str, str], folders: Sequence[str], what: str
) -> None:
    """Applies the settings that have changed in the driver since this process last saw them.

    So what the user's code keeps in a module here, such as a cache, lasts from one task to the next.
    """
    pending = [each for each in settings if each.is_new]
    context = _ApplyContext(files, folders)
    # An import may read the settings of the modules before it, and may also change them.
    for module in dict.fromkeys(each.place.module for each in pending):
        # If the code does need a module that fails, its own import will say so.
        with contextlib.suppress(Exception):
            importlib.import_module(module)
            if not all(each.place.module in sys.modules for each in pending):
                _apply([each for each in pending if each.place.module == module], context)
    pending = [each for each in pending if each.place.module in sys.modules]
    problems = _apply(pending, context)
    if needed := [each.place for each in pending if each.is_needed and each.place in problems]:
        outer = [place for place in needed if place.parent not in needed]
        raise ConfigError(
            f"{what} reads settings that are not as an import of their modules leaves them, and "
            f"that can't be sent to workers: {'; '.join(f'{at} {problems[at]}' for at in outer)}. "
            "Make each inside the function that uses it, or at the top of its module. Read a "
            "credential from an environment variable that each node has."
        )
    # What was known of the parts of a value that has been replaced no longer holds.
    if replaced := {each.place for each in pending} & _applied.keys():
        for place in [place for place in _applied if any(map(place.is_inside, replaced))]:
            del _applied[place]
    _applied.update({each.place: (each.checksum, each.place not in problems) for each in pending})


def _apply(settings: Sequence[Setting], context: _ApplyContext) -> dict[Place, str]:
    """Applies settings, and returns the reason for each failure, by place."""
    problems = {each.place: each.apply(each.place.get(), context) for each in settings}
    return {place: problem for place, problem in problems.items() if problem}


def forget_applied_settings() -> None:
    """Makes the next `apply` set every setting again, which undoes this process's own changes."""
    _applied.clear()
