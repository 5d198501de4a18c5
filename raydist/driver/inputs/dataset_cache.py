"""Caches the inputs that a Trainer has opened, for as long as they have not changed."""

import dataclasses
import uuid
import weakref
from collections.abc import Callable, Iterable

from raydist.checkpoint.record import Record
from raydist.data import sources
from raydist.data.dataset import ColumnDataset
from raydist.data.options import InputOptions
from raydist.data.replay import ReplayBuffer
from raydist.data.schema import STRING, SchemaError
from raydist.data.source import KnownSchema
from raydist.data.sources import checksums, memory
from raydist.errors import InputError


@dataclasses.dataclass(frozen=True)
class _Opened:
    """Pairs a dataset with the stamp that its files had when it was opened."""

    dataset: ColumnDataset
    stamp: sources.Stamp


class DatasetCache:
    """Holds a Trainer's opened inputs.

    One is opened again if its files or its transform's settings change.
    """

    def __init__(self) -> None:
        self._opened: weakref.WeakKeyDictionary[InputOptions, _Opened] = weakref.WeakKeyDictionary()
        self._texts: weakref.WeakKeyDictionary[InputOptions, set[str]] = weakref.WeakKeyDictionary()
        self._in_call: dict[tuple[InputOptions, bool], ColumnDataset] = {}
        self._buffers: weakref.WeakKeyDictionary[InputOptions, tuple[object, ReplayBuffer]]
        self._buffers = weakref.WeakKeyDictionary()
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
        """Returns the input's dataset, and calls `open` if there is none or it is out of date.

        Training keeps its dataset for the Trainer's whole call, so that a recovery changes nothing.
        """
        cached = self._in_call.get((input, training))
        if training and cached:
            return cached
        known = known_by(record, input)
        as_text = dict.fromkeys(self._texts.get(input, ()), STRING)
        known = dataclasses.replace(known, types={**known.types, **as_text})
        opened = self._opened.get(input)
        # Arrays can be written to between any two calls.
        may_have_changed = sources.is_in_memory(input) and not self._is_in_call(input)
        if (
            opened is None
            or (may_have_changed and not _has_same_rows(opened.dataset, input))
            or not opened.dataset.has_types(known)
            or opened.stamp != sources.stamp(input)
            or (opened.dataset.transform and opened.dataset.transform.user.pinned.has_changed())
        ):
            opened = _Opened(*open(known))
            self._opened[input] = opened
        self._in_call[input, training] = opened.dataset
        return opened.dataset

    def stamp_of(self, input: InputOptions) -> sources.Stamp:
        """Returns the stamp that the input's files had when `get` opened them."""
        return self._opened[input].stamp

    def read_as_text(self, input: InputOptions, names: Iterable[str]) -> bool:
        """Has the next `get` read these columns as text.

        Returns whether any of them was taken for numbers.
        """
        dataset = self._opened[input].dataset if input in self._opened else None
        if not dataset or dataset.transform:
            return False
        guessed = dataset.guessed_numbers(names)
        if not guessed:
            return False
        dataset.cancel()
        self._texts.setdefault(input, set()).update(guessed)
        self._in_call = {key: each for key, each in self._in_call.items() if key[0] is not input}
        return True

    def explain(self, input: InputOptions, error: SchemaError) -> InputError:
        """Adds the file and the row to an error about an opened input."""
        return self._opened[input].dataset.explain(error) if input in self._opened else error

    def buffer(
        self, input: InputOptions, origin: object, make: Callable[[], ReplayBuffer]
    ) -> ReplayBuffer:
        """Returns the buffer of a source that can't go back by itself.

        It outlasts workers and calls, and is made anew only if `origin` changes.
        """
        cached_origin, cached = self._buffers.get(input, (None, None))
        if cached is None or cached_origin != origin:
            cached = make()
            self._buffers[input] = origin, cached
        return cached

    def holds(self, buffer: ReplayBuffer) -> bool:
        """Returns whether the buffer is a cached one, whose iterator must stay open."""
        return any(cached is buffer for _, cached in self._buffers.values())

    def key_of(self, input: InputOptions) -> tuple[str, str]:
        """Returns the `InputFn.key` of an input.

        Each call of the Trainer has other keys, since the data may have changed in between.
        """
        return self._call, self._keys.setdefault(input, uuid.uuid4().hex)

    def end_call(self) -> None:
        """Notes that the Trainer's call has ended, so the next checks its inputs for changes."""
        for dataset in set(self._in_call.values()):
            if dataset.transform:
                dataset.transform.user.pinned.pause()
        self._in_call.clear()
        self._call = uuid.uuid4().hex

    def clear(self) -> None:
        """Ends all that Ray runs or stores for the inputs. `fit`'s data is local, and stays."""
        for input in [input for input in self._buffers if input.stream]:
            self._buffers.pop(input)[1].iterator.close()
        for dataset in {*self._in_call.values(), *(each.dataset for each in self._opened.values())}:
            dataset.cancel()
        self._opened.clear()
        self._in_call.clear()

    def _is_in_call(self, input: InputOptions) -> bool:
        return any(each is input for each, _ in self._in_call)


def _has_same_rows(dataset: ColumnDataset, input: InputOptions) -> bool:
    """Returns whether the input's arrays still match what training has read of them.

    Comparing checksums costs less than storing the arrays anew.
    """
    if dataset.blocks.running is None:
        return False
    old = dataset.blocks.running.total()
    source = memory.open_memory(input, ())
    if (source.rows, source.kinds) != (dataset.source.rows, dataset.source.kinds):
        return False
    is_complete = not old.missing(0, source.rows)
    return is_complete and checksums.read_again(input, source, dataset.tasks, old) == old


def known_by(record: Record, input: InputOptions) -> KnownSchema:
    """Returns what the job's record says about the columns of an input's source.

    With a transform, the job's features are its output, so their types say nothing about the
    source.
    """
    features = {each.name: each.dtype for each in record.features}
    if input.transform:
        types = {**dict.fromkeys(features), **record.columns}
    else:
        types = {**dict.fromkeys(record.columns), **features}
    return KnownSchema(types, record.classes, record.reads_verbatim)
