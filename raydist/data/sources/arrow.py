"""Reads Arrow's IPC files and streams, and Feather."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.feather

from raydist.data import types
from raydist.data.sources.files import File
from raydist.data.sources.reader import TableReader

_FILE = b"ARROW1"
_OLD_FEATHER = b"FEA1"
# A stream begins with the marker of its first message.
MAGIC = b"|".join([_FILE, _OLD_FEATHER, b"\xff{4}"])
_TABLE_BYTES = 4 << 20


class ArrowReader(TableReader):
    """Reads Arrow's own formats, which it tells apart by their first bytes."""

    def read(self, file: File) -> Iterator[pa.Table]:
        for batch in _batches(file):
            # These formats have no checksums, and a damaged offset would crash the process.
            batch.validate(full=True)
            rows = max(len(batch) * _TABLE_BYTES // max(batch.nbytes, 1), 1)
            for at in range(0, len(batch), rows):
                # A mere slice would be stored with all the rows that it leaves out.
                yield pa.table(pa.concat_batches([batch.slice(at, rows)]))


def _batches(file: File) -> Iterator[pa.RecordBatch]:
    with file.open() as stream:
        head = bytes(stream.read(len(_FILE)))
    if not head.startswith((_FILE, _OLD_FEATHER)):
        with file.open() as stream:
            types.register_ray_tensors(pa.ipc.open_stream(stream).schema)
        with file.open() as stream:
            yield from pa.ipc.open_stream(stream)
        return
    with _seekable(file) as stream:
        if head.startswith(_OLD_FEATHER):
            yield from pyarrow.feather.read_table(stream).to_batches()
            return
        types.register_ray_tensors(pa.ipc.open_file(stream).schema)
        batches = pa.ipc.open_file(stream)
        yield from map(batches.get_batch, range(batches.num_record_batches))


def _seekable(file: File) -> pa.NativeFile:
    """Opens a file for random access. A compressed file is first read into memory."""
    if not file.codec():
        return file.filesystem.open_input_file(file.path)
    with file.open() as stream:
        return pa.BufferReader(stream.read())
