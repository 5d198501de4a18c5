"""Parses the rows below a CSV file's header into cells of text, with Arrow."""

import contextlib
import functools
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.csv as pacsv

from raydist.data.csv import Csv
from raydist.data.source import bundled
from raydist.data.sources.csv import dialect, notes, records
from raydist.data.sources.csv.dialect import Dialect
from raydist.data.sources.csv.records import BLANK, MAX_ROW_CHARS, CsvRecord
from raydist.data.sources.files import File
from raydist.errors import InputError


class Body:
    """Reads a CSV file's rows, without the header above them and any notes below.

    Arrow takes only rows of one width with one delimiter between cells. Other files are rewritten
    for it record by record, which is slower. `warnings` holds the warnings so far, by topic.
    """

    def __init__(self, file: File, found: Dialect, options: Csv, *, is_verbatim: bool) -> None:
        self._file = file
        self._options = options
        self._is_verbatim = is_verbatim
        self._syntax = found.syntax
        self._profile = found.profile
        self._width = len(found.header)
        self._may_be_short = found.may_be_short
        self._is_checked = False
        self._lacks_line_end = False
        self.warnings: dict[str, str | None] = {"header": found.warning}

    def batches(self, nulls: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        """Yields the rows with every cell as text. Unquoted cells that are in `nulls` become null."""
        options = self._arrow_options(nulls)
        done = 0
        if not self._syntax.is_aligned:
            with self._text() as chunks, contextlib.suppress(pa.ArrowInvalid):
                for batch in pacsv.open_csv(_ChunkStream(chunks), **options):
                    # Only a cell with a line break can have swallowed rows.
                    if not self._is_checked and any(map(_has_line_break, batch.columns)):
                        self._check()
                    done += len(batch)
                    yield batch
                return
        # Arrow can't take the file as it is. The rows that were yielded above are skipped here.
        for text in self._rewritten():
            # A text is over the limit only if it is a single row.
            if len(text) > MAX_ROW_CHARS:
                raise dialect.too_long(self._file)
            with self._file.reading("CSV"):
                table = pacsv.read_csv(pa.BufferReader(text.encode()), **options)
            yield from table.slice(min(done, len(table))).to_batches()
            done = max(done - len(table), 0)

    def _arrow_options(self, nulls: Sequence[str]) -> dict[str, Any]:
        syntax = self._syntax
        columns = [str(at) for at in range(self._width)]
        blank = BLANK + syntax.delimiter
        return {
            "read_options": pacsv.ReadOptions(
                column_names=columns, block_size=4 * MAX_ROW_CHARS, use_threads=False
            ),
            "parse_options": pacsv.ParseOptions(
                delimiter=syntax.delimiter,
                quote_char=syntax.quote or False,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
            ),
            "convert_options": pacsv.ConvertOptions(
                column_types=dict.fromkeys(columns, pa.large_string()),
                null_values=list(nulls),
                strings_can_be_null=bool(nulls),
                quoted_strings_can_be_null=False,
            ),
        }

    @contextlib.contextmanager
    def _text(self) -> Iterator[Iterator[str]]:
        """Opens the table's text as an iterator of chunks. The last chunk ends with a newline."""

        def chunks() -> Iterator[str]:
            chunk = stream.read(MAX_ROW_CHARS)
            while len(ahead := stream.read(notes.TAIL_CHARS)) == notes.TAIL_CHARS:
                self.warnings["encoding"] = decoded.warning
                yield chunk
                chunk = ahead + stream.read(MAX_ROW_CHARS - len(ahead))
            self.warnings["encoding"] = decoded.warning
            rest = self._without_notes(chunk + ahead)
            self._lacks_line_end = not rest.endswith("\n")
            # With a line end, a quote that the last line leaves open shows like any other.
            if self._lacks_line_end:
                rest += "\n"
            yield from (rest[at : at + MAX_ROW_CHARS] for at in range(0, len(rest), MAX_ROW_CHARS))

        with records.below_header(self._file, self._syntax) as (stream, decoded):
            yield chunks()

    def _without_notes(self, text: str) -> str:
        """Cuts any notes off the file's last text, with a warning."""
        at = notes.find(text, self._syntax, self._profile, keeps_full_rows=self._is_verbatim)
        if found := text[at:].strip():
            self.warnings["notes"] = (
                f"{self._file.path} has notes or totals below its table, which are passed over: "
                f"{found!r:.200}."
            )
        return text[:at]

    def _check(self) -> None:
        """Checks every record of the file, in a separate pass."""
        with self._text() as chunks, records.long_cells():
            for _ in self._checked_records(chunks):
                pass

    def _rewritten(self) -> Iterator[str]:
        """Yields the table's text in a form that Arrow takes, a few megabytes of rows at a time."""
        with self._text() as chunks:
            bundles = bundled(
                map(self._normalized, self._checked_records(chunks)), len, MAX_ROW_CHARS
            )
            while True:
                with records.long_cells():
                    bundle = next(bundles, None)
                if bundle is None:
                    return
                yield "".join(bundle)

    def _normalized(self, row: CsvRecord) -> str:
        """Returns a record's text with the table's number of cells, and single delimiters."""
        text = "".join(row.lines)
        syntax = self._syntax
        if syntax.is_aligned:
            return " ".join(_aligned_cell(syntax.quote).findall(text)) + "\n"
        if row.is_blank or (extra := len(row.cells) - self._width) == 0:
            return text
        if extra > 0:
            return text.rsplit(syntax.delimiter, extra)[0] + "\n"
        return text[:-1] + syntax.delimiter * -extra + "\n"

    def _checked_records(self, chunks: Iterator[str]) -> Iterator[CsvRecord]:
        """Yields all records, blank ones too, and raises at one that can't be a row of the table."""
        syntax = self._syntax
        path = self._file.path
        width = self._width
        is_stated = bool(self._options.quote)
        numbers = frozenset() if self._is_verbatim else self._profile.numbers
        # The lengths of the rows so far. Lone cells count once a longer row follows them,
        # since they may be notes.
        lengths: set[int] = set()
        at = -1
        last = None
        is_usual = True
        for row in records.parse(_lines(chunks), syntax, syntax.skipped + 1, with_blanks=True):
            if not row.is_blank:
                at += 1
                length = len(row.cells)
                if warning := records.check_quotes(row, syntax, path, is_stated, numbers):
                    self.warnings.setdefault("quotes", warning)
                if length != width:
                    self._check_width(row, at)
                is_usual = length >= width or length in lengths
                if length > 1:
                    lengths.update((length, len((last or row).cells)))
                last = row
            yield row
        if last and len(last.cells) < width and (self._lacks_line_end or not is_usual):
            raise self._wrong_width(
                last,
                at,
                f"It is the last, so the file may be cut off. If it is a note, delete it, and if it "
                f"is a whole row, end it with a {syntax.delimiter!r} for each empty cell.",
            )
        self._is_checked = True

    def _check_width(self, row: CsvRecord, at: int) -> None:
        """Checks a row whose width differs from the table's. Raises unless empty cells explain it."""
        if not row.cells:
            raise dialect.too_long(self._file)
        if len(row.cells) > self._width:
            # A row may end with delimiters, but in a single column they may be text.
            if self._width == 1 or "".join(row.cells[self._width :]).strip():
                raise self._wrong_width(row, at, "Check for a stray delimiter or quote.")
        elif not self._may_be_short:
            raise self._wrong_width(row, at, "Check for a cut-off line or a missing cell.")
        elif "short rows" not in self.warnings:
            self.warnings["short rows"] = (
                f"{self._file.path} has rows with fewer cells than its {self._width} columns, first "
                f"on line {row.number}. Their last cells are taken as empty."
            )

    def _wrong_width(self, row: CsvRecord, at: int, advice: str) -> InputError:
        syntax = self._syntax
        between = f"{syntax.delimiter!r} is not what stands between cells"
        fix = f"If {between}, use Csv(path, delimiter=...)."
        if syntax.is_aligned:
            fix = (
                "Put quotes around a cell that holds spaces. If two spaces in a row stand for an "
                "empty cell, use Csv(path, delimiter=' ')."
            )
        return InputError(
            f"{self._file.path}, row {at} (line {row.number}): it has {len(row.cells)} cells, but "
            f"{'names' if self._options.names else 'the header'} has {self._width}: "
            f"{''.join(row.lines).strip()!r:.120}. {advice} {fix}"
        )


class _ChunkStream(io.RawIOBase):
    """Presents chunks of text as a byte stream for Arrow's reader, which accepts short reads."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks = chunks

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        # Arrow asks for four bytes for each character of a chunk, which is the most that one takes.
        return next(self._chunks, "").encode()


@functools.cache
def _aligned_cell(quote: str | None) -> re.Pattern[str]:
    """Returns the regex for one cell, with its quotes, where spaces and tabs separate cells."""
    quoted = r"(?:{0}[^{0}]*{0})+[^ \t\n]*|".format(re.escape(quote)) if quote else ""
    return re.compile(rf"{quoted}[^ \t\n]+")


def _lines(chunks: Iterator[str]) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split("\n")
        yield from lines


def _has_line_break(column: pa.Array) -> bool:
    data = column.buffers()[2]
    return data is not None and b"\n" in data.to_pybytes()
