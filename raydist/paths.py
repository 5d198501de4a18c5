"""Turns a user's path or URI into a `pyarrow.fs` location."""

import functools
import os
import pathlib
import re
import shutil

import pyarrow.fs

from raydist.log import logger

_LASTING = "~/raydist"


def resolve(location: str | os.PathLike[str]) -> tuple[pyarrow.fs.FileSystem, str]:
    """Local paths become absolute, since workers have another working directory."""
    text = os.fspath(location)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text):
        filesystem, path = pyarrow.fs.FileSystem.from_uri(text)
        return filesystem, path.rstrip("/")
    return pyarrow.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text))


def lasting(location: str | os.PathLike[str], *, may_come_along: bool = False) -> str:
    """Ray deletes a job's working directory, so there a relative path is taken under `~/raydist`.

    What is to be read `may_come_along` with the job, and is taken from there if it is nowhere else.
    """
    text = os.fspath(location)
    is_relative = "://" not in text and not os.path.isabs(os.path.expanduser(text))
    is_temporary = "/runtime_resources/working_dir_files/" in os.getcwd()
    if not (is_relative and is_temporary):
        return text
    is_kept = os.path.exists(os.path.join(os.path.expanduser(_LASTING), text))
    came_along = os.path.exists(text) or os.path.exists(f"{text}.index")
    return text if may_come_along and came_along and not is_kept else _moved(text)


@functools.cache
def _moved(relative: str) -> str:
    path = os.path.join(os.path.expanduser(_LASTING), relative)
    logger.info(
        "%s is taken as %s, which outlasts this Ray job's working directory", relative, path
    )
    return path


def upload(local: str, location: str | os.PathLike[str], *, last: str = "") -> None:
    """Copies a file, or a folder's files. The one named `last` marks the copy as whole."""
    filesystem, path = resolve(location)
    root = pathlib.Path(local)
    files = [root] if root.is_file() else [each for each in root.rglob("*") if each.is_file()]
    for file in sorted(files, key=lambda each: each.name == last):
        target = path if file == root else f"{path}/{file.relative_to(root).as_posix()}"
        filesystem.create_dir(target.rpartition("/")[0])
        with (
            file.open("rb") as source,
            filesystem.open_output_stream(f"{target}.part", compression=None) as sink,
        ):
            shutil.copyfileobj(source, sink, 8 << 20)
        filesystem.move(f"{target}.part", target)


def join(location: str | os.PathLike[str], name: str) -> str:
    """A URI's options stay at its end."""
    text = os.fspath(location)
    path, mark, options = text.partition("?") if "://" in text else (text, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{options}"


def write(location: str, data: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    filesystem, path = resolve(location)
    filesystem.create_dir(path.rpartition("/")[0])
    is_local = isinstance(filesystem, pyarrow.fs.LocalFileSystem)
    with filesystem.open_output_stream(path + ".part" * is_local, compression=None) as stream:
        stream.write(data)
    if is_local:
        filesystem.move(f"{path}.part", path)
