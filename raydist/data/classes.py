"""Finds the classes of each label, and converts labels to class indices."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raydist.data import columns as cols
from raydist.data.columns import Array, Columns, Ragged
from raydist.data.schema import STRING, Label, Schema, SchemaError, Target
from raydist.errors import InputError
from raydist.util import checks

Classes = Mapping[str, Sequence[Label]]
"""The class labels by output name. The name is "" if the model has only one label."""


def assign(schema: Schema, known: Classes, scan: Callable[[str], Sequence[Label]]) -> Schema:
    """Returns the schema with the classes of each label filled in.

    They are those of the `Input`, or else the job's `known` ones, or else the values that `scan`
    finds in a text column.
    """
    targets = []
    columns = {column.name: column for column in schema.columns}
    for target in schema.targets:
        name = target.label[0] if target.label else ""
        dtype = schema.column(name).dtype if name else None
        is_text = dtype == STRING
        stored = known.get(target.output or "")
        if stored and target.classes and tuple(stored) != target.classes:
            raise InputError(
                f"classes is {checks.listed(target.classes)}, but this job was trained with "
                f"{checks.listed(stored)}. Leave classes out to use those, or use a new model_dir."
            )
        # Numbers are indices already, unless the job's classes are numbers too.
        applies = name and stored and is_text == isinstance(stored[0], str)
        classes: Sequence[Label] | None = None
        if target.classes:
            classes = target.classes
        elif applies:
            classes = stored
        elif is_text:
            classes = scan(name)
        if classes is not None:
            if is_text != isinstance(classes[0], str):
                shown = checks.listed(classes)
                raise InputError(f"classes is {shown}, but {name!r} holds {dtype}.")
            weights = _by_index(target, classes)
            target = dataclasses.replace(target, classes=tuple(classes), class_weight=weights)
            columns[name] = dataclasses.replace(columns[name], dtype="int64", pad=None)
        targets.append(target)
    return dataclasses.replace(schema, columns=tuple(columns.values()), targets=tuple(targets))


def by_output(schema: Schema) -> dict[str, list[Any]]:
    """Returns the classes of each label that has any, in the form of `Classes`."""
    return {t.output or "": list(t.classes) for t in schema.targets if t.classes}


def _by_index(target: Target, classes: Sequence[Label]) -> tuple[tuple[int, float], ...] | None:
    """Returns the target's class weights, keyed by class index in place of label."""
    if target.class_weight is None:
        return None
    index = {label: at for at, label in enumerate(classes)}
    if isinstance(classes[0], str):
        index |= {at: at for at in range(len(classes))}
    for key, _ in target.class_weight:
        if key not in index:
            shown = checks.listed(classes)
            raise InputError(f"class_weight has {key!r}, but the classes are {shown}.")
    return tuple((index[key], weight) for key, weight in target.class_weight)


def as_text(values: Array, name: str) -> pa.Array:
    """Returns the values as a flat Arrow array of strings. `name` is their column, for errors."""
    try:
        return pa.array(values.ravel()).cast(pa.large_string())
    except pa.ArrowInvalid:
        problem = "it holds bytes that are not UTF-8 text, so they can't be classes."
        raise SchemaError(problem, name) from None


def to_indices(schema: Schema, columns: Columns, ids: Array) -> Columns:
    """Returns the label columns that have classes, as class indices.

    `ids` are the rows' numbers in the source, for the error about an unknown label.
    """
    import pyarrow.compute as pc

    result: Columns = {}
    for target in schema.targets:
        if not target.classes:
            continue
        name = target.label[0]
        column = columns[name]
        values = cols.flat(column)
        array = as_text(values, name) if values.dtype == object else pa.array(values.ravel())
        found = pc.index_in(array, value_set=pa.array(target.classes)).fill_null(-1)
        indices = found.to_numpy().astype(np.int64).reshape(values.shape)
        if (indices < 0).any():
            raise SchemaError(
                f"the label {values[indices < 0][:1].tolist()[0]!r} is not one of the classes "
                f"{checks.listed(target.classes)}. Fix it, or list all classes in classes=[...] "
                "when the job starts.",
                name,
                int(ids[cols.row_of(column, indices < 0)]),
            )
        result[name] = Ragged(indices, column.offsets) if isinstance(column, Ragged) else indices
    return result
