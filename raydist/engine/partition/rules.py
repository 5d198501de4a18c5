"""The table of rules. An op that is not in it is computed whole, which is slow but never wrong."""

import dataclasses
import functools
import itertools
import string
from collections.abc import Callable, Hashable, Sequence

from raydist.engine.partition import contents, local_ops, sizes
from raydist.engine.partition.graph import Node
from raydist.engine.partition.labels import Entry, Known, Labels, Op, Rule, Scaled, UnknownError
from raydist.engine.partition.sizes import Size

MakeRule = Callable[[Op], Rule | None]
RULES: dict[str, MakeRule] = {}


def rule_for(node: Node, known: Known) -> Rule | None:
    make = RULES.get(node.op)
    try:
        return make(Op(node, known)) if make else None
    except UnknownError:
        return None


def rule(names: str) -> Callable[[MakeRule], MakeRule]:
    """Enters a function in the table, for the ops that have these names."""

    def enter(make: MakeRule) -> MakeRule:
        RULES.update(dict.fromkeys(names.split(), make))
        return make

    return enter


def aligned(*shapes: Sequence[Size]) -> tuple[list[list[Hashable]], list[Size]]:
    """Returns the labels of shapes that are broadcast, and the result's shape."""
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    labels: list[list[Hashable]] = []
    for shape in shapes:
        axes = range(rank - len(shape), rank)
        for axis, size in zip(axes, shape, strict=True):
            result[axis] = sizes.broadcast(result[axis], size)
        labels.append([None if n == 1 else axis for axis, n in zip(axes, shape, strict=True)])
    return labels, result


def shape_entries(operand: int, shape: Sequence[Size | None]) -> dict[int, list[Entry]]:
    """Returns the entries of an operand that is the output's shape."""
    return {at: [Entry(operand, at, size)] for at, size in enumerate(shape) if size is not None}


def _where_known(shape: Sequence[Size | None]) -> list[Hashable]:
    return [None if size is None else axis for axis, size in enumerate(shape)]


@rule(
    """Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh
    BesselI0 BesselI0e BesselI1 BesselI1e BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil
    CheckNumerics CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan
    Elu EluGrad Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient
    Floor FloorDiv FloorMod Greater GreaterEqual Igamma Igammac Imag Inv Invert IsFinite IsInf IsNan
    LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg NextAfter OnesLike Polygamma Pow Real
    RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt
    RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus
    SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference StaticRegexFullMatch
    StaticRegexReplace StringJoin StringLength StringLower StringStrip StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper Sub Tan Tanh TanhGrad TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy ZerosLike"""
)
def _elementwise(op: Op) -> Rule:
    labels, shape = aligned(*map(op.shape, range(op.input_count)))
    return Rule(labels, [range(len(shape))], shapes=[shape])


@rule("Equal NotEqual")
def _comparison(op: Op) -> Rule | None:
    # Without that error, shapes that don't fit give one scalar.
    may_differ = not op.attrs.get("incompatible_shape_error", True) and op.shape(0) != op.shape(1)
    return None if may_differ and op.shape(0) and op.shape(1) else _elementwise(op)


@rule("EnsureShape")
def _ensure_shape(op: Op) -> Rule:
    return Rule([op.axes(0)], [op.axes(0)], local_fn=lambda share, sharded, x: x)


@rule("Select")
def _select(op: Op) -> Rule:
    return Rule([op.axes(0), op.axes(1), op.axes(2)], [op.axes(1)])


@rule("Bitcast")
def _bitcast(op: Op) -> Rule:
    shared = min(len(op.shape(0)), op.output_rank())
    return Rule([range(shared)], [[*range(shared), None][: op.output_rank()]])


@rule("BiasAdd")
def _bias_add(op: Op) -> Rule:
    channels = 1 if op.attrs.get("data_format") == "NCHW" else len(op.shape(0)) - 1
    return Rule([op.axes(0), [channels]], [op.axes(0)])


@rule("BiasAddGrad")
def _bias_add_grad(op: Op) -> Rule:
    channels = 1 if op.attrs.get("data_format") == "NCHW" else len(op.shape(0)) - 1
    return Rule([op.axes(0)], [[channels]])


def _last_axes_locked(count: int) -> MakeRule:
    """Returns the rule of ops that keep a shape, and work within its last axes."""
    return lambda op: Rule([op.axes(0)], [op.axes(0)], locked=op.axes(0)[-count:])


rule("Softmax LogSoftmax FFT IFFT RGBToHSV HSVToRGB AdjustHue AdjustSaturation")(
    _last_axes_locked(1)
)
rule("FFT2D IFFT2D MatrixBandPart Cholesky MatrixInverse")(_last_axes_locked(2))
rule("AdjustContrastv2")(_last_axes_locked(3))


@rule("TopKV2 RFFT IRFFT")
def _new_last_axis(op: Op) -> Rule:
    labels = [*op.axes(0)[:-1], None]
    return Rule([labels], [labels] * op.output_count)


def _by_row(*rows: int, like: int | None = None, shape: int | None = None) -> MakeRule:
    """Returns the rule of ops that take each row of some inputs by itself.

    Args:
        rows: Those inputs.
        like: The input whose shape the output has.
        shape: The operand that is the output's shape.
    """

    def make(op: Op) -> Rule:
        inputs = [["row"] * (at in rows) for at in range(op.input_count)]
        outputs = [["row", *[None] * (op.output_rank(at) - 1)] for at in range(op.output_count)]
        if shape is not None:
            wanted = op.sizes(shape)
            if len(wanted) != op.output_rank() or wanted[0] is None:
                raise UnknownError
            return Rule(inputs, outputs, shapes=[wanted], entries=shape_entries(shape, wanted))
        return Rule(inputs, outputs, shapes=[] if like is None else [op.shape(like)])

    return make


def _windowed(make: MakeRule) -> MakeRule:
    """A pooling window or a stride may span several rows."""

    def checked(op: Op) -> Rule | None:
        spans = (op.attrs.get(name, [1])[0] for name in ("ksize", "strides"))
        return make(op) if all(span == 1 for span in spans) else None

    return checked


rule(
    """Conv2D Conv3D DepthwiseConv2dNative MaxPool MaxPool3D AvgPool AvgPool3D Dilation2D LRN
    ExtractImagePatches ExtractVolumePatches DepthToSpace SpaceToDepth ResizeArea ResizeBicubic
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


@rule("Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(op: Op) -> Rule:
    shape = op.sizes(1)
    return Rule([["row"], [], ["row"]], [[None] * len(shape)], shapes=[shape])


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _warp(op: Op) -> Rule:
    images, transforms = op.shape(0), op.shape(1)
    shape = [images[0], *op.sizes(2), images[3]]
    return Rule([["row"], ["row"] * (transforms[0] != 1)], [["row"]], shapes=[shape])


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Op) -> Rule:
    labels, shape = aligned(op.shape(0), op.shape(1))
    return Rule(labels, [[0], [0, 1]], locked=[1], shapes=[shape[:1], shape])


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(op: Op) -> Rule:
    return Rule([[0, 1], [0]], [[0], [0, 1]], locked=[1])


def _contraction(op: Op, inputs: Sequence[str], output: str) -> Rule | None:
    """Returns the rule of an einsum. A "." stands for the axes that are broadcast."""
    if any(len(set(each)) < len(each) for each in (*inputs, output)):
        return None
    spread = []
    for at, letters in enumerate(inputs):
        start = max(letters.find("."), 0)
        count = len(op.shape(at)) - len(letters) + 1 if "." in letters else 0
        spread.append(op.shape(at)[start : start + count])
    between, shape = aligned(*spread)

    def expanded(letters: str, middle: Sequence[Hashable]) -> list[Hashable]:
        return [each for letter in letters for each in (middle if letter == "." else [letter])]

    shapes = [[each if each is None else shape[each] for each in _numbered(output, len(shape))]]
    labels = list(map(expanded, inputs, between))
    return Rule(labels, [expanded(output, range(len(shape)))], shapes=shapes)


def _numbered(letters: str, count: int) -> list[int | None]:
    return [each for letter in letters for each in (range(count) if letter == "." else [None])]


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(op: Op) -> Rule | None:
    names = ("transpose_a", "transpose_b") if op.node.op == "MatMul" else ("adj_x", "adj_y")
    left, right = (op.attrs.get(name) for name in names)
    return _contraction(op, [".ji" if left else ".ij", ".kj" if right else ".jk"], ".ik")


@rule("Einsum")
def _einsum(op: Op) -> Rule | None:
    inputs, output = op.attrs["equation"].replace("...", ".").split("->")
    assert set(inputs) <= set(string.ascii_letters + ".,")
    return _contraction(op, inputs.split(","), output)


def _reduced(op: Op) -> tuple[list[int], Labels, list[Size | None]]:
    """Returns the axes that a reduction takes away, and its output's labels and shape."""
    gone, shape = op.axes_in(1, len(op.shape(0))), op.shape(0)
    kept = [at for at in op.axes(0) if at not in gone or op.attrs.get("keep_dims")]
    return (
        gone,
        [None if at in gone else at for at in kept],
        [1 if at in gone else shape[at] for at in kept],
    )


@rule("Sum Mean")
def _sum(op: Op) -> Rule:
    gone, labels, shape = _reduced(op)
    is_mean = op.node.op == "Mean"
    locked = gone if is_mean and op.node.inputs[0].dtype.is_integer else ()
    return Rule([op.axes(0)], [labels], locked, [shape], is_mean=is_mean)


@rule("Max Min Any All")
def _extreme(op: Op) -> Rule:
    gone, labels, shape = _reduced(op)
    merge = local_ops.extreme(op.node.op, gone, bool(op.attrs.get("keep_dims")))
    return Rule([op.axes(0)], [labels], shapes=[shape], merge=merge)


@rule("Prod ArgMax ArgMin EuclideanNorm ReduceJoin")
def _other_reduction(op: Op) -> Rule:
    gone, labels, shape = _reduced(op)
    return Rule([op.axes(0)], [labels], gone, [shape])


@rule("L2Loss")
def _l2_loss(op: Op) -> Rule:
    return Rule([op.axes(0)], [[]])


@rule("moments")
def _moments(op: Op) -> Rule:
    gone, labels, shape = _reduced(op)
    return Rule([op.axes(0)], [labels] * 2, shapes=[shape] * 2, merge=local_ops.moments(gone))


@rule("sum_to")
def _sum_to(op: Op) -> Rule | None:
    shape, wanted = op.shape(0), op.sizes(1)
    extra = len(shape) - len(wanted)
    if None in wanted or extra < 0:
        return None
    padded = [*[1] * extra, *wanted]
    labels = [None if size == 1 else at for at, size in enumerate(padded)][extra:]
    made = Rule([op.axes(0)], [labels], shapes=[wanted], entries=shape_entries(1, wanted))
    if all(isinstance(new, int) or new == old for new, old in zip(padded, shape, strict=True)):
        gone = [at for at, size in enumerate(padded) if size == 1 and shape[at] != 1]
        made.fn = functools.partial(local_ops.sum_over, gone, extra)
    return made


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2")
def _along_axes(op: Op) -> Rule:
    return Rule([op.axes(0)], [op.axes(0)], op.axes_in(1, len(op.shape(0))))


@rule("Roll")
def _roll(op: Op) -> Rule:
    return Rule([op.axes(0)], [op.axes(0)], op.axes_in(2, len(op.shape(0))))


@rule("ReverseSequence")
def _reverse_sequence(op: Op) -> Rule:
    rank = len(op.shape(0))
    rows, steps = op.attrs.get("batch_dim", 0) % rank, op.attrs["seq_dim"] % rank
    return Rule([op.axes(0), [rows]], [op.axes(0)], [steps])


@rule("Transpose ConjugateTranspose")
def _transpose(op: Op) -> Rule:
    return Rule([op.axes(0)], [op.axes_in(1, len(op.shape(0)))])


@rule("ExpandDims")
def _expand_dims(op: Op) -> Rule:
    (axis,), axes, shape = op.axes_in(1, len(op.shape(0)) + 1), op.axes(0), op.shape(0)
    labels = [*axes[:axis], None, *axes[axis:]]
    return Rule([axes], [labels], shapes=[[*shape[:axis], 1, *shape[axis:]]])


@rule("Squeeze")
def _squeeze(op: Op) -> Rule | None:
    shape, gone = op.shape(0), [axis % len(op.shape(0)) for axis in op.attrs["squeeze_dims"]]
    if not gone and not all(isinstance(size, int) for size in shape):
        return None
    gone = gone or [at for at, size in enumerate(shape) if size == 1]
    # A replica's one row must not be squeezed away with the rest.
    local_fn = functools.partial(local_ops.squeeze, gone)
    return Rule(
        [op.axes(0)], [[at for at in op.axes(0) if at not in gone]], gone, local_fn=local_fn
    )


@rule("Reshape")
def _reshape(op: Op) -> Rule:
    given, wanted = op.entries(1), op.sizes(1)
    if wanted.count(None) == 1 and -1 in given:
        others = sizes.times(*(size for size in wanted if size is not None))
        wanted[given.index(-1)] = sizes.over(sizes.times(*op.shape(0)), others)

    def labels(shape: Sequence[Size | None]) -> Labels:
        known: list[Size] = list(itertools.takewhile(lambda size: size is not None, shape))  # type: ignore[arg-type]
        found = [Scaled("flat", over=sizes.times(*known[:at])) for at in range(len(known))]
        # With no axis to hold the rows, the output must still not pass for a partial sum.
        return found or [Scaled("flat", over=0)]

    entries = shape_entries(1, wanted)
    return Rule([labels(op.shape(0))], [labels(wanted)], shapes=[wanted], entries=entries)


@rule("BroadcastTo")
def _broadcast_to(op: Op) -> Rule:
    wanted, shape = op.sizes(1), op.shape(0)
    axes = range(len(wanted) - len(shape), len(wanted))
    labels = [None if size == 1 else at for at, size in zip(axes, shape, strict=True)]
    locked = [at for at, size in enumerate(wanted) if size is None]
    return Rule([labels], [range(len(wanted))], locked, [wanted], shape_entries(1, wanted))


@rule("Fill")
def _fill(op: Op) -> Rule:
    wanted = op.sizes(0)
    return Rule([], [_where_known(wanted)], shapes=[wanted], entries=shape_entries(0, wanted))


@rule(
    """StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2
    StatelessRandomUniformFullIntV2"""
)
def _draw(op: Op) -> Rule:
    wanted, local_fn = op.sizes(0), functools.partial(local_ops.draw, op.node)
    return Rule([], [_where_known(wanted)], shapes=[wanted], local_fn=local_fn)


@rule(
    """StatelessTruncatedNormalV2 StatelessRandomUniform StatelessRandomNormal
    StatelessTruncatedNormal StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomBinomial
    StatelessRandomPoisson StatelessParameterizedTruncatedNormal"""
)
def _whole_draw(op: Op) -> Rule:
    """These take a varying amount from the generator, so no part of them can be skipped."""
    return Rule([], [[]], shapes=[op.sizes(0)])


@rule("Range")
def _range(op: Op) -> Rule | None:
    if op.node.outputs[0].dtype.is_integer and op.entries(0) + op.entries(2) == [0, 1]:
        return Rule([], [[]], shapes=[op.sizes(1)])
    return None


@rule("Tile")
def _tile(op: Op) -> Rule:
    inputs: list[Hashable] = []
    outputs: list[Hashable] = []
    shape: list[Size | None] = []
    entries = {}
    for at, (size, count) in enumerate(zip(op.shape(0), op.sizes(1), strict=True)):
        shape.append(None if count is None else sizes.times(size, count))
        inputs.append(None if count is None or size == 1 else at)
        outputs.append(None if count is None else at if size == 1 else Scaled(at, count))
        if size == 1 and count is not None:
            entries[at] = [Entry(1, at, count)]
    return Rule([inputs], [outputs], shapes=[shape], entries=entries)


def _in_blocks(rank: int, axis: int, lengths: Sequence[Size], *others: Size) -> list[Labels]:
    """Returns labels for tensors that are stretches of one axis, as multiples of a common block."""
    block = sizes.common(*lengths, *others)
    return [
        [Scaled(at, sizes.over(length, block) or 0) if at == axis else at for at in range(rank)]
        for length in lengths
    ]


def _replaced(shape: Sequence[Size], axis: int, size: Size | None) -> list[Size | None]:
    return [*shape[:axis], size, *shape[axis + 1 :]]


@rule("ConcatV2")
def _concat(op: Op) -> Rule:
    shapes = list(map(op.shape, range(op.input_count - 1)))
    (axis,) = op.axes_in(-1, len(shapes[0]))
    lengths = [shape[axis] for shape in shapes]
    *inputs, output = _in_blocks(len(shapes[0]), axis, [*lengths, total := sizes.plus(*lengths)])
    # Parts of unequal length have no block in common, so their rows are joined whole.
    is_even = all(isinstance(sizes.over(n, sizes.common(*lengths)), int) for n in lengths)
    shape = _replaced(shapes[0], axis, total)
    return Rule(inputs, [output], () if is_even else [axis], [shape])


@rule("Split SplitV")
def _split(op: Op) -> Rule:
    is_even = op.node.op == "Split"
    shape, count = op.shape(is_even), op.output_count
    (axis,) = op.axes_in(0 if is_even else 2, len(shape))
    found = [sizes.over(shape[axis], count)] * count if is_even else op.sizes(1)
    shapes = [_replaced(shape, axis, length) for length in found]
    lengths = [length for length in found if length is not None]
    if len(lengths) < count:
        source: Labels = [None if at == axis else at for at in range(len(shape))]
        return Rule([[], source] if is_even else [source], [source] * count, shapes=shapes)
    source, *outputs = _in_blocks(len(shape), axis, [shape[axis], *lengths])
    entries = {} if is_even else {axis: [Entry(1, at, n) for at, n in enumerate(lengths)]}
    return Rule([[], source] if is_even else [source], outputs, shapes=shapes, entries=entries)


@dataclasses.dataclass
class _Window:
    """Collects the labels of a slice, one axis after another."""

    source: list[Hashable] = dataclasses.field(default_factory=list)
    result: list[Hashable] = dataclasses.field(default_factory=list)
    shape: list[Size | None] = dataclasses.field(default_factory=list)

    def take(self, whole: Size, begin: Size | None, length: Size | None) -> bool:
        """Adds an axis of which a stretch is kept, and returns whether that may be sharded."""
        axis = len(self.source)
        self.shape.append(length)
        if begin is None or length is None:
            self.source.append(None)
            self.result.append(None)
            return False
        block = sizes.common(whole, begin, length)
        counts = [sizes.over(size, block) for size in (whole, begin, length)]
        is_even = all(isinstance(count, int) for count in counts)
        self.source.append(Scaled(axis, counts[0] or 0) if is_even else None)
        self.result.append(Scaled(axis, counts[2] or 0) if is_even else None)
        return is_even


@rule("Slice")
def _slice(op: Op) -> Rule:
    window, entries = _Window(), {}
    bounds = zip(op.shape(0), op.sizes(1), op.entries(2), strict=True)
    for at, (whole, begin, length) in enumerate(bounds):
        if length == -1:
            length = None if begin is None else sizes.minus(whole, begin)
        if window.take(whole, begin, length) and begin is not None and length is not None:
            entries[at] = [Entry(1, at, begin), Entry(2, at, length)]
    return Rule([window.source], [window.result], shapes=[window.shape], entries=entries)


def _strided(op: Op, shape: Sequence[Size]) -> tuple[_Window, list[tuple[int, int, list[Entry]]]]:
    """Returns a strided slice's labels, and for each of its axes in and out the bounds to adjust."""
    index = contents.slice_index(op.node, *map(op.entries, (1, 2, 3)))
    index += [] if ... in index else [...]
    named = sum(item is not None and item is not ... for item in index)
    window, adjusted = _Window(), []
    for position, item in enumerate(index):
        for each in [slice(None, None, 1)] * (len(shape) - named) if item is ... else [item]:
            axis = len(window.source)
            if each is None:
                window.result.append(None)
                window.shape.append(1)
            elif not isinstance(each, slice):
                window.source.append(None)
            elif each.step == -1 and each.start is None and each.stop is None:
                window.take(shape[axis], None, shape[axis])
            else:
                begin, end = _bounds(each, shape[axis])
                length = None if begin is None or end is None else sizes.minus(end, begin)
                if (
                    window.take(shape[axis], begin, length)
                    and begin is not None
                    and end is not None
                ):
                    given = (1, each.start, begin), (2, each.stop, end)
                    found = [Entry(at, position, n) for at, bound, n in given if bound is not None]
                    adjusted.append((axis, len(window.result) - 1, found))
    return window, adjusted


def _bounds(item: slice, size: Size) -> tuple[Size | None, Size | None]:
    """Returns where a slice begins and ends, if it is known to lie within the axis."""
    bounds = 0 if item.start is None else item.start, size if item.stop is None else item.stop
    if item.step != 1 or contents.UNKNOWN in bounds:
        return None, None
    if isinstance(size, int) and all(isinstance(bound, int) for bound in bounds):
        begin, end, _ = slice(*bounds).indices(size)
        return begin, max(begin, end)
    is_inside = all(
        bound == 0 or (not isinstance(bound, int) and sizes.minus(size, bound) is not None)
        for bound in bounds
    )
    return bounds if is_inside else (None, None)


@rule("StridedSlice")
def _strided_slice(op: Op) -> Rule:
    window, adjusted = _strided(op, op.shape(0))
    entries = {axis: found for _, axis, found in adjusted}
    return Rule([window.source], [window.result], shapes=[window.shape], entries=entries)


@rule("StridedSliceGrad")
def _strided_slice_grad(op: Op) -> Rule | None:
    shape = [size for size in op.sizes(0) if size is not None]
    if len(shape) < len(op.sizes(0)):
        return None
    window, adjusted = _strided(op, shape)
    entries = {axis: [*found, Entry(0, axis, shape[axis])] for axis, _, found in adjusted}
    return Rule([[], [], [], [], window.result], [window.source], shapes=[shape], entries=entries)


@rule("Pack")
def _pack(op: Op) -> Rule:
    axes, axis = op.axes(0), op.attrs["axis"] % (len(op.shape(0)) + 1)
    shape = [*[None] * axis, op.input_count, *[None] * (len(axes) - axis)]
    return Rule([axes] * op.input_count, [[*axes[:axis], None, *axes[axis:]]], shapes=[shape])


@rule("Unpack")
def _unpack(op: Op) -> Rule:
    axis = op.attrs["axis"] % len(op.shape(0))
    return Rule([op.axes(0)], [[at for at in op.axes(0) if at != axis]] * op.output_count, [axis])


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(op: Op) -> Rule:
    widths = op.entries(1)
    labels = [at if widths[2 * at : 2 * at + 2] == [0, 0] else None for at in op.axes(0)]
    return Rule([labels], [labels])


@rule("OneHot")
def _one_hot(op: Op) -> Rule:
    axes, axis = op.axes(0), op.attrs["axis"] % (len(op.shape(0)) + 1)
    shape = [*[None] * axis, *op.sizes(1), *[None] * (len(axes) - axis)]
    return Rule([axes], [[*axes[:axis], None, *axes[axis:]]], shapes=[shape])


@rule("LookupTableFindV2")
def _find(op: Op) -> Rule | None:
    is_plain = not op.shape(2) and op.output_rank() == len(op.shape(1))
    return Rule([[], op.axes(1)], [op.axes(1)]) if is_plain else None


@rule("ResourceGather lookup")
def _look_up(op: Op) -> Rule | None:
    rest = [None] * (op.output_rank() - len(op.shape(1)))
    return None if op.attrs.get("batch_dims") else Rule([[], op.axes(1)], [[*op.axes(1), *rest]])


@rule("GatherV2")
def _gather(op: Op) -> Rule | None:
    (axis,), shared = op.axes_in(2, len(op.shape(0))), op.attrs.get("batch_dims", 0)
    if shared < 0:
        return None
    axes, picks = op.axes(0), [("index", at) for at in op.axes(1)[shared:]]
    output = [*axes[:axis], *picks, *axes[axis + 1 :]]
    return Rule([axes, [*axes[:shared], *picks]], [output], [axis])


@rule("GatherNd")
def _gather_nd(op: Op) -> Rule | None:
    depth, picks = op.shape(1)[-1], [("index", at) for at in op.axes(1)[:-1]]
    if not isinstance(depth, int):
        return None
    return Rule([op.axes(0), picks], [[*picks, *op.axes(0)[depth:]]], range(depth))


@rule("UnsortedSegmentSum")
def _segment_sum(op: Op) -> Rule:
    rest = op.axes(0)[len(op.shape(1)) :]
    shape = [*op.sizes(2), *[None] * len(rest)]
    return Rule([op.axes(0), op.axes(1)], [[None, *rest]], shapes=[shape])


@rule("ScatterNd")
def _scatter_nd(op: Op) -> Rule:
    picks, shape = op.axes(0)[:-1], op.sizes(2)
    return Rule([picks, picks], [[None] * len(shape)], shapes=[shape])


@rule("group_sum")
def _group_sum(op: Op) -> Rule:
    return Rule([["row"], ["row"]], [["row"]], shapes=[op.shape(1)], follows_first=True)
