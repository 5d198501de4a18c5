"""Holds the private names that it takes to hide the strategy under which a model was built."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_lib

from raydist.engine.compat.patching import put
from raydist.engine.types import Dataset, KerasModel, Optimizer, Strategy


def strategy_of(model: KerasModel) -> Strategy | None:
    """Returns the strategy in whose scope a model was made. Its property prefers the current one."""
    return model._distribute_strategy


def set_strategy(model: KerasModel, strategy: Strategy | None) -> None:
    """Sets a model's strategy, and drops the steps that Keras has traced with the old one."""
    put(model, "_distribute_strategy", strategy)
    for name in "train_function", "test_function", "predict_function":
        put(model, name, None)


@contextlib.contextmanager
def with_default_strategy(optimizer: Optimizer) -> Iterator[None]:
    """Has an optimizer forget, for the block, the strategy in whose scope it was made."""
    before = optimizer._distribution_strategy
    put(optimizer, "_distribution_strategy", distribute_lib._get_default_strategy())
    try:
        yield
    finally:
        put(optimizer, "_distribution_strategy", before)


@contextlib.contextmanager
def outside_scopes() -> Iterator[None]:
    """Leaves every strategy's scope for the block, so that new variables are plain ones too."""
    graph = tf.compat.v1.get_default_graph()
    scopes = graph._distribution_strategy_stack
    creators = graph._variable_creator_stack
    graph._distribution_strategy_stack = []
    graph._variable_creator_stack = [
        (priority, creator)
        for priority, creator in creators
        if getattr(creator, "__module__", None) != distribute_lib.__name__
    ]
    try:
        yield
    finally:
        graph._distribution_strategy_stack = scopes
        graph._variable_creator_stack = creators


@contextlib.contextmanager
def acting_as(variable: tf.Variable, copy: tf.Variable) -> Iterator[None]:
    """Turns a distributed variable into one of its copies for the block.

    The object itself changes, since closures and attributes hold it too, not only Keras's variables.
    """
    kind = type(variable)
    members = vars(variable)
    variable.__dict__ = dict(vars(copy))
    variable.__class__ = type(copy)
    try:
        yield
    finally:
        variable.__class__ = kind
        variable.__dict__ = members


def mirror(variable: keras.Variable, strategy: Strategy) -> None:
    """Backs a Keras variable by the `tf.Variable` that it would have got in the strategy's scope."""
    plain = variable._value
    with strategy.scope():
        variable._initialize(plain.read_value())
    # An optimizer finds a weight's slots by this id.
    for copy in strategy.experimental_local_results(variable._value):
        copy._unique_id = plain._unique_id


def undistributed(dataset: Iterable[Any]) -> Dataset | None:
    """Returns the dataset that `experimental_distribute_dataset` was given, if that made this."""
    return getattr(dataset, "_original_dataset", None)
