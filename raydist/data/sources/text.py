"""Reads text files in the encoding that they were saved in."""

import codecs
import contextlib
import io
from collections.abc import Iterator

import pyarrow as pa

from raydist.data.sources.files import File
from raydist.errors import InputError

_BLOCK_BYTES = 64 << 10
# Latin-1 with the few more characters that Windows gives it.
_LATIN_1 = "cp1252"
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CODE_PAGES = [f"cp{page}" for page in (874, 932, 949, 1250, 1251, 1252, 1253, 1254, 1255, 1256)]
_ENCODINGS = [*_UNICODE, *_CODE_PAGES, "gb18030", "big5hkscs"]


def encoding_of(sample: bytes) -> str | None:
    """Returns the encoding that chardet detects, or `None` for bytes that are not text.

    Latin-1 wins over other code pages unless chardet rules it out.
    """
    import chardet

    candidates = chardet.detect_all(
        sample, include_encodings=_ENCODINGS, compat_names=False, prefer_superset=False
    )
    found = [candidate["encoding"] for candidate in candidates]
    return _LATIN_1 if _LATIN_1 in found and found[0] not in _UNICODE else found[0]


class Utf8Stream(io.RawIOBase):
    """Streams a file's text as UTF-8, whatever its encoding.

    Unless it is given, the encoding is detected where the file first differs from ASCII. `warning`
    is set if the file is then read as Latin-1, which is only a guess.
    """

    def __init__(self, stream: pa.NativeFile, path: str, encoding: str | None, fix: str) -> None:
        self._stream = stream
        self._path = path
        self._fix = fix
        self._decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        self._encoding = encoding
        self._ready = io.BytesIO()
        self.warning: str | None = None

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        while not (ready := self._ready.read(size)):
            data = self._stream.read(_BLOCK_BYTES)
            if not self._decoder and (b"\0" in data or not data.isascii()):
                data += self._stream.read(_BLOCK_BYTES)
                self._detect(data)
            self._ready = io.BytesIO(self._as_utf_8(data))
            if not data:
                break
        return ready

    def _detect(self, data: bytes) -> None:
        """Sets the encoding from `data`. Latin-1 gets a warning, and other code pages an error."""
        self._encoding = encoding_of(data) or "utf-8"
        self._decoder = codecs.getincrementaldecoder(self._encoding)()
        if self._encoding in _UNICODE:
            return
        line = next((line for line in data.splitlines() if not line.isascii()), b"")
        first_non_ascii = next((at for at, byte in enumerate(line) if byte > 127), 0)
        at = max(first_non_ascii - 20, 0)
        shown = repr(line[at : at + 60].decode(self._encoding, "replace").strip())
        if self._encoding != _LATIN_1:
            raise InputError(
                f"{self._path} is not UTF-8, and its encoding can't be told for sure. It may be "
                f"{self._encoding}, in which it has {shown}. {self._fix.format(self._encoding)}"
            )
        self.warning = (
            f"{self._path} is not UTF-8. It is taken for Latin-1, in which it has {shown}: check "
            f"that this is right. {self._fix.format(_LATIN_1)}"
        )

    def _as_utf_8(self, data: bytes) -> bytes:
        if not self._decoder:
            return data
        try:
            return self._decoder.decode(data, final=not data).encode()
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            raise InputError(
                f"{self._path} is not all {self._encoding}: it has the byte "
                f"{error.object[error.start]:#x} after {before[-40:]!r}. Check that the file is "
                f"whole, and in one encoding. {self._fix.format('...')}"
            ) from None


@contextlib.contextmanager
def opened(
    file: File, encoding: str | None, fix: str
) -> Iterator[tuple[io.TextIOWrapper, Utf8Stream]]:
    """Opens a file as text, with every kind of line end turned into a newline.

    It yields the text and the stream below it, which has any warning. `fix` is the advice that ends
    messages, with a `{}` for an encoding.
    """
    with file.open() as stream:
        decoded = Utf8Stream(stream, file.path, encoding, fix)
        yield io.TextIOWrapper(decoded, "utf-8-sig"), decoded  # type: ignore[arg-type]
