"""Gives each call of `fit` its own folder, so that a script that is run again finds each."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Sequence

from raydist.util import checks, paths


@dataclasses.dataclass
class Folder:
    """Describes the `model_dir` of one call of `fit`.

    Attributes:
        is_stored: Whether the folder outlasts the call. If not, it holds only the checkpoints that
            hooks ask for.
        earlier: The folders of the script's earlier calls.
        steps: The steps that its job has taken. It is set when the call ends.
        job_id: A random name that its job gets as it begins, so a job trained anew has another.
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
def next_folder(model_dir: str | os.PathLike[str] | None) -> Iterator[Folder]:
    """Yields the next call's folder. A call that fails is not counted, so the next resumes it."""
    if model_dir is None:
        with tempfile.TemporaryDirectory(prefix="raydist-", ignore_cleanup_errors=True) as path:
            yield Folder(path, is_stored=False)
        return
    root = paths.lasting(checks.path("model_dir", model_dir))
    done = _finished.setdefault(paths.resolve(root)[1].rstrip("/"), [])
    path = paths.join(root, f"fit-{len(done) + 1}") if done else root
    folder = Folder(path, earlier=list(done))
    yield folder
    done.append(folder)
