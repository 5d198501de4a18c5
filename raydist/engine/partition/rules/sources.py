"""Rules of ops that make a tensor from its shape, such as noise."""

import functools

from raydist.engine.partition import sizes
from raydist.engine.partition.labels import Op, Rule
from raydist.engine.partition.rules import local_ops
from raydist.engine.partition.rules.table import rule, shape_entries, where_known


@rule("Fill Empty")
def _fill(op: Op) -> Rule:
    wanted = op.sizes(0)
    return Rule([], [where_known(wanted)], shapes=[wanted], entries=shape_entries(0, wanted))


@rule(
    """StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2
    StatelessRandomUniformFullIntV2"""
)
def _draw(op: Op) -> Rule:
    wanted = op.sizes(0)
    local_fn = functools.partial(local_ops.draw, op.node)
    return Rule([], [where_known(wanted)], shapes=[wanted], local_fn=local_fn)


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
    (start,), (limit,), (stride,) = map(op.sizes, range(3))
    if start != 0 or limit is None or not isinstance(stride, int):
        return None
    return Rule([], [[]], shapes=[[sizes.over(limit, stride)]])
