"""The global order and the dealing, as properties. No Ray and no TensorFlow."""

import dataclasses
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import raydist
from raydist.data import order as orders
from raydist.data.deal import Cut
from raydist.data.feed import Feed
from raydist.data.order import Order
from raydist.data.source import Piece, Source
from raydist.data.stream import Stream
from raydist.data.tasks import ThreadTasks

any_order = st.builds(
    Order,
    st.integers(1, 90),
    st.booleans(),
    st.integers(0, 9),
    st.integers(1, 12),
    st.integers(1, 100),
)
any_cut = st.builds(Cut, st.integers(1, 5), st.integers(1, 3), st.integers(1, 3))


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
    assert list(Order(12, True, 3, 2, 6).row_ids(1, 0, 12)) == [
        5,
        4,
        3,
        0,
        1,
        2,
        8,
        9,
        10,
        6,
        11,
        7,
    ]
    assert list(Order(8, True, 0, 1, 8).row_ids(0, 0, 8)) == [7, 6, 4, 5, 3, 1, 0, 2]


def feed_of(pieces, batch_size, window_rows=16, reads=None, **options):
    def piece(index, first, rows):
        def read():
            if reads is not None:
                reads.append(index)
            return {"id": np.arange(first, first + rows)}

        return Piece(rows, read)

    firsts = np.cumsum([0, *pieces]).tolist()
    source = Source(
        [piece(i, firsts[i], rows) for i, rows in enumerate(pieces)], {"id": np.arange(1)}
    )
    with mock.patch.multiple(orders, WINDOW_BYTES=8 * window_rows, CHUNKS_IN_WINDOW=4):
        return Feed(raydist.Input(None, **options), batch_size, source, 0, ThreadTasks)


def batches(stream, end_epoch, steps_per_run=3):
    """Each global batch, put together again from what each part of each replica was dealt."""
    while stream.cursor.epoch < end_epoch:
        work = stream.take(steps_per_run)
        shards = [handle.get() for handle in work.window.shards]
        for step, total in enumerate(work.sizes, work.offset):
            parts = [
                (shard.columns["id"][start : start + max(size, 1)].tolist(), size)
                for shard in shards
                for start, size in zip(
                    shard.starts[step].ravel(), shard.sizes[step].ravel(), strict=True
                )
            ]
            batch = [row for rows, size in parts if size for row in rows]
            assert len(batch) == total == shards[0].totals[step]
            assert all(len(rows) == 1 and rows[0] in batch for rows, size in parts if not size)
            per_replica = np.concatenate([shard.sizes[step].sum(axis=1) for shard in shards])
            assert np.ptp(per_replica) <= 1
            yield batch


any_pieces = st.lists(st.integers(1, 20), min_size=1, max_size=5)


@given(any_pieces, st.integers(1, 25), any_cut, st.booleans(), st.integers(1, 5))
def test_batches_depend_on_neither_workers_nor_blocks_nor_runs(pieces, size, cut, shuffle, per_run):
    def epochs(pieces, cut, per_run):
        feed = feed_of(pieces, size, shuffle=shuffle)
        stream = Stream(feed, feed.start, cut, 2)
        assert stream.steps_left(2) == 2 * -(-sum(pieces) // size)
        return list(batches(stream, 2, per_run))

    dealt = epochs(pieces, cut, per_run)
    assert dealt == epochs([sum(pieces)], Cut(1, 1, 1), 100)
    rows = [row for batch in dealt for row in batch]
    for epoch in (rows[: sum(pieces)], rows[sum(pieces) :]):
        assert (sorted(epoch) if shuffle else epoch) == list(range(sum(pieces)))


@given(any_pieces, st.integers(2, 9), any_cut, st.booleans())
def test_resuming_from_every_position(pieces, size, cut, drop_remainder):
    feed = feed_of([size, *pieces], size, shuffle=True, drop_remainder=drop_remainder)
    stream = Stream(feed, feed.start, Cut(2, 1, 1), 2)
    whole, cursors = [], [feed.start]
    for batch in batches(stream, 2, 1):
        whole.append(batch)
        cursors.append(stream.cursor)
    assert not drop_remainder or {len(batch) for batch in whole} == {size}
    for done, cursor in enumerate(cursors):
        resumed = Stream(feed, cursor, cut, 2)
        assert resumed.steps_left(2) == len(whole) - done
        assert list(batches(resumed, 2)) == whole[done:]


@given(any_pieces, st.integers(1, 9), st.integers(1, 9))
def test_a_new_batch_size_mid_epoch_still_gives_every_row_once(pieces, old, new):
    before, after = (feed_of([10, *pieces], size, shuffle=True) for size in (old, new))
    stream = Stream(before, before.start, Cut(2, 1, 1), 1)
    rows = next(batches(stream, 1, 1))
    stream = Stream(after, dataclasses.replace(stream.cursor, batch_size=new), Cut(3, 1, 1), 1)
    rows += [row for batch in batches(stream, 1) for row in batch]
    assert sorted(rows) == list(range(10 + sum(pieces)))


def test_pieces_are_read_once_and_only_when_needed():
    reads = []
    feed = feed_of([16] * 10, 4, reads=reads)
    stream = Stream(feed, dataclasses.replace(feed.start, position=128), Cut(2, 1, 1), 3)
    list(batches(stream, 1))
    assert set(reads) <= {8, 9, 0, 1}
    list(batches(stream, 3))
    assert sorted(reads) == list(range(10))
