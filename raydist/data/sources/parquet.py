"""Parquet files as a source. The driver reads footers and a sample, and tasks read the rows.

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

from raydist.data import names, roles, types
from raydist.data.decode import Origin
from raydist.data.options import InputOptions
from raydist.data.schema import STRING
from raydist.data.source import (
    PIECE_BYTES,
    KnownSchema,
    Piece,
    Source,
    Tables,
    bundled,
    pick,
    pick_types,
)
from raydist.data.sources import seen
from raydist.data.sources.files import File
from raydist.data.sources.staged import no_rows
from raydist.errors import InputError

_RAY_TENSOR = b"ray.data.arrow"


@dataclass(frozen=True)
class _RowGroup:
    file: File
    index: int
    first_row: int
    rows: int
    size: int


def open_parquet(
    input: InputOptions, files: Sequence[File], keep: Sequence[str], known: KnownSchema
) -> Source:
    with ThreadPoolExecutor(16) as pool:
        footers = list(pool.map(_footer, files))
    filled = [
        (file, schema) for file, (schema, groups) in zip(files, footers, strict=True) if groups
    ]
    if not filled:
        raise no_rows(files)
    first, schema = filled[0]
    # Folders like `year=2024` are columns too, but only if they are asked for.
    partitions = [name for name in _partitions(first) if name not in schema.names]
    asked = names.match(roles.named(input), partitions, first.path)
    wanted = roles.columns_to_read(input, [*schema.names, *asked.values()], first.path)
    names.require("keep", keep, [*schema.names, *partitions], first.path)
    defaults = input.defaults or {}
    values = {
        name: [_partitions(file).get(own) for file, _ in filled] for name, own in asked.items()
    }
    keys = {
        name: pa.string() if known.types.get(name) == STRING else _partition_type(values[name])
        for name in asked
        if name in wanted
    }
    schemas = [(first.path, keys)]
    for file, schema in filled:
        found = pick_types(schema, wanted, file.path)
        for name in wanted:
            if name not in found and name not in asked and name not in defaults:
                raise Origin(file.path).error(
                    name,
                    f"the column is missing here. Give a value for it: defaults={{{name!r}: ...}}.",
                )
        schemas.append((file.path, found))
    kinds = types.unify(schemas, defaults)
    counts = collections.Counter(map(names.key, wanted))
    twins = [name for name in wanted if counts[names.key(name)] > 1]
    pieces = [
        Piece(
            [(Origin(each.file.path, each.first_row), each.rows) for each in some],
            functools.partial(_read, some, twins),
        )
        for some in bundled(
            (each for _, groups in footers for each in groups), lambda each: each.size, PIECE_BYTES
        )
    ]
    rows = [sum(each.rows for each in groups) for _, groups in footers]
    source = Source(
        pieces,
        {name: kinds[name] for name in wanted},
        first.path,
        rows,
        guessed=frozenset(keys),
        codes={
            name: str(each)
            for name, kind in keys.items()
            for each in values[name]
            if kind == pa.int64() and name not in known.types and re.match(r"0\d", each or "")
        },
        left_out=[name for name in partitions if name not in asked.values()],
    )
    return seen.accounted(source, input, [(file.path, schema.names) for file, schema in filled])


@contextlib.contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    with file.reading("Parquet"), file.filesystem.open_input_file(file.path) as stream:
        if stream.size() != file.size:
            raise _changed(file)
        parquet = pq.ParquetFile(stream, page_checksum_verification=True)
        extensions = (
            (field.metadata or {}).get(b"ARROW:extension:name", b"")
            for field in parquet.schema_arrow
        )
        if any(name.startswith(_RAY_TENSOR) for name in extensions):
            # Arrow knows the shapes of Ray's tensors only once Ray Data has registered their types.
            import ray.data  # noqa: F401

            parquet = pq.ParquetFile(stream, page_checksum_verification=True)
        yield parquet


def _changed(file: File) -> InputError:
    return InputError(f"{file.path} changed while it was in use. Make the call again.")


def _footer(file: File) -> tuple[pa.Schema, list[_RowGroup]]:
    groups, first_row = [], 0
    with _opened(file) as parquet:
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if group.num_rows:
                groups.append(
                    _RowGroup(file, index, first_row, group.num_rows, group.total_byte_size)
                )
                first_row += group.num_rows
        return parquet.schema_arrow, groups


def _partitions(file: File) -> dict[str, str | None]:
    pairs = (
        map(urllib.parse.unquote, folder.split("=", 1)) for folder in file.below if "=" in folder
    )
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def _partition_type(values: Sequence[str | None]) -> pa.DataType:
    return (
        pa.int64()
        if all(re.fullmatch(r"-?\d{1,18}", each or "0") for each in values)
        else pa.string()
    )


def _read(
    groups: Sequence[_RowGroup], twins: Sequence[str], wanted: Sequence[str], limit: int | None
) -> Tables:
    """`twins` are columns in use with like names, of which none may stand in for another."""
    tables: Tables = []
    for _, some in itertools.groupby(groups, lambda group: group.file.path):
        own = list(some)
        file = own[0].file
        with _opened(file) as parquet:
            found = names.match([*wanted, *twins], parquet.schema_arrow.names, file.path)
            indices, columns = [group.index for group in own], list(found.values())
            stored = [
                parquet.metadata.row_group(at).num_rows
                for at in indices
                if at < parquet.num_row_groups
            ]
            if stored != [group.rows for group in own]:
                raise _changed(file)
            if limit is None:
                table = parquet.read_row_groups(indices, columns, use_threads=False)
            else:
                batches = parquet.iter_batches(limit, indices, columns, use_threads=False)
                table = pa.Table.from_batches([next(batches)])
                limit -= len(table)
        table = pick(table, list(found), file.path)
        partitions = _partitions(file)
        for name, folder in names.match(
            set(wanted) - set(found), list(partitions), file.path
        ).items():
            table = table.append_column(
                name, pa.repeat(pa.scalar(partitions[folder], pa.string()), len(table))
            )
        tables.append((Origin(file.path, own[0].first_row), table))
        if limit is not None and limit <= 0:
            break
    return tables
