"""Decides what the cells of each CSV column mean: whole numbers, decimals, booleans or text.

Nothing is decided until every cell has been seen, so a late `0.5` or `1,5` misreads no early one.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import pyarrow as pa

from raydist.data import names, roles
from raydist.data.decode import Origin
from raydist.data.options import InputOptions
from raydist.data.schema import STRING
from raydist.data.source import KnownSchema, Mixed, cell_fix
from raydist.data.sources.cells import (
    BOOLEAN,
    COMMA,
    EMPTY,
    POINT,
    TEXT,
    WHOLE,
    Finding,
    is_number,
    type_of,
)
from raydist.data.sources.staged import Parsed, Settled

# Any type but text.
NUMBER = "number"
# Text if numbers would lose leading zeros.
AS_TYPED = "as typed"
Seen = Sequence[tuple[Origin, Finding]]


@dataclasses.dataclass(frozen=True)
class Expected:
    """The type that a column must have, and what asks for it. Only `types` asks for an exact one."""

    dtype: str
    why: str
    is_exact: bool = False


def expectations(
    input: InputOptions, stated: Mapping[str, str], known: KnownSchema, keep: Sequence[str]
) -> dict[str, Expected]:
    """What the user, the job and the options say of types, in that order of rank."""
    found = {
        name: Expected(AS_TYPED, "")
        for name in keep
        if roles.has_chosen(input) and name not in roles.named(input)
    }
    for name, value in (input.defaults or {}).items():
        dtype = STRING if isinstance(value, str | bytes) else NUMBER
        found[name] = Expected(dtype, "its default is a number")
    for target in () if input.transform else roles.targets(input):
        if target.weight:
            found[target.weight] = Expected(NUMBER, "weights are numbers")
        classes = target.classes or known.classes.get(target.output or "", ())
        if classes and target.label and not isinstance(classes[0], str):
            found[target.label[0]] = Expected(NUMBER, "the classes are numbers")
        # Under classes such as "cat", a column of numbers holds their indices.
        elif target.label and any(map(is_number, classes)):
            found[target.label[0]] = Expected(STRING, "")
    for name, own in known.types.items():
        if own:
            dtype = own if own == STRING else "float64" if "float" in own else NUMBER
            found[name] = Expected(dtype, "this job began with numbers there")
    for name, dtype in stated.items():
        found[name] = Expected(dtype, f"types says {dtype!r}", is_exact=True)
    return found


def settle(parsed: Sequence[Parsed], expected: Mapping[str, Expected]) -> Settled:
    """Each file may spell numbers its own way, but a column that is text in one is text in all."""
    by_file: dict[str, dict[str, list[tuple[Origin, Finding]]]] = {}
    by_name: dict[str, list[tuple[Origin, Finding]]] = {}
    delimiters = {}
    for each in parsed:
        delimiters[each.origin.where], findings = each.findings
        for name, finding in findings.items():
            by_file.setdefault(each.origin.where, {}).setdefault(name, []).append(
                (each.origin, finding)
            )
            by_name.setdefault(name, []).append((each.origin, finding))
    could_be = {
        path: {name: _common(seen) for name, seen in own.items()} for path, own in by_file.items()
    }
    codes = {
        name: code
        for name, seen in by_name.items()
        if (code := next((each.code for _, each in seen if each.code), ""))
    }
    # `types` may spell a name otherwise than the other options do.
    stated = [name for name, each in expected.items() if each.is_exact]
    respelled = {
        own: expected[name] for name, own in names.match(stated, list(by_name), "The Input").items()
    }
    expected = {**expected, **respelled}
    unsaid = by_name.keys() - expected.keys()
    texts = {
        name
        for name, each in expected.items()
        if each.dtype == STRING or (each.dtype == AS_TYPED and name in codes)
    }
    expected = {name: each for name, each in expected.items() if each.dtype != AS_TYPED}
    for path, own in could_be.items():
        for name, options in own.items():
            if name in expected and name not in texts:
                own[name] = _as_expected(name, options, by_file[path][name], expected[name])
            elif options == frozenset():
                texts.add(name)
    how = {
        path: {
            name: TEXT
            if name in texts
            else _meaning(name, own, by_file[path][name], delimiters[path])
            for name in own
        }
        for path, own in could_be.items()
    }
    types = {
        path: {name: _type(each, expected.get(name)) for name, each in own.items()}
        for path, own in how.items()
    }
    mixed = {name: _mixed(name, by_name[name]) for name in sorted(unsaid & texts)}
    return Settled(
        types,
        how,
        mixed={name: each for name, each in mixed.items() if each},
        codes={name: code for name, code in codes.items() if name in unsaid and name not in texts},
        guessed=frozenset(by_name) - {name for name, each in expected.items() if each.is_exact},
    )


def _common(seen: Seen) -> frozenset[str] | None:
    options = [finding.could_be for _, finding in seen if finding.could_be is not None]
    return frozenset.intersection(*options) if options else None


def _as_expected(
    name: str, options: frozenset[str] | None, seen: Seen, expected: Expected
) -> frozenset[str] | None:
    """What a column that must not be text could be."""
    if options is None:
        return None
    is_bool = expected.dtype == "bool"
    if expected.is_exact:
        options = options & {BOOLEAN, WHOLE} if is_bool else options - {BOOLEAN}
    if is_bool and options == {WHOLE} and not all(each.is_binary for _, each in seen):
        options = frozenset()
    if options:
        return options
    if is_bool:
        raise Origin(seen[0][0].where).error(
            name, f"{expected.why}, but its cells are not all true or false, nor all 0 or 1."
        )
    for origin, finding in seen:
        if finding.odd:
            row, cell = finding.odd
            raise origin.error(
                name, f"{cell!r:.60} is not a number, but {expected.why}. {cell_fix(name)}", row
            )
    if not any(finding.marked for _, finding in seen) and "float" in expected.dtype:
        return frozenset([POINT])
    raise Origin(seen[0][0].where).error(name, f"{expected.why}, but {_cause(seen)}.")


def _meaning(
    name: str, in_file: Mapping[str, frozenset[str] | None], seen: Seen, delimiter: str
) -> str:
    options = in_file[name]
    if options is None:
        return EMPTY
    if WHOLE in options or len(options) == 1:
        return WHOLE if WHOLE in options else next(iter(options))
    marked = [(origin, *finding.marked) for origin, finding in seen if finding.marked]
    if not marked:
        return POINT
    # Every cell is like 1.234 or 1,234. The file's other columns may show which mark is decimal.
    shown = {next(iter(each)) for each in in_file.values() if each and len(each) == 1} & {
        POINT,
        COMMA,
    }
    if len(shown) == 1:
        return shown.pop()
    origin, row, cell = marked[0]
    if ("," in cell) == (delimiter == ";"):
        return COMMA if "," in cell else POINT
    raise origin.error(
        name,
        f"{cell!r} could have a decimal mark or a thousands separator, and no other cell tells "
        "which. Give the decimal mark: Csv(path, decimal='.') or Csv(path, decimal=',').",
        row,
    )


def _type(meaning: str, expected: Expected | None) -> pa.DataType:
    if expected and expected.dtype not in (NUMBER, STRING):
        return pa.type_for_alias(expected.dtype)
    return type_of(meaning)


def _mixed(name: str, seen: Seen) -> Mixed | None:
    """Why a column that has numbers is text."""
    numbers, others = sum(each.numbers for _, each in seen), sum(each.others for _, each in seen)
    if not numbers:
        return None
    for origin, finding in seen:
        if finding.odd:
            row, cell = finding.odd
            return Mixed(name, origin, row, f"{cell!r:.60} is not a number", numbers, others)
    if not any(finding.marked for _, finding in seen):
        return None  # Ids beyond 64 bits stay exact only as text.
    return Mixed(name, seen[0][0], None, _cause(seen), numbers, others)


def _cause(seen: Seen) -> str:
    if any(finding.marked for _, finding in seen):
        return "its numbers mix decimal points and decimal commas"
    return "its numbers don't fit in 64 bits"
