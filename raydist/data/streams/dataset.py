"""Opens a stream. The schema comes from its first rows, and that run goes on as the first epoch."""

import contextlib
import dataclasses
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import ray.data

from raydist.data import options
from raydist.data.dataset import SAMPLE_ROWS, ColumnDataset, ConsecutiveRows
from raydist.data.decode import Origin
from raydist.data.executor.dataset_run import DatasetRun
from raydist.data.executor.scheduler import RayDataTasks
from raydist.data.options import InputOptions
from raydist.data.order import Cursor, plan_stream
from raydist.data.sharding import Sharding, Topology
from raydist.data.source import FilePart
from raydist.data.sources import dataset as datasets
from raydist.data.streams.epoch import Epoch, PendingBlocks
from raydist.data.tasks import InputWait
from raydist.errors import InputError
from raydist.runtime import ray_compat, ray_data_compat
from raydist.util.log import logger

WAITING_FOR = "the Dataset's next rows"
_STUCK_SECS = 10.0


class StreamedDataset(ColumnDataset):
    """Serves as the `ColumnDataset` of a stream, whose Dataset is run anew in each epoch.

    Opening it starts the Dataset's run for `epoch`. `cpus` is as for `Nodes`.
    """

    def __init__(
        self,
        input: InputOptions,
        *,
        batch_size: int,
        seed: int,
        topology: Topology,
        epoch: int,
        cpus: int | None = None,
    ) -> None:
        # A copy, since the Trainer forgets an input once nothing else refers to it.
        self._input = dataclasses.replace(input)
        self._seed = seed
        self._epoch = epoch
        tasks = RayDataTasks(cpus)
        self._ray_tasks = tasks
        self._has_warned = False
        blocks, unread = self._run(epoch)
        self._opened: PendingBlocks | None = blocks
        try:
            input_wait = InputWait(WAITING_FOR)
            while not blocks.wait_for_rows(SAMPLE_ROWS, 0.25):
                input_wait.tick(blocks.rows)
            first = [block for _, block in blocks.queue]
            source = datasets.source_of(input, first, tasks, unread)
            super().__init__(
                input,
                source,
                lambda: tasks,
                batch_size=batch_size,
                seed=seed,
                topology=topology,
            )
        except BaseException:
            self.cancel()
            raise
        self.source = dataclasses.replace(source, pieces=())

    def epoch(self, start: Cursor) -> Epoch:
        """Starts the epoch of `start`. It reuses the opening run, if that was for this epoch."""
        blocks = self._opened
        self._opened = None
        if blocks is None or start.epoch != self._epoch:
            blocks = self._run(start.epoch)[0]
        decoder = dataclasses.replace(self._decoder, packs_text=True)
        return Epoch(blocks, start, decoder, self.tasks, self.row_bytes, self._input.drop_remainder)

    def in_order(self, rows: int) -> Iterator[ConsecutiveRows]:
        order = dataclasses.replace(self.start.order, chunk_rows=rows, window_rows=rows)
        epoch = self.epoch(dataclasses.replace(self.start, order=order))
        input_wait = InputWait(WAITING_FOR)
        try:
            while not epoch.is_over:
                window = epoch.cut(0.25)
                input_wait.tick(epoch.blocks.rows)
                for first, _, chunk in window.chunks if window else ():
                    yield ConsecutiveRows(first, operator.attrgetter("columns"), [chunk])
        finally:
            epoch.blocks.run.close()

    def cancel(self) -> None:
        if self._opened:
            self._opened.run.close()
        self._opened = None
        self._ray_tasks.cancel()

    def _plan(
        self, input: InputOptions, batch_size: int, seed: int, topology: Topology, fingerprint: int
    ) -> tuple[Sharding, Cursor]:
        order = plan_stream(self.row_bytes, batch_size, shuffle=input.shuffle, seed=seed)
        return Sharding(topology, input.drop_remainder), Cursor(order, batch_size)

    def _locate(self, row: int) -> Origin:
        return Origin("The Dataset", row)

    def _groups_to_scan(self, name: str) -> Iterator[Sequence[FilePart]]:
        what = f"a whole run of the Dataset, for the classes of {name!r}; classes=[...] spares that"
        logger.info("waiting for %s", what)
        blocks = self._run(self._epoch)[0]
        input_wait = InputWait(what)
        while not blocks.run.is_used_up:
            blocks.wait_for_rows(blocks.rows + 1, 0.25)
            input_wait.tick(blocks.rows)
            while blocks.queue:
                yield [datasets.piece_of(*blocks.queue.popleft())]

    def _run(self, epoch: int) -> tuple[PendingBlocks, Sequence[str]]:
        """Starts a run of the Dataset. Returns its blocks, and the columns that are not read."""
        dataset = dataset_for(self._input, epoch, self._seed)
        for name, needs_cpu in ray_data_compat.exchanges(dataset):
            if needs_cpu and sum(ray_compat.free_cpus().values()) < 1:
                raise InputError(
                    f"The Dataset's {name} needs a free CPU, and the workers hold them all. Use "
                    "shuffle=True in place of a shuffle, leave out stream=True, or add a node."
                )
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "the Dataset's %s waits for all rows before it, so the object store holds them "
                    "whole in spite of stream=True. To mix rows, shuffle the files as they are read, "
                    "and use shuffle=True",
                    name,
                )
        dataset, unread = datasets.select_used_columns(self._input, dataset)
        return PendingBlocks(DatasetRun(dataset, self._ray_tasks.nodes, epoch)), unread


def dataset_for(input: InputOptions, epoch: int, seed: int) -> Any:
    """Returns the Ray Dataset of an epoch: the source itself, or what its function returns."""
    if not callable(input.source):
        return input.source
    taken = options.stream_arguments(input.source)
    with _warning_if_stuck():
        dataset = input.source(**{name: {"epoch": epoch, "seed": seed}[name] for name in taken})
    if not isinstance(dataset, ray.data.Dataset):
        hint = " For an input_fn, leave out stream." if hasattr(dataset, "element_spec") else ""
        raise InputError(
            "With stream=True the source's function must return a ray.data.Dataset; got a "
            f"{type(dataset).__name__}.{hint}"
        )
    return dataset


@contextlib.contextmanager
def _warning_if_stuck() -> Iterator[None]:
    """Warns if the source's function seems stuck: any task that it starts needs a free CPU."""

    def warn() -> None:
        if sum(ray_compat.free_cpus().values()) < 1:
            logger.warning(
                "the source's function has not returned, and no CPU is free. count(), materialize(), "
                "from_pandas(), from_numpy() and from_arrow() wait for one: call them before "
                "training, use ray.data.from_blocks() for rows in memory, or add a node"
            )

    timer = threading.Timer(_STUCK_SECS, warn)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
