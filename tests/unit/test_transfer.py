"""Who gives which part of a state."""

from hypothesis import given
from hypothesis import strategies as st

from raydist.checkpoint.arrays import PIECE_BYTES
from raydist.driver.state import transfer
from raydist.messages import Part


@given(st.lists(st.integers(0, 5 * PIECE_BYTES), max_size=9), st.integers(1, 5))
def test_each_byte_is_given_once_and_the_workers_give_evenly(sizes, workers):
    alike = {str(at): size for at, size in enumerate(sizes)}
    shard = Part("table", 0, 1000)
    by_rank = transfer.plan(
        {**alike, "table": 1000, "loose": 9}, {"table": [(workers - 1, shard)]}, alike, workers
    )
    assert shard in by_rank[-1] and Part("loose", 0, 9) in by_rank[0]
    for key, size in alike.items():
        spans = sorted((p.start, p.stop) for own in by_rank for p in own if p.key == key)
        assert [0, *(stop for _, stop in spans)] == [*(start for start, _ in spans), size]
    loads = [sum(part.stop - part.start for part in own) for own in by_rank]
    assert max(loads) - min(loads) <= PIECE_BYTES
    for own in by_rank:
        parcels = transfer.parcels(own)
        assert [part for parcel in parcels for part in parcel] == own
        assert all(sum(p.stop - p.start for p in parcel) <= PIECE_BYTES for parcel in parcels)
