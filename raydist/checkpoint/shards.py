"""The files that hold a checkpoint's arrays. Each worker's node writes the pieces that it has."""

import contextlib
import hashlib
import itertools
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pyarrow as pa
from pyarrow.fs import FileSystem

from raydist.checkpoint import arrays, params
from raydist.checkpoint.arrays import Location, Piece, Unreadable, WorkerNode
from raydist.errors import CheckpointError
from raydist.messages import Array
from raydist.util import outputs, paths
from raydist.util.log import logger

DRIVERS, SHARED = "arrays.bin", "shared"
# After the kind come a worker's rank, or the step that first had the file.
NAME = re.compile(r"arrays\.bin|(shard|shared)-(\d+)-[0-9a-f]{8}\.bin")
_ALIGN = 64
# An object store copies a file of up to 5 GB in one request.
_SHARED_FILE_BYTES = 1 << 30
_MOST_AT_ONCE = 64


class Damaged(Unreadable):
    """A checkpoint whose files are not as they were written."""


class FileEntry(TypedDict):
    """Where a piece is stored, as the manifest has it."""

    file: str
    offset: int
    bytes: int
    sha256: str


def is_shared(file: str) -> bool:
    return file.startswith("shared-")


def shared_folder(folder: str) -> str:
    """For the files that the checkpoint in `folder` has in common with others."""
    return f"{os.path.dirname(folder)}/{SHARED}"


@dataclass(frozen=True)
class InFile(Location):
    """Refers to a piece in the file at `path`, which belongs to the checkpoint in `folder`."""

    filesystem: FileSystem
    folder: str
    path: str
    entry: FileEntry

    def read(self, piece: Piece) -> Iterator[Array]:
        digest = hashlib.sha256()
        try:
            with self.filesystem.open_input_file(self.path) as file:
                self.check_size(file.size())
                file.seek(self.entry["offset"])
                for span in arrays.spans(0, piece.size):
                    block = np.empty(len(span), np.uint8)
                    file.readinto(block)
                    digest.update(block.data)
                    yield block
        except FileNotFoundError:
            self.check_size(None)
        except OSError as error:
            raise CheckpointError(f"Can't read the checkpoint {self.folder}: {error}") from None
        if digest.hexdigest() != self.entry["sha256"]:
            name = piece.key.partition(":")[2]
            raise self._damaged(f"has {name!r} with a checksum that doesn't match")

    def check_size(self, file_size: int | None) -> None:
        """Raises `Damaged` if the file is too short for the piece. `None` is a missing file."""
        if file_size is None:
            raise self._damaged("is missing")
        if self.entry["offset"] + self.entry["bytes"] > file_size:
            raise self._damaged("is cut short")

    def is_in_reach(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.filesystem.get_file_info(self.path).is_file)
        return False

    def _damaged(self, fault: str) -> Damaged:
        file = os.path.relpath(self.path, self.folder)
        return Damaged(f"{self.folder} is damaged: {file} {fault}.")


@dataclass(frozen=True)
class Destination:
    """A checkpoint that is being written. Its folder has the params already.

    Attributes:
        stored: By checksum, the pieces that shared files have.
    """

    filesystem: FileSystem
    folder: str
    step: int
    stored: Mapping[str, FileEntry]


ToWrite = tuple[Piece, bool]
"""A piece, and whether later checkpoints are likely to have it too."""


def write(to: Destination, pieces: Sequence[ToWrite], cut_off: set[str]) -> list[FileEntry]:
    """Side by side on their holders' nodes, or else from here, one piece at a time.

    `cut_off` has the nodes that don't reach the folder, and gets those that turn out not to.
    """
    by_holder: dict[WorkerNode | None, list[int]] = {}
    for at, (piece, _) in enumerate(pieces):
        by_holder.setdefault(piece.location.worker_node, []).append(at)

    def on_node(holder: WorkerNode) -> list[FileEntry] | None:
        own = [pieces[at] for at in by_holder[holder]]
        try:
            entries = holder.call(_write_if_in_reach, to, _new_name("shard", holder.rank), own)
        except OSError as error:
            logger.warning("the driver saves the shard of worker %d: %s", holder.rank, error)
            return None
        if entries is None:
            logger.info("worker %d can't reach the model_dir, so the driver relays", holder.rank)
            cut_off.add(holder.node)
        return entries

    holders = [holder for holder in by_holder if holder and holder.node not in cut_off]
    with ThreadPoolExecutor(_MOST_AT_ONCE) as pool:
        written: dict[WorkerNode | None, list[FileEntry] | None]
        written = dict(zip(holders, pool.map(on_node, holders), strict=True))
    found: dict[int, FileEntry] = {}
    for holder, places in by_holder.items():
        name = _new_name("shard", holder.rank) if holder else DRIVERS
        entries = written.get(holder) or _write(to, name, [pieces[at] for at in places])
        found.update(zip(places, entries, strict=True))
    return [found[at] for at in range(len(pieces))]


def _write_if_in_reach(
    to: Destination, name: str, pieces: Sequence[ToWrite]
) -> list[FileEntry] | None:
    """A node may have a folder of the same path on another disk, but not this checkpoint's in it."""
    try:
        is_there = to.filesystem.get_file_info(f"{to.folder}/{params.FILE}").is_file
    except OSError:
        is_there = False
    return _write(to, name, pieces) if is_there else None


def _write(to: Destination, own: str, pieces: Sequence[ToWrite]) -> list[FileEntry]:
    entries = []
    shared = _new_name("shared", to.step)
    streams: dict[str, pa.NativeFile] = {}
    with contextlib.ExitStack() as stack:
        for piece, is_lasting in pieces:
            blocks = list(piece.blocks())
            data = blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
            digest = hashlib.sha256(data.data).hexdigest()
            if is_lasting and digest in to.stored and _is_intact(to, to.stored[digest]):
                entries.append(to.stored[digest])
                continue
            if shared in streams and streams[shared].tell() > _SHARED_FILE_BYTES:
                shared = _new_name("shared", to.step)
            if (name := shared if is_lasting else own) not in streams:
                paths.make_folder(to.filesystem, os.path.dirname(path := _path(to, name)))
                opened = to.filesystem.open_output_stream(path, compression=None)
                streams[name] = stack.enter_context(opened)
            streams[name].write(bytes(-streams[name].tell() % _ALIGN))
            entries.append(
                FileEntry(file=name, offset=streams[name].tell(), bytes=len(data), sha256=digest)
            )
            streams[name].write(data.data)
    written = [_path(to, name) for name in streams]
    outputs.sync(to.filesystem, *itertools.chain(written, set(map(os.path.dirname, written))))
    return entries


def _is_intact(to: Destination, entry: FileEntry) -> bool:
    """Else one damaged file would spoil every checkpoint to come."""
    location = InFile(to.filesystem, to.folder, _path(to, entry["file"]), entry)
    try:
        Piece("", 0, entry["bytes"], location).check()
    except Damaged:
        return False
    return True


def _path(to: Destination, name: str) -> str:
    return f"{shared_folder(to.folder) if is_shared(name) else to.folder}/{name}"


def _new_name(kind: str, number: int) -> str:
    """No two tries write to one file, since a node that was given up on may still be at work."""
    return f"{kind}-{number}-{secrets.token_hex(4)}.bin"
