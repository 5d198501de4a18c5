"""Gives each `fit` under `distribute` a folder that it finds again when the script is run again.

Calls are counted, as those of `raydist.fit` are. But a library trains many models, goes on after
one has failed, and may skip those that it has finished.
"""

import hashlib
import json
import os
import re
import weakref
from collections.abc import Callable
from typing import Any

import pyarrow.fs

from raydist.errors import CheckpointError
from raydist.fitting import callers, earlier_calls
from raydist.util import checks, paths

# This file marks the folder of a call that the script has gone on without.
_GIVEN_UP = "raydist-given-up"


class CallFolders:
    """Hands out the folders inside one `model_dir`."""

    def __init__(self, model_dir: str | os.PathLike[str]) -> None:
        root = paths.persistent_location(checks.path("model_dir", model_dir))
        # The script may change its working directory.
        self._root = root if "://" in root else paths.resolve(root)[1]
        self._failed: weakref.ref[Any] | None = None
        self._refusal: CheckpointError | None = None

    def fit(self, fit: Callable[..., Any], model: Any, arguments: dict[str, Any]) -> Any:
        """Calls `fit(model, model_dir=..., **arguments)` with this call's folder."""
        if name := self._name_of_trial():
            callbacks = _keeping_best_weights(arguments.get("callbacks"))
            arguments = arguments | {"callbacks": callbacks}
            return fit(model, model_dir=paths.join(self._root, name), **arguments)
        # A library that passes over a refusal would choose among the other models, in silence.
        if self._refusal:
            raise self._refusal
        # A second try with the same model resumes the first.
        if self._failed and self._failed() is not model:
            _mark(earlier_calls.skip_folder(self._root).path)
        self._failed = weakref.ref(model)
        try:
            history = fit(model, model_dir=self._root, **arguments)
        except CheckpointError as error:
            self._refusal = error
            raise
        self._failed = None
        folder = earlier_calls.finished(self._root)[-1]
        # The calls after it were made without its steps, and stay valid now that it has succeeded.
        if _is_marked(folder.path):
            folder.steps = 0
        return history

    def _name_of_trial(self) -> str | None:
        """Returns a folder's name for the KerasTuner trial that makes this call, if one does.

        A tuner skips the trials that it has finished, and may draw other values for the rest.
        """
        for frame in callers.frames():
            if callers.module_of(frame).startswith("keras_tuner.") and "trial" in frame.f_locals:
                tuner = frame.f_locals.get("self")
                if hasattr(tuner, "project_name"):
                    return self._trial_name(tuner, frame.f_locals["trial"])
        return None

    def _trial_name(self, tuner: Any, trial: Any) -> str:
        earlier = [(each.job_id, each.steps) for each in earlier_calls.finished(self._root)]
        facts = [tuner.directory, tuner.project_name, trial.hyperparameters.values, earlier]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
        number = re.sub(r"\W", "_", str(trial.trial_id))
        return f"trial-{number}-{digest.hexdigest()[:8]}"


def _keeping_best_weights(callbacks: Any) -> Any:
    """Adds to a trial's callbacks one that puts the tuner's file of weights into the checkpoints.

    With `overwrite=True` the tuner deletes that file, and a finished call would not write it again.
    """
    from raydist.engine.callbacks.kept_files import KeptFiles

    if not isinstance(callbacks, list | tuple):
        return callbacks
    savers = [each for each in callbacks if type(each).__name__ == "SaveBestEpoch"]
    return [*callbacks, *(KeptFiles(each.filepath) for each in savers)]


def _mark(folder: str) -> None:
    filesystem, path = paths.resolve(folder)
    paths.make_folder(filesystem, path)
    filesystem.open_output_stream(f"{path}/{_GIVEN_UP}").close()


def _is_marked(folder: str) -> bool:
    filesystem, path = paths.resolve(folder)
    return bool(filesystem.get_file_info(f"{path}/{_GIVEN_UP}").type == pyarrow.fs.FileType.File)
