"""The global order and its split among workers, as properties. No Ray and no TensorFlow."""

import dataclasses
import itertools
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raydist
from raydist.data import order as orders
from raydist.data.dataset import ColumnDataset
from raydist.data.decode import Origin
from raydist.data.order import Order
from raydist.data.replay import ReplayBuffer
from raydist.data.sharding import Topology, steps_of_pipelines
from raydist.data.source import FilePart, Source
from raydist.data.table import TableIterator
from raydist.data.tasks import ThreadTasks
from raydist.data.types import Kind

any_order = st.builds(
    Order,
    st.integers(1, 90),
    st.booleans(),
    st.integers(0, 9),
    st.integers(1, 12),
    st.integers(1, 100),
    st.integers(1, 4),
    st.integers(1, 4),
)
any_topology = st.builds(Topology, st.integers(1, 5), st.integers(1, 3), st.integers(1, 3))


@given(any_order, st.integers(0, 3), st.data())
def test_any_range_is_a_slice_of_one_permutation(order, epoch, data):
    whole = order.row_ids(epoch, 0, order.rows)
    assert sorted(whole) == list(range(order.rows))
    start = data.draw(st.integers(0, order.rows - 1))
    stop = data.draw(st.integers(start + 1, order.rows))
    assert list(order.row_ids(epoch, start, stop)) == list(whole[start:stop])
    covered = {row for span in order.spans(epoch, start, stop) for row in range(*span)}
    assert covered >= set(whole[start:stop])


def test_order_is_new_for_each_epoch_and_seed():
    order = Order(50, True, 0, 5, 20)
    other = dataclasses.replace(order, seed=1)
    seen = {tuple(each.row_ids(epoch, 0, 50)) for each in (order, other) for epoch in range(3)}
    assert len(seen) == 6


def test_order_never_changes():
    """A checkpoint's cursor is a position in this order."""
    assert (
        " ".join(map(str, Order(16, True, 3, 2, 4, 2, 2).row_ids(1, 0, 16)))
        == "6 7 4 5 11 8 10 9 12 13 0 1 3 2 15 14"
    )
    assert " ".join(map(str, Order(8, True, 0, 1, 8).row_ids(0, 0, 8))) == "5 1 7 0 6 4 2 3"


def dataset_of(pieces, batch_size, topology, *, reads=None, memory=1 << 30, **options):
    """Row numbers, in pieces that are a file each. A window holds 16 rows or 4 batches."""

    def piece(index, first, rows):
        def read(wanted, limit):
            if reads is not None and limit is None:
                reads.append(index)
            return [(Origin("here", first), pa.table({"id": np.arange(first, first + rows)}))]

        return FilePart([(Origin("here", first), rows)], read)

    firsts = np.cumsum([0, *pieces]).tolist()
    parts = [piece(i, firsts[i], rows) for i, rows in enumerate(pieces)]
    source = Source(parts, {"id": Kind(pa.int64())}, "here", pieces)
    tasks = ThreadTasks()
    tasks.memory = memory
    with mock.patch.multiple(
        orders, WINDOW_BYTES=8 * 16, CHUNKS_IN_WINDOW=4, STRETCHES_IN_REGION=2
    ):
        input = raydist.Input(None, **options)
        return ColumnDataset(
            input, source, lambda: tasks, batch_size=batch_size, seed=0, topology=topology
        )


def iterator_of(dataset, cursor=None, end_epoch=2):
    buffer = ReplayBuffer(TableIterator(dataset, dataset.schema))
    assert buffer.seek(cursor or dataset.start, dataset.topology, end_epoch)
    return buffer


def by_worker(iterator, workers, end_epoch=2, steps_per_run=3):
    """For each step, each worker's rows, put together from its micro-batches."""
    while iterator.cursor.epoch < end_epoch:
        work = iterator.take(steps_per_run)
        shards = [work.shards[rank].get() for rank in range(workers)]
        for step, total in enumerate(work.sizes, work.offset):
            rows = []
            for shard in shards:
                starts, sizes = shard.slices.starts[step].ravel(), shard.slices.sizes[step].ravel()
                ids = shard.columns["id"].tolist()
                assert starts.max() < len(ids), "an empty micro-batch needs a dummy row"
                rows.append(
                    [
                        row
                        for at, size in zip(starts, sizes, strict=True)
                        for row in ids[at : at + size]
                    ]
                )
            assert sum(map(len, rows)) == total == shards[0].slices.totals[step]
            yield rows


def batches(iterator, workers, *args):
    for rows in by_worker(iterator, workers, *args):
        yield [row for own in rows for row in own]


any_pieces = st.lists(st.integers(1, 30), min_size=1, max_size=5)
any_memory = st.sampled_from([0, 1 << 30])
ONE, TWO = Topology(1, 1, 1), Topology(2, 1, 1)


@given(any_pieces, st.integers(1, 25), any_topology, st.booleans(), st.integers(1, 5), any_memory)
def test_batches_depend_on_neither_workers_nor_blocks_nor_runs_nor_memory(
    pieces, size, topology, shuffle, per_run, memory
):
    def epochs(pieces, topology, per_run, memory):
        iterator = iterator_of(dataset_of(pieces, size, topology, shuffle=shuffle, memory=memory))
        assert iterator.steps_left(2) == 2 * -(-sum(pieces) // size)
        return list(batches(iterator, topology.workers, 2, per_run))

    found = epochs(pieces, topology, per_run, memory)
    assert found == epochs([sum(pieces)], ONE, 100, 1 << 30)
    rows = [row for batch in found for row in batch]
    for epoch in (rows[: sum(pieces)], rows[sum(pieces) :]):
        assert (sorted(epoch) if shuffle else epoch) == list(range(sum(pieces)))


def jitter(batch, rng):
    return {"id": batch["id"] + 1000 * rng.integers(1000, size=len(batch["id"]))}


@given(any_pieces, st.integers(1, 9), any_topology, st.integers(1, 6))
def test_a_transforms_noise_is_new_each_epoch_and_the_same_on_any_cluster(
    pieces, size, topology, cpus
):
    dataset = dataset_of([10, *pieces], size, topology, transform=jitter)
    dataset.tasks.parallelism = cpus
    found = list(batches(iterator_of(dataset), topology.workers))
    assert found == list(
        batches(iterator_of(dataset_of([10 + sum(pieces)], size, ONE, transform=jitter)), 1)
    )
    first, second = np.concatenate(found).reshape(2, -1)
    assert list(first % 1000) == list(second % 1000) == list(range(10 + sum(pieces)))
    assert (first != second).mean() > 0.8


@settings(max_examples=settings().max_examples // 2)
@given(
    any_pieces,
    st.integers(1, 4),
    any_topology,
    st.booleans(),
    st.sampled_from(["data", "file", "off"]),
)
def test_resuming_from_every_position(pieces, half, topology, drop_remainder, shard):
    def dataset(topology):
        options = {
            "shuffle": True,
            "drop_remainder": drop_remainder,
            "shard": shard,
            "transform": jitter,
        }
        return dataset_of([8, 5, *pieces], 2 * half, topology, **options)

    iterator = iterator_of(dataset(TWO))
    whole, cursors = [], [iterator.cursor]
    for batch in batches(iterator, 2, 2, 1):
        whole.append(batch)
        cursors.append(iterator.cursor)
    topology = topology if shard == "data" else dataclasses.replace(topology, workers=2)
    if drop_remainder and shard != "file":
        assert {len(batch) for batch in whole} == {2 * half}
    again = dataset(topology)
    for done, cursor in enumerate(cursors):
        resumed = iterator_of(again, cursor)
        assert resumed.steps_left(2) == len(whole) - done
        assert (
            list(itertools.islice(batches(resumed, topology.workers), 6)) == whole[done : done + 6]
        )


@given(any_pieces, st.integers(1, 9), st.integers(1, 9))
def test_a_new_batch_size_mid_epoch_still_gives_every_row_once(pieces, old, new):
    before, after = (dataset_of([10, *pieces], size, TWO, shuffle=True) for size in (old, new))
    iterator = iterator_of(before, end_epoch=1)
    rows = next(batches(iterator, 2, 1, 1))
    iterator = iterator_of(after, dataclasses.replace(iterator.cursor, batch_size=new), 1)
    rows += [row for batch in batches(iterator, 2, 1) for row in batch]
    assert sorted(rows) == list(range(10 + sum(pieces)))


@pytest.mark.parametrize(
    ("shard", "steps"),
    [
        ("auto", [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ("data", [[0, 1], [2, 3], [4, 5], [6, 7]]),
        ("off", [[row, row] for row in range(8)]),
        ("file", [[0, 4], [1, 5], [2, 6], [3, 7]]),
    ],
)
def test_the_ways_to_shard(shard, steps):
    iterator = iterator_of(dataset_of([4, 4], 2, TWO, shard=shard))
    assert list(batches(iterator, 2)) == steps + steps


@given(
    st.lists(st.integers(1, 100), min_size=5, max_size=7),
    st.integers(5, 12),
    any_topology,
    st.booleans(),
)
def test_by_file_each_worker_gets_all_rows_of_its_own_files(files, size, topology, shuffle):
    iterator = iterator_of(
        dataset_of(files, size, topology, shard="file", shuffle=shuffle), end_epoch=1
    )
    steps = list(by_worker(iterator, topology.workers, 1))
    owner = np.repeat(np.arange(len(files)) % topology.workers, files)
    for rank in range(topology.workers):
        assert sorted(row for step in steps for row in step[rank]) == list(
            np.flatnonzero(owner == rank)
        )


def test_fewer_files_than_workers_gives_both_counts():
    with pytest.raises(raydist.InputError, match="file count is 2 and the worker count 3"):
        dataset_of([4, 4], 6, Topology(3, 1, 1), shard="file")


def test_data_that_fits_is_read_once_and_only_when_needed():
    reads = []
    dataset = dataset_of([16] * 10, 4, TWO, reads=reads)
    iterator = iterator_of(dataset, dataclasses.replace(dataset.start, position=128), 3)
    list(batches(iterator, 2, 1))
    assert set(reads) <= {8, 9, 0, 1}
    list(batches(iterator, 2, 3))
    assert sorted(reads) == list(range(10))


@pytest.mark.parametrize("shuffle", [False, True])
def test_larger_data_is_read_once_an_epoch_and_only_a_little_ahead(shuffle):
    reads = []
    iterator = iterator_of(dataset_of([16] * 50, 4, TWO, reads=reads, memory=0, shuffle=shuffle))
    for done, _ in enumerate(batches(iterator, 2, 2, 1)):
        assert len(reads) <= done // 4 + 5
    assert sorted(reads) == sorted([*range(50)] * 2)


pulled_rows = st.lists(st.integers(1, 9), max_size=5).map(lambda rows: np.array(rows, int))


@given(st.sampled_from(["file", "context"]), any_topology, st.integers(1, 9), st.data())
def test_every_pulled_row_is_in_exactly_one_step(shard, topology, batch_size, data):
    pulled = [
        np.append(data.draw(pulled_rows), 3),
        *(data.draw(pulled_rows) for _ in range(topology.workers - 1)),
    ]
    _, steps = steps_of_pipelines(shard, topology, batch_size, pulled)
    used = []
    for rank, slices in enumerate(steps):
        lengths = [1, *pulled[rank]]
        for at in np.ndindex(slices.sizes.shape):
            element, start = slices.elements[at[:2]], slices.starts[at]
            assert start < lengths[element]
            used += [(rank, element - 1, row) for row in range(start, start + slices.sizes[at])]
    assert sorted(used) == [
        (rank, at, row)
        for rank, own in enumerate(pulled)
        for at, rows in enumerate(own)
        for row in range(rows)
    ]
    assert steps[0].totals.min() > 0
