"""The ring between CPU workers, with a thread for each."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from raydist.engine.comm.links import Link
from raydist.engine.comm.ring import Ring
from raydist.messages import RING_BROKEN, WorkerConfig


def on_each(count, shared, fn, before=lambda addresses: None):
    """`shared` says whether all are on one node, or how many are on each."""
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = tuple(each.getsockname() for each in listeners)
    before(addresses)

    per_node = {True: count, False: 1}.get(shared, shared)
    nodes = tuple(rank // per_node for rank in range(count))

    def work(rank):
        config = WorkerConfig(rank, (), 1, 1, ring=addresses, secret=b"0" * 16, nodes=nodes)
        return fn(rank, Ring(config, listeners[rank]))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@pytest.mark.parametrize("count", [2, 3, 4, 5, 9, 12])
def test_sums_are_right_and_the_same_bits_on_every_worker_and_transport(count):
    rng = np.random.default_rng(0)
    shapes = [
        ((), "int64"),
        ((0,), "float32"),
        ((3, 1), "float64"),
        ((7,), ml_dtypes.bfloat16),
        ((2_000_003 if count < 8 else 100_003,), "float32"),
    ]
    arrays = [(rng.normal(size=(count, *shape)) * 9).astype(kind) for shape, kind in shapes]

    def work(rank, ring):
        return (
            [ring.sum(each[rank, ...]) for each in arrays],
            ring.gather(arrays[-1][rank]),
            ring.sent,
        )

    results = [each for shared in (True, False, 3) for each in on_each(count, shared, work)]
    for sums, gathered, sent in results:
        np.testing.assert_equal(sums, results[0][0])
        np.testing.assert_array_equal(gathered, arrays[-1])
        assert sent == pytest.approx(arrays[-1][0].nbytes * (count - 1) * (1 + 2 / count), rel=1e-3)
    for total, each in zip(results[0][0], arrays, strict=True):
        assert (total.dtype, total.shape) == (each.dtype, each.shape[1:])
        wide = each.astype(float).sum(0)
        np.testing.assert_allclose(
            total.astype(float), wide, atol=0.5 if each.itemsize == 2 else 2e-5
        )


@pytest.mark.parametrize("shared", [True, False])
def test_a_lost_neighbour_is_an_error_and_no_hang(shared):
    def work(rank, ring):
        if rank:
            with pytest.raises(ConnectionError, match=RING_BROKEN):
                ring.sum(np.ones(1 << 21))
        return rank

    assert on_each(2, shared, work) == [0, 1]


def test_a_caller_without_the_secret_is_turned_away():
    def stray(addresses):
        with socket.create_connection(addresses[0]) as caller:
            caller.sendall(b"GET / HTTP/1.1\r\n\r\n")

    assert on_each(2, False, lambda rank, ring: ring.sum(np.array(rank + 1)), stray) == [3, 3]


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("bounds", [[0, 100_000, 300_001, 400_000], [0, 0, 400_000, 400_000]])
def test_parts_are_summed_and_joined_and_no_result_is_written_over(shared, bounds):
    """More results are kept than there are common buffers."""
    vectors = np.random.default_rng(0).integers(0, 99, (5, 3, bounds[-1])).astype("float32")

    def work(rank, ring):
        return [ring.concat(ring.reduce_scatter(each[rank], bounds), bounds) for each in vectors]

    for results in on_each(3, shared, work):
        np.testing.assert_array_equal(results, vectors.sum(1))


@pytest.mark.parametrize("shared", [True, False])
def test_rows_are_gathered_unless_a_worker_has_none(shared):
    rows = np.arange(24.0).reshape(8, 3)

    def work(rank, ring):
        return [ring.gather_rows(np.split(rows, cuts)[rank]) for cuts in ([1, 5], [5, 5])]

    for gathered, refused in on_each(3, shared, work):
        np.testing.assert_array_equal(gathered, rows)
        assert refused.shape == (0, 3)


@pytest.mark.parametrize(("count", "shared"), [(4, True), (6, 2), (8, 2), (9, False), (16, 3)])
def test_parts_of_any_size_reach_their_workers_through_several_levels(count, shared):
    rng = np.random.default_rng(count)
    bounds = [0, *np.cumsum(rng.integers(0, 4, count) * 20_011).tolist()]
    vectors = rng.integers(0, 99, (count, bounds[-1])).astype("float32")

    def work(rank, ring):
        own = ring.reduce_scatter(vectors[rank], bounds)
        return own, ring.concat(own, bounds)

    parts = np.split(vectors.sum(0), bounds[1:-1])
    for part, (own, whole) in zip(parts, on_each(count, shared, work), strict=True):
        np.testing.assert_array_equal(own, part)
        np.testing.assert_array_equal(whole, vectors.sum(0))


@pytest.mark.parametrize(
    ("count", "values", "hops"), [(16, 1 << 17, 7), (12, 1200, 8), (12, 120_000, 22)]
)
def test_a_sum_takes_few_hops_and_a_large_one_sends_little_between_nodes(
    monkeypatch, count, values, hops
):
    """There are four nodes. One ring takes 2 (count - 1) hops, each with 1 / count of the values."""
    sent, hop, own = [], Link.hop, threading.local()

    def noted(link, array, *args):
        if array.dtype == "float32":
            sent.append(array.size * (own.node != next_nodes[link._out.getpeername()]))
        hop(link, array, *args)

    def work(rank, ring):
        own.node = rank * 4 // count
        return ring.sum(np.ones(values, "float32"))

    def note_nodes(addresses):
        next_nodes.update({each: rank * 4 // count for rank, each in enumerate(addresses)})

    next_nodes = {}
    monkeypatch.setattr(Link, "hop", noted)
    np.testing.assert_array_equal(on_each(count, count // 4, work, note_nodes), count)
    assert len(sent) == count * hops
    assert values < 10_000 or sum(sent) / 4 <= 2 * (count - 1) / count * values + 1


def test_between_nodes_a_join_and_a_sum_pass_each_other():
    def work(rank, ring):
        calls = [
            lambda: ring.sum(np.array(rank + 1)),
            lambda: ring.concat(np.array([rank]), [0, 1, 2]),
        ]
        with ThreadPoolExecutor() as pool:
            sent, first = ring.sent, pool.submit(calls[rank])
            while ring.sent == sent:
                time.sleep(0.001)
            return sorted([calls[1 - rank]().tolist(), first.result().tolist()], key=str)

    assert on_each(2, False, work) == [[3, [0, 1]]] * 2
