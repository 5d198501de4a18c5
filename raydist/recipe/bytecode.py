"""Reads what a function does from its bytecode, which has no comments and no line numbers."""

import dataclasses
import dis
import functools
import sys
import types
import zlib
from collections.abc import Sequence

PYTHON = "Python {}.{}".format(*sys.version_info)

_IGNORED_OPS = ("NOP", "EXTENDED_ARG")
_MUTATORS = (
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "setdefault",
    "pop",
    "clear",
)
_LOADS = ("LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF")


@dataclasses.dataclass
class Uses:
    """Holds the names that some code uses. A name that it writes to is state, and not a setting.

    Attributes:
        names: The attributes, variables and keys that the code may read.
        globals: The names that are globals of its module.
        searched: The containers that it indexes with a key that is not constant, or iterates over.
        written_on_self: The attributes of `self` that it assigns or mutates.
        written_attributes: The attributes of other objects that it assigns or mutates.
        written_variables: The globals, and the variables of an enclosing function, that it assigns
            or mutates.
    """

    names: set[str] = dataclasses.field(default_factory=set)
    globals: set[str] = dataclasses.field(default_factory=set)
    searched: set[str] = dataclasses.field(default_factory=set)
    written_on_self: set[str] = dataclasses.field(default_factory=set)
    written_attributes: set[str] = dataclasses.field(default_factory=set)
    written_variables: set[str] = dataclasses.field(default_factory=set)

    def update(self, other: "Uses") -> None:
        """Adds all names of `other`."""
        for name, found in vars(self).items():
            found |= vars(other)[name]

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))


@functools.lru_cache(maxsize=4096)
def read(code: types.CodeType) -> tuple[int, Uses]:
    """Returns a checksum of a function's instructions, and the names that they use."""
    steps = [each for each in dis.get_instructions(code) if each.opname not in _IGNORED_OPS]
    numbers = {each.offset: at for at, each in enumerate(steps)}
    program = list[object]()
    uses = Uses({*code.co_names, *code.co_freevars})
    is_method = code.co_qualname.rpartition(".")[0].rpartition(".")[2] not in ("", "<locals>")
    own = code.co_varnames[0] if is_method and code.co_argcount else "self"
    for at, step in enumerate(steps):
        value = code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
        if isinstance(value, types.CodeType):
            value, inner = read(value)
            uses.update(inner)
        elif step.opcode in dis.haslocal or step.opcode in dis.hasfree:
            value = step.arg  # So that a variable may be renamed.
        elif step.opcode in dis.hasjrel:
            value = numbers.get(step.argval)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif isinstance(value, str):
            uses.names.add(value)
        program.append((step.opname, value))
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            uses.written_variables.add(step.argval)
        _note_use(uses, step, steps[at + 1 : at + 3], is_of_self=steps[at - 1].argval == own)
    return zlib.crc32(ascii(program).encode()), uses


def _note_use(
    uses: Uses, step: dis.Instruction, after: Sequence[dis.Instruction], *, is_of_self: bool
) -> None:
    """Adds to `uses` what one instruction does with its name, given the two that come `after` it."""
    name = step.argval
    is_load = step.opname in _LOADS and len(after) == 2
    if step.opname == "LOAD_GLOBAL":
        uses.globals.add(name)
    if is_load and _searches(*after):
        uses.searched.add(name)
    if step.opname in ("STORE_ATTR", "STORE_GLOBAL") or (is_load and _mutates(*after)):
        if not step.opname.endswith("_ATTR"):
            uses.written_variables.add(name)
        elif is_of_self:
            uses.written_on_self.add(name)
        else:
            uses.written_attributes.add(name)


def _mutates(first: dis.Instruction, second: dis.Instruction) -> bool:
    """Recognizes what follows a name in `name.append(...)`, `name[key] = ...` or `name[key] += ...`."""
    is_indexed = first.opname.startswith(("LOAD_CONST", "LOAD_FAST", "LOAD_SMALL"))
    return _calls(first, _MUTATORS) or (is_indexed and second.opname in ("STORE_SUBSCR", "COPY"))


def _searches(first: dis.Instruction, second: dis.Instruction) -> bool:
    """Recognizes what follows a name in `name[variable]`, `name.items()` or `for key in name`."""
    is_variable = first.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    is_indexed = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
    is_whole = first.opname == "GET_ITER" or _calls(first, ("items", "values", "keys"))
    is_asked = _calls(first, ("get",)) and second.opname != "LOAD_CONST"
    return (is_variable and is_indexed) or is_whole or is_asked


def _calls(step: dis.Instruction, methods: Sequence[str]) -> bool:
    return step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in methods
