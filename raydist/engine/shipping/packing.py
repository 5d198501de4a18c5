"""Pickles the parcels of one call of `fit`, so that what they share is one object on a worker too."""

import contextvars
import functools
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.compat import keras_compat, pickling
from raydist.engine.model import reachable
from raydist.engine.shipping import resources
from raydist.engine.types import Tensor, Variable
from raydist.errors import ConfigError, ModelError

Shared = dict[int, Any]
"""What a worker has unpickled so far, by the ids of the caller's objects."""
Packed = Callable[[Shared], Any]
"""It can be pickled, and gives its value."""
Serialize = Callable[[object, Callable[[object], Any]], Callable[[], Any]]
"""Takes a value and a reducer, and returns what unpickles it with the settings that its code reads."""

_shared: contextvars.ContextVar[Shared] = contextvars.ContextVar("shared")
_STATEFUL = (keras.Variable, tf.Variable, keras_compat.Saveable, resources.TfResource)


class Packer:
    """Each worker opens the first parcel before any other, so the others only name what is in it.

    Args:
        hollow: Keras variables that keep their shape, but come with no rows.

    Attributes:
        writers: By id, the handles of the summary writers that stay in this process.
    """

    def __init__(self, serialize: Serialize, hollow: Collection[Variable]) -> None:
        self._serialize = serialize
        self._hollow = {id(each) for variable in hollow for each in (variable, variable.value)}
        # It keeps them alive, so that no id comes twice.
        self._met: dict[int, object] = {}
        self._in_first: set[int] = set()
        self.writers: dict[int, Tensor] = {}

    def pack(self, value: object, code: Mapping[str, object]) -> Packed:
        """`code` is the user's objects in it that workers call, by what an error calls each."""
        try:
            parcel = self._pack(value, list(code.values()))
        except ConfigError as error:
            raise self._refusal(code) or error from None
        self._in_first = self._in_first or set(self._met)
        return parcel

    def _pack(self, value: object, code: list[object]) -> Packed:
        # A worker's own import of a module would make other variables than the job's.
        named = reachable.find({"code": code}).globals.items()
        bound = {
            place: each for place, each in named if place[0] != "__main__" and _has_state(each)
        }
        return functools.partial(_open, self._serialize((value, bound), self._reduce))

    def _refusal(self, code: Mapping[str, object]) -> ModelError | None:
        for name, each in code.items():
            try:
                self._pack(each, [each])
            except ConfigError as error:
                return ModelError(
                    f"{name} can't be sent to workers: {error.__cause__ or error}. Keep such objects "
                    "out of what it holds and names, or have it make them when it is first called."
                )
        return None

    def _reduce(self, obj: object) -> Any:
        if id(obj) in self._in_first:
            return _known, (id(obj),)
        reduced = pickling.reduce(obj, is_hollow=id(obj) in self._hollow)
        if not isinstance(obj, _STATEFUL):
            return reduced or NotImplemented
        make, arguments, *rest = reduced or resources.reduce(obj)
        self._met[id(obj)] = obj
        return _once, (id(obj), make, arguments), *rest


def _has_state(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else value
    inside = members if isinstance(value, dict | list | tuple) else [value]
    return any(isinstance(each, _STATEFUL) for each in inside)  # type: ignore[attr-defined]


def _known(number: int) -> object:
    return _shared.get()[number]


def _once(number: int, make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    shared = _shared.get()
    if number not in shared:
        shared[number] = make(*arguments)
    return shared[number]


def _open(unpickle: Callable[[], Any], shared: Shared) -> Any:
    token = _shared.set(shared)
    try:
        value, bound = unpickle()
    finally:
        _shared.reset(token)
    for (module, name), each in bound.items():
        if module in sys.modules:
            vars(sys.modules[module]).update({name: each})
    return value
