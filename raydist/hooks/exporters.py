"""Provides the exporters for `train_and_evaluate`, and checks an export's path and signatures.

An exporter writes a SavedModel to `path/<step>/`, the layout that TF Serving watches. If `path`
ends in `.keras`, it writes that one file.
"""

import os
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from raydist.errors import CheckpointError, ConfigError
from raydist.hooks.base import Context, Hook, SignatureFn, Signatures
from raydist.hooks.monitoring import BestMetric, value_of
from raydist.util import checks, outputs, paths

SAVED_MODEL = "saved_model.pb"
# Maps the file endings of other formats to advice on what to do instead. The first match counts.
_OTHER_FORMATS = {
    ".keras": "Keras loads such a file only if its name ends in .keras, in lower case.",
    ".weights.h5": "For Keras's weights, call trainer.load_model().save_weights(path).",
    ".h5 .hdf5": "End the name in .keras. For the older format, call trainer.load_model().save(path).",
    ".tflite .litert": (
        "Export to a folder, and call tf.lite.TFLiteConverter.from_saved_model(folder, "
        'signature_keys=["serving_default"]).'
    ),
    ".onnx": "Export to a folder, and convert that with tf2onnx and --signature_def serving_default.",
    ".pb .pbtxt": "Give a folder's name, with no ending: the export writes saved_model.pb into it.",
    ".zip .tar .gz .tgz .bz2 .xz .zst .7z": "Export to a folder, and pack that with shutil.make_archive.",
    ".npz .npy .safetensors .ckpt .bin": "For the weights as NumPy arrays, call trainer.variables().",
    ".pt .pth .pt2 .pkl .pickle .joblib .json .yaml .xml .gguf .mlmodel .mlpackage .engine .trt": (
        "Give a folder's name, with no ending, or end the name in .keras."
    ),
}


class Exporter(Hook):
    """Serves as the base of the exporters. It records the exported steps, to delete old exports."""

    def __init__(
        self, path: str | os.PathLike[str], signatures: Signatures, keep: int | None
    ) -> None:
        self._path = paths.persistent_location(checks.path("path", path))
        self._signatures = signatures
        self._keep = checks.optional_whole("keep", keep)
        self._steps: list[int] = []
        checked_signatures(signatures, self._path)

    def before_job(self, context: Context) -> None:
        self._steps = []

    def get_state(self) -> Any:
        path = paths.resolve(self._path)[1]
        return {"path": path, "steps": self._steps, "best": None, "by": None}

    def set_state(self, state: Any) -> None:
        if self._is_own(state):
            self._steps = state["steps"]

    def _is_own(self, state: Any) -> bool:
        """Returns whether a stored state belongs to an exporter with the same path."""
        return bool(state["path"] == paths.resolve(self._path)[1])

    def _export(self, context: Context) -> None:
        if is_keras_file(self._path):
            context.export(self._path, self._signatures)
            return
        context.export(paths.join(self._path, str(context.step)), self._signatures)
        steps = sorted({*self._steps, context.step})
        while self._keep and len(steps) > self._keep:
            outputs.delete_folder(paths.join(self._path, str(steps.pop(0))), mark=SAVED_MODEL)
        self._steps = steps


class ExportLatest(Exporter):
    """Exports the model after each evaluation, and keeps the newest `keep` exports."""

    def __init__(
        self, path: str | os.PathLike[str], *, keep: int = 5, signatures: Signatures = None
    ) -> None:
        super().__init__(path, signatures, keep)

    def after_evaluation(self, context: Context) -> None:
        self._export(context)


class ExportBest(Exporter):
    """Exports the model after each evaluation whose `metric` is the best so far.

    `mode` says whether "min" or "max" is best. The newest `keep` exports are kept.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        metric: str = "val_loss",
        mode: str = "min",
        keep: int = 5,
        signatures: Signatures = None,
    ) -> None:
        checks.instance("metric", metric, str, "metric's name")
        checks.one_of("mode", mode, ("min", "max"))
        super().__init__(path, signatures, keep)
        self._best = BestMetric(metric, mode)

    def before_job(self, context: Context) -> None:
        super().before_job(context)
        self._best.value = None

    def after_evaluation(self, context: Context) -> None:
        if self._best.update(value_of(context.metrics, self._best.metric)):
            self._export(context)

    def get_state(self) -> Any:
        best = self._best
        return super().get_state() | {"best": best.value, "by": [best.metric, best.mode]}

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if self._is_own(state):
            metric, mode = state["by"] or (None, None)
            self._best.resume(metric, mode, state["best"])


class ExportFinal(Exporter):
    """Exports the model once, when training ends."""

    def __init__(self, path: str | os.PathLike[str], *, signatures: Signatures = None) -> None:
        super().__init__(path, signatures, None)

    def before_last_save(self, context: Context) -> None:
        self._export(context)


def checked_signatures(
    signatures: Signatures, path: str
) -> Mapping[str, SignatureFn | None] | None:
    """Checks the signatures for the kind of export that `path` names, and returns them by name."""
    if is_keras_file(path) and signatures is not None:
        raise ConfigError(
            "A .keras file has no signatures. Export a SavedModel: give a folder's path."
        )
    if isinstance(signatures, str):
        return {signatures: None}
    is_valid = (
        isinstance(signatures, Mapping)
        and signatures
        and all(
            isinstance(name, str) and (make is None or callable(make))
            for name, make in signatures.items()
        )
    )
    if signatures is not None and not is_valid:
        raise ConfigError(
            "signatures must be a name, or a dict by name of None (the default signature) or of "
            f"functions that take the model and return a tf.function; got {signatures!r:.80}."
        )
    return dict(signatures) if signatures else None


def is_keras_file(path: str) -> bool:
    """Returns whether `path` names a `.keras` file rather than a SavedModel's folder.

    It refuses a name whose ending suggests any other format.
    """
    try:
        name = paths.resolve(path)[1].rpartition("/")[2]
    except (OSError, pa.ArrowException) as error:
        raise CheckpointError(f"Can't write the export: {error}") from None
    if name.endswith(".keras"):
        return True
    for endings, fix in _OTHER_FORMATS.items():
        if name.lower().endswith(tuple(endings.split())):
            raise ConfigError(
                f"Can't export {name!r}: an export is a SavedModel's folder or a .keras file, and "
                f"that name promises something else. {fix}"
            )
    return False
