"""Holds the private names of Keras 2's models, optimizers and callbacks.

Nothing here imports `tf_keras`, which is optional. A program that has one of its objects has
imported it.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_utils

from raydist.engine.compat import trace_compat
from raydist.engine.compat.patching import patched, put
from raydist.engine.types import Function, Variable

Keras2Object = Any
"""A model, layer, optimizer or callback of `tf_keras`."""

BAR_UPDATE = "_update_progbar"
"""The method by which Keras 3's progress bar shows a batch."""

_KINDS = {
    "Model": ("Model",),
    "Layer": ("layers.Layer",),
    "Metric": ("metrics.Metric",),
    "Loss": ("losses.Loss",),
    "Callback": ("callbacks.Callback",),
    "Sequence": ("utils.Sequence",),
    "KerasTensor": ("__internal__.KerasTensor",),
    "Optimizer": (
        "optimizers.Optimizer",
        "optimizers.legacy.Optimizer",
        "mixed_precision.LossScaleOptimizer",
    ),
}
# These lead to other models or to the caller's data, or exist only after some call.
_TRANSIENT = frozenset(
    {
        *("history", "train_function", "train_tf_function", "test_function", "predict_function"),
        *("_inbound_nodes_value", "_outbound_nodes_value", "_nodes_by_depth", "_created_nodes"),
        *("_layer_call_argspecs", "_compiled_trainable_state", "_obj_reference_counts_dict"),
        *("_eval_data_handler", "_training_state", "_checkpoint", "_steps_per_execution"),
        *("_steps_per_execution_tuner", "_train_counter", "_test_counter", "_predict_counter"),
    }
)
_UNBUILT = types.SimpleNamespace(built=False)


class StandIn:
    """Marks a Keras 3 object that takes the place of the Keras 2 object `original`."""

    original: Keras2Object
    outline: Function


def original_of(value: Any) -> Any:
    """Returns the Keras 2 object that a value stands in for, or else the value itself."""
    return value.original if isinstance(value, StandIn) else value


def library() -> Any:
    """Returns `tf_keras`, or `None` if the program has not imported it."""
    return sys.modules.get("tf_keras")


def is_a(value: object, *kinds: str) -> bool:
    """Returns whether a value is Keras 2's "Model", "Layer", "Optimizer" or the like."""
    return library() is not None and issubclass(type(value), _classes(kinds))


@functools.cache
def _classes(kinds: Sequence[str]) -> tuple[type, ...]:
    paths = [path.split(".") for kind in kinds for path in _KINDS[kind]]
    return tuple(functools.reduce(getattr, path, library()) for path in paths)


def overrides(model: Keras2Object, method: str) -> bool:
    """Returns whether the model or its class replaces this method of Keras 2's `Model`."""
    inherited = getattr(library().Model, method)
    return method in vars(model) or getattr(type(model), method) is not inherited


def is_transient(owner: object, name: str) -> bool:
    """Returns whether an attribute of a Keras 2 layer or model is no part of its state."""
    return name in _TRANSIENT and is_a(owner, "Layer")


def child_layers(layer: Keras2Object) -> list[Keras2Object]:
    """Returns the layers that a layer holds itself, without its metrics."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    return [each for each in children if not is_a(each, "Metric")]


def all_layers(model: Keras2Object) -> list[Keras2Object]:
    """Returns the model and its layers at any depth, without the metrics."""
    return [each for each in model._flatten_layers() if not is_a(each, "Metric")]


def own_weights(layer: Keras2Object) -> list[tf.Variable]:
    """Returns a layer's own variables, in an order that freezing it doesn't change."""
    weights = *layer._trainable_weights, *layer._non_trainable_weights
    return [each for each in weights if isinstance(each, tf.Variable)]


def is_functional(model: Keras2Object) -> bool:
    """Returns whether the model was wired from `Input`s, as a built `Sequential` model is too."""
    return bool(model._is_graph_network)


def inputs_and_outputs(model: Keras2Object) -> tuple[Any, Any]:
    """Returns a functional model's symbolic inputs and outputs, each in their structure."""
    return model._nested_inputs, model._nested_outputs


def wiring(model: Keras2Object) -> list[Any]:
    """Returns each call in a functional model, with numbers in place of its layers and tensors."""
    if not (is_a(model, "Model") and is_functional(model)):
        return []
    numbers = {id(each): f"number {at}" for at, each in enumerate([*model.layers, *model.inputs])}
    calls = []
    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            given = tf.nest.flatten((node.call_args, node.call_kwargs))
            calls.append([numbers.get(id(each), each) for each in (node.layer, *given)])
            for output in tf.nest.flatten(node.outputs):
                numbers.setdefault(id(output), f"number {len(numbers)}")
    return [*calls, [numbers.get(id(output)) for output in model.outputs]]


def is_compiled(model: Keras2Object) -> bool:
    return bool(model._is_compiled)


def compiled_with(model: Keras2Object) -> dict[str, Any]:
    """Returns the loss, its weights and the metrics, as `compile` was given them."""
    loss = model.compiled_loss
    metrics = model.compiled_metrics
    return {
        "loss": loss._user_losses,
        "loss_weights": loss._user_loss_weights,
        "metrics": [metrics._user_metrics, metrics._user_weighted_metrics],
    }


def note_scoring(bridge: keras.Model, model: Keras2Object) -> None:
    """Tells Keras 3's model whether the Keras 2 model's loss and metrics have their variables."""
    is_built = True
    if is_compiled(model):
        given = compiled_with(model)
        parts = {"loss": model.compiled_loss, "metrics": model.compiled_metrics}
        is_built = all(parts[name].built for name in parts if any(tf.nest.flatten(given[name])))
    put(bridge, "_compile_loss", None)
    put(bridge, "_compile_metrics", None if is_built else _UNBUILT)
    put(bridge, "_loss_tracker", None)


def steps_per_execution(model: Keras2Object) -> int:
    steps = model._steps_per_execution
    return 1 if steps is None else int(steps.numpy())


def train_counter(model: Keras2Object) -> tf.Variable:
    """Returns the count of this call's training steps, by which `TensorBoard` logs batches."""
    return model._train_counter


def trainable_as_compiled(model: Keras2Object) -> AbstractContextManager[None]:
    """Gives the layers the `trainable` flags that they had at `compile`, as Keras 2's `fit` does."""
    return library().src.engine.training_utils.RespectCompiledTrainableState(model)  # type: ignore[no-any-return]


def verbosity(verbose: object) -> int:
    return int(library().src.engine.training._get_verbosity(verbose, tf.distribute.get_strategy()))


def in_order(scores: dict[str, Any], model: Keras2Object) -> Any:
    """Returns scores as `evaluate` does without `return_dict`: one number, or a list."""
    return library().src.engine.training.flatten_metrics_in_order(scores, model.metrics_names)


def backed_up_position(model: Keras2Object, steps: int | None) -> tuple[int, int]:
    """Returns the epoch and the step from which `BackupAndRestore` would have `fit` go on."""
    epoch, step = model._maybe_load_initial_counters_from_ckpt(steps, 0)
    return int(epoch), int(step)


def set_backed_up_epochs(bridge: keras.Model, epochs: int) -> None:
    """Notes on a Keras 3 model how many epochs are done, as its `BackupAndRestore` would."""
    put(bridge, "_initial_epoch", epochs)


def seeded_generators(model: Keras2Object) -> list[Any]:
    """Returns the layers' generators whose seed goes up by one with each op that they make."""
    found = [getattr(layer, "_random_generator", None) for layer in all_layers(model)]
    return [
        each
        for each in found
        if each and each._rng_type == each.RNG_LEGACY_STATEFUL and each._seed is not None
    ]


def next_seed(generator: Any) -> int:
    return int(generator._seed)


def set_next_seed(generator: Any, seed: int) -> None:
    generator._seed = seed


def inner_optimizer(optimizer: Keras2Object) -> Keras2Object:
    return getattr(optimizer, "inner_optimizer", optimizer)


def learning_rate_source(optimizer: Keras2Object) -> Any:
    """Returns the variable, schedule or function behind `learning_rate`, or `None` if it has none.

    A legacy optimizer makes that variable here, if it has not yet.
    """
    inner = inner_optimizer(optimizer)
    if not isinstance(inner, library().optimizers.legacy.Optimizer):
        return getattr(inner, "_learning_rate", None)
    inner._create_hypers()
    return inner._hyper.get("learning_rate")


def acts_on_batches(callback: Keras2Object, kind: str) -> bool:
    """Returns whether Keras 2 sends a callback the batches of "train", "test" or "predict"."""
    return bool(getattr(callback, f"_implements_{kind}_batch_hooks")())


def leave_out_op_graph(board: Keras2Object) -> None:
    """Keeps `TensorBoard` from writing the graph of Keras 2's training function, which has none."""
    board._should_write_train_graph = False


def update_bar(bar: Keras2Object, batch: int, logs: Any) -> None:
    bar._batch_update_progbar(batch, logs)


def uncast(variable: tf.Variable) -> tf.Variable:
    """Returns the variable inside the wrapper that mixed precision puts around a weight."""
    return variable._variable if type(variable).__name__ == "AutoCastVariable" else variable


def is_wrapper(variable: tf.Variable) -> bool:
    """Returns whether a variable only stands for others: it casts one, or it is distributed."""
    return uncast(variable) is not variable or isinstance(variable, tf.distribute.DistributedValues)


def first_plain(variable: Variable) -> Variable:
    """Returns the first plain variable behind such a wrapper, or else the variable itself."""
    inner = uncast(variable)
    return inner.values[0] if isinstance(inner, tf.distribute.DistributedValues) else inner


def wrap(variable: tf.Variable, path: str) -> Variable:
    """Returns a Keras 3 variable that has no value of its own, but reads and writes this one."""
    with tf.init_scope():
        wrapper = keras.Variable(
            variable,
            trainable=variable.trainable,
            autocast=False,
            aggregation=variable.aggregation.name.lower(),
            name=path.rpartition("/")[2],
        )
    assert wrapper._value is variable
    wrapper._path = path
    return wrapper


def set_weights(bridge: keras.Model, weights: Sequence[Variable]) -> None:
    """Makes these the own weights of a Keras 3 model."""
    put(bridge, "_trainable_variables", [each for each in weights if each.trainable])
    put(bridge, "_non_trainable_variables", [each for each in weights if not each.trainable])


def set_jit_compile(bridge: keras.Model, is_on: bool) -> None:
    """Sets a Keras 3 model's flag. The public setter would ask for layers that XLA supports."""
    put(bridge, "_jit_compile", is_on)


def set_variables(owner: keras.Optimizer | keras.Metric, variables: Sequence[Variable]) -> None:
    """Makes these all the variables of a Keras 3 optimizer or metric."""
    put(owner, "_variables", list(variables))


def strategy_of(model: Keras2Object) -> tf.distribute.Strategy | None:
    """Returns the strategy in whose scope the model was made, or `None`."""
    return model._distribution_strategy


@contextlib.contextmanager
def without_strategy(owners: Sequence[Keras2Object]) -> Iterator[None]:
    """Has these models and optimizers know of no strategy in the block.

    A distributed variable then acts as its first copy. A legacy optimizer keeps its strategy, which
    it uses only to make its variables.
    """
    kept = [x for x in owners if not isinstance(x, library().optimizers.legacy.Optimizer)]
    before = [(each, vars(each).get("_distribution_strategy")) for each in kept]
    with (
        trace_compat.as_plain_variables(),
        patched(distribute_utils, "value_container", lambda _, value: value, this_thread=True),
    ):
        for owner, _ in before:
            default = None if is_a(owner, "Model") else tf.distribute.get_strategy()
            put(owner, "_distribution_strategy", default)
        try:
            yield
        finally:
            for owner, strategy in before:
                put(owner, "_distribution_strategy", strategy)


@contextlib.contextmanager
def plain_new_variables() -> Iterator[None]:
    """Suspends all creators of variables, such as that of a strategy's scope, for the block."""
    graph = tf.compat.v1.get_default_graph()
    creators = graph._variable_creator_stack
    graph._variable_creator_stack = []
    try:
        yield
    finally:
        graph._variable_creator_stack = creators


@contextlib.contextmanager
def creating_in(strategy: tf.distribute.Strategy, on_made: Function) -> Iterator[None]:
    """Has the strategy make each new variable of the block, which is not in its scope.

    `on_made` is given each of them.
    """

    def create(create_next: Function, **options: Any) -> tf.Variable:
        if options.get("distribute_strategy"):
            return create_next(**options)
        options |= {"use_resource": True, "distribute_strategy": strategy}
        with strategy.scope():
            return strategy.extended._create_variable(create_next, **options)

    def on_all_devices(original: Function, create_next: Function, **options: Any) -> tf.Variable:
        # A slot would go to the devices of its weight, whose other copies are hidden.
        made = original(create_next, **options | {"colocate_with": None})
        on_made(made)
        return made

    with (
        tf.variable_creator_scope(create),
        patched(strategy.extended, "_create_variable", on_all_devices),
    ):
        yield


def set_copies(variable: tf.distribute.DistributedValues, copies: Sequence[tf.Variable]) -> None:
    """Sets the copies that a distributed variable writes to, and aggregates as it is saved."""
    variable._values = tuple(copies)
