"""Every use of a private Keras name."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.losses import loss as loss_module
from keras.src.random import seed_generator
from keras.src.saving import saving_lib
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers import compile_utils, trainer
from keras.src.utils import naming, rng_utils

apply_mask = loss_module.apply_mask
global_seed_generator = seed_generator.global_seed_generator


def wrap_loss_reduction(wrapper: Callable[..., Any], is_active: Callable[[], bool]) -> None:
    """While `is_active()`, every `Loss` is reduced by `wrapper(original, ...)`.

    Keras's own scaling by the replica count is then off.
    """

    def divert(name: str, replacement: Callable[..., Any]) -> None:
        original = getattr(loss_module, name)

        def diverted(*args: Any, **kwargs: Any) -> Any:
            if is_active():
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(loss_module, name, diverted)

    divert("reduce_weighted_values", wrapper)
    divert("scale_loss_for_distribution", lambda _, value: value)
    divert("unscale_loss_for_distribution", lambda _, value: value)


@contextlib.contextmanager
def fresh_globals() -> Iterator[None]:
    """Layers are named as in a new process, and the caller's own Keras settings come back after."""
    names = (
        "object_name_uids",
        "dtype_policy",
        seed_generator.GLOBAL_SEED_GENERATOR,
        rng_utils.GLOBAL_RANDOM_SEED,
    )
    before = {name: global_state.get_global_attribute(name) for name in names}
    global_state.set_global_attribute("object_name_uids", collections.defaultdict(int))
    try:
        yield
    finally:
        for name, value in before.items():
            global_state.set_global_attribute(name, value)


@contextlib.contextmanager
def allowing_xla() -> Iterator[None]:
    """Keras 3.16 drops `jit_compile=True` on several replicas, since its own step would fail there."""
    name = "_uses_multi_replica_tf_distribute"
    with mock.patch.object(trainer, name, lambda model: False, create=True):
        yield


@contextlib.contextmanager
def using_global_seed_generator(generator: Any) -> Iterator[None]:
    """Keras keeps one for each thread, and each replica is traced in a new thread."""
    name = seed_generator.GLOBAL_SEED_GENERATOR
    before = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, before)


def wrap_metric_updates(weigh: Callable[[Any, Any], Any]) -> None:
    """Each compiled metric, weighted or not, is updated with `weigh(predictions, its weights)`."""
    original = compile_utils.MetricsList.update_state

    def update_state(self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return original(self, y_true, y_pred, weigh(y_pred, sample_weight))

    compile_utils.MetricsList.update_state = update_state


@contextlib.contextmanager
def backed_by(variables: Sequence[Any], backing: Callable[[Any], Any]) -> Iterator[None]:
    """In here each Keras variable reads and writes `backing(its TensorFlow variable)`."""
    variables = [each for each in variables if isinstance(each, keras.Variable)]
    before = [variable._value for variable in variables]
    for variable, value in zip(variables, before, strict=True):
        variable._value = backing(value)
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable._value = value


def leave_strategy(optimizer: Any, default_strategy: Any) -> None:
    """Makes a built optimizer update the variables it is shown as in one process."""
    for each in (optimizer, inner_optimizer(optimizer)):
        each._distribution_strategy = default_strategy


def inner_optimizer(optimizer: Any) -> Any:
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if scales else optimizer


def learning_rate_source(optimizer: Any) -> Any:
    """The variable, schedule or function behind `learning_rate`."""
    return inner_optimizer(optimizer)._learning_rate


def optimized(optimizer: Any) -> list[Any]:
    """The weights that it was built on."""
    return list(inner_optimizer(optimizer)._trainable_variables)


def slots(optimizer: Any, variable: Any) -> list[Any]:
    """What Adam or SGD keeps for a variable."""
    index = optimizer._get_variable_index(variable)
    if isinstance(optimizer, keras.optimizers.SGD):
        return [optimizer.momentums[index]] if optimizer.momentum else []
    return [optimizer._momentums[index], optimizer._velocities[index]]


def moving_averages(optimizer: Any) -> list[tuple[Any, Any]]:
    """Each weight that the optimizer averages, with the variable that holds the average."""
    inner = inner_optimizer(optimizer)
    if not (inner.use_ema and inner.built):
        return []
    return list(zip(inner._trainable_variables, inner._model_variables_moving_average, strict=True))


def build(model: Any, inputs: Any, labels: Any, weights: Any) -> None:
    """Creates the variables of the model, its losses, its metrics and its optimizer."""
    if not all(isinstance(each, tf.Tensor) for each in tf.nest.flatten(inputs)):
        # Keras's own way would show the model ragged and sparse tensors as dense ones.
        with keras.StatelessScope():
            predictions = call(model, inputs, training=False)
            model.compute_metrics(inputs, labels, predictions, weights)
            compute_loss(model, inputs, labels, predictions, weights, training=False)
    model._symbolic_build(data_batch=(inputs, labels, weights))


def call(model: Any, inputs: Any, *, training: bool) -> Any:
    return model(inputs, training=training) if model._call_has_training_arg else model(inputs)


def compute_loss(model: Any, *args: Any, training: bool) -> Any:
    """Also takes an override that has no `training` argument."""
    return model._compute_loss(*args, training=training)


def has_compiled_loss(model: Any) -> bool:
    return model._compile_loss is not None


def output_loss_trackers(model: Any) -> list[Any]:
    return list(model._compile_loss.metrics) if has_compiled_loss(model) else []


def compiled_metrics(model: Any) -> list[Any]:
    return list(model._compile_metrics.metrics) if model._compile_metrics else []


def honours_row_weights(metric: Any) -> bool:
    """Known only of Keras's own. Its IoU metrics take a weight for each value."""
    code = [type(metric).update_state, getattr(metric, "_fn", None) or type(metric)]
    is_own = all(
        getattr(each, "__module__", "").startswith(("keras.", "raydist.")) for each in code
    )
    return is_own and not isinstance(metric, keras.metrics.IoU)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


@contextlib.contextmanager
def keeping_added_losses(layers: Sequence[Any]) -> Iterator[None]:
    """Undoes what other replicas do meanwhile to the `add_loss` terms, which layers hold."""
    before = [(layer, layer._losses[:]) for layer in layers]
    try:
        yield
    finally:
        for layer, losses in before:
            layer._losses[:] = losses


def own_seed_generators(layer: Any) -> list[Any]:
    return list(layer._seed_generators)


def own_learnable_weights(layer: Any) -> list[Any]:
    """Those made to be trained, whether or not they are frozen."""
    return list(layer._trainable_variables)


def own_metrics(layer: Any) -> list[Any]:
    return list(layer._metrics)


def uncompiled_build(model: Any, inputs: Any) -> None:
    """Creates a model's weights without changing any."""
    with keras.StatelessScope():
        call(model, inputs, training=False)


def h5_places(model: Any) -> dict[int, tuple[str, Any, str]]:
    """By a variable's id, where Keras would save it: the group, its owner and the key."""
    places: dict[int, tuple[str, Any, str]] = {}

    def walk(saveable: Any, path: str) -> None:
        if id(saveable) in seen:
            return
        seen.add(id(saveable))
        if isinstance(saveable, list | tuple | dict):
            used: dict[str, int] = {}
            for each in saveable.values() if isinstance(saveable, dict) else saveable:
                if isinstance(each, KerasSaveable | list | tuple | dict):
                    kind = (
                        naming.to_snake_case(type(each).__name__)
                        if isinstance(each, KerasSaveable)
                        else "container"
                    )
                    walk(each, f"{path}{saving_lib._get_unique_name(kind, used)}/")
            return
        if isinstance(saveable, keras.Layer):
            store: dict[str, Any] = {}
            saveable.save_own_variables(store)
            places.update({id(each): (f"{path}vars", saveable, key) for key, each in store.items()})
        for name, child in saving_lib._walk_saveable(saveable):
            if isinstance(child, KerasSaveable | list | tuple | dict):
                walk(child, f"{path}{name}/")

    seen: set[int] = set()
    walk(model, "")
    return places


def has_default_name(layer: Any) -> bool:
    return bool(re.fullmatch(rf"{naming.to_snake_case(type(layer).__name__)}(_\d+)?", layer.name))
