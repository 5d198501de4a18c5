"""In the graph that TensorFlow runs, every sum adds its terms in one order.

`AddN` starts with whichever input's memory it can reuse, and Grappler makes further ones out of
chains of additions. A test on workers sees that only if it loses a race.
"""

import contextlib

import models
import pytest
import sums
from tensorflow.python.eager import context

from raydist.engine.compat import tf_compat

pytestmark = pytest.mark.core


def unordered_sums(trainer):
    """Takes a step, and returns the names of the optimized graph's sums that may reuse an input."""
    with context.collect_graphs(optimized=True) as graphs:
        trainer.train(models.Case(None).input(), steps=1)
    nodes = [node for graph in graphs for node in graph.node]
    nodes += [node for graph in graphs for fn in graph.library.function for node in fn.node_def]
    long_sums = [node for node in nodes if node.op == "AddN" and node.attr["N"].i > 2]
    assert long_sums
    return [node.name for node in long_sums if node.attr["_forward_input"].list.i != [-2, 0]]


def test_no_sum_of_the_optimized_step_reuses_an_input(make_trainer, tmp_path, monkeypatch):
    sums.export_base(base := str(tmp_path / "base"))
    assert unordered_sums(make_trainer(lambda: sums.with_skips(base))) == []

    # Otherwise the gradient has some, and Grappler makes more.
    monkeypatch.setattr(tf_compat, "ordered_sums", contextlib.nullcontext)
    names = unordered_sums(make_trainer(lambda: sums.with_skips(base), name="unordered"))
    assert {"AddOpsRewrite" in name for name in names} == {False, True}
