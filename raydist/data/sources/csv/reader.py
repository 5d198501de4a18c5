"""Reads CSV and TSV. Arrow parses the cells as text, and they get their types once all are parsed."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raydist.data import names
from raydist.data.csv import Csv
from raydist.data.decode import Origin
from raydist.data.sources.csv import cells, dialect, inference, records
from raydist.data.sources.csv.body import Body
from raydist.data.sources.csv.cells import CellStats
from raydist.data.sources.csv.inference import TableStats
from raydist.data.sources.files import File
from raydist.data.sources.reader import Header, Inferred, Reader, ReadRequest, Summary


class CsvReader(Reader[TableStats]):
    """Reads CSV and TSV files, each of which may have its own dialect."""

    def __init__(self, request: ReadRequest) -> None:
        super().__init__(request)
        source = request.input.source
        options = source if isinstance(source, Csv) else Csv(source)
        # The reader goes to every task, and a list of paths may be long.
        self._options = dataclasses.replace(options, path=request.files[0].path)
        self._hints = request.expected_names
        self._expected = inference.expectations(request)
        self._advice = "" if options.names else dialect.NO_HEADER_FIX
        self._words_to_fill, self._words_to_refuse = inference.missing_words(request, options)
        self._is_verbatim = request.known.reads_verbatim

    def peek(self, file: File) -> Header:
        return Header(self._dialect(file).header, advice=self._advice)

    def parse(
        self, file: File, wanted: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Summary[TableStats]]]:
        detected = self._dialect(file, wanted)
        syntax = detected.syntax
        titles = detected.header
        if not titles:
            return
        found = names.match(wanted, titles, file.path)
        if not found:
            names.require("The Input", wanted, titles, file.path, self._advice)
        at = {name: place for place, name in enumerate(titles)}
        positions = {name: at[stored] for name, stored in found.items()}
        line = functools.partial(records.line_of, file, syntax)
        origin = Origin(file.path, counting=" (from 0, below the header)", line=line)
        body = Body(file, detected, self._options, is_verbatim=self._is_verbatim)
        unquoted = _UnquotedWords(body, {**self._words_to_fill, **self._words_to_refuse}, positions)
        done = 0
        for batch in body.batches():
            table, stats = self._cells(batch, positions, unquoted.find(batch, done))
            details = syntax.delimiter, stats
            yield table, Summary(origin, len(table), titles, details, dict(body.warnings))
            done += len(batch)

    def _cells(
        self, batch: pa.RecordBatch, positions: Mapping[str, int], unquoted: Mapping[str, pa.Array]
    ) -> tuple[pa.Table, dict[str, CellStats]]:
        """Returns the columns at `positions`, with nulls for missing values, and their statistics."""
        columns = {name: _cleaned(batch.column(at)) for name, at in positions.items()}
        if all(column.null_count for column in columns.values()):
            # A row of empty cells is a spreadsheet's blank line.
            filled = functools.reduce(pc.or_, (_cleaned(each).is_valid() for each in batch.columns))
            columns = {name: column.filter(filled) for name, column in columns.items()}
            unquoted = {name: mask.filter(filled) for name, mask in unquoted.items()}
        stats = {}
        for name, column in columns.items():
            if stated := self._options.missing:
                column = pc.if_else(pc.is_in(column, pa.array(stated, column.type)), None, column)
            elif name in unquoted and name in self._words_to_fill:
                column = pc.if_else(unquoted[name], None, column)
            columns[name] = column
            stats[name] = cells.inspect(column, self._options.decimal)
            if name in unquoted and name in self._words_to_refuse:
                stats[name] = dataclasses.replace(
                    stats[name], first_ambiguous=cells.first(column, unquoted[name])
                )
        return pa.table(columns), stats

    def infer(self, summaries: Sequence[Summary[TableStats]]) -> Inferred:
        return inference.infer(summaries, self._expected)

    def _dialect(self, file: File, wanted: Sequence[str] = ()) -> dialect.Dialect:
        return dialect.find(file, self._options, self._hints, wanted, self._is_verbatim)


class _UnquotedWords:
    """Finds the cells that hold a word such as `NA` with no quotes around it.

    Arrow shows quotes only through the nulls that it makes, so a file with such words is parsed
    twice.
    """

    def __init__(self, body: Body, words: inference.Words, positions: Mapping[str, int]) -> None:
        self._body = body
        self._words = {name: words[name] for name in words if name in positions}
        self._positions = positions

    def find(self, batch: pa.RecordBatch, first_row: int) -> dict[str, pa.Array]:
        """Returns a mask of such cells in a batch, for each column that has one of the words."""
        found = {}
        for name, words in self._words.items():
            column = batch.column(self._positions[name])
            listed = pa.array(words, pa.large_string())
            is_word = pc.is_in(pc.utf8_trim_whitespace(column), listed)
            if is_word.true_count:
                is_text = self._are_text[name].slice(first_row, len(batch))
                found[name] = pc.and_not(is_word, pc.and_(pc.is_in(column, listed), is_text))
        return found

    @functools.cached_property
    def _are_text(self) -> dict[str, pa.Array]:
        """Parses the file again, and returns masks that are false at the unquoted words."""
        parts: dict[str, list[pa.Array]] = {name: [] for name in self._words}
        for batch in self._body.batches(nulls=list(set().union(*self._words.values()))):
            for name, found in parts.items():
                found.append(batch.column(self._positions[name]).is_valid())
        return {name: pa.concat_arrays(found) for name, found in parts.items()}


def _cleaned(column: pa.Array) -> pa.Array:
    """Trims white space from each cell, and turns empty cells into nulls."""
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)
