"""Compares what is installed on the workers' nodes with what the driver has."""

import contextlib
import importlib.metadata
import sys
from collections.abc import Mapping, Sequence

from raydist.errors import ClusterError

Versions = Mapping[str, str]

_BUILDS = {"tensorflow": ("tensorflow", "tensorflow-cpu", "tensorflow-tpu"), "keras": ("keras",)}


def installed() -> Versions:
    """Without importing TensorFlow."""
    found = {"raydist": str(sys.modules["raydist"].__version__)}
    for name, builds in _BUILDS.items():
        for build in builds:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found.setdefault(name, importlib.metadata.version(build))
    return found


def compare(drivers: Versions, workers: Sequence[tuple[str, Versions]]) -> list[str]:
    """Raises if the workers can't work together. Returns warnings about the driver's versions."""
    chiefs_node, chiefs = workers[0]
    for node, own in workers:
        others = [("the driver", drivers, ["raydist"]), (f"node {chiefs_node}", chiefs, _BUILDS)]
        for who, theirs, names in others:
            for name in names:
                if own.get(name) != theirs.get(name):
                    raise ClusterError(
                        f"Node {node} has {name} {own.get(name)}, but {who} has "
                        f"{theirs.get(name)}. Install the same version on every node."
                    )
    return [
        f"the workers have {name} {chiefs.get(name)}, but the driver has {drivers[name]}"
        for name in _BUILDS
        if name in drivers and drivers[name] != chiefs.get(name)
    ]
