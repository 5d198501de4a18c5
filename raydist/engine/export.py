"""Writes a SavedModel or a `.keras` file that needs neither Ray nor raydist."""

import pathlib
import tempfile
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from raydist import checks
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.engine.comm.replicas import Replicas, aggregation, backing, is_local
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.model import build as models
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.model.variables import Variables
from raydist.engine.serving import Predictor
from raydist.errors import ConfigError, ModelError
from raydist.log import logger
from raydist.messages import ModelFactory

DEFAULT = "serving_default"


def write_keras(program: ResolvedSpec, state: State, path: str) -> None:
    model = program.model
    if model is None:
        raise ModelError(
            "A .keras file holds a model, and the ModelSpec has none. Export a SavedModel."
        )
    if model.compiled and model.optimizer is not None and not _takes_optimizer(program, state):
        logger.warning(
            "the .keras file gets a fresh optimizer: it can hold only the one that the model was "
            "compiled with, for all its trainable weights, and the job has trained otherwise"
        )
    model.save(path)


def _takes_optimizer(program: ResolvedSpec, state: State) -> bool:
    """Gives the model's own optimizer the job's state, if that is what the job has trained with."""
    optimizer, stored = program.model.optimizer, state.groups["optimizer"]
    if list(program.optimizers.values()) != [optimizer]:
        return False
    if not optimizer.built:
        # As Keras builds it on loading.
        optimizer.build(program.model.trainable_variables)
    own = Variables(program)
    if own.differs("optimizer", stored):
        return False
    for variable, value in own.matched("optimizer", stored):
        variable.assign(value)
    return True


def write_saved_model(
    program: ResolvedSpec,
    record: Record,
    folder: str,
    signatures: Mapping[str, Any] | None,
    *,
    per_replica: bool = False,
) -> None:
    functions = {
        name: _function(program, record, name, make)
        for name, make in (signatures or {DEFAULT: None}).items()
    }
    own = Variables(program)
    for name, function in functions.items():
        _check_reads_only(name, function, own)
    archive = keras.export.ExportArchive()
    for root in program.roots:
        archive.track(root)
    for name, function in functions.items():
        archive.add_endpoint(name, function)
    # Keras's own name for calling the model on its inputs, which `TFSMLayer` looks for.
    if (
        program.model is not None
        and record.inputs
        and not program.is_custom
        and "serve" not in functions
    ):
        specs = keras.tree.map_structure(_spec, models.symbolic(record.inputs))
        if all(isinstance(each, tf.TensorSpec) for each in keras.tree.flatten(specs)):
            archive.add_endpoint(
                "serve",
                lambda inputs: keras_compat.call(program.model, inputs, training=False),
                [specs],
            )
    policy = "expand_distributed_variables" if per_replica else None
    archive.write_out(
        folder, tf.saved_model.SaveOptions(experimental_variable_policy=policy), verbose=False
    )


def _spec(tensor: Any) -> Any:
    return None if tensor.ragged or tensor.sparse else tf.TensorSpec(tensor.shape, tensor.dtype)


def _function(program: ResolvedSpec, record: Record, name: str, make: Any) -> Any:
    if make is None:
        server = Predictor(program, record.step, eager=False)
        return (
            server.on_columns(record.features)
            if record.features
            else server.on_inputs(models.symbolic(record.inputs))
        )
    function = make(program.returned)
    if getattr(function, "input_signature", None) is None:
        raise ConfigError(
            f"signatures[{name!r}] must return a tf.function with an input_signature; got {function!r:.80}."
        )
    return function


def _check_reads_only(name: str, function: Any, own: Variables) -> None:
    written = set(map(id, tf_compat.written_variables(function.get_concrete_function())))
    shared = [
        path
        for path, each in own.weights.items()
        if (is_local(each) or aggregation(each) != "none")
        and written & set(map(id, getattr(backing(each), "values", [backing(each)])))
    ]
    if shared:
        raise ModelError(
            f"The signature {name!r} can't be saved: it updates the distributed variables "
            f"{checks.listed(shared)}, which has no meaning outside a job. Leave that update out "
            "when batch.training is false."
        )


def per_replica(
    factory: ModelFactory,
    record: Record,
    state: State,
    signatures: Mapping[str, Any] | None,
    replicas: Replicas,
) -> dict[str, bytes]:
    """On each worker, in the strategy. The chief returns the files."""
    program = models.rebuild(factory, record.inputs, state.for_use(), replicas)
    for key, variable in Variables(program).local.items():
        values = state.groups["replicas"].get(key, ())
        for index in range(replicas.local if len(values) == replicas.count else 0):
            replicas.copy(variable, index).assign(values[replicas.first + index])
    with tempfile.TemporaryDirectory() as folder:
        write_saved_model(program, record, folder, signatures, per_replica=True)
        files = [
            each
            for each in pathlib.Path(folder).rglob("*")
            if each.is_file() and not replicas.first
        ]
        return {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}
