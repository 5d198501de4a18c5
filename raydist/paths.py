"""Turns a user's path or URI into a `pyarrow.fs` location."""

import functools
import os
import re

import pyarrow as pa
import pyarrow.fs

from raydist.log import logger
from raydist.redact import redacted

_LASTING = "~/raydist"


def resolve(location: str | os.PathLike[str]) -> tuple[pyarrow.fs.FileSystem, str]:
    """Local paths become absolute, since workers have another working directory."""
    text = os.fspath(location)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text):
        filesystem, path = _from_uri(text)
        return filesystem, path.rstrip("/")
    return pyarrow.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text))


def _from_uri(uri: str) -> tuple[pyarrow.fs.FileSystem, str]:
    """Arrow's errors quote the URI, so none of them is passed on as it is."""
    if re.match(r"s3://[^/@]*:[^@]*[/?#\s][^@]*@", uri):
        cause = "write the secret's /, ? and # as %2F, %3F and %23, or use AWS_SECRET_ACCESS_KEY"
        raise pa.ArrowInvalid(f"{shown(uri)} is not a valid URI: {cause}")
    try:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(uri)
        return filesystem, path
    except (OSError, pa.ArrowException) as error:
        kind, cause = type(error), redacted(str(error).replace(uri, shown(uri)))
    raise (kind if issubclass(kind, pa.ArrowException) else OSError)(cause)


def shown(location: str) -> str:
    """For messages: without its secrets, even if they hold spaces or quotes."""
    if "://" not in location:
        return location
    return redacted(re.sub(r"""[\s'"]""", lambda found: f"%{ord(found[0]):02X}", location))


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


def join(location: str | os.PathLike[str], name: str) -> str:
    """A URI's options stay at its end."""
    text = os.fspath(location)
    path, mark, options = text.partition("?") if "://" in text else (text, "", "")
    return f"{path.rstrip('/')}/{name}{mark}{options}"
