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

from raydist.data import names
from raydist.data.sources.files import File
from raydist.data.sources.staged import Parsed, Settled


class Reader:
    counting = " (from 0)"
    names_need_task = True

    def names(self, file: File, hints: Sequence[str]) -> list[str]:
        from raydist.engine import records

        with _local(file) as path:
            return list(records.Records(path, file.path).features)

    def parse(
        self, file: File, wanted: Sequence[str], hints: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Any]]:
        from raydist.engine import records

        with _local(file) as path:
            opened = records.Records(path, file.path)
            features = opened.features
            found = names.match(wanted, list(features), file.path)
            if features and not found:
                names.require("The Input", wanted, list(features), file.path)
            for batch in opened.parse(found.values()):
                columns = {name: _lists(*batch[own]) for name, own in found.items()}
                longest = {name: int(np.diff(batch[own][1]).max()) for name, own in found.items()}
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


def _lists(values: Any, offsets: Any) -> pa.Array:
    return pa.LargeListArray.from_arrays(
        offsets, pa.array(values, pa.large_binary() if values.dtype == object else None)
    )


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
