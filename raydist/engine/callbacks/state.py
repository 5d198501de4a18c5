"""Saves and restores a callback's state, which is the attributes that training has changed."""

import functools
import marshal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from raydist.engine.callbacks import protocol
from raydist.engine.callbacks.decoding import StateDecoder, Unrestorable
from raydist.engine.callbacks.encoding import (
    DigestedArray,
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

# The key of the state of a callback that has its own `get_state`.
_OWN_STATE = "get_state()"
# The key, in a finished job, of the attributes that this method set and training left unchanged.
_SET_BY_BEGIN = "on_train_begin()"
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
        """Restores the stored attributes. Returns the callback and name of each one that failed."""
        left = list(stored)
        failed = []
        for callback in self._callbacks:
            kinds = [kind for kind, _ in left]
            kind = type(callback).__name__
            if kind in kinds:
                _, attributes = left.pop(kinds.index(kind))
                names = restore(callback, model, attributes, is_finished=is_finished)
                failed += [(callback, name) for name in names]
        return failed

    def resume(self, model: KerasModel, stored: StoredCallbacks) -> None:
        """Restores the stored attributes, and refuses to resume the job if any is missing."""
        failed = self.restore(model, stored)
        if lost := ", ".join(f"{type(callback).__name__}.{name}" for callback, name in failed):
            raise CheckpointError(
                f"The job can't be resumed, since its checkpoint doesn't hold {lost}. {_FIX} Or use "
                "a new model_dir."
            )

    def recall(self, model: KerasModel, stored: StoredCallbacks) -> None:
        """Puts back a finished job's attributes, and deletes each one that the checkpoint lacks."""
        for callback, name in self.restore(model, stored, is_finished=True):
            # No training follows, so it is enough that the script can't read a wrong value.
            vars(callback).pop(name, None)
            logger.warning(
                "the checkpoint doesn't hold %s.%s, so the callback no longer has that attribute",
                type(callback).__name__,
                name,
            )


def is_any_missing(callbacks: Sequence[Callback], stored: StoredCallbacks) -> bool:
    """Returns whether a stored callback that training had changed is not among `callbacks`."""
    kinds = {type(callback).__name__ for callback in callbacks}
    return any(
        kind not in kinds and attributes.keys() - {_SET_BY_BEGIN} for kind, attributes in stored
    )


class CallbackState:
    """Tracks one callback's state: the attributes that have changed since training began.

    Its other attributes are settings. A script that is run again makes those anew, so an edit to
    them takes effect.
    """

    def __init__(self, callback: Callback, model: KerasModel) -> None:
        self._callback = callback
        self._model = model

    def begin(self, on_train_begin: Callable[[], None], *, has_first_rate: bool) -> None:
        """Calls `on_train_begin`, and records the attributes after it as the baseline.

        `has_first_rate` says that a resumed job shows that method the script's learning rate again,
        so reading the rate doesn't count as reading the model.
        """
        before = self._attributes()
        used = list[int]()
        watched = self._variables(without_rate=has_first_rate)
        count = len(self._model.variables)
        with tf_compat.watching(watched, used.append):
            on_train_begin()
        now = self._attributes()
        self._set_by_begin = [name for name in now if now[name] is not before.get(name, ...)]
        # Values read from the model are state, since a resumed job would read the trained model.
        is_from_model = used or len(self._model.variables) != count
        kept = {
            name: x for name, x in now.items() if not (is_from_model and name in self._set_by_begin)
        }
        self._baseline_dumps = {name: _dumped(value) for name, value in kept.items()}
        self._baseline_names = set(now)
        others = {
            name: value for name, value in now.items() if self._baseline_dumps.get(name) is None
        }
        first = StateEncoder(self._model).encode_all(others)
        self._baseline = {name: value for name, value in first.items() if name in kept}
        self._baseline_digests = {
            each.digest for each in _leaves(first) if isinstance(each, Unstorable)
        }

    def get(self, *, has_ended: bool = False) -> dict[str, Any]:
        """Returns the changed attributes as JSON and arrays. See `lost_in` for the rest."""
        encoder = StateEncoder(self._model)
        now = self._attributes()
        if protocol.keeps_own_state(self._callback):
            return dict(self._plain(encoder.encode_all({_OWN_STATE: self._callback.get_state()})))
        maybe_changed = [
            name for name in now if not _is_same(now[name], self._baseline_dumps.get(name))
        ]
        made = [name for name in self._set_by_begin if has_ended and name in now]
        encoded = encoder.encode_all({name: now[name] for name in (*maybe_changed, *made)})
        changed = _changed({name: encoded[name] for name in maybe_changed}, self._baseline)
        unchanged = {name: encoded[name] for name in made if name not in changed}
        if with_state := _changed(unchanged, {}):
            changed[_SET_BY_BEGIN] = with_state
        return dict(self._plain(changed))

    def reset(self) -> None:
        """Undoes training's changes to the callback.

        Attributes that `on_train_begin` took from the model stay, since every stored state has
        them.
        """
        changed = self.get()
        encoder = StateEncoder(self._model)
        dumps = {name: self._baseline_dumps.get(name) for name in changed}
        dumped = {name: marshal.loads(dump) for name, dump in dumps.items() if dump}
        first = {name: self._baseline[name] for name in changed if name in self._baseline}
        restore(self._callback, self._model, self._plain(first | encoder.encode_all(dumped)))
        for name in changed.keys() - self._baseline_names:
            vars(self._callback).pop(name, None)

    def _attributes(self) -> dict[str, Any]:
        # The attributes of these two only describe an open file or a line on the screen.
        is_output = protocol.is_a(self._callback, "CSVLogger", "ProgbarLogger")
        is_left_out = is_output or protocol.keeps_own_state(self._callback)
        return {} if is_left_out else attributes_of(self._callback)

    def _variables(self, *, without_rate: bool) -> list[Variable]:
        optimizer = getattr(self._model, "optimizer", None)
        found = [*self._model.variables, *getattr(optimizer, "variables", ())]
        kept = [each for each in found if not (without_rate and each.name == "learning_rate")]
        return unique(each for each in map(keras_compat.stored, kept) if each is not None)

    def _plain(self, encoded: Any) -> Any:
        """Replaces the encoder's markers with data that a checkpoint can hold.

        An unstorable value is tagged "kept" if it has no state or is unchanged, and otherwise
        "lost".
        """
        if isinstance(encoded, dict):
            return {key: self._plain(item) for key, item in encoded.items()}
        if isinstance(encoded, list):
            return list(map(self._plain, encoded))
        if isinstance(encoded, Unstorable):
            is_kept = encoded.digest is None or encoded.digest in self._baseline_digests
            return tagged("kept" if is_kept else "lost", encoded.kind)
        return encoded.array if isinstance(encoded, DigestedArray) else encoded


def lost_in(stored: Mapping[str, Any]) -> list[str]:
    """Returns the attributes whose state could not be stored."""
    return [
        name for name, value in stored.items() if name != _SET_BY_BEGIN and "lost" in _kinds(value)
    ]


def restore(
    callback: Callback, model: KerasModel, stored: Mapping[str, Any], *, is_finished: bool = False
) -> list[str]:
    """Restores a callback's stored attributes, and returns the names of those that failed.

    A call that `is_finished` sends no `on_train_begin`, so the attributes that this method would
    set are restored too.
    """
    decoder = StateDecoder(model)
    encoder = StateEncoder(model)
    failed = lost_in(stored)
    if protocol.keeps_own_state(callback):
        # The user may have added these methods in order to resume from this very checkpoint.
        failed = [_OWN_STATE] if _OWN_STATE in failed else []
        if _OWN_STATE in stored and not failed:
            callback.set_state(decoder.decode(stored[_OWN_STATE]))
    made = stored.get(_SET_BY_BEGIN, {}) if is_finished else {}
    for name, value in {**made, **stored}.items():
        if name in (_OWN_STATE, _SET_BY_BEGIN) or "lost" in _kinds(value):
            continue
        old = attributes_of(callback).get(name)
        # `on_train_end` may have stored `None`, which must not replace a newly opened file.
        is_empty = isinstance(value, list | dict | None) and not value
        if is_empty and any(isinstance(each, Unstorable) for each in _leaves(encoder.encode(old))):
            continue
        try:
            vars(callback).update({name: decoder.decode(value, old)})
        except Unrestorable:
            if name not in made:
                failed.append(name)
    # Keras gives min_delta its sign when it picks a monitor_op, and will pick again.
    if getattr(callback, "monitor_op", True) is None and "min_delta" in stored:
        callback.min_delta = abs(callback.min_delta)
    return sorted(failed)


def _dumped(value: object) -> bytes | None:
    """Serializes nested lists and dicts of plain values, or returns `None` for anything else.

    Comparing such dumps is many times faster than encoding the values.
    """
    try:
        return marshal.dumps(value, 2) if isinstance(value, list | dict) else None
    except ValueError:
        return None


def _is_same(value: object, dump: bytes | None) -> bool:
    return dump is not None and dump == _dumped(value)


def _changed(now: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the encoded values that differ from `first`.

    For an object that was there from the start, only the changed members are included.
    """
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
    """Returns whether an encoded value holds only files, functions and the like."""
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
