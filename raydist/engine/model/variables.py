"""A program's variables: listing and naming them, and matching them to a checkpoint's arrays."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray

from raydist import checks
from raydist.checkpoint.state import Arrays
from raydist.engine.comm.replicas import backing, is_local
from raydist.engine.compat import keras_compat
from raydist.engine.model.resolved import ResolvedSpec
from raydist.errors import CheckpointError, ModelError

Named = dict[str, Any]
_NEW_PHASE = (
    "Use the model_fn that wrote it, or start a new phase: "
    "a new model_dir, with warm_start= set to this one."
)


class Variables:
    """Keras's and TensorFlow's variables, by group and name. Each is listed once.

    Attributes:
        weights: The groups "model" and "state" together.
        by_key: All groups' variables, as "group:name".
        local: Those of them of which each replica has its own value.
        aliases: The variables of `state` by their names there, even those that the model has too.
        rates: Each optimizer, by the name that hooks use for its learning rate.
    """

    def __init__(self, program: ResolvedSpec) -> None:
        model, optimizers = program.model, list(program.optimizers.values())
        compiled = model is not None and model.compiled
        own = _named(model.weights if model is not None else ())
        taken = {id(each) for each in own.values()}
        state = [pair for name, each in program.state.items() for pair in _of_member(name, each)]
        self.groups: dict[str, Named] = {
            "model": own,
            "state": dict(
                {id(each): (name, each) for name, each in state if id(each) not in taken}.values()
            ),
            "optimizer": _named(each for optimizer in optimizers for each in optimizer.variables),
            "metrics": _named(
                each for metric in program.metrics(compiled=compiled) for each in metric.variables
            ),
        }
        self.weights = {**own, **self.groups["state"]}
        self.aliases = dict(state)
        self.by_key = {
            f"{group}:{name}": each
            for group, named in self.groups.items()
            for name, each in named.items()
        }
        self.local = {
            key: each
            for key, each in self.by_key.items()
            if key.startswith("metrics:") or is_local(each)
        }
        self.averages = [pair for each in optimizers for pair in keras_compat.moving_averages(each)]
        self.rates = {
            f"{name}/learning_rate" if len(optimizers) > 1 else "learning_rate": each
            for name, each in program.optimizers.items()
        }

    def average_names(self) -> dict[str, str]:
        weights = {id(each): name for name, each in self.weights.items()}
        averages = {id(each): name for name, each in self.groups["optimizer"].items()}
        return {weights[id(weight)]: averages[id(average)] for weight, average in self.averages}

    def matched(self, group: str, arrays: Arrays) -> list[tuple[Any, NDArray[Any]]]:
        """Pairs a group's variables with a checkpoint's arrays, or says how they differ."""
        if difference := self.differs(group, arrays):
            raise CheckpointError(
                f"The checkpoint was written for another {group}: {difference}. {_NEW_PHASE}"
            )
        return list(zip(self.groups[group].values(), arrays.values(), strict=True))

    def differs(self, group: str, arrays: Arrays) -> str | None:
        own = self.groups[group]
        for (our_name, variable), (name, array) in zip(own.items(), arrays.items(), strict=False):
            ours, theirs = described(variable), f"{array.dtype.name} {array.shape}"
            is_renamed = group == "state" and our_name.split("/")[0] != name.split("/")[0]
            if ours != theirs or is_renamed:
                return f"its {name!r} is {theirs}, where model_fn's {our_name!r} is {ours}"
        if len(own) != len(arrays):
            return f"it has {len(arrays)} variables, and model_fn's has {len(own)}"
        return None


def described(variable: Any) -> str:
    return f"{backing(variable).dtype.name} {tuple(variable.shape)}"


def unique(variables: Iterable[Any]) -> list[Any]:
    return list({id(variable): variable for variable in variables}.values())


def path(variable: Any) -> str:
    return str(
        variable.path if isinstance(variable, keras.Variable) else variable.name.removesuffix(":0")
    )


def _named(variables: Iterable[Any], prefix: str = "") -> Named:
    """By Keras's paths, with a suffix where several variables share one."""
    seen: dict[str, int] = {}
    result = {}
    for variable in unique(variables):
        name = prefix + path(variable)
        seen[name] = count = seen.get(name, 0) + 1
        result[name if count == 1 else f"{name}:{count}"] = variable
    return result


def _of_member(name: str, member: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(member, keras.Variable | tf.Variable):
        return [(name, member)]
    if isinstance(member, keras.Optimizer):
        return []
    if isinstance(member, keras.Layer | keras.Metric):
        return _named(
            member.weights if isinstance(member, keras.Layer) else member.variables, f"{name}/"
        ).items()
    found = []
    if isinstance(member, tf.__internal__.tracking.Trackable):
        found = [
            each
            for each in tf.train.TrackableView(member).descendants()
            if isinstance(each, tf.Variable)
        ]
    if not found and not isinstance(member, keras.random.SeedGenerator):
        raise ModelError(
            f"state[{name!r}] must be a variable, or a layer or trackable that has some; got {member!r:.80}."
        )
    return _named(found, f"{name}/").items()


def rate_variable(optimizer: Any) -> Any:
    """`None` for a schedule."""
    rate = keras_compat.learning_rate_source(optimizer)
    return rate if isinstance(rate, keras.Variable) else None


def about(program: ResolvedSpec, variables: Variables) -> dict[str, Any]:
    """What `model_fn` decided that the variables' shapes don't show, as JSON."""
    rates = [rate_variable(each) for each in program.optimizers.values()]
    return {
        "optimizers": [
            type(keras_compat.inner_optimizer(each)).__name__
            for each in program.optimizers.values()
        ],
        "learning_rates": [None if rate is None else float(rate.numpy()) for rate in rates],
        "trainable": trainable(variables),
        "vocabularies": vocabularies(program),
    }


def trainable(variables: Variables) -> list[bool]:
    return [bool(weight.trainable) for weight in variables.weights.values()]


def vocabularies(program: ResolvedSpec) -> dict[str, int]:
    """A checksum for each lookup layer."""
    return {
        layer.name: zlib.crc32(repr(list(map(str, layer.get_vocabulary()))).encode())
        for layer in program.layers
        if hasattr(layer, "get_vocabulary")
    }


def check_same_vocabularies(ours: Mapping[str, int], theirs: Mapping[str, Any]) -> None:
    pairs = zip(ours.items(), theirs["vocabularies"].values(), strict=False)
    if changed := [name for (name, new), old in pairs if new != old]:
        raise CheckpointError(
            f"The vocabulary of {checks.listed(changed)} is not the one that the checkpoint was "
            "trained with, so its weights would belong to other words. Use the same vocabulary, in "
            "the same order, or a new model_dir."
        )


def check_same_trainable(variables: Variables, before: list[bool]) -> None:
    flags = zip(variables.weights, trainable(variables), before, strict=True)
    if changed := [name for name, new, old in flags if new != old]:
        raise ModelError(
            f"`trainable` has changed mid-job for {checks.listed(changed, 3)}. Start a new phase for "
            "that: a new model_dir, with warm_start= set to this one."
        )


def check_same_optimizers(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    if ours["optimizers"] != theirs["optimizers"]:
        raise CheckpointError(
            f"The checkpoint was written for another optimizer: {checks.listed(theirs['optimizers'])}, "
            f"where model_fn has {checks.listed(ours['optimizers'])}. {_NEW_PHASE}"
        )
