"""Where TensorFlow's distributed variables would not keep their meaning across workers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from raydist.engine.comm import gradients
from raydist.engine.comm.replicas import Replicas, aggregation, backing, here, zero_unless
from raydist.engine.compat import tf_compat
from raydist.messages import Write

_ASSIGNS = ("assign", "assign_add", "assign_sub")
_SCATTERS = tuple(
    f"scatter_{each}" for each in ("add", "sub", "mul", "div", "min", "max", "update")
)


@functools.cache
def install() -> None:
    tf_compat.wrap_mirrored_writes(_write_in_replica)


def _write_in_replica(
    original: Callable[..., Any], variable: Any, update: Any, value: Any, **options: Any
) -> Any:
    """ONLY_FIRST_REPLICA is the job's first replica, and a replica with no rows has no say."""
    replicas: Replicas | None = getattr(here, "replicas", None)
    how = aggregation(variable)
    if (
        replicas is None
        or replicas.count == 1
        or how == "none"
        or (how == "mean" and not variable.dtype.is_floating)
    ):
        return original(variable, update, value, **options)
    counts = (
        replicas.first + replicas.index == 0
        if how == "only_first_replica"
        else getattr(here, "active", True)
    )
    if isinstance(value, tf.IndexedSlices):
        rows = tf.size(value.indices) * tf.cast(counts, tf.int32)
        values = tf.ensure_shape(
            tf.convert_to_tensor(value.values, variable.dtype)[:rows], [None, *variable.shape[1:]]
        )
        own = tf.IndexedSlices(values, tf.convert_to_tensor(value.indices)[:rows])
        (total,) = gradients.sum_over_replicas(replicas, [own])
        total = tf.IndexedSlices(_divided(replicas, total.values, how, counts), total.indices)
    else:
        wide = variable.dtype if variable.dtype.is_floating else tf.int64
        own = zero_unless(counts, tf.cast(tf.convert_to_tensor(value, variable.dtype), wide))
        total = tf.cast(_divided(replicas, replicas.sum(own), how, counts), variable.dtype)
    return update(replicas.copy(variable, replicas.index), total, **options)


def _divided(replicas: Replicas, total: Any, how: str, counts: Any) -> Any:
    if how != "mean":
        return total
    return total / (
        replicas.count if counts is True else replicas.sum(tf.cast(counts, total.dtype))
    )


@contextlib.contextmanager
def between_runs(
    replicas: Replicas, variables: Mapping[str, Any], totals: Mapping[str, Any]
) -> Iterator[list[Write]]:
    """Lets one worker alone read and write variables, and lists the writes for the others.

    Reading a replica-local variable would be a collective, so it gives its entry in `totals`.
    """
    keys = {id(backing(variable)): key for key, variable in variables.items()}
    totals, touched = dict(totals), set()
    writes: list[Write] = []

    def read(original: Any, variable: Any) -> Any:
        return (
            tf.constant(totals[keys[id(variable)]]) if id(variable) in keys else original(variable)
        )

    def write_local(original: Any, variable: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if id(variable) not in keys:
            return original(variable, value, *args, **kwargs)
        key, method = keys[id(variable)], original.__name__
        value = np.asarray(value, variable.dtype.as_numpy_dtype)
        if method == "assign":
            replicas.set_total(variable, value)
            totals[key] = value
        else:
            original(variable, value, read_value=False)
            totals[key] = totals[key] + (value if method == "assign_add" else -value)
        writes.append(Write(key, method, value))
        return variable

    def write_mirrored(original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
        touched.add(keys.get(id(variable)))
        return original(variable, *args, **kwargs)

    with (
        _wrapped(tf_compat.ON_READ, tf_compat.ON_READ_READERS, read),
        _wrapped(tf_compat.ON_READ, _ASSIGNS, write_local),
        _wrapped(tf_compat.MIRRORED, _ASSIGNS + _SCATTERS, write_mirrored),
    ):
        yield writes
    for key in filter(touched.__contains__, variables):
        writes.append(Write(key, "assign", replicas.read([variables[key]])[0].numpy()))


def repeat(replicas: Replicas, variable: Any, write: Write) -> None:
    if write.method == "assign":
        replicas.set_total(variable, write.value)
    else:
        for index in range(replicas.local):
            getattr(replicas.copy(variable, index), write.method)(write.value)


@contextlib.contextmanager
def _wrapped(kind: type, names: tuple[str, ...], wrapper: Callable[..., Any]) -> Iterator[None]:
    own = {name: vars(kind).get(name) for name in names}
    for name in names:
        setattr(
            kind,
            name,
            functools.partialmethod(
                lambda self, original, *a, **k: wrapper(original, self, *a, **k),
                getattr(kind, name),
            ),
        )
    try:
        yield
    finally:
        for name, method in own.items():
            setattr(kind, name, method) if method else delattr(kind, name)
