"""Writes a SavedModel or a `.keras` file that needs neither Ray nor raydist."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import keras
import tensorflow as tf

from raydist import checks
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.model import build
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.model.variables import Variables
from raydist.engine.serving import Predictor
from raydist.engine.types import Function, TfFunction
from raydist.errors import ConfigError, ModelError
from raydist.log import logger
from raydist.messages import ModelFactory

DEFAULT = "serving_default"
Signatures = Mapping[str, Function | None] | None


def write_keras(resolved: ResolvedSpec, state: State, path: str) -> None:
    model = resolved.model
    if model is None:
        raise ModelError(
            "A .keras file holds a model, and the ModelSpec has none. Export a SavedModel."
        )
    if model.compiled and model.optimizer is not None and not _takes_optimizer(resolved, state):
        logger.warning(
            "the .keras file gets a fresh optimizer: it can hold only the one that the model was "
            "compiled with, for all its trainable weights, and the job has trained otherwise"
        )
    model.save(path)


def _takes_optimizer(resolved: ResolvedSpec, state: State) -> bool:
    """Gives the model's own optimizer the job's state, if that is what the job has trained with."""
    optimizer = resolved.model.optimizer
    if list(resolved.optimizers.values()) != [optimizer]:
        return False
    if not optimizer.built:
        # As Keras builds it on loading.
        optimizer.build(resolved.model.trainable_variables)
    variables = Variables(resolved)
    if variables.differs("optimizer", state):
        return False
    variables.load_state_dict(variables.matched(state, "optimizer"))
    return True


def write_saved_model(
    resolved: ResolvedSpec,
    record: Record,
    folder: str,
    signatures: Signatures,
    policy: str | None = None,
) -> None:
    makers = signatures or {DEFAULT: None}
    functions = {name: _function(resolved, record, name, make) for name, make in makers.items()}
    variables = Variables(resolved)
    for name, function in functions.items():
        _check_reads_only(name, function, variables)
    archive = keras.export.ExportArchive()
    for root in resolved.roots:
        # A model with its own steps may never be called, which is what marks it so.
        root.built |= resolved.has_own_step(training=True)
        archive.track(root)
    for name, function in functions.items():
        archive.add_endpoint(name, function)
    # Keras's own name for calling the model on its inputs, which `TFSMLayer` looks for.
    is_plain = resolved.model is not None and not resolved.is_custom
    is_plain = is_plain and keras_compat.overrides(resolved.model, "call")
    if is_plain and record.inputs and "serve" not in functions:
        model, given = resolved.model, build.symbolic(record.inputs)
        if not any(x.ragged or x.sparse for x in keras.tree.flatten(given)):
            specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), given)
            archive.add_endpoint(
                "serve", lambda inputs: keras_compat.call(model, inputs, training=False), [specs]
            )
    options = tf.saved_model.SaveOptions(experimental_variable_policy=policy)
    archive.write_out(folder, options, verbose=False)


def _function(
    resolved: ResolvedSpec, record: Record, name: str, make: Function | None
) -> TfFunction:
    if make is None:
        server = Predictor(resolved, record.step, eager=False)
        if record.features:
            return server.on_columns(record.features)
        return server.on_inputs(build.symbolic(record.inputs))
    function = make(resolved.returned)
    if getattr(function, "input_signature", None) is None:
        raise ConfigError(
            f"signatures[{name!r}] must return a tf.function with an input_signature; got {function!r:.80}."
        )
    return function


def _check_reads_only(name: str, function: TfFunction, variables: Variables) -> None:
    written = set(map(id, tf_compat.written_variables(function.get_concrete_function())))
    shared = [
        path
        for path, weight in variables.weights.items()
        if (copies.is_local(weight) or copies.aggregation(weight) != "none")
        and written & set(map(id, copies.all_of(weight)))
    ]
    if shared:
        raise ModelError(
            f"The signature {name!r} can't be saved: it updates the distributed variables "
            f"{checks.listed(shared)}, which has no meaning outside a job. Leave that update out "
            "when batch.training is false."
        )


def per_replica(
    factory: ModelFactory, record: Record, state: State, signatures: Signatures, replicas: Replicas
) -> dict[str, bytes]:
    """On each worker, in the strategy. The chief returns the files."""
    resolved = build.rebuild(factory, record.inputs, state.for_use(), replicas)
    variables, stored = Variables(resolved), state.groups["replicas"]
    variables.load_copies([(k, stored[k]) for k in variables.local if k in stored], replicas)
    with tempfile.TemporaryDirectory() as folder:
        write_saved_model(resolved, record, folder, signatures, "expand_distributed_variables")
        paths = () if replicas.rank else filter(Path.is_file, Path(folder).rglob("*"))
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
