"""Keras programs with one line changed end as they do in Keras."""

import functools

import pytest
import unchanged
from conftest import scaling_of

import raydist


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", unchanged.NAMES)
def test_a_program_ends_as_in_keras(make_trainer, name, workers):
    fit = functools.partial(raydist.fit, scaling=scaling_of(workers))
    unchanged.assert_same(unchanged.outcome(name, fit), unchanged.in_keras(name))
