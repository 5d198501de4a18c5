"""Exports a checkpoint or a snapshot, to any place that `pyarrow.fs` can write to."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from raydist import checks, outputs, paths
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.driver.executor import Executor
from raydist.errors import CheckpointError, ConfigError
from raydist.hooks.exporters import SAVED_MODEL
from raydist.log import root_logger_kept
from raydist.messages import ModelFactory, UserCode
from raydist.worker.worker import Worker


def checked_signatures(signatures: Any, path: str) -> Mapping[str, Any] | None:
    if signatures is not None and _is_keras(path):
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


def export(factory: ModelFactory, record: Record, state: State, path: str, signatures: Any) -> None:
    signatures = checked_signatures(signatures, checks.path("path", path))
    from raydist.engine import export as writing
    from raydist.engine.model.build import building, rebuild

    program = rebuild(factory, record.inputs, state.for_use())
    with _staging(path) as folder, root_logger_kept(), building(factory):
        if _is_keras(path):
            writing.write_keras(program, state, local := os.path.join(folder, "model.keras"))
        else:
            writing.write_saved_model(program, record, local := folder, signatures)
        _upload(local, path)


def export_per_replica(
    executor: Executor, record: Record, state: State, path: str, signatures: Any
) -> None:
    if _is_keras(path) or executor.request is None:
        raise ConfigError("per_replica=True needs a SavedModel's path, and a Trainer with workers.")
    files = executor.group.call(
        Worker.export,
        executor.factory,
        record,
        state,
        UserCode(checked_signatures(signatures, path)),
    )[0]
    with _staging(path) as folder:
        for name, data in files.items():
            (file := pathlib.Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        _upload(folder, path)


def _is_keras(path: str) -> bool:
    try:
        return paths.resolve(path)[1].endswith(".keras")
    except (OSError, pa.ArrowException) as error:
        raise CheckpointError(f"Can't write the export: {error}") from None


@contextlib.contextmanager
def _staging(path: str) -> Iterator[str]:
    """A folder in which to write the export first."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield folder
    except OSError as error:
        raise CheckpointError(f"Can't write the export {paths.resolve(path)[1]}: {error}") from None


def _upload(local: str, path: str) -> None:
    if os.path.isdir(local):
        outputs.upload_folder(local, path, mark=SAVED_MODEL)
    else:
        outputs.upload_file(local, path)
