"""Builds a model in this process, for a job that has a warm start and has taken no step."""

from collections.abc import Mapping

import keras

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State, StateValues
from raydist.data.schema import Column, Schema, Shard
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.inputs import converters
from raydist.engine.inputs.binding import Binding
from raydist.engine.inputs.staging import Stager
from raydist.engine.model import build, variables
from raydist.engine.state import import_weights
from raydist.engine.types import Json, Nest
from raydist.errors import InputError
from raydist.messages import ModelFactory, WarmStartTarget


class UntrainedModel:
    """Holds what `model_fn` returns, with the first weights that training would give it.

    Args:
        source: The record of the job that the weights come from, or else an empty one.
        element: The description of a whole batch of that job, if its model had its own step.

    Attributes:
        inputs: What the model is built on, as in `Record.inputs`.
        takes_source: Whether the model takes the rows that the source's job was trained on.
    """

    def __init__(self, factory: ModelFactory, source: Record, element: Json) -> None:
        self._factory = factory
        self._element = None
        self._resolved = build.without_data(factory, None, None, Replicas())
        self._declared = converters.declared_inputs(self._resolved.model)
        self.inputs = _described(self._declared)
        self.takes_source = self._takes(source)
        if self.takes_source:
            # Two models may take the same columns in different structures.
            own = self.inputs if source.features else None
            self._build_on(own or source.inputs, element)

    @property
    def is_built(self) -> bool:
        """Returns whether the model has made its variables."""
        return bool(self.inputs or self._element) or build.is_built(self._resolved.model)

    def build_on(self, example: Shard) -> None:
        """Makes the model's variables for rows like these."""
        stager = Stager(self._resolved.model, Replicas(), self._resolved.is_custom)
        first = stager.example(example)
        first.reader.require_inputs()
        element = None
        if not keras_compat.overrides(self._resolved.model, "call"):
            element = build.describe_inputs(first.sized, with_rows=True)
        self._build_on(build.describe_inputs(first.batch[0]), element)

    def named_inputs(self) -> tuple[Column, ...]:
        """Returns a column for each `keras.Input`, if the user has named them all."""
        if not self.inputs or self._declared is None:
            return ()
        columns = []
        for path, spec in keras.tree.flatten_with_path(self._declared):
            name = converters.name_at(path, spec.name)
            shape = tuple(spec.shape[1:])
            is_unnamed = name.startswith(("keras_tensor", "input_layer"))
            if is_unnamed or spec.sparse or None in shape[1:]:
                return ()
            columns.append(Column(name, spec.dtype, () if shape == (1,) else shape))
        return tuple(columns)

    def targets(self) -> dict[str, WarmStartTarget]:
        return import_weights.targets(self._resolved, variables.Variables(self._resolved))

    def state_with(self, values: StateValues) -> State:
        """Loads `values` by key, calls the scaffold's `init_fn`, and returns the weights."""
        found = variables.Variables(self._resolved)
        found.load_state_dict(values)
        if init_fn := getattr(self._resolved.spec.scaffold, "init_fn", None):
            with build.building(self._factory):
                init_fn()
        groups: dict[str, StateValues] = {name: {} for name in (*found.groups, "replicas", "hooks")}
        for key, value in found.state_dict(found.keys(*variables.WEIGHTS, "extra")).items():
            group, _, name = key.partition(":")
            groups[group][name] = value
        about = variables.about(self._resolved, found) | {"element": self._element}
        return State(groups, {}, about, found.names)

    def _build_on(self, inputs: Json, element: Json) -> None:
        self.inputs = inputs
        if not build.is_built(self._resolved.model):
            self._element = element
            self._resolved = build.without_data(self._factory, inputs, element, Replicas())

    def _takes(self, source: Record) -> bool:
        """Returns whether a job's rows fit the model's declared inputs, if it has any."""
        if source.features:
            names = tuple(column.name for column in source.features)
            schema = Schema(source.features, names, features_given=True)
            try:
                Binding(self._resolved.model, schema, custom=self._resolved.is_custom)
            except InputError:
                return False
            return True
        if source.inputs is None or self._declared is None:
            return source.inputs is not None
        given = build.symbolic(source.inputs)
        if isinstance(given, Mapping):
            paths = keras.tree.flatten_with_path(self._declared)
            return {converters.name_at(path, spec.name) for path, spec in paths} <= set(given)
        return False


def _described(declared: Nest) -> Json:
    """Describes a model's `keras.Input`s as `build.describe_inputs` describes a batch."""
    if declared is None:
        return None
    if isinstance(declared, Mapping):
        return {"dict": {name: _described(member) for name, member in declared.items()}}
    if isinstance(declared, list | tuple):
        return {"list" if isinstance(declared, list) else "tuple": list(map(_described, declared))}
    return {
        "shape": [None, *declared.shape[1:]],
        "dtype": declared.dtype,
        "ragged": declared.ragged,
        "sparse": declared.sparse,
    }
