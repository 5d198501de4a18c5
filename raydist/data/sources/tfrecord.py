"""Reads TFRecord files of `tf.train.Example` or `SequenceExample`, with TensorFlow in tasks."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence, Set

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
from google.protobuf.message import DecodeError

from raydist.data import names, options
from raydist.data.decode import Origin
from raydist.data.sources import examples
from raydist.data.sources.examples import Feature
from raydist.data.sources.files import File
from raydist.data.sources.reader import Header, Inferred, Reader, ReadRequest, Summary, Types
from raydist.errors import InputError

_HEAD_RECORDS = 256
# Each column's type, and whether all its innermost lists have at most one value.
_Lists = Mapping[str, tuple[pa.DataType, bool]]


class TfRecordReader(Reader[_Lists]):
    """Reads TFRecord files. Every feature is parsed as a list, and `infer` finds the scalars."""

    def __init__(self, request: ReadRequest) -> None:
        super().__init__(request)
        self._has_chosen = options.has_chosen(request.input)
        self._named = options.named(request.input)

    def peek(self, file: File) -> Header:
        head = _first_records(file)
        seen = _first_features(file, head)
        features = _typed(seen)
        lists = frozenset(name for name, feature in features.items() if feature.is_list)
        is_whole = len(head) < _HEAD_RECORDS
        empty = self._named_but_empty(file, seen, features)
        return Header(
            sorted([*features, *empty]),
            may_grow=True,
            is_whole=is_whole,
            is_sorted=True,
            lists=lists,
        )

    def parse(
        self, file: File, wanted: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Summary[_Lists]]]:
        from raydist.engine.inputs import records

        head = _first_records(file)
        origin = Origin(file.path, counting=" (from 0)")
        seen = _first_features(file, head)
        record_bytes = max(map(len, head), default=0)
        features = _typed(seen)
        with _local_path(file) as path, records.opened(path, file.path, record_bytes) as batches:
            for batch in batches:
                found = names.match(wanted, list(features), file.path)
                # If the user has chosen columns, only those not yet found are searched for.
                is_searching = len(found) < len(wanted) or not self._has_chosen
                # Records are examined one by one only where something is new.
                if is_searching and _features(file, [records.joined(batch)]).keys() - features:
                    seen |= _features(file, batch.numpy())
                    features = _typed(seen) | features
                    found = names.match(wanted, list(features), file.path)
                parsed = records.parse(batch, {name: features[key] for name, key in found.items()})
                columns = {name: parsed.get(name, pa.nulls(len(batch))) for name in wanted}
                details = {name: (array.type, _is_single(array)) for name, array in parsed.items()}
                present = [*features, *self._named_but_empty(file, seen, features)]
                yield pa.table(columns), Summary(origin, len(batch), present, details)

    def _named_but_empty(self, file: File, seen: Iterable[str], typed: Container[str]) -> list[str]:
        """Returns the features that the user has named, but that have no value in any record yet.

        Such a feature has no type, and is a column only if it is named.
        """
        found = names.match(self._named, list(seen), file.path)
        return [name for name in found.values() if name not in typed]

    def infer(self, summaries: Sequence[Summary[_Lists]]) -> Inferred:
        """Infers the columns' types.

        A feature, or a step of a list, that never has two values becomes a scalar.
        """
        found = (pair for summary in summaries for pair in summary.details.items())
        multi_valued = {name for name, (_, is_single) in found if not is_single}
        types: dict[str, dict[str, pa.DataType]] = {}
        for summary in summaries:
            in_file = types.setdefault(summary.origin.where, {})
            for name, (kind, _) in summary.details.items():
                in_file[name] = kind if name in multi_valued else kind.value_type
        columns = (pair for in_file in types.values() for pair in in_file.items())
        lists = {name: kind for name, kind in columns if pa.types.is_large_list(kind)}
        return Inferred(
            types, dict.fromkeys(types, functools.partial(_convert, multi_valued, lists))
        )


def _convert(multi_valued: Set[str], lists: Types, table: pa.Table) -> pa.Table:
    """Turns lists into scalars, except in the `multi_valued` columns.

    A list column that the whole table lacks gets empty lists.
    """
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, column in columns.items():
        if column.type == pa.null() and name in lists:
            # As in a batch in which other records have the feature.
            columns[name] = pa.repeat(pa.scalar([], lists[name]), len(table))
        elif column.type != pa.null() and name not in multi_valued:
            columns[name] = _to_scalars(column.combine_chunks())
    return pa.table(columns)


def _first_records(file: File) -> list[bytes]:
    """Returns a file's first records, without TensorFlow, which checks their checksums later."""
    found: list[bytes] = []
    with file.reading("TFRecord"), file.open(buffer_size=1 << 20) as stream:
        while len(found) < _HEAD_RECORDS and (head := stream.read(12)):
            size = int.from_bytes(head[:8], "little")
            data = stream.read(size + 4) if size < 2**31 else b""
            if len(data) < size + 4:
                raise InputError(
                    f"Can't read {file.path} as TFRecord, at row {len(found)}: the record is cut "
                    "off. Check that the file is whole."
                )
            found.append(data[:size])
    return found


def _features(file: File, records: Iterable[bytes]) -> dict[str, Feature]:
    try:
        return examples.features(records)
    except (DecodeError, KeyError):
        raise InputError(
            f"{file.path} has records that are neither tf.train.Example nor SequenceExample."
        ) from None


def _typed(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Returns the features whose type is known."""
    return {name: feature for name, feature in features.items() if feature.dtype}


def _first_features(file: File, head: Sequence[bytes]) -> dict[str, Feature]:
    features = _features(file, head)
    if head and not features:
        raise InputError(
            f"Can't read {file.path} as TFRecord: its first records have no features. "
            "Check that the file is whole."
        )
    return features


def _is_single(column: pa.Array) -> bool:
    """Returns whether every innermost list has at most one value."""
    inner = column.values if pa.types.is_large_list(column.type.value_type) else column
    return bool(np.diff(inner.offsets.to_numpy()).max(initial=0) < 2)


def _to_scalars(column: pa.Array) -> pa.Array:
    """Replaces each innermost list by its one value, or by a null if it is empty."""
    values = column.flatten()
    if pa.types.is_large_list(values.type):
        offsets = column.offsets.to_numpy()
        return pa.LargeListArray.from_arrays(offsets - offsets[0], _to_scalars(values))
    present = pc.list_value_length(column).to_numpy() > 0
    return values if present.all() else values.take(pa.array(np.cumsum(present) - 1, mask=~present))


@contextlib.contextmanager
def _local_path(file: File) -> Iterator[str]:
    """Yields a local path with the uncompressed records, of a temporary copy if need be."""
    with file.reading("TFRecord"):
        codec = file.codec()
        if isinstance(file.filesystem, pyarrow.fs.LocalFileSystem) and codec is None:
            yield file.path
            return
        # Arrow reaches more stores than TensorFlow, and it notices a cut-off gzip stream.
        with tempfile.NamedTemporaryFile() as copy:
            with file.open() as stream:
                shutil.copyfileobj(stream, copy, 1 << 20)
            copy.flush()
            yield copy.name
