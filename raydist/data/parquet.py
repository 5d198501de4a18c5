"""Parquet files as a source. The driver reads footers and a sample, and tasks read the rows.

`ray.data.read_parquet` is not used: it can't read a chosen row group, and the helper actors that
it starts take longer than a small job's whole read.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raydist.data import columns as cols
from raydist.data.files import File
from raydist.data.input import Input, columns_in_use
from raydist.data.layout import Column, Columns
from raydist.data.source import SAMPLE_ROWS, Piece, Source
from raydist.errors import InputError

# Small row groups are read together up to this size, since each task has a fixed cost.
PIECE_BYTES = 16 << 20


@dataclass(frozen=True)
class _RowGroup:
    file: File
    index: int
    first_row: int
    rows: int


def open_parquet(input: Input, files: Sequence[File]) -> Source:
    with ThreadPoolExecutor(16) as pool:
        groups = [group for some in pool.map(_row_groups, files) for group in some]
    if not groups:
        raise InputError(
            f"{files[0].path} has no rows" + (", nor have the others." if files[1:] else ".")
        )
    sample = _sample(input, groups)
    expected = cols.describe(sample)
    most_rows = PIECE_BYTES // max(cols.row_bytes(sample), 1)
    pieces = [
        Piece(sum(group.rows for group in some), functools.partial(_read, some, expected))
        for some in _bundled(groups, most_rows)
    ]
    return Source(pieces, sample)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    try:
        with file.filesystem.open_input_file(file.path) as stream:
            yield pq.ParquetFile(stream, page_checksum_verification=True)
    except (OSError, pa.ArrowException) as error:
        raise InputError(
            f"Can't read {file.path} as Parquet: {error}\nCheck that it is a whole Parquet file, "
            "and that every node of the cluster can reach it."
        ) from None


def _row_groups(file: File) -> list[_RowGroup]:
    groups, first_row = [], 0
    with _opened(file) as parquet:
        for index in range(parquet.num_row_groups):
            if rows := parquet.metadata.row_group(index).num_rows:
                groups.append(_RowGroup(file, index, first_row, rows))
                first_row += rows
    return groups


def _sample(input: Input, groups: Sequence[_RowGroup]) -> Columns:
    file = groups[0].file
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        # pandas saves an unnamed index as a column, which nobody means as a feature.
        available = [name for name in schema.names if not name.startswith("__index_level_")]
        names = columns_in_use(input, available, file.path)
        batch = next(parquet.iter_batches(SAMPLE_ROWS, columns=names))
    return cols.from_table(pa.Table.from_batches([batch]), names, cols.Origin(file.path))


def _bundled(groups: Sequence[_RowGroup], most_rows: int) -> Iterator[list[_RowGroup]]:
    bundle: list[_RowGroup] = []
    rows = 0
    for group in groups:
        if bundle and rows + group.rows > most_rows:
            yield bundle
            bundle, rows = [], 0
        bundle.append(group)
        rows += group.rows
    yield bundle


def _read(groups: Sequence[_RowGroup], expected: Sequence[Column]) -> Columns:
    names = [column.name for column in expected]
    parts = []
    for group in groups:
        origin = cols.Origin(group.file.path, group.first_row)
        with _opened(group.file) as parquet:
            table = parquet.read_row_group(group.index, columns=names)
        if table.num_rows != group.rows:
            raise InputError(f"{group.file.path} changed while it was in use. Make a new Input.")
        parts.append(cols.conform(cols.from_table(table, names, origin), expected, origin))
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in names}
