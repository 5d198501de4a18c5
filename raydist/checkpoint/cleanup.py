"""Deletes checkpoints, and the shared files that none needs any more."""

from collections.abc import Collection, Mapping

from pyarrow.fs import FileSelector, FileSystem, FileType

from raydist.checkpoint import format, history, params, shards
from raydist.errors import CheckpointError

_OWN_FILES = (format.MANIFEST, history.FILE, params.FILE)


def delete(filesystem: FileSystem, folder: str) -> None:
    """The manifest goes first. Files that raydist didn't write stay."""
    for name in sorted(_files_in(filesystem, folder), key=lambda name: name != format.MANIFEST):
        whole = name.removesuffix(".part")
        if whole in _OWN_FILES or shards.NAME.fullmatch(whole):
            filesystem.delete_file(f"{folder}/{name}")
    is_there = filesystem.get_file_info(folder).type == FileType.Directory
    if is_there and not filesystem.get_file_info(FileSelector(folder)):
        filesystem.delete_dir(folder)


def delete_failed_tries(filesystem: FileSystem, folder: str, needed: Collection[str]) -> None:
    for name in _files_in(filesystem, folder):
        if shards.NAME.fullmatch(name) and name not in needed:
            filesystem.delete_file(f"{folder}/{name}")


def delete_unshared(filesystem: FileSystem, shared: str, checkpoints: Mapping[str, int]) -> None:
    """`checkpoints` has the step of each folder with a manifest. No save may be under way.

    A checkpoint's manifest goes before its shared files can, so a kill leaves only too much.
    """
    found = filter(None, map(shards.NAME.fullmatch, _files_in(filesystem, shared)))
    steps = {match[0]: int(match[2]) for match in found if match[1] == "shared"}
    for folder, step in checkpoints.items() if steps else ():
        try:
            needed = {entry["file"] for entry in format.shared_entries(filesystem, folder)}
        except CheckpointError:  # Its manifest may yet come back from a backup.
            needed = {name for name in steps if steps[name] <= step}
        steps = {name: each for name, each in steps.items() if name not in needed}
    for name in steps:
        filesystem.delete_file(f"{shared}/{name}")


def _files_in(filesystem: FileSystem, folder: str) -> list[str]:
    found = filesystem.get_file_info(FileSelector(folder, allow_not_found=True))
    return [each.base_name for each in found if each.is_file]
