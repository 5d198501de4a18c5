"""A model's attributes that are small arrays, tensors or lists of numbers, as data that JSON can hold."""

import base64
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine.model import reachable
from raydist.recipe.code import is_users_code

_MOST_VALUES = 1 << 16
_MOST_ITEMS = 200


def find(reached: reachable.Reached) -> dict[str, Any]:
    """Returns them by key. Those of Keras's own classes follow from their other settings."""
    return {
        key: value
        for key, owner, value in reached.members()
        if _is_array(value) and (not hasattr(owner, "get_config") or is_users_code(type(owner)))
    }


def _is_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        is_short = 0 < len(value) <= _MOST_ITEMS and not hasattr(value, "_fields")
        return is_short and all(type(each) in (bool, int, float) for each in value)
    if (
        isinstance(value, tf.Tensor)
        and not tf.is_symbolic_tensor(value)
        and value.dtype.is_numpy_compatible
    ):
        size = value.shape.num_elements()
        dtype = np.dtype(value.dtype.as_numpy_dtype)
    elif type(value) is np.ndarray:
        size, dtype = value.size, value.dtype
    else:
        return False
    return dtype.kind in "biufc" and size <= _MOST_VALUES


def encoded(value: Any, *, is_first: bool) -> dict[str, Any]:
    """`is_first` tells an array that was changed in place from another that has taken its place."""
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {"is_first": is_first and kind == "list", "kind": kind, "values": list(value)}
    array = np.asarray(value)
    kind = "tensor" if tf.is_tensor(value) else "array"
    values = [array.dtype.str, list(array.shape), base64.b64encode(array.tobytes()).decode()]
    return {"is_first": is_first and kind == "array", "kind": kind, "values": values}


def decoded(record: dict[str, Any], into: Any = None) -> Any:
    """Returns the value, which is `into` if that can take it in place."""
    kind, values = record["kind"], record["values"]
    if kind == "list" and isinstance(into, list):
        into[:] = values
        return into
    if kind in ("list", "tuple"):
        return list(values) if kind == "list" else tuple(values)
    array = np.frombuffer(base64.b64decode(values[2]), values[0]).reshape(values[1]).copy()
    if kind == "tensor":
        return tf.constant(array)
    fits = isinstance(into, np.ndarray) and (into.shape, into.dtype) == (array.shape, array.dtype)
    if not (fits and into.flags.writeable):
        return array
    into[...] = array
    return into
