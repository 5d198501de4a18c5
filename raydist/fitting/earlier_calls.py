"""Remembers the calls of `fit` that this process has made, for the calls that follow.

Each call gets its own folder, so that a script that is run again finds each call's job. A model
keeps the columns and classes that it was trained with. And a call that was interrupted can be
repeated, although its callbacks have changed the model.
"""

import contextlib
import dataclasses
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from raydist.checkpoint.record import Record
from raydist.data import options
from raydist.data.options import InputOptions
from raydist.errors import InputError
from raydist.recipe.phases import Settings
from raydist.util import checks, paths


class ModelDescription(NamedTuple):
    """Holds a model's settings, and the plain attributes of all objects that the model reaches."""

    settings: Settings
    attributes: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _TrainedColumns:
    """Holds the record of a model's last call on named columns, with its first and last weight.

    Those weights show whether the model still has the same first layer and the same head.
    """

    record: Record
    first_weight: weakref.ref[Any]
    last_weight: weakref.ref[Any]


_trained: weakref.WeakKeyDictionary[Any, _TrainedColumns] = weakref.WeakKeyDictionary()
# For each model whose last call raised: the call's folder, and the model before and after it.
_interrupted: weakref.WeakKeyDictionary[Any, tuple[str, ModelDescription, ModelDescription]] = (
    weakref.WeakKeyDictionary()
)


def note_columns(model: Any, record: Record) -> None:
    """Remembers the columns and classes that a call has trained the model with."""
    if not (record.step and record.features):
        return
    if weights := model.weights:
        _trained[model] = _TrainedColumns(record, weakref.ref(weights[0]), weakref.ref(weights[-1]))


def with_columns(first: Record, model: Any, input: InputOptions) -> Record:
    """Returns a new job's record, with the columns and classes that the model was trained with.

    A model with a new first layer doesn't get the old columns, and a model with a new head doesn't
    get the old classes.
    """
    trained = _trained.get(model)
    if trained is None:
        return first
    old = trained.record
    weights = list(map(id, model.weights))
    if id(trained.first_weight()) in weights:
        first = dataclasses.replace(first, features=old.features, columns=old.columns)
    if weights and id(trained.last_weight()) == weights[-1]:
        classes = _classes_to_keep(old.classes, input)
        first = dataclasses.replace(first, classes=classes, reads_verbatim=old.reads_verbatim)
    return first


def _classes_to_keep(known: dict[str, list[Any]], input: InputOptions) -> dict[str, list[Any]]:
    """Returns the known classes of each output for which the input lists none.

    The input may list further classes or wholly new ones, but may not give a known class another
    index.
    """
    given = {each.output or "": each.classes for each in options.targets(input) if each.classes}
    for output, classes in given.items():
        for index, label in enumerate(known.get(output, ())):
            if label in classes and classes.index(label) != index:
                raise InputError(
                    f"classes has {label!r} at index {classes.index(label)}, but the model was "
                    f"trained with it at {index}. Leave classes out, or begin it with {known[output]}."
                )
    return {output: classes for output, classes in known.items() if output not in given}


def note_interruption(
    model: Any, folder: str, began_with: ModelDescription, left: ModelDescription
) -> None:
    """Remembers how a call that raised found the model, and how it left the model."""
    _interrupted[model] = folder, began_with, left


def undo_interruption(now: ModelDescription, model: Any, folder: str) -> ModelDescription:
    """Returns the model's description without the changes of an interrupted call in this folder.

    A callback may have changed the learning rate, for example. Undoing that lets a notebook's cell
    that is run again count as the same script. Edits made since the interruption stay.
    """
    interrupted_in, began_with, left = _interrupted.pop(model, (None, now, now))
    if interrupted_in != folder:
        return now
    return ModelDescription(
        _undone(now.settings, began_with.settings, left.settings),
        _undone(now.attributes, began_with.attributes, left.attributes),
    )


def _undone(
    now: dict[str, Any], began_with: dict[str, Any], left: dict[str, Any]
) -> dict[str, Any]:
    """Returns the values from before the call, except for those that were edited after it."""
    edited = {name for name in {*now, *left} if now.get(name) != left.get(name)}
    kept = {name: value for name, value in began_with.items() if name not in edited}
    return kept | {name: value for name, value in now.items() if name in edited}


@dataclasses.dataclass
class Folder:
    """Describes the `model_dir` of one call of `fit`.

    Attributes:
        is_stored: Whether the folder outlasts the call. If not, it holds only the checkpoints that
            hooks ask for.
        earlier: The folders of the script's earlier calls.
        steps: The steps that its job has taken. It is set when the call ends.
        job_id: A random name that its job gets as it begins, so a job trained anew has another.
    """

    path: str
    is_stored: bool = True
    earlier: Sequence["Folder"] = ()
    steps: int = 0
    job_id: str | None = None

    @property
    def earlier_steps(self) -> int:
        """Returns the steps that the script's earlier calls took, all together."""
        return sum(each.steps for each in self.earlier)

    @property
    def earlier_ids(self) -> list[str | None]:
        """Returns the `job_id` of each earlier call that took a step."""
        return [each.job_id for each in self.earlier if each.steps]


# By `model_dir`, the folder of each call that this process has finished there.
_finished: dict[str, list[Folder]] = {}


@contextlib.contextmanager
def next_folder(model_dir: str | os.PathLike[str] | None) -> Iterator[Folder]:
    """Yields the next call's folder. A call that fails is not counted, so the next resumes it."""
    if model_dir is None:
        with tempfile.TemporaryDirectory(prefix="raydist-", ignore_cleanup_errors=True) as path:
            yield Folder(path, is_stored=False)
        return
    folder = _following(model_dir)
    done = finished(model_dir)
    yield folder
    done.append(folder)


def skip_folder(model_dir: str | os.PathLike[str]) -> Folder:
    """Counts a call that has failed for good, so that the next gets a new folder. Returns its own."""
    folder = _following(model_dir)
    finished(model_dir).append(folder)
    return folder


def finished(model_dir: str | os.PathLike[str]) -> list[Folder]:
    """Returns the folders of the calls that have been counted in this `model_dir`."""
    return _finished.setdefault(paths.resolve(_root(model_dir))[1].rstrip("/"), [])


def _following(model_dir: str | os.PathLike[str]) -> Folder:
    root = _root(model_dir)
    done = finished(model_dir)
    return Folder(paths.join(root, f"fit-{len(done) + 1}") if done else root, earlier=list(done))


def _root(model_dir: str | os.PathLike[str]) -> str:
    return paths.persistent_location(checks.path("model_dir", model_dir))
