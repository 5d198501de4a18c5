"""Gives each replica its rows of the noise that one process would draw for the whole batch.

TensorFlow's stateless generators are counters, so a replica can skip to its own part.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from raydist.engine.compat import tf_compat
from raydist.engine.types import Function, Tensor

_current = threading.local()


@dataclasses.dataclass(frozen=True)
class Part:
    """Where a micro-batch lies in the global batch.

    Attributes:
        rows: A number if the graph's shapes have it, and else a tensor.
        notes: Filled in with what the user should be warned of.
    """

    first_row: Tensor
    rows: int | Tensor
    notes: set[str]


def patched() -> AbstractContextManager[None]:
    """Around all replicas' code. Each then says what it is `drawing`."""
    return tf_compat.patched_draws(_counted, _other, _stateful)


@contextlib.contextmanager
def drawing(part: Part | None) -> Iterator[None]:
    """With `None` the noise is constant, so that no row's result depends on its place."""
    _current.part, _current.is_constant = part, part is None
    try:
        yield
    finally:
        _current.part, _current.is_constant = None, False


def _counted(original: Function, shape: Tensor, **options: Any) -> Tensor:
    part: Part | None = getattr(_current, "part", None)
    if part is None or not _has_rows(shape, part):
        return _stateful(original, shape, **options)
    size = tf.reduce_prod(tf.cast(shape, tf.int64))
    offset = size // tf.cast(part.rows, tf.int64) * tf.cast(part.first_row, tf.int64)
    # Each count gives 128 bits, and a value takes 32 of them at least.
    each = 16 // max(tf.as_dtype(options.get("dtype") or options["minval"].dtype).size, 4)
    counter = tf.bitcast(options["counter"], tf.int64)
    counter += tf.one_hot(0, tf.size(counter), dtype=tf.int64) * (offset // each)
    drawn = original([size + each], **options | {"counter": tf.bitcast(counter, tf.uint64)})
    return tf.reshape(tf.slice(drawn, [offset % each], [size]), shape)


def _has_rows(shape: Tensor, part: Part) -> bool:
    """A draw of any other shape is the same on all replicas."""
    static = tf_compat.static_shape_from(tf.convert_to_tensor(shape))
    if static.rank is None:
        return True
    return bool(static.rank) and static[0] in (None, part.rows if type(part.rows) is int else None)


def _other(original: Function, *args: Any, seed: Tensor = None, **options: Any) -> Tensor:
    """These take a varying amount from the generator, so no part can be skipped."""
    if seed is None:
        return original(*args, **options)
    part: Part | None = getattr(_current, "part", None)
    if part and ("shape" not in options or _has_rows(options["shape"], part)):
        kind = original.__name__.removeprefix("stateless_").removeprefix("random_")
        part.notes.add(
            f"the result depends on how batches are cut: each part draws its own {kind} noise"
        )
        seed = tf.convert_to_tensor(seed)
        seed = tf.bitwise.bitwise_xor(seed, tf.cast([part.first_row, 0], seed.dtype))
    return original(*args, seed=seed, **options)


def _stateful(original: Function, shape: Tensor, *args: Any, **options: Any) -> Tensor:
    drawn = original(shape, *args, **options)
    if not getattr(_current, "is_constant", False):
        return drawn
    if drawn.dtype.is_integer:
        return tf.zeros_like(drawn) + (args[0] if args else options["minval"])
    return tf.fill(tf.shape(drawn), tf.constant(0.95, drawn.dtype))
