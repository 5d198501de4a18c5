"""Opens Parquet files as a source. The driver reads footers and a sample, and tasks read the rows.

`ray.data.read_parquet` is not used: it can't read a chosen row group, and the helper actors that
it starts take longer than a small job's whole read.
"""

import collections
import contextlib
import functools
import itertools
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from raydist.data import names, options, roles, types
from raydist.data.decode import Origin
from raydist.data.schema import STRING
from raydist.data.source import (
    PIECE_BYTES,
    FilePart,
    Guesses,
    Source,
    Tables,
    bundled,
    pick,
    pick_types,
)
from raydist.data.sources.files import File, log_skipped
from raydist.data.sources.reader import ReadRequest
from raydist.errors import InputError


@dataclass(frozen=True)
class _RowGroup:
    """Describes a row group that is not empty. `size` is its uncompressed size in bytes."""

    file: File
    index: int
    first_row: int
    rows: int
    size: int


def open_parquet(request: ReadRequest) -> Source:
    """Reads and checks the files' footers, and returns a source of their row groups."""
    input = request.input
    files = request.files
    known = request.known.types
    with ThreadPoolExecutor(16) as pool:
        footers = list(pool.map(_footer, files))
    filled = [(groups[0].file, schema) for schema, groups in footers if groups]
    if not filled:
        raise request.no_rows()
    empty = (file.path for file, (_, groups) in zip(files, footers, strict=True) if not groups)
    log_skipped(empty, "they have no rows")
    first, schema = filled[0]
    # Folders like `year=2024` are columns too, but only if they are asked for.
    partitions = [name for name in _partitions(first) if name not in schema.names]
    asked = names.match(options.named(input), partitions, first.path)
    wanted = roles.columns_to_read(input, [*schema.names, *asked.values()], first.path)
    names.require("keep", request.keep, [*schema.names, *partitions], first.path)
    partition_types = {}
    codes: dict[str, str] = {}
    for name in filter(wanted.__contains__, asked):
        values = [_partitions(file).get(asked[name]) or "0" for file, _ in filled]
        is_whole = all(re.fullmatch(r"-?\d{1,18}", value) for value in values)
        partition_types[name] = (
            pa.int64() if is_whole and known.get(name) != STRING else pa.string()
        )
        if is_whole and name not in known:
            codes.update((name, value) for value in values if re.match(r"0\d", value))
    schemas = [(first.path, partition_types)]
    defaults = input.defaults or {}
    for file, schema in filled:
        found = pick_types(schema, wanted, file.path)
        for name in wanted:
            if name not in found and name not in asked and name not in defaults:
                fix = f"Give a value for it: defaults={{{name!r}: ...}}."
                raise Origin(file.path).error(name, f"the column is missing here. {fix}")
        schemas.append((file.path, found))
    kinds = types.unify(schemas, input)
    source = Source(
        _pieces([group for _, groups in footers for group in groups], wanted),
        {name: kinds[name] for name in wanted},
        first.path,
        [sum(group.rows for group in groups) for _, groups in footers],
        Guesses(frozenset(partition_types), codes=codes),
        left_out=[name for name in partitions if name not in asked.values()],
    )
    places = [(file.path, schema.names) for file, schema in filled]
    return roles.note_left_out(source, input, places)


def _pieces(groups: Sequence[_RowGroup], wanted: Sequence[str]) -> list[FilePart]:
    """Bundles consecutive row groups into pieces."""
    counts = collections.Counter(map(names.key, wanted))
    similar = [name for name in wanted if counts[names.key(name)] > 1]
    pieces = []
    for bundle in bundled(groups, lambda group: group.size, PIECE_BYTES):
        spans = [(Origin(group.file.path, group.first_row), group.rows) for group in bundle]
        pieces.append(FilePart(spans, functools.partial(_read, bundle, similar)))
    return pieces


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file, and raises if its size has changed since it was listed."""
    with file.reading("Parquet"), file.filesystem.open_input_file(file.path) as stream:
        if stream.size() != file.size:
            raise _changed(file)
        parquet = pq.ParquetFile(stream, page_checksum_verification=True)
        if types.register_ray_tensors(parquet.schema_arrow):
            parquet = pq.ParquetFile(stream, page_checksum_verification=True)
        yield parquet


def _changed(file: File) -> InputError:
    return InputError(f"{file.path} changed while it was in use. Make the call again.")


def _footer(file: File) -> tuple[pa.Schema, list[_RowGroup]]:
    """Returns a file's schema, and its row groups that are not empty."""
    groups = []
    first_row = 0
    with _opened(file) as parquet:
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if rows := group.num_rows:
                groups.append(_RowGroup(file, index, first_row, rows, group.total_byte_size))
                first_row += rows
        return parquet.schema_arrow, groups


def _partitions(file: File) -> dict[str, str | None]:
    """Returns the values that Hive-style folders, such as `year=2024`, give a file's rows."""
    pairs = (map(urllib.parse.unquote, name.split("=", 1)) for name in file.below if "=" in name)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def _read(
    groups: Sequence[_RowGroup], similar: Sequence[str], wanted: Sequence[str], limit: int | None
) -> Tables:
    """Reads the `wanted` columns of some row groups, and may stop after `limit` rows.

    `similar` lists the columns in use whose names differ only in spelling. They take part in
    matching names, so that none is mistaken for another.
    """
    tables: Tables = []
    for _, in_file in itertools.groupby(groups, lambda group: group.file.path):
        chosen = list(in_file)
        file = chosen[0].file
        indices = [group.index for group in chosen]
        with _opened(file) as parquet:
            found = names.match([*wanted, *similar], parquet.schema_arrow.names, file.path)
            if indices[-1] >= parquet.num_row_groups or any(
                parquet.metadata.row_group(group.index).num_rows != group.rows for group in chosen
            ):
                raise _changed(file)
            columns = list(found.values())
            if limit is None:
                table = parquet.read_row_groups(indices, columns, use_threads=False)
            else:
                batches = parquet.iter_batches(limit, indices, columns, use_threads=False)
                table = pa.Table.from_batches([next(batches)])
                limit -= len(table)
        table = pick(table, list(found), file.path)
        partitions = _partitions(file)
        for name, key in names.match(set(wanted) - set(found), list(partitions), file.path).items():
            value = pa.scalar(partitions[key], pa.string())
            table = table.append_column(name, pa.repeat(value, len(table)))
        tables.append((Origin(file.path, chosen[0].first_row), table))
        if limit is not None and limit <= 0:
            break
    return tables
