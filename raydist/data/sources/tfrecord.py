"""TFRecord files of `tf.train.Example`. TensorFlow parses them, in tasks."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from raydist.data import names
from raydist.data.sources.files import File
from raydist.data.sources.staged import Parsed, Settled
from raydist.errors import InputError

_LOOKED_AT = 256
_TYPES = {1: "string", 2: "float32", 3: "int64"}


class Reader:
    counting = " (from 0)"

    def names(self, file: File, hints: Sequence[str]) -> list[str]:
        return list(_look(file)[0])

    def parse(
        self, file: File, wanted: Sequence[str], hints: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Any]]:
        from raydist.engine import records

        features, longest_record = _look(file)
        found = names.match(wanted, list(features), file.path)
        if features and not found:
            names.require("The Input", wanted, list(features), file.path)
        kinds = {own: features[own] for own in found.values()}
        with _local(file) as path:
            for batch in records.parse(path, file.path, kinds, longest_record) if kinds else ():
                columns = {
                    name: pa.LargeListArray.from_arrays(*batch[own]) for name, own in found.items()
                }
                longest = {name: int(np.diff(batch[own][0]).max()) for name, own in found.items()}
                yield (
                    pa.table(columns),
                    {name: (each.type, longest[name]) for name, each in columns.items()},
                )

    def settle(self, parsed: Sequence[Parsed]) -> Settled:
        """Every feature is a list. One that never has two values is taken as a single value."""
        lists = {
            name for each in parsed for name, (_, longest) in each.findings.items() if longest > 1
        }
        types = {
            each.path: {
                name: kind if name in lists else kind.value_type
                for name, (kind, _) in each.findings.items()
            }
            for each in parsed
        }
        return Settled(types, dict.fromkeys(types, lists))

    def finish(self, table: pa.Table, how: Any) -> pa.Table:
        return pa.table(
            {
                name: table[name] if name in how else _single(table[name])
                for name in table.column_names
            }
        )


def _look(file: File) -> tuple[dict[str, str], int]:
    """The type of each feature that the first records have, and the bytes of the longest record.

    This needs no TensorFlow, so a wrong name is found at once. That checks the checksums later.
    """
    found: dict[str, str] = {}
    longest = 0
    with file.reading("TFRecord"), file.open(buffer_size=1 << 20) as stream:
        for row in range(_LOOKED_AT):
            if not (head := stream.read(12)):
                break
            size = int.from_bytes(head[:8], "little")
            data = stream.read(size + 4) if size < 2**31 else b""
            if len(data) < size + 4:
                raise InputError(
                    f"Can't read {file.path} as TFRecord, at row {row}: the record is cut off. "
                    "Check that the file is whole."
                )
            try:
                found, longest = {**_features(data[:size]), **found}, max(longest, size)
            except (DecodeError, KeyError, TypeError, ValueError):
                raise InputError(
                    f"{file.path} has records that are not tf.train.Example."
                ) from None
    # Only an empty file ends at row 0.
    if row and not found:
        raise InputError(
            f"Can't read {file.path} as TFRecord: its first records have no features. "
            "Check that the file is whole."
        )
    return dict(sorted(found.items())), longest


def _features(example: bytes) -> dict[str, str]:
    """An `Example`'s first field is a map, whose entries are a name and one of three lists."""

    def fields(data: bytes) -> list[tuple[int, Any]]:
        return [(each.field_number, each.data) for each in UnknownFieldSet(Empty.FromString(data))]

    # Examples that were written end to end are one, with the features of all.
    features = b"".join(data for number, data in fields(example) if number == 1)
    entries = [dict(fields(entry)) for _, entry in fields(features)]
    return {
        str(entry[1], "utf-8"): _TYPES[number]
        for entry in entries
        for number, _ in fields(entry.get(2, b""))
    }


def _single(column: pa.ChunkedArray) -> Any:
    present = pc.list_value_length(column).to_numpy() > 0
    values = pc.list_flatten(column)
    return values if present.all() else values.take(pa.array(np.cumsum(present) - 1, mask=~present))


@contextlib.contextmanager
def _local(file: File) -> Iterator[str]:
    """A path that TensorFlow can open, and that holds the records uncompressed."""
    with file.reading("TFRecord"):
        codec = file.codec()
        if isinstance(file.filesystem, pyarrow.fs.LocalFileSystem) and codec is None:
            yield file.path
            return
        # Arrow reaches more stores than TensorFlow, and it notices a cut-off gzip stream.
        with tempfile.NamedTemporaryFile() as copy:
            with file.open() as stream:
                shutil.copyfileobj(stream, copy, 1 << 20)
            copy.flush()
            yield copy.name
