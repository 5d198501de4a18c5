"""Records what a hook on one worker writes to variables, so that the others can load the same."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.checkpoint.state import ReplicaValues, StateUpdate
from raydist.engine.comm import copies
from raydist.engine.compat import tf_compat
from raydist.engine.types import Array, Function, Tensor, Variable


@contextlib.contextmanager
def recording_writes(
    variables: Mapping[str, Variable],
    local: Mapping[str, ReplicaValues],
    rank: int,
    written: StateUpdate,
) -> Iterator[None]:
    """Lets one worker use variables with no collective, and adds their new values to `written`.

    Reading a replica-local variable would be a collective, so such reads are answered from `local`,
    which has all replicas' copies.
    """
    keys = {id(copies.backing(variable)): key for key, variable in variables.items()}
    local = dict(local)
    totals = {key: each.total() for key, each in local.items()}
    touched = set()

    def read_local(original: Function, variable: Variable) -> Tensor:
        key = keys.get(id(variable))
        return original(variable) if key is None else tf.constant(totals[key])

    def write_local(
        original: Function, variable: Variable, value: Array, *args: Any, **kwargs: Any
    ) -> Variable:
        if id(variable) not in keys:
            return original(variable, value, *args, **kwargs)
        key = keys[id(variable)]
        value = np.asarray(value, variable.dtype.as_numpy_dtype)
        before = local[key]
        if original.__name__ == "assign":
            copies.assign_total(variable, value, rank)
            local[key] = dataclasses.replace(before, values=np.stack([value] * len(before.values)))
            written[key] = totals[key] = value
        else:
            # TensorFlow adds to each replica's copy, and refuses to if their total is a sum.
            original(variable, value, read_value=False)
            change = value if original.__name__ == "assign_add" else -value
            totals[key] = totals[key] + change
            written[key] = local[key] = dataclasses.replace(before, values=before.values + change)
        return variable

    def write_mirrored(original: Function, variable: Variable, *args: Any, **kwargs: Any) -> object:
        touched.add(keys.get(id(variable)))
        return original(variable, *args, **kwargs)

    with tf_compat.patched_variable_access(read_local, write_local, write_mirrored):
        yield
    for key, variable in variables.items():
        if key in touched:
            written[key] = tf_compat.to_host(copies.of(variable, 0))
