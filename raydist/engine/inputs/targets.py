"""Matches a schema's targets to a model's outputs, and makes their labels and sample weights."""

import dataclasses
from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from raydist.data import columns as cols
from raydist.data.schema import Schema, SchemaError, Shard, Target
from raydist.engine.inputs import converters
from raydist.engine.inputs.batches import BatchLocation
from raydist.engine.inputs.converters import (
    FeatureConverter,
    PartialShape,
    declared_inputs,
    name_at,
    output_names,
)
from raydist.engine.types import KerasModel, Nest, Tensor
from raydist.errors import InputError
from raydist.util import checks

_SPARSE = "sparse_categorical_crossentropy"


@dataclasses.dataclass(frozen=True)
class _TargetConverters:
    """Holds the converters of one target's label and weight.

    Attributes:
        classes: The number of classes, if the loss takes class indices.
        ignored: The class index that the loss ignores.
        has_indices: Whether each value of the label is known to be a class, and not one-hot.
        needs_axis: Whether the label is a binary mask that needs a last axis. Without one, Keras
            would average the loss over the last positions, which could then not be weighted singly.
    """

    target: Target
    label: FeatureConverter | None
    weight: FeatureConverter | None
    classes: int | None
    ignored: int | None
    has_indices: bool
    needs_axis: bool


class Targets:
    """Makes the labels and sample weights that one schema gives one model.

    `inputs` are the converters of the model's inputs, or `None` if no columns match those.
    """

    def __init__(
        self, model: KerasModel | None, schema: Schema, inputs: Nest, *, custom: bool
    ) -> None:
        self._schema = schema
        self._inputs = inputs
        self._custom = custom
        self._names = output_names(model)
        self._paired = self._outputs_to_pair(model)
        if self._paired is None:
            self._outputs = [self._match_output(model, target) for target in schema.targets]
        else:
            self._outputs = self._pair_outputs(model, schema.targets[0])
            # The tensors refer to the whole model, and only their structure is needed from here.
            self._paired = keras.tree.map_structure(lambda _: 0, self._paired)
        self.converters = [
            c for output in self._outputs for c in (output.label, output.weight) if c
        ]

    def check(self, shard: Shard) -> None:
        """Raises if a label is a class index that the model's output doesn't have."""
        for output in self._outputs:
            _check_indices(output, shard)

    def batch(
        self, arrays: Mapping[FeatureConverter, Nest], span: BatchLocation
    ) -> tuple[Nest, Nest]:
        """Returns a batch's labels and sample weights, given each converter's packed arrays."""

        def cut(converter: FeatureConverter | None) -> Tensor:
            return None if converter is None else converter.cut(arrays[converter], span)

        labels = [cut(output.label) for output in self._outputs]
        weights = []
        for output, label in zip(self._outputs, labels, strict=True):
            factors = [cut(output.weight)]
            if output.label and output.label.form == converters.PADDED:
                factors.append(output.label.mask(arrays[output.label], span))
            if output.target.class_weight:
                factors.append(_class_weights(_classes(label, output), output.target.class_weight))
            weights.append(_product([factor for factor in factors if factor is not None]))
        pairs = zip(self._outputs, labels, strict=True)
        labels = [label[..., None] if output.needs_axis else label for output, label in pairs]
        return self._by_output(labels), self._by_output(weights)

    def _match_output(self, model: KerasModel, target: Target) -> _TargetConverters:
        """Returns a target's converters, fitted to the output that it names or to the only one."""
        known = keras.tree.flatten(self._names) if self._names else []
        if self._custom and (self._inputs is None or target.output not in (None, *known)):
            model = None
            known = []
            self._names = None
        if known and target.output is not None and target.output not in known:
            raise InputError(
                f"label names the output {target.output!r}, but the model's outputs are "
                f"{checks.listed(known)}.{checks.suggest(target.output, known)}"
            )
        outputs = model.outputs if declared_inputs(model) is not None else []
        only = 0 if len(outputs) == 1 else None
        at = known.index(target.output) if target.output in known else only
        shape = None if at is None else tuple(outputs[at].shape[1:])
        name = known[at] if known and at is not None else target.output
        return self._build_converters(target, shape, _loss_of(model, name, at))

    def _outputs_to_pair(self, model: KerasModel) -> Nest:
        """Returns the model's outputs if the label lists a column for each, and else `None`.

        A custom step or loss, and a loss on only one output, get the columns side by side instead.
        """
        targets = self._schema.targets
        is_list = len(targets) == 1 and targets[0].output is None and len(targets[0].label) > 1
        if self._custom or not is_list or not _has_several_losses(model):
            return None
        outputs = (
            model.output if isinstance(model, keras.Function) else self._symbolic_outputs(model)
        )
        return outputs if len(keras.tree.flatten(outputs)) > 1 else None

    def _symbolic_outputs(self, model: KerasModel) -> Nest:
        """Returns the model's outputs for symbolic inputs, or `None` if that call fails."""

        def symbolic(c: FeatureConverter) -> keras.KerasTensor:
            return keras.KerasTensor((None, *c.shape), c.dtype)

        try:
            return model(keras.tree.map_structure(symbolic, self._inputs))
        except Exception:
            # It may need real rows. If it fails on those too, that error is the one to show.
            return None

    def _pair_outputs(self, model: KerasModel, target: Target) -> list[_TargetConverters]:
        """Pairs label columns as Keras pairs a list `y`: with all outputs, or those with a loss."""
        paths, outputs = zip(*keras.tree.flatten_with_path(self._paired), strict=True)
        given = keras.tree.flatten(self._names) if self._names else [""] * len(paths)
        known = list(map(name_at, paths, given))
        losses = [_loss_of(model, name, at) for at, name in enumerate(known)]
        places = list(range(len(outputs)))
        if len(target.label) != len(places):
            places = [at for at in places if losses[at] is not None] or places
        is_keyed = any(isinstance(key, str) for path in paths for key in path)
        _check_pairs(target, [known[at] for at in places], is_keyed=is_keyed)
        columns = dict(zip(places, target.label, strict=True))
        paired = []
        for at, output in enumerate(outputs):
            if at in columns:
                own = Target(known[at], (columns[at],), target.weight, None)
            else:
                own = Target(known[at], (), None, None)
            paired.append(self._build_converters(own, tuple(output.shape[1:]), losses[at]))
        return paired

    def _build_converters(
        self, target: Target, shape: PartialShape | None, loss: object
    ) -> _TargetConverters:
        """Builds a target's converters, for an output with this shape of a row and this loss."""
        columns = [self._schema.column(name) for name in target.label]
        label = converters.for_target(columns, shape) if columns else None
        weight = None
        if target.weight:
            column = dataclasses.replace(self._schema.column(target.weight), pad=None)
            weight = converters.for_target([column], shape, keras.config.floatx())
            if column.is_list and label and label.form == converters.PADDED:
                weight = dataclasses.replace(
                    weight, form=label.form, shape=label.shape[:1], required_by=label.required_by
                )
        classes = shape[-1] if shape and _takes_indices(loss) else None
        if classes and target.classes and len(target.classes) > classes:
            raise SchemaError(
                f"it has {len(target.classes)} classes ({checks.listed(target.classes)}), but the "
                f"model's output has {classes} units. Give the output one for each class.",
                target.label[0],
            )
        config = loss.get_config() if classes and isinstance(loss, keras.Loss) else {}
        has_indices = bool(target.classes or (label and _has_indices(label, shape, loss)))
        is_binary = bool(shape and shape[-1] == 1 and label and 0 < len(label.shape) < len(shape))
        needs_axis = bool(is_binary and target.class_weight and not self._custom)
        ignored = config.get("ignore_class")
        return _TargetConverters(target, label, weight, classes, ignored, has_indices, needs_axis)

    def _by_output(self, values: Sequence[Tensor]) -> Nest:
        """Arranges one value for each target in the structure of the model's outputs."""
        if all(value is None for value in values):
            return None
        if self._paired is not None:
            return keras.tree.pack_sequence_as(self._paired, values)
        keys = [output.target.output for output in self._outputs]
        by_name = dict(zip(keys, values, strict=True))
        if None in by_name:
            return by_name[None]
        if self._names is None:
            return by_name
        return keras.tree.map_structure(by_name.get, self._names)


def _check_pairs(target: Target, outputs: Sequence[str], *, is_keyed: bool) -> None:
    """Refuses a list of labels that might be meant in another way than by position."""
    columns = list(target.label)
    pairs = list(zip(outputs, columns, strict=False))
    if len(columns) != len(outputs):
        problem = f"it has {len(columns)} columns for {len(outputs)} outputs"
    elif any(column != output and column in outputs for output, column in pairs):
        problem = "a column has the name of an output in another position"
    elif is_keyed and columns != list(outputs):
        problem = "the outputs are a dict, which has no positions"
    elif target.class_weight:
        problem = "class_weight must say which output it is for, in a dict by output name too"
    else:
        return
    keys = [output or f"output_{at}" for at, output in enumerate(outputs)]
    spare = iter([column for column in columns if column not in keys])
    entries = [f"{key!r}: {(key if key in columns else next(spare, ...))!r}" for key in keys]
    shown = ", ".join(entries).replace(": Ellipsis", ": ...")
    first = "Give" if all(outputs) else "Have the model return a dict, and give"
    raise InputError(
        f"label={columns!r} can't be paired with the model's outputs: {problem}. {first} label as "
        f"a dict by output name, like label={{{shown}}}."
    )


def _loss_of(model: KerasModel, name: str | None, at: int | None) -> object:
    loss = getattr(model, "loss", None)
    if isinstance(loss, dict):
        return loss.get(name)
    if isinstance(loss, list | tuple):
        return loss[at] if at is not None and at < len(loss) else None
    return loss


def _has_several_losses(model: KerasModel) -> bool:
    """Returns whether Keras itself would apply a loss to each output, if there are several."""
    loss = getattr(model, "loss", None)
    if loss is None or isinstance(model, keras.Sequential):
        return False
    if "compute_loss" in vars(model) or type(model).compute_loss is not keras.Model.compute_loss:
        return False
    given = [each for each in keras.tree.flatten(loss) if each is not None]
    return len(given) > 1 or not keras.tree.is_nested(loss)


def _has_indices(label: FeatureConverter, output: PartialShape | None, loss: object) -> bool:
    """Returns whether the loss or the output's shape shows that the label has no class axis."""
    if _takes_indices(loss) or (label.form == converters.PADDED and len(label.shape) == 1):
        return True
    return bool(output and tf.TensorShape(output[:-1]).is_compatible_with(label.shape))


def _takes_indices(loss: object) -> bool:
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        return bool(loss.get_config().get("axis", -1) == -1)
    return bool(getattr(loss, "__name__", loss) == _SPARSE)


def _check_indices(output: _TargetConverters, shard: Shard) -> None:
    """Raises if a class index is out of range. On a GPU, that would give NaN and no error."""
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
    """Multiplies weights for rows and for positions within rows, aligned on their first axes."""
    if len(factors) < 2:
        return factors[0] if factors else None
    low, *others = sorted(factors, key=lambda factor: factor.shape.rank)
    rest = _product(others)
    new_axes = [None] * (rest.shape.rank - low.shape.rank)
    return rest * low[(..., *new_axes)]


def _classes(label: Tensor, output: _TargetConverters) -> Tensor:
    """Returns each row's or position's class. As in Keras, a last axis longer than 1 is one-hot."""
    if label.shape.rank > 1 and label.shape[-1] == 1:
        label = tf.squeeze(label, -1)
    elif label.shape.rank > 1 and not output.has_indices:
        return tf.argmax(label, axis=-1)
    return tf.cast(tf.round(tf.cast(label, tf.float64)), tf.int64)


def _class_weights(classes: Tensor, weights: Sequence[tuple[int, float]]) -> Tensor:
    """Looks up the weight of each class in `classes`. An unlisted class weighs 1."""
    keys = tf.constant([key for key, _ in sorted(weights)], tf.int64)
    values = tf.constant([value for _, value in sorted(weights)], keras.config.floatx())
    at = tf.searchsorted(keys, tf.reshape(classes, [-1]), out_type=tf.int64)
    at = tf.minimum(at, len(weights) - 1)
    at = tf.ensure_shape(tf.reshape(at, tf.shape(classes)), classes.shape)
    return tf.where(tf.gather(keys, at) == classes, tf.gather(values, at), tf.ones_like(values[0]))
