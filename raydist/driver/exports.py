"""Exports a checkpoint or a snapshot, to any place that `pyarrow.fs` can write to."""

import contextlib
import functools
import os
import pathlib
import tempfile
from collections.abc import Iterator, Mapping

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.driver.executor import Executor
from raydist.driver.state import transfer
from raydist.errors import CheckpointError, ConfigError
from raydist.hooks.base import Signatures
from raydist.hooks.exporters import SAVED_MODEL, checked_signatures, is_keras_file
from raydist.messages import ModelFactory, UserCode
from raydist.util import checks, outputs, paths
from raydist.util.log import logger, preserve_root_logger
from raydist.worker.worker import Worker


def export(
    factory: ModelFactory, record: Record, state: State, path: str, signatures: Signatures
) -> None:
    """Rebuilds the model in this process, and writes it as a SavedModel or a `.keras` file."""
    signatures = checked_signatures(signatures, checks.path("path", path))
    from raydist.engine import export as writing
    from raydist.engine.model.build import building, rebuild

    with writing.hinting_at_batch_size():
        program = rebuild(factory, record.inputs, state.for_use())
        with _staging(path) as folder, preserve_root_logger(), building(factory):
            if is_keras_file(path):
                local = os.path.join(folder, "model.keras")
                writing.write_keras(program, state, local)
            else:
                local = folder
                writing.write_saved_model(program, record, local, signatures)
            _upload(local, path)
    _warn_of_preparation(record, path, signatures)


def export_per_replica(
    executor: Executor, record: Record, state: State, path: str, signatures: Signatures
) -> None:
    """Has the workers make a SavedModel with a variable for each replica, and writes it."""
    if is_keras_file(path) or executor.request is None:
        raise ConfigError("per_replica=True needs a SavedModel's path, and a Trainer with workers.")
    state = transfer.delivered(executor.start(), state)
    files = executor.group.call(
        Worker.export,
        executor.factory,
        record,
        state,
        UserCode(checked_signatures(signatures, path)),
    )[0]
    with _staging(path) as folder:
        for name, data in files.items():
            file = pathlib.Path(folder, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        _upload(folder, path)
    _warn_of_preparation(record, path, signatures)


def _warn_of_preparation(record: Record, path: str, signatures: Signatures) -> None:
    """Warns if the export's caller has to prepare rows as the `Input` did."""
    folder = os.path.dirname(path)
    has_only_user_signatures = isinstance(signatures, Mapping) and None not in signatures.values()
    if record.preparation.get("has_transform") and not has_only_user_signatures:
        _warn_once(
            folder,
            "the export doesn't run the Input's transform. It takes what that returns: "
            f"{checks.listed(column.name for column in record.features)}. To serve raw rows, do "
            "that work in the model's layers",
        )
    if not is_keras_file(path):
        return
    pads = {column.name: column.pad for column in record.features if column.pad}
    for option, values in (("defaults", record.preparation.get("defaults")), ("pad", pads)):
        if values:
            _warn_once(
                folder,
                f"a .keras file holds only the model, so its caller has to apply the Input's {option} "
                f"to {checks.listed(values)}. A SavedModel does that itself: export to a folder",
            )


@functools.cache
def _warn_once(folder: str, text: str) -> None:
    """Warns once for each folder, since an exporter writes there after every evaluation."""
    logger.warning("%s", text)


@contextlib.contextmanager
def _staging(path: str) -> Iterator[str]:
    """Yields a temporary folder, in which the export is written before it goes to `path`."""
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
