"""Reads weights that raydist didn't write: Keras's files and TensorFlow's checkpoints."""

import io
import re
import zipfile

import h5py
import numpy as np
import tensorflow as tf

from raydist.checkpoint.state import Arrays
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.model.variables import WEIGHTS, Variables
from raydist.messages import WarmStartTarget

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
READ_ERRORS = (OSError, KeyError, ValueError, zipfile.BadZipFile, tf.errors.OpError)


def read_keras(data: bytes) -> Arrays:
    """Returns the weights in a `.keras` or `.h5` file, without loading the model's code.

    Each is listed under its path in the file, and also as `layer#index`.
    """
    if zipfile.is_zipfile(io.BytesIO(data)):
        data = zipfile.ZipFile(io.BytesIO(data)).read("model.weights.h5")
    arrays: Arrays = {}

    def visit(path: str, node: h5py.HLObject) -> None:
        is_numeric = isinstance(node, h5py.Dataset) and node.dtype.kind in "biufV"
        if is_numeric and not path.startswith("optimizer"):
            arrays[path] = np.asarray(node)
            if node.attrs.get("dtype") == "bfloat16":
                arrays[path] = arrays[path].view(tf.bfloat16.as_numpy_dtype)
            if layer := node.parent.attrs.get("name"):
                arrays[f"{layer}#{path.rpartition('/')[2]}"] = arrays[path]

    with h5py.File(io.BytesIO(data)) as file:
        file.visititems(visit)
    return arrays


def targets(resolved: ResolvedSpec, variables: Variables) -> dict[str, WarmStartTarget]:
    """Returns the key, the shape and the aliases of each weight, by its name."""
    aliases = _keras_names(resolved, variables)
    return {
        name: WarmStartTarget(f"{group}:{name}", tuple(weight.shape), aliases.get(name, ()))
        for group in WEIGHTS
        for name, weight in variables.groups[group].items()
    }


def _keras_names(resolved: ResolvedSpec, variables: Variables) -> dict[str, list[str]]:
    """Returns the names that each weight would have in `read_keras`'s result, the surest first."""
    places = {}
    for root in reversed(resolved.roots):
        places.update(keras_compat.h5_places(root))
    found = {}
    for name, variable in variables.weights.items():
        if id(variable) in places:
            group, layer, key = places[id(variable)]
            # A name from a counter says nothing of which layer it is.
            named = [] if keras_compat.has_default_name(layer) else [f"{layer.name}#{key}"]
            found[name] = [*named, f"{group}/{key}"]
    return found


def read_tensorflow(prefix: str) -> Arrays:
    """Returns a checkpoint's arrays by key, and those of a `tf.train.Checkpoint` also by name."""
    reader = tf.train.load_checkpoint(prefix)
    numeric = [key for key, kind in reader.get_variable_to_dtype_map().items() if kind != tf.string]
    arrays = {key.removesuffix(_VALUE): np.asarray(reader.get_tensor(key)) for key in numeric}
    if reader.has_tensor(_GRAPH):
        for name, key in tf_compat.variable_names(reader.get_tensor(_GRAPH)):
            if key in numeric:
                arrays.setdefault(name, arrays[key.removesuffix(_VALUE)])
    return arrays


def newest_prefix(note: bytes) -> str:
    """Returns the name of the newest checkpoint, given the bytes of the file `checkpoint`."""
    found = re.search(r'^model_checkpoint_path: "(.*)"', note.decode(), re.M)
    if not found:
        raise ValueError("its file named checkpoint names none")
    return found[1].rpartition("/")[2]
