"""Every private name and patch of Keras's optimizers."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf
from keras.src.optimizers import base_optimizer

from raydist.engine.compat import keras_compat, variable_compat
from raydist.engine.compat.patching import patch, patched, put
from raydist.engine.types import Function, Optimizer, Variable

# What a subclass may override, and still update each variable by itself.
_OF_ONE_VARIABLE = ("build", "update_step", "get_config", "from_config")


def scales_loss(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    return optimizer.inner_optimizer if scales_loss(optimizer) else optimizer


def leaves(optimizer: Optimizer) -> list[Optimizer]:
    """Those that do its updates. Only a `MultiOptimizer` has several."""
    inner = inner_optimizer(optimizer)
    return list(inner.optimizers) if type(inner).__name__ == "MultiOptimizer" else [inner]


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """It, and all that it wraps."""
    found = optimizer, inner_optimizer(optimizer), *leaves(optimizer)
    return list({id(each): each for each in found}.values())


def leave_strategy(optimizer: Optimizer) -> None:
    """Makes a built optimizer update the variables it is shown as in one process."""
    for part in parts(optimizer):
        part._distribution_strategy = tf.distribute.get_strategy()


def learning_rate_source(optimizer: Optimizer) -> object:
    """The variable, schedule or function behind `learning_rate`."""
    return inner_optimizer(optimizer)._learning_rate


def set_learning_rate_source(optimizer: Optimizer, source: object) -> None:
    put(inner_optimizer(optimizer), "_learning_rate", source)


def is_kerases_own(optimizer: Optimizer, weights: Sequence[Variable]) -> bool:
    """Returns whether only Keras's own classes take part in an update of these weights."""
    objects = [
        *parts(optimizer),
        *map(learning_rate_source, leaves(optimizer)),
        *(weight.constraint for weight in weights if weight.constraint is not None),
    ]
    return all(type(each).__module__.startswith(f"{keras.__name__}.") for each in objects)


def spared_from_decay(optimizer: Optimizer) -> list[str]:
    """Returns what `exclude_from_weight_decay` was given: the names, and the number of variables."""
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    count = len(getattr(optimizer, "_exclude_from_weight_decay", ()))
    return sorted(pattern.pattern.split("|") if pattern else ()) + [f"{count} variables"] * (
        count > 0
    )


def optimized(optimizer: Optimizer) -> list[Variable]:
    """The weights that it was built on."""
    return list(inner_optimizer(optimizer)._trainable_variables)


def slots(optimizer: Optimizer, variable: Variable) -> list[Variable]:
    """What Adam or SGD keeps for a variable."""
    index = optimizer._get_variable_index(variable)
    if isinstance(optimizer, keras.optimizers.SGD):
        return [optimizer.momentums[index]] if optimizer.momentum else []
    return [optimizer._momentums[index], optimizer._velocities[index]]


def listed_slots(leaf: Optimizer) -> list[list[Variable]]:
    """By weight, what it has in lists with an entry for each, which is how Keras's keep them."""
    count = len(leaf._trainable_variables)
    own = set(map(id, leaf.variables))
    lists = [
        each
        for name, each in vars(leaf).items()
        if isinstance(each, list) and len(each) == count
        if name != "_variables" and not name.startswith("_self_")
    ]
    return [[each[at] for each in lists if id(each[at]) in own] for at in range(count)]


def moving_averages(optimizer: Optimizer) -> list[tuple[Variable, Variable]]:
    """Each weight that the optimizer averages, with the variable that holds the average."""
    return [
        pair
        for leaf in leaves(optimizer)
        if leaf.use_ema and leaf.built
        for pair in zip(
            leaf._trainable_variables, leaf._model_variables_moving_average, strict=True
        )
    ]


def accumulators(leaf: Optimizer) -> list[Variable]:
    """By weight, if it has `gradient_accumulation_steps`."""
    return list(leaf._accumulated_gradients) if leaf.gradient_accumulation_steps else []


def overridden(optimizer: Optimizer) -> list[str]:
    """Keras's methods in whose place the user's code may see all variables at once."""
    kinds = type(optimizer).__mro__
    users = [kind for kind in kinds if not kind.__module__.startswith(("keras.", "tensorflow."))]
    names = {name for owner in (optimizer, *users[:-1]) for name in vars(owner)}
    return sorted(
        name
        for name in names - set(_OF_ONE_VARIABLE)
        if not name.startswith("__")
        if callable(getattr(keras.Optimizer, name, None)) or name == "check_finite"
    )


def patched_update_step(optimizer: Optimizer, update: Function) -> AbstractContextManager[None]:
    """Only a subclass could otherwise change how one variable is updated."""
    return patched(optimizer, "update_step", update)


def patched_clipping(leaf: Optimizer, clip: Function) -> AbstractContextManager[None]:
    """Keras takes the norms of the gradients that it is given."""
    return patched(leaf, "_clip_gradients", clip)


def patched_finite_check(optimizer: Optimizer, check: Function) -> AbstractContextManager[None]:
    """Loss scaling looks only at the gradients that it is given."""
    return patched(optimizer, "check_finite", check)


@contextlib.contextmanager
def updating(leaf: Optimizer, stand_ins: Mapping[int, Variable]) -> Iterator[None]:
    """Its moving averages are of these, by the ids of the weights that it was built on."""
    before = leaf._trainable_variables
    put(leaf, "_trainable_variables", [stand_ins.get(id(each), each) for each in before])
    try:
        yield
    finally:
        put(leaf, "_trainable_variables", before)


def patched_new_slots(add_variable: Function) -> AbstractContextManager[None]:
    """Keras gives a slot its whole value as it makes it."""
    return patched(keras.Optimizer, "add_variable", add_variable, this_thread=True)


@functools.cache
def patch_for_kept_weights() -> None:
    """To be built on a weight, Keras asks it for a whole value of which it needs nothing."""

    def key(original: Function, optimizer: Optimizer, variable: Variable) -> object:
        is_kept = variable_compat.storage_of(variable)
        return original(optimizer, keras_compat.stored(variable) if is_kept else variable)

    def add(
        original: Function, optimizer: Optimizer, reference_variable: Variable, *a: Any, **k: Any
    ) -> Variable:
        if variable_compat.storage_of(reference_variable):
            original = base_optimizer.BaseOptimizer.add_variable_from_reference
        return original(optimizer, reference_variable, *a, **k)

    patch(keras.Optimizer, "_var_key", key)
    patch(keras.Optimizer, "add_variable_from_reference", add)
