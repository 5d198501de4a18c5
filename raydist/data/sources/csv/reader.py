"""CSV and TSV. Arrow parses the cells as text, and they get their types once all are parsed."""

import dataclasses
import functools
import io
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from raydist.data import names
from raydist.data.csv import Csv
from raydist.data.decode import Origin
from raydist.data.sources.csv import cells, dialect, inference, records
from raydist.data.sources.csv.inference import TableStats
from raydist.data.sources.csv.records import BLANK, MAX_ROW_CHARS, Syntax
from raydist.data.sources.files import File
from raydist.data.sources.reader import Header, Inferred, Reader, ReadRequest, Summary
from raydist.errors import InputError


class CsvReader(Reader[TableStats]):
    """The reader of CSV and TSV files, each of which may have its own dialect."""

    def __init__(self, request: ReadRequest) -> None:
        super().__init__(request)
        source = request.input.source
        options = source if isinstance(source, Csv) else Csv(source)
        # The reader goes to every task, and a list of paths may be long.
        self._options = dataclasses.replace(options, path=request.files[0].path)
        self._hints, self._expected = request.expected_names, inference.expectations(request)
        self._advice = "" if options.names else dialect.HEADER_FIX

    def peek(self, file: File) -> Header:
        return Header(dialect.find(file, self._options, self._hints).header, advice=self._advice)

    def parse(
        self, file: File, wanted: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Summary[TableStats]]]:
        detected = dialect.find(file, self._options, self._hints, wanted)
        syntax, header = detected.syntax, detected.header
        if not header:
            return
        found = names.match(wanted, header, file.path)
        if not found:
            names.require("The Input", wanted, header, file.path, self._advice)
        places = {name: at for at, name in enumerate(header)}
        line = functools.partial(records.line_of, file, syntax)
        origin = Origin(file.path, counting=" (from 0, below the header)", line=line)
        for batch, warnings in self._batches(file, syntax, len(header)):
            table = pa.table({name: _cleaned(batch.column(places[found[name]])) for name in found})
            if all(column.null_count for column in table.columns):
                # A row of empty cells is a spreadsheet's blank line.
                filled = [_cleaned(column).is_valid() for column in batch.columns]
                table = table.filter(functools.reduce(pc.or_, filled))
            stats = {name: cells.inspect(table[name], self._options.decimal) for name in found}
            warnings["header"] = detected.warning
            yield table, Summary(origin, len(table), header, (syntax.delimiter, stats), warnings)

    def infer(self, summaries: Sequence[Summary[TableStats]]) -> Inferred:
        return inference.infer(summaries, self._expected)

    def _batches(
        self, file: File, syntax: Syntax, width: int
    ) -> Iterator[tuple[pa.RecordBatch, dict[str, str | None]]]:
        """Each with the warnings so far, by topic."""
        is_checked, warning = False, None
        with records.below_header(file, syntax) as (stream, decoded):
            try:
                for batch in _as_text(stream, syntax, width):
                    # Only a cell with a line break can have swallowed rows.
                    if not is_checked and any(map(_has_line_break, batch.columns)):
                        is_checked = True
                        warning = self._check_rows(file, syntax, width)
                    yield batch, {"quotes": warning, "encoding": decoded.warning}
            except pa.ArrowInvalid as error:
                if "Empty CSV" in str(error):
                    return
                self._check_rows(file, syntax, width)
                if "straddl" in str(error):
                    raise dialect.too_long(file) from None
                raise

    def _check_rows(self, file: File, syntax: Syntax, width: int) -> str | None:
        warning, is_stated = None, bool(self._options.quote)
        with records.rows_of(file, syntax) as rows:
            for at, row in enumerate(rows):
                found = records.check_quotes(row, syntax, file.path, is_stated=is_stated)
                warning = warning or found
                if not row.cells:
                    raise dialect.too_long(file)
                if len(row.cells) != width:
                    raise InputError(
                        f"{file.path}, row {at} (line {row.number}): it has {len(row.cells)} cells, "
                        f"but {'names' if self._options.names else 'the header'} has {width}: "
                        f"{''.join(row.lines).strip()!r:.120}. Check for a cut-off line, a note below "
                        f"the table or a stray quote. If {syntax.delimiter!r} is not what stands "
                        "between cells, use Csv(path, delimiter=...)."
                    ) from None
        return warning


def _as_text(stream: io.TextIOWrapper, syntax: Syntax, width: int) -> pa.RecordBatchReader:
    columns, blank = [str(at) for at in range(width)], BLANK + syntax.delimiter
    read = pacsv.ReadOptions(column_names=columns, block_size=4 * MAX_ROW_CHARS, use_threads=False)
    parse = pacsv.ParseOptions(
        delimiter=syntax.delimiter,
        quote_char=syntax.quote or False,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(blank) else "skip",
    )
    convert = pacsv.ConvertOptions(column_types=dict.fromkeys(columns, pa.large_string()))
    return pacsv.open_csv(_Utf8(stream), read, parse, convert)


class _Utf8(io.RawIOBase):
    """A byte stream of what is left of a text stream, for Arrow's reader."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream, self._end = stream, b""

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        # A character takes up to four bytes, and Arrow takes a short read as it comes.
        data = self._stream.read(size // 4).encode() or self._end
        # With a line end, a quote that the last line leaves open shows like any other.
        self._end = b"\n" if data and not data.endswith(b"\n") else b""
        return data


def _has_line_break(column: pa.Array) -> bool:
    data = column.buffers()[2]
    return data is not None and b"\n" in data.to_pybytes()


def _cleaned(column: pa.Array) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)
