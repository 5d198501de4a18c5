"""Captures the environment variables and the command line that a user's code reads."""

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
_known_names = set(os.environ)
# By the name of each variable that was set here: which process sent it, and what it was before.
_replaced: dict[str, tuple[str, str | None]] = {}


def is_per_process(name: str) -> bool:
    """Returns whether a variable describes its own process or machine, and so is never sent."""
    return bool(_PER_PROCESS.fullmatch(name))


def secrets() -> dict[str, str]:
    """Returns the credentials in the environment that are long enough to recognize in other values."""
    return _secrets_among(tuple(os.environ.items()))


@functools.lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables
        if len(value) >= _SHORTEST_SECRET and is_secret(name, value)
    }


def holds_secret(name: str, text: str) -> bool:
    """Returns whether a string looks like a credential, or contains one from the environment."""
    return is_secret(name, text) or any(each in text for each in secrets().values())


def lacking(names: list[str], reader: str) -> ConfigError:
    """Returns the error for credentials that `reader` needs and this worker's environment lacks."""
    return ConfigError(
        f"{reader} needs the environment variable {checks.listed(names)}, which this worker lacks. "
        "It looks like a credential, so raydist doesn't send it. Set it on each node before `ray "
        f"start`, or call ray.init(runtime_env={{'env_vars': {{{names[0]!r}: ...}}}}) first."
    )


@dataclasses.dataclass(frozen=True)
class Environment:
    """Holds the part of a process's environment that some code can read.

    Attributes:
        variables: The variables' values, with `None` for one that was deleted.
        withheld: The names of the credentials that the code or its modules mention. They are not
            sent.
        needed: The names of the withheld credentials that the code itself reads.
        argv: The command line with its credentials masked, if the code may parse it.
        masked: The options in `argv` that were masked, and that the code reads.
    """

    variables: dict[str, str | None]
    withheld: list[str]
    needed: list[str]
    argv: list[str] | None
    masked: list[str]

    def apply(self, sender: str, what: str) -> None:
        """Sets the variables and `sys.argv` in this process. Raises if a credential is lacking."""
        if missing := [name for name in self.needed if name not in os.environ]:
            raise lacking(missing, what)
        if self.masked:
            raise ConfigError(
                f"{what} reads the option {checks.listed(self.masked)} from the command line. It "
                "looks like a credential, so raydist doesn't send it. Read it from an environment "
                "variable that each node has, or pass it in params."
            )
        # Ray reuses one process for several drivers, such as the trials of Tune.
        for name in [name for name, (by, _) in _replaced.items() if by != sender]:
            _set(name, _replaced.pop(name)[1])
        for name, value in self.variables.items():
            _replaced.setdefault(name, (sender, os.environ.get(name)))
            _set(name, value)
        if self.argv is not None:
            sys.argv[:] = self.argv


def capture(words: Set[str], at_import: Set[str], pickled: bytes) -> Environment:
    """Returns the part of this process's environment that some code can read.

    Args:
        words: The names and strings in the code.
        at_import: The names and strings in the modules that are imported for it.
        pickled: The code with its arguments, where a variable's name may be too.
    """
    current = dict(os.environ)
    every = words | at_import
    _known_names.update(current)
    names = _known_names & every
    if _READERS & every:
        names |= _computed_names(every) | _named_in_pickle(pickled)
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


def _computed_names(words: Set[str]) -> set[str]:
    """Returns the variables that code may mean by `"APP_" + name`, `name.upper()` or `"$DATA/x"`."""
    prefixes = tuple(word for word in words if len(word) > 2 and word.endswith("_"))
    expanded = {name for word in words if "$" in word for name in re.findall(r"\$\{?(\w+)", word)}
    return {
        name
        for name in _known_names
        if name.startswith(prefixes)
        or name in expanded
        or ("upper" in words and name.lower() in words)
    }


def _named_in_pickle(pickled: bytes) -> set[str]:
    """Returns the variables whose names are strings in a pickle.

    A large pickle is data, and is not searched.
    """
    if len(pickled) > _MOST_SEARCHED_BYTES:
        return set()
    encoded = {name: os.fsencode(name)[:255] for name in _known_names}
    as_text = pickle.SHORT_BINUNICODE
    return {
        name for name, each in encoded.items() if as_text + bytes([len(each)]) + each in pickled
    }


def _command_line() -> tuple[list[str], list[str]]:
    """Returns `sys.argv` with its credentials masked, and the options that had them."""
    argv = []
    masked = []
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
    """Returns the attribute under which argparse stores an option."""
    return option.lstrip("-").replace("-", "_")


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
