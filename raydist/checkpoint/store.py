"""The checkpoints of one `model_dir`."""

import os
import re
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs

from raydist import checks, paths
from raydist.checkpoint import format, keep
from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.config import Checkpoints
from raydist.errors import CheckpointError, ConfigError
from raydist.log import logger

# The random suffix keeps two writers, or a retry after a crash, from mixing their files.
_NAME = re.compile(r"step-(\d{9,})-[0-9a-f]{8}")


@dataclass(frozen=True)
class Saved:
    filesystem: pyarrow.fs.FileSystem
    folder: str
    record: Record
    state: State


class Store:
    """Saves run in the background, one at a time. A failed save is raised by the next call."""

    def __init__(self, model_dir: str | os.PathLike[str], policy: Checkpoints) -> None:
        try:
            self.filesystem, self.model_dir = paths.resolve(model_dir)
        except (OSError, pa.ArrowException) as error:
            raise CheckpointError(f"Can't open the model_dir {model_dir}: {error}") from None
        self._root = f"{self.model_dir}/checkpoints"
        self._policy = policy
        self._writer = ThreadPoolExecutor(1, "raydist-save")
        self._writing: Future[None] | None = None
        self._damaged: set[str] = set()

    def prepare(self) -> None:
        """Finds out before any training is done whether the folder can be made."""
        try:
            self.filesystem.create_dir(self._root)
        except OSError as error:
            raise CheckpointError(
                f"Can't write to the model_dir {self.model_dir}: {error}"
            ) from None

    def save(self, record: Record, state: State) -> str:
        """Returns the folder that is being written."""
        self.flush()
        folder = f"{self._root}/step-{record.step:09d}-{secrets.token_hex(4)}"
        self._writing = self._writer.submit(self._write, folder, record, state)
        return folder

    def flush(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def newest(self, step: int | None = None) -> Saved | None:
        """The newest whole checkpoint, of all or of one step. Damaged ones are passed over."""
        self.flush()
        errors = []
        for folder, its_step in reversed(self._list().items()):
            if step in (None, its_step):
                try:
                    return _load(self.filesystem, folder)
                except format.Damaged as error:
                    if folder not in self._damaged:
                        logger.warning("%s It is passed over, and left in place.", error)
                    self._damaged.add(folder)
                    errors.append(str(error))
        if errors:
            raise CheckpointError(
                f"No whole checkpoint is left in {self.model_dir}:\n" + "\n".join(errors) + "\n"
                "Restore one from a backup, or train in a new model_dir."
            )
        return None

    def find(self, checkpoint: Any) -> Saved:
        """The checkpoint that a user named by step, path or `Checkpoint`, or else the newest."""
        self.flush()
        if hasattr(checkpoint, "filesystem") and hasattr(checkpoint, "path"):
            return _load(checkpoint.filesystem, checkpoint.path)
        if isinstance(checkpoint, str | os.PathLike):
            return _load(*paths.resolve(checkpoint))
        try:
            step = checks.optional_whole("checkpoint", checkpoint, least=0)
        except ConfigError:
            raise ConfigError(
                f"checkpoint must be a step, a path or a ray.train.Checkpoint; got {checkpoint!r}."
            ) from None
        if saved := self.newest(step):
            return saved
        if steps := list(self._list().values()):
            raise CheckpointError(
                f"{self.model_dir} has no checkpoint of step {step}, only of {checks.listed(steps)}."
            )
        raise CheckpointError(
            f"{self.model_dir} has no checkpoint. Train first, or check the path."
        )

    def _list(self) -> dict[str, int]:
        """The step of each folder that has a manifest, oldest first."""
        selector = pyarrow.fs.FileSelector(self._root, allow_not_found=True, recursive=True)
        try:
            entries = self.filesystem.get_file_info(selector)
        except OSError as error:
            raise CheckpointError(f"Can't read the model_dir {self.model_dir}: {error}") from None
        found = []
        for entry in entries:
            name, _, file = entry.path.removeprefix(f"{self._root}/").partition("/")
            if file == format.MANIFEST and (match := _NAME.fullmatch(name)):
                found.append((int(match[1]), entry.mtime_ns or 0, f"{self._root}/{name}"))
        return {folder: step for step, _, folder in sorted(found)}

    def _write(self, folder: str, record: Record, state: State) -> None:
        try:
            format.write(self.filesystem, folder, record, state)
            whole = {each: step for each, step in self._list().items() if each not in self._damaged}
            expendable = keep.expendable(list(whole.values()), self._policy)
            for each, step in whole.items():
                if step in expendable and each != folder:
                    self._delete(each)
        except OSError as error:
            raise CheckpointError(
                f"Can't save step {record.step} in {self.model_dir}: {error}. "
                "Earlier checkpoints are intact."
            ) from error

    def _delete(self, folder: str) -> None:
        """The manifest goes first. Files that raydist didn't write stay."""
        for name in (format.MANIFEST, format.ARRAYS):
            if self.filesystem.get_file_info(f"{folder}/{name}").is_file:
                self.filesystem.delete_file(f"{folder}/{name}")
        is_there = self.filesystem.get_file_info(folder).type == pyarrow.fs.FileType.Directory
        if is_there and not self.filesystem.get_file_info(pyarrow.fs.FileSelector(folder)):
            self.filesystem.delete_dir(folder)


def _load(filesystem: pyarrow.fs.FileSystem, folder: str) -> Saved:
    try:
        return Saved(filesystem, folder, *format.read(filesystem, folder))
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(
            f"{folder} is not a checkpoint: it has no {format.MANIFEST}. Checkpoints are the "
            "folders under checkpoints/ in a model_dir."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Can't read the checkpoint {folder}: {error}") from None
