"""Opens files that are read from start to end: tasks parse them once, into the object store."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from raydist.data import names, options, roles, types
from raydist.data.decode import Origin
from raydist.data.source import PIECE_BYTES, TASK_BYTES, FilePart, Source, Tables, bundled
from raydist.data.sources.files import File, log_skipped
from raydist.data.sources.reader import Convert, Details, Header, Reader, ReadRequest, Summary
from raydist.data.tasks import Handle, Tasks


def prepare(
    request: ReadRequest, reader: Reader[Details], tasks: Callable[[], Tasks]
) -> Callable[[], Source]:
    """Checks the first file's names now, and returns the function that reads all files."""
    input = request.input
    keep = request.keep
    files = [file for file in request.files if file.size]
    headers = ((file.path, reader.peek(file)) for file in files[:100])
    where, header = next((pair for pair in headers if pair[1].names), ("", Header([])))
    if not header.names:
        raise request.no_rows()
    available = list(header.names)
    if request.known.types:
        # A list that a stored job did not begin with would change the order of its rows.
        used = set(names.match(request.expected_names, header.names, where).values())
        available = [name for name in available if name in used or name not in header.lists]
    late = []  # Names that are not in the header, but that later rows may have.
    if header.may_grow and (files[1:] or not header.is_whole):
        asked = dict.fromkeys(itertools.chain(*options.required(input).values(), keep))
        found = names.match(asked, header.names, where)
        late = [name for name in asked if name not in found]
        available += late
        if header.is_sorted:
            available.sort()
    wanted = roles.columns_to_read(input, available, where, header.advice)
    names.require("keep", keep, [*header.names, *late], where, header.advice)
    names.require("types", request.stated_types, header.names, where, header.advice)

    def read() -> Source:
        parse = functools.partial(_parse, reader, list(dict.fromkeys([*wanted, *keep])))
        groups = bundled(files, lambda file: file.size, TASK_BYTES)
        blocks = list(tasks().produce([functools.partial(parse, group) for group in groups]))
        places = [(table.origin.where, table.columns) for _, tables in blocks for table in tables]
        if not places:
            raise request.no_rows()
        if late:
            everywhere = list(dict.fromkeys(name for _, columns in places for name in columns))
            names.require("The Input", late, everywhere, where)
        source = _source(request, reader, blocks, wanted)
        return roles.note_left_out(source, input, [(where, header.names), *places])

    return read


def _source(
    request: ReadRequest,
    reader: Reader[Details],
    blocks: Sequence[tuple[Handle, Sequence[Summary[Details]]]],
    wanted: Sequence[str],
) -> Source:
    """Infers the columns' types from the summaries, and returns a source of the parsed blocks."""
    summaries = [summary for _, block in blocks for summary in block]
    inferred = reader.infer(summaries)
    pieces = []
    for handle, block in blocks:
        spans = [(summary.origin, summary.rows) for summary in block]
        converters = [(origin, inferred.converters.get(origin.where)) for origin, _ in spans]
        pieces.append(FilePart(spans, functools.partial(_read, converters), [handle]))
    schemas = [("", dict.fromkeys(wanted, pa.null()))]
    for where, found in inferred.types.items():
        schemas.append((where, {name: found[name] for name in wanted if name in found}))
    kinds = types.unify(schemas, request.input)
    ends = {summary.origin.where: summary.origin.first_row + summary.rows for summary in summaries}
    rows = [ends.get(file.path, 0) for file in request.files]
    log_skipped((file.path for file in request.files if file.path not in ends), "they have no rows")
    # In reverse, so that the first warning on each topic overwrites the later ones.
    warnings = (pair for summary in summaries[::-1] for pair in summary.warnings.items())
    firsts = list({topic: text for topic, text in warnings if text}.values())
    return Source(pieces, kinds, request.files[0].path, rows, inferred.guesses, warnings=firsts)


def _parse(
    reader: Reader[Details], wanted: Sequence[str], files: Sequence[File]
) -> Iterator[tuple[list[pa.Table], list[Summary[Details]]]]:
    """Parses files in a task. Yields blocks of tables, each block with its tables' summaries."""

    def tables() -> Iterator[tuple[pa.Table, Summary[Details]]]:
        for file in files:
            done = 0
            for table, summary in reader.parse(file, wanted):
                if summary.rows:
                    origin = dataclasses.replace(summary.origin, first_row=done)
                    yield table, dataclasses.replace(summary, origin=origin)
                done += summary.rows

    for bundle in bundled(tables(), lambda pair: pair[0].nbytes, PIECE_BYTES):
        yield [table for table, _ in bundle], [summary for _, summary in bundle]


def _read(
    converters: Sequence[tuple[Origin, Convert | None]],
    wanted: Sequence[str],
    limit: int | None,
    tables: Sequence[pa.Table],
) -> Tables:
    """Returns the `wanted` columns of a block's tables, converted to their inferred types."""
    chosen = set(wanted)
    result = []
    for (origin, convert), table in zip(converters, tables, strict=True):
        rows = table.select([name for name in table.column_names if name in chosen]).slice(0, limit)
        result.append((origin, convert(rows) if convert else rows))
    return result
