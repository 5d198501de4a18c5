"""Holds the rules of ops that create a tensor from its shape, such as random noise."""

import functools
from collections.abc import Sequence

from raydist.engine.partition import sizes
from raydist.engine.partition.rules import local_ops
from raydist.engine.partition.rules.base import Labels, Op, Rule, rule, shape_entries


def _known_axes(shape: Sequence[sizes.Size | None]) -> Labels:
    """Labels the axes whose sizes are known."""
    return [None if size is None else axis for axis, size in enumerate(shape)]


@rule("Fill Empty")
def _fill(op: Op) -> Rule:
    wanted = op.sizes(0)
    return Rule([], [_known_axes(wanted)], shapes=[wanted], entries=shape_entries(0, wanted))


@rule(
    """StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2
    StatelessRandomUniformFullIntV2"""
)
def _random(op: Op) -> Rule:
    wanted = op.sizes(0)
    local_fn = functools.partial(local_ops.random_shard, op.node)
    return Rule([], [_known_axes(wanted)], shapes=[wanted], local_fn=local_fn)


@rule(
    """StatelessTruncatedNormalV2 StatelessRandomUniform StatelessRandomNormal
    StatelessTruncatedNormal StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomBinomial
    StatelessRandomPoisson StatelessParameterizedTruncatedNormal"""
)
def _unsharded_random(op: Op) -> Rule:
    """Gives only the shape. These ops can't skip ahead to a replica's rows, so aren't sharded."""
    return Rule([], [[]], shapes=[op.sizes(0)])


@rule("Range")
def _range(op: Op) -> Rule | None:
    """Gives only the length of a range that starts at 0."""
    (start,), (limit,), (stride,) = map(op.sizes, range(3))
    if start != 0 or limit is None or not isinstance(stride, int):
        return None
    return Rule([], [[]], shapes=[[sizes.over(limit, stride)]])
