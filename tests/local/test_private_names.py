"""The private names of TensorFlow, Keras and Ray that raydist uses or patches still exist."""

import ast
import importlib
import inspect
import os
import pkgutil
import re
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import models
import pytest

from raydist.engine.compat import keras_compat, patching

COMPAT = Path(patching.__file__).parent
KERAS_LOSS, DATA = "keras.src.losses.loss", "tensorflow.python.data.ops"
FUNCTIONS = "tensorflow.python.eager.polymorphic_function"
VALUES = "tensorflow.python.distribute.values"
EXTENDED = "tensorflow.python.distribute.collective_all_reduce_strategy:CollectiveAllReduceExtended"
# Each function that raydist patches, and the first arguments, which its wrapper relies on.
PATCHED = [
    (KERAS_LOSS, "reduce_weighted_values", "values sample_weight mask reduction dtype"),
    (KERAS_LOSS, "scale_loss_for_distribution", "value"),
    (KERAS_LOSS, "unscale_loss_for_distribution", "value"),
    (
        "keras.src.trainers.compile_utils:MetricsList",
        "update_state",
        "self y_true y_pred sample_weight",
    ),
    ("keras.metrics:Mean", "update_state", "self values sample_weight"),
    ("keras.metrics:Sum", "update_state", "self values sample_weight"),
    ("keras.random:SeedGenerator", "next", "self"),
    ("keras.optimizers:Adam", "apply", "self grads trainable_variables"),
    ("keras.src.trainers.epoch_iterator:EpochIterator", "_get_iterator", "self"),
    ("tensorflow.python.distribute.values_util", "is_saving_non_distributed", ""),
    ("tensorflow:distribute", "get_replica_context", ""),
    ("tensorflow.python.ops.script_ops", "_internal_py_func", "func inp Tout"),
    ("tensorflow:nn", "compute_average_loss", "per_example_loss"),
    ("tensorflow:nn", "scale_regularization_loss", "regularization_loss"),
    ("keras.src.trainers.data_adapters.data_adapter:DataAdapter", "on_epoch_end", "self"),
    (f"{FUNCTIONS}.atomic_function", "from_func_graph", "name graph"),
    (
        f"{FUNCTIONS}.concrete_function:ConcreteFunction",
        "_call_flat",
        "self tensor_inputs captured_inputs",
    ),
    (f"{FUNCTIONS}.polymorphic_function:Function", "__call__", "self"),
    *(
        (
            "tensorflow.python.ops.gen_stateless_random_ops_v2",
            f"stateless_random_{kind}_v2",
            "shape key counter",
        )
        for kind in ("uniform", "normal", "uniform_int")
    ),
    ("keras.layers:Embedding", "call", "self inputs"),
    ("keras.layers:BatchNormalization", "_moments", "self inputs mask"),
    ("keras.layers:BatchNormalization", "call", "self inputs training mask"),
    ("keras.layers:TextVectorization", "call", "self inputs"),
    ("keras.losses:Loss", "__call__", "self y_true y_pred sample_weight"),
    ("keras:Layer", "__call__", "self"),
    ("keras:Layer", "add_loss", "self loss"),
    ("keras.optimizers:Adam", "update_step", "self gradient variable learning_rate"),
    ("keras.optimizers:SGD", "update_step", "self gradient variable learning_rate"),
    ("keras:Optimizer", "_clip_gradients", "self grads"),
    ("keras:Optimizer", "_var_key", "self variable"),
    ("keras:Optimizer", "add_variable", "self shape initializer dtype aggregation"),
    ("keras:Optimizer", "add_variable_from_reference", "self reference_variable"),
    ("keras.optimizers:LossScaleOptimizer", "check_finite", "self grads"),
    ("keras.layers:Embedding", "add_weight", "self"),
    ("keras:Variable", "_direct_assign", "self value"),
    ("keras:Model", "_resolve_auto_jit_compile", "self"),
    ("keras:Model", "fit", "self x y"),
    ("keras.src.backend.tensorflow.rnn", "_is_gpu_available", ""),
    (
        f"keras.src.backend.tensorflow{'.ops' * (keras_compat._VERSION >= (3, 16))}.nn",
        "_cpu_only",
        "",
    ),
    *[("keras.src.trainers.trainer", "_uses_multi_replica_tf_distribute", "model")]
    * (keras_compat._VERSION >= (3, 16)),
    (EXTENDED, "_initialize_local_devices", "self cluster_resolver worker_device"),
    (EXTENDED, "_update_config_proto", "self config_proto"),
    (VALUES, "_on_write_update_replica", "var update_fn value"),
    (f"{VALUES}:SyncOnReadVariable", "_get_cross_replica", "self"),
    (f"{VALUES}:SyncOnReadVariable", "assign_add", "self value"),
    (f"{VALUES}:MirroredVariable", "scatter_update", "self"),
    ("tensorflow:distribute.ReplicaContext", "all_reduce", "self reduce_op value options"),
    ("tensorflow:distribute.ReplicaContext", "merge_call", "self merge_fn"),
    ("tensorflow.python.framework.random_seed", "get_seed", "op_seed"),
    (f"{DATA}.shuffle_op", "_shuffle", "input_dataset buffer_size seed reshuffle_each_iteration"),
    (f"{DATA}.random_op", "_random", "seed rerandomize_each_iteration"),
    (f"{DATA}.structured_function:StructuredFunctionWrapper", "__init__", "self func"),
    *(
        ("tensorflow:data.Dataset", name, "self")
        for name in ("__init__", "__iter__", "reduce", "get_single_element")
    ),
    ("tensorflow:data.Dataset", "cache", "self filename name"),
    ("tensorflow.python.ops.gen_dataset_ops", "dummy_memory_cache", ""),
    ("tensorflow.python.eager.polymorphic_function.function_context", "make_function_context", ""),
    ("numpy.random.bit_generator", "randbits", "k"),
    ("random:Random", "seed", "self a version"),
    ("builtins", "__import__", "name globals"),
]


def private_attributes(path):
    """Underscore attributes that are read off anything but `self`."""
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.match("_[a-z]", node.attr)
        and ast.unparse(node.value) not in ("self", "super()")
    }


@pytest.mark.core
@pytest.mark.parametrize(("owner", "name", "arguments"), PATCHED)
def test_a_patched_function_still_takes_what_its_wrapper_passes(owner, name, arguments):
    found = inspect.signature(getattr(pkgutil.resolve_name(owner), name)).parameters
    assert list(found)[: len(arguments.split())] == arguments.split()


def test_every_patch_is_listed():
    source = "".join(path.read_text() for path in COMPAT.glob("*.py"))
    names = set(re.findall(r'\b(?:patch|patched|wrap)\(\s*[\w.]+, "(\w+)"', source))
    assert len(names) > 15
    assert names <= {name for _, name, _ in PATCHED}


def test_a_patch_is_undone_and_a_missing_name_is_an_error():
    class Base:
        def double(self, x):
            return 2 * x

    class Derived(Base):
        pass

    instance = Derived()
    for owner in (Base, Derived, instance):
        before = dict(vars(owner))
        with patching.patched(
            owner, "double", lambda original, *args: original(*args) + 1, this_thread=True
        ):
            assert instance.double(2) == 5
            with ThreadPoolExecutor(1) as other:
                assert other.submit(instance.double, 2).result() == 4
        assert vars(owner) == before
    with pytest.raises(AttributeError):
        patching.patch(Base, "triple", print)


def keras_owners():
    model = models.regressor(lambda: models.sgd(use_ema=True))
    model.optimizer.build(model.trainable_weights)
    adam = models.keras.optimizers.Adam(gradient_accumulation_steps=2)
    adam.build(model.trainable_weights)
    from keras.src.saving import saving_lib

    norm = models.keras.layers.BatchNormalization()
    norm.build((None, 1))
    return [
        adam,
        norm,
        models.keras.layers.TextVectorization(),
        saving_lib,
        model,
        model._functional,
        model._compile_loss,
        model._compile_metrics,
        model.optimizer,
        model.weights[0],
        models.keras.metrics.MeanAbsoluteError(),
        models.keras.callbacks.TensorBoard(),
    ]


def keras_data_owners():
    import numpy as np
    from keras.src.trainers.epoch_iterator import EpochIterator

    epochs = EpochIterator(np.ones(2))
    return [epochs, epochs.data_adapter]


def tf_owners():
    import tensorflow as tf
    from tensorflow.python.autograph.impl import api as autograph
    from tensorflow.python.data.ops import snapshot_op
    from tensorflow.python.distribute import (
        collective_all_reduce_strategy,
        cross_device_ops,
        distribute_lib,
        values,
    )
    from tensorflow.python.eager import context
    from tensorflow.python.eager.polymorphic_function import function_context
    from tensorflow.python.ops import script_ops

    tf.random.set_seed(0)
    extended = tf.distribute.MirroredStrategy(["CPU:0"]).extended
    collectives = cross_device_ops.CollectiveAllReduce(
        extended.worker_devices, 1, tf.distribute.experimental.CommunicationOptions()
    )
    return [
        extended,
        collectives,
        *collectives._launchers,
        context.context(),
        tf.constant(0),
        tf.Operation,
        tf.Variable(0),
        tf.function(print),
        tf.lookup.StaticVocabularyTable(
            tf.lookup.KeyValueTensorInitializer(["a"], tf.zeros(1, "int64")), 1
        ),
        tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [0]), 0),
        tf.data.Dataset.range(1).batch(1).rebatch(1),
        tf.data.Dataset.from_tensor_slices([1]),
        *tf.data.Dataset.range(1).map(tf.abs)._functions(),
        function_context.make_function_context(),
        snapshot_op,
        script_ops,
        script_ops._py_funcs,
        autograph,
        distribute_lib,
        values,
        collective_all_reduce_strategy.CollectiveAllReduceExtended,
    ]


def graph_owners():
    import tensorflow as tf
    from tensorflow.python.ops import script_ops

    function = tf.function(lambda: tf.constant(0)).get_concrete_function()
    python = script_ops.EagerFunc(print, [], is_grad_func=False)
    return [tf.Graph, tf.Operation, function._inference_function, script_ops, python]


def ray_owners():
    import ray
    from ray.experimental import internal_kv

    return [ray, internal_kv, types.SimpleNamespace(_actor_id=ray.actor.ActorHandle._actor_id)]


@pytest.mark.core
@pytest.mark.parametrize(
    ("module", "owners"),
    [
        ("engine.compat.keras_compat", keras_owners),
        ("engine.compat.optimizer_compat", keras_owners),
        ("engine.compat.variable_compat", lambda: [*keras_owners(), *tf_owners()]),
        ("engine.compat.tf_compat", tf_owners),
        ("engine.compat.tf_data_compat", tf_owners),
        ("engine.compat.keras_data_compat", keras_data_owners),
        ("engine.compat.pickling", tf_owners),
        ("engine.compat.trace_compat", tf_owners),
        ("engine.compat.graph_compat", graph_owners),
        ("runtime.ray_compat", ray_owners),
    ],
)
def test_private_names_still_exist(module, owners):
    """Setting an attribute that has moved would raise nothing, so each is looked up here."""
    names = private_attributes(Path(importlib.import_module(f"raydist.{module}").__file__))
    known = {name for owner in owners() for name in dir(owner)}
    assert names
    assert names <= known


@pytest.mark.slow
def test_a_worker_loads_the_extras_of_keras_only_when_they_are_used():
    code = """if True:
    import sys
    from raydist.worker.worker import load_engine
    load_engine()
    from raydist.engine.compat import lazy_imports
    import keras
    assert not {"IPython", "matplotlib", "sklearn", "pandas"} & set(sys.modules)
    assert not {"scipy.signal", "scipy.io", "scipy.linalg", "scipy.stats"} & set(sys.modules)
    for owner, names in lazy_imports.EXTRAS.items():
        for name, library in names.items():
            assert getattr(sys.modules[owner], name)._name == library
    keras.visualization.plot_image_gallery(keras.ops.zeros((1, 4, 4, 3)), show=True)
    from keras.wrappers import SKLearnRegressor
    from sklearn.base import BaseEstimator
    assert isinstance(SKLearnRegressor(None), BaseEstimator)
    """
    subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, "MPLBACKEND": "agg"}, check=True
    )


@pytest.mark.slow
def test_the_users_process_gets_keras_as_it_is():
    code = """if True:
    import builtins, sys
    before = builtins.__import__
    import raydist.engine.engine
    import keras
    assert builtins.__import__ is before
    assert "SKLearnRegressor" in vars(keras.wrappers)
    assert sys.modules["keras.src.visualization.plot_image_gallery"].plt is\
        sys.modules["matplotlib.pyplot"]
    """
    subprocess.run([sys.executable, "-c", code], check=True)
