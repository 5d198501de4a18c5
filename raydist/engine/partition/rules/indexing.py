"""Holds the rules of ops that gather or scatter values by their indices."""

from raydist.engine.partition.rules.base import Op, Rule, rule


@rule("OneHot")
def _one_hot(op: Op) -> Rule:
    axes = op.axes(0)
    axis = op.attrs["axis"] % (len(op.shape(0)) + 1)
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
    (axis,) = op.axes_in(2, len(op.shape(0)))
    batch_dims = op.attrs.get("batch_dims", 0)
    if batch_dims < 0:
        return None
    axes = op.axes(0)
    picks = [("index", at) for at in op.axes(1)[batch_dims:]]
    output = [*axes[:axis], *picks, *axes[axis + 1 :]]
    return Rule([axes, [*axes[:batch_dims], *picks]], [output], [axis])


@rule("GatherNd")
def _gather_nd(op: Op) -> Rule | None:
    depth = op.shape(1)[-1]
    picks = [("index", at) for at in op.axes(1)[:-1]]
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
    picks = op.axes(0)[:-1]
    shape = op.sizes(2)
    return Rule([picks, picks], [[None] * len(shape)], shapes=[shape])


@rule("TensorScatterUpdate TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin")
def _scatter_into(op: Op) -> Rule | None:
    depth = op.shape(1)[-1]
    picks = len(op.shape(1)) - 1
    if not isinstance(depth, int) or not picks:
        return None
    updates = [*[None] * picks, *op.axes(0)[depth:]]
    return Rule([op.axes(0), [], updates], [op.axes(0)], range(depth))


@rule("MatrixDiagPartV3")
def _diagonal(op: Op) -> Rule:
    leading = op.axes(0)[:-2]
    return Rule([leading], [[*leading, *[None] * (op.output_rank() - len(leading))]])


@rule("MatrixDiagV3")
def _from_diagonal(op: Op) -> Rule:
    leading = range(op.output_rank() - 2)
    return Rule([leading], [[*leading, None, None]])


@rule("MatrixSetDiagV3")
def _set_diagonal(op: Op) -> Rule | None:
    # With a band of several diagonals, TensorFlow's shape inference fails on an open size.
    is_band = len(set(op.numbers(2))) > 1
    axes = op.axes(0)
    return None if is_band else Rule([axes, axes[:-2]], [axes], locked=axes[-2:])
