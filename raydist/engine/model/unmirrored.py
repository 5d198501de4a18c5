"""Shows a model that was built under `MirroredStrategy` as the same model in one process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.comm import copies
from raydist.engine.compat import keras_compat, strategy_compat
from raydist.engine.model import reachable
from raydist.engine.types import KerasModel, Strategy
from raydist.errors import InputError, ModelError

# These have all their replicas in this process.
OF_ONE_PROCESS = (tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy)


def strategies_of(model: object) -> list[Strategy]:
    """Returns the strategies that a Keras 3 model belongs to or is called under."""
    if not isinstance(model, keras.Model):
        return []
    stored: Iterator[Any] = map(keras_compat.stored, model.variables)
    found = [
        strategy_compat.strategy_of(model),
        tf.distribute.get_strategy() if tf.distribute.has_strategy() else None,
        *(each.distribute_strategy for each in stored if _is_distributed(each)),
    ]
    return [each for each in dict.fromkeys(found) if each]


def plain_data(value: Any) -> Any:
    """Returns the dataset behind a distributed one, and any other value as it is."""
    if not isinstance(value, tf.distribute.DistributedDataset):
        return value
    dataset = strategy_compat.undistributed(value)
    if dataset is None:
        raise InputError(
            "A dataset from distribute_datasets_from_function has one replica's batches. Pass a "
            "tf.data.Dataset of global batches instead."
        )
    return dataset


@contextlib.contextmanager
def hiding_strategy(model: KerasModel, callbacks: object) -> Iterator[None]:
    """Makes plain, for the block, all that the model and the callbacks reach.

    Afterwards all copies have the new values, and the variables that the block has made are
    mirrored, so that Keras can go on with the model.
    """
    for each in strategies_of(model):
        if not isinstance(each, OF_ONE_PROCESS):
            raise ModelError(
                f"The model {model.name!r} belongs to a {type(each).__name__}. Leave out the "
                "strategy's scope: raydist's workers take its place."
            )
    strategy = strategy_compat.strategy_of(model)
    generator = keras_compat.existing_seed_generator()
    reached = reachable.find({"model": model, "callbacks": callbacks, "seeds": generator})
    stored = map(keras_compat.stored, reached.all_variables())
    distributed = {id(each): each for each in stored if _is_distributed(each)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(strategy_compat.outside_scopes())
        if strategy:
            stack.callback(_mirror_new_variables, model, reached, strategy)
        for variable in distributed.values():
            stack.enter_context(_as_first_copy(variable))
        for _, owner in reached.paths.values():
            if isinstance(owner, keras.Optimizer):
                stack.enter_context(strategy_compat.with_default_strategy(owner))
            elif isinstance(owner, keras.Model):
                own = strategy_compat.strategy_of(owner)
                stack.callback(strategy_compat.set_strategy, owner, own)
                strategy_compat.set_strategy(owner, None)
        yield


def _is_distributed(variable: tf.Variable | None) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


@contextlib.contextmanager
def _as_first_copy(variable: tf.Variable) -> Iterator[None]:
    """Has a distributed variable act as its first copy, which holds the whole value meanwhile."""
    first, *others = copies.local_copies(variable)
    # Each replica has its own part of a metric.
    if copies.is_local(variable) and copies.aggregation(variable) in ("sum", "mean"):
        first.assign(variable.numpy())
    try:
        with strategy_compat.acting_as(variable, first):
            yield
    finally:
        if others:
            copies.assign_total(variable, first.numpy(), rank=0)


def _mirror_new_variables(model: KerasModel, before: reachable.Reached, strategy: Strategy) -> None:
    for variable in reachable.find({"model": model}).all_variables():
        is_new = isinstance(variable, keras.Variable) and id(variable) not in before.paths
        if is_new and (plain := keras_compat.stored(variable)) is not None:
            strategy_compat.mirror(variable, strategy)
            copies.assign_total(variable, plain.numpy(), rank=0)
