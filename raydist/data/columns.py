"""Turns a source's columns into dense NumPy arrays, and refuses values that would corrupt a job."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raydist.data.layout import STRING, Column, Columns
from raydist.errors import InputError


@dataclass(frozen=True)
class Origin:
    """Where some rows came from, for error messages. Rows are counted from 0."""

    where: str
    first_row: int = 0

    def error(self, name: str, problem: str, row: int | None = None) -> InputError:
        at = "" if row is None else f", row {self.first_row + row}"
        return InputError(f"{self.where}, column {name!r}{at}: {problem}")


def from_table(table: pa.Table, names: Sequence[str], origin: Origin) -> Columns:
    for name in names:
        if name not in table.column_names:
            raise origin.error(name, "the column is missing here. Give all files the same columns.")
    return {name: from_arrow(table[name].combine_chunks(), name, origin) for name in names}


def from_arrow(array: pa.Array, name: str, origin: Origin) -> NDArray[Any]:
    rows = len(array)
    shape: list[int] = []
    row_shape = _tensor_shape(array.type)
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        if isinstance(array, pa.DictionaryArray):
            array = array.dictionary_decode()
        per_row = math.prod(shape)
        if array.null_count:
            row = int(np.argmax(array.is_null().to_numpy(zero_copy_only=False))) // per_row
            raise origin.error(name, "a value is null. Fill it in, or drop the row.", row)
        if isinstance(array, pa.FixedSizeListArray):
            shape.append(array.type.list_size)
        elif isinstance(array, pa.ListArray | pa.LargeListArray):
            shape.append(_common_length(np.diff(array.offsets.to_numpy()), per_row, name, origin))
        else:
            break
        array = array.flatten()
    return checked(
        _flat_values(array, name, origin).reshape(rows, *(row_shape or shape)), name, origin
    )


def from_numpy(array: NDArray[Any], name: str, origin: Origin) -> NDArray[Any]:
    if array.dtype.kind in "biuf":
        return checked(array, name, origin)
    try:
        values = pa.array(array.ravel())
    except (pa.ArrowException, TypeError) as error:
        raise origin.error(name, f"the values are not all numbers or all text ({error}).") from None
    if array.ndim > 1:
        values = pa.FixedSizeListArray.from_arrays(values, math.prod(array.shape[1:]))
        return from_arrow(values, name, origin).reshape(array.shape)
    return from_arrow(values, name, origin)


def checked(array: NDArray[Any], name: str, origin: Origin) -> NDArray[Any]:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        at = tuple(np.argwhere(~np.isfinite(array))[0])
        raise origin.error(
            name, f"a value is {array[at]}. Fill it in, or drop the row.", int(at[0])
        )
    return array


def describe(columns: Columns) -> list[Column]:
    return [
        Column(name, STRING if array.dtype == object else array.dtype.name, array.shape[1:])
        for name, array in columns.items()
    ]


def conform(columns: Columns, expected: Sequence[Column], origin: Origin) -> Columns:
    """Gives `columns` the types of the source's first rows, if no value changes by that."""
    result = {}
    for want, have in zip(expected, describe(columns), strict=True):
        array = columns[want.name]
        if have.shape == want.shape and STRING not in (have.dtype, want.dtype):
            cast = array.astype(want.dtype, copy=False)
            if have.dtype == want.dtype or np.array_equal(cast, array):
                array, have = cast, want
        if have != want:
            raise origin.error(
                want.name,
                f"these rows are {have.dtype} of shape {have.shape}, but the first rows are "
                f"{want.dtype} of shape {want.shape}. Give all rows one type and shape.",
                0,
            )
        result[want.name] = array
    return result


def row_bytes(sample: Columns) -> int:
    """About how much memory a row takes."""
    total = sum(
        array.nbytes + (sum(map(len, array.ravel())) if array.dtype == object else 0)
        for array in sample.values()
    )
    return -(-total // count(sample))


def count(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def cut(columns: Columns, start: int, stop: int) -> Columns:
    return {name: array[start:stop] for name, array in columns.items()}


def _tensor_shape(kind: pa.DataType) -> tuple[int, ...] | None:
    """Arrow's and Ray's tensor types store a row flat, and keep its shape in the type."""
    shape = getattr(kind, "shape", None) if isinstance(kind, pa.BaseExtensionType) else None
    return None if shape is None or None in shape else tuple(shape)


def _common_length(lengths: NDArray[Any], per_row: int, name: str, origin: Origin) -> int:
    if len(lengths) == 0:
        return 0
    at = int(np.argmax(lengths != lengths[0]))
    if at:
        raise origin.error(
            name,
            f"a list has {lengths[at]} values, where those before it have {lengths[0]}. "
            "Pad the lists to one length.",
            at // per_row,
        )
    return int(lengths[0])


def _flat_values(array: pa.Array, name: str, origin: Origin) -> NDArray[Any]:
    kind, types = array.type, pa.types
    text = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
    if kind in text or kind == pa.binary_view() or types.is_fixed_size_binary(kind):
        array = array.cast(pa.large_binary())
    elif types.is_decimal(kind):
        array = array.cast(pa.float64())
    elif not (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        raise origin.error(
            name,
            f"a model can't take the type {kind}. Convert it to numbers, or leave it out by "
            "listing the others in features=[...].",
        )
    return np.asarray(array.to_numpy(zero_copy_only=False))
