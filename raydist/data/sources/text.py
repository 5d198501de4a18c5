"""Reads text files in whatever encoding they were saved."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator

from raydist.data.sources.files import File

# UTF-32's marks begin like UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 are Latin-1, or its Windows superset."""
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("raydist-1252", _as_windows_1252)


def encoding_of(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[:200:2], head[1:200:2]
    if odd.count(0) > len(odd) / 2 >= even.count(0) * 4:
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 >= odd.count(0) * 4 else "utf-8-sig"


def is_binary(start: str) -> bool:
    return bool(re.search(r"[\x00-\x08]", start))


@contextlib.contextmanager
def opened(file: File) -> Iterator[io.TextIOWrapper]:
    """With every kind of line end turned into a newline."""
    encoding = encoding_of(file.head(256))
    errors = "raydist-1252" if encoding == "utf-8-sig" else "strict"
    with file.open() as stream:
        yield io.TextIOWrapper(stream, encoding, errors)


class Utf8(io.RawIOBase):
    """What is left of a text stream, as bytes for Arrow's readers."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        # A character takes up to four bytes, and Arrow takes a short read as it comes.
        return self._stream.read(size if size < 0 else max(size // 4, 1)).encode()
