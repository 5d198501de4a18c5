"""Rules of ops that reduce some axes, or work along them."""

import functools

from raydist.engine.partition.labels import Labels, Op, Rule
from raydist.engine.partition.rules import local_ops
from raydist.engine.partition.rules.table import rule, shape_entries
from raydist.engine.partition.sizes import Size


def _reduced(op: Op) -> tuple[list[int], Labels, list[Size | None]]:
    """Returns the axes that a reduction takes away, and its output's labels and shape."""
    gone = op.axes_in(1, len(op.shape(0)))
    shape = op.shape(0)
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
    shape = op.shape(0)
    wanted = op.sizes(1)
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
    return Rule([op.axes(0)], [op.axes(0)], locked=op.axes_in(1, len(op.shape(0))))


@rule("Roll")
def _roll(op: Op) -> Rule:
    return Rule([op.axes(0)], [op.axes(0)], op.axes_in(2, len(op.shape(0))))


@rule("ReverseSequence")
def _reverse_sequence(op: Op) -> Rule:
    rank = len(op.shape(0))
    rows = op.attrs.get("batch_dim", 0) % rank
    steps = op.attrs["seq_dim"] % rank
    return Rule([op.axes(0), [rows]], [op.axes(0)], [steps])


@rule("group_sum")
def _group_sum(op: Op) -> Rule:
    return Rule([["row"], ["row"]], [["row"]], shapes=[op.shape(1)], follows_first=True)
