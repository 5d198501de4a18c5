"""Gives new workers their first state: a fresh job's, or a snapshot's."""

import os
import sys
import tempfile
from typing import Any

import pyarrow as pa
import pyarrow.fs

from raydist import checks, paths
from raydist.checkpoint import format, plain, store, warm
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import Arrays
from raydist.config import WarmStart
from raydist.driver import hookset
from raydist.driver.executor import Executor
from raydist.driver.keeper import Snapshot
from raydist.errors import CheckpointError
from raydist.log import logger
from raydist.messages import HookCall
from raydist.worker.worker import Worker

# What TensorFlow takes for the global seed if none is set.
DEFAULT_GLOBAL_SEED = 87654321


def first_record() -> Record:
    if "tensorflow" not in sys.modules:
        return Record(global_seed=DEFAULT_GLOBAL_SEED)
    from raydist.engine.compat import tf_compat

    return Record(global_seed=tf_compat.global_seed())


def restore(executor: Executor, snapshot: Snapshot) -> None:
    stored = [
        snapshot.record.hooks.get(name, []) for name in hookset.hosted_names(executor.built.hooks)
    ]
    hooks = plain.unpack(stored, snapshot.state.groups["hooks"]) if stored else []
    for note in executor.group.call(Worker.restore, snapshot.state, hooks)[0]:
        executor.warn_once(note)


def start_afresh(
    executor: Executor, start: WarmStart | None, source: Arrays, init: HookCall
) -> Any:
    """Returns the chief's checksums as `model_fn` left them, for `restart_optimizers`."""
    built = executor.group.call(Worker.checksums)
    # The seed doesn't reach every source of randomness, such as NumPy's `default_rng()`.
    has_local = built[1:] and any(
        each.group != "metrics" for each in executor.group.call(Worker.state_dict)[0]
    )
    if has_local or any(each != built[0] for each in built):
        executor.group.call(Worker.load_weights, executor.snapshot(check=False)[0], "all")
    if start:
        wanted = executor.group.call_on([0], Worker.warm_start_targets)[0]
        found = warm.match(start, wanted, source)
        executor.group.call(
            Worker.load_state_dict, {wanted[name].key: each for name, each in found.values.items()}
        )
        logger.info(
            "warm start loaded %d of %d variables: %s",
            len(found.values),
            len(wanted),
            checks.listed(found.values),
        )
        if found.passed_over:
            reasons = [f"{name} ({why})" for name, why in found.passed_over.items()]
            say = (
                logger.info
                if set(found.passed_over.values()) == {"not included"}
                else logger.warning
            )
            say("warm start did not load: %s", checks.listed(reasons, 30))
    if "init_fn" in executor.built.scaffold:
        executor.call_users(init, chief_only=True)
    return built[0][0]


def read_source(start: WarmStart) -> Arrays:
    """On the driver, so that no worker needs to reach the source."""
    source = start.source
    if hasattr(source, "filesystem"):
        return store.load(source.filesystem, source.path).state.final_weights()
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
        return store.load(filesystem, path).state.final_weights()
    if folder.type == pyarrow.fs.FileType.Directory:
        return store.Store(source).find(None).state.final_weights()
    from raydist.engine.state import import_weights

    try:
        if info.is_file and not path.endswith(".index"):
            with filesystem.open_input_stream(path) as stream:
                return import_weights.read_keras(stream.read())
        return _read_tensorflow(
            filesystem, path.removesuffix(".index"), info.type == pyarrow.fs.FileType.Directory
        )
    except import_weights.READ_ERRORS as error:
        raise CheckpointError(
            f"Can't warm start from {path}: {error}\nGive a raydist model_dir or checkpoint, a .keras "
            "or .weights.h5 file, or a TensorFlow checkpoint."
        ) from None


def _read_tensorflow(filesystem: pyarrow.fs.FileSystem, path: str, is_folder: bool) -> Arrays:
    """A folder's own note of its newest checkpoint may hold a path from where it once was."""
    from raydist.engine.state import import_weights

    if is_folder:
        with filesystem.open_input_stream(f"{path}/checkpoint") as stream:
            path = f"{path}/{import_weights.newest_prefix(stream.read())}"
    if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        return import_weights.read_tensorflow(path)
    folder, _, name = path.rpartition("/")
    with tempfile.TemporaryDirectory() as local:
        for entry in filesystem.get_file_info(pyarrow.fs.FileSelector(folder)):
            if entry.base_name.startswith((f"{name}.index", f"{name}.data-")):
                pyarrow.fs.copy_files(
                    entry.path, os.path.join(local, entry.base_name), source_filesystem=filesystem
                )
        return import_weights.read_tensorflow(os.path.join(local, name))
