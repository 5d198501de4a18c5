"""Estimates the arithmetic and the tensor sizes of a graph. No result depends on these."""

import math
from collections.abc import Iterator, Mapping

from raydist.engine.partition import containers
from raydist.engine.partition.graph import Graph, Node, Value
from raydist.engine.partition.shapes import Shapes
from raydist.engine.partition.sizes import Axis, Formula, Size, Symbol, symbols_in

# These are assumed for a symbolic size, and for a loop's iterations, if nothing tells more.
_DEFAULT_SIZE = 64
_DEFAULT_ITERATIONS = 16
_PRODUCTS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_FACTORIZATIONS = (
    *("Svd", "Qr", "Lu", "Eig", "SelfAdjointEigV2", "Cholesky", "MatrixInverse", "MatrixSolve"),
    *("MatrixDeterminant", "LogMatrixDeterminant", "MatrixSquareRoot"),
)
_LOOKUPS = ("ResourceGather", "lookup")
_FREE = (
    *("Const", "constant", "resource", "ReadVariableOp", "AssignVariableOp", "apply", "Reshape"),
    *("ExpandDims", "Squeeze", "EnsureShape", "Shape", "ShapeN", "Size", "Rank", "next_draw"),
)


def is_heavy(node: Node) -> bool:
    """Returns whether the node is worth sharding even if none of its inputs is sharded."""
    return (
        node.op in _PRODUCTS or node.op in _LOOKUPS or node.op.startswith((*_CONVOLUTIONS, "Cudnn"))
    )


class Costs:
    """Estimates the costs of one graph's nodes, given the `values` of its named sizes."""

    def __init__(self, known: Shapes, values: Mapping[str, int] | None = None) -> None:
        self._known = known
        self._values = values or {}

    def number(self, size: Size) -> int:
        """Returns an estimate of a symbolic size."""
        if isinstance(size, int):
            return size
        return size.factor * math.prod(self._symbol(x) ** power for x, power in size.powers)

    def _symbol(self, symbol: Symbol) -> int:
        if isinstance(symbol, Formula):
            operands = list(map(self.number, symbol.operands))
            if symbol.op == "quotient":
                return operands[0] // operands[1]
            return sum(operands) if symbol.op == "sum" else max(operands)
        return self._values.get(symbol, _DEFAULT_SIZE) if isinstance(symbol, str) else _DEFAULT_SIZE

    def shape(self, value: Value) -> list[int]:
        """Returns an estimate of a tensor's global shape."""
        return list(map(self.number, self._known.shapes[value] or ()))

    def elements(self, value: Value) -> int:
        """Returns an estimate of the number of a tensor's elements."""
        shape = self._known.shapes[value] or ()
        unknown = [size for size in shape if any(isinstance(x, Axis) for x in symbols_in(size))]
        # Where many sizes are unknown, most are small, so only three of them count.
        discount: int = _DEFAULT_SIZE ** max(len(unknown) - 3, 0)
        return -(-math.prod(self.shape(value)) // discount)

    def runs(self, graph: Graph, times: int = 1) -> Iterator[tuple[Node, int]]:
        """Yields each node, and how often it runs in a step. Every branch is assumed to run."""
        for node in graph.nodes:
            yield node, times
            for body in node.bodies:
                yield from self.runs(body, times * self.iterations(node))

    def iterations(self, node: Node) -> int:
        """Estimates how often a node runs its bodies. A loop's condition tells by its bound."""
        if node.op != "While":
            return 1
        bounds = [
            self._bound(test.inputs[1])
            for test in node.bodies[0].nodes
            if test.op == "Less" and test.inputs[0] in node.bodies[0].inputs
        ]
        return min(filter(None, bounds), default=_DEFAULT_ITERATIONS)

    def _bound(self, value: Value) -> int | None:
        content = self._known.contents.get(value)
        source = value.node
        if content is not None and content.size == 1 and content.item() is not None:
            return max(self.number(content.item()), 0)
        # A gradient's loop counts up to where the forward loop stopped.
        return self.iterations(source) if source and source.op == "While" else None

    def arithmetic(self, node: Node) -> int:
        """Estimates a node's multiplications and additions, or else its largest tensor's size."""
        is_folded = all(output in self._known.contents for output in node.outputs)
        if node.op in _FREE or node.bodies or containers.access_of(node) is not None:
            return 0
        if is_folded and node.outputs:
            return 0
        if node.op.startswith(_CONVOLUTIONS):
            return self._convolution(node)
        if node.op in _FACTORIZATIONS:
            return (
                4 * self.elements(node.inputs[0]) * min(self.shape(node.inputs[0])[-2:], default=1)
            )
        if node.op.startswith("CudnnRNN"):
            each = 2 * math.prod(self.shape(node.inputs[0])[:2]) * self.elements(node.inputs[3])
            return 2 * each if "Backprop" in node.op else each
        rule = self._known.rules.get(node)
        if node.op in _PRODUCTS and rule:
            pairs = zip(rule.inputs, map(self.shape, node.inputs), strict=True)
            lengths = {x: n for labels, shape in pairs for x, n in zip(labels, shape, strict=True)}
            return 2 * math.prod(lengths.values())
        skips_input = node.op.startswith("Gather") or node.op.endswith("Slice")
        touched = node.outputs if skips_input else node.outputs + node.inputs
        return max(map(self.elements, touched), default=0)

    def _convolution(self, node: Node) -> int:
        is_gradient = "Backprop" in node.op
        kernel = self.shape(node.outputs[0] if "Filter" in node.op else node.inputs[1])
        result = self.elements(node.inputs[2] if is_gradient else node.outputs[0])
        return 2 * result * math.prod(kernel[: -2 if "Depthwise" in node.op else -1])
