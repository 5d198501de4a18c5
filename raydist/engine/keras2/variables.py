"""Gives the variables of a Keras 2 model the form of Keras 3's, without copying any."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import keras
import tensorflow as tf

from raydist.engine.compat import keras2_compat, optimizer_compat
from raydist.engine.compat.keras2_compat import Keras2Object
from raydist.engine.types import Variable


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
        models = [x for x in keras2_compat.all_layers(model) if keras2_compat.is_a(x, "Model")]
        owners = [*models, *map(keras2_compat.inner_optimizer, optimizers)]
        with keras2_compat.without_strategy(owners):
            try:
                yield
            finally:
                self._show_copies()

    def creating(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the model's strategy, if any, makes the new variables."""
        if self._strategy is None:
            return contextlib.nullcontext()
        return keras2_compat.creating_in(self._strategy, self._hide_copies)

    def _wrapper(self, variable: tf.Variable) -> Variable:
        _gather_in_first_copy(keras2_compat.uncast(variable))
        self._hide_copies(keras2_compat.uncast(variable))
        plain = keras2_compat.first_plain(variable)
        if id(plain) not in self._wrappers:
            self._wrappers[id(plain)] = keras2_compat.wrap(plain, plain.name.removesuffix(":0"))
        return self._wrappers[id(plain)]

    def _hide_copies(self, variable: tf.Variable) -> None:
        """Leaves a variable that has several copies only its first."""
        if _has_several_copies(variable):
            self._hidden.append((variable, variable.values))
            keras2_compat.set_copies(variable, variable.values[:1])

    def _show_copies(self) -> None:
        while self._hidden:
            variable, (first, *others) = self._hidden.pop()
            keras2_compat.set_copies(variable, [first, *others])
            for copy in others:
                copy.assign(tf.zeros_like(first) if _is_aggregated(variable, "SUM") else first)


def _has_several_copies(variable: tf.Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues) and len(variable.values) > 1


def _gather_in_first_copy(variable: tf.Variable) -> None:
    """Gives the first copy the value that a variable reads as, if each copy has one of its own."""
    for how, combine in ("SUM", tf.reduce_sum), ("MEAN", tf.reduce_mean):
        if _has_several_copies(variable) and _is_aggregated(variable, how):
            with tf.init_scope():
                variable.values[0].assign(combine([x.numpy() for x in variable.values], axis=0))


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
