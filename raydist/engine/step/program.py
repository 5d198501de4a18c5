"""`Program`: one process's step on a whole batch, as data. `BatchForm` is what it was traced for."""

import dataclasses
from collections.abc import Callable, Mapping

from raydist.engine.partition.graph import Graph, Value
from raydist.engine.partition.partition import Operand
from raydist.engine.types import Nest, Optimizer, Tensor, Variable

ROWS = "rows"
"""The name of the open size that is the global batch's rows."""
WRITES = {
    "AssignVariableOp": "assign",
    "AssignAddVariableOp": "assign_add",
    "AssignSubVariableOp": "assign_sub",
    **{
        f"ResourceScatter{op}": f"scatter_{op.lower()}"
        for op in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Update")
    },
}
"""The ops that can write to an aggregated variable, and the variable's method for each."""


@dataclasses.dataclass(frozen=True)
class BatchForm:
    """The types and shapes of a global batch. It can be hashed and pickled.

    Attributes:
        text: Stands for `spec` in comparisons.
        spec: A dataset's element, or else the inputs, labels and weights; and then the features.
        is_element: Which of those it is.
        operands: The shape and the cut of each dense tensor of which the batch is made.
        no_inputs: Why the columns give the model no inputs, if they don't.
    """

    text: str
    spec: Nest = dataclasses.field(compare=False, repr=False)
    is_element: bool
    operands: tuple[Operand, ...]
    no_inputs: str = ""


@dataclasses.dataclass
class Program:
    """A traced step. Only `resources` and `updates` hold objects of the process that traced it.

    Attributes:
        graph: Takes the batch's tensors, the steps done, and the rows of the input's first
            batch. It gives a float64 scalar for each of `names`.
        lasts: Those names of which the last step's value is reported, and no mean.
        results: Gives the metrics, by `result_names`, when a run ends. Each of its inputs is the
            output of a read of a variable in `summed`, and takes that variable's total.
        resources: By the graphs' numbers: a variable, or the handle of a table or the like.
        summed: By their numbers, the variables of which each replica holds a term.
        aggregated: Likewise, the aggregation of those to which each replica writes what its rows give.
        updates: By the "update" of an "apply" node, the optimizer and the weights that it is given.
            Its "counts" say how many tensors each one's gradient is: none, one, or two if sparse.
            If it "is_in_graph", the graph has the update's ops, and the node gets only `is_spoilt`.
    """

    graph: Graph
    names: list[str]
    lasts: frozenset[str]
    results: Graph
    result_names: list[str]
    resources: list[Variable | Tensor]
    summed: dict[int, Value]
    aggregated: Mapping[int, str]
    updates: list[tuple[Optimizer, list[Variable]]]

    def used_whole(self) -> set[int]:
        """Returns the numbers of the resources that TensorFlow's own ops use, and not only seams."""
        nodes = [*self.graph.walk(), *self.results.walk()]
        return {number for node in nodes if node.definition for number in node.reads if number >= 0}

    def sparse_weights(self) -> set[int]:
        """Returns the ids of the weights that get a sparse gradient."""
        updates = [node.attrs for node in self.graph.walk() if node.op == "apply"]
        updates = [attrs for attrs in updates if not attrs["is_in_graph"]]
        return {
            id(weight)
            for attrs in updates
            for weight, count in zip(self.updates[attrs["update"]][1], attrs["counts"], strict=True)
            if count == 2
        }


Trace = Callable[[BatchForm, bool], Program]
"""Returns the step of training, or with `False` that of evaluation. It raises what the step does."""
