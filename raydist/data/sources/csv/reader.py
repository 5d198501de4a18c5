"""CSV and TSV. Arrow parses the cells as text, and they get their types once all are parsed."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from raydist.data import names
from raydist.data.csv import Csv
from raydist.data.decode import Origin
from raydist.data.sources.csv import cells, dialect, header, inference, missing, records
from raydist.data.sources.csv.body import Body
from raydist.data.sources.csv.cells import CellStats
from raydist.data.sources.csv.inference import TableStats
from raydist.data.sources.files import File
from raydist.data.sources.reader import Header, Inferred, Reader, ReadRequest, Summary


class CsvReader(Reader[TableStats]):
    """The reader of CSV and TSV files, each of which may have its own dialect."""

    def __init__(self, request: ReadRequest) -> None:
        super().__init__(request)
        source = request.input.source
        options = source if isinstance(source, Csv) else Csv(source)
        # The reader goes to every task, and a list of paths may be long.
        self._options = dataclasses.replace(options, path=request.files[0].path)
        self._hints = request.expected_names
        self._expected = inference.expectations(request)
        self._advice = "" if options.names else header.FIX
        self._filled, self._refused = missing.words_by_column(request, options)
        self._is_verbatim = request.known.reads_verbatim

    def peek(self, file: File) -> Header:
        return Header(self._dialect(file).header, advice=self._advice)

    def parse(
        self, file: File, wanted: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Summary[TableStats]]]:
        detected = self._dialect(file, wanted)
        syntax, titles = detected.syntax, detected.header
        if not titles:
            return
        found = names.match(wanted, titles, file.path)
        if not found:
            names.require("The Input", wanted, titles, file.path, self._advice)
        at = {name: place for place, name in enumerate(titles)}
        places = {name: at[stored] for name, stored in found.items()}
        line = functools.partial(records.line_of, file, syntax)
        origin = Origin(file.path, counting=" (from 0, below the header)", line=line)
        body = Body(file, detected, self._options, is_verbatim=self._is_verbatim)
        bare = _BareWords(body, {**self._filled, **self._refused}, places)
        done = 0
        for batch in body.batches():
            table, stats = self._cells(batch, places, bare.find(batch, done))
            details = syntax.delimiter, stats
            yield table, Summary(origin, len(table), titles, details, dict(body.warnings))
            done += len(batch)

    def _cells(
        self, batch: pa.RecordBatch, places: Mapping[str, int], bare: Mapping[str, pa.Array]
    ) -> tuple[pa.Table, dict[str, CellStats]]:
        """Returns the columns at `places`, with a null for each missing value, and their statistics."""
        columns = {name: _cleaned(batch.column(at)) for name, at in places.items()}
        if all(column.null_count for column in columns.values()):
            # A row of empty cells is a spreadsheet's blank line.
            filled = functools.reduce(pc.or_, (_cleaned(each).is_valid() for each in batch.columns))
            columns = {name: column.filter(filled) for name, column in columns.items()}
            bare = {name: are_bare.filter(filled) for name, are_bare in bare.items()}
        stats = {}
        for name, column in columns.items():
            if stated := self._options.missing:
                column = pc.if_else(pc.is_in(column, pa.array(stated, column.type)), None, column)
            elif name in bare and name in self._filled:
                column = pc.if_else(bare[name], None, column)
            columns[name], stats[name] = column, cells.inspect(column, self._options.decimal)
            if name in bare and name in self._refused:
                stats[name] = dataclasses.replace(
                    stats[name], doubtful=cells.first(column, bare[name])
                )
        return pa.table(columns), stats

    def infer(self, summaries: Sequence[Summary[TableStats]]) -> Inferred:
        return inference.infer(summaries, self._expected)

    def _dialect(self, file: File, wanted: Sequence[str] = ()) -> dialect.Dialect:
        return dialect.find(file, self._options, self._hints, wanted, self._is_verbatim)


class _BareWords:
    """A finder of the cells that are one of some words, with no quotes around it.

    Arrow shows quotes only by the nulls that it makes, so a file with such words is parsed twice.
    """

    def __init__(self, body: Body, words: missing.Words, places: Mapping[str, int]) -> None:
        self._body = body
        self._words = {name: words[name] for name in words if name in places}
        self._places = places

    def find(self, batch: pa.RecordBatch, first_row: int) -> dict[str, pa.Array]:
        """Returns which cells of a batch they are, for the columns that have any."""
        found = {}
        for name, words in self._words.items():
            column = batch.column(self._places[name])
            listed = pa.array(words, pa.large_string())
            is_word = pc.is_in(pc.utf8_trim_whitespace(column), listed)
            if is_word.true_count:
                is_text = self._are_text[name].slice(first_row, len(batch))
                found[name] = pc.and_not(is_word, pc.and_(pc.is_in(column, listed), is_text))
        return found

    @functools.cached_property
    def _are_text(self) -> dict[str, pa.Array]:
        parts: dict[str, list[pa.Array]] = {name: [] for name in self._words}
        for batch in self._body.batches(nulls=list(set().union(*self._words.values()))):
            for name, found in parts.items():
                found.append(batch.column(self._places[name]).is_valid())
        return {name: pa.concat_arrays(found) for name, found in parts.items()}


def _cleaned(column: pa.Array) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)
