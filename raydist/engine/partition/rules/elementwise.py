"""Holds the rules of elementwise ops, and of others that leave each value in its place."""

from raydist.engine.partition.rules.base import Op, Rule, aligned, rule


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
    TruncateMod Xdivy Xlog1py Xlogy ZerosLike residual"""
)
def _elementwise(op: Op) -> Rule:
    labels, shape = aligned(*map(op.shape, range(op.input_count)))
    return Rule(labels, [range(len(shape))], shapes=[shape])


@rule("Equal NotEqual")
def _comparison(op: Op) -> Rule | None:
    # With `incompatible_shape_error=False`, shapes that don't broadcast give one scalar.
    may_differ = not op.attrs.get("incompatible_shape_error", True) and op.shape(0) != op.shape(1)
    return None if may_differ and op.shape(0) and op.shape(1) else _elementwise(op)


@rule("EnsureShape")
def _ensure_shape(op: Op) -> Rule:
    """Drops the check on a shard, whose shape is not the global one."""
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
