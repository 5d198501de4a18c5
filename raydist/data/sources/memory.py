"""A dict of arrays, an Arrow table or a DataFrame as a source."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from raydist.data import decode, names, roles, types
from raydist.data.options import InputOptions
from raydist.data.source import Piece, Source, Tables
from raydist.errors import InputError


def open_memory(input: InputOptions, keep: Sequence[str]) -> Source:
    given = input.source
    is_arrow = isinstance(given, pa.Table | pa.RecordBatch)
    kind = "dict of arrays" if isinstance(given, Mapping) else "table" if is_arrow else "DataFrame"
    origin = decode.Origin(f"The {kind}")
    keys = list(given.column_names if is_arrow else given.keys())
    available = [str(key) for key in keys]
    wanted = names.match(
        roles.columns_to_read(input, available, f"the {kind}"), available, f"the {kind}"
    )
    by_text = dict(zip(available, keys, strict=True))
    kept = names.require("keep", keep, available, f"the {kind}")
    arrays = {
        name: _to_arrow(given[by_text[own]], name, origin) for name, own in (wanted | kept).items()
    }
    first, rows = next(((name, len(array)) for name, array in arrays.items()), ("", 0))
    for name, array in arrays.items():
        if len(array) != rows:
            raise origin.error(name, f"it has {len(array)} rows, but {first!r} has {rows}.")
    if rows == 0:
        raise InputError(f"{origin.where} has no rows.")
    table = pa.table(arrays)
    defaults = dict(input.defaults or {})
    kinds = types.unify([(origin.where, {name: arrays[name].type for name in wanted})], defaults)
    # The rows are at hand, so a bad value is reported now.
    decode.Decoder(kinds, defaults)([(origin, table)])

    def read(wanted: Sequence[str], limit: int | None) -> Tables:
        return [(origin, table)]

    piece, left_out = (
        Piece([(origin, rows)], read, in_driver=True),
        {*available} - {*wanted.values()},
    )
    return Source([piece], kinds, f"the {kind}", left_out=sorted(left_out))


def _to_arrow(values: Any, name: str, origin: decode.Origin) -> Any:
    if hasattr(values, "isna") and getattr(values, "ndim", None) == 1:
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowException, TypeError):
            values = values.to_numpy()
    return decode.to_arrow(values, name, origin)
