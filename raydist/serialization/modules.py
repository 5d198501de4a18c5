"""Tells the user's modules from libraries, and imports them where their files are missing."""

import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import importlib.util
import linecache
import os
import sys
import types
from collections.abc import Mapping

_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
_RAYDIST = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (os.path.dirname(os.__file__) + os.sep, _RAYDIST, "<frozen ")

# With TensorFlow there are thousands of modules, so the last result of `users_modules` is cached.
_cached: tuple[dict[str, types.ModuleType], dict[str, str]] = {}, {}


def is_installed(file: str) -> bool:
    """Returns whether a file belongs to Python, to raydist or to an installed package."""
    return file.startswith(_LIBRARIES) or any(folder in file for folder in _INSTALLED)


@functools.cache
def is_users(file: str) -> bool:
    """Returns whether a file is not installed, or is in a project installed from its folder."""
    return not is_installed(file) or (file in _project_files() and not file.startswith(_RAYDIST))


@functools.cache
def _project_files() -> frozenset[str]:
    """Returns the files of the packages that were installed from a local folder."""
    # Conda builds every package from a folder.
    return frozenset(
        str(file.locate())
        for each in importlib.metadata.distributions()
        if '"dir_info"' in (each.read_text("direct_url.json") or "")
        and "conda" not in (each.read_text("INSTALLER") or "")
        for file in each.files or ()
    )


def users_modules() -> dict[str, str]:
    """Returns the file of each of the user's imported modules, after those that it imports."""
    global _cached
    # Only `copy` is atomic: other threads may be importing.
    loaded = sys.modules.copy()
    if loaded != _cached[0]:
        _cached = loaded, _users_among(loaded)
    return _cached[1]


def _users_among(loaded: Mapping[str, types.ModuleType]) -> dict[str, str]:
    # Asking a lazy module for an attribute would load it, and it is no user's.
    return {
        name: file
        for name, module in loaded.items()
        if type(module) is types.ModuleType
        and type(file := vars(module).get("__file__")) is str
        and is_users(file)
        and file.endswith(".py")
        and name not in ("__main__", "__mp_main__")
    }


def module_times() -> dict[str, float]:
    """Returns when each of the user's imported modules was last edited."""
    files = users_modules().items()
    return {name: os.path.getmtime(file) for name, file in files if os.path.exists(file)}


def unimported_file(name: str) -> str | None:
    """Returns the file of a user's module that is not imported here, without running any code."""
    spec = None
    folders = None
    for count in range(1, name.count(".") + 2):
        part = ".".join(name.split(".")[:count])
        spec = getattr(sys.modules.get(part), "__spec__", None)
        spec = spec or importlib.machinery.PathFinder.find_spec(part.rpartition(".")[2], folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    file = spec.origin if spec else None
    return file if file and file.endswith(".py") and is_users(file) else None


def source_of(file: str) -> str:
    return "".join(linecache.getlines(file))


def provide(modules: Mapping[str, str], sources: Mapping[str, str]) -> None:
    """Makes the `modules`, whose files are given by name, importable from their `sources`."""
    for file, source in sources.items():
        if not os.path.exists(file):
            linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    for name, file in modules.items():
        if name not in sys.modules:
            _IMPORTER.modules[name] = file, sources[file]
    if _IMPORTER.modules and _IMPORTER not in sys.meta_path:
        sys.meta_path.append(_IMPORTER)


class _SourceImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports users' modules from their sources. It is asked last, so an installed module wins.

    cloudpickle's `register_pickle_by_value` can't replace it. That makes no module importable, which
    an import inside a function and a `functools.cache` need; it runs none, so Keras's classes are
    not registered; and it pickles all globals of a module that a function names, even a lock.
    """

    def __init__(self) -> None:
        self.modules: dict[str, tuple[str, str]] = {}

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_parent = any(other.startswith(f"{name}.") for other in self.modules)
        if name not in self.modules and not is_parent:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=is_parent)

    def exec_module(self, module: types.ModuleType) -> None:
        if module.__name__ in self.modules:
            module.__file__, source = self.modules[module.__name__]
            exec(compile(source, module.__file__, "exec"), vars(module))

    def get_source(self, name: str) -> str:
        """Returns a module's source. `linecache` asks for it after AutoGraph drops the cached copy."""
        return self.modules[name][1]


_IMPORTER = _SourceImporter()
