"""Gives a fresh job's model the weights of another."""

import dataclasses
import os
import re
import tempfile
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.fs

from raydist.checkpoint import format, store
from raydist.checkpoint.record import Record
from raydist.checkpoint.shards import Damaged
from raydist.checkpoint.state import StateValues
from raydist.config import WarmStart
from raydist.driver.executor import Executor
from raydist.errors import CheckpointError
from raydist.messages import WarmStartTarget
from raydist.util import checks, paths
from raydist.util.log import logger
from raydist.worker.worker import Worker


@dataclasses.dataclass(frozen=True)
class WeightSource:
    """Holds the weights that a warm start names. Only a job of raydist's has the rest.

    Attributes:
        element: The description of a whole batch, if the job's model had its own `train_step`.
    """

    weights: StateValues
    record: Record = dataclasses.field(default_factory=Record)
    element: Any = None


def apply(start: WarmStart, source: StateValues, executor: Executor) -> None:
    """Loads the matching arrays of `source`, which `read` returned, into all workers."""
    try:
        _apply(start, source, executor)
    except Damaged:  # Its job has deleted it while the workers started.
        _apply(start, read(start), executor)


def _apply(start: WarmStart, source: StateValues, executor: Executor) -> None:
    targets = executor.group.call_on([0], Worker.warm_start_targets)[0]
    executor.load_state_dict(matched(start, targets, source))


def matched(
    start: WarmStart, targets: Mapping[str, WarmStartTarget], source: StateValues
) -> StateValues:
    """Returns the source's values by the keys of the model's variables, and logs which those are."""
    values, skipped = _match(start, targets, source)
    logger.info(
        "warm start loaded %d of %d variables: %s", len(values), len(targets), checks.listed(values)
    )
    if skipped:
        reasons = [f"{name} ({why})" for name, why in skipped.items()]
        is_intended = set(skipped.values()) == {"not included"}
        log = logger.info if is_intended else logger.warning
        log("warm start did not load: %s", checks.listed(reasons, 30))
    return {targets[name].key: array for name, array in values.items()}


def _match(
    start: WarmStart, targets: Mapping[str, WarmStartTarget], source: StateValues
) -> tuple[StateValues, dict[str, str]]:
    """Returns the source's values by the model's names, and why each other variable gets none."""
    rename = start.rename or {}
    mapped = rename if isinstance(rename, Mapping) else {}
    if unknown := sorted(set(mapped) - set(targets)):
        raise CheckpointError(
            f"rename has {checks.listed(unknown)}, but the model's variables are "
            f"{checks.listed(targets)}."
        )
    by_suffix: dict[str, list[str]] = {}
    for name in source:
        by_suffix.setdefault(_suffix(name), []).append(name)
    model_suffixes = [_suffix(name) for name in targets]
    values: StateValues = {}
    skipped = {}
    for name, target in targets.items():
        renamed = rename(name) if callable(rename) else rename.get(name, name)
        candidates = [renamed]
        if renamed == name:
            candidates += target.aliases
        # A model's own name is a prefix in some paths and not in others.
        suffix = _suffix(renamed)
        if len(by_suffix.get(suffix, ())) == 1 and model_suffixes.count(suffix) <= 1:
            candidates += by_suffix[suffix]
        found = next((candidate for candidate in candidates if candidate in source), None)
        if not re.search(start.include, name):
            skipped[name] = "not included"
        elif found is not None and source[found].shape == target.shape:
            values[name] = source[found]
        else:
            why = "not in the source"
            if found is not None:
                why = f"{source[found].shape} there, {target.shape} here"
            if name in mapped:
                raise CheckpointError(
                    f"rename maps {name!r} to {renamed!r}, which is {why}."
                    f"{checks.suggest(renamed, source)}"
                )
            skipped[name] = why
    if not values:
        raise CheckpointError(
            f"warm_start matches nothing. The model has {checks.listed(targets)}, and the source "
            f"has {checks.listed(source)}. Check include={start.include!r}, or map the names with "
            "rename."
        )
    return values, skipped


def _suffix(name: str) -> str:
    """Returns the last two parts of a path, which name the layer and its variable."""
    return "/".join(name.split("/")[-2:])


def read(start: WarmStart) -> StateValues:
    """Returns the weights of a warm start's source, by name."""
    return open_source(start).weights


def open_source(start: WarmStart) -> WeightSource:
    """Reads a warm start's source.

    It runs on the driver, so that no worker needs to reach the source. A large checkpoint is only
    verified, and its arrays stay in their files.
    """
    source = start.source
    if hasattr(source, "filesystem"):
        return _of_job(store.load(source.filesystem, store.folder_of(source)))
    source = paths.persistent_location(source, may_be_uploaded=True)
    try:
        filesystem, path = paths.resolve(source)
        if path.endswith((".keras", ".h5")):
            candidates = [path] * 3  # A file has nothing below it to ask for.
        else:
            candidates = [path, f"{path}/{format.MANIFEST}", f"{path}/checkpoints"]
        info, manifest, folder = filesystem.get_file_info(candidates)
    except (OSError, pa.ArrowException) as error:
        raise CheckpointError(f"Can't open the warm start: {error}") from None
    if not info.is_file and manifest.is_file:
        return _of_job(store.load(filesystem, path))
    if folder.type == pyarrow.fs.FileType.Directory:
        return _of_job(store.Store(source).find(None))
    from raydist.engine.state import import_weights

    try:
        if info.is_file and not path.endswith(".index"):
            with filesystem.open_input_stream(path) as stream:
                return WeightSource(dict(import_weights.read_keras(stream.read())))
        is_folder = info.type == pyarrow.fs.FileType.Directory
        return WeightSource(_read_tensorflow(filesystem, path.removesuffix(".index"), is_folder))
    except import_weights.READ_ERRORS as error:
        raise CheckpointError(
            f"Can't warm start from {path}: {error}\nGive a raydist model_dir or checkpoint, a .keras "
            "or .weights.h5 file, or a TensorFlow checkpoint."
        ) from None


def _of_job(saved: store.Saved) -> WeightSource:
    state = saved.state.for_use()
    return WeightSource(state.weights(), saved.record, state.about.get("element"))


def _read_tensorflow(filesystem: pyarrow.fs.FileSystem, path: str, is_folder: bool) -> StateValues:
    """Reads a TensorFlow checkpoint by its prefix, or the newest one in a folder.

    Only the name is taken from the folder's `checkpoint` file, since the folder may have moved.
    """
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
