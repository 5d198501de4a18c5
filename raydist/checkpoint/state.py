"""Defines a job's state as plain data, free of TensorFlow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raydist.checkpoint import arrays
from raydist.checkpoint.arrays import StateValue
from raydist.messages import Array as Array

Arrays = dict[str, Array]
StateValues = dict[str, StateValue]
Checksums = dict[str, tuple[int, ...]]
"""Maps a variable's key to a checksum of its copy on each of a worker's replicas."""

# Arrays whose keys have these prefixes are kept in the driver, however large the state is.
ON_DRIVER = ("metrics:", "replicas:", "hooks:")


@dataclass(frozen=True)
class State:
    """Holds the values of all variables. A large state's arrays are read when they are needed.

    Attributes:
        groups: The arrays of "model", "state", "optimizer" and "metrics", by Keras's paths and in
            its order. "replicas" has each replica's copy of the replica-local ones, and "hooks"
            their arrays. "extra", if it is there, has other variables that the model reaches.
        averages: For each weight with a moving average, the optimizer's array that holds it.
        about: What `model_fn` decided that the arrays' shapes don't show.
        names: By key, an array's place in the model's structure. Paths don't tell that, since Keras
            makes them up from a counter in the process. Format 1 has none.
    """

    groups: dict[str, StateValues]
    averages: dict[str, str]
    about: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.by_key().values())

    @property
    def is_large(self) -> bool:
        return self.nbytes > arrays.SMALL_BYTES

    @property
    def hooks(self) -> Arrays:
        """Returns the arrays of the hooks' states."""
        return {name: np.asarray(value) for name, value in self.groups["hooks"].items()}

    def by_key(self) -> StateValues:
        """Returns all arrays by their keys, which read "group:path"."""
        return {
            f"{group}:{path}": value
            for group, values in self.groups.items()
            for path, value in values.items()
        }

    def with_values(self, by_key: Mapping[str, StateValue]) -> "State":
        """Returns a copy in which the arrays with these keys are replaced."""
        groups = {
            group: {path: by_key.get(f"{group}:{path}", value) for path, value in values.items()}
            for group, values in self.groups.items()
        }
        return replace(self, groups=groups)

    def loaded(self) -> "State":
        """Returns a copy with every array read into memory."""
        return self.with_values({key: np.asarray(value) for key, value in self.by_key().items()})

    def weights(self) -> StateValues:
        """Returns the arrays of the groups "model" and "state", by path."""
        return {**self.groups["model"], **self.groups["state"]}

    def for_use(self) -> "State":
        """Returns only what it takes to evaluate or predict.

        As after Keras's `fit`, a weight that has a moving average is replaced by it.
        """
        averaged = {name: self.groups["optimizer"][slot] for name, slot in self.averages.items()}
        groups = {
            group: {name: averaged.get(name, raw) for name, raw in self.groups[group].items()}
            for group in ("model", "state")
        }
        return State({**groups, "extra": self.groups.get("extra", {})}, {}, self.about, self.names)

    def final_weights(self) -> Arrays:
        """Returns the weights of `for_use`, read into memory."""
        return loaded(self.for_use().weights())


def loaded(values: StateValues) -> Arrays:
    """Reads arrays into memory."""
    return {name: np.asarray(value) for name, value in values.items()}


@dataclass(frozen=True)
class ReplicaValues:
    """Holds several replicas' copies of one variable, stacked along a first axis.

    Attributes:
        aggregation: How the copies of a replica-local variable combine, such as "sum" or "mean".
            It is "none" for a variable that is the same on all replicas.
    """

    aggregation: str
    values: Array

    def total(self) -> Array:
        """Returns the one value that the copies stand for together."""
        values = self.values
        if self.aggregation == "sum":
            return np.asarray(values.sum(axis=0, dtype=values.dtype))
        if self.aggregation == "mean" and (values != values[0]).any():
            return np.asarray(values.mean(axis=0, dtype=np.float64).astype(values.dtype))
        return np.asarray(values[0])


# What `load_state_dict` takes: by key, the job's value of a variable, or each replica's own copy.
StateUpdate = dict[str, StateValue | ReplicaValues]


def concatenated(by_worker: Sequence[Mapping[str, ReplicaValues]]) -> dict[str, ReplicaValues]:
    """Puts the workers' results of `state_dict` together, into all replicas' copies by key."""
    return {
        key: replace(chiefs, values=np.concatenate([own[key].values for own in by_worker]))
        for key, chiefs in by_worker[0].items()
    }


def with_copies(chiefs: State, copies: Mapping[str, ReplicaValues]) -> State:
    """Returns the chief's state with the total and all copies of each replica-local variable."""
    groups = {group: dict(values) for group, values in chiefs.groups.items()}
    for key, each in copies.items():
        group, _, name = key.partition(":")
        groups[group][name] = each.total()
    groups["replicas"] = {key: each.values for key, each in copies.items()}
    return replace(chiefs, groups=groups)
