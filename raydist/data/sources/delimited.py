"""CSV and TSV. Arrow parses the cells as text, and they get their types once all have been seen."""

import dataclasses
import functools
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from raydist.data import names
from raydist.data.csv import Csv
from raydist.data.decode import Origin
from raydist.data.sources import cells, csv_records, dialect, meanings
from raydist.data.sources.csv_records import BLANK, MAX_ROW_CHARS, Syntax
from raydist.data.sources.files import File
from raydist.data.sources.staged import Look, Parsed, Settled
from raydist.errors import InputError


@dataclasses.dataclass(frozen=True)
class Reader:
    options: Csv
    expected: Mapping[str, meanings.Expected]

    def look(self, file: File, hints: Sequence[str]) -> Look:
        return Look(dialect.find(file, self.options, hints).header, advice=self._advice)

    def parse(
        self, file: File, wanted: Sequence[str], hints: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Parsed]]:
        own = dialect.find(file, self.options, hints, wanted)
        syntax, header = own.syntax, own.header
        if not header:
            return
        found = names.match(wanted, header, file.path)
        if not found:
            names.require("The Input", wanted, header, file.path, self._advice)
        places = {name: at for at, name in enumerate(header)}
        line = functools.partial(csv_records.line_of, file, syntax)
        origin = Origin(file.path, counting=" (from 0, below the header)", line=line)
        for batch, doubts in self._batches(file, syntax, len(header)):
            table = pa.table(
                {name: _cleaned(batch.column(places[own])) for name, own in found.items()}
            )
            if all(column.null_count for column in table.columns):
                # A row of empty cells is a spreadsheet's blank line.
                filled = [_cleaned(column).is_valid() for column in batch.columns]
                table = table.filter(functools.reduce(pc.or_, filled))
            findings = {name: cells.inspect(table[name], self.options.decimal) for name in found}
            doubts["header"] = own.doubt
            yield table, Parsed(origin, len(table), header, (syntax.delimiter, findings), doubts)

    def settle(self, parsed: Sequence[Parsed]) -> Settled:
        return meanings.settle(parsed, self.expected)

    def finish(self, table: pa.Table, how: Any) -> pa.Table:
        return pa.table(
            {name: cells.convert(table[name], how[name]) for name in table.column_names}
        )

    @property
    def _advice(self) -> str:
        return "" if self.options.names else dialect.HEADER_FIX

    def _batches(
        self, file: File, syntax: Syntax, width: int
    ) -> Iterator[tuple[pa.RecordBatch, dict[str, str | None]]]:
        """Each with the warnings so far, by topic."""
        columns, is_checked, doubt = [str(at) for at in range(width)], False, None
        with csv_records.below_header(file, syntax) as (stream, decoded):
            try:
                for batch in pyarrow.csv.open_csv(
                    _Utf8(stream),
                    pyarrow.csv.ReadOptions(
                        column_names=columns, block_size=4 * MAX_ROW_CHARS, use_threads=False
                    ),
                    pyarrow.csv.ParseOptions(
                        delimiter=syntax.delimiter,
                        quote_char=syntax.quote or False,
                        newlines_in_values=True,
                        invalid_row_handler=lambda row: (
                            "error" if row.text.strip(BLANK + syntax.delimiter) else "skip"
                        ),
                    ),
                    pyarrow.csv.ConvertOptions(
                        column_types=dict.fromkeys(columns, pa.large_string())
                    ),
                ):
                    # Only a cell with a line break can have swallowed rows.
                    if not is_checked and any(map(_has_line_break, batch.columns)):
                        is_checked = True
                        doubt = self._check_rows(file, syntax, width)
                    yield batch, {"quotes": doubt, "encoding": decoded.doubt}
            except pa.ArrowInvalid as error:
                if "Empty CSV" in str(error):
                    return
                self._check_rows(file, syntax, width)
                if "straddl" in str(error):
                    raise dialect.too_long(file) from None
                raise

    def _check_rows(self, file: File, syntax: Syntax, width: int) -> str | None:
        doubt, is_stated = None, bool(self.options.quote)
        with csv_records.rows_of(file, syntax) as rows:
            for at, row in enumerate(rows):
                own = csv_records.check_quotes(row, syntax, file.path, is_stated=is_stated)
                doubt = doubt or own
                if not row.cells:
                    raise dialect.too_long(file)
                if len(row.cells) != width:
                    raise InputError(
                        f"{file.path}, row {at} (line {row.number}): it has {len(row.cells)} cells, "
                        f"but {'names' if self.options.names else 'the header'} has {width}: "
                        f"{''.join(row.lines).strip()!r:.120}. Check for a cut-off line, a note below "
                        f"the table or a stray quote. If {syntax.delimiter!r} is not what stands "
                        "between cells, use Csv(path, delimiter=...)."
                    ) from None
        return doubt


class _Utf8(io.RawIOBase):
    """What is left of a text stream, as bytes for Arrow's reader."""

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
