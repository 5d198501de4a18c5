"""`Program`: one process's step on a whole batch, as data. `BatchForm` is what it was traced for."""

import dataclasses
from collections.abc import Callable

from raydist.engine.partition.graph import Graph, Value
from raydist.engine.partition.partition import Operand
from raydist.engine.types import Nest, Optimizer, Tensor, Variable

ROWS = "rows"
"""The name of the open size that is the global batch's rows."""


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
        graph: Takes the batch's tensors, the steps done, the batch's rows and those of the input's
            first batch. It gives a float64 scalar for each of `names`.
        lasts: Those names of which the last step's value is reported, and no mean.
        results: Gives the metrics, by `result_names`, when a run ends. It takes the totals of the
            variables in `summed`, in that order.
        resources: By the graphs' numbers: a variable, or the handle of a table or the like.
        summed: By their numbers, the variables of which each replica holds a term.
        aggregated: The numbers of those to which each replica writes what its own rows give.
        updates: By the "update" of an "apply" node, the optimizer and the weights that it is given.
    """

    graph: Graph
    names: list[str]
    lasts: frozenset[str]
    results: Graph
    result_names: list[str]
    resources: list[Variable | Tensor]
    summed: dict[int, Value]
    aggregated: frozenset[int]
    updates: list[tuple[Optimizer, list[Variable]]]


Trace = Callable[[BatchForm, bool], Program]
"""Returns the step of training, or with `False` that of evaluation. It raises what the step does."""
