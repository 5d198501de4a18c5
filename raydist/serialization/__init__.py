"""Sends users' code, and the settings that it reads, to processes that may share no disk with this."""

import contextlib
import hashlib
import io
import os
import pickle
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raydist.errors import ConfigError
from raydist.serialization import environment, frameworks, modules, pickling, selection, settings
from raydist.serialization.modules import module_times as module_times
from raydist.serialization.reach import FLAGS, Reach
from raydist.serialization.settings import forget as forget
from raydist.util import checks

_IMPORTED_AS = uuid.uuid4().hex


@dataclass(frozen=True)
class Serialized:
    """Users' pickled code. Opening it may import TensorFlow or fail, which Ray must not be doing.

    Attributes:
        what: What errors call it.
        sender: Names the process that serialized it, which has all of the following already.
        modules: The file of each module that is not installed, for a process that can't import it.
        sources: By file. AutoGraph and tracebacks need them, and a notebook's are in no file.
        settings: What the code reads in the user's modules, with absl's flags.
        folders: The sender's home and working folders, which paths in settings may start with.
    """

    pickled: bytes
    what: str
    sender: str
    modules: dict[str, str]
    sources: dict[str, str]
    environment: environment.Environment
    frameworks: frameworks.Frameworks
    settings: list[settings.Setting]
    folders: list[str]

    def open(self) -> Any:
        with self._naming_secrets():
            self.apply()
            return pickle.loads(self.pickled)

    def apply(self) -> None:
        """Gives this process the modules and the settings that the code needs."""
        if self.sender == _this_process():
            return
        modules.provide(self.modules, self.sources)
        self.environment.apply(self.sender, self.what)
        self.frameworks.apply()
        if any(each.place.is_inside(FLAGS) for each in self.settings):
            FLAGS.get().mark_as_parsed()
        settings.apply(self.settings, self.modules, self.folders, self.what)

    @contextlib.contextmanager
    def _naming_secrets(self) -> Iterator[None]:
        """A module's `os.environ[NAME]` fails as it is imported, if the variable was not sent."""
        try:
            yield
        except KeyError as error:
            if names := [name for name in self.environment.withheld if error.args == (name,)]:
                raise environment.lacking(names, self.what) from error
            raise


def serialize(
    value: object, what: str, reduce: Callable[[object], Any] | None = None
) -> Serialized:
    """Pickles a value with all that it reads.

    `reduce` is asked first how to pickle each object, and answers for TensorFlow's variables.
    """
    reach = Reach()
    try:
        pickling.dump(value, stream := io.BytesIO(), reach.meet, reduce)
    except ConfigError:
        raise
    except Exception as error:
        culprits = "" if reduce else _culprits(value)
        raise ConfigError(
            f"{what} can't be sent to workers{culprits}: {error}. Create such objects "
            "inside the function, and pass plain data in params."
        ) from error
    return _with_settings(stream.getvalue(), what or "The model", reach, with_variables=not reduce)


def _with_settings(pickled: bytes, what: str, reach: Reach, *, with_variables: bool) -> Serialized:
    reach.follow(pickled)
    chosen = selection.select(reach, with_variables=with_variables)
    known = reach.modules | reach.unimported
    local = {name: file for name, file in known.items() if not modules.is_installed(file)}
    return Serialized(
        pickled,
        what,
        _this_process(),
        local,
        {file: modules.source_of(file) for file in {*local.values(), *reach.files}},
        environment.capture(reach.words, reach.at_import, pickled),
        frameworks.capture(reach.packages),
        chosen,
        settings.own_folders(),
    )


class SettingsOf:
    """The settings of code that Ray sends itself. A process takes them on by unpickling this."""

    def __init__(self, code: object, what: str) -> None:
        reach = Reach()
        reach.copy_of(code)
        self._serialized = _with_settings(pickle.dumps(None), what, reach, with_variables=True)

    def __reduce__(self) -> tuple[object, ...]:
        return Serialized.open, (self._serialized,)

    def __deepcopy__(self, _: object) -> "SettingsOf":
        return self


def checksum(value: object) -> bytes:
    """A checksum of a value and of all that it reads, which need not be fit to be sent."""
    reach = Reach()
    copy = reach.copy_of(value)
    reach.follow(pickled := copy.pickled or b"")
    variables = environment.capture(reach.words, reach.at_import, pickled)
    found = sorted((str(place), each.copy.checksum) for place, each in reach.found.items())
    parts = copy.checksum, found, variables, frameworks.capture(reach.packages)
    return hashlib.sha256(repr(parts).encode()).digest()


class Pinned:
    """A user's function, which every process gets with the settings of its first sending in a call.

    So a worker that replaces another computes what that one did.
    """

    def __init__(self, fn: Callable[..., Any], what: str) -> None:
        self.fn = fn
        self._what = what
        self._serialized: Serialized | None = None
        self._checksum: bytes | None = None

    def __call__(self) -> Any:
        return self.fn()

    def __reduce__(self) -> tuple[object, ...]:
        return Serialized.open, (self.serialized(),)

    def serialized(self) -> Serialized:
        self._serialized = self._serialized or serialize(self.fn, self._what)
        return self._serialized

    def pause(self, *, watch: bool = True) -> None:
        """Ends a call of a Trainer. With `watch`, it notes how the settings stand for `has_changed`."""
        self._checksum = checksum(self.fn) if watch else None
        self._serialized = None

    def has_changed(self) -> bool:
        """Whether the script has changed something that the function reads, since `pause`."""
        before = self._checksum
        self._checksum = None
        return before is not None and before != checksum(self.fn)


def _this_process() -> str:
    return f"{_IMPORTED_AS}-{os.getpid()}"


def _culprits(value: object) -> str:
    from ray.util import inspect_serializability

    found = inspect_serializability(value, depth=6, print_file=io.StringIO())[1]
    culprits = sorted(str(failure.path[-1]) for failure in found if failure.path)
    return f", because of {checks.listed(culprits)}" if found else ""
