"""Holds the rules of ops that treat each row by itself, such as convolutions and cuDNN's RNNs."""

import functools

from raydist.engine.partition.rules import local_ops
from raydist.engine.partition.rules.base import (
    OPAQUE,
    Labels,
    MakeRule,
    Op,
    Rule,
    UnknownError,
    aligned,
    rule,
    shape_entries,
)


def _last_axes_locked(count: int) -> MakeRule:
    """Returns the rule of ops that keep their input's shape, and mix its last `count` axes."""
    return lambda op: Rule([op.axes(0)], [op.axes(0)], locked=op.axes(0)[-count:])


rule("Softmax LogSoftmax FFT IFFT RGBToHSV HSVToRGB AdjustHue AdjustSaturation")(
    _last_axes_locked(1)
)
rule("FFT2D IFFT2D MatrixBandPart Cholesky MatrixInverse")(_last_axes_locked(2))
rule("AdjustContrastv2")(_last_axes_locked(3))


@rule("TopKV2 RFFT IRFFT")
def _new_last_axis(op: Op) -> Rule:
    labels = [*op.axes(0)[:-1], None]
    shapes = [[*op.shape(0)[:-1], *op.sizes(1)]] * 2 if op.node.op == "TopKV2" else []
    return Rule([labels], [labels] * op.output_count, shapes=shapes)


@rule("RFFT2D IRFFT2D")
def _new_last_two_axes(op: Op) -> Rule:
    labels = [*op.axes(0)[:-2], None, None]
    return Rule([labels], [labels])


@rule("MatrixSolve")
def _solve(op: Op) -> Rule:
    leading = op.axes(0)[:-2]
    return Rule([leading, op.axes(1)], [op.axes(1)], locked=op.axes(1)[-2:])


@rule("MatrixTriangularSolve")
def _triangular_solve(op: Op) -> Rule:
    """Shards the leading axes, which broadcast, or the columns of the right-hand side."""
    (left, right), leading = aligned(op.shape(0)[:-2], op.shape(1)[:-2])
    output = [*range(len(leading)), None, "column"]
    return Rule([left, [*right, None, "column"]], [output], shapes=[[*leading, *op.shape(1)[-2:]]])


@rule("DenseBincount")
def _counts(op: Op) -> Rule | None:
    """Shards a count for each row of a matrix. Empty weights stand for ones, and stay whole."""
    has_weights = 0 not in op.shape(2)
    if len(op.shape(0)) != 2 or (has_weights and op.shape(2) != op.shape(0)):
        return None
    return Rule([["row"], [], ["row"] if has_weights else []], [["row", None]])


def _by_row(*rows: int, like: int | None = None, shape: int | None = None) -> MakeRule:
    """Returns the rule of ops that can be sharded only along the first axis, which is the rows.

    Args:
        rows: The inputs that have rows. All outputs do.
        like: The input whose shape the output has.
        shape: The input whose values are the output's shape.
    """

    def make(op: Op) -> Rule:
        inputs = [["row"] if at in rows else [] for at in range(op.input_count)]
        outputs = [["row", *[None] * (op.output_rank(at) - 1)] for at in range(op.output_count)]
        if shape is not None:
            wanted = op.sizes(shape)
            if len(wanted) != op.output_rank() or wanted[0] is None:
                raise UnknownError
            return Rule(inputs, outputs, shapes=[wanted], entries=shape_entries(shape, wanted))
        return Rule(inputs, outputs, shapes=[] if like is None else [op.shape(like)])

    return make


def _windowed(make: MakeRule) -> MakeRule:
    """Wraps a rule so that it doesn't apply where a window or a stride spans several rows."""

    def checked(op: Op) -> Rule | None:
        spans = (op.attrs.get(name, [1])[0] for name in ("ksize", "strides"))
        return make(op) if all(span == 1 for span in spans) else None

    return checked


rule(
    """Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D Dilation2D LRN
    ExtractImagePatches DepthToSpace SpaceToDepth ResizeArea ResizeBicubic
    ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad ScaleAndTranslate"""
)(_windowed(_by_row(0)))
rule("MaxPoolGrad MaxPool3DGrad LRNGrad")(_windowed(_by_row(0, 1, 2, like=0)))
rule("MaxPoolGradGrad")(_windowed(_by_row(0, 1, 2, like=1)))
rule("AvgPoolGrad AvgPool3DGrad")(_windowed(_by_row(1, shape=0)))
rule("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput")(
    _by_row(2, shape=0)
)
rule("ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad")(_by_row(0, 1, like=1))
rule("InTopKV2 UpperBound LowerBound")(_by_row(0, 1))
rule("by_rows")(_by_row(0))


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(op: Op) -> Rule:
    shape = op.sizes(1)
    return Rule([["row"], [], ["row"]], [[None] * len(shape)], shapes=[shape])


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _warp(op: Op) -> Rule:
    images = op.shape(0)
    transforms = op.shape(1)
    shape = [images[0], *op.sizes(2), images[3]]
    # A single transform applies to all images.
    return Rule([["row"], [] if transforms[0] == 1 else ["row"]], [["row"]], shapes=[shape])


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Op) -> Rule | None:
    """Shards the rows if both inputs have one shape.

    The op can broadcast, but with symbolic rows TensorFlow would infer an output of one row.
    """
    return Rule([[0, 1], [0, 1]], [[0], [0, 1]], locked=[1]) if op.shape(0) == op.shape(1) else None


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(op: Op) -> Rule:
    return Rule([[0, 1], [0]], [[0], [0, 1]], locked=[1])


def _recurrent(op: Op) -> tuple[Labels, Labels, Labels]:
    """Returns the labels of a cuDNN RNN's sequence, hidden state and cell state."""
    axes = ["step", "row"] if op.attrs.get("time_major", True) else ["row", "step"]
    state = ["layer" if axis == "step" else axis for axis in axes]
    is_lstm = op.attrs.get("rnn_mode", "lstm") == "lstm"
    return [*axes, None], [*state, None], [*state, None] if is_lstm else []


@rule("CudnnRNNV3")
def _cudnn(op: Op) -> Rule | None:
    sequence, hidden, cell = _recurrent(op)
    outputs = [sequence, hidden, cell or OPAQUE, OPAQUE, OPAQUE]
    made = Rule([sequence, hidden, cell, [], ["row"]], outputs, ["step", "layer"])
    return None if op.attrs.get("dropout") else made


@rule("CudnnRNNBackpropV3")
def _cudnn_gradient(op: Op) -> Rule | None:
    tensors = _recurrent(op)
    sequence, hidden, cell = tensors
    inputs = [*tensors, [], ["row"], sequence, hidden, cell or OPAQUE, *tensors, OPAQUE, OPAQUE]
    made = Rule(inputs, [*tensors, []], ["step", "layer"], list(map(op.shape, range(4))))
    return None if op.attrs.get("dropout") else made


@rule("CTCLoss")
def _ctc_loss(op: Op) -> Rule:
    """Shards the logits. The target labels are sparse, so a replica picks its rows from all."""
    logits = [0, 1, 2]
    local_fn = functools.partial(local_ops.ctc_loss, op.node)
    return Rule([logits, [], [], [1]], [[1], logits], [0, 2], local_fn=local_fn)
