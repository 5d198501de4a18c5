"""Computes the fingerprint of an `Input` of columns: files, arrays, a Ray Dataset or a stream."""

import dataclasses
import sys

from raydist.checkpoint.record import Record
from raydist.data import sources
from raydist.data.csv import Csv
from raydist.data.dataset import ColumnDataset
from raydist.data.local import ray_data_tasks
from raydist.data.options import InputOptions
from raydist.data.source import Source
from raydist.data.sources import checksums
from raydist.data.tasks import Tasks, ThreadTasks
from raydist.driver.executor import Executor
from raydist.driver.inputs.dataset_cache import known_by
from raydist.recipe import code
from raydist.recipe.phases import Fingerprint
from raydist.recipe.rows import Checksum

# A finished job compares files of up to this size in this process, and so starts no Ray.
SMALL_BYTES = 64 << 20
_ROW_OPTIONS = (
    "label",
    "features",
    "weight",
    "class_weight",
    "classes",
    "transform",
    "defaults",
    "pad",
)
_STEP_OPTIONS = ("batch_size", "shuffle", "drop_remainder", "stream")


def of_options(input: InputOptions, stamp: sources.Stamp, *, training: bool) -> Fingerprint:
    """Returns the part of the fingerprint that is known without reading a row."""
    names = _ROW_OPTIONS + _STEP_OPTIONS if training else _ROW_OPTIONS
    options = {name: getattr(input, name) for name in names if getattr(input, name) is not None}
    if training and input.shard in ("file", "off"):
        options["shard"] = input.shard
    if input.stream and callable(input.source):
        options["the stream"] = input.source
    # With other options, the same files give other rows.
    reading = input.columns, input.source if isinstance(input.source, Csv) else None
    settings = _describer(input).describe(options)
    of_rows = {name: each for name, each in settings.items() if name not in _STEP_OPTIONS}
    is_known = stamp or "the stream" in options
    return Fingerprint(
        settings,
        stamp=code.digest((stamp, reading, of_rows)) if is_known else "",
        is_shuffled=input.shuffle or not training,
        unknown="it is a stream" if input.stream else None,
    )


def watch(
    input: InputOptions, dataset: ColumnDataset, options: Fingerprint, stored: Fingerprint | None
) -> Fingerprint | None:
    """Has the dataset keep a checksum of the rows that it reads.

    With a `stored` fingerprint, returns the current one to compare with it.
    """
    running = dataset.blocks.running
    known = running.total() if running else None
    now = None
    if stored and known and known.ranges == stored.checksum.ranges:
        now = dataclasses.replace(options, rows=dataset.source.rows, checksum=known)
    elif stored:
        now = _read_again(input, dataset.source, dataset.tasks, options, stored)
    if known is None or (now and now.checksum.ranges and now.checksum.ranges != known.ranges):
        dataset.blocks.watch(now.checksum if now else Checksum())
    return now


def so_far(dataset: ColumnDataset, options: Fingerprint) -> Fingerprint:
    """Returns the fingerprint of a dataset that is being watched."""
    assert dataset.blocks.running
    checksum = dataset.blocks.running.total()
    return dataclasses.replace(options, rows=dataset.source.rows, checksum=checksum)


def without_workers(
    executor: Executor, input: InputOptions, record: Record, stored: Fingerprint, *, training: bool
) -> Fingerprint:
    """Returns a fingerprint to compare with `stored`, for a call that has no step to take."""
    stamp = sources.stamp(input)
    options = of_options(input, stamp, training=training)
    if input.stream:
        return options
    if options.stamp and options.stamp == stored.stamp:
        return dataclasses.replace(options, rows=stored.rows, checksum=stored.checksum)

    def read() -> Fingerprint:
        if sources.needs_free_cpus(input):
            executor.make_room_for_data(may_release=True, then_start=False)
        is_large = sum(size for _, size, _ in stamp) > SMALL_BYTES
        uses_ray = sources.is_dataset(input) or (is_large and executor.request)
        tasks = ray_data_tasks() if uses_ray else ThreadTasks()
        try:
            source = sources.prepare(input, lambda: tasks, known=known_by(record, input)).open()
            return _read_again(input, source, tasks, options, stored)
        finally:
            tasks.cancel()

    now = read()
    differs = now.changed_rows(stored, in_any_order=now.is_shuffled)
    # Only a second run tells an edit from a random step, such as an augmentation.
    if differs and sources.is_dataset(input) and read().changed_rows(now):
        return dataclasses.replace(options, unknown="its Dataset gives other rows in each run")
    return now


def _describer(input: InputOptions) -> code.Describer:
    """Returns a describer for the input's code. A transform may hold layers if Keras is loaded."""
    if not (input.transform and "keras" in sys.modules):
        return code.Describer()
    from raydist.engine.describer import PipelineDescriber

    return PipelineDescriber()


def _read_again(
    input: InputOptions, source: Source, tasks: Tasks, options: Fingerprint, stored: Fingerprint
) -> Fingerprint:
    """Returns the source's fingerprint. Rows are read only if the count and stamp can't decide."""
    now = dataclasses.replace(options, rows=source.rows)
    if source.rows != stored.rows:
        return now
    if options.stamp and options.stamp == stored.stamp:
        return dataclasses.replace(now, checksum=stored.checksum)
    return dataclasses.replace(
        now, checksum=checksums.read_again(input, source, tasks, stored.checksum)
    )
