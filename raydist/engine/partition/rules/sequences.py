"""Rules of the fused kernels for sequences: cuDNN's recurrent layers, and the CTC loss."""

import functools

from raydist.engine.partition.labels import OPAQUE, Labels, Op, Rule
from raydist.engine.partition.rules import local_ops
from raydist.engine.partition.rules.table import rule


def _recurrent(op: Op) -> tuple[Labels, Labels, Labels]:
    """Returns the labels of a sequence, of a hidden state, and of a cell state."""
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
    sequence, hidden, cell = each = _recurrent(op)
    inputs = [*each, [], ["row"], sequence, hidden, cell or OPAQUE, *each, OPAQUE, OPAQUE]
    made = Rule(inputs, [*each, []], ["step", "layer"], list(map(op.shape, range(4))))
    return None if op.attrs.get("dropout") else made


@rule("CTCLoss")
def _ctc_loss(op: Op) -> Rule:
    """Its labels are a sparse tensor, which each replica takes whole, and picks its rows from."""
    logits = [0, 1, 2]
    local_fn = functools.partial(local_ops.ctc_loss, op.node)
    return Rule([logits, [], [], [1]], [[1], logits], [0, 2], local_fn=local_fn)
