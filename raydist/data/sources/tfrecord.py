"""TFRecord files of `tf.train.Example` or `SequenceExample`. TensorFlow parses them, in tasks."""

import contextlib
import dataclasses
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
from google.protobuf.message import DecodeError

from raydist.data import names
from raydist.data.decode import Origin
from raydist.data.sources import examples
from raydist.data.sources.examples import Feature
from raydist.data.sources.files import File
from raydist.data.sources.staged import Look, Parsed, Settled
from raydist.errors import InputError

_LOOKED_AT = 256


@dataclasses.dataclass(frozen=True)
class Reader:
    """If the user `has_chosen` columns, records are searched only for those not yet found."""

    has_chosen: bool

    def look(self, file: File, hints: Sequence[str]) -> Look:
        head = _head(file)
        features = _first_features(file, head)
        lists = frozenset(name for name, each in features.items() if each.is_list)
        return Look(sorted(features), True, len(head) < _LOOKED_AT, is_sorted=True, lists=lists)

    def parse(
        self, file: File, wanted: Sequence[str], hints: Sequence[str]
    ) -> Iterator[tuple[pa.Table, Parsed]]:
        from raydist.engine.inputs import records

        head, origin = _head(file), Origin(file.path, counting=" (from 0)")
        features = _first_features(file, head)
        with (
            _local(file) as path,
            records.opened(path, file.path, max(map(len, head), default=0)) as batches,
        ):
            for batch in batches:
                found = names.match(wanted, list(features), file.path)
                is_searching = len(found) < len(wanted) or not self.has_chosen
                # Records are looked at one by one only where something is new.
                if is_searching and _features(file, [records.joined(batch)]).keys() - features:
                    features = _typed(file, batch.numpy()) | features
                    found = names.match(wanted, list(features), file.path)
                parsed = records.parse(batch, {name: features[own] for name, own in found.items()})
                columns = {name: parsed.get(name, pa.nulls(len(batch))) for name in wanted}
                findings = {name: (each.type, _is_single(each)) for name, each in parsed.items()}
                yield pa.table(columns), Parsed(origin, len(batch), list(features), findings)

    def settle(self, parsed: Sequence[Parsed]) -> Settled:
        """A feature, or a step of a list, that never has two values is taken as a single value."""
        several = {
            name
            for each in parsed
            for name, (_, is_single) in each.findings.items()
            if not is_single
        }
        types: dict[str, dict[str, pa.DataType]] = {}
        for each in parsed:
            for name, (kind, _) in each.findings.items():
                own = kind if name in several else kind.value_type
                types.setdefault(each.origin.where, {})[name] = own
        lists = {
            name: kind
            for own in types.values()
            for name, kind in own.items()
            if pa.types.is_large_list(kind)
        }
        return Settled(types, {each.origin.where: (several, lists) for each in parsed})

    def finish(self, table: pa.Table, how: Any) -> pa.Table:
        several, lists = how

        def column(name: str) -> Any:
            if table[name].type == pa.null():
                # As in a batch in which other records have the feature.
                return (
                    pa.repeat(pa.scalar([], lists[name]), len(table))
                    if name in lists
                    else table[name]
                )
            return table[name] if name in several else _single(table[name].combine_chunks())

        return pa.table({name: column(name) for name in table.column_names})


def _head(file: File) -> list[bytes]:
    """The first records. TensorFlow checks their checksums later."""
    found: list[bytes] = []
    with file.reading("TFRecord"), file.open(buffer_size=1 << 20) as stream:
        while len(found) < _LOOKED_AT and (head := stream.read(12)):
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


def _typed(file: File, records: Iterable[bytes]) -> dict[str, Feature]:
    return {name: each for name, each in _features(file, records).items() if each.dtype}


def _first_features(file: File, head: Sequence[bytes]) -> dict[str, Feature]:
    if head and not (features := _typed(file, head)):
        raise InputError(
            f"Can't read {file.path} as TFRecord: its first records have no features. "
            "Check that the file is whole."
        )
    return features if head else {}


def _is_single(column: pa.Array) -> bool:
    """Whether none of the innermost lists has two values."""
    inner = column.values if pa.types.is_large_list(column.type.value_type) else column
    return bool(np.diff(inner.offsets.to_numpy()).max(initial=0) < 2)


def _single(column: pa.Array) -> pa.Array:
    """Each innermost list becomes its one value, or a null."""
    values = column.flatten()
    if pa.types.is_large_list(values.type):
        offsets = column.offsets.to_numpy()
        return pa.LargeListArray.from_arrays(offsets - offsets[0], _single(values))
    present = pc.list_value_length(column).to_numpy() > 0
    return values if present.all() else values.take(pa.array(np.cumsum(present) - 1, mask=~present))


@contextlib.contextmanager
def _local(file: File) -> Iterator[str]:
    """A path that TensorFlow can open, and that holds the records uncompressed."""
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
