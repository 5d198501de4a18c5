"""A job's state as plain data, free of TensorFlow."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from raydist.messages import Array as Array

Arrays = dict[str, Array]
Checksums = dict[str, tuple[int, ...]]
"""By variable, one for each of a worker's replicas."""


@dataclass(frozen=True)
class State:
    """The values of all variables.

    Attributes:
        groups: The arrays of "model", "state", "optimizer" and "metrics". They are matched to
            variables by position, since Keras makes up names from a counter in the process.
            "replicas" has each replica's copy of the replica-local ones, and "hooks" their arrays.
            "extra", if it is there, has other variables that the model reaches, by name.
        averages: For each weight with a moving average, the optimizer's array that holds it.
        about: What `model_fn` decided that the arrays' shapes don't show.
    """

    groups: dict[str, Arrays]
    averages: dict[str, str]
    about: dict[str, Any] = field(default_factory=dict)

    def for_use(self) -> "State":
        """Only what it takes to evaluate or predict: weights are averaged, as after Keras's `fit`."""
        averaged = {name: self.groups["optimizer"][slot] for name, slot in self.averages.items()}
        groups = {
            group: {name: averaged.get(name, raw) for name, raw in self.groups[group].items()}
            for group in ("model", "state")
        }
        return State({**groups, "extra": self.groups.get("extra", {})}, {}, self.about)

    def final_weights(self) -> Arrays:
        groups = self.for_use().groups
        return {**groups["model"], **groups["state"]}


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
    groups = {group: dict(arrays) for group, arrays in chiefs.groups.items()}
    for each in copies:
        groups[each.group][each.name] = aggregate(each)
    groups["replicas"] = {each.key: each.values for each in copies}
    return State(groups, chiefs.averages, chiefs.about)
