"""Finds the variable that a hook names in `context.get` or `context.set`, and checks its value."""

from collections.abc import Mapping

import numpy as np

from raydist.errors import ConfigError
from raydist.messages import Array, NamedVariable
from raydist.util import checks

Named = Mapping[str, NamedVariable | None]


def find(named: Named, name: str) -> NamedVariable:
    """Returns the variable of that name. It refuses an unknown name, and a rate with a schedule."""
    if name not in named:
        known = list(named)
        raise ConfigError(
            f"There is no variable {name!r}, only {checks.listed(known)}.{checks.suggest(name, known)}"
        )
    variable = named[name]
    if variable is None:
        raise ConfigError(
            f"{name} follows a schedule, so it can't be set. Give the optimizer a number."
        )
    return variable


def checked(named: Named, name: str, value: object) -> tuple[str, Array]:
    """Returns the variable's key, and `value` in its dtype. It refuses a value that doesn't fit."""
    variable = find(named, name)
    array = np.asarray(value)
    # NumPy gives bfloat16 the kind "V".
    is_float = variable.dtype.kind in "fV"
    fits = array.dtype.kind in "biuf" and array.shape == variable.shape
    if not (fits and (is_float or (array == array.astype(variable.dtype)).all())):
        raise ConfigError(
            f"{name} is {variable.dtype.name} {variable.shape}, so it can't be set to {value!r:.80}."
        )
    return variable.key, array.astype(variable.dtype)
