"""Names a model's variables, and matches them to a checkpoint's arrays."""

import functools
import re
from collections.abc import Iterable, Mapping

import keras
import numpy as np
import tensorflow as tf

from raydist.checkpoint.arrays import StateValue
from raydist.checkpoint.state import State, StateValues
from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import optimizer_compat, tf_compat
from raydist.engine.model import structure
from raydist.engine.model.resolved import ResolvedSpec, unique
from raydist.engine.types import Array, Json, Optimizer, Variable
from raydist.errors import CheckpointError, ModelError
from raydist.util import checks

Named = dict[str, Variable]
StateDict = dict[str, Array]
"""Arrays by the keys of `Variables.by_key`."""

WEIGHTS = ("model", "state")
_RATE = re.compile(r"/learning_rate(:\d+)?$")
_NEW_PHASE = (
    "Use the model_fn that wrote it, or start a new phase: "
    "a new model_dir, with warm_start= set to this one."
)


class Variables:
    """Lists Keras's and TensorFlow's variables by group and name, each of them once.

    The group "extra" has the other variables that the model reaches, such as one in its loss.

    Attributes:
        weights: The groups "model" and "state" together.
        by_key: All groups' variables, as "group:name".
        local: The variables of which each replica has its own value, by key.
        aliases: The variables of `state` by their names there, even those that the model has too.
        rates: Each optimizer, by the name that hooks use for its learning rate.
    """

    def __init__(self, resolved: ResolvedSpec, rank: int = 0) -> None:
        self._rank = rank
        self._resolved = resolved
        optimizers = list(resolved.optimizers.values())
        metrics = resolved.metrics(compiled=resolved.is_compiled)
        model = _named(resolved.model.weights if resolved.model is not None else ())
        taken = set(map(id, model.values()))
        state = [pair for member in resolved.state.items() for pair in _of_member(*member)]
        self.groups: dict[str, Named] = {
            "model": model,
            "state": dict({id(v): (name, v) for name, v in state if id(v) not in taken}.values()),
            "optimizer": _named(v for optimizer in optimizers for v in optimizer.variables),
            "metrics": _named(v for metric in metrics for v in metric.variables),
        }
        listed = {id(variable) for named in self.groups.values() for variable in named.values()}
        self.groups["extra"] = {
            n: v for n, v in resolved.reached_variables.items() if id(v) not in listed
        }
        self.weights = {**model, **self.groups["state"]}
        self.aliases = dict(state)
        self.by_key = {
            f"{group}:{name}": variable
            for group, named in self.groups.items()
            for name, variable in named.items()
        }
        self.local = {
            key: variable
            for key, variable in self.by_key.items()
            if key.startswith("metrics:") or copies.is_local(variable)
        }
        self._averages = [pair for o in optimizers for pair in optimizer_compat.moving_averages(o)]
        self.rates = _by_rate(resolved)

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Returns the place in the model's structure of each weight and of its slots, by key."""
        places = self._resolved.places()
        for leaf in self.rates.values():
            slots = optimizer_compat.inner_optimizer(leaf).variables
            places |= structure.of_slots(slots, optimizer_compat.weights_of(leaf), places)
        return {key: places[id(each)] for key, each in self.by_key.items() if id(each) in places}

    @property
    def trainable(self) -> list[Variable]:
        return [weight for weight in self.weights.values() if weight.trainable]

    def keys(self, *groups: str) -> list[str]:
        return [f"{group}:{name}" for group in groups for name in self.groups[group]]

    def state_dict(self, keys: Iterable[str], index: int = 0) -> StateDict:
        """Copies one local replica's values to the host. A device has no room for a second copy."""
        return {key: tf_compat.to_host(copies.of(self.by_key[key], index)) for key in keys}

    def load_state_dict(self, values: Mapping[str, StateValue], index: int | None = None) -> None:
        """Sets the job's value of each variable, or with `index` only that local replica's copy."""
        for key, value in values.items():
            if index is None:
                copies.assign_total(self.by_key[key], value, self._rank)
            else:
                copy = copies.of(self.by_key[key], index)
                copy.assign(np.asarray(value, copy.dtype.as_numpy_dtype))

    def load_copies(self, stored: Iterable[tuple[str, StateValue]], replicas: Replicas) -> None:
        """Restores each replica's own value, if the number of replicas is the same as before.

        Training then goes on with the same bits.
        """
        for key, values in stored:
            if values.shape == (replicas.count, *self.by_key[key].shape):
                self.load_own_copies(key, np.asarray(values), replicas)

    def load_own_copies(self, key: str, by_replica: Array, replicas: Replicas) -> None:
        """Gives each local replica its own entry of all replicas' values of a variable."""
        for index in range(replicas.local):
            self.load_state_dict({key: by_replica[replicas.first + index]}, index)

    def averages(self) -> dict[str, str]:
        """Maps the key of each weight that has a moving average to the key of that average."""
        keys = {id(self.by_key[key]): key for key in self.keys(*WEIGHTS, "optimizer")}
        return {keys[id(weight)]: keys[id(average)] for weight, average in self._averages}

    def matched(self, state: State, *groups: str) -> StateValues:
        """Returns a checkpoint's arrays by the keys of these groups, and raises on a mismatch."""
        found: StateValues = {}
        for group in groups:
            found |= self._matched(group, self.groups[group], state.groups[group], state)
        return found

    def matched_slots(self, state: State) -> StateValues:
        """Matches the group "optimizer", in which a rate may have become a schedule or the reverse."""
        named = self.groups["optimizer"]
        arrays = state.groups["optimizer"]
        if len(named) != len(arrays):
            named = {name: each for name, each in named.items() if not _RATE.search(name)}
            arrays = {name: each for name, each in arrays.items() if not _RATE.search(name)}
        return self._matched("optimizer", named, arrays, state)

    def _matched(self, group: str, named: Named, arrays: StateValues, state: State) -> StateValues:
        if difference := self._difference(group, named, arrays, state):
            raise CheckpointError(
                f"The checkpoint was written for another {group}: {difference}. {_NEW_PHASE}"
            )
        pairs = zip(named, arrays.values(), strict=True)
        return {f"{group}:{name}": array for name, array in pairs}

    def matched_extras(self, state: State) -> StateValues:
        """Returns a checkpoint's arrays for the group "extra", where name and shape match."""
        stored = state.groups.get("extra", {})
        return {
            f"extra:{name}": stored[name]
            for name, variable in self.groups["extra"].items()
            if name in stored and variable.shape.is_compatible_with(stored[name].shape)
        }

    def differs(self, group: str, state: State) -> str | None:
        """Describes the first mismatch between a group and a checkpoint's, or returns `None`."""
        return self._difference(group, self.groups[group], state.groups[group], state)

    def _difference(
        self, group: str, named: Named, arrays: StateValues, state: State
    ) -> str | None:
        for (our_name, variable), (name, array) in zip(named.items(), arrays.items(), strict=False):
            ours = described(variable)
            theirs = f"{array.dtype.name} {array.shape}"
            is_renamed = group == "state" and our_name.split("/")[0] != name.split("/")[0]
            if ours != theirs or is_renamed:
                return f"its {name!r} is {theirs}, where model_fn's {our_name!r} is {ours}"
            here = self.names.get(f"{group}:{our_name}")
            there = state.names.get(f"{group}:{name}")
            if (
                here
                and there
                and self._comparable_place(group, here) != self._comparable_place(group, there)
            ):
                return f"its {name!r} is at {there!r}, where model_fn has {our_name!r} at {here!r}"
        if len(named) != len(arrays):
            return f"it has {len(arrays)} variables, and model_fn's has {len(named)}"
        return None

    def _comparable_place(self, group: str, name: str) -> str:
        """Returns the part of a variable's place that must be the same as in the checkpoint."""
        # A slot's weight follows from the order, and its name can't tell two with the same path apart.
        if group == "optimizer":
            return name.rpartition("/")[2]
        # The model of `fit` is built with whatever the caller's own counters stand at.
        return re.sub(r"[_.]?\d+", "", name) if self._resolved.is_live else name


def _by_rate(resolved: ResolvedSpec) -> dict[str, Optimizer]:
    found = {}
    for name, optimizer in resolved.optimizers.items():
        prefix = f"{name}/" if len(resolved.optimizers) > 1 else ""
        leaves = optimizer_compat.leaves(optimizer)
        if leaves == [optimizer_compat.inner_optimizer(optimizer)]:
            found[f"{prefix}learning_rate"] = optimizer
        else:
            found |= {f"{prefix}{at}/learning_rate": leaf for at, leaf in enumerate(leaves)}
    return found


def described(variable: Variable) -> str:
    """Returns a variable's type and shape as text."""
    return f"{copies.backing(variable).dtype.name} {tuple(variable.shape)}"


def path(variable: Variable) -> str:
    """Returns a Keras variable's path, or a TensorFlow variable's name."""
    is_keras = isinstance(variable, keras.Variable)
    return str(variable.path if is_keras else variable.name.removesuffix(":0"))


def _named(variables: Iterable[Variable], prefix: str = "") -> Named:
    """Returns the variables by their paths, with a suffix where several share one."""
    seen: dict[str, int] = {}
    result = {}
    for variable in unique(variables):
        name = prefix + path(variable)
        count = seen.get(name, 0) + 1
        seen[name] = count
        result[name if count == 1 else f"{name}:{count}"] = variable
    return result


def _of_member(name: str, member: object) -> Iterable[tuple[str, Variable]]:
    """Returns the named variables of one member of a spec's `state`."""
    if isinstance(member, keras.Variable | tf.Variable):
        return [(name, member)]
    if isinstance(member, keras.Optimizer):
        return []
    if isinstance(member, keras.Layer | keras.Metric):
        found = member.weights if isinstance(member, keras.Layer) else member.variables
        return _named(found, f"{name}/").items()
    found = []
    if isinstance(member, tf_compat.Trackable):
        descendants = tf.train.TrackableView(member).descendants()
        found = [node for node in descendants if isinstance(node, tf.Variable)]
    if not found and not isinstance(member, keras.random.SeedGenerator):
        raise ModelError(
            f"state[{name!r}] must be a variable, or a layer or trackable that has some; got {member!r:.80}."
        )
    return _named(found, f"{name}/").items()


def rate_variable(optimizer: Optimizer) -> Variable | None:
    """Returns the variable of an optimizer's learning rate, or `None` for a schedule."""
    rate = optimizer_compat.learning_rate_source(optimizer)
    return rate if isinstance(rate, keras.Variable) else None


def about(resolved: ResolvedSpec, variables: Variables) -> dict[str, Json]:
    """Returns as JSON the choices of `model_fn` that the variables' shapes don't show."""
    optimizers = variables.rates.values()
    rates = map(rate_variable, optimizers)
    return {
        "optimizers": [type(optimizer_compat.inner_optimizer(o)).__name__ for o in optimizers],
        "learning_rates": [None if rate is None else float(rate.numpy()) for rate in rates],
        "trainable": trainable(variables),
        "vocabularies": resolved.vocabularies(),
    }


def trainable(variables: Variables) -> list[bool]:
    return [bool(weight.trainable) for weight in variables.weights.values()]


def check_same_vocabularies(ours: Mapping[str, int], theirs: Mapping[str, Json]) -> None:
    pairs = zip(ours.items(), theirs["vocabularies"].values(), strict=False)
    if changed := [name for (name, new), old in pairs if new != old]:
        raise CheckpointError(
            f"The vocabulary of {checks.listed(changed)} is not the one that the checkpoint was "
            "trained with, so its weights would belong to other words. Use the same vocabulary, in "
            "the same order, or a new model_dir."
        )


def check_same_trainable(variables: Variables, before: list[bool], now: list[bool]) -> None:
    flags = zip(variables.weights, now, before, strict=True)
    if changed := [name for name, new, old in flags if new != old]:
        raise ModelError(
            f"`trainable` has changed mid-job for {checks.listed(changed, 3)}. Start a new phase for "
            "that: another call of fit, or a new model_dir with warm_start= set to this one."
        )


def check_same_optimizers(ours: Mapping[str, Json], theirs: Mapping[str, Json]) -> None:
    if ours["optimizers"] != theirs["optimizers"]:
        raise CheckpointError(
            f"The checkpoint was written for another optimizer: {checks.listed(theirs['optimizers'])}, "
            f"where model_fn has {checks.listed(ours['optimizers'])}. {_NEW_PHASE}"
        )
