"""Stores a job's history in its `model_dir`.

Each checkpoint holds the newest rows, and names the files in `history/` that hold the earlier ones.
So a checkpoint's history is always its own, and a save doesn't write all of it again.
"""

import contextlib
import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.fs

from raydist.util import outputs
from raydist.util.log import logger

FILE = "history.parquet"
FOLDER = "history"
# With more rows than this, a checkpoint moves them to a file that later ones share.
SHARED_ROWS = 4096
_EARLIER = b"raydist.earlier"


def empty() -> pa.Table:
    counts = dict.fromkeys(["step", "epoch", "rows"], pa.int64())
    return pa.schema({**counts, "loss": pa.float64()}).empty_table()


@dataclass(frozen=True)
class Tail:
    """Holds a history's newest `rows`, and the names of the files with the `earlier` ones."""

    rows: pa.Table = field(default_factory=empty)
    earlier: tuple[str, ...] = ()

    @property
    def after(self) -> int:
        """Returns the last step that the earlier files cover, or 0 if there are none."""
        return int(self.earlier[-1].split("-")[2]) if self.earlier else 0


def write(filesystem: pyarrow.fs.FileSystem, model_dir: str, folder: str, tail: Tail) -> Tail:
    """Writes the rows that no earlier file has, and returns the tail that the checkpoint holds."""
    rows = since(tail.rows, tail.after)
    earlier = tail.earlier
    if len(rows) > SHARED_ROWS:
        # The last row may yet get an evaluation's scores.
        shared = rows[:-1]
        rows = rows[-1:]
        first = shared["step"][0].as_py()
        last = shared["step"][-1].as_py()
        name = f"steps-{first:09d}-{last:09d}-{secrets.token_hex(4)}.parquet"
        _write(filesystem, f"{model_dir}/{FOLDER}/{name}", shared)
        earlier = (*earlier, name)
    linked = rows.replace_schema_metadata({_EARLIER: json.dumps(earlier)})
    _write(filesystem, f"{folder}/{FILE}", linked)
    return Tail(rows, earlier)


def read_tail(filesystem: pyarrow.fs.FileSystem, folder: str) -> Tail:
    """Returns a checkpoint's tail, which is empty if its history is missing or damaged."""
    path = f"{folder}/{FILE}"
    rows = _read(filesystem, path) if filesystem.get_file_info(path).is_file else None
    if rows is None:
        return Tail()
    return Tail(rows.replace_schema_metadata(), tuple(json.loads(rows.schema.metadata[_EARLIER])))


def read(filesystem: pyarrow.fs.FileSystem, model_dir: str, tail: Tail) -> pa.Table:
    """Returns the whole history: the rows of the earlier files, and then those of `tail`."""
    earlier = (_read(filesystem, f"{model_dir}/{FOLDER}/{name}") for name in tail.earlier)
    return concatenated([*(table for table in earlier if table is not None), tail.rows])


def since(rows: pa.Table, step: int) -> pa.Table:
    """Returns the rows that come after `step`."""
    return rows[int(rows["step"].to_numpy().searchsorted(step, "right")) :]


def concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenates tables. A metric whose type has changed keeps only its newer values."""
    tables = [table for table in tables if len(table)] or [empty()]
    newest = {f.name: f.type for table in tables for f in table.schema if f.type != pa.null()}
    compatible = [
        table.select([f.name for f in table.schema if f.type == newest.get(f.name)])
        for table in tables
    ]
    return pa.concat_tables(compatible, promote_options="default")


def _write(filesystem: pyarrow.fs.FileSystem, path: str, rows: pa.Table) -> None:
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, write_page_checksum=True)
    outputs.write_to(filesystem, path, sink.getvalue())
    outputs.sync(filesystem, path)


def _read(filesystem: pyarrow.fs.FileSystem, path: str) -> pa.Table | None:
    """Returns a file's rows, or warns and returns `None`: a damaged history doesn't stop a job."""
    import pyarrow.parquet as pq

    with contextlib.suppress(FileNotFoundError), filesystem.open_input_stream(path) as stream:
        data = stream.read()
        with contextlib.suppress(OSError, pa.ArrowException):
            file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            return file.read(use_threads=False)
    logger.warning("%s is missing or damaged, so the job's history lacks its rows", path)
    return None
