"""Pickles variables, optimizers, and the objects of a step's Python functions, by their attributes.

Keras's own pickling goes through a `.keras` file, which gives each owner of a shared variable a
copy of its own.
"""

import collections
import types
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.layers.preprocessing import index_lookup
from keras.src.models.functional import Functional
from keras.src.models.model import inject_functional_model_class
from keras.src.utils import backend_utils, tracking
from tensorflow.python.autograph.impl import api as autograph

from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.types import Array, Tensor

Reduced = tuple[Any, ...]
"""What `__reduce__` returns."""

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


def reduce(obj: Any, *, shape_only: bool = False) -> Reduced | None:
    """Returns how to pickle an object, or `None` if the usual way will do.

    A variable is made anew in the strategy scope that unpickles it. With `shape_only`, it is sent
    without its values, and its `tf.Variable` has no rows.
    """
    if isinstance(obj, _BY_ATTRIBUTES):
        state = _attributes(obj, keeps_regularizer=shape_only), _items(obj)
        return _new, (type(obj), isinstance(obj, Functional)), state, None, None, _fill
    if isinstance(obj, tf.Variable):
        names = "trainable", "synchronization", "aggregation", "constraint", "shape", "dtype"
        options = {name: getattr(obj, name) for name in names}
        options |= {"name": obj.name.rpartition(":")[0] or None}
        if shape_only:
            return _variable, ((0, *obj.shape[1:]), obj._unique_id, options | {"shape": None})
        value = np.asarray(obj.numpy())
        # Most of a new optimizer is zeros.
        is_zero = obj.dtype != tf.string and not value.reshape(-1).view(np.uint8).any()
        return _variable, (value.shape if is_zero else value, obj._unique_id, options)
    if isinstance(obj, tf.lookup.StaticVocabularyTable):
        return _vocabulary_table, (*obj._table.export(), obj._num_oov_buckets)
    if isinstance(obj, tf.lookup.StaticHashTable | tf.lookup.experimental.MutableHashTable):
        is_static = isinstance(obj, tf.lookup.StaticHashTable)
        is_empty = is_static and type(obj._initializer).__name__ == "NullInitializer"
        items = None if is_empty else obj.export()
        return table, (is_static, obj.key_dtype, obj.value_dtype, obj._default_value, items)
    if isinstance(obj, tf.distribute.Strategy):
        return tf.distribute.get_strategy, ()
    if isinstance(obj, tf_compat.TfFunctionType):
        options = {"jit_compile": obj._jit_compile, "autograph": obj._autograph}
        return _function, (obj.python_function, obj.input_signature, options)
    # A function that is defined within a step has been rewritten by AutoGraph, and names this.
    if isinstance(obj, types.ModuleType) and obj is _autograph_operators():
        return _autograph_operators, ()
    # A symbolic tensor that tracing has left in an attribute or a closure becomes `None`.
    return (type(None), ()) if tf.is_symbolic_tensor(obj) else None


def table(is_static: bool, key: tf.DType, value: tf.DType, default: Tensor, items: Any) -> object:
    """Returns a lookup table of these keys and values. With `None`, it is uninitialized."""
    if items is None:
        return tf.lookup.StaticHashTable(index_lookup.get_null_initializer(key, value), default)
    if is_static:
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(*items), default)
    made = tf.lookup.experimental.MutableHashTable(key, value, default)
    made.insert(*items)
    return made


def _attributes(obj: Any, *, keeps_regularizer: bool) -> dict[str, Any]:
    """Returns the attributes to pickle, without those that lead to the rest of a model."""
    found = {}
    for name, value in vars(obj).items():
        if not keras_compat.is_transient(obj, name):
            found[name] = value
        elif "_function" in name:
            found[name] = None
    # These lead from a layer to all others of its model.
    if isinstance(obj, keras.Operation):
        found |= {"_inbound_nodes": [], "_outbound_nodes": []}
    if isinstance(obj, keras.Variable) and not keeps_regularizer:
        found["_regularizer"] = None
    return found


def _items(obj: Any) -> list[Any] | None:
    if not isinstance(obj, _CONTAINERS):
        return None
    return list(obj.items() if isinstance(obj, dict) else obj)


def _base(kind: type) -> Any:
    """Returns the built-in type from which a class derives."""
    bases = collections.OrderedDict, dict, list, set, object
    return next(base for base in bases if issubclass(kind, base))


def _new(kind: type, is_functional: bool) -> object:
    # Keras changes the bases of a model's class as its first instance is given inputs and outputs.
    if is_functional and not issubclass(kind, Functional):
        inject_functional_model_class(kind)
    return _base(kind).__new__(kind)


def _fill(obj: Any, state: tuple[dict[str, Any], list[Any] | None]) -> None:
    """Sets an unpickled object's attributes and items."""
    if vars(obj):  # An earlier payload has brought it, and it may have changed since.
        return
    vars(obj).update(state[0])
    if state[1]:
        _base(type(obj)).__init__(obj, state[1])
    if isinstance(obj, tracking.Tracker):
        obj.stored_ids = {name: set(map(id, kept)) for name, (_, kept) in obj.config.items()}


def _variable(value: Array | tuple[int, ...], known_as: str, options: dict[str, Any]) -> object:
    make = tf.zeros if isinstance(value, tuple) else tf.constant
    made = tf.Variable(make(value, options["dtype"]), **options)
    # An optimizer identifies its weights by this id.
    for copy in getattr(made, "values", [made]):
        copy._unique_id = known_as
    return made


def _vocabulary_table(keys: Tensor, values: Tensor, buckets: int) -> object:
    initializer = tf.lookup.KeyValueTensorInitializer(keys, values)
    return tf.lookup.StaticVocabularyTable(initializer, buckets)


def _function(fn: Any, signature: object, options: dict[str, Any]) -> object:
    return tf.function(fn, signature, **options)


def _autograph_operators() -> object:
    return autograph._TRANSPILER.get_extra_locals()["ag__"]
