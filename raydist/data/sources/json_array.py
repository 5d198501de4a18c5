"""Rewrites a JSON array of records as JSON Lines, without holding the whole file."""

import io
import json
import re
from collections.abc import Iterator

from raydist.data.decode import MAX_ROW_BYTES, MAX_ROW_MIB
from raydist.errors import InputError

# Arrow's parser has this limit, which also keeps Python's recursion far from its own.
MAX_DEPTH = 100
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."
_SPACE = re.compile(r"[ \t\n]*")
_DECODER = json.JSONDecoder()


def lines(start: str, stream: io.TextIOWrapper, path: str, size: int) -> Iterator[str]:
    """Yields a line for each record. `start` was read from `stream` already, and has the `[`."""
    array = _ArrayParser(start, stream, path, size)
    array.take("[")
    if not array.take("]"):
        yield array.record()
        while array.take(","):
            yield array.record()
        if not array.take("]"):
            raise array.error("a comma or the array's closing ] is missing.")
    if array.peek():
        raise array.error("more follows the array. Save all records as one array.")


class _ArrayParser:
    """A position in a text, of which only the part that is not yet parsed is held."""

    def __init__(self, start: str, stream: io.TextIOWrapper, path: str, size: int) -> None:
        self._text = start
        self._stream = stream
        self._path = path
        self._size = size
        self._at = 0
        self._lines_before = 0

    def peek(self) -> str:
        """Moves to the next character that is no space, and returns it, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._at = space.end()
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take(self, char: str) -> bool:
        is_next = self.peek() == char
        self._at += is_next
        return is_next

    def record(self) -> str:
        if self.peek() != "{":
            raise self.error("it is not an object. A JSON array must hold a {...} for each row.")
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._at)
            except RecursionError:
                raise self.error(TOO_DEEP) from None
            except ValueError as fault:
                if len(self._text) - self._at >= MAX_ROW_BYTES:
                    problem = f"the record is malformed, or over the limit of {MAX_ROW_MIB} MiB."
                    raise self.error(problem) from None
                if not self._read_more():
                    self._at = getattr(fault, "pos", self._at)
                    raise self.error(f"{getattr(fault, 'msg', fault)}.") from None
            else:
                record = self._text[self._at : end]
                self._at = end
                return record.replace("\n", " ") + "\n"

    def error(self, problem: str) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, self._at) + 1
        rest = self._text[self._at : self._at + 60]
        shown = f"at {rest!r}" if rest else "where the file ends, as if it were cut off"
        return InputError(f"{self._path}, line {line}, {shown}: {problem}")

    def _read_more(self) -> bool:
        if more := self._stream.read(self._size):
            self._lines_before += self._text.count("\n", 0, self._at)
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)
