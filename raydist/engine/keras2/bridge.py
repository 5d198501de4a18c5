"""Wraps a Keras 2 model in a Keras 3 model that has the same steps and the same variables."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from raydist.engine.compat import keras2_compat, keras_compat, strategy_compat
from raydist.engine.compat.keras2_compat import Keras2Object, StandIn
from raydist.engine.keras2 import outlines
from raydist.engine.keras2.traces import Keras2Traces, keeping_seeds
from raydist.engine.keras2.variables import MetricVariables, OptimizerVariables, Wrappers
from raydist.engine.model import reachable, unmirrored
from raydist.engine.model.resolved import as_python, unique
from raydist.engine.types import KerasModel, Nest
from raydist.errors import ModelError

# The engine asks whether a model overrides these, so a bridge does if its model does.
_OVERRIDES = ("reset_metrics", "make_train_function", "make_test_function", "make_predict_function")
# What is remembered of a model from call to call, such as its random draws, goes with its bridge.
_BRIDGES = weakref.WeakKeyDictionary[Keras2Object, "Bridge"]()


@contextlib.contextmanager
def bridge_to(model: Keras2Object) -> Iterator["Bridge"]:
    """Yields the model's bridge, which is the same object in each call."""
    current = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
    for strategy in keras2_compat.strategy_of(model), current:
        if strategy and not isinstance(strategy, unmirrored.OF_ONE_PROCESS):
            raise ModelError(
                f"The model {model.name!r} belongs to a {type(strategy).__name__}. Leave out the "
                "strategy's scope: `scaling` says which devices compute it."
            )
    with strategy_compat.outside_scopes():
        if model not in _BRIDGES:
            # Messages name the class of a model.
            named = type(type(model).__name__, (Bridge,), {"__module__": __name__})
            with keras_compat.fresh_globals():
                _BRIDGES[model] = named(model)
        with _BRIDGES[model].opened() as bridge:
            yield bridge


def _function_of(step: str) -> property:
    """Returns a property that is another object whenever Keras 2 would trace the step anew.

    That is how the engine notices a callback's `make_train_function(force=True)`.
    """
    return property(lambda self: self.traces.of(self.original, step), lambda *_: None)


class Bridge(StandIn, keras.Model):  # type: ignore[misc]
    """Serves as the model of a call whose model is of Keras 2.

    Between calls it doesn't refer to that model, which could otherwise never be freed.

    Attributes:
        wrappers: The Keras 3 variables around the model's.
        traces: The traces that Keras 2 would have made of the steps by now.
        result_names: By step, "train" or "test", the names of its results in Keras 2's order.
    """

    train_function = _function_of("train")
    test_function = _function_of("test")
    predict_function = _function_of("predict")

    def __init__(self, model: Keras2Object) -> None:
        super().__init__(name=model.name.replace("/", "_"), dtype="float32", autocast=False)
        self.built = True
        self._set(
            original=None,
            _model=weakref.ref(model),
            result_names={},
            wrappers=Wrappers(),
            traces=Keras2Traces(),
            _holders=weakref.WeakKeyDictionary[Keras2Object, OptimizerVariables](),
            _of_metrics=MetricVariables(lambda: self.original.reset_metrics()),
        )

    @contextlib.contextmanager
    def opened(self) -> Iterator["Bridge"]:
        """Stands in for the model, as it is now, during the block."""
        if self.original is not None:  # A callback uses the model of the running call.
            yield self
            return
        model = self._model()
        self._set(original=model, stop_training=bool(model.stop_training), _has_tried=False)
        try:
            with self.wrappers.as_one_process(model, self._find(model)[1]):
                self._take_settings()
                self._take_variables()
                yield self
        finally:
            self._set(original=None, history=None)
            for name in (*_OVERRIDES, "evaluate"):
                self.__dict__.pop(name, None)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [self._of_metrics]

    def get_metrics_result(self) -> dict[str, Any]:
        return dict(self.original.get_metrics_result())

    def get_vocabulary(self) -> list[object]:
        """Returns the words of all lookup layers, which a checkpoint's weights belong to."""
        layers = keras2_compat.all_layers(self.original)
        return [word for x in layers if hasattr(x, "get_vocabulary") for word in x.get_vocabulary()]

    def original_optimizers(self) -> list[Keras2Object]:
        """Returns the Keras 2 optimizers whose variables `optimizers` hold, in that order."""
        return self._find(self.original)[1]

    def outline(self) -> KerasModel:
        """Returns a Keras 3 model that declares the same inputs, outputs and losses."""
        return outlines.of(self._model())

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def train_step(self, data: Nest) -> Nest:
        results = self._step("train", data)
        keras2_compat.train_counter(self.original).assign_add(1)
        for optimizer, holder in self._holders.items():
            if any(holder is each for each in self.optimizers):
                _note_scheduled_rate(optimizer, holder)
        return results

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def test_step(self, data: Nest) -> Nest:
        return self._step("test", data)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def predict_step(self, data: Nest) -> Nest:
        # The `Dataset` of an `Input`'s predictions may need another trace after the call has ended.
        with contextlib.ExitStack() as stack:
            with tf.init_scope():
                stack.enter_context(self.opened())
            return self._step("predict", data)

    def _step(self, step: str, data: Nest) -> Nest:
        model = self.original
        is_eager = tf.executing_eagerly()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.wrappers.creating())
            if not is_eager:
                stack.enter_context(self.traces.of(model, step).tracing(model))
            elif not self._has_tried:  # A call's first step only makes the variables.
                stack.enter_context(keeping_seeds(model))
            results = as_python(getattr(model, f"{step}_step"), eager=is_eager)(data)
        if isinstance(results, Mapping):
            self.result_names[step] = list(results)
        if not (is_eager and self._has_tried):
            with tf.init_scope():
                self._take_variables()
        self._set(_has_tried=True)
        return results

    def _set(self, **attributes: object) -> None:
        for name, value in attributes.items():
            keras_compat.set_untracked(self, name, value)

    def _take_settings(self) -> None:
        """Takes what `compile` has set, and the overrides that raydist has to know of."""
        model = self.original
        self._set(
            compiled=keras2_compat.is_compiled(model),
            steps_per_execution=keras2_compat.steps_per_execution(model),
        )
        self.run_eagerly = bool(model.run_eagerly)
        keras2_compat.set_jit_compile(self, bool(model.jit_compile))
        for name in _OVERRIDES:
            if keras2_compat.overrides(model, name):
                self._set(**{name: getattr(model, name)})

    @staticmethod
    def _find(model: Keras2Object) -> tuple[reachable.Reached, list[Keras2Object]]:
        """Returns all that the model reaches, and its optimizers, with the compiled ones first."""
        reached = reachable.find({"model": model})
        values = [*tf.nest.flatten(model.optimizer), *(x for _, x in reached.paths.values())]
        found = unique(x for x in values if keras2_compat.is_a(x, "Optimizer"))
        inner = {id(x.inner_optimizer) for x in found if hasattr(x, "inner_optimizer")}
        return reached, [each for each in found if id(each) not in inner]

    def _take_variables(self) -> None:
        """Wraps the model's variables, of which a step's first trace makes more."""
        model = self.original
        wrap = self.wrappers.of
        reached, optimizers = self._find(model)
        metrics: list[Keras2Object] = [
            x for _, x in reached.paths.values() if keras2_compat.is_a(x, "Metric")
        ]
        of_metrics = wrap(v for metric in [*model.metrics, *metrics] for v in metric.variables)
        layers = keras2_compat.all_layers(model)
        weights = wrap(weight for layer in layers for weight in keras2_compat.own_weights(layer))
        keras2_compat.set_weights(self, weights)
        keras2_compat.set_variables(self._of_metrics, of_metrics)
        holders = [self._holder(each, set(map(id, weights))) for each in optimizers]
        # The engine finds any other variable itself, but could use none that has a wrapper around it.
        wrapped = {
            path.removeprefix("model."): wrap([variable])[0]
            for path, variable in reached.variables.items()
            if isinstance(variable, tf.Variable) and keras2_compat.is_wrapper(variable)
        }
        self._set(
            optimizer=holders[0] if holders else None,
            optimizers=holders,
            _wrapped=wrapped,
            _counter=wrap([keras2_compat.train_counter(model)])[0],
        )
        keras2_compat.note_scoring(self, model)

    def _holder(self, optimizer: Keras2Object, weights: set[int]) -> OptimizerVariables:
        """Returns the holder of an optimizer's variables, brought up to date."""
        if optimizer not in self._holders:
            with keras_compat.fresh_globals(), keras2_compat.plain_new_variables():
                self._holders[optimizer] = OptimizerVariables.like(optimizer)
        source = keras2_compat.learning_rate_source(optimizer)
        rate = self.wrappers.of([source])[0] if isinstance(source, tf.Variable) else None
        found = reachable.find({"optimizer": optimizer}).variables.values()
        wrappers = self.wrappers.of(x for x in found if isinstance(x, tf.Variable))
        holder: OptimizerVariables = self._holders[optimizer]
        holder.hold([x for x in wrappers if id(x) not in weights], rate)
        return holder


def _note_scheduled_rate(optimizer: Keras2Object, holder: OptimizerVariables) -> None:
    """Has the step compute the next learning rate of a schedule, which hooks and the log show."""
    source = keras2_compat.learning_rate_source(optimizer)
    if isinstance(source, keras2_compat.library().optimizers.schedules.LearningRateSchedule):
        holder.scheduled.assign(tf.cast(source(optimizer.iterations), holder.scheduled.dtype))
    elif callable(source):
        holder.scheduled.assign(tf.cast(source(), holder.scheduled.dtype))
