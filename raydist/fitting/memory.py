"""What this process remembers of a model from one call of `fit` to the next."""

import dataclasses
import weakref
from typing import Any, NamedTuple

from raydist.checkpoint.record import Record
from raydist.data import options
from raydist.data.options import InputOptions
from raydist.errors import InputError
from raydist.recipe.phases import Settings


class Description(NamedTuple):
    """A model's settings, and the plain attributes of all that it reaches."""

    settings: Settings
    attributes: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Trained:
    """The record of a model's last call on columns, and the weights that took and gave them then."""

    record: Record
    first_weight: weakref.ref[Any]
    last_weight: weakref.ref[Any]


_trained: weakref.WeakKeyDictionary[Any, _Trained] = weakref.WeakKeyDictionary()
# Of a call that raised: its folder, the model that it began with, and the one that it left.
_interrupted: weakref.WeakKeyDictionary[Any, tuple[str, Description, Description]] = (
    weakref.WeakKeyDictionary()
)


def note_columns(model: Any, record: Record) -> None:
    if record.step and record.features and (weights := model.weights):
        _trained[model] = _Trained(record, weakref.ref(weights[0]), weakref.ref(weights[-1]))


def with_columns(first: Record, model: Any, input: InputOptions) -> Record:
    """Gives a fresh job the columns and the classes that the model was trained with.

    A model that has since got another first layer or another head has no use for the old ones.
    """
    if (trained := _trained.get(model)) is None:
        return first
    old = trained.record
    weights = list(map(id, model.weights))
    if id(trained.first_weight()) in weights:
        first = dataclasses.replace(first, features=old.features, columns=old.columns)
    if weights and id(trained.last_weight()) == weights[-1]:
        classes = _still_meant(old.classes, input)
        first = dataclasses.replace(first, classes=classes, reads_verbatim=old.reads_verbatim)
    return first


def _still_meant(known: dict[str, list[Any]], input: InputOptions) -> dict[str, list[Any]]:
    """The user may list further classes or wholly new ones, but not give a known one another index."""
    given = {each.output or "": each.classes for each in options.targets(input) if each.classes}
    for output, classes in given.items():
        for index, label in enumerate(known.get(output, ())):
            if label in classes and classes.index(label) != index:
                raise InputError(
                    f"classes has {label!r} at index {classes.index(label)}, but the model was "
                    f"trained with it at {index}. Leave classes out, or begin it with {known[output]}."
                )
    return {output: classes for output, classes in known.items() if output not in given}


def note_interruption(model: Any, folder: str, began_with: Description, left: Description) -> None:
    _interrupted[model] = folder, began_with, left


def as_script_made_it(now: Description, model: Any, folder: str) -> Description:
    """Undoes what an interrupted call did to a description of the model, such as a callback's rate.

    So a notebook's cell that is run again counts as the same script, apart from later edits.
    """
    its_folder, began_with, left = _interrupted.pop(model, (None, now, now))
    return Description(*map(_undone, now, began_with, left)) if its_folder == folder else now


def _undone(
    now: dict[str, Any], began_with: dict[str, Any], left: dict[str, Any]
) -> dict[str, Any]:
    edited = {name for name in {*now, *left} if now.get(name) != left.get(name)}
    kept = {name: value for name, value in began_with.items() if name not in edited}
    return kept | {name: value for name, value in now.items() if name in edited}
