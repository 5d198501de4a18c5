"""One checkpoint on disk: raw arrays in one file, then a manifest. See docs/checkpoints.md."""

import dataclasses
import hashlib
import json
import os
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.fs

from raydist import outputs
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.data.columns import Array
from raydist.data.order import Cursor, Order
from raydist.data.schema import Column
from raydist.errors import CheckpointError

VERSION = 1
MANIFEST = "manifest.json"
ARRAYS = "arrays.bin"
_ALIGN = 64
Stored = TypeVar("Stored", Record, Cursor, Order, Column)


class Damaged(CheckpointError):
    """A checkpoint whose files are not as they were written."""


def write(filesystem: pyarrow.fs.FileSystem, folder: str, record: Record, state: State) -> None:
    """The manifest appears last and at once, so a folder that has one is whole."""
    filesystem.create_dir(folder)
    with filesystem.open_output_stream(f"{folder}/{ARRAYS}", compression=None) as stream:
        groups = {
            group: [_write_array(stream, name, array) for name, array in arrays.items()]
            for group, arrays in state.groups.items()
        }
    body = {
        "record": dataclasses.asdict(record),
        "arrays": groups,
        "averages": state.averages,
        "about": state.about,
    }
    manifest = {
        "format": "raydist",
        "version": VERSION,
        "sha256": _digest(VERSION, body),
        "body": body,
    }
    with filesystem.open_output_stream(f"{folder}/{MANIFEST}.part", compression=None) as stream:
        stream.write(json.dumps(manifest, indent=1).encode())
    outputs.sync(filesystem, f"{folder}/{ARRAYS}", f"{folder}/{MANIFEST}.part")
    filesystem.move(f"{folder}/{MANIFEST}.part", f"{folder}/{MANIFEST}")
    outputs.sync(filesystem, folder, os.path.dirname(folder))


def read(filesystem: pyarrow.fs.FileSystem, folder: str) -> tuple[Record, State]:
    body = _read_manifest(filesystem, folder)
    try:
        with filesystem.open_input_file(f"{folder}/{ARRAYS}") as file:
            groups = {
                group: {entry["name"]: _read_array(file, folder, entry) for entry in entries}
                for group, entries in body["arrays"].items()
            }
    except FileNotFoundError:
        if not filesystem.get_file_info(f"{folder}/{MANIFEST}").is_file:
            raise  # Its job has deleted it meanwhile.
        raise Damaged(f"{folder} is damaged: {ARRAYS} is missing.") from None
    return _record(body["record"]), State(groups, body["averages"], body["about"])


def read_record(filesystem: pyarrow.fs.FileSystem, folder: str) -> Record:
    """From the manifest alone."""
    return _record(_read_manifest(filesystem, folder)["record"])


def _write_array(stream: pa.NativeFile, name: str, array: Array) -> dict[str, Any]:
    stream.write(bytes(-stream.tell() % _ALIGN))
    offset = stream.tell()
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    stream.write(data)
    return {
        "name": name,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        "offset": offset,
        "bytes": data.nbytes,
        "sha256": hashlib.sha256(data).hexdigest(),
    }


def _read_array(file: pa.NativeFile, folder: str, entry: dict[str, Any]) -> Array:
    if entry["offset"] + entry["bytes"] > file.size():
        raise Damaged(f"{folder} is damaged: {ARRAYS} is cut short.")
    file.seek(entry["offset"])
    data = np.empty(entry["bytes"], np.uint8)
    file.readinto(data)
    if hashlib.sha256(data.data).hexdigest() != entry["sha256"]:
        raise Damaged(f"{folder} is damaged: the checksum of {entry['name']!r} doesn't match.")
    if entry["dtype"] not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (It teaches NumPy "bfloat16", and is slow to load.)
    try:
        # NumPy refuses to view bytes as Python objects, so no file can bring code along.
        return data.view(np.dtype(str(entry["dtype"]))).reshape(entry["shape"])
    except (TypeError, ValueError):
        problem = f"{entry['name']!r} is not an array of numbers"
        raise Damaged(f"{folder} is damaged: {problem}.") from None


def _read_manifest(filesystem: pyarrow.fs.FileSystem, folder: str) -> dict[str, Any]:
    with filesystem.open_input_stream(f"{folder}/{MANIFEST}", compression=None) as stream:
        text = stream.read()
    try:
        manifest = json.loads(text)
        if manifest["version"] > VERSION:
            raise CheckpointError(
                f"{folder} has checkpoint format {manifest['version']}, and this raydist reads up "
                f"to format {VERSION}. Upgrade raydist."
            )
        body: dict[str, Any] = manifest["body"]
        if _digest(manifest["version"], body) == manifest["sha256"]:
            return body
    except (ValueError, KeyError, TypeError):
        pass
    raise Damaged(f"{folder} is damaged: {MANIFEST} was altered or cut short.")


def _digest(version: int, body: object) -> str:
    return hashlib.sha256(json.dumps([version, body], sort_keys=True).encode()).hexdigest()


def _record(fields: dict[str, Any]) -> Record:
    cursor = fields["cursor"]
    cursor = cursor and _known(Cursor, {**cursor, "order": _known(Order, cursor["order"])})
    columns = ({**column, "shape": tuple(column["shape"])} for column in fields["features"])
    features = tuple(_known(Column, column) for column in columns)
    if "global_seed" not in fields and cursor and cursor.position:
        fields = {**fields, "reseeded_epoch": cursor.epoch}
    if "batch_norm" not in fields:
        fields = {**fields, "batch_norm": "local", "derives_noise": True}
    return _known(Record, {**fields, "cursor": cursor, "features": features})


def _known(kind: type[Stored], fields: dict[str, Any]) -> Stored:
    """A later release may add fields that are safe to pass over, and keep the version."""
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in fields.items() if name in names})
