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
from raydist.driver.crew import Crew
from raydist.driver.keeper import Snapshot
from raydist.errors import CheckpointError
from raydist.log import logger
from raydist.messages import Call

# What TensorFlow takes for the global seed if none is set.
DEFAULT_GLOBAL_SEED = 87654321


def first_record() -> Record:
    if "tensorflow" not in sys.modules:
        return Record(global_seed=DEFAULT_GLOBAL_SEED)
    from raydist.engine import tf_private

    return Record(global_seed=tf_private.global_seed())


def restore(crew: Crew, snapshot: Snapshot) -> None:
    for note in crew.holdings("restore", snapshot.state)[0]:
        crew.warn_once(note)
    if crew.built.hooks:
        stored = [
            snapshot.record.hooks.get(name, []) for name in hookset.hosted_names(crew.built.hooks)
        ]
        crew.group.call("set_hook_states", plain.unpack(stored, snapshot.state.groups["hooks"]))


def start_afresh(crew: Crew, start: WarmStart | None, source: Arrays, init: Call) -> Any:
    """Returns the chief's checksums as `model_fn` left them, for `restart_optimizers`."""
    built = crew.holdings("checksums")
    # The seed doesn't reach every source of randomness, such as NumPy's `default_rng()`.
    has_local = built[1:] and any(each.group != "metrics" for each in crew.holdings("copies")[0])
    if has_local or any(each != built[0] for each in built):
        crew.holdings("load_chiefs", crew.snapshot(check=False)[0])
    if start:
        wanted = crew.group.call_each("holdings", {0: ("wanted",)})[0]
        found = warm.match(start, wanted, source)
        crew.holdings("load_named", found.values)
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
    if "init_fn" in crew.built.scaffold:
        crew.call_users(init, chief_only=True)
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
    from raydist.engine import foreign

    try:
        if info.is_file and not path.endswith(".index"):
            with filesystem.open_input_stream(path) as stream:
                return foreign.read_keras(stream.read())
        return _read_tensorflow(
            filesystem, path.removesuffix(".index"), info.type == pyarrow.fs.FileType.Directory
        )
    except foreign.READ_ERRORS as error:
        raise CheckpointError(
            f"Can't warm start from {path}: {error}\nGive a raydist model_dir or checkpoint, a .keras "
            "or .weights.h5 file, or a TensorFlow checkpoint."
        ) from None


def _read_tensorflow(filesystem: pyarrow.fs.FileSystem, path: str, is_folder: bool) -> Arrays:
    """A folder's own note of its newest checkpoint may hold a path from where it once was."""
    from raydist.engine import foreign

    if is_folder:
        with filesystem.open_input_stream(f"{path}/checkpoint") as stream:
            path = f"{path}/{foreign.newest_prefix(stream.read())}"
    if isinstance(filesystem, pyarrow.fs.LocalFileSystem):
        return foreign.read_tensorflow(path)
    folder, _, name = path.rpartition("/")
    with tempfile.TemporaryDirectory() as local:
        for entry in filesystem.get_file_info(pyarrow.fs.FileSelector(folder)):
            if entry.base_name.startswith((f"{name}.index", f"{name}.data-")):
                pyarrow.fs.copy_files(
                    entry.path, os.path.join(local, entry.base_name), source_filesystem=filesystem
                )
        return foreign.read_tensorflow(os.path.join(local, name))
