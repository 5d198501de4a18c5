"""Pickles the payloads of one call of `fit`, so that workers keep shared objects shared."""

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
"""The objects that a worker has unpickled so far, by the ids of the caller's originals."""
Packed = Callable[[Shared], Any]
"""A payload: a picklable function that returns the packed value on a worker."""
Serialize = Callable[[object, Callable[[object], Any]], Callable[[], Any]]
"""Pickles a value with a reducer, and the settings that its code reads. Returns the unpickler."""

_shared: contextvars.ContextVar[Shared] = contextvars.ContextVar("shared")
_STATEFUL = (keras.Variable, tf.Variable, keras_compat.Saveable, resources.TfResource)


class Packer:
    """Pickles payloads for workers, keeping the identity of variables and Keras objects.

    Each worker unpickles the first payload before any other, so later ones only refer to its
    objects.

    Args:
        shape_only: The Keras variables that keep their shape, but are sent without their values.

    Attributes:
        writers: The handles of the summary writers that stay in this process, by id.
    """

    def __init__(self, serialize: Serialize, shape_only: Collection[Variable]) -> None:
        self._serialize = serialize
        self._shape_only = {
            id(each) for variable in shape_only for each in (variable, variable.value)
        }
        # This keeps every pickled object alive, so that no id is reused.
        self._pickled: dict[int, object] = {}
        self._in_first: set[int] = set()
        self.writers: dict[int, Tensor] = {}

    def pack(self, value: object, code: Mapping[str, object]) -> Packed:
        """Pickles `value`, and returns the function that unpickles it on a worker.

        Args:
            code: The user's objects in `value` that workers call, by the name that an error gives
                each.
        """
        try:
            payload = self._pack(value, list(code.values()))
        except ConfigError as error:
            raise self._refusal(code) or error from None
        self._in_first = self._in_first or set(self._pickled)
        return payload

    def _pack(self, value: object, code: list[object]) -> Packed:
        # A module that a worker imports makes its own variables, so its globals must be rebound.
        named = reachable.find({"code": code}).globals.items()
        bound = {
            place: each for place, each in named if place[0] != "__main__" and _has_state(each)
        }
        return functools.partial(_open, self._serialize((value, bound), self._reduce))

    def _refusal(self, code: Mapping[str, object]) -> ModelError | None:
        """Returns an error that names the first of these objects that can't be pickled, if any."""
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
        reduced = pickling.reduce(obj, shape_only=id(obj) in self._shape_only)
        if not isinstance(obj, _STATEFUL):
            return reduced or NotImplemented
        make, arguments, *rest = reduced or resources.reduce(obj)
        self._pickled[id(obj)] = obj
        return _once, (id(obj), make, arguments), *rest


def _has_state(value: object) -> bool:
    members = value.values() if isinstance(value, dict) else value
    inside = members if isinstance(value, dict | list | tuple) else [value]
    return any(isinstance(each, _STATEFUL) for each in inside)  # type: ignore[attr-defined]


def _known(number: int) -> object:
    """Returns the worker's copy of an object that came with the first payload."""
    return _shared.get()[number]


def _once(number: int, make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    """Returns the worker's copy of an object, and makes it unless another payload has."""
    shared = _shared.get()
    if number not in shared:
        shared[number] = make(*arguments)
    return shared[number]


def _open(unpickle: Callable[[], Any], shared: Shared) -> Any:
    """Unpickles a payload, and rebinds the module globals that refer to the job's state."""
    token = _shared.set(shared)
    try:
        value, bound = unpickle()
    finally:
        _shared.reset(token)
    for (module, name), each in bound.items():
        if module in sys.modules:
            vars(sys.modules[module]).update({name: each})
    return value
