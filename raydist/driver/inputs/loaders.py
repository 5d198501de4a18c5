"""Opens an `Input` for one job and one group of workers.

Only here are columns, which tasks read, told from an `input_fn`, which each worker calls, and from
a feed, which the driver reads.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from raydist.checkpoint.record import Record
from raydist.data import classes, sources, transform
from raydist.data.dataset import ColumnDataset
from raydist.data.iterator import BatchIterator, ColumnIterator
from raydist.data.local import ray_data_tasks
from raydist.data.options import InputOptions, is_input_fn
from raydist.data.order import Cursor
from raydist.data.schema import Column, SchemaError
from raydist.data.source import KnownSchema
from raydist.data.tasks import ThreadTasks
from raydist.driver.executor import Executor
from raydist.driver.inputs import fingerprints
from raydist.driver.inputs.feed import Feed, FeedLoader
from raydist.driver.inputs.pipelines import PipelineLoader
from raydist.errors import ConfigError
from raydist.messages import COLD_SECS, InputFn, ModelInfo
from raydist.recipe.phases import Fingerprint
from raydist.worker.worker import ExampleRows

if TYPE_CHECKING:
    from raydist.data.streams.iterator import StreamIterator

# A file of text holds these as text, so they say nothing of how to read one.
_NOT_IN_TEXT = ("object", "datetime", "timedelta")


class Loader(Protocol):
    """An opened input.

    Attributes:
        start: The position of its first step.
        classes: As in `Record`, and so are `columns`.
        origin: Is equal for loaders that read the same opened data, as those after a failure do.
        counts_rows: Whether its position counts rows, so that an epoch can go on with other options.
    """

    start: Cursor
    is_endless: bool
    origin: object
    counts_rows: bool
    example: ExampleRows
    classes: dict[str, list[object]]
    columns: dict[str, str | None]

    def iterate(self, cursor: Cursor, end_epoch: int | None) -> BatchIterator: ...

    def report(self, used: Sequence[Column]) -> tuple[str | None, list[str]]:
        """What to log of the columns, once the model has `used` some, and what to warn of."""

    def watch(self, stored: Fingerprint | None) -> Fingerprint | None:
        """Starts to sum up the rows. With a `stored` fingerprint, returns one to compare with it."""

    def fingerprint(self) -> Fingerprint:
        """Returns that of the rows so far, once `watch` has been called."""

    def release(self, cursor: Cursor | None) -> bool:
        """No failure goes back before `cursor`. Returns whether it keeps too many rows for one."""
        return False


class ColumnLoader(Loader):
    """The `Loader` of files, arrays and Ray Datasets."""

    is_endless, counts_rows = False, True

    def __init__(
        self,
        input: InputOptions,
        dataset: ColumnDataset,
        record: Record,
        stall_secs: float | None,
        describe: Callable[[], Fingerprint],
    ) -> None:
        self._input, self._dataset, self.start = input, dataset, dataset.start
        self._stall_secs, self._describe = stall_secs or COLD_SECS, functools.cache(describe)
        self.origin = dataset
        features = [column.name for column in record.features]
        self._schema = dataset.schema_for(record.classes, features)
        self.example: ExampleRows = dataset.example(self._schema)
        self.classes = classes.of(self._schema)
        # A label may be names in one input and indices in another.
        labels = {name for target in self._schema.targets for name in target.label}
        self.columns = {
            name: None if name in labels or dtype.startswith(_NOT_IN_TEXT) else dtype
            for name, dtype in dataset.types.items()
        }

    def iterate(self, cursor: Cursor, end_epoch: int | None) -> BatchIterator:
        return ColumnIterator(
            self._dataset, self._schema, cursor, end_epoch, self._stall_secs, sends_once=True
        )

    def report(self, used: Sequence[Column]) -> tuple[str | None, list[str]]:
        return self._dataset.report(self._schema, {column.name for column in used})

    def watch(self, stored: Fingerprint | None) -> Fingerprint | None:
        return fingerprints.watch(self._input, self._dataset, self._describe(), stored)

    def fingerprint(self) -> Fingerprint:
        return fingerprints.so_far(self._dataset, self._describe())

    def close(self) -> None:
        """Its iterators are not used again."""


class StreamLoader(ColumnLoader):
    """The `Loader` of a streamed Dataset."""

    def __init__(
        self,
        input: InputOptions,
        dataset: ColumnDataset,
        record: Record,
        stall_secs: float | None,
        describe: Callable[[], Fingerprint],
        warn: Callable[[str], None],
        training: bool,
    ) -> None:
        super().__init__(input, dataset, record, stall_secs, describe)
        self._warn, self._training = warn, training
        self._batches: StreamIterator | None = None
        saved, start = record.cursor if training else None, self.start
        if saved and _is_alike(saved, start):
            # Windows are sized by the first rows, and a later epoch begins with others.
            self.start = dataclasses.replace(start, order=saved.order)
        if saved:
            # Whether the rows have changed shows only as they are replayed.
            self.start = dataclasses.replace(self.start, fingerprint=saved.fingerprint)

    def iterate(self, cursor: Cursor, end_epoch: int | None) -> BatchIterator:
        from raydist.data.streams.iterator import StreamIterator

        dataset: Any = self._dataset
        batches = StreamIterator(
            dataset,
            self._schema,
            dataclasses.replace(self.start, fingerprint=0),
            end_epoch,
            self._training,
            self._stall_secs,
            sends_once=True,
            warn=self._warn,
        )
        batches.set_state(cursor)
        self._batches = batches
        return batches

    def watch(self, stored: Fingerprint | None) -> Fingerprint | None:
        return self._describe()

    def fingerprint(self) -> Fingerprint:
        return self._describe()

    def release(self, cursor: Cursor | None) -> bool:
        return bool(self._batches and cursor and self._batches.release(cursor))

    def close(self) -> None:
        if self._batches:
            self._batches.close()


def _is_alike(saved: Cursor, start: Cursor) -> bool:
    """Whether the same options were chosen, for rows of roughly the same size."""
    old, new = saved.order, start.order
    is_same = (saved.batch_size, old.shuffle, old.seed) == (start.batch_size, new.shuffle, new.seed)
    return old.is_stream and is_same and 1 / 4 <= old.window_rows / new.window_rows <= 4


@contextlib.contextmanager
def opened(
    executor: Executor,
    input: InputOptions,
    record: Record,
    *,
    training: bool,
    may_release: bool = True,
) -> Iterator[Loader]:
    """Opens `input` and starts the workers. An error about a row gets the row's file.

    Use it in a loop: if the model takes as text what was read as numbers, the block ends with no
    error, and the next call reads text.
    """
    check(executor, input)
    if isinstance(input.source, Feed):
        executor.start()
        tasks = ray_data_tasks() if executor.request else ThreadTasks()
        yield FeedLoader(
            input.source, record.cursor, executor.topology(), tasks, executor.warn_once
        )
        return
    if is_input_fn(input):
        source, group = input_fn(executor, input, record, training=training), executor.start()
        yield PipelineLoader(
            source, group, executor.topology(), executor.warn_once, training=training
        )
        return
    epoch, stall_secs = record.epoch if training else 0, executor.recovery.stall_secs
    open_dataset = functools.partial(_open_dataset, executor, input, epoch, may_release)
    loader: ColumnLoader | None = None
    while loader is None:
        dataset = executor.datasets.get(input, record, open_dataset, training=training)
        executor.start()
        dataset.set_topology(executor.topology())
        with _explaining(executor, input, dataset):
            stamp = executor.datasets.stamp_of(input)
            describe = functools.partial(fingerprints.of_options, input, stamp, training=training)
            arguments = input, dataset, record, stall_secs, describe
            if input.stream:
                loader = StreamLoader(*arguments, executor.warn_once, training)
            else:
                loader = ColumnLoader(*arguments)
    with _explaining(executor, input, dataset), contextlib.closing(loader):
        yield loader


@contextlib.contextmanager
def _explaining(executor: Executor, input: InputOptions, dataset: ColumnDataset) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        if dataset.transform or not (names := dataset.guessed_numbers(error.as_text)):
            raise dataset.explain(error) from None
        dataset.cancel()
        executor.datasets.read_as_text(input, names)


def build_model(executor: Executor, loader: Loader, record: Record, *, training: bool) -> ModelInfo:
    model = executor.build(loader.example, record, training=training)
    columns, warnings = loader.report(model.features)
    if columns:
        executor.log_once(columns)
    for warning in warnings:
        executor.warn_once(warning)
    return model


def check(executor: Executor, input: InputOptions) -> None:
    if not isinstance(input, InputOptions):
        raise ConfigError(f"input must be a raydist.Input; got a {type(input).__name__}.")
    if input.batch_size is None and not (is_input_fn(input) or isinstance(input.source, Feed)):
        raise ConfigError("The Input needs a batch_size: the rows of one step, over all workers.")
    request = executor.request
    varies = (
        request
        and request.workers > 1
        and (request.least < request.workers or executor.factory.config.stagger)
    )
    if varies and (is_input_fn(input) or input.shard in ("file", "off")):
        kind = "an input_fn" if is_input_fn(input) else f"shard={input.shard!r}"
        raise ConfigError(
            f"With {kind} the order of rows depends on the worker count, so the group can't be "
            "elastic or staggered. Give a fixed num_workers, and no stagger."
        )


def input_fn(executor: Executor, input: InputOptions, record: Record, *, training: bool) -> InputFn:
    config = executor.factory.config
    return InputFn(
        input.source,
        executor.params,
        input.shard,
        config.seed,
        config.prefetch_to_device,
        record.global_seed,
        record.reseeded_epoch if training else None,
        executor.datasets.key_of(input),
    )


def _open_dataset(
    executor: Executor, input: InputOptions, epoch: int, may_release: bool, known: KnownSchema
) -> tuple[ColumnDataset, sources.Stamp]:
    """Workers start meanwhile, unless a mistake in the input would show sooner without them."""
    assert input.batch_size
    size, seed = input.batch_size, executor.factory.config.seed
    if input.stream:
        from raydist.data.streams.dataset import StreamedDataset

        executor.start()
        topology = executor.topology()
        return StreamedDataset(
            input, batch_size=size, seed=seed, topology=topology, epoch=epoch
        ), ()
    uses_ray = executor.request or sources.is_dataset(input)
    tasks = functools.cache(ray_data_tasks if uses_ray else ThreadTasks)
    prepared = sources.prepare(input, tasks, known=known)
    if sources.needs_free_cpus(input):
        executor.make_room_for_data(may_release=may_release, then_start=True)
    elif prepared.is_slow or transform.is_class(input.transform):
        executor.start()
    source = prepared.open()
    dataset = ColumnDataset(
        input, source, tasks, batch_size=size, seed=seed, topology=executor.topology()
    )
    return dataset, prepared.stamp
