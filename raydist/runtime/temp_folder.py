"""The folder of a Ray that raydist starts. It holds logs, sockets, and rows that were spilled.

Left to itself, Ray uses `/tmp/ray`, opens it to every user of the machine, and never empties it.
"""

import atexit
import os
import shutil
import sys
import tempfile

from raydist.runtime import ray_compat
from raydist.util.log import logger

# A socket's path may have 103 bytes, and Ray adds up to 68 to that of its folder.
_LONGEST_PATH = 35

_folders: list["RayFolder"] = []


class RayFolder:
    """A new folder that only this user can enter. It is removed as the process ends, unless kept.

    Attributes:
        short_path: The value for `RAY_TMPDIR`. It leads to the folder, through a link if need be.
    """

    def __init__(self) -> None:
        parent = os.path.abspath(ray_compat.temp_folder())
        os.makedirs(parent, exist_ok=True)
        self._path = self.short_path = tempfile.mkdtemp(prefix="raydist-", dir=parent)
        if len(os.fsencode(self._path)) > _LONGEST_PATH:
            self.short_path = tempfile.mkdtemp(prefix="raydist-", dir="/tmp")
            os.mkdir(inner := os.path.join(self._path, "ray"))
            os.symlink(inner, os.path.join(self.short_path, "ray"))
        self._is_kept = False
        _folders.append(self)

    def keep(self) -> None:
        """Says where the logs are, the first time that it is called."""
        if not self._is_kept:
            self._is_kept = True
            # Ray's own link to its session may go through `short_path`, which is not kept.
            session = os.path.realpath(os.path.join(self._path, "ray", "session_latest"))
            logger.info("Ray's logs are kept in %s", os.path.join(session, "logs"))

    def close(self) -> None:
        """Removes what is not kept. Ray must have ended."""
        for path in {self._path, self.short_path} - ({self._path} if self._is_kept else set()):
            shutil.rmtree(path, ignore_errors=True)


def _close_all() -> None:
    # Python leaves there the exception that has ended a script. At a prompt, it ended nothing.
    has_failed = isinstance(getattr(sys, "last_value", None), Exception) and not hasattr(sys, "ps1")
    if _folders:
        # Ray's own exit handler is older than this one, so it would run too late.
        ray_compat.shut_down_at_exit()
    for folder in _folders:
        if has_failed:
            folder.keep()
        folder.close()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_folders.clear)
