"""Finds every value that a user's code can read in the user's modules."""

import collections
import dataclasses
import enum
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from raydist.serialization import frameworks, mentions, modules, pickling, places
from raydist.serialization.mentions import Mentions
from raydist.serialization.pickling import PickledValue
from raydist.serialization.places import MISSING, Place

FLAGS = Place("absl.flags").at("FLAGS")
CUSTOM_OBJECTS = Place("keras.saving").at("get_custom_objects").at(None, "result")
# With these, code can read a name that it doesn't spell out.
_DYNAMIC = {"getattr", "vars", "globals", "eval", "__dict__", "attrgetter", "import_module"}
_ATOMS = (bool, int, float, str, type(None), enum.Enum, os.PathLike)
_METHODS = (types.FunctionType, staticmethod, classmethod, property, functools.cached_property)


@dataclasses.dataclass(frozen=True)
class FoundValue:
    """Holds a value that code can read. `is_named` is false if the code only might read it."""

    value: Any
    result: PickledValue
    is_named: bool


class DependencySearch:
    """Finds the values that pickled code can read in the user's modules.

    The search starts from the objects that a pickler reports to `enqueue`. It pickles each value
    that it finds, to discover more code.

    Functions and classes of an importable module are pickled by name, so a worker runs those of its
    own import. This finds what they read: their globals, their defaults and closures, and each
    attribute of a module or a class whose name occurs anywhere in the code that was reached.

    Attributes:
        modules: The file of each of the user's imported modules.
        found: The values that were found, by place.
        code: What all the functions that were reached mention.
        at_import: The names and strings in the modules that a worker imports for those functions.
        packages: The top-level packages that the code imports or holds objects of.
        writers: For each function, the names that it writes to.
        files: The files of the functions.
        imported: The user's modules that a worker imports for the functions.
        unimported: The file of each module that the functions import and this process has not.
    """

    def __init__(self) -> None:
        self.modules = modules.users_modules()
        self.found: dict[Place, FoundValue] = {}
        self.code = Mentions()
        self.at_import = set[str]()
        self.packages = set[str]()
        self.writers: list[set[str]] = []
        self.files: set[str] = set()
        self.unimported: dict[str, str] = {}
        self._queue = collections.deque[tuple[Any, bool]]()
        self._enqueued: dict[tuple[int, bool], object] = {}
        self._results: dict[int, tuple[object, PickledValue]] = {}
        self._owners: dict[Place, Any] = {}
        self.imported: set[str] = set()
        self._has_flags = False

    @property
    def words(self) -> set[str]:
        """Returns all names and strings in the code that was reached."""
        return self.code.names | self.code.texts | self.code.globals

    def enqueue(self, obj: object, by_value: bool) -> None:
        """Queues a callable or a module for a visit, once. `by_value` says how it is pickled."""
        is_code = callable(obj) or type(obj) is types.ModuleType
        if is_code and (id(obj), by_value) not in self._enqueued:
            self._enqueued[id(obj), by_value] = obj
            self._queue.append((obj, by_value))

    def follow(self, pickled: bytes) -> None:
        """Runs the search until nothing new turns up.

        `pickled` is the pickled code, which may hold the names of Keras's custom objects.
        """
        while True:
            counts_before = len(self.found), len(self._enqueued)
            while self._queue:
                self._visit(*self._queue.popleft())
            for place, value, is_named in list(self._attributes()):
                self._add(place, value, is_named)
            for name, value in frameworks.custom_objects(self.words, pickled).items():
                self._add(CUSTOM_OBJECTS.at(name, "item"), value, name in self.code.texts)
            if (len(self.found), len(self._enqueued)) == counts_before:
                return

    def try_pickle(self, value: object) -> PickledValue:
        """Pickles a value, only once, and queues the code that it holds."""
        if id(value) not in self._results:
            self._results[id(value)] = value, pickling.try_pickle(value, self.enqueue)
        return self._results[id(value)][1]

    def _add(self, place: Place, value: object, is_named: bool) -> None:
        """Records a value that code can read."""
        known = self.found.get(place)
        if value is MISSING or value is sys.argv or (known and known.is_named >= is_named):
            return
        self.found[place] = FoundValue(value, self.try_pickle(value), is_named)
        # A text may be the name of an environment variable or of an attribute.
        if isinstance(value, str) and is_named:
            self.code.texts.add(value)

    def _visit(self, obj: Any, by_value: bool) -> None:
        """Searches one queued module, function, class or callable object."""
        if type(obj) is types.ModuleType:
            self._add_module(obj.__name__)
            return
        if places.is_flags(obj):
            self._has_flags = True
            return
        name = getattr(obj, "__module__", None)
        if isinstance(name, str):
            self.packages.add(name.partition(".")[0])
        if type(obj) is types.FunctionType and modules.is_users(obj.__code__.co_filename):
            self._visit_function(obj, by_value)
        if frameworks.has_variables(type(obj)) and type(obj).__module__ in self.modules:
            self.enqueue(type(obj), False)
        if not by_value and (wrapped := pickling.wrapped_by(obj)):
            self.enqueue(wrapped, False)
        if not by_value and name in self.modules and pickling.importable_name(obj):
            self._add_import(name)
            place = functools.reduce(Place.at, obj.__qualname__.split("."), Place(name))
            self._add_definition(place, obj)

    def _visit_function(self, function: types.FunctionType, by_value: bool) -> None:
        """Records what a user's function mentions, and the globals that it reads."""
        found = mentions.within(function.__code__)
        self.files.add(function.__code__.co_filename)
        self._add_mentions(found, function.__globals__.get("__package__"))
        # A function that is pickled by value takes its globals along.
        if not by_value and (module := pickling.module_of(function)) in self.modules:
            self._add_import(module)
            for name in sorted(found.globals & function.__globals__.keys()):
                if not _is_special(name):
                    self._add(Place(module).at(name), function.__globals__[name], True)
            if found.globals & {"globals", "eval"}:
                self._add_module(module)

    def _add_mentions(self, found: Mentions, package: str | None) -> None:
        """Records what some code mentions, and follows its imports."""
        self.code.add(found)
        self.writers.append(found.written)
        for name in sorted(found.imported(package)):
            self._add_module(name)

    def _add_module(self, name: str) -> None:
        """Records that code holds this module, and so can read its attributes."""
        self.packages.add(name.partition(".")[0])
        if name in sys.modules:
            module = sys.modules[name]
            is_folder = type(module) is types.ModuleType and not vars(module).get("__file__")
            if name in self.modules or (is_folder and "__path__" in vars(module)):
                self._owners[Place(name)] = module
                self._add_import(name)
        elif name not in self.unimported and (file := modules.unimported_file(name)):
            # It has no functions here to follow, so any of its code may run.
            self.unimported[name] = file
            code = mentions.compiled(modules.source_of(file))
            is_package = os.path.basename(file) == "__init__.py"
            self._add_mentions(
                mentions.within(code), name if is_package else name.rpartition(".")[0]
            )

    def _add_import(self, name: str) -> None:
        """Records that a worker imports this module, and the plain values that it then reads."""
        if name in self.imported or name not in self.modules:
            return
        self.imported.add(name)
        code = mentions.compiled(modules.source_of(self.modules[name]))
        whole = mentions.within(code)
        top = mentions.directly_in(code)
        self.at_import |= whole.names | whole.texts
        imported = top.imported(vars(sys.modules[name]).get("__package__"))
        self.packages.update(each.partition(".")[0] for each in imported)
        for other in sorted({*imported, name.rpartition(".")[0]} & self.modules.keys()):
            self._add_import(other)
            for key, value in list(vars(sys.modules[other]).items()):
                if key in top.names and not _is_special(key) and _is_plain(value):
                    self._add(Place(other).at(key), value, False)

    def _add_definition(self, place: Place, obj: Any) -> None:
        """Searches a class or a function that a worker's import defines too."""
        if isinstance(obj, type):
            self._owners[place] = obj
            for base in obj.__bases__:
                self.enqueue(base, False)
        elif type(obj) is types.FunctionType:
            self._owners[place] = obj
            self._add_defaults_and_closure(place, obj)
        elif _has_cached_result(obj):
            for kind, key, value in places.members(obj()):
                self._add(place.at(None, "result").at(key, kind), value, False)

    def _add_defaults_and_closure(self, place: Place, function: types.FunctionType) -> None:
        """Records the defaults and the closure of a user's function."""
        if modules.is_users(function.__code__.co_filename):
            cells = [place.at(name, "cell") for name in function.__code__.co_freevars]
            for each in (place.at("__defaults__"), place.at("__kwdefaults__"), *cells):
                if (value := each.get()) is not None or each in cells:
                    self._add(each, value, True)

    def _attributes(self) -> Iterator[tuple[Place, object, bool]]:
        """Yields the place and value of each attribute or flag that code may read, and `is_named`."""
        words = self.code.names | self.code.texts
        is_dynamic = bool(_DYNAMIC & self.words)
        for place, owner in list(self._owners.items()):
            is_class = isinstance(owner, type)
            if is_class and issubclass(owner, enum.Enum):
                continue
            # A library calls the methods of its own classes, as Keras does a layer's.
            is_called = is_class and not all(map(places.is_users_class, owner.__mro__[:-1]))
            for name, value in list(vars(owner).items()):
                if is_class and isinstance(value, _METHODS):
                    if name in words or is_called or is_dynamic or _is_special(name):
                        yield from self._method(place.at(name), value)
                elif _is_special(name) or inspect.isdatadescriptor(value):
                    continue
                elif name in words:
                    yield place.at(name), value, True
                elif (is_class or is_dynamic) and _is_plain(value):
                    yield place.at(name), value, False
                elif is_dynamic and not is_class and _is_defined_in(place.module, value):
                    self.enqueue(value, False)
        if "absl.flags" in sys.modules and (self._has_flags or "FLAGS" in self.at_import):
            yield from self._flags(words)

    def _method(self, place: Place, method: Any) -> Iterator[tuple[Place, object, bool]]:
        """Yields a method if the script has patched it in, and otherwise queues it for a visit."""
        inner = (getattr(method, name, None) for name in ("__func__", "fget", "func"))
        function = next(filter(None, inner), method)
        if getattr(function, "__module__", None) == "__main__":
            yield place, method, True
        else:
            self.enqueue(function, False)

    def _flags(self, words: set[str]) -> Iterator[tuple[Place, object, bool]]:
        """Yields the flags that the user has defined, and those of libraries that the code names."""
        values = FLAGS.get()
        defined = values.flags_by_module_dict()
        users = ("__main__", sys.argv[0], *self.modules)
        own = {flag.name for module in users for flag in defined.get(module, ())}
        for name in values:
            if name in own or (name in words and not values[name].using_default_value):
                yield FLAGS.at(name, "flag"), values[name].value, name in words


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_defined_in(module: str, value: Any) -> bool:
    return issubclass(type(value), type | types.FunctionType) and value.__module__ == module


def _is_plain(value: object, depth: int = 4) -> bool:
    """Returns whether a value is small data, such as a number or a dict of strings."""
    kind = type(value)
    if issubclass(kind, _ATOMS):
        return True
    if callable(value) or frameworks.has_variables(kind):
        return False
    inside = [member for *_, member in places.members(value)]
    is_empty = kind in (dict, list, tuple) and not value
    return is_empty or bool(depth and inside and all(_is_plain(x, depth - 1) for x in inside))


def _has_cached_result(function: Any) -> bool:
    """Returns whether a function takes no arguments and has a cached result.

    An example is `functools.cache(get_settings)`, whose result a script can change.
    """
    is_cached = hasattr(function, "cache_info") and function.cache_info().currsize == 1
    return is_cached and not inspect.signature(function).parameters
