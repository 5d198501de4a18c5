"""Turns a user's path or URI into a `pyarrow.fs` location."""

import os
import re

import pyarrow.fs


def resolve(location: str | os.PathLike[str]) -> tuple[pyarrow.fs.FileSystem, str]:
    """Local paths become absolute, since workers have another working directory."""
    text = os.fspath(location)
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text):
        filesystem, path = pyarrow.fs.FileSystem.from_uri(text)
        return filesystem, path.rstrip("/")
    return pyarrow.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(text))
