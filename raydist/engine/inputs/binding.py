"""Matches a schema's columns to a model's inputs, labels and sample weights."""

import contextlib
from collections.abc import Iterator, Sequence

import keras

from raydist.data import names
from raydist.data.schema import STRING, Column, Schema, SchemaError, Shard
from raydist.engine.compat.keras2_compat import StandIn
from raydist.engine.inputs import converters
from raydist.engine.inputs.batches import BatchLocation, ShardReader
from raydist.engine.inputs.converters import declared_inputs, name_at
from raydist.engine.inputs.targets import Targets
from raydist.engine.types import KerasBatch, KerasModel, Nest, Tensor
from raydist.errors import InputError
from raydist.util import checks


def input_columns(model: KerasModel) -> list[str]:
    """Returns the columns that a model with several inputs takes, and none for any other model."""
    declared = declared_inputs(model.outline() if isinstance(model, StandIn) else model)
    specs = [] if declared is None else keras.tree.flatten_with_path(declared)
    return [name_at(path, spec.name) for path, spec in specs] if len(specs) > 1 else []


class Binding(ShardReader):
    """Reads one schema's columns as one model's batches. A mismatch is an `InputError`.

    A `custom` step may use the columns in its own way, so a mismatch with the model's inputs is
    raised only if that step asks for them. With `side_by_side`, a model that declares no inputs
    gets all columns stacked in one tensor, if they can be stacked.
    """

    def __init__(
        self, model: KerasModel | None, schema: Schema, *, custom: bool, side_by_side: bool = False
    ) -> None:
        if isinstance(model, StandIn):
            model = model.outline()
        self._schema = schema
        self._custom = custom
        self._side_by_side = side_by_side
        self._mismatch: InputError | None = None
        with self._deferring_mismatch():
            self._inputs = self._match_inputs(model)
        self._targets = Targets(model, schema, self._inputs, custom=custom)
        self._list_converters()

    def _list_converters(self) -> None:
        """Collects all converters, and derives `columns`, `signature` and `suits_device`."""
        inputs = list(filter(None, keras.tree.flatten(self._inputs)))
        lists = {c.columns[0].name: c for c in inputs if c.form != converters.DENSE}
        dtypes = [(column.name, c.dtype) for c in inputs for column in c.columns]
        used = self._schema.features if self._custom else dict(dtypes)
        self.columns = tuple(map(self._schema.column, dict.fromkeys(used)))
        # An export must take 0.5 for a float input, even if training saw only whole numbers.
        # For any other input it takes the column's own type, since float32 would round large ids.
        served = {
            name: dtype if "float" in dtype else self._schema.column(name).dtype
            for name, dtype in dtypes
            if not self._custom
        }
        self.feature_converters = {
            column.name: lists.get(column.name)
            or converters.for_columns([column], served.get(column.name))
            for column in self.columns
        }
        features = list(self.feature_converters.values()) if self._custom else []
        # A converter for both an input and a label, as an autoencoder's does, is packed once.
        self._converters = list(dict.fromkeys([*inputs, *features, *self._targets.converters]))
        self.signature = [converter.signature() for converter in self._converters]
        self.suits_device = [
            c.suits_device for c in self._converters for _ in keras.tree.flatten(c.signature())
        ]

    @contextlib.contextmanager
    def _deferring_mismatch(self) -> Iterator[None]:
        """Keeps an `InputError` for `require_inputs` to raise later, if the step is custom."""
        try:
            yield
        except InputError as error:
            if not self._custom:
                raise
            self._mismatch = error
            self._inputs = None

    def check(self, example: Shard) -> None:
        """Checks the first rows against the model, since only rows show the length of a list."""
        with self._deferring_mismatch():
            for converter in filter(None, keras.tree.flatten(self._inputs)):
                converter.pack(example, set())
        self._list_converters()

    def require_inputs(self) -> None:
        if self._mismatch:
            raise self._mismatch

    @property
    def input_converters(self) -> Nest:
        """Returns a converter for each of the model's inputs, or `None` if no columns match."""
        return self._inputs

    def features(self, packed: Nest, span: BatchLocation) -> dict[str, Tensor]:
        arrays = dict(zip(self._converters, packed, strict=True))
        return {name: c.cut(arrays[c], span) for name, c in self.feature_converters.items()}

    def inputs_from(self, features: dict[str, Tensor]) -> Nest:
        """Builds the model's inputs from a tensor for each column."""
        return keras.tree.map_structure(lambda c: c and c.from_columns(features), self._inputs)

    def pack(self, shard: Shard, notes: set[str]) -> list[Nest]:
        packed = [converter.pack(shard, notes) for converter in self._converters]
        self._targets.check(shard)
        return packed

    def batch(self, packed: Nest, span: BatchLocation) -> KerasBatch:
        arrays = dict(zip(self._converters, packed, strict=True))
        labels, weights = self._targets.batch(arrays, span)
        inputs = keras.tree.map_structure(lambda c: c and c.cut(arrays[c], span), self._inputs)
        return inputs, labels, weights

    def _match_inputs(self, model: KerasModel) -> Nest:
        """Returns a converter for each input, in the structure that the model takes."""
        schema = self._schema
        declared = declared_inputs(model)
        features = [schema.column(name) for name in schema.features]
        if declared is None:
            # A Sequential model has one input, even before it knows the shape.
            can_stack = self._side_by_side and not converters.find_unstackable(features)
            if isinstance(model, keras.Sequential) or len(features) == 1 or can_stack:
                return converters.for_columns(features)
            return {column.name: converters.for_columns([column]) for column in features}
        specs = keras.tree.flatten_with_path(declared)
        wanted = [name_at(path, spec.name) for path, spec in specs]
        found = names.match(wanted, schema.features, "The Input")
        if len(wanted) == 1 and (schema.features_given or not found):
            ((_, spec),) = specs
            _check_text([(column, spec) for column in features])
            return keras.tree.pack_sequence_as(declared, [converters.for_input(features, spec)])
        for name in wanted:
            if name not in found:
                raise InputError(
                    f"The model's input {name!r} has no column. The features are "
                    f"{checks.listed(schema.features)}.{checks.suggest(name, schema.features)} Name "
                    "each input after its column: keras.Input(..., name=...)."
                )
        unused = [name for name in schema.features if name not in found.values()]
        if unused and schema.features_given and not self._custom:
            raise InputError(
                f"features lists {checks.listed(unused)}, but the model's inputs are "
                f"{checks.listed(wanted)}. Add an input of that name, or remove the feature."
            )
        columns = [schema.column(found[name]) for name in wanted]
        pairs = list(zip(columns, keras.tree.flatten(declared), strict=True))
        _check_text(pairs)
        matched = [converters.for_input([column], spec) for column, spec in pairs]
        return keras.tree.pack_sequence_as(declared, matched)


def _check_text(pairs: Sequence[tuple[Column, keras.KerasTensor]]) -> None:
    """Raises unless text columns, and only those, go to string inputs."""
    wrong = [(col, spec) for col, spec in pairs if (col.dtype == STRING) != (spec.dtype == STRING)]
    if wrong:
        column, spec = wrong[0]
        error = SchemaError(
            f"it is {column.dtype}, but the model's input {spec.name!r} takes {spec.dtype}. Set the "
            "dtype of its keras.Input, or choose columns with features=[...].",
            column.name,
        )
        error.as_text = tuple(col.name for col, _ in wrong if col.dtype != STRING)
        raise error
