"""Which worker gives which piece of a state."""

from hypothesis import given
from hypothesis import strategies as st

from raydist.checkpoint import arrays
from raydist.checkpoint.arrays import PIECE_BYTES, OnWorker, Piece
from raydist.cluster import object_store
from raydist.driver.state import transfer


@given(st.lists(st.integers(0, 5 * PIECE_BYTES), max_size=9), st.integers(1, 5))
def test_each_byte_is_given_once_and_the_workers_give_evenly(sizes, workers):
    replicated = {str(at): size for at, size in enumerate(sizes)}
    shard = Piece("table", 0, 1000, OnWorker(workers - 1))
    chiefs = Piece("loose", 0, 9, OnWorker(0))
    pieces = [
        Piece(key, span.start, span.stop, OnWorker(0))
        for key, size in replicated.items()
        for span in arrays.spans(0, size)
    ]
    by_rank = transfer.assign([*pieces, shard, chiefs], replicated, workers)
    assert shard in by_rank[-1] and chiefs in by_rank[0]
    for key, size in replicated.items():
        spans = sorted((p.start, p.stop) for own in by_rank for p in own if p.key == key)
        assert [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), size]
    loads = [sum(piece.size for piece in own) for own in by_rank]
    assert max(loads) - min(loads) <= PIECE_BYTES
    for rank, own in enumerate(by_rank):
        assert all(piece.location.rank == rank for piece in own)
        batches = object_store.batches(own)
        assert [piece for batch in batches for piece in batch] == own
        assert all(sum(piece.size for piece in batch) <= PIECE_BYTES for batch in batches)
