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
from raydist.serialization.dependencies import FLAGS, DependencySearch
from raydist.serialization.modules import module_times as module_times
from raydist.serialization.settings import forget_applied_settings as forget_applied_settings
from raydist.util import checks

_IMPORT_ID = uuid.uuid4().hex


@dataclass(frozen=True)
class Serialized:
    """Holds a user's pickled code, with all that another process needs to run it.

    The code stays bytes until `open` is called. Unpickling it may import TensorFlow or fail, which
    must not happen while Ray deserializes a call's arguments.

    Attributes:
        what: The code's name in error messages.
        sender: Identifies the process that serialized it, which has the modules and settings
            already.
        modules: The file of each module that is not installed, for a process that can't import it.
        sources: The source of each file. AutoGraph and tracebacks need it, and a notebook's is not
            on disk.
        settings: The values that the code reads in the user's modules, and absl's flags.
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
        """Applies the modules and the settings to this process, and returns the unpickled value."""
        with self._explaining_missing_secrets():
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
    def _explaining_missing_secrets(self) -> Iterator[None]:
        """Explains the `KeyError` of an `os.environ[NAME]` whose credential was not sent."""
        try:
            yield
        except KeyError as error:
            if names := [name for name in self.environment.withheld if error.args == (name,)]:
                raise environment.lacking(names, self.what) from error
            raise


def serialize(
    value: object, what: str, reduce: Callable[[object], Any] | None = None
) -> Serialized:
    """Pickles a value, together with the modules and the settings that its code reads.

    `what` names the value in errors. `reduce` is asked first how to pickle each object, and takes
    care of TensorFlow's variables.
    """
    search = DependencySearch()
    stream = io.BytesIO()
    try:
        pickling.dump(value, stream, search.enqueue, reduce or frameworks.adapted_layer_reducer())
    except ConfigError:
        raise
    except Exception as error:
        culprits = "" if reduce else _unpicklable_parts(value)
        raise ConfigError(
            f"{what} can't be sent to workers{culprits}: {error}. Create such objects "
            "inside the function, and pass plain data in params."
        ) from error
    return _with_settings(stream.getvalue(), what or "The model", search, with_variables=not reduce)


def _with_settings(
    pickled: bytes, what: str, search: DependencySearch, *, with_variables: bool
) -> Serialized:
    """Completes the search for what pickled code reads, and packs the code with the results."""
    search.follow(pickled)
    chosen = selection.select(search, with_variables=with_variables)
    known = search.modules | search.unimported
    local = {name: file for name, file in known.items() if not modules.is_installed(file)}
    return Serialized(
        pickled,
        what,
        _this_process(),
        local,
        {file: modules.source_of(file) for file in {*local.values(), *search.files}},
        environment.capture(search.words, search.at_import, pickled),
        frameworks.capture(search.packages),
        chosen,
        settings.own_folders(),
    )


class SettingsOf:
    """Carries the settings of code that Ray sends itself. Unpickling it applies them."""

    def __init__(self, code: object, what: str) -> None:
        search = DependencySearch()
        search.try_pickle(code)
        self._serialized = _with_settings(pickle.dumps(None), what, search, with_variables=True)

    def __reduce__(self) -> tuple[object, ...]:
        return Serialized.open, (self._serialized,)

    def __deepcopy__(self, _: object) -> "SettingsOf":
        return self


def checksum(value: object) -> bytes:
    """Returns a checksum of a value and of all that it reads, even if that can't be sent."""
    search = DependencySearch()
    result = search.try_pickle(value)
    pickled = result.pickled or b""
    search.follow(pickled)
    variables = environment.capture(search.words, search.at_import, pickled)
    found = sorted((str(place), each.result.checksum) for place, each in search.found.items())
    parts = result.checksum, found, variables, frameworks.capture(search.packages)
    return hashlib.sha256(repr(parts).encode()).digest()


class PinnedFunction:
    """Wraps a user's function, and serializes it only once in each call of a Trainer.

    So every process gets the same settings, and a worker that replaces another computes what that
    one did.
    """

    def __init__(self, fn: Callable[..., Any], what: str) -> None:
        self.fn = fn
        self._what = what
        self._serialized: Serialized | None = None
        self._checksum: bytes | None = None

    def __call__(self, *args: Any) -> Any:
        return self.fn(*args)

    def __reduce__(self) -> tuple[object, ...]:
        return Serialized.open, (self.serialized(),)

    def serialized(self) -> Serialized:
        """Returns the serialized function, which is cached until `pause`."""
        self._serialized = self._serialized or serialize(self.fn, self._what)
        return self._serialized

    def pause(self, *, watch: bool = True) -> None:
        """Drops the cached form, at the end of a Trainer's call.

        With `watch`, it takes a checksum of the settings, for `has_changed` to compare.
        """
        self._checksum = checksum(self.fn) if watch else None
        self._serialized = None

    def has_changed(self) -> bool:
        """Returns whether the script has changed anything that the function reads, since `pause`.

        It answers once: further calls return false until the next `pause`.
        """
        before = self._checksum
        self._checksum = None
        return before is not None and before != checksum(self.fn)


def _this_process() -> str:
    return f"{_IMPORT_ID}-{os.getpid()}"


def _unpicklable_parts(value: object) -> str:
    """Returns a phrase for an error, which names the objects in `value` that can't be pickled."""
    from ray.util import inspect_serializability

    found = inspect_serializability(value, depth=6, print_file=io.StringIO())[1]
    culprits = sorted(str(failure.path[-1]) for failure in found if failure.path)
    return f", because of {checks.listed(culprits)}" if found else ""
