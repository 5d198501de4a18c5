"""Private names of TensorFlow, Keras and Ray stay in one module each, and still exist."""

import ast
import importlib
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import models
import pytest

import raydist

PACKAGE = Path(raydist.__file__).parent
PRIVATE_MODULE = re.compile(
    r"(keras\.src|tensorflow\.python|ray\.experimental|ray\.core)\b|.*\._[a-z]"
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def private_attributes(path):
    """Underscore attributes that are read off anything but `self`."""
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute)
        and re.match("_[a-z]", node.attr)
        and ast.unparse(node.value) not in ("self", "super()")
    }


# raydist's own hooks and their context share some that are not part of its API.
OWN_NAMES = {
    name
    for path in (*(PACKAGE / "hooks").glob("*.py"), PACKAGE / "driver/context.py")
    for name in re.findall(r"(?:def |self\.|^    )(_[a-z]\w*)", path.read_text(), re.M)
}


def test_private_names_stay_in_their_modules():
    for path in PACKAGE.rglob("*.py"):
        if not path.stem.endswith(("_compat", "lazy_imports")):
            assert not [name for name in imports(path) if PRIVATE_MODULE.match(name)], path
            assert private_attributes(path) <= OWN_NAMES | {"_current_frames"}, path


def keras_owners():
    model = models.regressor(lambda: models.sgd(use_ema=True))
    model.optimizer.build(model.trainable_weights)
    adam = models.keras.optimizers.Adam()
    adam.build(model.trainable_weights)
    from keras.src.saving import saving_lib

    return [
        adam,
        saving_lib,
        model,
        model.optimizer,
        model.weights[0],
        models.keras.metrics.MeanAbsoluteError(),
    ]


def tf_owners():
    import tensorflow as tf
    from tensorflow.python.data.ops import snapshot_op
    from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_lib, values
    from tensorflow.python.eager import context
    from tensorflow.python.eager.polymorphic_function import function_context
    from tensorflow.python.ops import script_ops

    tf.random.set_seed(0)
    return [
        context.context(),
        tf.data.Dataset.range(1).batch(1).rebatch(1),
        tf.data.Dataset.from_tensor_slices([1]),
        function_context.make_function_context(),
        snapshot_op,
        script_ops,
        script_ops._py_funcs,
        distribute_lib,
        values,
        collective_all_reduce_strategy.CollectiveAllReduceExtended,
    ]


def ray_owners():
    import ray
    from ray.experimental import internal_kv

    return [ray, internal_kv, types.SimpleNamespace(_actor_id=ray.actor.ActorHandle._actor_id)]


@pytest.mark.parametrize(
    ("module", "owners"),
    [
        ("engine.compat.keras_compat", keras_owners),
        ("engine.compat.tf_compat", tf_owners),
        ("ray_compat", ray_owners),
    ],
)
def test_private_names_still_exist(module, owners):
    """Setting an attribute that has moved would raise nothing, so each is looked up here."""
    names = private_attributes(Path(importlib.import_module(f"raydist.{module}").__file__))
    known = {name for owner in owners() for name in dir(owner)}
    assert names
    assert names <= known


def test_keras_loads_its_extras_only_when_they_are_used():
    code = """if True:
    import sys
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
