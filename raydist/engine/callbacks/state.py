"""The part of a callback that a checkpoint holds: the attributes that training has changed."""

from collections.abc import Iterator, Mapping
from typing import Any

from raydist.engine.callbacks import protocol
from raydist.engine.callbacks.protocol import Callback
from raydist.engine.callbacks.values import (
    Decoder,
    Encoder,
    Opaque,
    Unrestorable,
    Values,
    kind_of,
    tagged,
)
from raydist.engine.types import KerasModel

_OWN = "get_state()"


class CallbackState:
    """Tells a callback's state from its settings, by what has changed since it was made.

    Make it after `on_train_begin`, with the attributes that were there `before`. A script that is
    run again makes all the rest anew, and so its edits to the callback's arguments count.
    """

    def __init__(self, callback: Callback, model: KerasModel, before: Mapping[str, Any]) -> None:
        self._callback, self._model = callback, model
        self._first = self._encoded()
        self._digests = {each.digest for each in _leaves(self._first) if isinstance(each, Opaque)}
        # A later `on_train_begin` would copy the trained weights in place of the first ones.
        shapes = {tuple(weight.shape) for weight in model.weights}
        for name in [name for name in self._first if vars(callback)[name] is not before.get(name)]:
            arrays = [x.array for x in _leaves(self._first.get(name)) if isinstance(x, Values)]
            if arrays and all(array.shape in shapes for array in arrays):
                del self._first[name]

    def get(self) -> dict[str, Any]:
        """Returns the changed attributes as JSON and arrays. `lost_in` tells which have no such form."""
        if protocol.keeps_own_state(self._callback):
            return {_OWN: self._plain(Encoder(self._model).encode(self._callback.get_state()))}
        return dict(self._plain(_changed(self._encoded(), self._first)))

    def _encoded(self) -> dict[str, Any]:
        # The attributes of these two go with an open file or a line of the screen.
        is_output = protocol.is_a(self._callback, "CSVLogger", "ProgbarLogger")
        if is_output or protocol.keeps_own_state(self._callback):
            return {}
        return Encoder(self._model).members(self._callback)

    def _plain(self, encoded: Any) -> Any:
        if isinstance(encoded, dict):
            return {key: self._plain(item) for key, item in encoded.items()}
        if isinstance(encoded, list):
            return list(map(self._plain, encoded))
        if isinstance(encoded, Opaque):
            is_kept = encoded.digest is None or encoded.digest in self._digests
            return tagged("kept" if is_kept else "lost", encoded.kind)
        return encoded.array if isinstance(encoded, Values) else encoded


def lost_in(stored: Mapping[str, Any]) -> list[str]:
    """Returns the attributes whose state could not be stored."""
    return [name for name, value in stored.items() if "lost" in _kinds(value)]


def restore(callback: Callback, model: KerasModel, stored: Mapping[str, Any]) -> list[str]:
    """Puts stored attributes back. Returns those for which that could not be done."""
    decoder, encoder, failed = Decoder(model), Encoder(model), lost_in(stored)
    if protocol.keeps_own_state(callback):
        # The callback may have got these methods for the sake of this very checkpoint.
        failed = [_OWN] if _OWN in failed else []
        if _OWN in stored and not failed:
            callback.set_state(decoder.decode(stored[_OWN]))
    for name in stored.keys() - {_OWN, *lost_in(stored)}:
        old = vars(callback).get(name)
        # A file that `on_train_begin` has opened again must outlive the `None` of `on_train_end`.
        is_in_use = not stored[name] if type(stored[name]) in (list, dict, type(None)) else False
        if is_in_use and any(isinstance(each, Opaque) for each in _leaves(encoder.encode(old))):
            continue
        try:
            vars(callback).update({name: decoder.decode(stored[name], old)})
        except Unrestorable:
            failed.append(name)
    # Keras gives min_delta its sign when it picks a monitor_op, and will pick again.
    if getattr(callback, "monitor_op", True) is None and "min_delta" in stored:
        callback.min_delta = abs(callback.min_delta)
    return sorted(failed)


def _changed(now: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """Of an object that was there from the start, only the members that changed are kept."""
    found = {}
    for name, value in now.items():
        before = first.get(name, ...)
        if value is before or value == before or _is_stateless(value):
            continue
        if kind_of(value) == kind_of(before) == "object" and value["of"] == before["of"]:
            value = value | {"value": _changed(value["value"], before["value"])}
        found[name] = value
    return found


def _is_stateless(encoded: Any) -> bool:
    """Tells a value that holds only files, functions and the like."""
    if kind_of(encoded) in ("tuple", "set"):
        encoded = encoded["value"]
    if isinstance(encoded, list) or (isinstance(encoded, dict) and not kind_of(encoded)):
        items = encoded.values() if isinstance(encoded, dict) else encoded
        return bool(encoded) and all(map(_is_stateless, items))
    return isinstance(encoded, Opaque) and encoded.digest is None


def _leaves(encoded: Any) -> Iterator[Any]:
    if isinstance(encoded, dict | list):
        for item in encoded.values() if isinstance(encoded, dict) else encoded:
            yield from _leaves(item)
    else:
        yield encoded


def _kinds(stored: Any) -> set[str | None]:
    if not isinstance(stored, dict | list):
        return set()
    inside = stored.values() if isinstance(stored, dict) else stored
    return {kind_of(stored)}.union(*map(_kinds, inside))
