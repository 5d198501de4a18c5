"""Describes the user's code, and the values that this code names, as settings.

Only what the code names counts. So a script may change a comment, add a method that nothing calls,
or be given another `args.epochs`, and its model is still the same.
"""

import dataclasses
import dis
import enum
import functools
import gc
import inspect
import os
import re
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydist.recipe import rows
from raydist.recipe.phases import Settings

_LIBRARIES = ("tensorflow", "keras", "numpy", "raydist")
_PYTHON = "Python {}.{}".format(*sys.version_info)
_MUTATORS = frozenset(
    ["append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"]
)
# Where a file lies says nothing about what it holds, and changes when a project is copied.
_LOCATION = re.compile(r"/|~|\w+://")
_ATOMS = (bool, int, float, complex, str, bytes, types.NoneType, np.generic, range, slice)
_FILLERS = ("NOP", "EXTENDED_ARG")
# These may differ each time that one script is run, or their effects are described elsewhere.
_NO_SETTINGS = {"name", "seed", "built", "__name__", "__file__", "__init__"}
_MOST_SHOWN, _MOST_LISTED = 40, 1000


def is_users(module: types.ModuleType | None) -> bool:
    """Tells the user's own modules from installed libraries, in which a search would drown."""
    if module is None:
        return True
    package, file = module.__name__.partition(".")[0], vars(module).get("__file__") or ""
    is_library = package in _LIBRARIES or package in sys.stdlib_module_names or "-packages" in file
    return package == "__main__" or not is_library


def is_users_code(code: type | types.FunctionType) -> bool:
    return is_users(sys.modules.get(code.__module__ or ""))


def digest(value: object, version: str = "") -> str:
    """Returns a setting that stands for a plain value, and doesn't show it."""
    return f"#{zlib.crc32(ascii(value).encode()):08x}" + (f"@{version}" if version else "")


def shown(value: object) -> str:
    """Returns a setting that shows a plain value, if that is short."""
    text = str(value)
    return text if 0 < len(text) <= _MOST_SHOWN and not text.startswith("#") else digest(value)


@dataclasses.dataclass(frozen=True)
class _Code:
    """What one function does, whatever its comments, its docstring and its place in the file.

    Attributes:
        names: The attributes, variables and keys that it may read.
        globals: Those of them that are globals of its module.
        written: Those that it assigns to or appends to. They hold state, and are no settings.
    """

    digest: str
    names: frozenset[str]
    globals: frozenset[str]
    written: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _read(code: types.CodeType) -> _Code:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    numbers = {each.offset: at for at, each in enumerate(steps)}
    program: list[object] = []
    names, written = {*code.co_names, *code.co_freevars}, set[str]()
    globals = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    for at, step in enumerate(steps):
        value: object = step.argval
        if step.opcode in dis.hasconst:
            value = code.co_consts[step.arg or 0]
        if isinstance(value, types.CodeType):
            inner = _read(value)
            value = inner.digest
            names |= inner.names
            globals |= inner.globals
            written |= inner.written
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            value = step.arg  # So that a variable may be renamed.
        elif step.opcode in dis.hasjrel:
            value = numbers.get(step.argval)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif isinstance(value, str):
            names.add(value)
        program.append((step.opname, value))
        if isinstance(step.argval, str) and _writes(step, steps[at + 1 : at + 3]):
            written.add(step.argval)
    return _Code(digest(program, _PYTHON), *map(frozenset, (names, globals, written)))


def _writes(step: dis.Instruction, following: list[dis.Instruction]) -> bool:
    """Recognizes `name = ...`, `name.append(...)`, `name[key] = ...` and `name[key] += ...`."""
    if step.opname in ("STORE_ATTR", "STORE_GLOBAL"):
        return True
    if step.opname not in ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF") or len(following) < 2:
        return False
    first, second = following
    is_mutated = first.opname in ("LOAD_METHOD", "LOAD_ATTR") and first.argval in _MUTATORS
    is_indexed = first.opname.startswith(("LOAD_CONST", "LOAD_FAST", "LOAD_SMALL"))
    return is_mutated or (is_indexed and second.opname in ("STORE_SUBSCR", "COPY"))


class Describer:
    """Walks from some objects to all that their code names. Subclasses know a library's objects."""

    entry_points: tuple[str, ...] = ("__call__",)
    """The methods that are called although the user's code doesn't name them."""

    def __init__(self) -> None:
        self._names, self._written = set(self.entry_points), set[str]()
        self._arrays: dict[int, tuple[object, str]] = {}

    def describe(self, roots: Mapping[str, object]) -> Settings:
        """Code that is found late may name more of an object that was passed, so this repeats."""
        known = None
        while known != (known := (len(self._names), len(self._written))):
            self.settings: Settings = {}
            self._seen: dict[int, tuple[str, object]] = {}
            for path, value in roots.items():
                self.add(path, value, is_argument=True)
        return self.settings

    def add(self, path: str, value: Any, *, is_argument: bool = False) -> None:
        """Describes one value. A library's `is_argument` counts whole, and its text is no secret."""
        if isinstance(value, enum.Enum):
            value = value.name
        if _is_plain(value):
            self._add_plain(path, value, is_argument)
        elif isinstance(value, np.ndarray):
            if id(value) not in self._arrays:
                self._arrays[id(value)] = value, digest(rows.digest(np.asarray(value)))
            self.settings[path] = self._arrays[id(value)][1]
        elif id(value) not in self._seen:
            self._seen[id(value)] = path, value
            self.add_object(path, value, is_argument)
        elif not (inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)):
            self.settings[path] = f"the same as {self._seen[id(value)][0]}"
        else:
            self.settings[path] = _name_of(value)

    def add_object(self, path: str, value: Any, is_argument: bool) -> None:
        if isinstance(value, Mapping):
            self._add_mapping(path, value, is_argument)
        elif isinstance(value, list | tuple) and len(value) > _MOST_LISTED:
            parts = (type(self)().describe({"": item}) for item in value)
            self.settings[path] = digest(list(parts))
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
            self._add_named(path, vars(value) if is_users(value) else {})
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
        """Describes what the user's code names of an object of the user's, or of a namespace."""
        if is_users_code(type(value)) or type(value).__name__.endswith("Namespace"):
            self._add_named(path, _users_members(type(value)) | _own_attributes(value))

    def _add_plain(self, path: str, value: Any, is_argument: bool) -> None:
        if isinstance(value, os.PathLike) or (isinstance(value, str) and _LOCATION.match(value)):
            return
        plain = _canonical(value)
        is_private = not is_argument and bool(re.search("['\"]", repr(plain)))
        self.settings[path] = digest(plain) if is_private else shown(plain)

    def _add_mapping(self, path: str, value: Mapping[Any, Any], is_argument: bool) -> None:
        if not is_argument and not self._names.isdisjoint(value):
            self._add_named(path, value)  # It holds options, and the code picks some.
        elif len(value) > _MOST_SHOWN or not all(map(_is_plain, value)):
            self.add(path, [*value.keys(), *value.values()])
        else:
            for at, (key, item) in enumerate(value.items()):
                if not is_argument:
                    self.add(f"{path}.keys[{at}]", key)
                self.add(f"{path}[{key if is_argument else at}]", item, is_argument=is_argument)

    def _add_function(self, path: str, function: types.FunctionType) -> None:
        code = _read(function.__code__)
        self._names |= code.names
        self._written |= code.written
        self.settings[f"the code of {path}"] = code.digest
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        named = {name: each for name, each in function.__globals__.items() if name in code.globals}
        named |= {name: each for name, cell in cells for each in gc.get_referents(cell)}
        named.pop("__class__", None)
        self._add_named(path, named)
        if defaults := [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]:
            self.add(f"{path}.defaults", defaults)

    def _add_named(self, path: str, members: Mapping[Any, object]) -> None:
        for name in sorted(self._names.intersection(members) - self._written - _NO_SETTINGS):
            self.add(f"{path}.{name}", members[name])


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple | set | frozenset):
        return all(isinstance(item, _ATOMS) or _is_flat(item) for item in value)
    return isinstance(value, (*_ATOMS, os.PathLike))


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
    """Reads them without running a `__getattr__`, which may load or compute anything."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _users_members(kind: type) -> dict[str, object]:
    """Returns what a class and its bases define, as far as the user wrote them."""
    bases = filter(is_users_code, reversed(kind.__mro__))
    return {name: member for base in bases for name, member in vars(base).items()}
