"""Describes the user's code, and the values that this code names, as settings.

Only what the code names counts. So a script may change a comment, add a method that nothing calls,
or be given another `args.epochs`, and its model is still the same.
"""

import contextlib
import enum
import functools
import gc
import inspect
import os
import re
import sys
import types
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from raydist.recipe import bytecode, rows
from raydist.recipe.phases import Settings

_LIBRARIES = ("tensorflow", "keras", "numpy", "raydist")
# The methods that are called although the user's code doesn't name them.
_ENTRY_POINTS = ("__call__", "call", "build", "train_step", "compute_loss", "update_step")
# Where a file lies says nothing about what it holds, and changes when a project is copied.
_LOCATION = re.compile(r"\S*/\S*")
# These may differ each time that one script is run, or their effects are described elsewhere.
_NO_SETTING = re.compile(
    r"(?i)name|seed|built|__(name|file|init)__|run_?(id|name)|(.*_|log)?(dir|path|folder)"
)
_ATOMS = (bool, int, float, complex, str, bytes, types.NoneType, np.generic, range, slice)
# The longest text that a setting shows, and the largest mapping that is described key by key.
_MOST_SHOWN = 40
# A longer list is described by one digest.
_MOST_LISTED = 1000


def is_users(module: types.ModuleType | None) -> bool:
    """Returns whether a module is the user's own, and not an installed library."""
    if module is None:
        return True
    package = module.__name__.partition(".")[0]
    file = vars(module).get("__file__") or ""
    is_library = package in _LIBRARIES or package in sys.stdlib_module_names or "-packages" in file
    return package == "__main__" or not is_library


def is_users_code(code: type | types.FunctionType) -> bool:
    """Returns whether a class or a function is defined in one of the user's own modules."""
    return is_users(sys.modules.get(code.__module__ or ""))


def digest(value: object, version: str = "") -> str:
    """Returns a short hash of a plain value as a setting, with any `version` that it depends on."""
    return f"#{zlib.crc32(ascii(value).encode()):08x}" + (f"@{version}" if version else "")


def shown(value: object) -> str:
    """Returns a plain value's text as a setting, or its digest if the text is long or ambiguous."""
    text = str(value)
    return text if 0 < len(text) <= _MOST_SHOWN and not text.startswith("#") else digest(value)


class Describer:
    """Describes objects as settings, by walking to every value that their code names.

    Subclasses add knowledge of a library's objects.
    """

    def __init__(self) -> None:
        self._uses = bytecode.Uses(set(_ENTRY_POINTS))
        self._digests: dict[int, tuple[object, str]] = {}

    def describe(self, roots: Mapping[str, object]) -> Settings:
        """Returns the settings of `roots`, whose keys begin the settings' names.

        Code that is found late may name more of an object that was visited, so the walk repeats
        until no name is new.
        """
        while True:
            known_names = len(self._uses)
            self.settings: Settings = {}
            self._seen: dict[int, tuple[str, object]] = {}
            for path, value in roots.items():
                self.add(path, value, is_argument=True)
            if len(self._uses) == known_names:
                return self.settings

    def add_digest(self, path: str, value: object, compute: Callable[[], object]) -> None:
        """Describes a large value by a digest of what `compute` gives, which is called only once."""
        if id(value) not in self._digests:
            self._digests[id(value)] = value, digest(compute())
        self.settings[path] = self._digests[id(value)][1]

    def add(self, path: str, value: Any, *, is_argument: bool = False) -> None:
        """Describes one value under the name `path`.

        `is_argument` marks a root or an argument of a library's object. All its items count,
        whether or not the user's code names them, and its strings are shown and not hashed.
        """
        if isinstance(value, enum.Enum):
            value = value.name
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            value = dict(zip(getattr(value, "_fields", ()), value, strict=True))
        if _is_plain(value):
            self._add_plain(path, value, is_argument)
        elif isinstance(value, np.ndarray) or _is_pandas(value):
            self.add_digest(path, value, lambda: rows.digest(np.asarray(value)))
        elif id(value) not in self._seen:
            self._seen[id(value)] = path, value
            # Users' objects can do anything as they are read, and none of that may stop a job.
            with contextlib.suppress(Exception):
                self.add_object(path, value, is_argument)
        elif not (inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)):
            self.settings[path] = f"the same as {self._seen[id(value)][0]}"
        else:
            self.settings[path] = _name_of(value)

    def add_object(self, path: str, value: Any, is_argument: bool) -> None:
        """Describes a value that is not plain, on the first visit. Subclasses extend this."""
        if isinstance(value, Mapping):
            self._add_mapping(path, value, is_argument)
        elif isinstance(value, list | tuple) and len(value) > _MOST_LISTED:
            parts = (type(self)().describe({"": item}) for item in value)
            self.add_digest(path, value, lambda: list(parts))
        elif isinstance(value, list | tuple):
            for at, item in enumerate(value):
                self.add(f"{path}[{at}]", item, is_argument=is_argument)
        elif isinstance(value, functools.partial):
            for name in ("func", "args", "keywords"):
                self.add(f"{path}.{name}", getattr(value, name))
        elif isinstance(value, types.MethodType):
            self.add(path, value.__func__)
            self.add(f"{path}.self", value.__self__)
        elif isinstance(value, property | functools.cached_property):
            self.add(path, value.fget if isinstance(value, property) else value.func)
        elif isinstance(value, types.ModuleType):
            self._add_named(
                path, vars(value) if is_users(value) else {}, self._uses.written_variables
            )
        elif isinstance(value, type):
            self.settings[path] = value.__name__
            self._add_named(path, _users_members(value))
        elif (inner := _own_attributes(value).get("__wrapped__")) is not None:
            self.add(path, inner)
        elif isinstance(value, staticmethod | classmethod):
            self.add(path, value.__func__)
        elif inspect.isroutine(value):
            self.settings[path] = _name_of(value)
            if isinstance(value, types.FunctionType) and is_users_code(value):
                self._add_function(path, value)
        else:
            self.settings[path] = type(value).__name__
            self.add_attributes(path, value)

    def add_attributes(self, path: str, value: object) -> None:
        """Describes the attributes that the code names, of a user's object or of a namespace."""
        if not (is_users_code(type(value)) or type(value).__name__.endswith("Namespace")):
            return
        members = _users_members(type(value))
        state = set[str]()
        # `build` and `__init__` assign the same values in each run, so those are settings.
        for name in self._uses.names.intersection(members) - {"build", "__init__"}:
            method = getattr(members[name], "fget", None) or inspect.unwrap(members[name])
            if isinstance(method, types.FunctionType):
                state |= bytecode.read(method.__code__)[1].written_on_self
        slots = [name for name, each in members.items() if inspect.ismemberdescriptor(each)]
        members |= {name: getattr(value, name, None) for name in slots}
        self._add_named(path, members | _own_attributes(value), state)

    def _add_plain(self, path: str, value: Any, is_argument: bool) -> None:
        """Describes a plain value. Paths are left out, and strings are hashed except in arguments."""
        if isinstance(value, os.PathLike) or (
            isinstance(value, str) and _LOCATION.fullmatch(value)
        ):
            return
        plain = _canonical(value)
        is_private = not is_argument and bool(re.search("['\"]", repr(plain)))
        self.settings[path] = digest(plain) if is_private else shown(plain)

    def _add_mapping(self, path: str, value: Mapping[Any, Any], is_argument: bool) -> None:
        """Describes a mapping: the entries that the code names if it holds options, or else all."""
        is_searched = path.rpartition(".")[2] in self._uses.searched
        if not (is_argument or is_searched or self._uses.names.isdisjoint(value)):
            self._add_named(path, value)  # It holds options, and the code picks some.
        elif len(value) > _MOST_SHOWN or not all(map(_is_plain, value)):
            self.add(path, [*value.keys(), *value.values()])
        else:
            for at, (key, item) in enumerate(value.items()):
                if not is_argument:
                    self.add(f"{path}.keys[{at}]", key)
                self.add(f"{path}[{key if is_argument else at}]", item, is_argument=is_argument)

    def _add_function(self, path: str, function: types.FunctionType) -> None:
        """Describes a function's bytecode, and the globals, closure and defaults that it reads."""
        checksum, code = bytecode.read(function.__code__)
        self._uses.update(code)
        self.settings[f"the code of {path}"] = digest(checksum, bytecode.PYTHON)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        named = {name: each for name, each in function.__globals__.items() if name in code.globals}
        named |= {name: each for name, cell in cells for each in gc.get_referents(cell)}
        named.pop("__class__", None)
        self._add_named(path, named, self._uses.written_variables)
        if defaults := [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
            self.add(f"{path}.defaults", defaults)

    def _add_named(
        self, path: str, members: Mapping[Any, object], state: Collection[str] = ()
    ) -> None:
        """Describes the members that the code names, except those that it writes to, as `state`."""
        for name in sorted(self._uses.names.intersection(members) - self._uses.written_attributes):
            if name not in state:
                self.add_setting(path, name, members[name])

    def add_setting(self, path: str, name: str, value: object) -> None:
        """Describes a member, unless its name tells that it differs from run to run."""
        if not _NO_SETTING.fullmatch(name):
            self.add(f"{path}.{name}", value)


def _is_plain(value: object) -> bool:
    """Returns whether a value is a scalar, a path, or a collection of scalars up to two deep."""
    if isinstance(value, list | tuple | set | frozenset):
        return all(isinstance(item, _ATOMS) or _is_flat(item) for item in value)
    return isinstance(value, (*_ATOMS, os.PathLike))


def _is_pandas(value: object) -> bool:
    return type(value).__module__.startswith("pandas") and hasattr(type(value), "to_numpy")


def _is_flat(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, _ATOMS) for item in value)


def _canonical(value: Any) -> object:
    """Returns a plain value in a form whose `repr` is the same in every process."""
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value), key=repr)
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _name_of(value: object) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


def _own_attributes(value: object) -> dict[str, Any]:
    """Returns an object's `__dict__` without running a `__getattr__`, which may do anything."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _users_members(kind: type) -> dict[str, Any]:
    """Returns the members that a class and its bases define, of the classes that the user wrote."""
    bases = filter(is_users_code, reversed(kind.__mro__))
    return {name: member for base in bases for name, member in vars(base).items()}
