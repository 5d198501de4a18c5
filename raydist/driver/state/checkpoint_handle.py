"""Gives users a `ray.train.Checkpoint` for a folder that may share files with others."""

import contextlib
import os
from typing import Any

from pyarrow.fs import FileSystem, LocalFileSystem
from ray.train import Checkpoint

from raydist.checkpoint import format, shards


class SharingCheckpoint(Checkpoint):
    """Brings a checkpoint's shared files into its folder when someone asks for its `path`.

    Whoever has the path may copy that folder alone, as Ray does. On a disk the files are hard
    links, which take no space.
    """

    filesystem: FileSystem

    @property
    def path(self) -> str:
        # It may have been deleted since, which the caller finds out as with any checkpoint.
        with contextlib.suppress(FileNotFoundError):
            for name in shared_files(self.filesystem, self.folder):
                if not self.filesystem.get_file_info(f"{self.folder}/{name}").is_file:
                    self._link_or_copy(name)
        return self.folder

    @path.setter
    def path(self, folder: str) -> None:
        self.folder = folder

    def __repr__(self) -> str:
        return f"Checkpoint(filesystem={self.filesystem.type_name}, path={self.folder})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.path, self.filesystem)

    def _link_or_copy(self, name: str) -> None:
        source = f"{shards.shared_folder(self.folder)}/{name}"
        target = f"{self.folder}/{name}"
        if not isinstance(self.filesystem, LocalFileSystem):
            self.filesystem.copy_file(source, target)
            return
        try:
            os.link(source, target)
        except OSError:  # Not every disk has links.
            self.filesystem.copy_file(source, f"{target}.part")
            self.filesystem.move(f"{target}.part", target)


def shared_files(filesystem: FileSystem, folder: str) -> set[str]:
    """Returns the names of the shared files that a checkpoint refers to."""
    return {entry["file"] for entry in format.shared_entries(filesystem, folder)}


def for_folder(filesystem: FileSystem, folder: str) -> Checkpoint:
    """Returns a `Checkpoint` for a folder, which is Ray's own class if no file is shared."""
    kind = SharingCheckpoint if shared_files(filesystem, folder) else Checkpoint
    return kind(folder, filesystem)
