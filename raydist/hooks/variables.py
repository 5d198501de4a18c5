"""Finds the variable that a hook names in `context.get` or `context.set`, and checks its value."""

from collections.abc import Mapping

import numpy as np

from raydist.errors import ConfigError
from raydist.messages import Array, NamedVariable
from raydist.util import checks

Named = Mapping[str, NamedVariable | None]


def find(named: Named, name: str) -> NamedVariable:
    """Returns the variable of that name. A learning rate that follows a schedule has none."""
    if name not in named:
        known = list(named)
        raise ConfigError(
            f"There is no variable {name!r}, only {checks.listed(known)}.{checks.suggest(name, known)}"
        )
    if (variable := named[name]) is None:
        raise ConfigError(
            f"{name} follows a schedule, so it can't be set. Give the optimizer a number."
        )
    return variable


def checked(named: Named, name: str, value: object) -> tuple[str, Array]:
    """Returns the variable's key and `value` in its type, unless the variable can't hold that."""
    variable = find(named, name)
    array = np.asarray(value)
    # NumPy files bfloat16 under "V".
    is_float = variable.dtype.kind in "fV"
    fits = array.dtype.kind in "biuf" and array.shape == variable.shape
    if not (fits and (is_float or (array == array.astype(variable.dtype)).all())):
        raise ConfigError(
            f"{name} is {variable.dtype.name} {variable.shape}, so it can't be set to {value!r:.80}."
        )
    return variable.key, array.astype(variable.dtype)
