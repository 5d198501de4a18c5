"""Converts Arrow columns to NumPy, and refuses values that would corrupt a job."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pyarrow as pa

from raydist.data import columns as cols
from raydist.data import irregular, types
from raydist.data.columns import Array, Columns, Ragged, Values
from raydist.data.schema import STRING, Column
from raydist.errors import InputError

MAX_ROW_MIB = 64
MAX_ROW_BYTES = MAX_ROW_MIB << 20
_TOO_LARGE = f"the value is over the limit of {MAX_ROW_MIB} MiB. Split it, or store it smaller."
_CROP = "[row[:2, :2] for row in column]"
_FILL = "[[] if row is None else row for row in column]"
_NO_NULLS = "[[item for item in row if item is not None] for row in column]"


@dataclass(frozen=True)
class Origin:
    """Says where some rows came from, for error messages. Rows are counted from 0.

    Attributes:
        where: The name of the file or other source.
        first_row: The number of the first of these rows in it.
        counting: A note on how rows are counted, which follows a row's number if it has no line.
        line: Finds the line that a row is on, which may take a pass over the file.
    """

    where: str
    first_row: int = 0
    counting: str = ""
    line: Callable[[int], int | None] | None = None

    def place(self, name: str, row: int | None = None) -> str:
        """Describes the place of a column, or of one of its cells."""
        if row is None:
            return f"{self.where}, column {name!r}"
        line = self.line and self.line(self.first_row + row)
        counting = f" (line {line})" if line else self.counting
        return f"{self.where}, column {name!r}, row {self.first_row + row}{counting}"

    def error(self, name: str, problem: str, row: int | None = None) -> InputError:
        return InputError(f"{self.place(name, row)}: {problem}")

    def suggestion(self, name: str, expression: str) -> str:
        """Returns a sentence that suggests `expression` as a transform of the column."""
        return types.suggestion(name, expression)


class _Irregular(Exception):
    """Signals values that a model can't take, but a transform may."""


@dataclass(frozen=True)
class Decoder:
    """Converts a source's tables to NumPy columns of the types in `kinds`.

    Attributes:
        defaults: By column, the value that replaces a null or a NaN.
        expected: The columns as the first rows had them. Rows of other shapes are refused.
        packs_text: Whether a column of single strings or bytes stays an Arrow array.
        to_transform: Whether the rows go to a transform, so that nulls and odd shapes may pass.
    """

    kinds: Mapping[str, types.Kind]
    defaults: Mapping[str, Any]
    expected: Mapping[str, Column] | None = None
    packs_text: bool = False
    to_transform: bool = False

    def __call__(self, tables: Sequence[tuple[Origin, pa.Table]]) -> Columns:
        parts = [self._table(table, origin) for origin, table in tables]
        return cols.concat(parts, any_shapes=self.to_transform)

    def _table(self, table: pa.Table, origin: Origin) -> Columns:
        present = set(table.column_names)
        result = {}
        for name, kind in self.kinds.items():
            if name not in present and name not in self.defaults:
                raise origin.error(name, f"the column is missing here. {_default_advice(name)}")
            array = table[name] if name in present else pa.nulls(len(table))
            if isinstance(array, pa.ChunkedArray):
                array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
            reader = _ColumnReader(name, origin, kind, self.defaults.get(name), self.to_transform)
            try:
                result[name] = self._column(reader, array, self.expected and self.expected[name])
            except _Irregular:
                result[name] = reader.read_irregular(array)
        return result

    def _column(self, reader: "_ColumnReader", array: pa.Array, want: Any) -> Values:
        if self.packs_text and want and (want.dtype, want.shape) == (STRING, ()):
            return cast(Values, reader.filled(types.plain(array)))
        values = reader.read(array)
        return reader.conform(values, want) if want else values


class _ColumnReader:
    """Decodes one column. It flattens nested lists level by level, and tracks each item's row."""

    def __init__(
        self, name: str, origin: Origin, kind: types.Kind, default: Any, to_transform: bool
    ) -> None:
        self._name = name
        self._origin = origin
        self._kind = kind
        self._default = default
        self._leaf_default = default if default is not None and np.ndim(default) == 0 else None
        self._to_transform = to_transform
        self._lengths: Array | None = None
        self._inner: list[int] = []

    def read_irregular(self, array: pa.Array) -> Array:
        try:
            return irregular.to_numpy(array, self._kind.leaf, self._default)
        except (pa.ArrowException, KeyError) as error:
            problem = f"it can't be read as {self._kind.leaf} without a loss ({error})."
            raise self._origin.error(self._name, problem) from None

    def read(self, array: pa.Array) -> Values:
        if not self._kind.fits_tensor:
            raise _Irregular
        shape = types.tensor_shape(array.type)
        varying = types.is_varying_tensor(array.type)
        items = self._item_shape(array.storage) if varying else None
        array = self._fill_rows(array.storage.field("data") if varying else types.plain(array))
        while types.is_any_list(array.type):
            self._refuse(_nulls(array), "a list is null. Fill it in, or drop the row.", _NO_NULLS)
            lengths = array.value_lengths().to_numpy()
            if self._lengths is None:
                self._lengths = lengths
            else:
                first = int(lengths[0]) if len(lengths) else 0
                problem = "only a row's outermost list may vary in length."
                self._refuse(lengths != first, problem, "[np.concatenate(row) for row in column]")
                self._inner.append(first)
            array = types.plain(array.flatten())
        values = self._leaves(array)
        if self._lengths is None:
            return values
        if items is not None:
            self._lengths = self._lengths // max(math.prod(items), 1)
            self._inner = items
        values = values.reshape(self._lengths.sum(), *self._inner)
        if self._lengths.max(initial=0) * values[:1].nbytes > MAX_ROW_BYTES:
            raise self._origin.error(self._name, _TOO_LARGE, int(self._lengths.argmax()))
        column = cols.from_lengths(values, self._lengths)
        return column if shape is None else cols.flat(column).reshape(len(column), *shape)

    def _item_shape(self, storage: pa.StructArray) -> list[int]:
        """Returns the shape that the tensors in a column share after their first axis."""
        self._refuse(_nulls(storage), "a value is null. Fill it in, or drop the row.")
        shapes = storage.field("shape").flatten().to_numpy().reshape(len(storage), -1)[:, 1:]
        odd = (shapes != shapes[0]).any(axis=1)
        problem = "only the first axis of a tensor may vary. Resize or crop it."
        self._refuse(odd, problem, _CROP)
        return [int(size) for size in shapes[0]]

    def _fill_rows(self, array: pa.Array) -> pa.Array:
        """Replaces each null list with the default.

        A scalar default gives an empty list, or fills a list of fixed size.
        """
        is_fixed = pa.types.is_fixed_size_list(array.type)
        if not array.null_count or not (is_fixed or self._kind.is_list):
            return array
        if self._default is None:
            problem = f"a value is null. {_default_advice(self._name)}"
            self._refuse(_nulls(array), problem, "" if is_fixed else _FILL)
        value = self._default
        if np.ndim(value) == 0:
            value = [None] * array.type.list_size if is_fixed else []
        kind = array.type if array.type != pa.null() else pa.large_list(self._kind.leaf)
        try:
            filled = pa.concat_arrays([array.cast(kind), pa.array([value], kind)])
        except (pa.ArrowException, TypeError):
            problem = f"the default {value!r:.80} doesn't fit {kind}."
            raise self._origin.error(self._name, problem) from None
        return filled.take(np.where(_nulls(array), len(array), np.arange(len(array))))

    def filled(self, array: pa.Array) -> pa.Array:
        """Casts single values to the column's type, and replaces nulls with the default."""
        default = self._leaf_default
        if array.null_count and default is None:
            self._refuse(_nulls(array), f"a value is null. {_default_advice(self._name)}")
        try:
            array = array.cast(self._kind.leaf)
        except pa.ArrowException as error:
            problem = f"it is read as {self._kind.leaf}, which would change a value here ({error})."
            raise self._origin.error(self._name, problem) from None
        if array.null_count:
            array = array.fill_null(pa.scalar(default).cast(array.type))
        if array.type in (pa.large_string(), pa.large_binary()) and array.nbytes > MAX_ROW_BYTES:
            offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset :][: len(array) + 1]
            if (is_large := np.diff(offsets) > MAX_ROW_BYTES).any():
                raise self._error(is_large, _TOO_LARGE)
        return array

    def _leaves(self, array: pa.Array) -> Array:
        default = self._leaf_default
        values: Array = self.filled(array).to_numpy(zero_copy_only=False)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            self._refuse(np.isinf(values), "a value is infinite. Clip it, or drop the row.")
            if default is None:
                self._refuse(np.isnan(values), f"a value is NaN. {_default_advice(self._name)}")
            values = np.where(np.isnan(values), np.array(default, values.dtype), values)
        return values

    def conform(self, values: Values, want: Column) -> Values:
        """Refuses rows whose shape is not that of the source's first rows."""
        array = cols.flat(values)
        have = (None, *array.shape[1:]) if isinstance(values, Ragged) else array.shape[1:]
        if want.is_list and have and not array.size:
            nothing = array.reshape(0, *map(int, filter(None, want.shape)))
            return Ragged(nothing, np.zeros(len(values) + 1, np.int64))
        if have != want.shape and not (want.is_list and have and have[1:] == want.shape[1:]):
            problem = f"rows have shape {have} here, but {want.shape} at first. Give all one shape."
            can_crop = len(have) == len(want.shape) > 1
            self._refuse(np.ones(1, bool), problem, _CROP if can_crop else "")
        return values

    def _refuse(self, bad: Array, problem: str, expression: str = "") -> None:
        """Raises if `bad` marks any value. `expression` is a transform that would fix it."""
        if not bad.any():
            return
        if self._to_transform:
            raise _Irregular
        if expression:
            problem += self._origin.suggestion(self._name, expression)
        raise self._error(bad, problem)

    def _error(self, bad: Array, problem: str) -> InputError:
        row = int(np.argmax(bad)) // max(math.prod(self._inner), 1)
        if self._lengths is not None:
            row = int(np.searchsorted(np.cumsum(self._lengths), row, "right"))
        return self._origin.error(self._name, problem, row)


def _default_advice(name: str) -> str:
    return f"Fix the data, or give a value for it: defaults={{{name!r}: ...}}."


def _nulls(array: pa.Array) -> Array:
    """Returns a mask of the nulls, or an empty one if there are none."""
    if not array.null_count:
        return np.zeros(0, bool)
    return np.asarray(array.is_null().to_numpy(zero_copy_only=False))


def to_arrow(values: Any, name: str, origin: Origin, *, as_lists: bool = False) -> pa.Array:
    """Converts a user's array or list of rows to Arrow.

    The rows of an array get a fixed shape, unless `as_lists` lets their length vary.
    """
    try:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if not isinstance(values, list | tuple):
            values = np.asarray(values)
            if values.ndim == 0:
                shown = f"{values.item()!r:.80}"
                raise origin.error(name, f"it must have a value for each row; got {shown}.")
            if values.ndim > 1:
                lengths = np.full(len(values), values.shape[1])
                rows = _nested(values.reshape(lengths.sum(), *values.shape[2:]))
                return _lists(rows, lengths) if as_lists else _nested(values)
        if len(values) and isinstance(values[0], np.ndarray) and values[0].ndim > 1:
            if len({np.shape(row)[1:] for row in values}) > 1:
                from ray.data.extensions import ArrowVariableShapedTensorArray

                return ArrowVariableShapedTensorArray.from_numpy(list(values))
            return _lists(_nested(np.concatenate(list(values))), np.array(list(map(len, values))))
        return _nested(values) if isinstance(values, np.ndarray) else pa.array(values)
    except InputError:
        raise
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        problem = f"the values are not all numbers or all text of one shape ({error})."
        raise origin.error(name, problem) from None


def _nested(array: Array) -> pa.Array:
    # Arrow would cut NumPy's fixed-width bytes at the first zero.
    result = pa.array(array.ravel().astype(object) if array.dtype.kind == "S" else array.ravel())
    for size in reversed(array.shape[1:]):
        result = pa.FixedSizeListArray.from_arrays(result, size)
    return result


def _lists(items: pa.Array, lengths: Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), items)


def _dtype(leaf: pa.DataType) -> str:
    is_plain = pa.types.is_primitive(leaf)
    return str(pa.array([], leaf).to_numpy(zero_copy_only=False).dtype) if is_plain else "object"


def describe(sample: Columns, kinds: Mapping[str, types.Kind]) -> dict[str, Column]:
    """Returns the type and the row shape of each column of a decoded sample."""
    columns = {}
    for name, values in sample.items():
        array = cols.flat(values)
        dtype = STRING if array.dtype == object else array.dtype.name
        if cols.is_objects(values):
            kind = kinds[name]
            is_list = kind.is_list or any(isinstance(row, np.ndarray) for row in array)
            dtype = STRING if kind.is_text or kind.leaf == pa.null() else _dtype(kind.leaf)
            columns[name] = Column(name, dtype, (None,) if is_list else ())
        elif isinstance(values, Ragged):
            columns[name] = Column(name, dtype, (None, *array.shape[1:]))
        elif kinds[name].is_list and array.ndim > 1:
            columns[name] = Column(name, dtype, (None, *array.shape[2:]), array.shape[1] or None)
        else:
            columns[name] = Column(name, dtype, array.shape[1:])
    return columns
