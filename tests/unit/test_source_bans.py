"""Private names and patches stay in the compat modules, and some tricks are in no module."""

import ast
import re
from pathlib import Path

import pytest

import raydist

PACKAGE = Path(raydist.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
COMPAT = ("engine/compat/", "runtime/ray_compat.py", "runtime/ray_data_compat.py")
PRIVATE_MODULE = re.compile(
    r"(keras\.src|tensorflow\.(python|core)|ray\.experimental|ray\.core)\b|.*\._[a-z]"
)
# What is banned: its pattern, and where it may be all the same.
BANS = {
    "mocks": (r"\bunittest\b|\bimport mock\b", ()),
    # Only the stack tells who calls `fit`, such as a model's own `fit` or a callback, and whether
    # it is Keras or a user's step that asks for the replica context.
    "frame inspection": (
        r"currentframe|_getframe|inspect\.stack|\.f_back|\.f_globals",
        ("fitting/callers.py", "engine/compat/trace_compat.py"),
    ),
    # Only a worker's process defers imports.
    "edits to sys.modules": (
        r"del sys\.modules|sys\.modules\[.*\] = |sys\.modules\.(pop|update|setdefault|clear)",
        ("engine/compat/lazy_imports.py",),
    ),
    "import hooks": (
        r"sys\.(meta_path|path_hooks)|__import__",
        ("engine/compat/lazy_imports.py", "serialization/modules.py"),
    ),
    "patches": (
        r"compat(\.| import )patching|(?<![\w.])(set|del)attr\(|vars\(.*\)\[.*\] = |"
        r"^\s*(tf|keras|np|ray|random)\.[\w.]+ = ",
        # Two give a worker's copy of the user's own objects the driver's values. The last has to
        # patch Keras without loading it.
        (
            *COMPAT,
            "serialization/places.py",
            "serialization/pickling.py",
            "fitting/routing/patches.py",
        ),
    ),
    "TensorFlow's internals": (r"__internal__", COMPAT),
}


@pytest.mark.parametrize("ban", BANS)
def test_the_source_has_no(ban):
    pattern, allowed = BANS[ban]
    found = [name for name, source in SOURCES.items() if re.search(pattern, source, re.M)]
    assert not [name for name in found if not name.startswith(allowed)]


def private_names(source):
    """Private modules that are imported, and private attributes of anything but `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE_MODULE.match, (prefix + alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            yield from [] if ast.unparse(node.value) in ("self", "super()") else [node.attr]


def test_private_names_stay_in_the_compat_modules():
    # `sys._current_frames` is documented. It gives a stalled worker's stack.
    allowed = {"_current_frames"}
    for name, source in SOURCES.items():
        if not name.startswith(COMPAT):
            assert set(private_names(source)) <= allowed, name
