"""Runs a script in this process as `python script.py` would, for `raydist run`."""

import builtins
import functools
import importlib.machinery
import os
import signal
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from raydist.fitting import callers
from raydist.fitting.routing.distribute import ROUTING_MODULES


def run(script: str, source: bytes, arguments: Sequence[str]) -> None:
    """Runs the script's source as `__main__`. An exception is left to end the process."""
    path = os.path.join(os.getcwd(), script)
    sys.argv[:] = [script, *arguments]
    # `runpy` would take the module away at the script's last line, before threads and exit handlers.
    names = vars(sys.modules["__main__"])
    names.clear()
    names.update(
        vars(types.ModuleType("__main__")),
        __annotations__={},
        __builtins__=builtins,
        __cached__=None,
        __file__=path,
        __loader__=importlib.machinery.SourceFileLoader("__main__", path),
    )
    try:
        exec(compile(source, path, "exec", dont_inherit=True), names)
    except SystemExit:
        raise
    except KeyboardInterrupt as error:
        # With Ray loaded, Python would exit with 1.
        _report(sys.excepthook, path, type(error), error, error.__traceback__)
        raise SystemExit(128 + signal.SIGINT) from None
    except BaseException:
        sys.excepthook = functools.partial(_report, sys.excepthook, path)
        raise


def search_beside(script: str, paths: Sequence[str]) -> None:
    """Sets `sys.path` to what Python gives the script, given the `paths` that it gave the command.

    Any that a library has added since go last.
    """
    added = [each for each in sys.path if each not in paths]
    if not sys.flags.safe_path:
        paths = [os.path.dirname(os.path.realpath(script)), *paths[1:]]
    sys.path[:] = [*paths, *added]


def _report(
    hook: Callable[..., Any],
    path: str,
    kind: type[BaseException],
    error: BaseException,
    entry: types.TracebackType | None,
) -> None:
    """Calls the exception hook with a traceback that lacks the command's own frames."""
    kept: list[types.TracebackType] = []
    while entry:
        has_begun = kept or entry.tb_frame.f_code.co_filename == path
        if has_begun and callers.module_of(entry.tb_frame) not in ROUTING_MODULES:
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        entry = types.TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    hook(kind, error.with_traceback(entry), entry)
