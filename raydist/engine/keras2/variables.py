"""Gives the variables of a Keras 2 model the form of Keras 3's, without copying any."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import tensorflow as tf

from raydist.engine.compat import keras2_compat, optimizer_compat
from raydist.engine.compat.keras2_compat import Keras2Object
from raydist.engine.types import Variable
from raydist.errors import ModelError

_OF_ONE_PROCESS = tf.distribute.MirroredStrategy, tf.distribute.OneDeviceStrategy


class Wrappers:
    """Makes one Keras 3 variable for each of a model's, and keeps it.

    For a mirrored variable it wraps the first copy, which `as_one_process` makes the only one.
    """

    def __init__(self) -> None:
        self._wrappers: dict[int, Variable] = {}
        self._strategy: tf.distribute.Strategy | None = None
        self._hidden: list[tuple[tf.Variable, Sequence[tf.Variable]]] = []

    def of(self, variables: Iterable[tf.Variable]) -> list[Variable]:
        """Returns the wrappers of these variables, without repeats."""
        return list({id(each): each for each in map(self._wrapper, variables)}.values())

    @contextlib.contextmanager
    def as_one_process(
        self, model: Keras2Object, optimizers: Sequence[Keras2Object]
    ) -> Iterator[None]:
        """Has a model that was made under a strategy act as if it wasn't, for the block.

        Afterwards all copies of its variables, new ones included, agree with the first.
        """
        strategy = keras2_compat.strategy_of(model)
        self._strategy = strategy
        if strategy is None:
            yield
            return
        if not isinstance(strategy, _OF_ONE_PROCESS):
            raise ModelError(
                f"The model {model.name!r} belongs to a {type(strategy).__name__}. Leave out the "
                "strategy's scope: `scaling` says which devices compute it."
            )
        models = [x for x in keras2_compat.all_layers(model) if keras2_compat.is_a(x, "Model")]
        owners = [*models, *map(keras2_compat.inner_optimizer, optimizers)]
        with keras2_compat.without_strategy(owners):
            try:
                yield
            finally:
                self._show_copies()

    def creating(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the model's strategy, if any, makes the new variables."""
        strategy = self._strategy
        return keras2_compat.creating_in(strategy) if strategy else contextlib.nullcontext()

    def _wrapper(self, variable: tf.Variable) -> Variable:
        plain = keras2_compat.uncast(variable)
        if isinstance(plain, tf.distribute.DistributedValues):
            plain = self._hide_copies(plain)
        if id(plain) not in self._wrappers:
            self._wrappers[id(plain)] = keras2_compat.wrap(plain, plain.name.removesuffix(":0"))
        return self._wrappers[id(plain)]

    def _hide_copies(self, variable: tf.Variable) -> tf.Variable:
        """Leaves a distributed variable only its first copy, with the value of all, and returns it."""
        first, *others = variable.values
        if others:
            self._hidden.append((variable, variable.values))
            keras2_compat.set_copies(variable, [first])
            if _is_aggregated(variable, "SUM") or _is_aggregated(variable, "MEAN"):
                with tf.init_scope():
                    combine = tf.reduce_sum if _is_aggregated(variable, "SUM") else tf.reduce_mean
                    first.assign(combine([each.numpy() for each in (first, *others)], axis=0))
        return first

    def _show_copies(self) -> None:
        while self._hidden:
            variable, (first, *others) = self._hidden.pop()
            keras2_compat.set_copies(variable, [first, *others])
            for copy in others:
                copy.assign(tf.zeros_like(first) if _is_aggregated(variable, "SUM") else first)


def _is_aggregated(variable: tf.Variable, how: str) -> bool:
    """Returns whether each copy has a value of its own, and reading combines them in this way."""
    is_local = variable.synchronization == tf.VariableSynchronization.ON_READ
    return bool(is_local and variable.aggregation.name == how)


class MetricVariables(keras.Metric):  # type: ignore[misc]
    """Lists the variables of all metrics of a Keras 2 model, and resets them with `reset`."""

    def __init__(self, reset: Callable[[], None]) -> None:
        super().__init__(name="metrics")
        self._reset = reset

    def reset_state(self) -> None:
        self._reset()

    def result(self) -> dict[str, object]:
        return {}


class OptimizerVariables(keras.Optimizer):  # type: ignore[misc]
    """Lists the variables of a Keras 2 optimizer, whose update is a part of the step's graph.

    Workers get this object, so it doesn't refer to that optimizer.

    Attributes:
        scheduled: The learning rate of the last step, if that comes from a schedule.
    """

    def __init__(self) -> None:
        super().__init__(learning_rate=0.0, name="optimizer")
        self.scheduled: Variable = optimizer_compat.learning_rate_source(self)

    @staticmethod
    def like(optimizer: Keras2Object) -> "OptimizerVariables":
        """Returns one whose class has the name of this optimizer's, which checkpoints compare."""
        return _named(type(keras2_compat.inner_optimizer(optimizer)).__name__)()

    @property
    def learning_rate(self) -> Variable:
        rate = optimizer_compat.learning_rate_source(self)
        return self.scheduled if rate is None else rate

    def hold(self, variables: Sequence[Variable], rate: Variable | None) -> None:
        """Takes the optimizer's variables, and the one of its learning rate if it has one."""
        keras2_compat.set_variables(self, [*variables, *([self.scheduled] if rate is None else [])])
        optimizer_compat.set_learning_rate_source(self, rate)


@functools.cache
def _named(name: str) -> type[OptimizerVariables]:
    return type(name, (OptimizerVariables,), {"__module__": __name__})
