"""Every rule is right: the replicas' parts, put together, equal the whole."""

import dataclasses
import zlib

import numpy as np
import pytest
import simulated
import tensorflow as tf
from rule_cases import CASES, Draw

from raydist.engine.partition import rules
from raydist.engine.partition.rules.base import Scaled

# These rules only tell a shape.
WHOLE = {
    *("StatelessTruncatedNormalV2", "StatelessRandomUniform", "StatelessRandomNormal", "Range"),
    *("StatelessTruncatedNormal", "StatelessRandomGammaV2", "StatelessRandomGammaV3"),
    *("StatelessRandomBinomial", "StatelessRandomPoisson", "StatelessParameterizedTruncatedNormal"),
}
GROUPS = 6


def check(cases, seed):
    """Takes a step that holds all these cases, on random shares."""
    random = np.random.default_rng([seed, zlib.crc32(cases[0].encode())])
    rows = int(random.integers(5, 8))

    def step(*ranges):
        made = {}
        for names in cases:
            with tf.name_scope(names.split()[0]):
                draw = Draw(seed, zlib.crc32(names.encode()), ranges, (rows, 3))
                tensors = tf.nest.flatten(CASES[names](draw))
                # A replica takes each shape from the rule, and not from the tensor.
                made[names.split()[0]] = tensors + list(map(tf.shape, tensors))
        return made

    ranges, is_open = (
        (np.arange(n, dtype="int32") for n in (rows, 3)),
        "all" if random.integers(3) else False,
    )
    traced = simulated.Step(step, *ranges, is_open=is_open, cuts=["rows", "whole"])
    counts, options = simulated.random_shares(random, rows) if seed else ((rows - 2, 2), {})
    if "group_sum" in cases:
        options.pop("microbatches", None)  # It sums over each micro-batch by itself.
    return traced.check(counts, **options).partition


def group(number):
    return list(CASES)[number::GROUPS]


def test_every_op_in_the_table_has_a_case():
    assert {op for names in CASES for op in names.split()} == set(rules.RULES)


@pytest.mark.parametrize("number", range(GROUPS))
def test_each_op_is_divided_along_its_rows(number):
    partition = check(group(number), 0)
    nodes = [(x.name.partition("/")[0], x) for x in partition.graph.walk()]
    ruled = {(case, x.op) for case, x in nodes if x.op in WHOLE or not partition.is_repeated(x)}
    assert {(names.split()[0], op) for names in group(number) for op in names.split()} <= ruled


@pytest.mark.parametrize("number", range(GROUPS))
@pytest.mark.parametrize("seed", [pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2)])
def test_rules_hold_for_any_shapes_axes_and_shares(number, seed):
    check(group(number), seed)


def unscaled(labels):
    return [[x.name if isinstance(x, Scaled) else x for x in each] for each in labels]


FAULTS = {
    "Softmax": lambda rule: {"locked": ()},
    "Cumsum": lambda rule: {"locked": ()},
    "GatherV2": lambda rule: {"locked": ()},
    "Mean": lambda rule: {"is_mean": False},
    "Max": lambda rule: {"merge": None},
    "Tile": lambda rule: {"outputs": unscaled(rule.outputs)},
    "Slice": lambda rule: {"entries": {}},
    "StatelessRandomUniformV2": lambda rule: {"local_fn": None},
    "Pad": lambda rule: {
        "inputs": [range(len(rule.inputs[0]))],
        "outputs": [range(len(rule.inputs[0]))],
    },
}


@pytest.mark.parametrize(
    "op", [op if op == "Mean" else pytest.param(op, marks=pytest.mark.slow) for op in FAULTS]
)
def test_a_rule_that_is_made_wrong_is_caught(op, monkeypatch):
    right = rules.RULES[op]
    monkeypatch.setitem(
        rules.RULES, op, lambda node: dataclasses.replace(right(node), **FAULTS[op](right(node)))
    )
    (names,) = (names for names in CASES if op in names.split())
    with pytest.raises((AssertionError, ValueError, tf.errors.InvalidArgumentError)):
        for seed in range(30):
            check([names], seed)
