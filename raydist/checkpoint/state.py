"""A job's state as plain data, free of TensorFlow and of the worker count."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class State:
    """The values of all variables.

    Attributes:
        groups: The arrays of "model", "optimizer" and "metrics". They are matched to variables by
            position, since Keras makes up names from a counter in the process.
        averages: For each weight with a moving average, the optimizer's array that holds it.
        about: What `model_fn` decided that the arrays' shapes don't show.
    """

    groups: dict[str, Arrays]
    averages: dict[str, str]
    about: dict[str, Any] = field(default_factory=dict)

    def final_weights(self) -> Arrays:
        """The weights as Keras leaves them after `fit`: averaged, if the optimizer does that."""
        return {
            name: self.groups["optimizer"][self.averages[name]] if name in self.averages else raw
            for name, raw in self.groups["model"].items()
        }

    def for_use(self) -> "State":
        """Only what it takes to evaluate or predict."""
        return State({"model": self.final_weights()}, {}, self.about)
