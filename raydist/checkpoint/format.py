"""Writes and reads one checkpoint: raw arrays, then a manifest. See docs/checkpoints.md."""

import dataclasses
import hashlib
import itertools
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
from raydist.checkpoint.state import ON_DRIVER, State, StateValues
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
    cut_off_nodes: set[str],
) -> list[FileEntry]:
    """Writes the arrays and then the manifest, and returns where each piece is stored.

    The manifest appears last and atomically, so a folder that has one is whole. The arrays whose
    keys are `unchanged` go to shared files. `cut_off_nodes` is as for `shards.write`.
    """
    filesystem = to.filesystem
    folder = to.folder
    pieces = {key: arrays.pieces_of(key, value) for key, value in state.by_key().items()}
    wanted = [(piece, key in unchanged) for key in pieces for piece in pieces[key]]
    written = shards.write(to, wanted, cut_off_nodes)
    entries = iter(written)
    groups: dict[str, list[dict[str, Any]]] = {group: [] for group in state.groups}
    for group, values in state.groups.items():
        for path, value in values.items():
            key = f"{group}:{path}"
            groups[group].append(
                {
                    "name": state.names.get(key, path),
                    "path": path,
                    "dtype": value.dtype.name,
                    "shape": list(value.shape),
                    "pieces": [next(entries) for _ in pieces[key]],
                }
            )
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
    """Returns a checkpoint's record and state, or raises `Damaged`.

    A large state's arrays stay in their files. If `checked`, they are read through to verify their
    checksums. Otherwise only their files' sizes are verified.
    """
    body = _read_manifest(filesystem, folder)
    try:
        state = _load_small_arrays(_lazy_state(filesystem, folder, body), checked=checked)
    except Damaged:
        if not filesystem.get_file_info(f"{folder}/{MANIFEST}").is_file:
            raise FileNotFoundError(folder) from None  # Its job has deleted it meanwhile.
        raise
    return _record(body["record"]), state


def read_record(filesystem: pyarrow.fs.FileSystem, folder: str) -> Record:
    """Returns a checkpoint's record, reading only the manifest."""
    return _record(_read_manifest(filesystem, folder)["record"])


def shared_entries(filesystem: pyarrow.fs.FileSystem, folder: str) -> list[FileEntry]:
    """Returns the entries of the checkpoint's pieces that are in shared files."""
    entries = _entries(_read_manifest(filesystem, folder), folder)
    return [entry for entry in entries if shards.is_shared(entry["file"])]


def _entries(body: dict[str, Any], folder: str) -> Iterator[FileEntry]:
    """Yields the entry of every piece in a manifest, and refuses names that aren't raydist's."""
    for group in body["arrays"].values():
        for entry in itertools.chain.from_iterable(map(_entries_of, group)):
            if not shards.NAME.fullmatch(entry["file"]):
                raise Damaged(f"{folder} is damaged: {entry['file']!r} is no file of raydist's.")
            yield entry


def _entries_of(array: dict[str, Any]) -> list[FileEntry]:
    """Returns the entries of an array's pieces. In format 1 each array is one piece of one file."""
    return list(array.get("pieces", [{"file": shards.DRIVER_FILE, **array}]))


def _lazy_state(filesystem: pyarrow.fs.FileSystem, folder: str, body: dict[str, Any]) -> State:
    """Returns the state that a manifest describes, with every array still in its files."""
    files = {}
    for name in {entry["file"] for entry in _entries(body, folder)}:
        # A checkpoint that was copied whole has its shared files with it.
        files[name] = filesystem.get_file_info(f"{folder}/{name}")
        if shards.is_shared(name) and not files[name].is_file:
            files[name] = filesystem.get_file_info(f"{shards.shared_folder(folder)}/{name}")

    def lazy_array(group: str, array: dict[str, Any]) -> LazyArray:
        pieces: list[Piece] = []
        for entry in _entries_of(array):
            file = files[entry["file"]]
            location = InFile(filesystem, folder, file.path, entry)
            location.check_size(file.size)
            start = pieces[-1].stop if pieces else 0
            pieces.append(Piece(f"{group}:{_path(array)}", start, start + entry["bytes"], location))
        value = LazyArray(_dtype(array["dtype"]), tuple(array["shape"]), tuple(pieces))
        # Arrays of objects are refused, so that no file can bring code along.
        if value.dtype.hasobject or value.nbytes != sum(piece.size for piece in pieces):
            raise Damaged(f"{folder} is damaged: {_path(array)!r} is not an array of numbers.")
        return value

    groups: dict[str, StateValues] = {}
    names: dict[str, str] = {}
    for group, stored in body["arrays"].items():
        groups[group] = {_path(array): lazy_array(group, array) for array in stored}
        names |= {f"{group}:{array['path']}": array["name"] for array in stored if "path" in array}
    return State(groups, body["averages"], body["about"], names)


def _path(array: dict[str, Any]) -> str:
    """Returns an array's Keras path, which format 1 stores as its name."""
    return str(array.get("path", array["name"]))


def _dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  (It teaches NumPy "bfloat16", and is slow to load.)
    return np.dtype(name if name in np.sctypeDict else object)


def _load_small_arrays(state: State, *, checked: bool) -> State:
    """Reads a small state whole. Of a large one it reads only scalars and the driver's arrays."""
    is_small = not state.is_large
    values = state.by_key()

    def load(key: str) -> StateValue:
        if is_small or key.startswith(ON_DRIVER) or not values[key].shape:
            return np.asarray(values[key])
        if checked:
            for piece in arrays.pieces_of(key, values[key]):
                piece.check()
        return values[key]

    with ThreadPoolExecutor(_READERS) as pool:
        return state.with_values(dict(zip(values, pool.map(load, values), strict=True)))


def _read_manifest(filesystem: pyarrow.fs.FileSystem, folder: str) -> dict[str, Any]:
    """Returns the manifest's body, after checking its version and its checksum."""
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
    """Builds a `Record` from JSON, and fills in the fields that earlier releases didn't store."""
    cursor = fields["cursor"]
    if cursor:
        cursor = _from_fields(Cursor, {**cursor, "order": _from_fields(Order, cursor["order"])})
    columns = ({**column, "shape": tuple(column["shape"])} for column in fields["features"])
    features = tuple(_from_fields(Column, column) for column in columns)
    if "global_seed" not in fields and cursor and cursor.position:
        fields = {**fields, "reseeded_epoch": cursor.epoch}
    if "batch_norm" not in fields:
        fields = {**fields, "batch_norm": "local"}
    fields = {"reads_verbatim": True, **fields}
    phases = tuple(map(_phase, fields.get("phases", ())))
    return _from_fields(
        Record, {**fields, "cursor": cursor, "features": features, "phases": phases}
    )


def _phase(fields: dict[str, Any]) -> Phase:
    data = {
        role: _from_fields(
            Fingerprint, {**each, "checksum": _from_fields(Checksum, each["checksum"])}
        )
        for role, each in fields["data"].items()
    }
    return _from_fields(Phase, {**fields, "data": data})


def _from_fields(kind: type[StoredType], fields: dict[str, Any]) -> StoredType:
    """Builds a dataclass, and ignores unknown fields, which a later release may have added."""
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: value for name, value in fields.items() if name in names})
