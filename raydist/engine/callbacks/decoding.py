"""Restores the values of a callback that `encoding.py` has turned into JSON and arrays."""

import collections
import contextlib
import queue
import random
import sys
import types
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from raydist.engine.callbacks.encoding import (
    ITEMS,
    KIND,
    MAPPINGS,
    SEQUENCES,
    SIMPLE,
    StateEncoder,
    attributes_of,
    kind_of,
)
from raydist.engine.types import KerasModel
from raydist.recipe.code import is_users_code

_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str)}


class Unrestorable(Exception):
    """Signals that a stored value needs an object that the callback lacks, such as a model."""


class StateDecoder:
    """Decodes stored values. It calls no code that the checkpoint chooses."""

    def __init__(self, model: KerasModel) -> None:
        self._encoder = StateEncoder(model)
        self._shared: dict[int, Any] = {}

    def decode(self, stored: Any, old: Any = None) -> Any:
        """Returns the value that `stored` encodes. `old` is the value that it replaces.

        Where possible it updates `old` in place, since the program may hold the same list or object
        elsewhere.
        """
        kind = kind_of(stored)
        if kind == "kept":
            return old
        if kind == "shared":
            if stored["number"] not in self._shared:
                self._shared[stored["number"]] = self.decode(stored["value"], old)
            return self._shared[stored["number"]]
        if kind == "queue":
            if not isinstance(old, queue.Queue):
                raise Unrestorable
            self.decode(stored["value"], old.queue)
            return old
        if kind == "variables" or isinstance(old, keras.Variable | tf.Variable):
            return self._assign(stored["value"] if kind == "variables" else [stored], old)
        if kind is None:
            return self._decode_plain(stored, old)
        value = stored["value"]
        if kind == "object":
            return self._decode_object(stored, old)
        if kind in MAPPINGS:
            is_alike = isinstance(old, MAPPINGS[kind])
            return self._decode_plain(value, old if is_alike else _empty_mapping(stored))
        if kind in SEQUENCES:
            return self._decode_sequence(stored, old)
        return _decode_leaf(stored, self.decode(value), old)

    def _decode_object(self, stored: dict[str, Any], old: Any) -> Any:
        kind = _find_class(stored["of"], old)
        owner = old if type(old) is kind else _blank(kind)
        for name, member in stored["value"].items():
            vars(owner).update({name: self.decode(member, attributes_of(owner).get(name))})
        return owner

    def _decode_plain(self, stored: Any, old: Any) -> Any:
        if isinstance(stored, list):
            items = self._decode_items(stored, old)
            if not isinstance(old, list):
                return items
            old[:] = items
            return old
        if isinstance(stored, dict):
            old = old if isinstance(old, dict) else {}
            pairs = [(self.decode(key), item) for key, item in stored.get(ITEMS, stored.items())]
            found = {key: self.decode(item, old.get(key)) for key, item in pairs}
            old.clear()
            for key, item in found.items():
                old[key] = item
            return old
        return stored

    def _decode_items(self, stored: list[Any], old: Any) -> list[Any]:
        olds = list(old) if isinstance(old, list | tuple | collections.deque) else []
        # `[[]] * 3` holds one list three times. Updating that in place would mix three values.
        olds = olds if len(set(map(id, olds))) == len(olds) else []
        return [self.decode(x, olds[at] if at < len(olds) else None) for at, x in enumerate(stored)]

    def _decode_sequence(self, stored: dict[str, Any], old: Any) -> Any:
        kind = SEQUENCES[stored[KIND]]
        items = self._decode_items(stored["value"], old)
        if "of" in stored:
            with contextlib.suppress(Unrestorable):
                return tuple.__new__(_find_class(stored["of"], old), items)
        if kind is set and isinstance(old, set):
            old.clear()
            old.update(items)
            return old
        if kind is collections.deque and isinstance(old, collections.deque):
            old.clear()
            old.extend(items)
            return old
        return kind(items, stored["maxlen"]) if "maxlen" in stored else kind(items)

    def _assign(self, stored: list[Any], old: Any) -> Any:
        """Assigns stored values to the variables of `old` that aren't the model's."""
        variables = self._encoder.own_variables(old)
        values = list(map(self.decode, stored))
        if variables == []:
            return old  # All its variables are the model's, which are restored with the model.
        shapes = [tuple(each.shape) for each in variables or ()]
        if variables is None or shapes != list(map(np.shape, values)):
            raise Unrestorable
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        return old


def _empty_mapping(stored: Mapping[str, Any]) -> Any:
    """Returns a new mapping of the stored kind. A `defaultdict` needs a built-in factory."""
    if stored[KIND] != "defaultdict":
        return MAPPINGS[stored[KIND]]()
    if stored["factory"] not in _FACTORIES:
        raise Unrestorable
    return collections.defaultdict(_FACTORIES[stored["factory"]])


def _decode_leaf(stored: Mapping[str, Any], value: Any, old: Any) -> Any:
    """Builds a value that is no container, such as an array or a date, from its decoded data."""
    kind = stored[KIND]
    if kind in SIMPLE:
        _, _, from_plain = SIMPLE[kind]
        return from_plain(value)
    if kind in ("array", "scalar"):
        array = np.fromiter(value, stored["dtype"]).reshape(stored["shape"])
        return array[()] if kind == "scalar" else array
    if kind == "tensor":
        return tf.constant(value, stored["dtype"])
    if kind == "enum":
        return _find_class(stored["of"], old)[value]
    if kind == "random":
        return _with_random_state(stored["of"], value, old)
    if kind in ("DataFrame", "Series"):
        frame = pa.ipc.open_stream(value).read_pandas()
        return frame if kind == "DataFrame" else frame["values"].rename(stored["name"])
    raise Unrestorable


def _with_random_state(kind: str, state: Any, old: Any) -> Any:
    makers = {"Random": random.Random, "RandomState": np.random.RandomState}
    generator: Any = (
        old if type(old).__name__ == kind else makers.get(kind, np.random.default_rng)()
    )
    if kind == "Generator":
        generator.bit_generator.state = state
    elif kind == "Random":
        generator.setstate(state)
    else:
        generator.set_state(state)
    return generator


def _find_class(name: str, old: object) -> Any:
    """Returns the class of that name, which is `old`'s, the user's own or a `Namespace`.

    It looks only in modules that are loaded, and imports nothing.
    """
    module, _, path = name.partition(":")
    if type(old).__qualname__ == path:
        return type(old)
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if found is not None else None
    if not (isinstance(found, type) and (is_users_code(found) or path.endswith("Namespace"))):
        raise Unrestorable
    return found


def _blank(kind: type) -> object:
    """Returns an instance without calling the class's `__init__`."""
    return types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
