"""Addresses the values in a module, in terms that hold in every process that imports it."""

import contextlib
import dataclasses
import importlib
import inspect
import types
from collections.abc import Iterator
from typing import Any, Literal

from raydist.serialization import frameworks, modules

PlaceKind = Literal["attribute", "item", "cell", "flag", "result", "weights"]
MISSING: Any = object()
# A larger container is data, and is only ever handled as a whole.
MOST_MEMBERS = 1000

_SHOWN = {
    "attribute": ".{}",
    "item": "[{!r}]",
    "flag": ".{}",
    "result": "()",
    "weights": ".weights",
}


@dataclasses.dataclass(frozen=True)
class Place:
    """A place is a module's name and the steps from it to a value, as in `config.SETTINGS["rate"]`."""

    module: str
    steps: tuple[tuple[PlaceKind, Any], ...] = ()

    def __str__(self) -> str:
        shown = (_SHOWN.get(kind, ".<{}>").format(key) for kind, key in self.steps)
        return self.module + "".join(shown)

    def at(self, key: object, kind: PlaceKind = "attribute") -> "Place":
        """Returns the place that is one step further in."""
        return Place(self.module, (*self.steps, (kind, key)))

    @property
    def parent(self) -> "Place":
        return Place(self.module, self.steps[:-1])

    @property
    def name(self) -> str:
        """Returns the last attribute name or string key among the steps."""
        return next((key for _, key in reversed(self.steps) if isinstance(key, str)), "")

    def is_inside(self, other: "Place") -> bool:
        """Returns whether this place is `other`, or lies within it."""
        return self.module == other.module and self.steps[: len(other.steps)] == other.steps

    def get(self) -> Any:
        """Returns the value in this process, or `MISSING`.

        A failure to import the module is raised.
        """
        value = importlib.import_module(self.module)
        try:
            for kind, key in self.steps:
                value = _member(value, kind, key)
        except (AttributeError, LookupError, TypeError, ValueError):
            return MISSING
        return value

    def set(self, value: Any) -> None:
        set_member(self.parent.get(), *self.steps[-1], value)

    def delete(self) -> None:
        owner = self.parent.get()
        (kind, key) = self.steps[-1]
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            if kind == "item":
                del owner[key]
            else:
                delattr(owner, key)


def _member(owner: Any, kind: PlaceKind, key: Any) -> Any:
    """Returns the part of `owner` that one step leads to."""
    if kind == "attribute":
        # A class's own entry is wanted, and not what its bases or a descriptor make of it.
        return vars(owner)[key] if isinstance(owner, type) else getattr(owner, key)
    if kind == "item":
        return owner.get(key, MISSING) if isinstance(owner, dict) else owner[key]
    if kind == "cell":
        return _cell(owner, key).cell_contents
    if kind == "flag":
        return owner[key].value
    if kind == "result":
        return owner()
    return [variable.numpy() for variable in frameworks.variables_of(owner)]


def set_member(owner: Any, kind: PlaceKind, key: Any, value: Any) -> None:
    """Sets the part of `owner` that one step leads to."""
    if kind == "attribute":
        # A frozen dataclass refuses `setattr`.
        setter = setattr if isinstance(owner, type) else object.__setattr__
        setter(owner, key, value)
    elif kind == "item" and isinstance(owner, list) and key == len(owner):
        owner.append(value)
    elif kind == "item":
        owner[key] = value
    elif kind == "cell":
        _cell(owner, key).cell_contents = value
    elif kind == "flag":
        _set_flag(owner, key, value)
    else:
        for variable, array in zip(frameworks.variables_of(owner), value, strict=True):
            variable.assign(array)


def _cell(function: types.FunctionType, name: str) -> types.CellType:
    return (function.__closure__ or ())[function.__code__.co_freevars.index(name)]


def _set_flag(values: Any, name: str, value: object) -> None:
    """Sets an absl flag, and defines it first if this process lacks it.

    The script may have defined the flag, or a module that is imported later and then keeps this
    value.
    """
    if name not in values:
        flags = importlib.import_module("absl.flags")
        flags.DEFINE(flags.ArgumentParser(), name, None, "", values, allow_override=True)
    values[name].value = value
    values[name].using_default_value = False


def is_flags(value: object) -> bool:
    """Returns whether a value is absl's `FlagValues`, without importing absl."""
    return (type(value).__module__, type(value).__name__) == (
        "absl.flags._flagvalues",
        "FlagValues",
    )


def is_users_class(kind: type) -> bool:
    module = inspect.getmodule(kind)
    file = getattr(module, "__file__", None)
    return kind.__module__ == "__main__" or bool(file and modules.is_users(file))


def members(value: Any) -> Iterator[tuple[PlaceKind, Any, Any]]:
    """Yields the kind of step, the key and the value of each part of a container or user's object.

    An object with variables has one part, its weights, and absl's flags have one for each flag. Any
    other object of a library has none, since it would not survive being changed in part. Nor has a
    container of more than `MOST_MEMBERS` items.
    """
    kind = type(value)
    if frameworks.has_variables(kind):
        yield "weights", None, _member(value, "weights", None)
    elif is_flags(value):
        yield from (("flag", name, value[name].value) for name in value)
    elif issubclass(kind, dict | list | tuple):
        if len(value) <= MOST_MEMBERS:
            items = value.items() if issubclass(kind, dict) else enumerate(value)
            yield from (("item", key, item) for key, item in items if isinstance(key, str | int))
    elif kind.__name__ in ("Namespace", "SimpleNamespace") or is_users_class(kind):
        slots = [field.name for field in getattr(kind, "__dataclass_fields__", {}).values()]
        for name in dict.fromkeys([*getattr(value, "__dict__", ()), *slots]):
            yield "attribute", name, getattr(value, name, None)
