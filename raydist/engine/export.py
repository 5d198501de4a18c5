"""Writes a SavedModel or a `.keras` file that needs neither Ray nor raydist."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.engine import example_signatures
from raydist.engine.comm import copies
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.model import build
from raydist.engine.model.resolved import ResolvedSpec
from raydist.engine.model.variables import Variables
from raydist.engine.serving import Predictor, fill_inputs
from raydist.engine.types import Function, Nest, TfFunction
from raydist.errors import ConfigError, ModelError, RaydistError
from raydist.messages import ModelFactory
from raydist.util import checks
from raydist.util.log import logger

DEFAULT = "serving_default"
SignatureFunctions = Mapping[str, Function | None] | None


def write_keras(resolved: ResolvedSpec, state: State, path: str) -> None:
    """Saves the model as a `.keras` file, with the job's optimizer state if that fits."""
    model = resolved.model
    if model is None:
        raise ModelError(
            "A .keras file holds a model, and the ModelSpec has none. Export a SavedModel."
        )
    # A warm start has no optimizer's state.
    has_optimizer = model.compiled and model.optimizer is not None and state.groups["optimizer"]
    if has_optimizer and not _load_optimizer(resolved, state):
        logger.warning(
            "the .keras file gets a fresh optimizer: it can hold only the one that the model was "
            "compiled with, for all its trainable weights, and the job has trained otherwise"
        )
    model.save(path)


def _load_optimizer(resolved: ResolvedSpec, state: State) -> bool:
    """Loads the job's state into the compiled optimizer, and returns whether that was possible."""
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
    signatures: SignatureFunctions,
    policy: str | None = None,
) -> None:
    """Writes a SavedModel. A signature that is `None` is the default one.

    `policy` is TensorFlow's `experimental_variable_policy`.
    """
    gaps = _GapFiller(resolved, record)
    # TensorFlow traces each function again as it saves it, so this has to last until then.
    with gaps.filled_by_model():
        functions = {}
        for name, make in (signatures or {DEFAULT: None}).items():
            if make is None:
                functions[name] = _default_signature(resolved, record)
            else:
                functions[name] = _own_signature(resolved, name, make, gaps)
        variables = Variables(resolved)
        for name, function in functions.items():
            _check_reads_only(name, function, variables)
        if signatures is None or None in signatures.values():
            # The first one stays first, since Keras makes it the default if none has that name.
            for name, function in _example_signatures(resolved, record).items():
                functions.setdefault(name, function)
        archive = keras.export.ExportArchive()
        for root in resolved.roots:
            # A model with its own steps may never be called, and only a call marks it as built.
            root.built |= resolved.has_own_step(training=True)
            archive.track(root)
        for name, function in functions.items():
            archive.add_endpoint(name, function)
        if "serve" not in functions:
            _add_serve(archive, resolved, record, gaps)
        options = tf.saved_model.SaveOptions(experimental_variable_policy=policy)
        archive.write_out(folder, options, verbose=False)


@contextlib.contextmanager
def hinting_at_batch_size() -> Iterator[None]:
    """Adds the fix to an error that may come from using the unknown batch size as a number."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        if re.search(r"\bNone(Type)?\b", str(error)) and not isinstance(error, RaydistError):
            error.add_note(
                "An export takes any number of rows, so in it x.shape[0] is None. If the model uses "
                "that as a number, write keras.ops.shape(x)[0] or tf.shape(x)[0] in its place."
            )
        raise


class _GapFiller:
    """Fills in missing values, for signatures that take the model's inputs and not the columns.

    Attributes:
        defaults: By column, the value that replaces a missing one.
        fills: How many calls of `fill` have recognized their inputs.
    """

    def __init__(self, resolved: ResolvedSpec, record: Record) -> None:
        self._resolved = resolved
        self._preparation = record.preparation
        self._converters = None
        self.defaults = record.preparation.get("defaults", {})
        self.fills = 0
        if self.defaults and resolved.model is not None:
            binding = Predictor(resolved, record.step).bind(record.features)
            self._converters = binding.input_converters

    def fill(self, inputs: Nest) -> Nest:
        """Returns the inputs with defaults filled in, or unchanged if they don't match the columns."""
        filled = fill_inputs(self._converters, inputs, self._preparation)
        self.fills += filled is not None
        return inputs if filled is None else filled

    def filled_by_model(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which the model fills its own inputs, however a signature calls it.

        It does nothing if a `predict_step` may give the model something other than the columns.
        """
        model = self._resolved.model
        if self._converters is None or self._resolved.spec.predict_step:
            return contextlib.nullcontext()
        has_call = keras_compat.overrides(model, "call")
        if keras_compat.overrides(model, "predict_step") or not has_call:
            return contextlib.nullcontext()
        return keras_compat.preparing_inputs(model, self.fill)


def _default_signature(resolved: ResolvedSpec, record: Record) -> TfFunction:
    predictor = Predictor(resolved, record.step)
    if record.features:
        return predictor.on_columns(record.features, record.preparation)
    return predictor.on_inputs(build.symbolic(record.inputs, is_open=True))


def _example_signatures(resolved: ResolvedSpec, record: Record) -> dict[str, TfFunction]:
    """Returns the signatures for `tf.Example`s, or none if the model fails on their features."""
    try:
        return example_signatures.signatures(resolved, record)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        logger.warning("the export has no signature for tf.Examples: %s", cause)
        return {}


def _own_signature(
    resolved: ResolvedSpec, name: str, make: Function, gaps: _GapFiller
) -> TfFunction:
    """Builds and checks one of the user's signatures, and warns if it bypasses the defaults."""
    fills = gaps.fills
    function = make(resolved.returned)
    if getattr(function, "input_signature", None) is None:
        raise ConfigError(
            f"signatures[{name!r}] must return a tf.function with an input_signature; got {function!r:.80}."
        )
    function.get_concrete_function()
    if gaps.defaults and gaps.fills == fills:
        logger.warning(
            "the signature %r doesn't call the model on the input's columns, so it has to fill in "
            "the defaults of %s itself",
            name,
            checks.listed(gaps.defaults),
        )
    return function


def _add_serve(archive: Any, resolved: ResolvedSpec, record: Record, gaps: _GapFiller) -> None:
    """Adds Keras's own endpoint for calling the model on its inputs, which `TFSMLayer` looks for."""
    model = resolved.model
    if model is None or resolved.is_custom or not keras_compat.overrides(model, "call"):
        return
    given = build.symbolic(record.inputs, is_open=True) if record.inputs else None
    if given is None or any(x.ragged or x.sparse for x in keras.tree.flatten(given)):
        return
    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), given)
    archive.add_endpoint(
        "serve", lambda inputs: keras_compat.call(model, gaps.fill(inputs), training=False), [specs]
    )


def _check_reads_only(name: str, function: TfFunction, variables: Variables) -> None:
    """Raises if a signature updates a variable that is local to a replica, or aggregated."""
    written = set(map(id, tf_compat.written_variables(function.get_concrete_function())))
    shared = [
        path
        for path, weight in variables.weights.items()
        if (copies.is_local(weight) or copies.aggregation(weight) != "none")
        and written & set(map(id, copies.local_copies(weight)))
    ]
    if shared:
        raise ModelError(
            f"The signature {name!r} can't be saved: it updates the distributed variables "
            f"{checks.listed(shared)}, which has no meaning outside a job. Leave that update out "
            "when batch.training is false."
        )


@hinting_at_batch_size()
def per_replica(
    factory: ModelFactory,
    record: Record,
    state: State,
    signatures: SignatureFunctions,
    replicas: Replicas,
) -> dict[str, bytes]:
    """Exports a SavedModel that has each replica's copy of the variables.

    Every worker calls it, within the strategy. The chief returns the files' contents by path.
    """
    resolved = build.rebuild(factory, record.inputs, state.for_use(), replicas)
    variables = Variables(resolved)
    stored = state.groups["replicas"]
    variables.load_copies([(k, stored[k]) for k in variables.local if k in stored], replicas)
    with tempfile.TemporaryDirectory() as folder:
        write_saved_model(resolved, record, folder, signatures, "expand_distributed_variables")
        paths = () if replicas.rank else filter(Path.is_file, Path(folder).rglob("*"))
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
