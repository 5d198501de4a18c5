"""Runs a user's `transform` on each global batch."""

import contextlib
import dataclasses
import functools
import time
import traceback
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydist.data import columns as cols
from raydist.data import decode, irregular, types
from raydist.data.columns import Array, Columns, Values
from raydist.data.order import Cursor
from raydist.data.schema import STRING, Column, SchemaError
from raydist.errors import InputError
from raydist.serialization import PinnedFunction, Serialized

WHERE = "what transform returns"


class BatchError(SchemaError):
    """Reports that a transform failed on the source's rows `ids`. The driver adds their files.

    Attributes:
        original: What the transform raised, if that was in this process.
    """

    ids: Sequence[int] = ()
    trace = ""
    original: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchError, self.args, {**vars(self), "original": None}


def is_class(transform: object) -> bool:
    """Returns whether the transform is a class of callables, perhaps wrapped in a `partial`."""
    made = transform.func if isinstance(transform, functools.partial) else transform
    return isinstance(made, type) and any("__call__" in vars(base) for base in made.__mro__)


class UserFunction:
    """Wraps a user's transform, so that it is serialized only once in a call of the Trainer.

    A class is instantiated only once in each process.
    """

    def __init__(self, given: Callable[..., Any]) -> None:
        self._given = given
        self._key = uuid.uuid4().hex
        self.is_class = is_class(given)
        self.pinned = PinnedFunction(given, "transform")

    @functools.cached_property
    def fn(self) -> Callable[..., Any]:
        return self._given() if self.is_class else self._given

    def set_up(self) -> None:
        """Instantiates the class ahead of time. An error is left for the first call to report."""
        with contextlib.suppress(Exception):
            _ = self.fn

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickle, (self.pinned.serialized(), self._key if self.is_class else None)


# A pool's actor serves one transform, and ends with it.
_in_this_actor: dict[str, UserFunction] = {}


def _unpickle(serialized: Serialized, key: str | None) -> UserFunction:
    if key is None:
        return UserFunction(serialized.open())
    if key not in _in_this_actor:
        _in_this_actor[key] = UserFunction(serialized.open())
    return _in_this_actor[key]


@dataclasses.dataclass(frozen=True)
class _Transformed(decode.Origin):
    """Serves as the origin of a transform's output for the source's rows `ids`."""

    ids: Array = dataclasses.field(default_factory=lambda: np.zeros(0, int))

    def error(self, name: str, problem: str, row: int | None = None) -> InputError:
        return self.failure(f"{self.place(name, row)}: {problem}", row)

    def suggestion(self, name: str, expression: str) -> str:
        return ""

    def failure(self, problem: str, row: int | None = None) -> BatchError:
        """Returns an error about one row of the batch, or about all its rows."""
        error = BatchError(problem)
        error.ids = (self.ids if row is None else self.ids[row : row + 1]).tolist()
        return error


@dataclasses.dataclass(frozen=True)
class Transform:
    """Applies a user's transform to the `given` columns, and decodes the columns that it returns.

    Attributes:
        seconds: How long the transform took on the first rows.
    """

    user: UserFunction
    given: Mapping[str, Column]
    decoder: decode.Decoder | None = None
    seconds: float = 0.0

    @property
    def set_up(self) -> Callable[[], None] | None:
        """Returns the `set_up` for `Tasks.submit`, which only a class needs."""
        return self.user.set_up if self.user.is_class else None

    def learn(
        self, sample: Columns, seed: int, keep: Sequence[str] | None
    ) -> list[tuple[decode.Decoder, Columns, float]]:
        """Transforms `sample`, as a task, to learn the output's columns. Only `keep` are used.

        Its one result is the output's decoder, the decoded output, and the seconds taken.
        """
        origin = _Transformed(f"In {WHERE} for the first rows", ids=np.arange(cols.count(sample)))
        started = time.monotonic()
        table = self._call(sample, np.random.default_rng([seed, 0, 0]), origin, keep)
        seconds = time.monotonic() - started
        schema = dict(zip(table.column_names, table.schema.types, strict=True))
        decoder = decode.Decoder(types.unify([(origin.where, schema)], None), {})
        result = decoder([(origin, table)])
        expected = decode.describe(result, decoder.kinds)
        return [(dataclasses.replace(decoder, expected=expected), result, seconds)]

    def apply(self, columns: Columns, ids: Array, totals: Array, cursor: Cursor) -> Columns:
        """Transforms consecutive batches of `totals` rows. Each one's position seeds its rng."""
        assert self.decoder is not None
        tables = []
        row = 0
        for step, rows in enumerate(totals.tolist()):
            position = cursor.position + step * cursor.batch_size
            rng = np.random.default_rng([cursor.order.seed, cursor.epoch, position])
            place = f"the batch at position {position} of epoch {cursor.epoch + 1}"
            origin = _Transformed(f"In {WHERE} for {place}", ids=ids[row : row + rows])
            batch = cols.select(columns, slice(row, row + rows))
            tables.append((origin, self._call(batch, rng, origin, list(self.decoder.kinds))))
            row += rows
        return self.decoder(tables)

    def _call(
        self,
        batch: Columns,
        rng: np.random.Generator,
        origin: _Transformed,
        keep: Sequence[str] | None,
    ) -> pa.Table:
        given = {name: _for_user(batch[name], self.given[name]) for name in batch}
        try:
            result = self.user.fn(given, rng)
        except Exception as raised:
            raise _failure(raised, origin, was_built="fn" in vars(self.user)) from None
        if not isinstance(result, Mapping) or not all(isinstance(name, str) for name in result):
            shown = f"{result!r:.80}"
            raise origin.failure(f"transform must return a dict of arrays by column; got {shown}.")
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


def _failure(raised: Exception, origin: _Transformed, *, was_built: bool) -> BatchError:
    problem = f"transform raised {type(raised).__name__}"
    error = origin.failure(f"{problem}.")
    if not was_built:
        error = BatchError(
            f"{problem} as it was built. To give a class arguments, use functools.partial."
        )
    users_frames = raised.__traceback__ and raised.__traceback__.tb_next
    error.trace = "".join(traceback.format_exception(type(raised), raised, users_frames)).rstrip()
    error.original = raised
    return error


def _for_user(values: Values, column: Column) -> Array:
    """Returns a copy of a column, since the transform must not change cached rows.

    Lists of varying length become an array of arrays.
    """
    if cols.is_objects(values) and (column.dtype, column.shape) != (STRING, ()):
        return irregular.for_user(cols.flat(values), column)
    if isinstance(values, np.ndarray) and not (column.is_list and column.length is None):
        return values.copy()
    lists = cols.as_ragged(values)
    return cols.objects(np.split(lists.values.copy(), lists.offsets[1:-1]))
