"""Gives each call of `fit` its own folder, so that a script that is run again finds each."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator

from raydist import checks, paths

# By `model_dir`, the steps of each call that this process has finished there.
_finished: dict[str, list[int]] = {}


@dataclasses.dataclass
class Folder:
    """One call's `model_dir`.

    Attributes:
        earlier: The steps of the calls before it.
        steps: Its own, to be set when it has finished.
    """

    path: str
    earlier: int = 0
    steps: int = 0


@contextlib.contextmanager
def for_call(model_dir: str | os.PathLike[str] | None) -> Iterator[Folder]:
    """A call that fails is not counted, so the next one goes on with it."""
    if model_dir is None:
        with tempfile.TemporaryDirectory(prefix="raydist-") as path:
            yield Folder(path)
        return
    root = paths.lasting(checks.path("model_dir", model_dir))
    done = _finished.setdefault(paths.resolve(root)[1].rstrip("/"), [])
    folder = Folder(paths.join(root, f"fit-{len(done) + 1}") if done else root, sum(done))
    yield folder
    done.append(folder.steps)
