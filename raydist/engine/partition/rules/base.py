"""Defines what a sharding rule is, and holds the table of rules.

To add a rule, read the docstrings of `rule`, `Rule` and `Op`.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from raydist.engine.partition import constant_folding, sizes
from raydist.engine.partition.graph import Node, Value
from raydist.engine.partition.sizes import Shape, Size
from raydist.engine.types import Array, Function

T = TypeVar("T")


class Scaled(NamedTuple):
    """Labels an axis that holds `times / over` copies of the axis `name`, end to end.

    For example, tiling an axis with label 0 three times gives an axis with `Scaled(0, 3)`.
    """

    name: Hashable
    times: Size = 1
    over: Size = 1


Labels = Sequence[Hashable | Scaled | None]
OPAQUE: Labels = (None,)
"""These are the labels of a kernel's scratch space, whose shards can't be gathered."""


class AxisCount(NamedTuple):
    """Points to a number in an integer input, such as a shape, that counts along a sharded axis.

    Each replica replaces that number with its local length.

    Attributes:
        operand: The index of the input.
        position: The index of the number in that input.
        size: The number's global value.
    """

    operand: int
    position: int
    size: Size


class Merge(NamedTuple):
    """Reduces over a sharded axis with one all-sum, for an op whose results can't just be added.

    Attributes:
        terms: Is called as `terms(share, sharded, *inputs)`, with the replica's `Share` and
            `Sharded` placement. It returns one term, of shape `[length, *output_shape]`.
        finish: Is called as `finish(total, shape, dtype)`, with the sum of all terms, and the first
            input's global shape and dtype. It returns the op's outputs as a list.
        length: The length of a term's first axis. With 0, it is the number of pieces.
        dtype: A term's dtype, if it differs from the first input's.
    """

    terms: Function
    finish: Function
    length: int = 0
    dtype: Any = None


@dataclasses.dataclass
class Rule:
    """Says how one op may be sharded, by labelling the axes of its tensors as an einsum does.

    A label is any hashable value: usually an axis number, or a word such as "row". The partitioner
    picks one label to shard, and each replica runs the op on its shards:

    - Every input and output axis with that label is sharded alike.
    - An input without that label is replicated.
    - An output without that label is a partial sum: the replicas' results are added up.
    - An axis whose label is `None` or `locked` is never sharded.

    So lock every label along which the op mixes values, unless it simply sums them. Most rules need
    only the first three fields.

    Examples:
        Rule([["i", "j"], ["j", "k"]], [["i", "k"]])  # MatMul: sharding "j" gives a partial sum.
        Rule([[0, 1]], [[0, 1]], locked=[1])  # Softmax over the last axis of a matrix.

    Attributes:
        inputs: For each input, the labels of its axes. Trailing inputs and trailing axes may be
            left out, and then have no label. A label may be `Scaled`.
        outputs: For every output, the labels of its axes.
        locked: The labels that are never sharded. They still carry sizes to the outputs.
        shapes: For every output, its global shape, if the labels don't tell it. A size that is
            `None` comes from the input axis with the same label, if there is one.
        entries: For an op with an input that holds a shape or bounds: by each axis of the first
            output, the numbers to make local if that axis is sharded. See `shape_entries`.
        is_mean: Whether the op averages over the sharded axis. Each replica's result is then
            weighted by its fraction of the rows before it is added.
        merge: Replaces the partial sum, for a reduction such as a maximum.
        fn: Is called as `fn(*inputs)` in place of the op, sharded or not.
        local_fn: Is called as `local_fn(share, sharded, *inputs)` in place of a sharded op, with
            the replica's `Share` and the first `Sharded` placement among the outputs and inputs.
        follows_first: Whether the op is sharded only when, and as, its first input is.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    locked: Sequence[Hashable] = ()
    shapes: Sequence[Sequence[Size | None]] = ()
    entries: Mapping[int, Sequence[AxisCount]] = dataclasses.field(default_factory=dict)
    is_mean: bool = False
    merge: Merge | None = None
    fn: Function | None = None
    local_fn: Function | None = None
    follows_first: bool = False


class UnknownError(Exception):
    """Signals that a rule needs a rank or an input's value that is unknown until the step runs."""


class Known(Protocol):
    """Holds the inferred shapes and small integer tensors that an `Op` reads. See `Shapes`."""

    shapes: dict[Value, Shape]
    contents: dict[Value, Array]


class Op:
    """Tells a rule what is known of one node before the step runs.

    Each method takes the index `at` of an input, except `output_rank`. A size is an `int`, or a
    symbolic `Product` such as the batch's rows: compare sizes with `==`, and compute with the
    functions of `sizes`. A method raises `UnknownError` if the answer is not known. A rule needn't
    catch that: the node is then computed whole.

    Attributes:
        node: The node. `node.op` is its type, for a rule that serves several types.
        attrs: The op's attributes as Python values, by their names in `tf.raw_ops`. One that has
            its default value may be missing.
        input_count: The number of inputs, which are in the order of `tf.raw_ops`.
        output_count: The number of outputs.
    """

    def __init__(self, node: Node, known: Known) -> None:
        self.node = node
        self.attrs = node.attrs
        self._known = known
        self.input_count = len(node.inputs)
        self.output_count = len(node.outputs)

    def shape(self, at: int) -> tuple[Size, ...]:
        """Returns an input's global shape."""
        return _known(self._known.shapes[self.node.inputs[at]])

    def axes(self, at: int) -> list[int]:
        """Returns `[0, ..., rank - 1]` for an input, which gives each axis a label of its own."""
        return list(range(len(self.shape(at))))

    def output_rank(self, at: int = 0) -> int:
        """Returns the static rank of the output `at`."""
        return len(_known(self.node.outputs[at].shape))

    def entries(self, at: int) -> list[constant_folding.Element]:
        """Returns the values of a small integer input, flattened. An unknown value is `None`."""
        content = self._known.contents.get(self.node.inputs[at])
        if content is not None:
            return list(content.flat)
        shape = self.shape(at)
        if len(shape) > 1 or not all(isinstance(size, int) for size in shape):
            raise UnknownError
        return [None] * (int(shape[0]) if shape else 1)  # type: ignore[arg-type]

    def sizes(self, at: int) -> list[Size | None]:
        """Returns the values of an input that holds a shape, with `None` for -1 or unknown."""
        return [None if isinstance(x, int) and x < 0 else x for x in self.entries(at)]

    def numbers(self, at: int) -> list[int]:
        """Returns the values of a small integer input, flattened. All must be constants."""
        return _known(constant_folding.numbers(self._known.contents.get(self.node.inputs[at])))

    def axes_in(self, at: int, rank: int) -> list[int]:
        """Returns the axes that an input lists, made non-negative for a tensor of this rank."""
        axes = self.numbers(at)
        if not all(-rank <= axis < rank for axis in axes):
            raise UnknownError
        return [axis % rank for axis in axes]


def _known(value: T | None) -> T:
    if value is None:
        raise UnknownError
    return value


MakeRule = Callable[[Op], Rule | None]
RULES: dict[str, MakeRule] = {}


def rule_for(node: Node, known: Known) -> Rule | None:
    """Returns the node's rule, or `None` if there is none or it needs something unknown."""
    make = RULES.get(node.op)
    try:
        return make(Op(node, known)) if make else None
    except UnknownError:
        return None


def rule(names: str) -> Callable[[MakeRule], MakeRule]:
    """Registers the decorated function as the sharding rule of some op types.

    `names` has the types, such as "MatMul", separated by whitespace. The function is called with an
    `Op` for each such node. It returns a `Rule`, or `None` for any use that it can't prove right.
    With `None` the node is computed whole on each replica, which is slow but never wrong. A type in
    lower case, such as "moments", is not TensorFlow's: raydist puts that node into the graph.

    Example:
        @rule("Cumsum Cumprod")
        def _along_axes(op: Op) -> Rule:
            # These ops mix values along the axis that their second input names.
            return Rule([op.axes(0)], [op.axes(0)], locked=op.axes_in(1, len(op.shape(0))))

    Put the function in a module that `rules/__init__.py` imports, and add a case for each type to
    `tests/local/partition/rule_cases.py`. `pytest tests/local/partition/test_rules.py` then
    compares the sharded op with the whole one.
    """

    def enter(make: MakeRule) -> MakeRule:
        RULES.update(dict.fromkeys(names.split(), make))
        return make

    return enter


def aligned(*shapes: Sequence[Size]) -> tuple[list[list[Hashable]], list[Size]]:
    """Returns the labels of each shape under NumPy's broadcasting, and the broadcast shape.

    An axis's label is its number in the result. An axis of length 1 has none.
    """
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    labels: list[list[Hashable]] = []
    for shape in shapes:
        axes = range(rank - len(shape), rank)
        for axis, size in zip(axes, shape, strict=True):
            result[axis] = sizes.broadcast(result[axis], size)
        labels.append([None if n == 1 else axis for axis, n in zip(axes, shape, strict=True)])
    return labels, result


def shape_entries(operand: int, shape: Sequence[Size | None]) -> dict[int, list[AxisCount]]:
    """Returns `Rule.entries` for an op whose input `operand` holds the output's shape."""
    return {at: [AxisCount(operand, at, size)] for at, size in enumerate(shape) if size is not None}
