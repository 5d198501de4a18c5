"""Decides which checkpoints to delete, and deletes them and the shared files that none needs."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from pyarrow.fs import FileSelector, FileSystem, FileType

from raydist.checkpoint import format, history, params, shards
from raydist.config import Checkpoints
from raydist.errors import CheckpointError


def expendable(steps: Sequence[int], policy: Checkpoints, pinned: Iterable[int] = ()) -> set[int]:
    """Returns those of the saved `steps` whose checkpoints may be deleted."""
    every = policy.keep_every_steps
    old = {step for step in sorted(set(steps))[: -policy.keep] if not every or step % every}
    return old - set(pinned)


_OWN_FILES = (format.MANIFEST, history.FILE, params.FILE)


def delete(filesystem: FileSystem, folder: str) -> None:
    """Deletes a checkpoint, the manifest first. Files that raydist didn't write stay."""
    for name in sorted(_files_in(filesystem, folder), key=lambda name: name != format.MANIFEST):
        final_name = name.removesuffix(".part")
        if final_name in _OWN_FILES or shards.NAME.fullmatch(final_name):
            filesystem.delete_file(f"{folder}/{name}")
    is_there = filesystem.get_file_info(folder).type == FileType.Directory
    if is_there and not filesystem.get_file_info(FileSelector(folder)):
        filesystem.delete_dir(folder)


def delete_failed_tries(filesystem: FileSystem, folder: str, needed: Collection[str]) -> None:
    """Deletes the array files in `folder` that aren't `needed`, which failed writes left behind."""
    for name in _files_in(filesystem, folder):
        if shards.NAME.fullmatch(name) and name not in needed:
            filesystem.delete_file(f"{folder}/{name}")


def delete_unshared(filesystem: FileSystem, shared: str, checkpoints: Mapping[str, int]) -> None:
    """Deletes the files in the folder `shared` that no checkpoint refers to.

    `checkpoints` has the step of each folder with a manifest. No save may be under way. A manifest
    is always deleted before its shared files, so a kill only leaves files to spare.
    """
    unneeded = {}  # The step that first had each file, by its name.
    for name in _files_in(filesystem, shared):
        match = shards.NAME.fullmatch(name)
        if match and match[1] == "shared":
            unneeded[name] = int(match[2])
    if not unneeded:
        return
    for folder, step in checkpoints.items():
        try:
            needed = {entry["file"] for entry in format.shared_entries(filesystem, folder)}
        except CheckpointError:  # Its manifest may yet come back from a backup.
            needed = {name for name, first_step in unneeded.items() if first_step <= step}
        for name in needed:
            unneeded.pop(name, None)
    for name in unneeded:
        filesystem.delete_file(f"{shared}/{name}")


def _files_in(filesystem: FileSystem, folder: str) -> list[str]:
    found = filesystem.get_file_info(FileSelector(folder, allow_not_found=True))
    return [each.base_name for each in found if each.is_file]
