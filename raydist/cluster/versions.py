"""Compares what is installed on the workers' nodes with what the driver has."""

import base64
import contextlib
import hashlib
import importlib.metadata
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raydist.errors import ClusterError

Versions = Mapping[str, str]

_COMPARED = ("tensorflow", "keras")
_TPU_BUILD = "tensorflow-tpu"
_BUILDS = ("tensorflow", "tensorflow-cpu", _TPU_BUILD)
# This file says what a build was compiled for, so it differs between builds.
_BUILD_INFO = "tensorflow/python/platform/build_info.py"


class Builds(NamedTuple):
    """Holds the versions of the installed TensorFlow packages, and which one's files are in use."""

    versions: Versions
    imported: str | None


def installed() -> Versions:
    """Returns the versions of raydist, TensorFlow and Keras here, without importing TensorFlow."""
    found = {"raydist": str(sys.modules["raydist"].__version__)}
    tensorflows, imported = builds()
    if tensorflows:
        found["tensorflow"] = tensorflows[imported or next(iter(tensorflows))]
    return found | _versions(["keras"])


def builds() -> Builds:
    """Returns the installed builds of TensorFlow.

    They all own one folder, so the last to be installed has overwritten the others.
    """
    found = _versions(_BUILDS)
    # A lone build is taken at its word, since its list of files takes long to read.
    owners = found if len(found) == 1 else filter(_owns_its_files, found)
    return Builds(found, next(iter(owners), None))


def build_conflict(found: Builds, *, has_tpu: bool) -> str | None:
    """Returns what is wrong with a node's builds of TensorFlow, with the fix, or `None`."""
    version = found.versions.get(_TPU_BUILD)
    if version and found.imported != _TPU_BUILD:
        problem = f"has {_TPU_BUILD}, but {found.imported or 'another build'} has overwritten it"
    elif version and len(set(found.versions.values())) > 1:
        problem = f"has {_TPU_BUILD} among the files of another version of TensorFlow"
    elif has_tpu and not version:
        problem = "has a TPU, but not the build of TensorFlow for it"
    else:
        return None
    others = " ".join(name for name in found.versions if name != _TPU_BUILD) or "tensorflow"
    install = f"--force-reinstall --no-deps {_TPU_BUILD}=={version}" if version else _TPU_BUILD
    return f"{problem}. There, run: pip uninstall --yes {others} && pip install {install}"


def _versions(names: Sequence[str]) -> dict[str, str]:
    found = {}
    for name in names:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _owns_its_files(name: str) -> bool:
    """Returns whether TensorFlow's files on disk are the ones that this package installed."""
    for file in importlib.metadata.files(name) or ():
        if str(file) == _BUILD_INFO and file.hash:
            with contextlib.suppress(OSError):
                digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
                return base64.urlsafe_b64encode(digest).decode().rstrip("=") == file.hash.value
    return False


def compare(drivers: Versions, workers: Sequence[tuple[str, Versions]]) -> list[str]:
    """Raises if the workers can't work together. Returns warnings about the driver's versions."""
    chiefs_node, chiefs = workers[0]
    for node, own in workers:
        others = [("the driver", drivers, ["raydist"]), (f"node {chiefs_node}", chiefs, _COMPARED)]
        for who, theirs, names in others:
            for name in names:
                if own.get(name) != theirs.get(name):
                    raise ClusterError(
                        f"Node {node} has {name} {own.get(name)}, but {who} has "
                        f"{theirs.get(name)}. Install the same version on every node."
                    )
    return [
        f"the workers have {name} {chiefs.get(name)}, but the driver has {drivers[name]}"
        for name in _COMPARED
        if name in drivers and drivers[name] != chiefs.get(name)
    ]
