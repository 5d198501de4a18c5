"""Keras programs with one line changed end as they do in Keras."""

import functools

import pytest
import unchanged
from shared_workers import scaling_of

import raydist

CORE = {("gan", 2), ("cached_pipeline", 2)}
# test_gpu_step compares the first two with Keras on workers, and test_fit_recovery the others.
ELSEWHERE = ("bucketed_lstm", "mixed_precision", "imbalanced_classes", "endless_generator")
RUNS = [
    *((name, 2) for name in unchanged.NAMES if name not in ELSEWHERE),
    *((name, 0) for name in ("gan", "py_dataset")),
]


def marks_of(name, workers):
    if (name, workers) in CORE:
        return pytest.mark.core
    return () if workers else pytest.mark.local


@pytest.mark.parametrize(
    ("name", "workers"), [pytest.param(*run, marks=marks_of(*run)) for run in RUNS]
)
def test_a_program_ends_as_in_keras(make_trainer, name, workers):
    fit = functools.partial(raydist.fit, scaling=scaling_of(workers))
    unchanged.assert_same(unchanged.outcome(name, fit), unchanged.in_keras(name))
