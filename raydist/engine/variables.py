"""A model's variables: listing them, reading them out and putting values back."""

import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from raydist import checks
from raydist.checkpoint.state import Arrays
from raydist.engine import keras_private
from raydist.errors import CheckpointError


class Variables:
    """The Keras variables of a built model, by role. Each is listed once."""

    def __init__(self, model: Any) -> None:
        self.model = list(model.weights)
        self.optimizer = unique(model.optimizer.variables if model.optimizer else ())
        self.metrics = unique(each for metric in model.metrics for each in metric.variables)
        self.averages = keras_private.moving_averages(model.optimizer)
        rate = model.optimizer and keras_private.learning_rate_source(model.optimizer)
        self.learning_rate = rate if isinstance(rate, keras.Variable) else None
        self.all = unique([*model.variables, *self.optimizer, *self.metrics])

    def average_names(self) -> dict[str, str]:
        model, optimizer = _names_by_id(self.model), _names_by_id(self.optimizer)
        return {model[id(weight)]: optimizer[id(average)] for weight, average in self.averages}


def unique(variables: Iterable[Any]) -> list[Any]:
    return list({id(variable): variable for variable in variables}.values())


def names(variables: Sequence[Any]) -> list[str]:
    """Keras's paths, with a suffix where several variables share one."""
    seen: dict[str, int] = {}
    result = []
    for variable in variables:
        seen[variable.path] = count = seen.get(variable.path, 0) + 1
        result.append(variable.path if count == 1 else f"{variable.path}:{count}")
    return result


def _names_by_id(variables: Sequence[Any]) -> dict[int, str]:
    return dict(zip(map(id, variables), names(variables), strict=True))


def named(variables: Sequence[Any], values: Iterable[Any]) -> Arrays:
    return dict(zip(names(variables), map(np.asarray, values), strict=True))


def matched(group: str, variables: Sequence[Any], arrays: Arrays) -> list[tuple[Any, NDArray[Any]]]:
    """Pairs variables with a checkpoint's arrays, or says how they differ."""
    difference = differs(variables, arrays)
    if difference:
        raise CheckpointError(
            f"The checkpoint was written for another {group}: {difference}. Use the model_fn that "
            "wrote it, or train this one in a new model_dir."
        )
    return list(zip(variables, arrays.values(), strict=True))


def differs(variables: Sequence[Any], arrays: Arrays) -> str | None:
    for variable, (name, array) in zip(variables, arrays.items(), strict=False):
        ours, theirs = (variable.dtype, tuple(variable.shape)), (array.dtype.name, array.shape)
        if ours != theirs:
            return (
                f"its {name!r} is {theirs[0]} {theirs[1]}, "
                f"where model_fn's {variable.path!r} is {ours[0]} {ours[1]}"
            )
    if len(variables) != len(arrays):
        return f"it has {len(arrays)} variables, and model_fn's has {len(variables)}"
    return None


def about(model: Any, read: Callable[[list[Any]], list[Any]]) -> dict[str, Any]:
    """What `model_fn` decided that the variables' shapes don't show, as JSON."""
    rate = Variables(model).learning_rate
    return {
        "optimizer": type(keras_private.inner_optimizer(model.optimizer)).__name__,
        "learning_rate": None if rate is None else float(read([rate])[0]),
        "trainable": [bool(weight.trainable) for weight in model.weights],
        "vocabularies": vocabularies(model),
    }


def vocabularies(model: Any) -> dict[str, int]:
    """A checksum for each lookup layer."""
    return {
        layer.name: zlib.crc32(repr(list(map(str, layer.get_vocabulary()))).encode())
        for layer in keras_private.all_layers(model)
        if hasattr(layer, "get_vocabulary")
    }


def check_same_vocabularies(ours: dict[str, int], theirs: dict[str, Any]) -> None:
    pairs = zip(ours.items(), theirs["vocabularies"].values(), strict=False)
    if changed := [name for (name, new), old in pairs if new != old]:
        raise CheckpointError(
            f"The vocabulary of {checks.listed(changed)} is not the one that the checkpoint was "
            "trained with, so its weights would belong to other words. Use the same vocabulary, in "
            "the same order, or a new model_dir."
        )


def check_same_training(
    weights: Sequence[Any], ours: dict[str, Any], theirs: dict[str, Any]
) -> None:
    check_same_vocabularies(ours["vocabularies"], theirs)
    flags = zip(weights, ours["trainable"], theirs["trainable"], strict=True)
    if changed := [weight.path for weight, new, old in flags if new != old]:
        difference = f"`trainable` has changed for {checks.listed(changed, 3)}"
    elif ours["optimizer"] != theirs["optimizer"]:
        difference = f"it had another optimizer, {theirs['optimizer']} and not {ours['optimizer']}"
    else:
        return
    raise CheckpointError(
        f"The job can't go on from its checkpoint: {difference}. Use the model_fn that wrote it, "
        "or train this one in a new model_dir."
    )
