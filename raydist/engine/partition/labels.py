"""What a rule is: labels on an op's axes, as in an einsum.

Axes with one label are sharded together. An output that lacks the label is a partial sum, and an
axis that has no label is never sharded.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from raydist.engine.partition import contents
from raydist.engine.partition.graph import Node, Value
from raydist.engine.partition.sizes import Shape, Size
from raydist.engine.types import Array, Function


class Scaled(NamedTuple):
    """The label of an axis that holds `times / over` of the labelled axis, end to end."""

    name: Hashable
    times: Size = 1
    over: Size = 1


Labels = Sequence[Hashable | Scaled | None]
OPAQUE: Labels = (None,)
"""Stands for the labels of a kernel's scratch space, whose parts can't be put together."""


class AxisCount(NamedTuple):
    """A number in an operand, such as a shape, that counts along the sharded axis."""

    operand: int
    position: int
    size: Size


class Merge(NamedTuple):
    """How to reduce over a sharded axis, where the op's own results can't just be added.

    Attributes:
        terms: Takes the replica's `Share`, its `Sharded` axis and its inputs, and gives one term.
        finish: Takes the sum of all terms, and the first input's whole shape and type. It gives
            the outputs.
        length: How many tensors like an output a term holds, if not one for each piece.
        dtype: That of a term, if it is not the first input's.
    """

    terms: Function
    finish: Function
    length: int = 0
    dtype: Any = None


@dataclasses.dataclass
class Rule:
    """How one op may be divided.

    Attributes:
        inputs: The labels of each input's axes. Inputs that are left out are always whole.
        outputs: Those of each output's.
        locked: The labels that only tell an output's shape, and are never sharded.
        shapes: Each output's shape, where the labels don't tell it.
        entries: By an axis of the first output, the operands to adjust if that one is sharded.
        is_mean: Whether each part of a partial sum counts by its share of the rows.
        merge: Takes the place of adding up a partial sum.
        fn: Takes the place of the op.
        local_fn: Takes its place if it is divided. It also gets the `Share` and the `Sharded` axis.
        follows_first: Whether it is divided exactly as its first input is.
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
    """A rule needs a rank or an operand that is not known until the step runs."""


class Known(Protocol):
    shapes: dict[Value, Shape]
    contents: dict[Value, Array]


class Op:
    """What a rule may ask of a node. Whatever is not known raises `UnknownError`."""

    def __init__(self, node: Node, known: Known) -> None:
        self.node = node
        self.attrs = node.attrs
        self._known = known
        self.input_count = len(node.inputs)
        self.output_count = len(node.outputs)

    def shape(self, at: int) -> tuple[Size, ...]:
        return _known(self._known.shapes[self.node.inputs[at]])  # type: ignore[no-any-return]

    def axes(self, at: int) -> list[int]:
        return list(range(len(self.shape(at))))

    def output_rank(self, at: int = 0) -> int:
        return len(_known(self.node.outputs[at].shape))

    def entries(self, at: int) -> list[contents.Element]:
        """Returns the values of a small integer operand, flat. Some may be `None`."""
        content = self._known.contents.get(self.node.inputs[at])
        if content is not None:
            return list(content.flat)
        shape = self.shape(at)
        if len(shape) > 1 or not all(isinstance(size, int) for size in shape):
            raise UnknownError
        return [None] * (int(shape[0]) if shape else 1)  # type: ignore[arg-type]

    def sizes(self, at: int) -> list[Size | None]:
        """Returns the values of an operand that is a shape. One that is -1 is not known."""
        return [None if isinstance(x, int) and x < 0 else x for x in self.entries(at)]

    def numbers(self, at: int) -> list[int]:
        return _known(contents.numbers(self._known.contents.get(self.node.inputs[at])))  # type: ignore[no-any-return]

    def axes_in(self, at: int, rank: int) -> list[int]:
        """Returns the axes that an operand names, counted from the front."""
        axes = self.numbers(at)
        if not all(-rank <= axis < rank for axis in axes):
            raise UnknownError
        return [axis % rank for axis in axes]


def _known(value: Any) -> Any:
    if value is None:
        raise UnknownError
    return value
