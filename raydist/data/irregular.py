"""Converts columns that no tensor can hold to NumPy arrays, for a transform.

Rows that have no common shape are the items of an array of objects.
"""

import copy
import json
from typing import Any

import numpy as np
import pyarrow as pa

from raydist.data import columns as cols
from raydist.data import types
from raydist.data.columns import Array
from raydist.data.schema import Column

# Larger integers would change in a float.
_EXACT_FLOAT = 2**53


def to_numpy(array: pa.Array, leaf: pa.DataType, default: Any) -> Array:
    """Converts an Arrow column whose innermost type is `leaf`, with `default` in place of nulls.

    Each row's value depends on that row alone, so the division into blocks makes no difference.
    """
    if leaf == types.ANY_JSON:
        return cols.objects([text and json.loads(text) for text in array.to_pylist()])
    shape = types.tensor_shape(array.type)
    shapes = None
    if types.is_varying_tensor(array.type):
        storage = array.storage
        fields = storage.flatten()
        array = fields[storage.type.get_field_index("data")]
        shapes = fields[storage.type.get_field_index("shape")].to_pylist()
    array = types.plain(array)
    is_list_default = default is not None and np.ndim(default) > 0
    if not types.is_any_list(array.type):
        return _leaves(array, leaf, None if is_list_default else default)
    items = to_numpy(array.flatten(), leaf, None if is_list_default else default)
    ends = np.cumsum(array.value_lengths().fill_null(0).to_numpy())
    rows: list[Any] = [_stacked(row, leaf) for row in np.split(items, ends)[:-1]]
    for at, is_null in enumerate(array.is_null().to_pylist()):
        if is_null and default is None:
            rows[at] = None
        elif is_null:
            size = array.type.list_size if pa.types.is_fixed_size_list(array.type) else 0
            filled = np.array(default if is_list_default else [default] * size)
            rows[at] = filled.astype(_leaves(pa.nulls(0), leaf, None).dtype)
        elif shape or shapes:
            rows[at] = rows[at].reshape(shapes[at] if shapes else shape)
    return cols.objects(rows)


def for_user(rows: Array, column: Column) -> Array:
    """Returns a copy of a batch's column, as it would be if its block had no irregular rows."""
    rows = copy.deepcopy(rows)
    if column.is_list and column.length is None:
        return rows
    is_exact = column.dtype.startswith(("int", "uint", "bool"))
    return _stacked(rows, pa.from_numpy_dtype(column.dtype) if is_exact else pa.null())


def _leaves(array: pa.Array, leaf: pa.DataType, default: Any) -> Array:
    """Converts an Arrow array that is not of lists, with `default` in place of nulls and NaNs."""
    array = pa.nulls(len(array), leaf) if array.type == pa.null() else array.cast(leaf)
    if default is not None and array.null_count:
        array = array.fill_null(
            pa.scalar(default, leaf if pa.types.is_nested(leaf) else None).cast(leaf)
        )
    if pa.types.is_nested(leaf) or (array.null_count and pa.types.is_integer(leaf)):
        return cols.objects(array.to_pylist(maps_as_pydicts="strict"))
    values: Array = array.to_numpy(zero_copy_only=False)
    if default is not None and values.dtype.kind == "f":
        return np.where(np.isnan(values), np.array(default, values.dtype), values)
    return values


def _stacked(items: Array, leaf: pa.DataType) -> Array:
    """Returns the items as one plain array if they make one, and else as they are.

    A null among integers makes them floats, as in pandas.
    """
    if not len(items):
        return _leaves(pa.nulls(0), leaf, None)
    if items.dtype != object:
        return items
    if any(isinstance(item, np.ndarray) for item in items):
        shapes = {item.shape if isinstance(item, np.ndarray) else None for item in items}
        return np.stack(list(items)) if len(shapes) == 1 else items
    if not (pa.types.is_integer(leaf) or pa.types.is_boolean(leaf)):
        return items
    present = [item for item in items if item is not None]
    if len(present) == len(items):
        return items.astype(leaf.to_pandas_dtype())
    is_safe = pa.types.is_integer(leaf) and all(abs(item) <= _EXACT_FLOAT for item in present)
    return items.astype(np.float64) if is_safe else items
