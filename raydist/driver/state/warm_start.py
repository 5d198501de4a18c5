"""Gives a fresh job's model the weights of another."""

import os
import tempfile

import pyarrow as pa
import pyarrow.fs

from raydist.checkpoint import format, store, warm
from raydist.checkpoint.shards import Damaged
from raydist.checkpoint.state import StateValues
from raydist.config import WarmStart
from raydist.driver.executor import Executor
from raydist.errors import CheckpointError
from raydist.util import checks, paths
from raydist.util.log import logger
from raydist.worker.worker import Worker


def apply(start: WarmStart, source: StateValues, executor: Executor) -> None:
    try:
        _apply(start, source, executor)
    except Damaged:  # Its job has deleted it while the workers started.
        _apply(start, read(start), executor)


def _apply(start: WarmStart, source: StateValues, executor: Executor) -> None:
    wanted = executor.group.call_on([0], Worker.warm_start_targets)[0]
    found = warm.match(start, wanted, source)
    loaded = {wanted[name].key: array for name, array in found.values.items()}
    executor.load_state_dict(loaded)
    logger.info(
        "warm start loaded %d of %d variables: %s",
        len(loaded),
        len(wanted),
        checks.listed(found.values),
    )
    if found.passed_over:
        reasons = [f"{name} ({why})" for name, why in found.passed_over.items()]
        is_meant = set(found.passed_over.values()) == {"not included"}
        say = logger.info if is_meant else logger.warning
        say("warm start did not load: %s", checks.listed(reasons, 30))


def read(start: WarmStart) -> StateValues:
    """On the driver, so that no worker needs to reach the source. A large checkpoint is only checked."""
    source = start.source
    if hasattr(source, "filesystem"):
        return store.load(source.filesystem, store.folder_of(source)).state.for_use().weights()
    source = paths.lasting(source, may_come_along=True)
    try:
        filesystem, path = paths.resolve(source)
        info, manifest, folder = filesystem.get_file_info(
            [path, f"{path}/{format.MANIFEST}", f"{path}/checkpoints"]
            if not path.endswith((".keras", ".h5"))
            else [path] * 3
        )
    except (OSError, pa.ArrowException) as error:
        raise CheckpointError(f"Can't open the warm start: {error}") from None
    if not info.is_file and manifest.is_file:
        return store.load(filesystem, path).state.for_use().weights()
    if folder.type == pyarrow.fs.FileType.Directory:
        return store.Store(source).find(None).state.for_use().weights()
    from raydist.engine.state import import_weights

    try:
        if info.is_file and not path.endswith(".index"):
            with filesystem.open_input_stream(path) as stream:
                return dict(import_weights.read_keras(stream.read()))
        return _read_tensorflow(
            filesystem, path.removesuffix(".index"), info.type == pyarrow.fs.FileType.Directory
        )
    except import_weights.READ_ERRORS as error:
        raise CheckpointError(
            f"Can't warm start from {path}: {error}\nGive a raydist model_dir or checkpoint, a .keras "
            "or .weights.h5 file, or a TensorFlow checkpoint."
        ) from None


def _read_tensorflow(filesystem: pyarrow.fs.FileSystem, path: str, is_folder: bool) -> StateValues:
    """A folder's own note of its newest checkpoint may hold a path from where it once was."""
    from raydist.engine.state import import_weights

    if is_folder:
        with filesystem.open_input_stream(f"{path}/checkpoint") as stream:
            path = f"{path}/{import_weights.newest_prefix(stream.read())}"
    if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        return dict(import_weights.read_tensorflow(path))
    folder, _, name = path.rpartition("/")
    with tempfile.TemporaryDirectory() as local:
        for entry in filesystem.get_file_info(pyarrow.fs.FileSelector(folder)):
            if entry.base_name.startswith((f"{name}.index", f"{name}.data-")):
                pyarrow.fs.copy_files(
                    entry.path, os.path.join(local, entry.base_name), source_filesystem=filesystem
                )
        return dict(import_weights.read_tensorflow(os.path.join(local, name)))
