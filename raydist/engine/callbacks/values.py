"""Turns a callback's values into JSON and arrays and back, since a checkpoint holds no pickle.

Numbers, text, arrays, lists and dicts with text keys stand as they are. Any other value becomes a
dict with its `KIND` and a `value` that is encoded in turn.
"""

import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import inspect
import io
import pathlib
import pickle
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from raydist.data.options import is_a
from raydist.engine.compat import tf_compat
from raydist.engine.model import reachable
from raydist.engine.types import Array, KerasModel, Variable
from raydist.recipe import rows
from raydist.recipe.code import is_users_code

KIND = "raydist.kind"
# JSON has only text as keys.
_ITEMS = "raydist.items"
# Their objects show or send what they are given, and training never depends on what they hold.
_OUTPUTS = {
    "matplotlib",
    "logging",
    "tqdm",
    "rich",
    "IPython",
    "ipywidgets",
    "plotly",
    "tensorflow",
}
_SEQUENCES: dict[str, Any] = {
    each.__name__: each for each in (tuple, set, frozenset, collections.deque)
}
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str)}
_MAPPINGS: dict[str, Any] = {
    each.__name__: each
    for each in (collections.Counter, collections.defaultdict, collections.OrderedDict, dict)
}
# By kind: its class, the way to plain data, and the way back.
_SIMPLE: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bytes": (bytes, lambda x: np.frombuffer(x, np.uint8), bytes),
    "complex": (complex, lambda x: [x.real, x.imag], lambda x: complex(*x)),
    "range": (range, lambda x: [x.start, x.stop, x.step], lambda x: range(*x)),
    "path": (pathlib.Path, str, pathlib.Path),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda x: datetime.timedelta(*x),
    ),
}


@dataclasses.dataclass(frozen=True)
class Values:
    """An array, with a digest of what it held when it was seen. It may be written to in place."""

    array: Array = dataclasses.field(compare=False)
    digest: int


@dataclasses.dataclass(frozen=True)
class Opaque:
    """A value that can't be stored.

    Attributes:
        digest: Changes with its state. It is `None` for what has none to lose, such as a file, a
            function or the model.
    """

    kind: str
    digest: object = None


class Unrestorable(Exception):
    """A stored value needs an object that the callback doesn't have, such as a copy of the model."""


def tagged(kind: str, value: object = None, **more: object) -> dict[str, Any]:
    return {KIND: kind, "value": value, **more}


def kind_of(encoded: object) -> str | None:
    return encoded.get(KIND) if isinstance(encoded, dict) else None


class Encoder:
    """Encodes values as they are now, with `Values` for arrays and `Opaque` for what has no form."""

    def __init__(self, model: KerasModel) -> None:
        self._model, self._parents = model, set[int]()

    def encode(self, value: Any) -> Any:
        if type(value) in (int, float, str, bool, types.NoneType):
            return value
        if id(value) in self._parents or value is self._model:
            return Opaque(type(value).__name__)
        self._parents.add(id(value))
        try:
            return self._encode_array(value) or self._encode_other(value)
        finally:
            self._parents.remove(id(value))

    def members(self, owner: object) -> dict[str, Any]:
        # Keras sets these two on each callback.
        given = ("_model", "params") if isinstance(owner, keras.callbacks.Callback) else ()
        return {name: self.encode(x) for name, x in vars(owner).items() if name not in given}

    def own_variables(self, value: Any) -> list[Variable] | None:
        """Returns the variables that it holds and the model doesn't, if it is of a kind that has any."""
        if isinstance(value, keras.Variable | tf.Variable):
            found = [value]
        elif isinstance(value, keras.random.SeedGenerator | tf.random.Generator):
            found = [value.state]
        elif isinstance(value, keras.Layer | keras.Metric | keras.Optimizer | tf.Module):
            found = value.variables
        else:
            return None
        return [each for each in found if id(each) not in self._of_model]

    @functools.cached_property
    def _of_model(self) -> set[int]:
        return set(map(id, reachable.find({"model": self._model}).all_variables()))

    def _encode_array(self, value: Any) -> Any:
        if isinstance(value, tf.Tensor) and value.dtype not in (tf.variant, tf.resource):
            return tagged("tensor", self.encode(tf_compat.view(value)), dtype=value.dtype.name)
        if not isinstance(value, np.ndarray | np.generic):
            return None
        array = np.asarray(value)
        is_native = (
            array.dtype.kind in "biuf" and array.dtype.itemsize <= 8 and array.dtype.isnative
        )
        if array.ndim and (is_native or array.dtype.name == "bfloat16"):
            return Values(array, rows.digest(array))
        if array.dtype.names or array.dtype.name.startswith(("float128", "complex256", "void")):
            return None
        items = array.astype(np.int64) if array.dtype.kind in "mM" else array
        dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return tagged(kind, self.encode(items.ravel().tolist()), dtype=dtype, shape=[*array.shape])

    def _encode_other(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return tagged("enum", value.name, of=_class_name(value))
        if isinstance(value, list):
            return list(map(self.encode, value))
        if isinstance(value, dict):
            return self._encode_dict(value)
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                more = {"of": _class_name(value)} if hasattr(value, "_fields") else {}
                more |= {"maxlen": value.maxlen} if name == "deque" else {}
                return tagged(name, list(map(self.encode, value)), **more)
        for name, (kind, to_plain, _) in _SIMPLE.items():
            if isinstance(value, kind):
                return tagged(name, self.encode(to_plain(value)))
        if (variables := self.own_variables(value)) is not None:
            held = [self.encode(np.asarray(each.numpy())) for each in variables]
            return tagged("variables", held) if held else Opaque(type(value).__name__)
        if (state := _random_state(value)) is not None:
            return tagged("random", self.encode(state), of=type(value).__name__)
        if (table := _table_bytes(value)) is not None:
            label = self.encode(value.name) if value.ndim == 1 else None
            return tagged(type(value).__name__, self.encode(table), name=label)
        if _is_plain_object(value):
            return tagged("object", self.members(value), of=_class_name(value))
        return Opaque(type(value).__name__, _state_digest(value))

    def _encode_dict(self, value: dict[Any, Any]) -> Any:
        name = next(name for name, kind in _MAPPINGS.items() if isinstance(value, kind))
        if all(type(key) is str and not key.startswith("raydist.") for key in value):
            items = {key: self.encode(item) for key, item in value.items()}
        else:
            items = {_ITEMS: [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return items if name == "dict" else tagged(name, items, factory=factory)


class Decoder:
    """Gives back the values that were stored. It calls no code that the checkpoint chooses."""

    def __init__(self, model: KerasModel) -> None:
        self._encoder = Encoder(model)

    def decode(self, stored: Any, old: Any = None) -> Any:
        """Changes `old` in place where it can, since the program may hold the same list or object."""
        kind = kind_of(stored)
        if kind == "kept":
            return old
        if kind == "variables" or isinstance(old, keras.Variable | tf.Variable):
            return self._assign(stored["value"] if kind == "variables" else [stored], old)
        if kind is None:
            return self._decode_plain(stored, old)
        value = stored["value"]
        if kind == "object":
            kind_wanted = _find_class(stored["of"], old)
            owner = old if type(old) is kind_wanted else _blank(kind_wanted)
            for name, member in value.items():
                vars(owner).update({name: self.decode(member, vars(owner).get(name))})
            return owner
        if kind in _MAPPINGS:
            factory = [_FACTORIES.get(stored["factory"])] if kind == "defaultdict" else []
            if None in factory and not isinstance(old, _MAPPINGS[kind]):
                raise Unrestorable
            is_alike = isinstance(old, _MAPPINGS[kind])
            return self._decode_plain(value, old if is_alike else _MAPPINGS[kind](*factory))
        if kind in _SEQUENCES:
            return self._decode_sequence(stored, old)
        return _decode_leaf(stored, self.decode(value), old)

    def _decode_plain(self, stored: Any, old: Any) -> Any:
        if isinstance(stored, list):
            items = self._decode_items(stored, old)
            if isinstance(old, list):
                old[:] = items
            return old if isinstance(old, list) else items
        if isinstance(stored, dict):
            old = old if isinstance(old, dict) else {}
            pairs = [(self.decode(key), item) for key, item in stored.get(_ITEMS, stored.items())]
            found = {key: self.decode(item, old.get(key)) for key, item in pairs}
            old.clear()
            for key, item in found.items():
                old[key] = item
            return old
        return stored

    def _decode_items(self, stored: list[Any], old: Any) -> list[Any]:
        olds = list(old) if isinstance(old, list | tuple | collections.deque) else []
        # `[[]] * 3` holds one list three times, and must not get three values in turn.
        olds = olds if len(set(map(id, olds))) == len(olds) else []
        return [self.decode(x, olds[at] if at < len(olds) else None) for at, x in enumerate(stored)]

    def _decode_sequence(self, stored: dict[str, Any], old: Any) -> Any:
        kind, items = _SEQUENCES[stored[KIND]], self._decode_items(stored["value"], old)
        if "of" in stored:
            with contextlib.suppress(Unrestorable):
                return tuple.__new__(_find_class(stored["of"], old), items)
        if isinstance(old, kind) and isinstance(old, set | collections.deque):
            old.clear()
            old.update(items) if isinstance(old, set) else old.extend(items)
            return old
        return kind(items, stored["maxlen"]) if "maxlen" in stored else kind(items)

    def _assign(self, stored: list[Any], old: Any) -> Any:
        variables, values = self._encoder.own_variables(old), list(map(self.decode, stored))
        if variables == []:
            return old  # They are the model's, and the checkpoint has them there.
        shapes = [tuple(each.shape) for each in variables or ()]
        if variables is None or shapes != list(map(np.shape, values)):
            raise Unrestorable
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        return old


def _decode_leaf(stored: Mapping[str, Any], value: Any, old: Any) -> Any:
    kind = stored[KIND]
    if kind in _SIMPLE:
        return _SIMPLE[kind][2](value)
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


def _random_state(value: Any) -> object:
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.bit_generator.state if isinstance(value, np.random.Generator) else None


def _with_random_state(kind: str, state: Any, old: Any) -> Any:
    makers = {"Random": random.Random, "RandomState": np.random.RandomState}
    generator: Any = (
        old if type(old).__name__ == kind else makers.get(kind, np.random.default_rng)()
    )
    if kind == "Generator":
        generator.bit_generator.state = state
    else:
        (generator.setstate if kind == "Random" else generator.set_state)(state)
    return generator


def _table_bytes(value: Any) -> bytes | None:
    """Returns a DataFrame or a Series in Arrow's stream format, if its columns have Arrow types."""
    if not (is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series")):
        return None
    try:
        table = pa.Table.from_pandas(value.to_frame("values") if value.ndim == 1 else value)
    except (pa.ArrowException, ValueError):
        return None
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _is_plain_object(value: object) -> bool:
    """Tells an object whose state is all in its attributes. The data is wound forward by itself."""
    if isinstance(value, keras.utils.PyDataset | type) or inspect.isroutine(value):
        return False
    bases = type(value).__mro__
    is_users = all(
        is_users_code(base) or base.__module__ in ("abc", "typing") for base in bases[:-1]
    )
    is_known = isinstance(value, keras.callbacks.Callback) or type(value).__name__.endswith(
        "Namespace"
    )
    has_slots = any(vars(base).get("__slots__") for base in bases)
    return hasattr(value, "__dict__") and not has_slots and (is_known or is_users)


def _state_digest(value: Any) -> object:
    """What can't be pickled is a file, a lock or a connection, which the script makes anew."""
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return object()  # How far it has got can't be seen, so it always counts as changed.
    is_code = inspect.isroutine(value) or isinstance(value, type | types.ModuleType)
    is_output = type(value).__module__.partition(".")[0] in _OUTPUTS
    if is_code or is_output or isinstance(value, keras.utils.PyDataset | functools.partial):
        return None
    try:
        return zlib.crc32(pickle.dumps(value))
    except Exception:
        return None


def _class_name(value: object) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _find_class(name: str, old: object) -> Any:
    """Looks among the classes that the script has defined, and imports nothing."""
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
    return types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
