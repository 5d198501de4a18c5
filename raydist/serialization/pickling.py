"""Pickles with cloudpickle, and reports each function, class and module on the way to a callback."""

import dataclasses
import functools
import gc
import hashlib
import importlib
import io
import os
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from raydist.serialization import frameworks, modules

MOST_BYTES = 256 << 20
# These belong to their process, although cloudpickle would copy what is behind some.
_RESOURCES = (io.TextIOWrapper, np.memmap)

Reduce = Callable[[Any], Any]
OnObject = Callable[[Any, bool], None]
"""Takes each pickled object, and whether it is a function or a class that is pickled by value."""


def dump(value: object, stream: Any, on_object: OnObject, reduce: Reduce | None) -> None:
    """Pickles as cloudpickle does, but asks `reduce` first about each object."""
    pickler = _pickler()(stream, protocol=5)
    pickler.on_object = on_object
    pickler.reduce = reduce
    pickler.dump(value)


@functools.cache
def _pickler() -> Any:
    """Returns the pickler's class, which is defined late so that Ray is imported only when needed."""
    from ray import cloudpickle

    base: Any = cloudpickle.CloudPickler

    class ReportingPickler(base):  # type: ignore[misc]
        """Reports each object to `on_object`, and lets `reduce` override how it is pickled."""

        def reducer_override(self, obj: object) -> object:
            if name := _shared_name(obj):
                self.on_object(obj, False)
                return pkgutil.resolve_name, (name,)
            custom = self.reduce(obj) if self.reduce else NotImplemented
            if custom is not NotImplemented:
                self.on_object(obj, False)
                return custom
            by_value = super().reducer_override(obj)
            self.on_object(obj, by_value is not NotImplemented)
            return by_value

    return ReportingPickler


def _shared_name(obj: object) -> str | None:
    """Returns the importable name of `os.environ` or absl's flags, and `None` for anything else.

    Each process has its own, and a copy of the environment would hold its credentials.
    """
    if obj is os.environ:
        return "os:environ"
    flags = sys.modules.get("absl.flags")
    return "absl.flags:FLAGS" if flags and obj is flags.FLAGS else None


@dataclasses.dataclass(frozen=True)
class PickledValue:
    """Holds the result of pickling a value as far as that is possible.

    Attributes:
        pickled: The pickle, or `None` if the value is too large or has unpicklable objects.
        checksum: The checksum of all in the value that can be pickled.
        unpicklable: The types of the objects in the value that can't leave their process.
    """

    pickled: bytes | None
    checksum: bytes
    unpicklable: list[type]


def try_pickle(value: object, on_object: OnObject = lambda *_: None) -> PickledValue:
    """Pickles as much of a value as can be, and never fails."""
    stream = _ChecksumWriter()
    unpicklable = list[type]()
    reduce_layer = frameworks.adapted_layer_reducer()

    def reduce(obj: object) -> Any:
        try:
            reduced = reduce_layer(obj)
            return _reduced(obj) if reduced is NotImplemented else reduced
        except Exception:
            unpicklable.append(type(obj))
            return str, (type(obj).__qualname__,)

    try:
        dump(value, stream, on_object, reduce)
    except Exception:
        unpicklable.append(type(value))
    is_whole = not unpicklable and stream.size <= MOST_BYTES
    return PickledValue(
        b"".join(stream.chunks) if is_whole else None, stream.hash.digest(), unpicklable
    )


class _ChecksumWriter:
    """Acts as a file that hashes all that is written, and keeps no more than `MOST_BYTES` of it."""

    def __init__(self) -> None:
        self.chunks: list[Any] = []
        self.size = 0
        self.hash = hashlib.sha256()

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.hash.update(view)
        self.size += len(view)
        if self.size <= MOST_BYTES:
            self.chunks.append(view)


def _reduced(obj: Any) -> Any:
    """Returns how to pickle an object, or `NotImplemented` for the default. Raises if it can't be."""
    kind = type(obj)
    if issubclass(kind, type):
        return NotImplemented
    if issubclass(kind, _RESOURCES) or frameworks.has_variables(kind):
        raise pickle.PicklingError
    if (kind is types.FunctionType or wrapped_by(obj)) and (name := importable_name(obj)):
        return NotImplemented if kind is types.FunctionType else (pkgutil.resolve_name, (name,))
    if kind is types.FunctionType:
        return _reduced_function(obj)
    if frameworks.is_loss(kind):
        # Keras would write an archive, which has a date in it and needs a `get_config`.
        return object.__new__, (kind,), vars(obj)
    by_table = _pickler().dispatch_table.get(kind)
    return by_table(obj) if by_table else obj.__reduce_ex__(5)


def wrapped_by(obj: object) -> Any:
    """Returns the function behind a decorator such as `functools.cache` or `tf.function`, if any."""
    return getattr(obj, "__dict__", {}).get("__wrapped__") if callable(obj) else None


def importable_name(obj: Any) -> str | None:
    """Returns the `module:name` under which other processes find a function or a class, if any."""
    module = getattr(obj, "__module__", None)
    name = getattr(obj, "__qualname__", "")
    found: Any = sys.modules.get(module) if module and module != "__main__" else None
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}:{name}" if found is obj else None


def module_of(function: types.FunctionType) -> str | None:
    """Returns the name of the importable module whose globals a function has, if there is one."""
    name = function.__globals__.get("__name__")
    is_live = getattr(sys.modules.get(name or ""), "__dict__", None) is function.__globals__
    return name if is_live and name != "__main__" else None


def _reduced_function(function: types.FunctionType) -> Any:
    """Pickles a lambda or closure of a user's module so that it keeps that module's globals.

    cloudpickle would copy them.
    """
    if not ((module := module_of(function)) and modules.is_users(function.__code__.co_filename)):
        return NotImplemented
    names = "__module__", "__name__", "__qualname__", "__defaults__", "__kwdefaults__", "__dict__"
    cells = [gc.get_referents(cell) for cell in function.__closure__ or ()]
    state = {name: getattr(function, name) for name in names}, cells
    return _new_function, (function.__code__, module), state, None, None, _fill_function


def _new_function(code: types.CodeType, module: str) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in code.co_freevars)
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: types.FunctionType, state: tuple[dict[str, Any], list[Any]]) -> None:
    for name, value in state[0].items():
        setattr(function, name, value)
    for cell, contents in zip(function.__closure__ or (), state[1], strict=True):
        if contents:
            cell.cell_contents = contents[0]
