"""Saves, finds and prunes the checkpoints of one `model_dir`."""

import contextlib
import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.fs

from raydist.checkpoint import cleanup, format, history, lease, params, shards
from raydist.checkpoint.arrays import Lost
from raydist.checkpoint.record import EPOCH_START, Record
from raydist.checkpoint.shards import Damaged
from raydist.checkpoint.state import State
from raydist.config import Checkpoints
from raydist.errors import CheckpointError, ConfigError
from raydist.util import checks, outputs, paths
from raydist.util.log import logger

T = TypeVar("T")

# A folder's name has the step, the number of earlier saves of that step, and a random part so that
# no two writers mix their files.
_NAME = re.compile(r"step-(\d{9,})-(\d+)-[0-9a-f]{8}")
# Empty files of these names mark a checkpoint that can't be read, or that its job has given up.
_DAMAGED = "damaged"
_UNDONE = "undone"
_OTHER_REGION = " The bucket is in another region. Leave region= out of the URI, and it is found."
RETRY_SECS = (1.0, 4.0, 15.0)


@dataclass(frozen=True)
class Saved:
    """Holds a checkpoint that was read, and says where it is."""

    filesystem: pyarrow.fs.FileSystem
    folder: str
    record: Record
    state: State


class Store:
    """Manages a `model_dir`'s checkpoints. Saves run one at a time in the background.

    A save's error is raised by the next call that waits for it.

    Attributes:
        tail: The newest part of the history, as the last save or `begin` found it.
        last_written: The folder of this job's newest save that is known to have finished.
    """

    def __init__(
        self, model_dir: str | os.PathLike[str], policy: Checkpoints = Checkpoints()
    ) -> None:
        model_dir = paths.persistent_location(model_dir)
        try:
            self.filesystem, self.model_dir = paths.resolve(model_dir)
        except (OSError, pa.ArrowException) as error:
            raise CheckpointError(f"Can't open the model_dir: {error}") from None
        self.location = os.fspath(model_dir) if "://" in os.fspath(model_dir) else self.model_dir
        self._root = f"{self.model_dir}/checkpoints"
        self._policy = policy
        self._writer = ThreadPoolExecutor(1, "raydist-save")
        self._writing: Future[str] | None = None
        self._lock = threading.RLock()
        self._damaged: set[str] = set()
        self._reported: set[str] = set()
        self._suspected: set[str] = set()
        self._cut_off_nodes: set[str] = set()
        self._shared: list[shards.FileEntry] = []
        self._epoch_start: int | None = None
        self.last_written: str | None = None
        self.tail = history.Tail()
        self._params = params.encode(None)

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes this the one job that writes here, and clears away unfinished saves.

        It raises before any training if the `model_dir` is in use or can't be written.
        """
        with contextlib.ExitStack() as stack:
            try:
                if not self._folders():
                    self._refuse_estimator()
                paths.make_folder(self.filesystem, self._root)
                stack.enter_context(lease.held(self.filesystem, self._root))
                for folder in self._folders(whole=False):
                    cleanup.delete(self.filesystem, folder)
                self._delete_unshared()
            except OSError as error:
                raise CheckpointError(
                    f"Can't write to the model_dir {self.model_dir}: {error}"
                ) from None
            self.last_written = None
            yield

    def is_claimed(self) -> bool:
        """Returns whether a living job has claimed the `model_dir`."""
        return lease.is_held(self.filesystem, self._root)

    def begin(self, saved: Saved | None, job_params: object) -> None:
        """Prepares the claiming job's saves, which follow on from `saved` and hold these params."""
        self._params = params.encode(job_params)
        self.go_on_from(saved)

    def go_on_from(self, saved: Saved | None) -> None:
        """Makes the next save build on the history and the shared files of `saved`, if any."""
        self.last_written = None
        self._epoch_start = saved.record.pins.get(EPOCH_START) if saved else None
        try:
            if saved:
                self.tail = history.read_tail(self.filesystem, saved.folder)
                self._shared = format.shared_entries(self.filesystem, saved.folder)
            else:
                self.tail = history.Tail()
                self._shared = []
                outputs.write_to(self.filesystem, f"{self.model_dir}/{params.FILE}", self._params)
        except OSError as error:
            raise CheckpointError(f"Can't use the model_dir {self.model_dir}: {error}") from None

    def go_back_to(self, saved: Saved, pinned: Collection[int]) -> None:
        """Deletes the checkpoints after `saved`. Those of `pinned` steps are only marked undone."""
        folders = list(self._folders().items())
        later = folders[folders.index((saved.folder, saved.record.step)) + 1 :]
        try:
            for folder, step in reversed(later):
                if step in pinned:
                    self.filesystem.open_output_stream(f"{folder}/{_UNDONE}").close()
                    logger.info("%s is no longer part of the job, and is left in place", folder)
                else:
                    cleanup.delete(self.filesystem, folder)
        except OSError as error:
            raise CheckpointError(f"Can't use the model_dir {self.model_dir}: {error}") from None
        self.go_on_from(saved)

    def save(
        self,
        record: Record,
        state: State,
        rows: pa.Table | None = None,
        unchanged: Collection[str] = (),
    ) -> None:
        """Waits for the previous save, and starts this one in the background.

        `rows` are the history up to the record's step, at least from `tail.after` on. The arrays
        whose keys are `unchanged` are stored once, for all checkpoints that have them.
        """
        with self._lock:
            self.flush()
            rows = history.empty() if rows is None else rows
            self._writing = self._writer.submit(self._write, record, state, rows, unchanged)

    def flush(self, *, wait: bool = True) -> None:
        """Waits for the last save and raises its error. Without `wait`, it skips a running one."""
        with self._lock:
            if self._writing and (wait or self._writing.done()):
                try:
                    self.last_written = self._writing.result()
                finally:
                    # An interrupt leaves the save running, to be waited for again.
                    if self._writing.done():
                        self._writing = None

    def steps(self, *, undamaged: bool = False) -> list[int]:
        """Returns the saved steps in order. `undamaged` leaves out saves known to be damaged."""
        found = self._folders().items()
        return sorted({step for path, step in found if not (undamaged and path in self._damaged)})

    def history(self) -> pa.Table:
        """Returns the whole history, up to the newest checkpoint."""
        tail = self._beside_newest(history.read_tail) or [history.Tail()]
        return history.read(self.filesystem, self.model_dir, tail[0])

    def params(self) -> Any:
        """Returns the newest checkpoint's params, or else those that the job was started with."""
        found = self._beside_newest(params.read)
        return found[0] if found else params.read(self.filesystem, self.model_dir)

    def newest(self, step: int | None = None, *, checked: bool = True) -> Saved | None:
        """Returns the newest whole checkpoint, of all or of one step. It skips damaged ones.

        Unless it is `checked`, a large one may turn out damaged as it is read. Then call `suspect`.
        """

        def read(folder: str) -> Saved:
            is_checked = checked or folder in self._suspected | self._damaged
            found = format.read(self.filesystem, folder, checked=is_checked)
            return Saved(self.filesystem, folder, *found)

        return self._newest(read, step)

    def suspect(self, folder: str) -> bool:
        """Has `newest` always verify this checkpoint. Returns whether that is a change."""
        is_new = folder not in self._suspected
        self._suspected.add(folder)
        return is_new

    def using(self, checkpoint: Any, work: Callable[[Saved], T], *, checked: bool = True) -> T:
        """Returns `work(find(checkpoint))`, and retries if it turns out damaged or deleted."""
        while True:
            saved = self.find(checkpoint, checked=checked)
            try:
                return work(saved)
            except Damaged:
                if not self.suspect(saved.folder):
                    raise

    def newest_record(self) -> Record | None:
        """Returns the newest checkpoint's record, without reading any array."""
        return self._newest(lambda folder: format.read_record(self.filesystem, folder), None)

    def find(self, checkpoint: Any, *, checked: bool = True) -> Saved:
        """Returns the checkpoint that a user named by step, path, `Checkpoint` or pin.

        `None` means the newest. It raises if there is no such checkpoint.
        """
        self.flush()
        if hasattr(checkpoint, "filesystem"):
            return load(checkpoint.filesystem, folder_of(checkpoint))
        if isinstance(checkpoint, str) and "/" not in checkpoint:
            is_path = checkpoint != "best" and os.path.exists(checkpoint)
            record = None if is_path else self.newest_record()
            if record and checkpoint in record.pins:
                return self.pinned(checkpoint, record.pins[checkpoint])
        if checkpoint == "best":
            raise CheckpointError(
                f"{self.model_dir} has no best checkpoint. Train with Checkpoints(best=...)."
            )
        if isinstance(checkpoint, str | os.PathLike):
            return load(*paths.resolve(paths.persistent_location(checkpoint, may_be_uploaded=True)))
        try:
            step = checks.optional_whole("checkpoint", checkpoint, least=0)
        except ConfigError:
            raise ConfigError(
                f'checkpoint must be a step, a path, a ray.train.Checkpoint or "best"; got {checkpoint!r}.'
            ) from None
        if saved := self.newest(step, checked=checked):
            return saved
        if steps := self.steps():
            raise CheckpointError(
                f"{self.model_dir} has no checkpoint of step {step}, only of {checks.listed(steps)}."
            )
        raise CheckpointError(
            f"{self.model_dir} has no checkpoint. Train first, or check the path."
        )

    def pinned(self, name: str, step: int) -> Saved:
        """Returns the save that took the pin `name`. A later save of its step may differ."""
        self.flush()
        for folder, its_step in reversed(self._folders().items()):
            if its_step != step:
                continue
            # `find` reports what is wrong with a checkpoint that can't be read.
            with contextlib.suppress(OSError, Damaged):
                if name in format.read_record(self.filesystem, folder).new_pins:
                    return load(self.filesystem, folder)
        return self.find(step)

    def _beside_newest(self, read: Callable[[pyarrow.fs.FileSystem, str], T]) -> list[T] | None:
        """Reads a file of the newest checkpoint that is not known to be damaged.

        The result is in a list, to tell a value of `None` from there being no checkpoint.
        """

        def checked(folder: str) -> list[T]:
            if folder in self._damaged:
                raise Damaged(f"{folder} is damaged.")
            found = read(self.filesystem, folder)
            # The manifest is deleted first, so the file was not missing for that reason.
            format.read_record(self.filesystem, folder)
            return [found]

        return self._newest(checked, None)

    def _newest(self, read: Callable[[str], T], step: int | None) -> T | None:
        """Returns `read(folder)` for the newest checkpoint that isn't damaged.

        It returns `None` if there is no checkpoint, and raises if all are damaged.
        """
        self.flush()
        errors = []
        for folder, its_step in reversed(self._folders().items()):
            try:
                if step in (None, its_step):
                    return read(folder)
            except FileNotFoundError:
                return self._newest(read, step)  # Its job has deleted it meanwhile.
            except OSError as error:
                raise CheckpointError(f"Can't read the checkpoint {folder}: {error}") from None
            except Damaged as error:
                if folder not in self._reported:
                    logger.warning("%s It is passed over, and left in place.", error)
                self._reported.add(folder)
                self._damaged.add(folder)
                # The mark keeps a later job, which may never read the folder, from deleting it.
                with contextlib.suppress(OSError):
                    self.filesystem.open_output_stream(f"{folder}/{_DAMAGED}").close()
                errors.append(str(error))
        if errors:
            raise CheckpointError(
                f"No whole checkpoint is left in {self.model_dir}:\n" + "\n".join(errors) + "\n"
                "Restore one from a backup, or train in a new model_dir."
            )
        if step is None:
            self._refuse_estimator()
        return None

    def _refuse_estimator(self) -> None:
        if self.filesystem.get_file_info(f"{self.model_dir}/checkpoint").is_file:
            raise CheckpointError(
                f"{self.model_dir} holds TensorFlow's checkpoints, such as an Estimator's, which "
                "raydist can't resume. Train in a new model_dir, with warm_start= set to this folder."
            )

    def _folders(self, *, whole: bool = True, undone: bool = False) -> dict[str, int]:
        """Returns the step of each checkpoint's folder, oldest first.

        With `whole` those are the folders that have a manifest, and otherwise those that have none.
        Folders that are marked undone are listed only with `undone`.
        """
        selector = pyarrow.fs.FileSelector(self._root, allow_not_found=True, recursive=True)
        try:
            entries = self.filesystem.get_file_info(selector)
        except FileNotFoundError:
            # A folder was deleted while it was being listed.
            return self._folders(whole=whole, undone=undone)
        except OSError as error:
            fix = _OTHER_REGION if "PermanentRedirect" in str(error) else ""
            raise CheckpointError(
                f"Can't read the model_dir {self.model_dir}: {error}{fix}"
            ) from None
        pairs = [entry.path.removeprefix(f"{self._root}/").partition("/")[::2] for entry in entries]
        finished = {name for name, file in pairs if file == format.MANIFEST}
        self._damaged |= {f"{self._root}/{name}" for name, file in pairs if file == _DAMAGED}
        names = finished if whole else {name for name, _ in pairs} - finished
        names -= {name for name, file in pairs if file == _UNDONE and not undone}
        found = sorted(
            (int(match[1]), int(match[2]), match[0])
            for match in map(_NAME.fullmatch, names)
            if match
        )
        return {f"{self._root}/{name}": step for step, _, name in found}

    def _write(
        self, record: Record, state: State, rows: pa.Table, unchanged: Collection[str]
    ) -> str:
        """Writes a checkpoint with retries, prunes the old ones, and returns the new folder."""
        stored = {entry["sha256"]: entry for entry in self._shared}
        for pause in (*RETRY_SECS, None):
            folder = None
            try:
                same_step = [path for path, step in self._folders().items() if step == record.step]
                count = int(same_step[-1].split("-")[-2]) + 1 if same_step else 0
                folder = f"{self._root}/step-{record.step:09d}-{count}-{secrets.token_hex(4)}"
                outputs.write_to(self.filesystem, f"{folder}/{params.FILE}", self._params)
                outputs.sync(self.filesystem, f"{folder}/{params.FILE}")
                tail = history.Tail(rows, self.tail.earlier)
                self.tail = history.write(self.filesystem, self.model_dir, folder, tail)
                to = shards.Destination(self.filesystem, folder, record.step, stored)
                entries = format.write(to, record, state, unchanged, self._cut_off_nodes)
                break
            except (OSError, CheckpointError) as error:
                with contextlib.suppress(OSError):
                    if folder:
                        cleanup.delete(self.filesystem, folder)
                if isinstance(error, Lost):
                    raise Lost(f"Can't save step {record.step}: {error}") from None
                if pause is None:
                    raise CheckpointError(
                        f"Can't save step {record.step} in {self.model_dir}: {error}. "
                        "Earlier checkpoints are intact."
                    ) from error
                logger.warning("saving step %d failed, and is tried again: %s", record.step, error)
                time.sleep(pause)
        assert folder is not None
        self._shared = [entry for entry in entries if shards.is_shared(entry["file"])]
        try:
            cleanup.delete_failed_tries(self.filesystem, folder, {e["file"] for e in entries})
            self._prune(folder, record)
        except (OSError, CheckpointError) as error:
            logger.warning("old checkpoints could not be deleted: %s", error)
        return folder

    def _prune(self, written: str, record: Record) -> None:
        """Deletes the checkpoints that neither the policy nor a pin keeps."""
        whole = {path: step for path, step in self._folders().items() if path not in self._damaged}
        start = record.pins.get(EPOCH_START)
        starts = (self._epoch_start, start)
        self._epoch_start = start
        # A checkpoint that was saved only as an epoch's start doesn't count towards `keep`. It goes
        # once another epoch has started, or its step has been saved again.
        newest = {step: folder for folder, step in whole.items()}
        for folder, step in list(whole.items()):
            if step in starts and format.read_record(self.filesystem, folder).is_only_epoch_start:
                del whole[folder]
                if step != start or folder != newest[step]:
                    cleanup.delete(self.filesystem, folder)
        expendable = cleanup.expendable(list(whole.values()), self._policy, record.pins.values())
        for folder, step in whole.items():
            if step in expendable and folder != written:
                cleanup.delete(self.filesystem, folder)
        self._delete_unshared()

    def _delete_unshared(self) -> None:
        cleanup.delete_unshared(
            self.filesystem, f"{self._root}/{shards.SHARED}", self._folders(undone=True)
        )


def folder_of(checkpoint: Any) -> str:
    """Returns the folder of a `ray.train.Checkpoint`.

    It avoids the `path` of a `SharingCheckpoint`, which would copy the shared files in.
    """
    return str(getattr(checkpoint, "folder", None) or checkpoint.path)


def load(filesystem: pyarrow.fs.FileSystem, folder: str) -> Saved:
    """Reads and verifies the checkpoint in a folder that a user has named."""
    # Links are resolved, because the shared files are beside the real folder.
    is_local = isinstance(filesystem, pyarrow.fs.LocalFileSystem)
    folder = os.path.realpath(folder) if is_local else folder.rstrip("/")
    try:
        return Saved(filesystem, folder, *format.read(filesystem, folder))
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(
            f"{folder} is not a checkpoint: it has no {format.MANIFEST}. Checkpoints are the "
            "folders under checkpoints/ in a model_dir."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Can't read the checkpoint {folder}: {error}") from None
