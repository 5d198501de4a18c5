"""Runs a user's `transform` on each global batch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from raydist.data import columns as cols
from raydist.data import decode, types
from raydist.data.columns import Array, Columns, Values
from raydist.data.order import Cursor
from raydist.data.schema import Column
from raydist.errors import InputError

WHERE = "what transform returns"


@dataclasses.dataclass(frozen=True)
class Transform:
    """A transform, with the columns that it is given and the decoder for those that it returns."""

    fn: Callable[..., object]
    given: Mapping[str, Column]
    decoder: decode.Decoder | None = None

    def learn(
        self, sample: Columns, seed: int, keep: Sequence[str] | None
    ) -> tuple["Transform", Columns]:
        """Finds from `sample` what the transform returns, of which only `keep` is used, if given."""
        origin = decode.Origin(f"In {WHERE} for the first rows")
        table = self._call(sample, np.random.default_rng([seed, 0, 0]), origin, keep)
        schema = dict(zip(table.column_names, table.schema.types, strict=True))
        decoder = decode.Decoder(types.unify([(origin.where, schema)], {}), {})
        result = decoder([(origin, table)])
        decoder = dataclasses.replace(decoder, expected=decode.describe(result, decoder.kinds))
        return dataclasses.replace(self, decoder=decoder), result

    def apply(self, columns: Columns, totals: Array, cursor: Cursor) -> Columns:
        assert self.decoder is not None
        tables, row = [], 0
        for step, rows in enumerate(totals.tolist()):
            position = cursor.position + step * cursor.batch_size
            rng = np.random.default_rng([cursor.order.seed, cursor.epoch, position])
            place = f"the batch at position {position} of epoch {cursor.epoch + 1}"
            origin = decode.Origin(f"In {WHERE} for {place}")
            batch = cols.select(columns, slice(row, row + rows))
            tables.append((origin, self._call(batch, rng, origin, list(self.decoder.kinds))))
            row += rows
        return self.decoder(tables)

    def _call(
        self,
        batch: Columns,
        rng: np.random.Generator,
        origin: decode.Origin,
        keep: Sequence[str] | None,
    ) -> pa.Table:
        result = self.fn({name: _for_user(batch[name], self.given[name]) for name in batch}, rng)
        if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
            shown = f"{result!r:.80}"
            raise InputError(f"transform must return a dict of arrays by column; got {shown}.")
        # If a name is missing, all are kept so that the error can list them.
        wanted = keep if keep and all(name in result for name in keep) else list(result)
        arrays = {key: decode.to_arrow(result[key], key, origin, as_lists=True) for key in wanted}
        for name, array in arrays.items():
            if len(array) != cols.count(batch):
                raise origin.error(
                    name,
                    f"it has {len(array)} rows, but was given {cols.count(batch)}. A transform must "
                    "keep the rows; filter them in a ray.data.Dataset.",
                )
        return pa.table(arrays)


def _for_user(values: Values, column: Column) -> Array:
    """A copy, since kept rows must not change. Lists that vary come as an array of arrays."""
    if isinstance(values, np.ndarray) and not (column.is_list and column.length is None):
        return values.copy()
    lists = cols.as_ragged(values)
    return np.fromiter(np.split(lists.values.copy(), lists.offsets[1:-1]), object, len(lists))
