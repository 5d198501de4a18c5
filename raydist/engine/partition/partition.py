"""`Partition`: the pass as a whole, from one process's graph to each replica's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

from raydist.engine.partition import sizes
from raydist.engine.partition.costs import Costs
from raydist.engine.partition.division import Layout, RowGroupDivision
from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.partition.lowering import Lowering, Origins
from raydist.engine.partition.placement import Plan
from raydist.engine.partition.schedule import schedule
from raydist.engine.partition.shapes import Shapes
from raydist.engine.partition.sizes import Size


@dataclasses.dataclass(frozen=True)
class Operand:
    """How an input of the graph comes to a replica.

    Attributes:
        shape: That of the whole. A string names an open size, which the replica is given. `None` is
            one that it reads from the tensor.
        cut: A replica has some of the batch's "rows", a "share" of another length, or the "whole".
    """

    shape: tuple[int | str | None, ...]
    cut: Literal["rows", "share", "whole"] = "whole"


class Partition:
    """The analysis of one graph for some number of replicas and micro-batches.

    Args:
        summed: By their numbers, the type and shape of the variables of which each replica holds a term.
        aggregated: Likewise, the aggregation of those to which each replica writes what its rows give.
    """

    def __init__(
        self,
        graph: Graph,
        operands: Sequence[Operand],
        layout: Layout,
        summed: Mapping[int, Value] | None = None,
        aggregated: Mapping[int, str] | None = None,
    ) -> None:
        self.graph = graph
        self._aggregated = aggregated or {}
        self.origins: dict[Graph, Origins] = {}
        self._is_one_piece = layout.pieces == 1
        shapes = [
            [sizes.of(x) if isinstance(x, str) else x for x in each.shape] for each in operands
        ]
        self.known = Shapes(graph, shapes)
        self._blocks: dict[Size, RowGroupDivision] = {}
        sharded = []
        for at, (value, operand) in enumerate(zip(graph.inputs, operands, strict=True)):
            if operand.cut != "whole" and (shape := self.known.shapes[value]):
                self._blocks.setdefault(shape[0], RowGroupDivision(at, operand.cut == "rows"))
                sharded.append(value)
        # Padding is masked where rows are summed, so one padded replica is divided too.
        pieces = max(layout.pieces, 2) if layout.fixed_rows else layout.pieces
        takes_turns = layout.microbatches > 1
        self.plan = Plan(graph, self.known, sharded, summed or {}, pieces, takes_turns=takes_turns)

    def arithmetic(self, sizes: Mapping[str, int]) -> dict[Node, int]:
        """Returns an estimate for each node, if the open sizes that it is given have these values."""
        costs = Costs(self.known, sizes)
        return {node: costs.arithmetic(node) * runs for node, runs in costs.runs(self.graph)}

    def is_repeated(self, node: Node) -> bool:
        return not self._is_one_piece and self.plan.way(node).rows is None

    def divided(self, sizes: Mapping[str, int]) -> float:
        """Returns the share of the arithmetic that is divided among the replicas."""
        work = self.arithmetic(sizes)
        repeated = sum(amount for node, amount in work.items() if self.is_repeated(node))
        return 1 - repeated / max(sum(work.values()), 1)

    def for_replicas(self, layout: Layout) -> Graph:
        """Returns the graph that each runs. Only `has_empty` may differ from the first layout's."""
        lowered = Lowering(
            self.graph, self.known, self.plan, layout, self._blocks, self._aggregated
        )
        schedule(lowered.graph, takes_turns=layout.microbatches > 1)
        self.origins[lowered.graph] = lowered.origins
        return lowered.graph
