"""Reads from compiled code which names, strings and modules it mentions."""

import dataclasses
import dis
import functools
import importlib.util
import re
import types
from collections.abc import Iterator

from raydist.serialization import environment

_FILLING_METHODS = ("add", "append", "extend", "insert", "setdefault", "update")
_OF_THIS_PROCESS = re.compile(
    r"getpid|gethostname|cpu_count|sched_getaffinity|mk[ds]temp|\w*Temporary\w+"
    r"|list_\w+_devices|get_gpu_ids|get_runtime_context|get_node_ip_address"
)


@dataclasses.dataclass
class Mentions:
    """Holds the names, strings and modules that some code mentions.

    Attributes:
        globals: The global names that the code reads.
        names: The attributes that it reads, and the names that it imports.
        texts: Its string constants.
        imports: The modules that it may import, with leading dots where they are relative.
        written: The globals and attributes that it assigns, other than in `__init__`.
        filled: The globals and attributes that it puts items into.
    """

    globals: set[str] = dataclasses.field(default_factory=set)
    names: set[str] = dataclasses.field(default_factory=set)
    texts: set[str] = dataclasses.field(default_factory=set)
    imports: set[str] = dataclasses.field(default_factory=set)
    written: set[str] = dataclasses.field(default_factory=set)
    filled: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: "Mentions") -> None:
        """Adds all that `other` mentions."""
        for name, own in vars(self).items():
            own |= vars(other)[name]

    def imported(self, package: str | None) -> set[str]:
        """Returns the absolute names of the imported modules, for code in `package`."""
        depth = package.count(".") + 1 if package else 0
        valid = (name for name in self.imports if len(name) - len(name.lstrip(".")) <= depth)
        return {importlib.util.resolve_name(name, package) for name in valid}


@functools.lru_cache(maxsize=4096)
def within(code: types.CodeType) -> Mentions:
    """Returns what a function or a module mentions, with the functions that are defined in it."""
    found = Mentions()
    found.add(directly_in(code))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found.add(within(constant))
    return found


@functools.lru_cache(maxsize=4096)
def directly_in(code: types.CodeType) -> Mentions:
    """Returns what a function or a module mentions, without the functions that are defined in it."""
    found = Mentions()
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    # The names in `cache[key] = value` start where the assignment to the item does.
    items = {_start(step) for step in steps if step.opname == "STORE_SUBSCR"}
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.globals.add(step.argval)
        elif step.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            found.written.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            found.imports.update(_imports(step.argval, steps[at - 2].argval, steps[at - 1].argval))
        elif step.opcode in dis.hasname and step.opname != "STORE_NAME":
            found.names.add(step.argval)
        elif step.opcode in dis.hasconst:
            found.texts.update(_texts(step.argval))
        is_filled = at + 1 < len(steps) and steps[at + 1].argval in _FILLING_METHODS
        if step.opcode in dis.hasname and (is_filled or _start(step) in items):
            found.filled.add(step.argval)
    if code.co_name == "__init__":
        found.written.clear()
    return found


@functools.lru_cache(maxsize=1024)
def compiled(source: str) -> types.CodeType:
    """Compiles a module's source. Source that an edit has made invalid counts as empty."""
    try:
        return compile(source, "<module>", "exec", dont_inherit=True, optimize=2)
    except SyntaxError:
        return compiled("")


@functools.lru_cache(maxsize=1024)
def per_process(module: types.CodeType) -> frozenset[str]:
    """Returns the globals that a module computes from its process or machine, such as a CPU count."""
    found: set[str] = set()
    depends = False
    for step in dis.get_instructions(module):
        if step.opname == "STORE_NAME" and depends:
            found.add(step.argval)
        if step.opname in ("STORE_NAME", "POP_TOP"):
            depends = False
        elif step.opname.startswith("LOAD") and isinstance(word := step.argval, str):
            is_variable = step.opcode in dis.hasconst and environment.is_per_process(word)
            # Paths from these folders are matched by their values, which shows a change too.
            is_variable &= word not in ("HOME", "PWD")
            depends |= is_variable or word in found or bool(_OF_THIS_PROCESS.fullmatch(word))
    return frozenset(found)


def _start(step: dis.Instruction) -> object:
    """Returns the line and the column at which an instruction's expression begins."""
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _imports(name: str, level: int, members: tuple[str, ...] | None) -> Iterator[str]:
    """Yields each module that an import may load: the parents, the module, and its named members."""
    parts = name.split(".") if name else []
    for count in range(0 if level else 1, len(parts) + 1):
        yield "." * level + ".".join(parts[:count])
    yield from ("." * level + ".".join([*parts, member]) for member in members or ())


def _texts(constant: object) -> Iterator[str]:
    """Yields the strings in a constant, at any depth."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | frozenset):
        for each in constant:
            yield from _texts(each)
