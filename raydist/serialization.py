"""Sends users' code to other processes, which may share no disk with this one."""

import importlib.abc
import importlib.util
import io
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydist import checks
from raydist.errors import ConfigError

_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@dataclass(frozen=True)
class Serialized:
    """Users' pickled code. Opening it may import TensorFlow or fail, which Ray must not be doing.

    Attributes:
        modules: The file of each module that is not installed, for a process that can't import it.
        sources: By file. AutoGraph and tracebacks need them, and a notebook's are in no file.
    """

    pickled: bytes
    modules: dict[str, str]
    sources: dict[str, str]

    def open(self) -> Any:
        for file, source in self.sources.items():
            if not os.path.exists(file):
                linecache.cache[file] = (len(source), None, source.splitlines(True), file)
        _SHIPPED.modules |= {
            name: (file, self.sources[file]) for name, file in self.modules.items()
        }
        if _SHIPPED not in sys.meta_path:
            sys.meta_path.append(_SHIPPED)
        return pickle.loads(self.pickled)


class _Shipped(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It is asked last, so a module that is installed wins."""

    def __init__(self) -> None:
        self.modules: dict[str, tuple[str, str]] = {}

    def find_spec(self, name: str, *_: Any) -> Any:
        is_parent = any(each.startswith(f"{name}.") for each in self.modules)
        if name not in self.modules and not is_parent:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=is_parent)

    def exec_module(self, module: types.ModuleType) -> None:
        if module.__name__ in self.modules:
            module.__file__, source = self.modules[module.__name__]
            exec(compile(source, module.__file__, "exec"), vars(module))


_SHIPPED = _Shipped()


def serialize(value: Any, what: str) -> Serialized:
    from ray import cloudpickle

    modules = _local_modules()
    files = set(modules.values())
    pickler: Any = cloudpickle.CloudPickler

    class Noting(pickler):  # type: ignore[misc]
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, types.FunctionType) and not _is_installed(
                each.__code__.co_filename
            ):
                files.add(each.__code__.co_filename)
            return super().reducer_override(each)

    try:
        Noting(stream := io.BytesIO()).dump(value)
    except Exception as error:
        raise ConfigError(
            f"{what} can't be sent to workers{_culprits(value)}: {error}. Create such objects "
            "inside the function, and pass plain data in params."
        ) from error
    return Serialized(
        stream.getvalue(), modules, {file: "".join(linecache.getlines(file)) for file in files}
    )


class Portable:
    """A function that is sealed once, however many tasks it is sent to."""

    def __init__(self, fn: Callable[..., Any], what: str) -> None:
        self._fn, self._what = fn, what
        self._sealed: Serialized | None = None

    def __call__(self, *args: Any) -> Any:
        return self._fn(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        self._sealed = self._sealed or serialize(self._fn, self._what)
        return Serialized.open, (self._sealed,)


def _is_installed(file: str) -> bool:
    libraries = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(__file__) + os.sep)
    return file.startswith(libraries) or any(each in file for each in _INSTALLED)


def _local_modules() -> dict[str, str]:
    # Asking a lazy module for an attribute would load it, and it is no user's.
    # Only `copy` is atomic: other threads may be importing.
    files = {
        name: vars(module).get("__file__")
        for name, module in sys.modules.copy().items()
        if type(module) is types.ModuleType and name != "__main__"
    }
    return {
        name: file
        for name, file in files.items()
        if isinstance(file, str) and file.endswith(".py") and not _is_installed(file)
    }


def _culprits(value: Any) -> str:
    from ray.util import inspect_serializability

    found = inspect_serializability(value, depth=6, print_file=io.StringIO())[1]
    return (
        f", because of {checks.listed(sorted(str(each.path[-1]) for each in found if each.path))}"
        if found
        else ""
    )
