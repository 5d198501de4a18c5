"""The part of a callback that a checkpoint holds: the attributes that training has changed."""

import functools
import marshal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from raydist.engine.callbacks import protocol
from raydist.engine.callbacks.decoding import StateDecoder, Unrestorable
from raydist.engine.callbacks.encoding import (
    SeenArray,
    StateEncoder,
    Unstorable,
    attributes_of,
    kind_of,
    tagged,
)
from raydist.engine.callbacks.protocol import Callback
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.model.resolved import unique
from raydist.engine.types import KerasModel, Variable
from raydist.errors import CheckpointError
from raydist.util.log import logger

_OWN = "get_state()"
MADE = "on_train_begin()"
"""The key of what that method has made and training has left alone, once a job has ended."""
_FIX = "Keep such state as plain data, or give the callback get_state() and set_state(state)."

# What a checkpoint holds of a list of callbacks: each one's class name and its changed attributes.
StoredCallbacks = Sequence[Sequence[Any]]


class CallbackStates:
    """Saves and restores the states of a job's callbacks, which it matches by their class names."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._states: list[tuple[Callback, CallbackState]] = []
        self._warned_of: set[str] = set()

    def begin(
        self,
        model: KerasModel,
        on_train_begin: Callable[[Callback], None],
        *,
        is_stored: bool,
        has_first_rate: bool,
    ) -> None:
        """Calls `on_train_begin` for each callback, and tracks its state if the job `is_stored`."""
        self._states = []
        for callback in self._callbacks:
            begin = functools.partial(on_train_begin, callback)
            if is_stored:
                state = CallbackState(callback, model)
                state.begin(begin, has_first_rate=has_first_rate)
                self._states.append((callback, state))
            else:
                begin()

    def get(self, *, has_ended: bool) -> list[Any]:
        """Returns the `StoredCallbacks`, and warns once of each attribute that can't be stored."""
        stored = [
            (type(callback).__name__, state.get(has_ended=has_ended))
            for callback, state in self._states
        ]
        lost = {f"{kind}.{name}" for kind, attributes in stored for name in lost_in(attributes)}
        if new := ", ".join(sorted(lost - self._warned_of)):
            logger.warning("checkpoints can't hold %s, so the job can't be resumed. %s", new, _FIX)
        self._warned_of |= lost
        return stored

    def reset(self) -> None:
        """Undoes what training has changed in each callback."""
        for _, state in self._states:
            state.reset()

    def restore(
        self, model: KerasModel, stored: StoredCallbacks, *, is_finished: bool = False
    ) -> list[tuple[Callback, str]]:
        """Puts back the stored attributes, and returns each one for which that failed."""
        left = list(stored)
        failed = []
        for callback in self._callbacks:
            kinds = [kind for kind, _ in left]
            if (kind := type(callback).__name__) in kinds:
                _, attributes = left.pop(kinds.index(kind))
                names = restore(callback, model, attributes, is_finished=is_finished)
                failed += [(callback, name) for name in names]
        return failed

    def resume(self, model: KerasModel, stored: StoredCallbacks) -> None:
        """Puts back the stored attributes, and refuses to train on if any is missing."""
        failed = self.restore(model, stored)
        if lost := ", ".join(f"{type(callback).__name__}.{name}" for callback, name in failed):
            raise CheckpointError(
                f"The job can't be resumed, since its checkpoint doesn't hold {lost}. {_FIX} Or use "
                "a new model_dir."
            )

    def recall(self, model: KerasModel, stored: StoredCallbacks) -> None:
        """Puts back a finished job's attributes, and deletes each one that the checkpoint lacks."""
        for callback, name in self.restore(model, stored, is_finished=True):
            # Nothing trains on with it, so it is enough that the script can't use a wrong value.
            vars(callback).pop(name, None)
            logger.warning(
                "the checkpoint doesn't hold %s.%s, so the callback no longer has that attribute",
                type(callback).__name__,
                name,
            )


def is_any_missing(callbacks: Sequence[Callback], stored: StoredCallbacks) -> bool:
    """Tells whether a stored callback that training had changed is no longer among `callbacks`."""
    kinds = {type(callback).__name__ for callback in callbacks}
    return any(kind not in kinds and attributes.keys() - {MADE} for kind, attributes in stored)


class CallbackState:
    """Tells a callback's state from its settings, by what has changed since training began.

    A script that is run again makes all the rest anew, and so its edits to the callback count.
    """

    def __init__(self, callback: Callback, model: KerasModel) -> None:
        self._callback = callback
        self._model = model

    def begin(self, on_train_begin: Callable[[], None], *, has_first_rate: bool) -> None:
        """Calls `on_train_begin`, and notes what the callback holds after that.

        With `has_first_rate`, a resumed job shows that method the script's learning rate again.
        """
        before = self._attributes()
        used = list[int]()
        watched = self._variables(without_rate=has_first_rate)
        count = len(self._model.variables)
        with tf_compat.watching(watched, used.append):
            on_train_begin()
        now = self._attributes()
        self._made = [name for name in now if now[name] is not before.get(name, ...)]
        # What it has taken from the model is state: a later call would take it from the trained one.
        is_from_model = used or len(self._model.variables) != count
        kept = {name: x for name, x in now.items() if not (is_from_model and name in self._made)}
        self._dumps = {name: _dumped(value) for name, value in kept.items()}
        self._names = set(now)
        others = {name: value for name, value in now.items() if self._dumps.get(name) is None}
        first = StateEncoder(self._model).encode_all(others)
        self._first = {name: value for name, value in first.items() if name in kept}
        self._digests = {each.digest for each in _leaves(first) if isinstance(each, Unstorable)}

    def get(self, *, has_ended: bool = False) -> dict[str, Any]:
        """Returns the changed attributes as JSON and arrays. `lost_in` tells which have no such form."""
        encoder = StateEncoder(self._model)
        now = self._attributes()
        if protocol.keeps_own_state(self._callback):
            return dict(self._plain(encoder.encode_all({_OWN: self._callback.get_state()})))
        unsure = [name for name in now if not _is_same(now[name], self._dumps.get(name))]
        made = [name for name in self._made if has_ended and name in now]
        encoded = encoder.encode_all({name: now[name] for name in (*unsure, *made)})
        changed = _changed({name: encoded[name] for name in unsure}, self._first)
        if left := _changed({name: encoded[name] for name in made if name not in changed}, {}):
            changed[MADE] = left
        return dict(self._plain(changed))

    def reset(self) -> None:
        """Undoes what training has changed, but for what is in every state that `get` returns."""
        changed = self.get()
        encoder = StateEncoder(self._model)
        dumped = {name: marshal.loads(dump) for name in changed if (dump := self._dumps.get(name))}
        first = {name: self._first[name] for name in changed if name in self._first}
        restore(self._callback, self._model, self._plain(first | encoder.encode_all(dumped)))
        for name in changed.keys() - self._names:
            vars(self._callback).pop(name, None)

    def _attributes(self) -> dict[str, Any]:
        # The attributes of these two go with an open file or a line of the screen.
        is_output = protocol.is_a(self._callback, "CSVLogger", "ProgbarLogger")
        is_left_out = is_output or protocol.keeps_own_state(self._callback)
        return {} if is_left_out else attributes_of(self._callback)

    def _variables(self, *, without_rate: bool) -> list[Variable]:
        optimizer = getattr(self._model, "optimizer", None)
        found = [*self._model.variables, *getattr(optimizer, "variables", ())]
        kept = [each for each in found if not (without_rate and each.name == "learning_rate")]
        return unique(each for each in map(keras_compat.stored, kept) if each is not None)

    def _plain(self, encoded: Any) -> Any:
        if isinstance(encoded, dict):
            return {key: self._plain(item) for key, item in encoded.items()}
        if isinstance(encoded, list):
            return list(map(self._plain, encoded))
        if isinstance(encoded, Unstorable):
            is_kept = encoded.digest is None or encoded.digest in self._digests
            return tagged("kept" if is_kept else "lost", encoded.kind)
        return encoded.array if isinstance(encoded, SeenArray) else encoded


def lost_in(stored: Mapping[str, Any]) -> list[str]:
    """Returns the attributes whose state could not be stored."""
    return [name for name, value in stored.items() if name != MADE and "lost" in _kinds(value)]


def restore(
    callback: Callback, model: KerasModel, stored: Mapping[str, Any], *, is_finished: bool = False
) -> list[str]:
    """Puts stored attributes back, and returns those for which that could not be done.

    A call that `is_finished` sends no `on_train_begin`, so what that would make is put back too.
    """
    decoder = StateDecoder(model)
    encoder = StateEncoder(model)
    failed = lost_in(stored)
    if protocol.keeps_own_state(callback):
        # The callback may have got these methods for the sake of this very checkpoint.
        failed = [_OWN] if _OWN in failed else []
        if _OWN in stored and not failed:
            callback.set_state(decoder.decode(stored[_OWN]))
    made = stored.get(MADE, {}) if is_finished else {}
    for name, value in {**made, **stored}.items():
        if name in (_OWN, MADE) or "lost" in _kinds(value):
            continue
        old = attributes_of(callback).get(name)
        # A file that `on_train_begin` has opened again must outlive the `None` of `on_train_end`.
        is_empty = isinstance(value, list | dict | None) and not value
        if is_empty and any(isinstance(each, Unstorable) for each in _leaves(encoder.encode(old))):
            continue
        try:
            vars(callback).update({name: decoder.decode(value, old)})
        except Unrestorable:
            failed += [] if name in made else [name]
    # Keras gives min_delta its sign when it picks a monitor_op, and will pick again.
    if getattr(callback, "monitor_op", True) is None and "min_delta" in stored:
        callback.min_delta = abs(callback.min_delta)
    return sorted(failed)


def _dumped(value: object) -> bytes | None:
    """Dumps nested lists and dicts of plain values, many times faster than they can be encoded."""
    try:
        return marshal.dumps(value, 2) if isinstance(value, list | dict) else None
    except ValueError:
        return None


def _is_same(value: object, dump: bytes | None) -> bool:
    return dump is not None and dump == _dumped(value)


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
    return isinstance(encoded, Unstorable) and encoded.digest is None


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
