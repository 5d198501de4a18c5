"""For each op that has a rule, a function that uses it on tensors of random shapes."""

import functools
import math
from typing import NamedTuple

import numpy as np
import simulated
import tensorflow as tf
from tensorflow import raw_ops as raw

from raydist.engine.partition import resharding
from raydist.engine.partition.graph import Node, Value

CASES = {}
"""By the names of the ops that it is for, a function that takes a `Draw` and returns tensors."""


class Rows(NamedTuple):
    """The length of an axis that is `outer x rows x inner`. With `kind` 1 it is an open size of no batch."""

    outer: int = 1
    inner: int = 1
    kind: int = 0


class Draw:
    """Makes random sizes and tensors, of which some hold the batch's rows.

    Trials 0 and 1 are plain: `axis` gives the second axis, and `flag` gives `False`. The rows are
    the first size that is drawn in trial 0, where the op must be divided. In trial 1 they are the
    second, which catches a rule that divides the axis that its op works along.

    Args:
        ranges: For each kind of `Rows`, an input that counts up to its length in `lengths`.
    """

    def __init__(self, trial, seed, ranges, lengths):
        self.random = np.random.default_rng([trial, seed])
        self.is_plain, self._trial = trial < 2, trial
        self._ranges, self._lengths, self._drawn = ranges, lengths, 0
        self._counts = [each.shape[0] or tf.shape(each)[0] for each in ranges]

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def flag(self):
        return not self.is_plain and self.pick(True, False)

    def small(self, least=1):
        return int(self.random.integers(least, least + 3))

    def size(self, least=1):
        self._drawn += 1
        if self.is_plain:
            return Rows() if self._drawn == self._trial + 1 else self.small(max(least, 2))
        is_rows = self.random.random() < (0.6 if self._drawn == 1 else 0.3) and self._drawn < 9
        if is_rows:
            return Rows(self.pick(1, 1, 2), self.pick(1, 1, 2))
        return Rows(kind=1) if least < 4 and self.flag() and self.flag() else self.small(least)

    def shape(self, least=1, most=3):
        rank = 2 if self.is_plain else self.random.integers(least, most + 1)
        shape = [self.size() for _ in range(rank)]
        # More would make large tensors.
        shape = [
            2 if sum(isinstance(x, Rows) for x in shape[:at]) > 1 else n
            for at, n in enumerate(shape)
        ]
        return shape if self.is_plain else [shape[at] for at in self.random.permutation(rank)]

    def axis(self, rank):
        return 1 if self.is_plain else int(self.random.integers(rank)) - rank * self.flag()

    def axes(self, rank):
        return [1] if self.is_plain else [at for at in range(rank) if self.flag()]

    def stretched(self, shape):
        """Returns a shape that can be broadcast to this one."""
        return [1 if self.flag() and self.flag() else n for n in shape[self.flag() :]]

    def number(self, size):
        return (
            size.outer * size.inner * self._lengths[size.kind] if isinstance(size, Rows) else size
        )

    def traced(self, size):
        if isinstance(size, list):
            return [self.traced(each) for each in size]
        return size.outer * size.inner * self._counts[size.kind] if isinstance(size, Rows) else size

    def floats(self, shape=None, low=-1.0, high=1.0, dtype="float32"):
        shape = self.shape() if shape is None else shape
        values = self.random.uniform(low, high, list(map(self.number, shape)))
        return self.tensor(values.astype(dtype), shape)

    def integers(self, shape, high=5, low=0, dtype="int32"):
        values = self.random.integers(low, self.number(high), list(map(self.number, shape)))
        return self.tensor(values.astype(dtype), shape)

    def tensor(self, values, shape):
        """Returns these values as a tensor that is made from the batch, along each axis of rows."""
        made, sizes = tf.constant(values), list(map(self.number, shape))
        for axis, size in enumerate(shape):
            if isinstance(size, Rows):
                is_whole = self.flag() and self.flag()
                ids = tf.range(self._counts[size.kind]) if is_whole else self._ranges[size.kind]
                middle = [size.outer, self._lengths[size.kind], size.inner]
                parts = tf.reshape(made, [*sizes[:axis], *middle, *sizes[axis + 1 :]])
                sizes[axis] = self.traced(size)
                made = tf.reshape(tf.gather(parts, ids, axis=axis + 1), sizes)
        return made

    def used(self, made, shape):
        """Uses it along with rows of the batch, so that each replica needs only a part."""
        return made + self.floats(shape, dtype=made.dtype.name)


def case(names):
    return lambda make: CASES.setdefault(names, make)


def gradients(fn, *inputs):
    made = fn(*inputs)
    return made, tf.gradients(made, inputs, tf.cos(made))


def call(name, *inputs, **attrs):
    op = getattr(raw, name)
    return op(**dict(zip(op.__signature__.parameters, inputs, strict=False)), **attrs)


def each_of(names, make):
    for name in names.split():
        CASES[name] = functools.partial(make, name)


def together(names, make, count=1, **attrs):
    """Enters ops that take the same inputs, which are broadcast."""

    def run(d):
        shape = d.shape()
        inputs = [make(d, shape), *(make(d, d.stretched(shape)) for _ in range(count - 1))]
        inputs = inputs[:: -1 if d.flag() else 1]
        return [call(name, *inputs, **attrs) for name in names.split()]

    CASES[names] = run


def positive(d, shape):
    return d.floats(shape, 0.1, 0.9)


def counts(d, shape):
    return d.integers(shape, 9, 1)


def booleans(d, shape):
    return d.floats(shape) > 0


def complex_numbers(d, shape):
    return tf.complex(d.floats(shape), d.floats(shape))


def words(d, shape):
    return tf.gather(["1", " 2.5", "1E2", "-7 "], d.integers(shape, 4))


together(
    """Abs Acos Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e Ceil Cos Cosh Digamma Elu
    Erf Erfc Erfinv Exp Expm1 Floor Inv IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p Ndtri Neg
    OnesLike Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus
    Softsign Sqrt Square Tan Tanh ZerosLike AsString FakeQuantWithMinMaxArgs""",
    positive,
)
together(
    """Add AddV2 Atan2 Complex Div DivNoNan FloorDiv FloorMod Greater GreaterEqual Igamma Igammac Less
    LessEqual Maximum Minimum Mod Mul MulNoNan NextAfter Pow RealDiv SquaredDifference Sub Xdivy
    Xlog1py Xlogy""",
    positive,
    2,
)
together(
    "BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift TruncateDiv TruncateMod Equal NotEqual",
    counts,
    2,
)
together("Invert", counts)
together("LogicalNot", booleans)
together("LogicalAnd LogicalOr", booleans, 2)
together("Angle ComplexAbs Conj Imag Real FFT IFFT", lambda d, shape: complex_numbers(d, shape))
together("StringLength StringLower StringStrip StringToNumber StringUpper", words)
together("Acosh", lambda d, shape: d.floats(shape, 1.5, 3))
together("Bucketize", positive, boundaries=[0.3, 0.6])
together("Cast", positive, DstT=tf.float64)
together("CheckNumerics CheckNumericsV2", positive, message="")
together("StaticRegexFullMatch", words, pattern="1.*")
together("StaticRegexReplace", words, pattern="1", rewrite="é")
together("StringToHashBucketFast", words, num_buckets=9)
together("StringToHashBucketStrong", words, num_buckets=9, key=[1, 2])
together("Softmax LogSoftmax L2Loss", positive)


@case(
    """EluGrad FakeQuantWithMinMaxArgsGradient LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad
    RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad TanhGrad ApproximateEqual"""
)
def same_shapes(d):
    shape = d.shape()
    names, inputs = (
        next(k for k, v in CASES.items() if v is same_shapes),
        [d.floats(shape) for _ in "xy"],
    )
    return [call(name, *inputs) for name in names.split()]


@case("AddN ClipByValue Polygamma StringJoin SelectV2 Select EnsureShape")
def several(d):
    shape = d.shape()
    x, y, z = (positive(d, shape) for _ in range(3))
    return [
        tf.add_n([x, y, z]),
        call("ClipByValue", x, *d.pick((y - 0.5, y), (0.3, 0.6))),
        tf.math.polygamma(tf.round(y) + 1, x),
        tf.strings.join([words(d, shape), "-", words(d, shape)]),
        tf.where(booleans(d, d.stretched(shape)), x, d.floats(d.stretched(shape))),
        call("Select", booleans(d, d.pick(shape, shape[:1], [])), x, y),
        tf.ensure_shape(x, x.shape),
    ]


@case("Bitcast")
def _(d):
    narrow = tf.bitcast(d.integers(d.shape()), tf.uint8)
    return narrow, tf.bitcast(narrow, tf.int32), tf.bitcast(d.floats(), tf.int32)


@case("BiasAdd BiasAddGrad")
def _(d):
    shape = d.shape(2, 4)
    is_first = len(shape) > 2 and d.flag()
    add = functools.partial(tf.nn.bias_add, data_format="NCHW" if is_first else "NHWC")
    return gradients(add, d.floats(shape), d.floats([shape[1 if is_first else -1]]))


@case("RGBToHSV HSVToRGB AdjustHue AdjustSaturation AdjustContrastv2")
def _(d):
    x = positive(d, [*d.shape(2), 3] if not d.is_plain else [d.size(), 2, 2, 3])
    adjusted = [
        call(name, x, 0.3) for name in ("AdjustHue", "AdjustSaturation", "AdjustContrastv2")
    ]
    return call("RGBToHSV", x), call("HSVToRGB", x), adjusted


@case(
    "FFT2D IFFT2D MatrixBandPart Cholesky MatrixInverse MatrixSolve MatrixDiagPartV3 MatrixDiagV3"
)
def _(d):
    shape = [d.size(), *[d.size()] * 2]
    x, z = d.floats(shape, 0, 0.01) + tf.eye(d.traced(shape[1])), complex_numbers(d, shape)
    bands = d.pick(0, (0, 1)) if d.number(shape[1]) > 1 else 0
    diagonals = tf.linalg.diag_part(x, k=bands)
    matrices = (
        tf.linalg.band_part(x, 0, 1),
        tf.linalg.cholesky(x),
        tf.linalg.inv(x),
        tf.linalg.solve(x, d.floats([*shape[:2], d.size()])),
    )
    return (
        matrices,
        call("FFT2D", z),
        call("IFFT2D", z),
        diagonals,
        tf.linalg.diag(diagonals, k=bands),
    )


@case("MatrixTriangularSolve")
def _(d):
    leading, order, columns = [d.size()], d.size(), d.size()
    matrices = d.floats([*d.stretched(leading), order, order], 0, 0.01) + tf.eye(d.traced(order))
    solve = functools.partial(tf.linalg.triangular_solve, lower=d.flag(), adjoint=d.flag())
    # One matrix for all rows, which are the columns, as in a Gaussian's density.
    shared = solve(d.floats([3, 3], 0, 0.1) + tf.eye(3), d.floats([3, Rows()]))
    return gradients(solve, matrices, d.floats([*d.stretched(leading), order, columns])), shared


@case("MatrixSetDiagV3")
def _(d):
    leading, order = [d.size()], d.size(2)
    x = d.floats([*leading, order, order])
    made = [
        gradients(tf.linalg.set_diag, x, d.floats([*leading, order])),
        tf.linalg.set_diag(x, d.floats([*leading, order])[:, 1:], k=-1),
    ]
    if x.shape.is_fully_defined():  # TensorFlow can't trace a band otherwise.
        made.append(tf.linalg.set_diag(x, d.floats([*leading, 2, order]), k=(0, 1)))
    return made


@case("RFFT2D IRFFT2D")
def _(d):
    x = d.floats([d.size(), d.size(2), d.size(2)])
    lengths = d.pick(None, [4, 6], [3, 2])
    spectrum = tf.signal.rfft2d(x, lengths)
    return spectrum, tf.signal.irfft2d(spectrum, lengths)


@case("TopKV2 RFFT IRFFT")
def _(d):
    x = d.floats([*d.shape(1, 2), d.size(4)])
    return (
        gradients(lambda x: tf.math.top_k(x, 2)[0], x),
        tf.math.top_k(x, tf.shape(x)[-1]),
        tf.signal.irfft(tf.signal.rfft(x, [4]), [4]),
    )


def images(d, spatial=2, channels=2):
    return d.floats([d.size(), *(d.size(3) if at < 2 else 3 for at in range(spatial)), channels])


def convolution(names, op, spatial=2):
    def run(d):
        x, kernel = images(d, spatial), d.floats([*[2] * spatial, 2, d.small()])
        stride, padding = d.pick(1, 2), d.pick("SAME", "VALID")
        return gradients(lambda *both: op(*both, [1, *[stride] * spatial, 1], padding), x, kernel)

    CASES[names] = run


convolution("Conv2D Conv2DBackpropInput Conv2DBackpropFilter", tf.nn.conv2d)
convolution("Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2", tf.nn.conv3d, 3)
convolution(
    "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter",
    tf.nn.depthwise_conv2d,
)
for kind, pool in (("Max", tf.nn.max_pool), ("Avg", tf.nn.avg_pool)):
    for suffix, spatial in (("", 2), ("3D", 3)):
        CASES[f"{kind}Pool{suffix} {kind}Pool{suffix}Grad"] = lambda d, pool=pool, spatial=spatial: (
            gradients(
                lambda x: pool(x, 2, d.pick(1, 2), d.pick("SAME", "VALID")), images(d, spatial)
            )
        )


@case("MaxPoolGradGrad")
def _(d):
    # With strides of 1, TensorFlow's kernel may overwrite its input before it has read that.
    x, window = images(d), [1, 2, 2, 1]
    return call(
        "MaxPoolGradGrad", x, tf.nn.max_pool(x, 2, 2, "SAME"), x * x, window, window, "SAME"
    )


@case("Dilation2D ExtractImagePatches")
def _(d):
    x, ones = images(d), [1] * 4
    return [
        call("Dilation2D", x, d.floats([2, 2, 2]), ones, ones, "SAME"),
        call("ExtractImagePatches", x, [1, 2, 2, 1], ones, ones, "VALID"),
    ]


@case("LRN LRNGrad")
def _(d):
    return gradients(tf.nn.local_response_normalization, images(d))


@case("DepthToSpace SpaceToDepth")
def _(d):
    return tf.nn.space_to_depth(tf.nn.depth_to_space(images(d, channels=4), 2) + 1, 2)


@case("ResizeArea")
def _(d):
    return tf.image.resize(images(d), (3, 5), "area")


for name, method in {
    "ResizeBicubic": "bicubic",
    "ResizeBilinear": "bilinear",
    "ResizeNearestNeighbor": "nearest",
    "ScaleAndTranslate": "lanczos3",
}.items():
    CASES[f"{name} {name}Grad"] = lambda d, method=method: gradients(
        lambda x: tf.image.resize(x, (3, 5), method), images(d)
    )


@case("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _(d):
    shape = [d.size(), d.size(3), 3, 2]
    moves = d.floats([1 if d.flag() else shape[0], 8], 0, 0.1) + np.float32(
        [1, 0, 0, 0, 1, 0, 0, 0]
    )
    inputs, options = (d.floats(shape), moves, [3, 4]), {"interpolation": "BILINEAR"}
    older = call("ImageProjectiveTransformV2", *inputs, **options)
    return older, call("ImageProjectiveTransformV3", *inputs, 0.5, **options)


@case(
    "InTopKV2 UpperBound LowerBound SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits"
)
def _(d):
    shape = [d.size(), d.size(2)]
    x, classes, rising = (
        d.floats(shape),
        d.integers(shape[:1], shape[1]),
        tf.cumsum(positive(d, shape), 1),
    )
    return [
        call("InTopKV2", x, classes, 1),
        *(call(name, rising, x + 1) for name in ("UpperBound", "LowerBound")),
        call(
            "SoftmaxCrossEntropyWithLogits",
            x,
            positive(d, [1, shape[1]] if d.flag() and x.shape[0] else shape),
        ),
        call("SparseSoftmaxCrossEntropyWithLogits", x, classes),
    ]


def product(name, d):
    batch = [] if name == "MatMul" else d.shape(1, 2)
    i, j, k, flips = d.size(), d.size(), d.size(), [d.flag(), d.flag()]
    other = batch if name == "BatchMatMul" else d.stretched(batch)
    left, right = batch + [i, j][:: 1 - 2 * flips[0]], other + [j, k][:: 1 - 2 * flips[1]]
    types = [tf.float32] * (name == "BatchMatMulV3")
    return call(name, d.floats(left), d.floats(right), *types, *flips)


each_of("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", product)


@case("Einsum")
def _(d):
    others = [
        "abc,cd->dab",
        "...a,a...->...",
        "ab,cb->",
        "aa,ab->b",
        "ab->b",
        "a...b,...b->a...",
        "ab,ac->bc",
    ]
    equation = d.pick(*others) if not d.is_plain else "...a,ab->...b"
    batch, sizes = d.shape(1, 2), {letter: d.size() for letter in "abcd"}
    shapes = [
        [n for x in each for n in (d.stretched(batch) if x == "." else [sizes[x]])]
        for each in equation.replace("...", ".").split("->")[0].split(",")
    ]
    return call("Einsum", list(map(d.floats, shapes)), equation)


def reduction(name, d):
    shape = d.shape()
    usual = d.pick(Draw.floats, Draw.floats, counts)
    make = {
        "Any": booleans,
        "All": booleans,
        "ReduceJoin": words,
        "Prod": positive,
        "EuclideanNorm": positive,
    }
    x = make.get(name, usual)(d, shape)
    if name.startswith("Arg"):
        return call(name, x, d.axis(len(shape)))
    return call(name, x, d.axes(len(shape)), d.flag()), call(name, x, [0], d.flag())


each_of("Sum Mean Max Min Any All Prod ArgMax ArgMin EuclideanNorm ReduceJoin", reduction)


@case("moments")
def _(d):
    shape = d.shape(2)
    axes = sorted({0, *d.axes(len(shape))})[d.flag() :] or [0]
    return gradients(lambda x: tf.add(*tf.nn.moments(x, axes)), d.floats(shape, 1, 3))


@case("sum_to")
def _(d):
    shape = d.shape()
    x, wanted = d.floats(shape), tf.stack(d.traced(d.stretched(shape)) or [1])
    axes = call("BroadcastGradientArgs", wanted, tf.shape(x))[0]
    return tf.reshape(tf.reduce_sum(x, axes, True), wanted)


@case("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _(d):
    x = d.floats()
    axis = d.axis(x.shape.rank)
    sums = [
        call(name, x, axis, False, d.flag())
        for name in ("Cumsum", "Cumprod", "CumulativeLogsumexp")
    ]
    return sums, tf.reverse(x, [axis]), tf.roll(x, d.small(), axis)


@case("ReverseSequence")
def _(d):
    shape = d.shape(2)
    rows, steps = (0, 1) if d.is_plain else d.random.permutation(len(shape))[:2]
    return tf.reverse_sequence(
        d.floats(shape), d.integers([shape[rows]], shape[steps]), steps, rows
    )


@case("group_sum")
def _(d):
    shape = [d.size(), d.small()]
    inputs = d.floats(shape), d.floats(shape)
    node = Node("group_sum", [], [Value(tf.float32, (None, shape[1]))], {"spans_replicas": True})
    node.fn = resharding.whole_group_sum
    return simulated.seam(node, inputs, node.fn)


@case("by_rows")
def _(d):
    shape = [d.size(), d.small()]
    node = Node("by_rows", [], [Value(tf.float32, (None, shape[1]))], fn=tf.sort)
    return simulated.seam(node, [d.floats(shape)], node.fn)


@case("Transpose ConjugateTranspose ExpandDims Squeeze")
def _(d):
    shape = d.shape()
    x, order, axis = d.floats(shape), d.random.permutation(len(shape)), d.axis(len(shape) + 1)
    longer = tf.expand_dims(x, axis)
    moved = tf.transpose(x, order), call("ConjugateTranspose", complex_numbers(d, shape), order)
    return moved, longer, tf.squeeze(longer, [axis]), tf.squeeze(longer)


@case("Reshape")
def _(d):
    shape = d.shape(2, 4)
    x, factors = d.floats(shape), d.traced(shape)
    factors = [factors[at] for at in d.random.permutation(len(shape))] if d.flag() else factors
    cuts = [0, *(at for at in range(1, len(shape)) if d.flag()), len(shape)]
    wanted = [math.prod(factors[a:b]) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    if d.flag():
        wanted[d.axis(len(wanted))] = -1
    return tf.reshape(x, wanted), tf.reshape(x, [1, *wanted])


@case("BroadcastTo Fill Empty")
def _(d):
    shape = d.shape()
    sizes = d.traced(shape)
    # With numbers alone, TensorFlow might make a constant of it.
    made = (
        call("BroadcastTo", d.floats(d.stretched(shape)), sizes),
        call("Fill", sizes, d.floats([])),
    )
    return [d.used(each, shape) for each in (*made, call("Empty", sizes, tf.float32, True))]


@case("Tile")
def _(d):
    shape = d.shape()
    x = d.floats(shape)
    times = [d.size() if n == 1 else d.small() for n in shape]
    whole = [
        m if n == 1 else n._replace(outer=n.outer * m) if isinstance(n, Rows) else n * m
        for n, m in zip(shape, times, strict=True)
    ]
    return gradients(lambda x: d.used(tf.tile(x, d.traced(times)), whole), x)


@case("SpaceToBatchND BatchToSpaceND")
def _(d):
    x, block = d.floats([d.size(), 4, d.size()]), d.pick(1, 2, 3)
    spread = tf.space_to_batch(x, [block], [[1, 1]])
    joined = d.floats([Rows(d.pick(1, 2), 2) if d.flag() else Rows(2), 2, 2])
    return (
        spread,
        tf.batch_to_space(spread + 1, [block], [[0, 1]]),
        tf.batch_to_space(joined, [2], [[0, 0]]),
    )


def draw(name, d):
    shape = d.shape()
    state = (
        tf.constant([7], tf.uint64),
        tf.constant([2**64 - 2 if d.flag() else 5, 3], tf.uint64),
        1,
    )
    bounds = [0, 99] if name.endswith("mIntV2") else []
    dtypes = [tf.int32, tf.int64] if "Int" in name else [tf.float32, tf.float64, tf.float16]
    dtype = d.pick(*dtypes)
    rest = [tf.constant(x, dtype) for x in bounds] or [dtype]
    return d.used(call(name, d.traced(shape), *state, *rest), shape)


each_of(
    """StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2
    StatelessRandomUniformFullIntV2 StatelessTruncatedNormalV2""",
    draw,
)


@case(
    """StatelessRandomUniform StatelessRandomNormal StatelessTruncatedNormal StatelessRandomGammaV2
    StatelessRandomGammaV3 StatelessRandomBinomial StatelessRandomPoisson
    StatelessParameterizedTruncatedNormal Range"""
)
def _(d):
    shape = d.shape()
    sizes, seed, rates = d.traced(shape), [1, 2], positive(d, shape)
    state = tf.constant([7], tf.uint64), tf.constant([5, 3], tf.uint64), 1
    plain = "StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal"
    return [
        *(d.used(call(name, sizes, seed), shape) for name in plain),
        call("StatelessRandomGammaV2", sizes, seed, rates),
        call("StatelessRandomGammaV3", sizes, *state, rates),
        call("StatelessRandomBinomial", sizes, seed, 9.0, rates),
        call("StatelessRandomPoisson", sizes, seed, rates, tf.int32),
        call("StatelessParameterizedTruncatedNormal", sizes, seed, rates, 1.0, -2.0, 2.0),
        tf.range(d.pick(0, 0, 1), sizes[0], d.pick(1, 1, 2)),
    ]


def replaced(shape, axis, size):
    return [size if at == axis % len(shape) else each for at, each in enumerate(shape)]


@case("ConcatV2")
def _(d):
    shape = d.shape()
    axis = d.axis(len(shape))
    others = [replaced(shape, axis, d.pick(shape[axis], d.size())) for _ in range(d.small())]
    return gradients(lambda *parts: tf.concat(parts, axis), *map(d.floats, [shape, *others]))


@case("Split SplitV")
def _(d):
    shape = d.shape()
    axis, size = d.axis(len(shape)), 6 if d.is_plain else d.pick(6, Rows(3), Rows(1, 3), Rows(6))
    x, third = d.floats(replaced(shape, axis, size)), d.traced(size) // 3
    lengths = d.pick([third, 2 * third], [third, -1], [1, -1], [0, 3 * third])
    return tf.split(x, 3, axis), tf.split(x, tf.stack(lengths), axis)


def stretch(d, size):
    """Returns where a stretch of an axis begins and ends, often at whole copies of the rows."""
    whole, unit = d.traced(size), d.traced(size._replace(outer=1)) if isinstance(size, Rows) else 1
    if d.is_plain or d.flag():
        return 0, whole
    return d.pick((0, unit), (whole - unit, whole), (1, whole), (0, 1), (0, whole // 2))


@case("Slice")
def _(d):
    shape = d.shape()
    bounds = [stretch(d, size) for size in shape]
    sizes = [-1 if d.flag() and d.flag() else end - begin for begin, end in bounds]
    return gradients(lambda x: tf.slice(x, [begin for begin, _ in bounds], sizes), d.floats(shape))


@case("StridedSlice StridedSliceGrad")
def _(d):
    shape, index = d.shape(), []
    for size in shape:
        begin, end = stretch(d, size)
        usual = d.pick(slice(begin, end), slice(begin, None), slice(None, end))
        odd = d.pick(
            0,
            -1,
            slice(None, None, -1),
            slice(None, None, 2),
            slice(-1, None),
            slice(0, 99),
            slice(None, -1),
        )
        index += [None] * (d.flag() and d.flag()) + [odd if d.flag() and d.flag() else usual]
    if d.flag():
        index[d.axis(len(index))] = ...
    return gradients(lambda x: x[tuple(index)], d.floats(shape))


@case("Pack Unpack")
def _(d):
    shape = d.shape()
    axis = d.axis(len(shape) + 1)
    packed = tf.stack([d.floats(shape) for _ in range(d.small())], axis)
    other = d.axis(len(shape) + 1)
    return packed, tf.unstack(packed, axis=other if packed.shape[other] else axis)


@case("Pad PadV2 MirrorPad MirrorPadGrad")
def _(d):
    x = d.floats()
    padded = d.axes(x.shape.rank)
    widths = [
        d.pick([1, 0], [0, 1], [1, 1]) if at in padded else [0, 0] for at in range(x.shape.rank)
    ]
    mirrored = gradients(lambda x: tf.pad(x, widths, "SYMMETRIC"), x)
    return tf.pad(x, widths), tf.pad(x, widths, constant_values=2.0), mirrored


@case("DenseBincount")
def _(d):
    shape = [d.size(), d.size()]
    weights = d.floats(shape) if d.flag() else tf.zeros(0)
    return call("DenseBincount", d.integers(shape), d.traced(d.size(3)), weights)


@case("OneHot")
def _(d):
    shape = d.shape(1, 2)
    return tf.one_hot(d.integers(shape), d.traced(d.size()), axis=d.pick(-1, 0, 1))


TABLE = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1, 2], [7, 8]), -1)
EMBEDDINGS = tf.Variable(np.arange(10, dtype="float32").reshape(5, 2))


@case("LookupTableFindV2 ResourceGather lookup")
def _(d):
    shape, table, variable = d.shape(), TABLE, EMBEDDINGS
    ids, node = d.integers(shape), Node("lookup", [], [Value(tf.float32, (None, 2))])
    found = simulated.seam(node, [variable.handle, tf.reshape(ids, [-1])], simulated.look_up)
    return table.lookup(ids), tf.gather(variable, ids), found


@case("GatherV2")
def _(d):
    shape = d.shape()
    axis = d.axis(len(shape)) % len(shape)
    shared = d.pick(*range(axis + 1))
    indices = d.integers([*shape[:shared], *[d.size()] * d.pick(0, 1, 1)], shape[axis])
    return call("GatherV2", d.floats(shape), indices, axis, shared)


@case("GatherNd ScatterNd UnsortedSegmentSum")
def _(d):
    picks, count, rest = d.shape(1, 2), d.size(), [d.size()] * d.pick(0, 1)
    indices, updates = d.integers(picks, count), d.floats(picks + rest)
    return [
        tf.gather_nd(d.floats([count, *rest]), indices[..., None]),
        tf.scatter_nd(indices[..., None], updates, d.traced([count, *rest])),
        tf.math.unsorted_segment_sum(updates, indices, d.traced(count)),
    ]


@case("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
def _(d):
    rest, count = d.shape(1, 2), d.size()
    picks = d.pick(1, count)
    places = d.tensor(d.random.permutation(d.number(count))[: d.number(picks), None], [picks, 1])
    inputs = d.floats([count, *rest]), places, d.floats([picks, *rest])
    return [call(f"TensorScatter{how}", *inputs) for how in ("Update", "Add", "Sub", "Max", "Min")]


@case("CTCLoss")
def _(d):
    rows, steps = d.size(), d.size(5)
    labels = tf.sparse.from_dense(d.integers([rows, 2], 3) + np.int32([1, 0]))
    lengths = d.traced(steps) - d.integers([rows], 2)
    return call("CTCLoss", d.floats([steps, rows, 5]), labels.indices, labels.values, lengths)


def recurrent(node_attrs, x, hidden, cell, weights, lengths):
    """Has the layouts of cuDNN's layer, which no CPU runs. Its scratch space has the rows last."""
    steps = 0 if node_attrs["time_major"] else 1
    is_real = tf.sequence_mask(lengths, tf.shape(x)[steps], tf.float32)
    is_real = (is_real if steps else tf.transpose(is_real))[..., None]
    output = tf.cumsum(x * weights + hidden + cell, steps) * is_real
    last = tf.reduce_sum(output, steps, keepdims=True)
    scratch = tf.reshape(tf.transpose(x, [2, steps, 1 - steps]), [-1])
    return [
        output,
        last,
        last * 2 if node_attrs["rnn_mode"] == "lstm" else cell,
        scratch,
        tf.zeros(3, tf.int8),
    ]


def recurrent_gradient(node_attrs, x, hidden, cell, weights, lengths, *rest):
    steps, (upstream, of_last, of_cell, scratch, _) = 0 if node_attrs["time_major"] else 1, rest[3:]
    kept = tf.reshape(scratch, tf.gather(tf.shape(x), [2, steps, 1 - steps]))
    kept = tf.transpose(kept, np.argsort([2, steps, 1 - steps]))
    return [
        upstream * kept,
        hidden * of_last,
        cell * of_cell,
        tf.reduce_sum(upstream * kept, [0, 1]),
    ]


simulated.REPLACEMENT_OPS.update(CudnnRNNV3=recurrent, CudnnRNNBackpropV3=recurrent_gradient)


@case("CudnnRNNV3 CudnnRNNBackpropV3")
def _(d):
    attrs, rows, steps = (
        {"time_major": d.flag(), "rnn_mode": d.pick("lstm", "gru")},
        d.size(),
        d.size(),
    )
    order = -1 if attrs["time_major"] else 1
    x, hidden = (d.floats([*[rows, n][::order], 2]) for n in (steps, 1))
    cell = hidden + 1 if attrs["rnn_mode"] == "lstm" else tf.constant(0.0)
    inputs = x, hidden, cell, d.floats([2]), d.integers([rows], steps) + 1

    def run(name, *inputs):
        is_real = simulated.is_partitioned()
        return (
            call(name, *inputs, **attrs)
            if is_real
            else simulated.REPLACEMENT_OPS[name](attrs, *inputs)
        )

    output, last, last_cell, *scratch = run("CudnnRNNV3", *inputs)
    upstream = tf.cos(output), last * 3, cell
    found = run("CudnnRNNBackpropV3", *inputs, output, last, last_cell, *upstream, *scratch)
    return output, last, found[0], found[1], found[3]


@case("residual")
def _(d):
    x = d.floats()
    axes = d.axes(x.shape.rank) or [0]
    mean = tf.reduce_mean(x, axes, True)
    return (
        mean,
        tf.reduce_mean(tf.square(x - mean), axes, True),
        tf.reduce_mean(x - mean, axes, True),
    )
