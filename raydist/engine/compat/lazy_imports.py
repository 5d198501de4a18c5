"""Puts off the libraries that Keras imports only for plots, audio and scikit-learn's wrappers.

Where they are installed, they take a third of a worker's start and a tenth of its memory. This
edits `sys.modules`, so it is for workers only. It is apart from `keras_compat`, which loads Keras.
"""

import builtins
import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any

from raydist.engine.compat.patching import patched

# For each module of Keras that imports such libraries: the name under which it keeps each.
EXTRAS = {
    "keras.src.saving.file_editor": {"ipython": "IPython"},
    "keras.src.utils.audio_dataset_utils": {
        "signal": "scipy.signal",
        "wavfile": "scipy.io.wavfile",
    },
    "keras.src.visualization.plot_bounding_box_gallery": {"patches": "matplotlib.patches"},
    "keras.src.visualization.plot_image_gallery": {"plt": "matplotlib.pyplot"},
}
_WRAPPERS = "keras.src.wrappers"
_LIBRARIES = ("IPython", "matplotlib", "scipy", "sklearn")


def _refuse(
    original: Callable[..., object], name: str, globals: Any = None, *args: Any, **kwargs: Any
) -> object:
    """Wraps `__import__`, to tell only those Keras modules that the libraries are missing."""
    if name.partition(".")[0] in _LIBRARIES:
        importer = (globals or {}).get("__name__", "")
        if importer in EXTRAS or importer.startswith(_WRAPPERS):
            raise ModuleNotFoundError(name)
    return original(name, globals, *args, **kwargs)


class _LazyModule:
    """Takes the place of a module, and imports it when one of its names is first used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Defers those libraries if Keras is first imported in the block.

    All of Keras still works, and loads a library when it first needs it.
    """
    if "keras" in sys.modules:
        yield
        return
    with patched(builtins, "__import__", _refuse):
        yield
    for owner, names in EXTRAS.items():
        for name, library in names.items():
            is_missed = getattr(sys.modules.get(owner), name, True) is None
            if is_missed and importlib.util.find_spec(library.partition(".")[0]):
                setattr(sys.modules[owner], name, _LazyModule(library))
    # The wrappers derive from scikit-learn's classes, so they have to be made anew.
    for name in [name for name in sys.modules.copy() if name.startswith(_WRAPPERS)]:
        del sys.modules[name]
    for public in {"keras.wrappers", "keras._tf_keras.keras.wrappers"} & set(sys.modules):
        members = vars(sys.modules[public])
        for name in [name for name in members if not name.startswith("_")]:
            del members[name]
        members["__getattr__"] = _LazyModule(_WRAPPERS).__getattr__
