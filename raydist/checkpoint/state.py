"""A job's state as plain data, free of TensorFlow."""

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
"""By variable, one for each of a worker's replicas."""

# How the keys begin of the arrays that the driver holds, however large the state is.
ON_DRIVER = ("metrics:", "replicas:", "hooks:")


@dataclass(frozen=True)
class State:
    """The values of all variables. Those of a large state are read when they are needed.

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
        return {name: np.asarray(value) for name, value in self.groups["hooks"].items()}

    def by_key(self) -> StateValues:
        """As "group:path"."""
        groups = self.groups.items()
        return {f"{group}:{path}": value for group, each in groups for path, value in each.items()}

    def with_values(self, by_key: Mapping[str, StateValue]) -> "State":
        groups = {
            group: {path: by_key.get(f"{group}:{path}", value) for path, value in values.items()}
            for group, values in self.groups.items()
        }
        return replace(self, groups=groups)

    def loaded(self) -> "State":
        return self.with_values({key: np.asarray(value) for key, value in self.by_key().items()})

    def weights(self) -> StateValues:
        return {**self.groups["model"], **self.groups["state"]}

    def for_use(self) -> "State":
        """Only what it takes to evaluate or predict: weights are averaged, as after Keras's `fit`."""
        averaged = {name: self.groups["optimizer"][slot] for name, slot in self.averages.items()}
        groups = {
            group: {name: averaged.get(name, raw) for name, raw in self.groups[group].items()}
            for group in ("model", "state")
        }
        return State({**groups, "extra": self.groups.get("extra", {})}, {}, self.about, self.names)

    def final_weights(self) -> Arrays:
        return loaded(self.for_use().weights())


def loaded(values: StateValues) -> Arrays:
    return {name: np.asarray(value) for name, value in values.items()}


@dataclass(frozen=True)
class ReplicaValues:
    """One worker's copies of a replica-local variable, along a first axis."""

    group: str
    name: str
    aggregation: str
    values: Array

    @property
    def key(self) -> str:
        return f"{self.group}:{self.name}"


def joined(by_worker: Sequence[Sequence[ReplicaValues]]) -> list[ReplicaValues]:
    """All replicas' copies of each variable."""
    return [
        replace(each[0], values=np.concatenate([one.values for one in each]))
        for each in zip(*by_worker, strict=True)
    ]


def aggregate(copies: ReplicaValues) -> Array:
    values = copies.values
    if copies.aggregation == "sum":
        return np.asarray(values.sum(axis=0, dtype=values.dtype))
    if copies.aggregation == "mean" and (values != values[0]).any():
        return np.asarray(values.mean(axis=0, dtype=np.float64).astype(values.dtype))
    return np.asarray(values[0])


def with_copies(chiefs: State, copies: Sequence[ReplicaValues]) -> State:
    """The chief's state, with the aggregate in place of its own copy of each local variable."""
    groups = {group: dict(values) for group, values in chiefs.groups.items()}
    for each in copies:
        groups[each.group][each.name] = aggregate(each)
    groups["replicas"] = {each.key: each.values for each in copies}
    return replace(chiefs, groups=groups)
