"""Matches a layout's columns to a model's inputs, labels and sample weights."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from raydist import checks
from raydist.data import columns as cols
from raydist.data import names
from raydist.data.schema import STRING, Column, Schema, SchemaError, Shard, Target
from raydist.engine.inputs import converters
from raydist.engine.inputs.converters import FeatureConverter
from raydist.errors import InputError

_SPARSE = "sparse_categorical_crossentropy"


@dataclasses.dataclass(frozen=True)
class _Output:
    """The slots of one target. If the loss takes class indices, `classes` is how many it has."""

    target: Target
    label: FeatureConverter | None
    weight: FeatureConverter | None
    classes: int | None
    ignored: int | None


class Binding:
    """How one layout's columns reach one model. A mismatch is an `InputError`.

    A `custom` step may use the columns in its own way, so for that a mismatch with the model's
    inputs is raised only if it asks for them.
    """

    def __init__(self, model: Any, layout: Schema, *, custom: bool) -> None:
        self._layout = layout
        self._custom = custom
        self._mismatch: InputError | None = None
        self._names = output_names(model)
        self._inputs = None
        with self._tolerating():
            self._inputs = self._match_inputs(model)
        self._outputs = [self._match_output(model, target) for target in layout.targets]
        self._list_slots()

    def _list_slots(self) -> None:
        inputs = [each for each in keras.tree.flatten(self._inputs) if each]
        lists = {slot.columns[0].name: slot for slot in inputs if slot.form != converters.DENSE}
        used = (
            self._layout.features
            if self._custom
            else [each.name for slot in inputs for each in slot.columns]
        )
        self.columns = tuple(map(self._layout.column, dict.fromkeys(used)))
        # An export must take 0.5 for a float input, even if training saw only whole numbers.
        floats = {
            each.name: slot.dtype
            for slot in inputs
            for each in slot.columns
            if "float" in slot.dtype and not self._custom
        }
        self.feature_slots = {
            each.name: lists.get(each.name) or converters.plain([each], floats.get(each.name))
            for each in self.columns
        }
        features = list(self.feature_slots.values()) if self._custom else []
        targets = [slot for each in self._outputs for slot in (each.label, each.weight) if slot]
        # A slot that serves twice, as an autoencoder's does, is packed once.
        self._slots: list[FeatureConverter] = list(dict.fromkeys([*inputs, *features, *targets]))
        self.signature = [slot.signature() for slot in self._slots]

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not self._custom:
                raise
            self._mismatch, self._inputs = error, None

    def try_on(self, example: Shard) -> None:
        """The length of a list shows only in its rows."""
        with self._tolerating():
            for slot in filter(None, keras.tree.flatten(self._inputs)):
                slot.pack(example, set())
        self._list_slots()

    def require_inputs(self) -> None:
        if self._mismatch:
            raise self._mismatch

    def features(
        self, packed: Sequence[Any], element: Any, start: Any, stop: Any
    ) -> dict[str, Any]:
        by_slot = dict(zip(self._slots, packed, strict=True))
        return {
            name: slot.cut(by_slot[slot], element, start, stop)
            for name, slot in self.feature_slots.items()
        }

    def inputs_from(self, features: dict[str, Any]) -> Any:
        """The model's inputs, from a tensor for each column."""
        return keras.tree.map_structure(lambda slot: slot and slot.join(features), self._inputs)

    def pack(self, shard: Shard, notes: set[str]) -> list[Any]:
        """Arrays that fit `signature`."""
        packed = [slot.pack(shard, notes) for slot in self._slots]
        for output in self._outputs:
            _check_indices(output, shard)
        return packed

    def batch(
        self, packed: Sequence[Any], element: Any, start: Any, stop: Any
    ) -> tuple[Any, Any, Any]:
        by_slot = dict(zip(self._slots, packed, strict=True))

        def cut(slot: FeatureConverter | None) -> Any:
            return None if slot is None else slot.cut(by_slot[slot], element, start, stop)

        labels, weights = [cut(each.label) for each in self._outputs], []
        for output, label in zip(self._outputs, labels, strict=True):
            factors = [cut(output.weight)]
            if output.label and output.label.form == converters.PADDED:
                factors.append(output.label.real(by_slot[output.label], element, start, stop))
            if output.target.class_weight:
                factors.append(_class_weights(label, output.target.class_weight))
            weights.append(_product([each for each in factors if each is not None]))
        return (
            keras.tree.map_structure(cut, self._inputs),
            self._by_output(labels),
            self._by_output(weights),
        )

    def _match_inputs(self, model: Any) -> Any:
        """A slot for each input, in the structure that the model takes."""
        layout, declared = self._layout, _declared_inputs(model)
        features = [layout.column(name) for name in layout.features]
        if declared is None:
            # A Sequential model has one input, even before it knows the shape.
            if isinstance(model, keras.Sequential) or len(features) == 1:
                return converters.plain(features)
            return {column.name: converters.plain([column]) for column in features}
        specs = keras.tree.flatten_with_path(declared)
        wanted = [_name(path, spec.name) for path, spec in specs]
        found = names.match(wanted, layout.features, "The Input")
        if len(wanted) == 1 and (layout.features_given or not found):
            _check_text([(column, specs[0][1]) for column in features])
            return keras.tree.pack_sequence_as(
                declared, [converters.for_input(features, specs[0][1])]
            )
        for name in wanted:
            if name not in found:
                raise InputError(
                    f"The model's input {name!r} has no column. The features are "
                    f"{checks.listed(layout.features)}.{checks.suggest(name, layout.features)} Name "
                    "each input after its column: keras.Input(..., name=...)."
                )
        unused = [name for name in layout.features if name not in found.values()]
        if unused and layout.features_given and not self._custom:
            raise InputError(
                f"features lists {checks.listed(unused)}, but the model's inputs are "
                f"{checks.listed(wanted)}. Add an input of that name, or remove the feature."
            )
        pairs = [
            (layout.column(found[name]), spec)
            for name, (_, spec) in zip(wanted, specs, strict=True)
        ]
        _check_text(pairs)
        matched = [converters.for_input([column], spec) for column, spec in pairs]
        return keras.tree.pack_sequence_as(declared, matched)

    def _match_output(self, model: Any, target: Target) -> _Output:
        known = keras.tree.flatten(self._names) if self._names else []
        if self._custom and (self._mismatch or target.output not in (None, *known)):
            model, known, self._names = None, [], None
        if known and target.output is not None and target.output not in known:
            raise InputError(
                f"label names the output {target.output!r}, but the model's outputs are "
                f"{checks.listed(known)}.{checks.suggest(target.output, known)}"
            )
        outputs = model.outputs if _declared_inputs(model) is not None else []
        at = (
            known.index(target.output)
            if target.output in known
            else 0
            if len(outputs) == 1
            else None
        )
        shape = None if at is None else tuple(outputs[at].shape[1:])
        columns = [self._layout.column(name) for name in target.label]
        label = converters.for_target(columns, shape) if columns else None
        weight = None
        if target.weight:
            column = dataclasses.replace(self._layout.column(target.weight), pad=None)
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
        ignored = (
            loss.get_config().get("ignore_class")
            if classes and isinstance(loss, keras.Loss)
            else None
        )
        return _Output(target, label, weight, classes, ignored)

    def _by_output(self, values: Sequence[Any]) -> Any:
        """One value for each output, in the structure of the model's outputs."""
        by_name = {
            each.target.output: value for each, value in zip(self._outputs, values, strict=True)
        }
        if all(value is None for value in values):
            return None
        if None in by_name:
            return by_name[None]
        return (
            by_name if self._names is None else keras.tree.map_structure(by_name.get, self._names)
        )


def _check_text(pairs: Sequence[tuple[Column, Any]]) -> None:
    """Text goes to string inputs, and nothing else does."""
    wrong = [
        (each, spec) for each, spec in pairs if (each.dtype == STRING) != (spec.dtype == STRING)
    ]
    if wrong:
        column, spec = wrong[0]
        misfit = SchemaError(
            f"it is {column.dtype}, but the model's input {spec.name!r} takes {spec.dtype}. Set the "
            "dtype of its keras.Input, or choose columns with features=[...].",
            column.name,
        )
        misfit.as_text = tuple(each.name for each, _ in wrong if each.dtype != STRING)
        raise misfit


def _declared_inputs(model: Any) -> Any:
    """The model's `keras.Input`s in their structure, or `None` if it has none."""
    if isinstance(model, keras.Sequential):
        inputs = getattr(model, "inputs", None)
        return inputs[0] if inputs and len(inputs) == 1 else inputs
    return model.input if isinstance(model, keras.Function) else None


def _name(path: Sequence[Any], otherwise: str) -> str:
    return path[-1] if path and isinstance(path[-1], str) else otherwise


def output_names(model: Any) -> Any:
    """The names of the model's outputs in their structure, or `None` if only a call can tell."""
    if not isinstance(model, keras.Function):
        return None
    paths = [path for path, _ in keras.tree.flatten_with_path(model.output)]
    return keras.tree.pack_sequence_as(model.output, list(map(_name, paths, model.output_names)))


def _loss_of(model: Any, name: str | None, at: int | None) -> Any:
    loss = getattr(model, "loss", None)
    if isinstance(loss, dict):
        return loss.get(name)
    if isinstance(loss, list | tuple):
        return loss[at] if at is not None and at < len(loss) else None
    return loss


def _takes_indices(loss: Any) -> bool:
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


def _product(factors: Sequence[Any]) -> Any:
    """Weights for rows and for positions in them, lined up by row."""
    if len(factors) < 2:
        return factors[0] if factors else None
    low, *others = sorted(factors, key=lambda each: each.shape.rank)
    rest = _product(others)
    return rest * (
        low if low.shape.rank > 1 else tf.reshape(low, [-1] + [1] * (rest.shape.rank - 1))
    )


def _class_weights(label: Any, weights: Sequence[tuple[int, float]]) -> Any:
    """Keras's rule: a label with several values is one-hot, and an unlisted class weighs 1."""
    if label.shape.rank == 2 and label.shape[1] > 1:
        classes = tf.argmax(label, axis=1)
    else:
        classes = tf.cast(tf.round(tf.cast(tf.reshape(label, [-1]), tf.float64)), tf.int64)
    keys = tf.constant([key for key, _ in sorted(weights)], tf.int64)
    values = tf.constant([value for _, value in sorted(weights)], keras.config.floatx())
    at = tf.minimum(tf.searchsorted(keys, classes), len(weights) - 1)
    return tf.where(tf.gather(keys, at) == classes, tf.gather(values, at), tf.ones_like(values[0]))
