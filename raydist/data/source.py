"""What every kind of source comes down to: counted pieces of rows that can be read one by one."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from raydist.data import columns as cols
from raydist.data.layout import Columns
from raydist.data.tasks import Handle

# Enough to learn shapes and sizes from, and few enough to go to every worker.
SAMPLE_ROWS = 8


@dataclass(frozen=True)
class Piece:
    """Consecutive rows, which `read(*inputs)` returns. `in_driver` rows need no task."""

    rows: int
    read: Callable[..., Columns]
    inputs: Sequence[Handle] = ()
    in_driver: bool = False


@dataclass(frozen=True)
class Source:
    pieces: Sequence[Piece]
    sample: Columns

    @property
    def rows(self) -> int:
        return sum(piece.rows for piece in self.pieces)


def read_blocks(read: Callable[..., Columns], bounds: Sequence[int], *inputs: Any) -> list[Columns]:
    """Reads a piece, and cuts it at `bounds`."""
    columns = read(*inputs)
    return [cols.cut(columns, start, stop) for start, stop in itertools.pairwise(bounds)]
