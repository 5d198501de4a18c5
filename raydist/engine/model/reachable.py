"""Finds the state that a model reaches, even untracked by Keras: through closures and globals."""

import collections
import dataclasses
import enum
import functools
import gc
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import keras2_compat, keras_compat, tf_compat
from raydist.engine.inputs import generators
from raydist.engine.types import Metric, Optimizer, Variable
from raydist.recipe.code import is_users, is_users_code

Plain = bool | int | float | str | None
PlainAttributes = dict[str, Plain]
"""Attributes by key, which is the owner's path, a slash and the name."""

_MOST_SETTINGS = 200
_ATOMS = (bool, int, float, str, bytes, type(None), np.generic)
_SKIPPED_PACKAGES = {"tensorflow", "numpy", "pandas", "scipy", "pyarrow", "ray", "raydist"}
# Keras itself sets these attributes as it goes.
_KERAS_FLAGS = ("built", "stop_training", "stop_evaluating", "stop_predicting")


@dataclasses.dataclass
class Reached:
    """Holds the objects that a search has found, each by the shortest path of attributes to it.

    Attributes:
        variables: The variables, except those of optimizers, metrics and seed generators.
        seeds: The states of the seed generators.
        owners: The holders of plain values that a step may read: objects, classes and dicts, and
            functions with their globals.
        globals: The globals that users' functions name, by module and name.
        paths: The path and value of every object that was visited, by id.
    """

    variables: dict[str, Variable] = dataclasses.field(default_factory=dict)
    seeds: dict[str, Variable] = dataclasses.field(default_factory=dict)
    optimizers: dict[str, Optimizer] = dataclasses.field(default_factory=dict)
    metrics: dict[str, Metric] = dataclasses.field(default_factory=dict)
    owners: dict[str, object] = dataclasses.field(default_factory=dict)
    globals: dict[tuple[str, str], object] = dataclasses.field(default_factory=dict)
    paths: dict[int, tuple[str, object]] = dataclasses.field(default_factory=dict)

    def all_variables(self) -> list[Variable]:
        """Returns each variable once, with those of optimizers, metrics and seed generators."""
        holders = *self.optimizers.values(), *self.metrics.values()
        owned = [variable for holder in holders for variable in holder.variables]
        found = [*self.variables.values(), *self.seeds.values(), *owned]
        return list({id(variable): variable for variable in found}.values())

    def members(self) -> Iterator[tuple[str, object, Any]]:
        """Yields the key, the owner and the value of each public attribute of the owners."""
        for path, owner in self.owners.items():
            for name, value in _values_of(owner).items():
                if name[0] != "_" and name not in _KERAS_FLAGS:
                    yield f"{path}/{name}", owner, value

    def attributes(self) -> PlainAttributes:
        """Returns the owners' public attributes that are numbers, strings or `None`."""
        return {
            key: value.item() if isinstance(value, np.generic) else value
            for key, _, value in self.members()
            if isinstance(value, Plain | np.number)
        }

    def assign(self, key: str, value: object) -> None:
        """Sets the attribute, dict item or global that `key` names, if its owner was found."""
        path, _, name = key.rpartition("/")
        owner = self.owners.get(path)
        if isinstance(owner, dict):
            owner[name] = value
        elif isinstance(owner, types.FunctionType):
            owner.__globals__[name] = value
        elif owner is not None:
            keras_compat.set_untracked(owner, name, value)


def changed(before: PlainAttributes, now: PlainAttributes) -> PlainAttributes:
    """Returns the items of `now` that are new, or that differ from those of `before`."""
    return {key: value for key, value in now.items() if _differ(before.get(key, ...), value)}


def _differ(old: object, new: object) -> bool:
    # NaN is not equal to itself, and 1 is equal to 1.0.
    return old is not new and (old != new if isinstance(new, dict) else repr(old) != repr(new))


def find(roots: Mapping[str, object]) -> Reached:
    """Searches breadth first from `roots`. Every process with the same model gets the same paths."""
    found = Reached()
    queue = collections.deque[tuple[str, Any]](roots.items())
    owned: set[int] = set()
    while queue:
        path, value = queue.popleft()
        if isinstance(value, _ATOMS) or id(value) in found.paths:
            continue
        found.paths[id(value)] = path, value
        if isinstance(value, keras.Variable | tf.Variable):
            if _holds_numbers(value):
                found.variables[path] = value
            continue
        if isinstance(value, keras.random.SeedGenerator):
            found.seeds[path] = value.state
            owned.add(id(value.state))
        elif isinstance(value, keras.Optimizer | keras.Metric):
            if id(value) not in owned:
                kept = found.optimizers if isinstance(value, keras.Optimizer) else found.metrics
                kept[path] = value
            owned.update(map(id, [*value.variables, getattr(value, "inner_optimizer", value)]))
        is_private_dict = isinstance(value, dict) and "._" in path[path.rfind(".") :]
        if _is_of_keras(value) or (_has_settings(value) and not is_private_dict):
            found.owners[path] = value
        queue.extend((f"{path}.{name}", member) for name, member in _members(value, found))
    # A Keras variable may wrap one of TensorFlow's that the model holds too.
    wrappers = [v for v in found.variables.values() if isinstance(v, keras.Variable)]
    owned.update(id(keras_compat.stored(variable)) for variable in wrappers)
    found.variables = {
        path: v
        for path, v in found.variables.items()
        if owned.isdisjoint((id(v), id(keras2_compat.first_plain(v))))
    }
    return found


def _is_of_keras(value: object) -> bool:
    is_keras2 = keras2_compat.is_a(value, "Layer", "Optimizer", "Loss")
    return is_keras2 or isinstance(value, keras_compat.Saveable)


def _has_settings(value: Any) -> bool:
    """Returns whether a value is a small dict with names as keys, or an object of the user's."""
    if isinstance(value, dict):
        is_named = all(isinstance(key, str) and key.isidentifier() for key in value)
        return len(value) <= _MOST_SETTINGS and is_named
    if isinstance(value, type) and issubclass(value, enum.Enum):
        return False
    return (
        is_users_code(value)
        if isinstance(value, type | types.FunctionType)
        else _is_users_object(value)
    )


def _values_of(owner: Any) -> Mapping[str, Any]:
    """Returns a function's globals that it names, a dict's items, or an object's attributes."""
    if isinstance(owner, types.FunctionType):
        names = filter(owner.__globals__.__contains__, generators.names_in(owner.__code__))
        return {name: owner.__globals__[name] for name in names}
    if isinstance(owner, dict | type):
        return dict(owner if isinstance(owner, dict) else vars(owner))
    kinds = filter(is_users_code, reversed(type(owner).__mro__))
    return {name: value for each in (*kinds, owner) for name, value in vars(each).items()}


def _holds_numbers(variable: Variable) -> bool:
    return bool(variable.dtype != "string")


def _package(value: Any) -> str:
    return str(value.__module__).partition(".")[0]


def _is_users_object(value: object) -> bool:
    is_namespace = (
        _package(type(value)) in ("types", "argparse") and "Namespace" in type(value).__name__
    )
    return is_namespace or (hasattr(value, "__dict__") and is_users_code(type(value)))


def _members(value: Any, found: Reached) -> Iterator[tuple[object, object]]:
    """Yields the name and value of each object that the search visits next from `value`."""
    if isinstance(value, dict):
        named = value.items()
        yield from ((k if isinstance(k, str) else at, x) for at, (k, x) in enumerate(named))
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, types.FunctionType):
        yield from _named_by(value, found)
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), ("function", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("function", value.func), ("args", value.args), ("keywords", value.keywords))
    elif isinstance(value, tf_compat.TfFunctionType):
        yield "function", value.python_function
    elif isinstance(value, tf.random.Generator):
        yield "state", value.state
    elif isinstance(value, property | staticmethod | classmethod):
        yield "function", value.fget if isinstance(value, property) else value.__func__
    elif isinstance(value, type):
        if is_users_code(value):
            yield from sorted(vars(value).items())
            yield "bases", value.__bases__
    elif _is_searched(value):
        names = sorted(name for name in vars(value) if not keras_compat.is_transient(value, name))
        # Checkpoints name variables by these paths, and have none through such an attribute.
        names = [name for name in names if not name.startswith("_self_")]
        names = [name for name in names if not keras2_compat.is_transient(value, name)]
        if keras2_compat.is_a(value, "Layer"):
            yield "layers", keras2_compat.child_layers(value)
        # Public names first, so that they are the ones in paths.
        yield from ((name, vars(value)[name]) for name in sorted(names, key=lambda n: n[0] == "_"))
        yield "class", type(value)


def _is_searched(value: object) -> bool:
    """Returns whether the search looks into this object's attributes."""
    is_symbolic = isinstance(value, keras.KerasTensor) or keras2_compat.is_a(value, "KerasTensor")
    if is_symbolic or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, keras2_compat.StandIn | keras_compat.Saveable):
        return True
    package = _package(type(value))
    is_skipped = package in _SKIPPED_PACKAGES or package in sys.stdlib_module_names
    return not is_skipped or isinstance(value, tf.Module) or _is_users_object(value)


def _named_by(function: types.FunctionType, found: Reached) -> Iterator[tuple[object, object]]:
    """Yields a function's closure, defaults and globals, and adds the globals to `found`."""
    if _package(function) in ("keras", "tf_keras", *_SKIPPED_PACKAGES):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield from ((name, value) for value in gc.get_referents(cell))
    yield from (("defaults", function.__defaults__), ("keywords", function.__kwdefaults__))
    if not is_users_code(function):
        return
    names = sorted(set(generators.names_in(function.__code__)))
    spaces = [function.__globals__]
    for space in spaces:
        for name in filter(space.__contains__, names):
            value = space[name]
            if not isinstance(value, types.ModuleType):
                found.globals[space.get("__name__", ""), name] = value
                yield name, value
            elif is_users(value) and all(vars(value) is not s for s in spaces):
                spaces.append(vars(value))
