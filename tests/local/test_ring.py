"""The ring between CPU workers, with a thread for each."""

import socket
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from raydist.engine.comm.ring import Ring
from raydist.messages import RING_BROKEN, WorkerConfig


def on_each(count, shared, fn, before=lambda addresses: None):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    addresses = tuple(each.getsockname() for each in listeners)
    before(addresses)

    def work(rank):
        config = WorkerConfig(
            rank, (), 1, 1, ring=addresses, secret=b"0123456789abcdef", on_one_node=shared
        )
        return fn(rank, Ring(config, listeners[rank]))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


@pytest.mark.parametrize("count", [2, 3, 5])
def test_sums_are_right_and_the_same_bits_on_every_worker_and_transport(count):
    rng = np.random.default_rng(0)
    shapes = [
        ((), "int64"),
        ((0,), "float32"),
        ((3, 1), "float64"),
        ((7,), ml_dtypes.bfloat16),
        ((2_000_003,), "float32"),
    ]
    arrays = [(rng.normal(size=(count, *shape)) * 9).astype(kind) for shape, kind in shapes]

    def work(rank, ring):
        return (
            [ring.sum(each[rank, ...]) for each in arrays],
            ring.gather(arrays[-1][rank]),
            ring.sent,
        )

    results = on_each(count, True, work) + on_each(count, False, work)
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
        return [ring.join(ring.reduce_scatter(each[rank], bounds), bounds) for each in vectors]

    for results in on_each(3, shared, work):
        np.testing.assert_array_equal(results, vectors.sum(1))
