"""A dict of arrays as a source."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raydist.data import columns as cols
from raydist.data.input import Input, columns_in_use
from raydist.data.source import SAMPLE_ROWS, Piece, Source
from raydist.errors import InputError

_ORIGIN = cols.Origin("The dict of arrays")


def open_arrays(input: Input, arrays: Mapping[str, Any]) -> Source:
    if not all(isinstance(name, str) for name in arrays):
        raise InputError(f"A dict of arrays needs column names as keys; got {list(arrays)!r:.80}.")
    names = columns_in_use(input, list(arrays), "the dict of arrays")
    raw = {name: _as_array(arrays[name], name) for name in names}
    rows = len(raw[names[0]])
    for name, array in raw.items():
        if len(array) != rows:
            raise _ORIGIN.error(name, f"it has {len(array)} rows, but {names[0]!r} has {rows}.")
    if rows == 0:
        raise InputError("The dict of arrays has no rows.")
    columns = {name: cols.from_numpy(array, name, _ORIGIN) for name, array in raw.items()}
    return Source([Piece(rows, lambda: columns, in_driver=True)], cols.cut(columns, 0, SAMPLE_ROWS))


def _as_array(values: Any, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError:
        raise _ORIGIN.error(name, "its rows differ in shape. Pad them to one shape.") from None
    if array.ndim == 0:
        raise _ORIGIN.error(name, f"it must have a value for each row; got {values!r:.80}.")
    if array.dtype.kind in "US" and not isinstance(values, np.ndarray):
        # NumPy would turn numbers among text into text, and cut zeros off the end of bytes.
        return np.asarray(values, dtype=object)
    return array
