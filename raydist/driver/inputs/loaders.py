"""Opens an `Input` for one job and one group of workers, with the iterator for its source."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from raydist.checkpoint.record import Record
from raydist.cluster.group import LocalGroup
from raydist.data import classes, local, sources, transform
from raydist.data.dataset import ColumnDataset
from raydist.data.iterator import BatchIterator
from raydist.data.options import InputOptions, is_input_fn
from raydist.data.replay import ReplayBuffer
from raydist.data.schema import Column, SchemaError
from raydist.data.source import KnownSchema
from raydist.data.table import ColumnIterator
from raydist.data.tasks import Ready, ThreadTasks
from raydist.driver.executor import Executor
from raydist.driver.inputs import fingerprints
from raydist.driver.inputs.pipelines import PipelineIterator
from raydist.errors import ConfigError
from raydist.messages import COLD_SECS, InputFn
from raydist.recipe.phases import Fingerprint

# A text file stores these types as text, so recording them wouldn't help to read one.
_NOT_IN_TEXT = ("object", "datetime", "timedelta")


@dataclasses.dataclass
class Loader:
    """Holds an opened input: its batches, and what a job records about it.

    Attributes:
        origin: Is equal for loaders that read the same opened data, as those after a failure do.
        describe: Returns what is known of the input without reading its rows.
        classes: The labels' classes, for the job's `Record`.
        columns: The source's columns with their types, for the job's `Record`.
    """

    batches: ReplayBuffer
    origin: object
    describe: Callable[[], Fingerprint]
    classes: dict[str, list[object]] = dataclasses.field(default_factory=dict)
    columns: dict[str, str | None] = dataclasses.field(default_factory=dict)

    @property
    def iterator(self) -> BatchIterator:
        return self.batches.iterator

    def report(self, used: Sequence[Column]) -> tuple[str | None, list[str]]:
        """Returns a log line on the columns, of which the model has `used` some, and warnings."""
        return None, []

    def watch(self, stored: Fingerprint | None) -> Fingerprint | None:
        """Starts a checksum of the rows that are read.

        With a `stored` fingerprint, returns the current one to compare with it.
        """
        return stored and self.describe()

    def fingerprint(self) -> Fingerprint:
        """Returns the fingerprint of the rows read so far, once `watch` has been called."""
        return self.describe()


class _ColumnLoader(Loader):
    """Serves as the `Loader` of files, arrays, Ray Datasets and streams."""

    def __init__(
        self, input: InputOptions, batches: ReplayBuffer, describe: Callable[[], Fingerprint]
    ) -> None:
        assert isinstance(batches.iterator, ColumnIterator)
        self._input = input
        self._dataset = batches.iterator.dataset
        schema = batches.iterator.schema
        self._schema = schema
        # A label may be names in one input and indices in another.
        labels = {name for target in schema.targets for name in target.label}
        columns = {
            name: None if name in labels or dtype.startswith(_NOT_IN_TEXT) else dtype
            for name, dtype in self._dataset.types.items()
        }
        super().__init__(batches, self._dataset, describe, classes.by_output(schema), columns)

    def report(self, used: Sequence[Column]) -> tuple[str | None, list[str]]:
        return self._dataset.report(self._schema, {column.name for column in used})

    def watch(self, stored: Fingerprint | None) -> Fingerprint | None:
        if self._input.stream:
            return super().watch(stored)
        return fingerprints.watch(self._input, self._dataset, self.describe(), stored)

    def fingerprint(self) -> Fingerprint:
        options = self.describe()
        return options if self._input.stream else fingerprints.so_far(self._dataset, options)


@contextlib.contextmanager
def opened(
    executor: Executor,
    input: InputOptions,
    record: Record,
    seek: Callable[[Loader], object],
    *,
    training: bool,
    may_release: bool = True,
) -> Iterator[Loader]:
    """Opens `input`, starts the workers, and has them build the model unless they have it.

    An error about a row is raised with the row's file added.

    Args:
        seek: Puts the batches at their first step, so that reading starts while the model is built.
        may_release: Whether the workers may be ended, for a Dataset that needs their CPUs.
    """
    check(executor, input)
    with contextlib.ExitStack() as stack:
        for may_reopen in (True, False):
            try:
                loader = _open(executor, input, record, training, may_release)
                if not executor.datasets.holds(loader.batches):
                    stack.callback(loader.iterator.close)
                seek(loader)
                _build_model(executor, loader, record, training)
                break
            except SchemaError as error:
                # The model may take as text what was read as numbers.
                if not (may_reopen and executor.datasets.read_as_text(input, error.as_text)):
                    raise executor.datasets.explain(input, error) from None
        try:
            yield loader
        except SchemaError as error:
            raise executor.datasets.explain(input, error) from None


def _open(
    executor: Executor, input: InputOptions, record: Record, training: bool, may_release: bool
) -> Loader:
    """Makes the iterator for this kind of source, and starts the workers."""
    saved = record.cursor if training else None
    stall_secs = executor.recovery.stall_secs or COLD_SECS
    buffer = functools.partial(ReplayBuffer, is_released=training, stall_secs=stall_secs)
    cache = executor.datasets
    if isinstance(input.source, BatchIterator):
        own = input.source
        put = Ready if isinstance(executor.start(), LocalGroup) else local.in_object_store
        own.open(record.cursor, executor.topology(), put)
        batches = cache.buffer(input, (own, training), lambda: buffer(own))
        return Loader(batches, own, functools.cache(own.describe))
    if is_input_fn(input):
        source = input_fn(executor, input, record, training=training)
        group = executor.start()
        pipeline = PipelineIterator(
            source, group, executor.topology(), executor.warn_once, training=training, saved=saved
        )
        return Loader(buffer(pipeline), source.key, functools.cache(pipeline.describe))
    epoch = record.epoch if training else 0
    open_dataset = functools.partial(_open_dataset, executor, input, epoch, may_release)
    dataset = cache.get(input, record, open_dataset, training=training)
    executor.start()
    dataset.set_topology(executor.topology())
    schema = dataset.schema_for(record.classes, [column.name for column in record.features])
    make = functools.partial(local.iterator_of, dataset, schema, stall_secs)
    if input.stream and training:
        batches = cache.buffer(input, dataset, lambda: buffer(make(training=True, saved=saved)))
        assert isinstance(batches.iterator, ColumnIterator)
        batches.iterator.set_schema(schema)
    else:
        batches = buffer(make())
        # A Dataset runs again when the job does, and may shuffle with no seed.
        batches.iterator.may_differ |= sources.is_dataset(input)
    stamp = cache.stamp_of(input)
    describe = functools.partial(fingerprints.of_options, input, stamp, training=training)
    return _ColumnLoader(input, batches, functools.cache(describe))


def _build_model(executor: Executor, loader: Loader, record: Record, training: bool) -> None:
    model = executor.build(loader.iterator.example, record, training=training)
    columns, warnings = loader.report(model.features)
    if columns:
        executor.log_once(columns)
    for warning in warnings:
        executor.warn_once(warning)


def check(executor: Executor, input: InputOptions) -> None:
    """Refuses an input with no batch size, or whose order can't survive a change of workers."""
    if not isinstance(input, InputOptions):
        raise ConfigError(f"input must be a raydist.Input; got a {type(input).__name__}.")
    if input.batch_size is None and not (
        is_input_fn(input) or isinstance(input.source, BatchIterator)
    ):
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
    """Returns all that a worker needs to call the input's `input_fn`."""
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
    """Opens an input of columns, and returns its dataset and the stamp of its files.

    If opening is slow, the workers start meanwhile. If not, a mistake in the input shows sooner
    without them.
    """
    assert input.batch_size
    size = input.batch_size
    seed = executor.factory.config.seed
    if input.stream:
        from raydist.data.streams.dataset import StreamedDataset

        executor.start()
        topology = executor.topology()
        stream = StreamedDataset(input, batch_size=size, seed=seed, topology=topology, epoch=epoch)
        return stream, ()
    uses_ray = executor.request or sources.is_dataset(input)
    tasks = functools.cache(local.ray_data_tasks if uses_ray else ThreadTasks)
    if uses_ray and sources.is_in_memory(input) and not input.transform:
        # There is nothing to read or compute, and Ray Data would take seconds to start.
        tasks = functools.cache(lambda: ThreadTasks(local.in_object_store))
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
