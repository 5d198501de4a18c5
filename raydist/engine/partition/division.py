"""`Division`: which rows each replica has, of the batch and of any other axis that is divided."""

import dataclasses
from typing import Any

import tensorflow as tf

from raydist.engine.partition import shares
from raydist.engine.partition.builder import Builder, Scalar
from raydist.engine.partition.graph import Value
from raydist.engine.partition.shares import Number, Padding, Share
from raydist.engine.partition.sizes import Size
from raydist.engine.types import Tensor


@dataclasses.dataclass(frozen=True)
class Layout:
    """Among how many a batch is divided.

    Attributes:
        microbatches: The parts that each replica computes one after the other.
        has_empty: Whether some part of the batch has no rows, or if shapes are fixed too few.
        fixed_rows: What each replica's rows are padded to, if all shapes must be fixed.
    """

    replicas: int = 1
    microbatches: int = 1
    has_empty: bool = False
    fixed_rows: int = 0

    @property
    def pieces(self) -> int:
        return self.replicas * self.microbatches


@dataclasses.dataclass(frozen=True)
class RowGroupDivision:
    """How the inputs with one length come divided.

    Attributes:
        input: The number of the first of them. The graph is given its "first" row and its "count".
        is_batch: Whether they have the batch's rows, of which the `Layout` speaks.
    """

    input: int
    is_batch: bool


class Division:
    """The shares of one graph.

    Args:
        blocks: By their length, the inputs that come divided.
        is_even: Whether each micro-batch is one stretch of the batch, whatever rows a replica came with.
    """

    def __init__(
        self,
        builder: Builder,
        layout: Layout,
        blocks: dict[Size, RowGroupDivision],
        *,
        is_even: bool,
    ) -> None:
        self._builder = builder
        self._layout = layout
        self._blocks = blocks
        self._is_even = is_even
        self._shares: dict[tuple[Size, bool], Share] = {}
        self.replica: Scalar = builder.given("replica") if layout.replicas > 1 else 0
        self.turn: Scalar = builder.given("turn") if layout.microbatches > 1 else 0
        self.piece = self.replica
        if layout.microbatches > 1:
            self.piece = builder.number(_piece, self.replica, layout.microbatches, self.turn)

    def block(self, rows: Size) -> Share:
        """Returns the rows that a replica is given."""
        if (rows, True) not in self._shares:
            block = self._blocks[rows]
            layout = self._layout
            total = self._builder.size(rows)
            first, count = (self._builder.given(x, block.input) for x in ("first", "count"))
            if layout.replicas == 1 and not layout.fixed_rows:
                made = self._share(0, total, total, may_be_empty=False)
            elif layout.fixed_rows:
                size = layout.fixed_rows
                made = self._share(first, count if layout.has_empty else size, total, fixed=size)
            else:
                made = self._share(first, count, total, may_be_empty=self._may_be_empty(rows))
            self._shares[rows, True] = made
        return self._shares[rows, True]

    def share(self, rows: Size) -> Share:
        """Returns the rows that a replica computes at once."""
        if (rows, False) not in self._shares:
            is_given = rows in self._blocks and not self._is_even
            self._shares[rows, False] = self._of_block(rows) if is_given else self._even(rows)
        return self._shares[rows, False]

    def part(self, block: Value, rows: Size, gives: Value) -> Value | None:
        """Returns that share of an input, unless the replica has to ask the others for it."""
        if self._is_even or self._layout.microbatches == 1:
            return None if self._is_even else block
        arguments = self.block(rows), self.share(rows), block
        return self._builder.call(_within, *arguments, gives=gives)  # type: ignore[no-any-return]

    def _of_block(self, rows: Size) -> Share:
        block = self.block(rows)
        turns = self._layout.microbatches
        if turns == 1:
            return block
        start, count = self._part(block.count, turns, self.turn)
        first = self._builder.number(_start, block.first, start, count)
        return self._share(first, count, block.total, may_be_empty=self._may_be_empty(rows))

    def _even(self, rows: Size) -> Share:
        layout = self._layout
        total = self._builder.size(rows)
        before, together = self._part(total, layout.microbatches, self.turn)
        start, count = self._part(together, layout.replicas, self.replica)
        first = self._builder.number(_start, 0, self._builder.number(_sum, before, start), count)
        if layout.fixed_rows and isinstance(total, int):
            size = -(-total // layout.pieces)
            return self._share(first, count if total % layout.pieces else size, total, fixed=size)
        return self._share(first, count, total, may_be_empty=self._may_be_empty(rows))

    def _may_be_empty(self, rows: Size) -> bool:
        if rows in self._blocks:
            return self._layout.has_empty or not self._blocks[rows].is_batch
        return not isinstance(rows, int) or rows < self._layout.pieces

    def _part(self, total: Any, ways: int, index: Scalar) -> tuple[Any, Any]:
        if ways == 1:
            return 0, total
        gives = [Value(tf.int32, ()), Value(tf.int32, ())]
        return tuple(self._builder.on_host(shares.even, total, ways, index, gives=gives))

    def _share(
        self, first: Any, count: Any, total: Any, *, may_be_empty: bool = False, fixed: int = 0
    ) -> Share:
        size, padding = (fixed, Padding.FIXED) if fixed else (count, Padding.NONE)
        if may_be_empty:
            size = self._builder.number(_at_least_one, count, total)
            padding = Padding.STAND_IN
        return Share(first, count, size, total, self.piece, self._layout.pieces, padding)


def _piece(replica: Number, turns: int, turn: Number) -> Number:
    return replica * turns + turn


def _sum(one: Number, other: Number) -> Number:
    return one + other


def _start(first: Number, start: Number, count: Number) -> Number:
    """A part with no rows takes the first row that is at hand as its stand-in."""
    return first + start * shares.least(count, 1)


def _at_least_one(count: Number, total: Number) -> Number:
    return shares.least(shares.most(count, 1), total)


def _within(block: Share, share: Share, tensor: Tensor) -> Tensor:
    start = share.first - block.first
    return tensor[start : start + share.size]
