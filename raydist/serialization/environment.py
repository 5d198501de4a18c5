"""The environment variables and the command line that users' code reads."""

import dataclasses
import functools
import os
import pickle
import re
import sys
from collections.abc import Set

from raydist.errors import ConfigError
from raydist.util import checks
from raydist.util.redact import MASK, is_secret

_PER_PROCESS = re.compile(
    r"(RAY|RAYDIST|TPU|SLURM|KUBERNETES|OMP|MKL|LD|DYLD|CONDA|XDG|SSH|MALLOC)_\w*|PYTHON\w*"
    r"|\w+_VISIBLE_(DEVICES|CHIPS|CORES)|TF_(CONFIG|NUM_\w+|PLUGGABLE_\w+)|KERAS_BACKEND|VIRTUAL_ENV"
    r"|PATH|HOME|USER|LOGNAME|HOSTNAME|SHELL|PWD|OLDPWD|TMPDIR|DISPLAY"
    r"|(?i:(https?|all|no)_proxy)"
)
_READERS = {"environ", "getenv", "expandvars"}
_PARSERS = {"argv", "parse_args", "parse_known_args", "parse_intermixed_args"}
# A shorter value may well be part of a text by chance.
_SHORTEST_SECRET = 8
_MOST_SEARCHED_BYTES = 1 << 18

# The variables that this process has had. A Ray that it started may still have them.
_had = set(os.environ)
# By the name of each variable that was set here: which process sent it, and what it was before.
_replaced: dict[str, tuple[str, str | None]] = {}


def is_per_process(name: str) -> bool:
    return bool(_PER_PROCESS.fullmatch(name))


def secrets() -> dict[str, str]:
    """The credentials in this process's environment that can be recognized in other values."""
    return _secrets_among(tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables
        if len(value) >= _SHORTEST_SECRET and is_secret(name, value)
    }


def holds_secret(name: str, text: str) -> bool:
    """Whether a text looks like a credential, or has one of the environment's in it."""
    return is_secret(name, text) or any(each in text for each in secrets().values())


def lacking(names: list[str], reader: str) -> ConfigError:
    return ConfigError(
        f"{reader} needs the environment variable {checks.listed(names)}, which this worker lacks. "
        "It looks like a credential, so raydist doesn't send it. Set it on each node before `ray "
        f"start`, or call ray.init(runtime_env={{'env_vars': {{{names[0]!r}: ...}}}}) first."
    )


@dataclasses.dataclass(frozen=True)
class Environment:
    """The part of a process's environment that some code can read.

    Attributes:
        variables: Their values, with `None` for one that was deleted.
        withheld: The names of the credentials that the code or its modules mention.
        needed: The names of those that the code itself reads.
        argv: The command line with its credentials masked, if the code may parse it.
        masked: The options in it that were masked, and that the code reads.
    """

    variables: dict[str, str | None]
    withheld: list[str]
    needed: list[str]
    argv: list[str] | None
    masked: list[str]

    def apply(self, sender: str, what: str) -> None:
        if missing := [name for name in self.needed if name not in os.environ]:
            raise lacking(missing, what)
        if self.masked:
            raise ConfigError(
                f"{what} reads the option {checks.listed(self.masked)} from the command line. It "
                "looks like a credential, so raydist doesn't send it. Read it from an environment "
                "variable that each node has, or pass it in params."
            )
        # Ray lends one process to several drivers, such as the trials of Tune.
        for name in [name for name, (by, _) in _replaced.items() if by != sender]:
            _set(name, _replaced.pop(name)[1])
        for name, value in self.variables.items():
            _replaced.setdefault(name, (sender, os.environ.get(name)))
            _set(name, value)
        if self.argv is not None:
            sys.argv[:] = self.argv


def capture(words: Set[str], at_import: Set[str], pickled: bytes) -> Environment:
    """What some code reads of this process's environment.

    Args:
        words: The names and texts in the code.
        at_import: Those in the modules that are imported for it.
        pickled: The code with its arguments, where a variable's name may be too.
    """
    current = dict(os.environ)
    every = words | at_import
    _had.update(current)
    names = _had & every
    if _READERS & every:
        names |= _computed(every) | _given(pickled)
    names = {name for name in names if not is_per_process(name)} - {"_"}
    withheld = {name for name in names if is_secret(name, current.get(name, ""))}
    argv, masked = _command_line() if _PARSERS & every else (None, [])
    return Environment(
        {name: current.get(name) for name in sorted(names - withheld)},
        sorted(withheld),
        sorted(withheld & words) if _READERS & words else [],
        argv,
        [each for each in masked if _PARSERS & words and _attribute(each) in words],
    )


def _computed(words: Set[str]) -> set[str]:
    """The variables that code may mean by `"APP_" + name`, `name.upper()` or `"$DATA/train"`."""
    prefixes = tuple(word for word in words if len(word) > 2 and word.endswith("_"))
    expanded = {name for word in words if "$" in word for name in re.findall(r"\$\{?(\w+)", word)}
    return {
        name
        for name in _had
        if name.startswith(prefixes)
        or name in expanded
        or ("upper" in words and name.lower() in words)
    }


def _given(pickled: bytes) -> set[str]:
    """The variables whose names are texts in a pickle. A large one is data, and is not searched."""
    if len(pickled) > _MOST_SEARCHED_BYTES:
        return set()
    encoded = {name: os.fsencode(name)[:255] for name in _had}
    as_text = pickle.SHORT_BINUNICODE
    return {
        name for name, each in encoded.items() if as_text + bytes([len(each)]) + each in pickled
    }


def _command_line() -> tuple[list[str], list[str]]:
    """`sys.argv` without its credentials, and the options that had them."""
    argv, masked = [], []
    for before, argument in zip(["", *sys.argv], sys.argv, strict=False):
        option, equals, value = argument.partition("=")
        if not (equals and re.fullmatch(r"[\w.-]+", option)):
            follows = before.startswith("-") and "=" not in before and not argument.startswith("-")
            option = before if follows else ""
            equals = ""
            value = argument
        if holds_secret(_attribute(option), value):
            masked.append(option)
            argument = f"{option}={MASK}" if equals else MASK
        argv.append(argument)
    return argv, masked


def _attribute(option: str) -> str:
    return option.lstrip("-").replace("-", "_")


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
