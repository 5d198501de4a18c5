"""Puts off the libraries that Keras imports only for plots, audio and scikit-learn's wrappers.

Where they are installed, they take a third of a worker's start and a tenth of its memory. This
names private modules of Keras, and is apart from `keras_private` because it runs before Keras loads.
"""

import contextlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from typing import Any

# By the module of Keras that imports them: its name for each library.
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


class _Refusal:
    """Tells those modules, and no others, that the libraries are missing."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name in _LIBRARIES:
            frame = inspect.currentframe()
            while frame and (
                frame.f_globals is globals() or "importlib" in frame.f_code.co_filename
            ):
                frame = frame.f_back
            importer = frame.f_globals.get("__name__", "") if frame else ""
            if importer in EXTRAS or importer.startswith(_WRAPPERS):
                raise ModuleNotFoundError(name)


class _Later:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


@contextlib.contextmanager
def put_off() -> Iterator[None]:
    """Import Keras in here. All of it still works, and loads a library when it first needs it."""
    if "keras" in sys.modules:
        yield
        return
    refusal: Any = _Refusal()
    sys.meta_path.insert(0, refusal)
    try:
        yield
    finally:
        sys.meta_path.remove(refusal)
    for owner, names in EXTRAS.items():
        for name, library in names.items():
            is_missed = getattr(sys.modules.get(owner), name, True) is None
            if is_missed and importlib.util.find_spec(library.partition(".")[0]):
                setattr(sys.modules[owner], name, _Later(library))
    if "sklearn" not in sys.modules:
        _unload_wrappers()


def _unload_wrappers() -> None:
    """They derive from scikit-learn's classes, so they have to be made anew."""
    for name in [each for each in sys.modules.copy() if each.startswith(_WRAPPERS)]:
        del sys.modules[name]
    for public in {"keras.wrappers", "keras._tf_keras.keras.wrappers"} & set(sys.modules):
        names = vars(sys.modules[public])
        for name in [each for each in names if not each.startswith("_")]:
            del names[name]
        names["__getattr__"] = _Later(_WRAPPERS).__getattr__
