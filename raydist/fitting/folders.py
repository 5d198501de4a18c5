"""Gives each call of `fit` its own folder, so that a script that is run again finds each."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence

from raydist.util import checks, paths


@dataclasses.dataclass
class Folder:
    """One call's `model_dir`.

    Attributes:
        is_stored: Whether it outlasts the call. If not, it holds only what hooks ask to keep.
        earlier: The folders of the script's calls before it.
        steps: The steps of its job, to be set when the call has finished.
        job_id: Is drawn as its job begins, so a job that was trained anew has another.
    """

    path: str
    is_stored: bool = True
    earlier: Sequence["Folder"] = ()
    steps: int = 0
    job_id: str | None = None

    @property
    def earlier_steps(self) -> int:
        """Returns the steps that the script's earlier calls took, all together."""
        return sum(each.steps for each in self.earlier)

    @property
    def earlier_ids(self) -> list[str | None]:
        """Returns the `job_id` of each earlier call that took a step."""
        return [each.job_id for each in self.earlier if each.steps]


# By `model_dir`, the folder of each call that this process has finished there.
_finished: dict[str, list[Folder]] = {}


@contextlib.contextmanager
def for_call(model_dir: str | os.PathLike[str] | None) -> Iterator[Folder]:
    """Yields the next call's folder. A call that fails is not counted, so the next goes on with it."""
    if model_dir is None:
        with tempfile.TemporaryDirectory(prefix="raydist-", ignore_cleanup_errors=True) as path:
            yield Folder(path, is_stored=False)
        return
    root = paths.lasting(checks.path("model_dir", model_dir))
    done = _finished.setdefault(paths.resolve(root)[1].rstrip("/"), [])
    folder = Folder(paths.join(root, f"fit-{len(done) + 1}") if done else root, earlier=done[:])
    yield folder
    done.append(folder)
