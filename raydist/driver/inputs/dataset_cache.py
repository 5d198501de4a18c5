"""The inputs that a Trainer has opened, kept for as long as what was learnt of them holds."""

import dataclasses
import uuid
import weakref
from collections.abc import Callable, Iterable

from raydist.checkpoint.record import Record
from raydist.data import sources
from raydist.data.dataset import ColumnDataset
from raydist.data.options import InputOptions
from raydist.data.schema import STRING
from raydist.data.source import KnownSchema
from raydist.data.sources import checksums, memory


@dataclasses.dataclass(frozen=True)
class _Opened:
    dataset: ColumnDataset
    stamp: sources.Stamp


class DatasetCache:
    """A Trainer's opened inputs. One is opened again if its files or its transform's settings change."""

    def __init__(self) -> None:
        self._opened: weakref.WeakKeyDictionary[InputOptions, _Opened] = weakref.WeakKeyDictionary()
        self._texts: weakref.WeakKeyDictionary[InputOptions, set[str]] = weakref.WeakKeyDictionary()
        self._in_call: dict[tuple[InputOptions, bool], ColumnDataset] = {}
        self._call = uuid.uuid4().hex
        self._keys: weakref.WeakKeyDictionary[InputOptions, str] = weakref.WeakKeyDictionary()

    def get(
        self,
        input: InputOptions,
        record: Record,
        open: Callable[[KnownSchema], tuple[ColumnDataset, sources.Stamp]],
        *,
        training: bool,
    ) -> ColumnDataset:
        """Training keeps its rows for the whole call, so that a recovery changes nothing."""
        held = self._in_call.get((input, training))
        if training and held:
            return held
        known = known_by(record, input)
        known = dataclasses.replace(
            known, types={**known.types, **dict.fromkeys(self._texts.get(input, ()), STRING)}
        )
        opened = self._opened.get(input)
        # Arrays can be written to between any two calls.
        may_have_changed = sources.is_in_memory(input) and not self._is_in_call(input)
        if (
            opened is None
            or (may_have_changed and not _holds_same_rows(opened.dataset, input))
            or not opened.dataset.has_types(known)
            or opened.stamp != sources.stamp(input)
            or (opened.dataset.transform and opened.dataset.transform.user.pinned.has_changed())
        ):
            opened = self._opened[input] = _Opened(*open(known))
        self._in_call[input, training] = opened.dataset
        return opened.dataset

    def stamp_of(self, input: InputOptions) -> sources.Stamp:
        """Returns the stamp that the input's files had when `get` opened them."""
        return self._opened[input].stamp

    def read_as_text(self, input: InputOptions, names: Iterable[str]) -> None:
        """From the next `get` on."""
        self._texts.setdefault(input, set()).update(names)
        self._in_call = {key: each for key, each in self._in_call.items() if key[0] is not input}

    def key_of(self, input: InputOptions) -> tuple[str, str]:
        """For an `InputFn`. By the next call its data may have changed, so that has other keys."""
        return self._call, self._keys.setdefault(input, uuid.uuid4().hex)

    def end_call(self) -> None:
        for dataset in set(self._in_call.values()):
            if dataset.transform:
                dataset.transform.user.pinned.pause()
        self._in_call.clear()
        self._call = uuid.uuid4().hex

    def clear(self) -> None:
        for dataset in {*self._in_call.values(), *(each.dataset for each in self._opened.values())}:
            dataset.cancel()
        self._opened.clear()
        self._in_call.clear()

    def _is_in_call(self, input: InputOptions) -> bool:
        return any(each is input for each, _ in self._in_call)


def _holds_same_rows(dataset: ColumnDataset, input: InputOptions) -> bool:
    """Compares arrays with what training has read of them, which costs less than storing them anew."""
    if dataset.blocks.running is None:
        return False
    old, source = dataset.blocks.running.total(), memory.open_memory(input, ())
    if (source.rows, source.kinds) != (dataset.source.rows, dataset.source.kinds):
        return False
    is_complete = not old.missing(0, source.rows)
    return is_complete and checksums.read_again(input, source, dataset.tasks, old) == old


def known_by(record: Record, input: InputOptions) -> KnownSchema:
    """The job's features are what a transform returns, so they tell nothing of what it reads."""
    features = {each.name: each.dtype for each in record.features}
    if input.transform:
        types = {**dict.fromkeys(features), **record.columns}
    else:
        types = {**dict.fromkeys(record.columns), **features}
    return KnownSchema(types, record.classes, record.reads_verbatim)
