"""One checkpoint on disk: files of raw arrays, then a manifest. See docs/checkpoints.md."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import pyarrow.fs

from raydist.checkpoint import arrays, shards
from raydist.checkpoint.arrays import LazyArray, Piece, StateValue
from raydist.checkpoint.record import Record
from raydist.checkpoint.shards import Damaged, FileEntry, InFile
from raydist.checkpoint.state import ON_DRIVER, State
from raydist.data.order import Cursor, Order
from raydist.data.schema import Column
from raydist.errors import CheckpointError
from raydist.recipe.phases import Fingerprint, Phase
from raydist.recipe.rows import Checksum
from raydist.util import outputs

VERSION = 2
MANIFEST = "manifest.json"
_READERS = 4
StoredType = TypeVar("StoredType", Record, Cursor, Order, Column, Phase, Fingerprint, Checksum)


def write(
    to: shards.Destination,
    record: Record,
    state: State,
    unchanged: Collection[str],
    cut_off: set[str],
) -> list[FileEntry]:
    """The manifest appears last and at once, so a folder that has one is whole.

    The arrays whose keys are `unchanged` go to shared files. `cut_off` is as for `shards.write`.
    """
    filesystem, folder = to.filesystem, to.folder
    pieces = {key: arrays.pieces_of(key, value) for key, value in state.by_key().items()}
    wanted = [(piece, key in unchanged) for key in pieces for piece in pieces[key]]
    entries = iter(written := shards.write(to, wanted, cut_off))
    groups = {
        group: [
            {
                "name": state.names.get(f"{group}:{path}", path),
                "path": path,
                "dtype": value.dtype.name,
                "shape": list(value.shape),
                "pieces": [next(entries) for _ in pieces[f"{group}:{path}"]],
            }
            for path, value in values.items()
        ]
        for group, values in state.groups.items()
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
    outputs.sync(filesystem, f"{folder}/{MANIFEST}.part")
    filesystem.move(f"{folder}/{MANIFEST}.part", f"{folder}/{MANIFEST}")
    outputs.sync(filesystem, folder, os.path.dirname(folder))
    return written


def read(
    filesystem: pyarrow.fs.FileSystem, folder: str, *, checked: bool = True
) -> tuple[Record, State]:
    """A large state's arrays stay in their files. Unless they are `checked`, only their sizes are."""
    body = _read_manifest(filesystem, folder)
    try:
        state = _loaded(_opened(filesystem, folder, body), checked=checked)
    except Damaged:
        if not filesystem.get_file_info(f"{folder}/{MANIFEST}").is_file:
            raise FileNotFoundError(folder) from None  # Its job has deleted it meanwhile.
        raise
    return _record(body["record"]), state


def read_record(filesystem: pyarrow.fs.FileSystem, folder: str) -> Record:
    """From the manifest alone."""
    return _record(_read_manifest(filesystem, folder)["record"])


def shared_entries(filesystem: pyarrow.fs.FileSystem, folder: str) -> list[FileEntry]:
    entries = _entries(_read_manifest(filesystem, folder), folder)
    return [entry for entry in entries if shards.is_shared(entry["file"])]


def _entries(body: dict[str, Any], folder: str) -> Iterator[FileEntry]:
    for group in body["arrays"].values():
        for entry in (entry for array in group for entry in _entries_of(array)):
            if not shards.NAME.fullmatch(entry["file"]):
                raise Damaged(f"{folder} is damaged: {entry['file']!r} is no file of raydist's.")
            yield entry


def _entries_of(array: dict[str, Any]) -> list[FileEntry]:
    """In format 1 each array is one piece of one file."""
    return list(array.get("pieces", [{"file": shards.DRIVERS, **array}]))


def _opened(filesystem: pyarrow.fs.FileSystem, folder: str, body: dict[str, Any]) -> State:
    files = {}
    for name in {entry["file"] for entry in _entries(body, folder)}:
        # A checkpoint that was copied whole has its shared files with it.
        files[name] = filesystem.get_file_info(f"{folder}/{name}")
        if shards.is_shared(name) and not files[name].is_file:
            files[name] = filesystem.get_file_info(f"{shards.shared_folder(folder)}/{name}")

    def opened(group: str, array: dict[str, Any]) -> LazyArray:
        pieces: list[Piece] = []
        for entry in _entries_of(array):
            file = files[entry["file"]]
            location = InFile(filesystem, folder, file.path, entry)
            location.check_size(file.size)
            start = pieces[-1].stop if pieces else 0
            pieces.append(Piece(f"{group}:{_path(array)}", start, start + entry["bytes"], location))
        value = LazyArray(_dtype(array["dtype"]), tuple(array["shape"]), tuple(pieces))
        # So no file can bring code along.
        if value.dtype.hasobject or value.nbytes != sum(piece.size for piece in pieces):
            raise Damaged(f"{folder} is damaged: {_path(array)!r} is not an array of numbers.")
        return value

    stored = body["arrays"].items()
    return State(
        {group: {_path(array): opened(group, array) for array in each} for group, each in stored},
        body["averages"],
        body["about"],
        {f"{group}:{x['path']}": x["name"] for group, each in stored for x in each if "path" in x},
    )


def _path(array: dict[str, Any]) -> str:
    """Format 1 has it as the name."""
    return str(array.get("path", array["name"]))


def _dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (It teaches NumPy "bfloat16", and is slow to load.)
    return np.dtype(name if name in np.sctypeDict else object)


def _loaded(state: State, *, checked: bool) -> State:
    is_small = not state.is_large
    values = state.by_key()

    def load(key: str) -> StateValue:
        if is_small or key.startswith(ON_DRIVER) or not values[key].shape:
            return np.asarray(values[key])
        for piece in arrays.pieces_of(key, values[key]) if checked else ():
            piece.check()
        return values[key]

    with ThreadPoolExecutor(_READERS) as pool:
        return state.with_values(dict(zip(values, pool.map(load, values), strict=True)))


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
        fields = {**fields, "batch_norm": "local"}
    fields = {"reads_verbatim": True, **fields}
    phases = tuple(map(_phase, fields.get("phases", ())))
    return _known(Record, {**fields, "cursor": cursor, "features": features, "phases": phases})


def _phase(fields: dict[str, Any]) -> Phase:
    data = {
        role: _known(Fingerprint, {**each, "checksum": _known(Checksum, each["checksum"])})
        for role, each in fields["data"].items()
    }
    return _known(Phase, {**fields, "data": data})


def _known(kind: type[StoredType], fields: dict[str, Any]) -> StoredType:
    """A later release may add fields that are safe to pass over, and keep the version."""
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in fields.items() if name in names})
