"""Opens an `Input` for one job and one group of workers.

Only here are columns, which tasks read, told from an `input_fn`, which each worker calls, and from
a feed, which the driver reads.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Protocol

from raydist.checkpoint.record import Record
from raydist.data import classes, sources
from raydist.data.dataset import ColumnDataset
from raydist.data.iterator import BatchIterator, ColumnIterator
from raydist.data.options import InputOptions
from raydist.data.order import Cursor
from raydist.data.schema import Column, SchemaError
from raydist.data.source import KnownSchema
from raydist.data.tasks import Tasks, ThreadTasks
from raydist.driver.executor import Executor
from raydist.driver.inputs.feed import Feed, FeedLoader
from raydist.driver.inputs.pipelines import PipelineLoader
from raydist.errors import ConfigError
from raydist.messages import COLD_SECS, InputFn, ModelInfo
from raydist.worker.worker import ExampleRows


class Loader(Protocol):
    """An opened input.

    Attributes:
        start: The position of its first step.
        classes: As in `Record`, and so are `columns`.
    """

    start: Cursor
    is_endless: bool
    example: ExampleRows
    classes: dict[str, list[object]]
    columns: dict[str, str | None]

    def iterate(self, cursor: Cursor, end_epoch: int | None) -> BatchIterator: ...

    def report(self, used: Sequence[Column]) -> tuple[str | None, list[str]]:
        """What to log of the columns, once the model has `used` some, and what to warn of."""

    def release(self, cursor: Cursor | None) -> bool:
        """No failure goes back before `cursor`. Returns whether it keeps too many rows for one."""
        return False


class ColumnLoader(Loader):
    """The `Loader` of files, arrays and Ray Datasets."""

    is_endless = False

    def __init__(self, dataset: ColumnDataset, record: Record, stall_secs: float | None) -> None:
        self._dataset, self._stall_secs, self.start = dataset, stall_secs, dataset.start
        features = [column.name for column in record.features]
        self._schema = dataset.schema_for(record.classes, features)
        self.example: ExampleRows = dataset.example(self._schema)
        self.classes = classes.of(self._schema)
        # A label may be names in one input and indices in another.
        labels = {name for target in self._schema.targets for name in target.label}
        self.columns = {
            name: None if name in labels else dtype for name, dtype in dataset.types.items()
        }

    def iterate(self, cursor: Cursor, end_epoch: int | None) -> BatchIterator:
        stall_secs = self._stall_secs or COLD_SECS
        return ColumnIterator(
            self._dataset, self._schema, cursor, end_epoch, stall_secs, sends_once=True
        )

    def report(self, used: Sequence[Column]) -> tuple[str | None, list[str]]:
        return self._dataset.report(self._schema, {column.name for column in used})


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
        tasks = ray_tasks() if executor.request else ThreadTasks()
        yield FeedLoader(
            input.source, record.cursor, executor.topology(), tasks, executor.warn_once
        )
        return
    if callable(input.source):
        source, group = input_fn(executor, input, record, training=training), executor.start()
        yield PipelineLoader(
            source, group, executor.topology(), executor.warn_once, training=training
        )
        return
    open_dataset = functools.partial(_open_dataset, executor, input, may_release)
    loader = None
    while loader is None:
        dataset = executor.datasets.get(input, record, open_dataset, training=training)
        executor.start()
        dataset.set_topology(executor.topology())
        with _explaining(executor, input, dataset):
            loader = ColumnLoader(dataset, record, executor.recovery.stall_secs)
    with _explaining(executor, input, dataset):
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
    if input.batch_size is None and not (callable(input.source) or isinstance(input.source, Feed)):
        raise ConfigError("The Input needs a batch_size: the rows of one step, over all workers.")
    request = executor.request
    varies = (
        request
        and request.workers > 1
        and (request.least < request.workers or executor.factory.config.stagger)
    )
    if varies and (callable(input.source) or input.shard in ("file", "off")):
        kind = "an input_fn" if callable(input.source) else f"shard={input.shard!r}"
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
    executor: Executor, input: InputOptions, may_release: bool, known: KnownSchema
) -> tuple[ColumnDataset, sources.Stamp]:
    """Workers start meanwhile, unless a mistake in the input would show sooner without them."""
    uses_ray = executor.request or sources.is_dataset(input)
    tasks = functools.cache(ray_tasks if uses_ray else ThreadTasks)
    prepared = sources.prepare(input, tasks, known=known)
    if sources.is_lazy_dataset(input):
        executor.make_room_for_data(may_release=may_release, then_start=True)
    elif prepared.is_slow:
        executor.start()
    assert input.batch_size
    dataset = ColumnDataset(
        input,
        prepared.open(),
        tasks,
        batch_size=input.batch_size,
        seed=executor.factory.config.seed,
        topology=executor.topology(),
    )
    return dataset, prepared.stamp


def ray_tasks() -> Tasks:
    from raydist import runtime
    from raydist.data.ray_tasks import RayTasks

    runtime.connect()
    return RayTasks()
