"""Matches a schema's columns to a model's inputs, labels and sample weights."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import keras
import tensorflow as tf

from raydist import checks
from raydist.data import columns as cols
from raydist.data import names
from raydist.data.schema import STRING, Column, Schema, SchemaError, Shard, Target
from raydist.engine.inputs import converters
from raydist.engine.inputs.batches import BatchReader, Span
from raydist.engine.inputs.converters import FeatureConverter
from raydist.engine.types import KerasBatch, KerasModel, Nest, Tensor
from raydist.errors import InputError

_SPARSE = "sparse_categorical_crossentropy"


@dataclasses.dataclass(frozen=True)
class _Output:
    """The converters of one target. If the loss takes class indices, `classes` is how many it has."""

    target: Target
    label: FeatureConverter | None
    weight: FeatureConverter | None
    classes: int | None
    ignored: int | None


class Binding(BatchReader):
    """The reader that gives one schema's columns to one model. A mismatch is an `InputError`.

    A `custom` step may use the columns in its own way, so for that a mismatch with the model's
    inputs is raised only if it asks for them. With `side_by_side`, a model that declares no inputs
    gets one tensor if the columns allow it.
    """

    def __init__(
        self, model: KerasModel | None, schema: Schema, *, custom: bool, side_by_side: bool = False
    ) -> None:
        self._schema, self._custom, self._side_by_side = schema, custom, side_by_side
        self._mismatch: InputError | None = None
        self._names = output_names(model)
        with self._tolerating():
            self._inputs = self._match_inputs(model)
        self._outputs = [self._match_output(model, target) for target in schema.targets]
        self._list_converters()

    def _list_converters(self) -> None:
        inputs = list(filter(None, keras.tree.flatten(self._inputs)))
        lists = {c.columns[0].name: c for c in inputs if c.form != converters.DENSE}
        dtypes = [(column.name, c.dtype) for c in inputs for column in c.columns]
        used = self._schema.features if self._custom else dict(dtypes)
        self.columns = tuple(map(self._schema.column, dict.fromkeys(used)))
        # An export must take 0.5 for a float input, even if training saw only whole numbers.
        floats = {name: dtype for name, dtype in dtypes if "float" in dtype and not self._custom}
        self.feature_converters = {
            column.name: lists.get(column.name)
            or converters.plain([column], floats.get(column.name))
            for column in self.columns
        }
        features = list(self.feature_converters.values()) if self._custom else []
        targets = [c for output in self._outputs for c in (output.label, output.weight) if c]
        # A converter that serves twice, as an autoencoder's does, is packed once.
        self._converters = list(dict.fromkeys([*inputs, *features, *targets]))
        self.signature = [converter.signature() for converter in self._converters]

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self._custom:
                raise
            self._mismatch, self._inputs = error, None

    def check(self, example: Shard) -> None:
        """The length of a list shows only in its rows."""
        with self._tolerating():
            for converter in filter(None, keras.tree.flatten(self._inputs)):
                converter.pack(example, set())
        self._list_converters()

    def require_inputs(self) -> None:
        if self._mismatch:
            raise self._mismatch

    def features(self, packed: Nest, span: Span) -> dict[str, Tensor]:
        arrays = dict(zip(self._converters, packed, strict=True))
        return {name: c.cut(arrays[c], span) for name, c in self.feature_converters.items()}

    def inputs_from(self, features: dict[str, Tensor]) -> Nest:
        """The model's inputs, from a tensor for each column."""
        return keras.tree.map_structure(lambda c: c and c.join(features), self._inputs)

    def pack(self, shard: Shard, notes: set[str]) -> list[Nest]:
        """Arrays that fit `signature`."""
        packed = [converter.pack(shard, notes) for converter in self._converters]
        for output in self._outputs:
            _check_indices(output, shard)
        return packed

    def batch(self, packed: Nest, span: Span) -> KerasBatch:
        arrays = dict(zip(self._converters, packed, strict=True))

        def cut(converter: FeatureConverter | None) -> Tensor:
            return None if converter is None else converter.cut(arrays[converter], span)

        labels, weights = [cut(output.label) for output in self._outputs], []
        for output, label in zip(self._outputs, labels, strict=True):
            factors = [cut(output.weight)]
            if output.label and output.label.form == converters.PADDED:
                factors.append(output.label.real(arrays[output.label], span))
            if output.target.class_weight:
                factors.append(_class_weights(label, output.target.class_weight))
            weights.append(_product([factor for factor in factors if factor is not None]))
        inputs = keras.tree.map_structure(cut, self._inputs)
        return inputs, self._by_output(labels), self._by_output(weights)

    def _match_inputs(self, model: KerasModel) -> Nest:
        """A converter for each input, in the structure that the model takes."""
        schema, declared = self._schema, _declared_inputs(model)
        features = [schema.column(name) for name in schema.features]
        if declared is None:
            # A Sequential model has one input, even before it knows the shape.
            can_stack = self._side_by_side and not converters.find_unstackable(features)
            if isinstance(model, keras.Sequential) or len(features) == 1 or can_stack:
                return converters.plain(features)
            return {column.name: converters.plain([column]) for column in features}
        specs = keras.tree.flatten_with_path(declared)
        wanted = [_name(path, spec.name) for path, spec in specs]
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

    def _match_output(self, model: KerasModel, target: Target) -> _Output:
        known = keras.tree.flatten(self._names) if self._names else []
        if self._custom and (self._mismatch or target.output not in (None, *known)):
            model, known, self._names = None, [], None
        if known and target.output is not None and target.output not in known:
            raise InputError(
                f"label names the output {target.output!r}, but the model's outputs are "
                f"{checks.listed(known)}.{checks.suggest(target.output, known)}"
            )
        outputs = model.outputs if _declared_inputs(model) is not None else []
        only = 0 if len(outputs) == 1 else None
        at = known.index(target.output) if target.output in known else only
        shape = None if at is None else tuple(outputs[at].shape[1:])
        columns = [self._schema.column(name) for name in target.label]
        label = converters.for_target(columns, shape) if columns else None
        weight = None
        if target.weight:
            column = dataclasses.replace(self._schema.column(target.weight), pad=None)
            weight = converters.for_target([column], shape, keras.config.floatx())
            if column.is_list and label and label.form == converters.PADDED:
                weight = dataclasses.replace(
                    weight, form=label.form, shape=label.shape[:1], why=label.why
                )
        if target.class_weight and label and label.form == converters.PADDED:
            raise InputError(
                f"class_weight needs one class for each row, but {columns[0].name!r} is a list."
            )
        loss = _loss_of(model, known[at] if known and at is not None else None, at)
        classes = shape[-1] if shape and _takes_indices(loss) else None
        if classes and target.classes and len(target.classes) > classes:
            raise SchemaError(
                f"it has {len(target.classes)} classes ({checks.listed(target.classes)}), but the "
                f"model's output has {classes} units. Give the output one for each class.",
                target.label[0],
            )
        config = loss.get_config() if classes and isinstance(loss, keras.Loss) else {}
        return _Output(target, label, weight, classes, config.get("ignore_class"))

    def _by_output(self, values: Sequence[Tensor]) -> Nest:
        """One value for each output, in the structure of the model's outputs."""
        keys = [output.target.output for output in self._outputs]
        by_name = dict(zip(keys, values, strict=True))
        if all(value is None for value in values):
            return None
        if None in by_name:
            return by_name[None]
        if self._names is None:
            return by_name
        return keras.tree.map_structure(by_name.get, self._names)


def _check_text(pairs: Sequence[tuple[Column, keras.KerasTensor]]) -> None:
    """Text goes to string inputs, and nothing else does."""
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


def _declared_inputs(model: KerasModel) -> Nest:
    """The model's `keras.Input`s in their structure, or `None` if it has none."""
    if isinstance(model, keras.Sequential):
        inputs = getattr(model, "inputs", None)
        return inputs[0] if inputs and len(inputs) == 1 else inputs
    return model.input if isinstance(model, keras.Function) else None


def _name(path: Sequence[str | int], otherwise: str) -> str:
    return path[-1] if path and isinstance(path[-1], str) else otherwise


def output_names(model: KerasModel) -> Nest:
    """The names of the model's outputs in their structure, or `None` if only a call can tell."""
    if not isinstance(model, keras.Function):
        return None
    paths = [path for path, _ in keras.tree.flatten_with_path(model.output)]
    return keras.tree.pack_sequence_as(model.output, list(map(_name, paths, model.output_names)))


def _loss_of(model: KerasModel, name: str | None, at: int | None) -> object:
    loss = getattr(model, "loss", None)
    if isinstance(loss, dict):
        return loss.get(name)
    if isinstance(loss, list | tuple):
        return loss[at] if at is not None and at < len(loss) else None
    return loss


def _takes_indices(loss: object) -> bool:
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        return bool(loss.get_config().get("axis", -1) == -1)
    return bool(getattr(loss, "__name__", loss) == _SPARSE)


def _check_indices(output: _Output, shard: Shard) -> None:
    """On a GPU, an index outside the output would give NaN and no error."""
    if not output.classes or len(output.target.label) != 1:
        return
    name = output.target.label[0]
    values = cols.flat(shard.columns[name])
    bad = ((values < 0) | (values >= output.classes)) & (values != output.ignored)
    if bad.any():
        raise SchemaError(
            f"the label {values[bad][0]} is outside the model's classes, 0 to {output.classes - 1}. "
            "Fix it, or list the labels in classes=[...] to have them numbered from 0.",
            name,
            int(shard.ids[cols.row_of(shard.columns[name], bad)]),
        )


def _product(factors: Sequence[Tensor]) -> Tensor:
    """Weights for rows and for positions in them, lined up by row."""
    if len(factors) < 2:
        return factors[0] if factors else None
    low, *others = sorted(factors, key=lambda factor: factor.shape.rank)
    rest = _product(others)
    shape = [-1] + [1] * (rest.shape.rank - 1)
    return rest * (low if low.shape.rank > 1 else tf.reshape(low, shape))


def _class_weights(label: Tensor, weights: Sequence[tuple[int, float]]) -> Tensor:
    """Keras's rule: a label with several values is one-hot, and an unlisted class weighs 1."""
    if label.shape.rank == 2 and label.shape[1] > 1:
        classes = tf.argmax(label, axis=1)
    else:
        classes = tf.cast(tf.round(tf.cast(tf.reshape(label, [-1]), tf.float64)), tf.int64)
    keys = tf.constant([key for key, _ in sorted(weights)], tf.int64)
    values = tf.constant([value for _, value in sorted(weights)], keras.config.floatx())
    at = tf.minimum(tf.searchsorted(keys, classes), len(weights) - 1)
    return tf.where(tf.gather(keys, at) == classes, tf.gather(values, at), tf.ones_like(values[0]))
