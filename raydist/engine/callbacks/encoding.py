"""Turns a callback's values into JSON and arrays, since a checkpoint holds no pickle.

Numbers, text, arrays, lists and dicts with text keys stay as they are. Any other value becomes a
dict with its `KIND` and a `value` that is encoded in turn.
"""

import collections
import dataclasses
import datetime
import enum
import functools
import inspect
import io
import pathlib
import pickle
import queue
import random
import types
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from raydist.data.options import is_a
from raydist.engine.compat import keras2_compat, keras_compat, tf_compat
from raydist.engine.model import reachable
from raydist.engine.types import Array, KerasModel, Variable
from raydist.recipe import rows
from raydist.recipe.code import is_users_code

KIND = "raydist.kind"
# JSON's keys are text, so a dict with other keys is stored as a list of pairs under this key.
ITEMS = "raydist.items"
# These packages' objects only show or send output, so training never depends on their state.
_OUTPUT_PACKAGES = {
    "matplotlib",
    "logging",
    "tqdm",
    "rich",
    "IPython",
    "ipywidgets",
    "plotly",
    "tensorflow",
}
SEQUENCES: dict[str, Any] = {
    each.__name__: each for each in (tuple, set, frozenset, collections.deque)
}
MAPPINGS: dict[str, Any] = {
    each.__name__: each
    for each in (collections.Counter, collections.defaultdict, collections.OrderedDict, dict)
}
# Maps each kind to its class, a function that makes plain data of it, and the inverse function.
SIMPLE: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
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
class DigestedArray:
    """Holds an array and a digest of its contents, which reveals a later change in place."""

    array: Array = dataclasses.field(compare=False)
    digest: int


@dataclasses.dataclass(frozen=True)
class Unstorable:
    """Marks a value that can't be stored.

    Attributes:
        kind: The name of the value's type.
        digest: A value that changes with its state. It is `None` if there is no state to lose, as
            for a file, a function or the model.
    """

    kind: str
    digest: object = None


def tagged(kind: str, value: object = None, **more: object) -> dict[str, Any]:
    """Returns the encoded form of a value that JSON has no type for."""
    return {KIND: kind, "value": value, **more}


def kind_of(encoded: object) -> str | None:
    """Returns the kind of a `tagged` value, or `None` for any other."""
    return encoded.get(KIND) if isinstance(encoded, dict) else None


def attributes_of(owner: object) -> dict[str, Any]:
    """Returns an object's attributes, including the containers that a user's class defines."""
    owner = keras2_compat.original_of(owner)
    classes = filter(is_users_code, reversed(type(owner).__mro__))
    of_classes = {name: value for kind in classes for name, value in vars(kind).items()}
    containers = {
        name: value
        for name, value in of_classes.items()
        if isinstance(value, list | dict | set | collections.deque) and not name.startswith("__")
    }
    # Keras sets these two on each callback.
    set_by_keras: tuple[str, ...] = ()
    if isinstance(owner, keras.callbacks.Callback):
        set_by_keras = ("_model", "params")
    if keras2_compat.is_a(owner, "Callback"):
        set_by_keras = ("model", "params")
    found = containers | vars(owner)
    return {name: value for name, value in found.items() if name not in set_by_keras}


class StateEncoder:
    """Encodes values, with `DigestedArray` for arrays and `Unstorable` where it can't."""

    def __init__(self, model: KerasModel) -> None:
        self._model = model
        self._parents = set[int]()
        self._seen: dict[int, object] = {}
        self._shared: dict[int, int] = {}
        self._is_first_pass = False

    def encode_all(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Encodes named values. A list, dict or object that occurs twice is marked as shared.

        The first pass finds such values. Only if there are any does a second pass mark them.
        """
        self._seen = {}
        self._shared = {}
        self._is_first_pass = True
        encoded = {name: self.encode(value) for name, value in values.items()}
        self._is_first_pass = False
        return {name: self.encode(x) for name, x in values.items()} if self._shared else encoded

    def encode(self, value: Any) -> Any:
        if type(value) in (int, float, str, bool, types.NoneType):
            return value
        if id(value) in self._parents or value is keras2_compat.original_of(self._model):
            return Unstorable(type(value).__name__)
        self._parents.add(id(value))
        try:
            encoded = self._encode_array(value) or self._encode_other(value)
        finally:
            self._parents.remove(id(value))
        if self._is_first_pass and (isinstance(value, list | dict) or kind_of(encoded) == "object"):
            if id(value) in self._seen:
                self._shared.setdefault(id(value), len(self._shared))
            self._seen[id(value)] = value
        elif id(value) in self._shared:
            return tagged("shared", encoded, number=self._shared[id(value)])
        return encoded

    def own_variables(self, value: Any) -> list[Variable] | None:
        """Returns the variables of `value` that aren't the model's.

        It returns `None` if `value` is not of a type that holds variables.
        """
        if isinstance(value, keras.Variable | tf.Variable):
            found = [value]
        elif isinstance(value, keras.random.SeedGenerator | tf.random.Generator):
            found = [value.state]
        elif keras2_compat.is_a(value, "Layer", "Optimizer"):
            found = reachable.find({"value": value}).all_variables()
        elif isinstance(value, keras.Layer | keras.Metric | keras.Optimizer | tf.Module):
            found = value.variables
        else:
            return None
        return [each for each in found if _storage_id(each) not in self._model_variable_ids]

    @functools.cached_property
    def _model_variable_ids(self) -> set[int]:
        return set(map(_storage_id, reachable.find({"model": self._model}).all_variables()))

    def _encode_array(self, value: Any) -> Any:
        """Encodes a tensor or a NumPy value. It returns `None` for any other value."""
        if isinstance(value, tf.Tensor) and value.dtype not in (tf.variant, tf.resource):
            return tagged("tensor", self.encode(tf_compat.view(value)), dtype=value.dtype.name)
        if not isinstance(value, np.ndarray | np.generic):
            return None
        array = np.asarray(value)
        is_native = (
            array.dtype.kind in "biuf" and array.dtype.itemsize <= 8 and array.dtype.isnative
        )
        if array.ndim and (is_native or array.dtype.name == "bfloat16"):
            return DigestedArray(array, rows.digest(array))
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
        if isinstance(value, queue.Queue):
            return tagged("queue", self.encode(value.queue))
        if isinstance(value, dict):
            return self._encode_dict(value)
        for name, kind in SEQUENCES.items():
            if isinstance(value, kind):
                more = {"of": _class_name(value)} if hasattr(value, "_fields") else {}
                more |= {"maxlen": value.maxlen} if name == "deque" else {}
                return tagged(name, list(map(self.encode, value)), **more)
        for name, (kind, to_plain, _) in SIMPLE.items():
            if isinstance(value, kind):
                return tagged(name, self.encode(to_plain(value)))
        if (variables := self.own_variables(value)) is not None:
            values = [self.encode(np.asarray(each.numpy())) for each in variables]
            return tagged("variables", values) if values else Unstorable(type(value).__name__)
        if (state := _random_state(value)) is not None:
            return tagged("random", self.encode(state), of=type(value).__name__)
        if (table := _table_bytes(value)) is not None:
            label = self.encode(value.name) if value.ndim == 1 else None
            return tagged(type(value).__name__, self.encode(table), name=label)
        if _is_plain_object(value):
            return tagged("object", self._encode_dict(attributes_of(value)), of=_class_name(value))
        return Unstorable(type(value).__name__, _state_digest(value))

    def _encode_dict(self, value: dict[Any, Any]) -> Any:
        name = next(name for name, kind in MAPPINGS.items() if isinstance(value, kind))
        if all(type(key) is str and not key.startswith("raydist.") for key in value):
            items = {key: self.encode(item) for key, item in value.items()}
        else:
            items = {ITEMS: [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        factory = getattr(getattr(value, "default_factory", None), "__name__", None)
        return items if name == "dict" else tagged(name, items, factory=factory)


def _storage_id(variable: Variable) -> int:
    """Returns an id that a variable shares with all wrappers around it."""
    stored = keras_compat.stored(variable)
    return id(variable if stored is None else keras2_compat.first_plain(stored))


def _is_dataset(value: object) -> bool:
    return isinstance(value, keras.utils.PyDataset) or keras2_compat.is_a(value, "Sequence")


def _random_state(value: Any) -> object:
    if type(value) is random.Random:
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    return value.bit_generator.state if isinstance(value, np.random.Generator) else None


def _table_bytes(value: Any) -> bytes | None:
    """Returns a DataFrame or a Series in Arrow's stream format, or `None` if that fails."""
    if not (is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series")):
        return None
    try:
        table = pa.Table.from_pandas(value.to_frame("values") if value.ndim == 1 else value)
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        return None
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _is_plain_object(value: object) -> bool:
    """Returns whether the value is an object whose whole state is in its attributes.

    A `PyDataset` doesn't count, since a resumed job brings its data up to date separately.
    """
    if _is_dataset(value) or isinstance(value, type) or inspect.isroutine(value):
        return False
    bases = type(value).__mro__
    is_users = all(
        is_users_code(base) or base.__module__ in ("abc", "typing") for base in bases[:-1]
    )
    is_namespace = type(value).__name__.endswith("Namespace")
    is_callback = isinstance(value, keras.callbacks.Callback) or keras2_compat.is_a(
        value, "Callback"
    )
    is_known = is_namespace or is_callback
    has_slots = any(vars(base).get("__slots__") for base in bases)
    return hasattr(value, "__dict__") and not has_slots and (is_known or is_users)


def _state_digest(value: Any) -> object:
    """Returns a digest of an unstorable value's state, or `None` if it has no state to lose.

    A value that can't be pickled is taken for a file, a lock or a connection, which the script
    makes anew.
    """
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return object()  # An iterator's position can't be seen, so it always counts as changed.
    is_code = inspect.isroutine(value) or isinstance(value, type | types.ModuleType)
    is_output = type(value).__module__.partition(".")[0] in _OUTPUT_PACKAGES
    if is_code or is_output or _is_dataset(value) or isinstance(value, functools.partial):
        return None
    try:
        return zlib.crc32(pickle.dumps(value))
    except Exception:
        return None


def _class_name(value: object) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"
