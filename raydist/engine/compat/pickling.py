"""Pickles live Keras objects by their attributes, which needs no `get_config`.

Keras's own pickling goes through a `.keras` file, which parts a variable from those who share it.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.layers.preprocessing import index_lookup
from keras.src.models.functional import Functional
from keras.src.models.model import inject_functional_model_class
from keras.src.utils import backend_utils, tracking

from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.types import Array, Tensor

_CONTAINERS = (
    tracking.TrackedList,
    tracking.TrackedOrderedDict,
    tracking.TrackedDict,
    tracking.TrackedSet,
)
_BY_ATTRIBUTES = (
    keras_compat.Saveable,
    keras.Variable,
    tracking.Tracker,
    backend_utils.DynamicBackend,
    *_CONTAINERS,
)

_Filling = tuple[Any, dict[str, Any], Any]
"""An empty object, its attributes, and its items if it is a container."""


class Reducer:
    """A pickler's `reducer_override`. Pickle `whole(value)`, which unpickles as `value`.

    Variables are made anew in the scope that unpickles them. Keras's objects are first pickled
    empty and then filled, since a chain of layers would be too deep for the stack.

    Args:
        hollow: Keras variables that keep their shape, but come with no rows.
    """

    def __init__(self, hollow: Iterable[keras.Variable] = ()) -> None:
        self._hollow = {id(variable.value) for variable in hollow}
        self._pending: list[_Filling] = []
        self._variables: list[tuple[str, tf.Variable]] = []

    def whole(self, value: object) -> object:
        return _Call(_finish, value, _Fillings(self._pending), self._variables)

    def __call__(self, obj: Any) -> Any:
        if isinstance(obj, _BY_ATTRIBUTES):
            return self._empty(obj)
        if isinstance(obj, tf.Variable):
            self._variables.append((obj._unique_id, obj))
            names = "trainable", "synchronization", "aggregation", "constraint"
            options = {name: getattr(obj, name) for name in names}
            options |= {"name": obj.name.rpartition(":")[0] or None, "shape": obj.shape}
            if id(obj) in self._hollow:
                return _variable, (
                    np.empty((0, *obj.shape[1:])),
                    obj.dtype,
                    options | {"shape": None},
                )
            return _variable, (obj.numpy(), obj.dtype, options)
        if isinstance(obj, tf.distribute.Strategy):
            return tf.distribute.get_strategy, ()
        if isinstance(obj, tf_compat.TfFunctionType):
            options = {"jit_compile": obj._jit_compile, "autograph": obj._autograph}
            return _function, (obj.python_function, obj.input_signature, options)
        if isinstance(obj, tf.lookup.StaticVocabularyTable):
            return _vocabulary_table, (*obj._table.export(), obj._num_oov_buckets)
        if isinstance(obj, tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable):
            is_static = isinstance(obj, tf.lookup.StaticHashTable)
            is_empty = is_static and type(obj._initializer).__name__ == "NullInitializer"
            items = None if is_empty else obj.export()
            return _table, (is_static, obj.key_dtype, obj.value_dtype, obj._default_value, items)
        # What a step that was traced here has left in an attribute.
        return (type(None), ()) if tf.is_symbolic_tensor(obj) else NotImplemented

    def _empty(self, obj: Any) -> Any:
        attributes = {
            name: None if name.endswith("_function") and is_transient else value
            for name, value in vars(obj).items()
            if not (is_transient := keras_compat.is_transient(obj, name)) or "_function" in name
        }
        if isinstance(obj, keras.Operation):
            attributes["_outbound_nodes"] = []
        items = list(obj.items() if isinstance(obj, dict) else obj) if _is_container(obj) else None
        self._pending.append((obj, attributes, items))
        return _new, (type(obj), isinstance(obj, Functional))


class _Call:
    """What unpickles as the result of a call."""

    def __init__(self, fn: Any, *arguments: object) -> None:
        self._reduced = fn, arguments

    def __reduce__(self) -> Any:
        return self._reduced


class _Fillings:
    """What unpickles as all fillings, those too that turn up while the first are pickled."""

    def __init__(self, pending: list[_Filling]) -> None:
        self._pending = pending

    def __reduce__(self) -> Any:
        now, self._pending[:] = self._pending[:], []
        return (list.__add__, (now, _Fillings(self._pending))) if now else (list, ())


def _is_container(obj: object) -> bool:
    return isinstance(obj, _CONTAINERS)


def _base(kind: type) -> Any:
    return next(
        b for b in (collections.OrderedDict, dict, list, set, object) if issubclass(kind, b)
    )


def _new(kind: type, is_functional: bool) -> object:
    # Keras changes the bases of a model's class as its first instance is given inputs and outputs.
    if is_functional and not issubclass(kind, Functional):
        inject_functional_model_class(kind)
    return _base(kind).__new__(kind)


def _finish(
    value: object, fillings: Sequence[_Filling], variables: Sequence[tuple[str, tf.Variable]]
) -> object:
    for obj, attributes, items in fillings:
        obj.__dict__.update(attributes)
        if items:
            _base(type(obj)).__init__(obj, items)
    # Keras knows a tracked object by its id, and an optimizer its variables by theirs.
    renamed = {old: variable._unique_id for old, variable in variables}
    for obj, attributes, _ in fillings:
        if isinstance(obj, tracking.Tracker):
            obj.stored_ids = {name: set(map(id, kept)) for name, (_, kept) in obj.config.items()}
        for keyed in attributes.values() if isinstance(obj, keras.Optimizer) else ():
            if isinstance(keyed, dict | set) and any(key in renamed for key in keyed):
                _rename(keyed, renamed)
    return value


def _rename(keyed: dict[Any, Any] | set[Any], renamed: dict[str, str]) -> None:
    base, keys = _base(type(keyed)), [renamed.get(key, key) for key in keyed]
    items = list(zip(keys, keyed.values(), strict=True)) if isinstance(keyed, dict) else keys
    base.clear(keyed)
    base.update(keyed, items)


def _variable(value: Array, dtype: tf.DType, options: dict[str, Any]) -> tf.Variable:
    return tf.Variable(tf.constant(value, dtype), **options)


def _function(fn: Any, signature: object, options: dict[str, Any]) -> object:
    return tf.function(fn, signature, **options)


def _vocabulary_table(keys: Tensor, values: Tensor, buckets: int) -> object:
    return tf.lookup.StaticVocabularyTable(
        tf.lookup.KeyValueTensorInitializer(keys, values), buckets
    )


def _table(
    is_static: bool, key: tf.DType, value: tf.DType, default: Tensor, items: Sequence[Tensor] | None
) -> object:
    if items is None:
        return tf.lookup.StaticHashTable(index_lookup.get_null_initializer(key, value), default)
    if is_static:
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*items), default)
    table = tf.lookup.experimental.MutableHashTable(key, value, default)
    table.insert(*items)
    return table
