"""Opens a dict of arrays, an Arrow table or a DataFrame as a source."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from raydist.data import columns as cols
from raydist.data import decode, names, roles, types
from raydist.data.options import InputOptions
from raydist.data.source import FilePart, Source
from raydist.errors import InputError

_SAMPLED_ROWS = 16


def open_memory(input: InputOptions, keep: Sequence[str]) -> Source:
    """Returns a source of one piece in the driver, which can also read the `keep` columns."""
    given = input.source
    is_arrow = isinstance(given, pa.Table | pa.RecordBatch)
    if isinstance(given, Mapping):
        kind = "dict of arrays"
    elif is_arrow:
        kind = "table"
    else:
        kind = "DataFrame"
    origin = decode.Origin(f"The {kind}")
    where = f"the {kind}"
    keys = list(given.column_names if is_arrow else given.keys())
    available = [str(key) for key in keys]
    wanted = names.match(roles.columns_to_read(input, available, where), available, where)
    by_text = dict(zip(available, keys, strict=True))
    read = wanted | names.require("keep", keep, available, where)
    arrays = {name: _to_arrow(given[by_text[key]], name, origin) for name, key in read.items()}
    first, rows = next(((name, len(array)) for name, array in arrays.items()), ("", 0))
    for name, array in arrays.items():
        if len(array) != rows:
            raise origin.error(name, f"it has {len(array)} rows, but {first!r} has {rows}.")
    if rows == 0:
        raise InputError(f"{origin.where} has no rows.")
    table = pa.table(arrays)
    kinds = types.unify([(origin.where, {name: arrays[name].type for name in wanted})], input)
    if not input.transform:
        # The rows are in memory, so a bad value is reported now.
        decode.Decoder(kinds, input.defaults or {})([(origin, table)])
    piece = FilePart([(origin, rows)], lambda wanted, limit: [(origin, table)], in_driver=True)
    return Source([piece], kinds, where, left_out=sorted({*available} - {*wanted.values()}))


def estimated_bytes(given: Any) -> int:
    """Estimates the size of a table, a DataFrame or a dict of arrays from its first rows."""
    if isinstance(given, pa.Table | pa.RecordBatch):
        return int(given.nbytes)
    total = 0
    for _, values in given.items():
        first = list(itertools.islice(values, _SAMPLED_ROWS))
        total += cols.row_bytes({"": cols.objects(first)}) * len(values)
    return total


def _to_arrow(values: Any, name: str, origin: decode.Origin) -> pa.Array:
    """Converts one column to Arrow. In a pandas Series, NaN counts as a missing value."""
    if hasattr(values, "isna") and getattr(values, "ndim", None) == 1:
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, TypeError):
            values = values.to_numpy()
    return decode.to_arrow(values, name, origin)
