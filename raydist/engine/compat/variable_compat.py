"""Lets a Keras variable keep its whole shape while a `Storage` decides where its values are."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import keras
import tensorflow as tf
from tensorflow.python.distribute import distribute_utils
from tensorflow.python.ops import resource_variable_ops

from raydist.engine.compat import keras_compat
from raydist.engine.compat.patching import patched, put
from raydist.engine.types import Function, Strategy, Tensor, Variable

watch = resource_variable_ops.variable_accessed
_STORAGE = "_raydist_storage"


class Storage(Protocol):
    """Serves the reads and writes of a variable whose whole value is not at hand."""

    def whole(self) -> tf.Variable: ...

    def assign(self, value: Any) -> None: ...


@functools.cache
def _with_storage(kind: type) -> type:
    """Returns a subclass of a variable's class that sends reads and writes to its storage."""
    members = {
        "value": property(lambda variable: vars(variable)[_STORAGE].whole()),
        # A gradient tape identifies a variable by its handle.
        "handle": property(lambda variable: variable._value.handle),
        "_direct_assign": lambda variable, value: vars(variable)[_STORAGE].assign(value),
    }
    return type(kind.__name__, (kind,), members)


def storage_of(variable: Variable) -> Storage | None:
    """Returns a variable's storage, or `None` for an ordinary variable."""
    found: Storage | None = getattr(variable, "__dict__", {}).get(_STORAGE)
    return found


def attach_storage(
    variable: keras.Variable, storage: Storage, shape: Sequence[int], stored: tf.Variable
) -> None:
    """Attaches a storage to a variable, which then reports `shape` and holds only `stored`."""
    if not storage_of(variable):
        kind: Any = type(variable)
        variable.__class__ = _with_storage(kind)
    put(variable, _STORAGE, storage)
    _set_value(variable, shape, stored)


def detach_storage(variable: keras.Variable, stored: tf.Variable) -> None:
    """Detaches a variable's storage, and makes it an ordinary variable that holds `stored`."""
    if vars(variable).pop(_STORAGE, None):
        variable.__class__ = type(variable).__bases__[0]
    _set_value(variable, stored.shape, stored)


def _set_value(variable: keras.Variable, shape: Sequence[int], stored: tf.Variable) -> None:
    variable._shape = tuple(shape)
    variable._ndim = len(shape)
    variable._value = stored


@contextmanager
def shown_as(variables: Sequence[keras.Variable], stored: Sequence[tf.Variable]) -> Iterator[None]:
    """Makes the variables ordinary ones that hold `stored`, until the block ends."""
    before = [(type(variable), dict(vars(variable))) for variable in variables]
    for variable, each in zip(variables, stored, strict=True):
        detach_storage(variable, each)
    try:
        yield
    finally:
        for variable, (kind, attributes) in zip(variables, before, strict=True):
            variable.__class__ = kind
            vars(variable).update(attributes)


def proxy(weight: Variable, stored: tf.Variable, *, constrained: bool) -> Variable:
    """Returns a variable that holds `stored`, and that an optimizer takes for `weight`."""
    constraint = weight.constraint if constrained else None
    if not isinstance(weight, keras.Variable):
        stored._constraint = constraint
        return stored
    other = copy.copy(weight)
    detach_storage(other, stored)
    other.constraint = constraint
    return other


def like(variable: Variable, value: Tensor | tf.TensorShape, device: str) -> tf.Variable:
    """Returns a plain variable that an optimizer identifies with `variable`.

    Given only a shape as its value, it takes no memory.
    """
    stored = keras_compat.stored(variable)
    assert stored is not None
    options = {"dtype": stored.dtype, "name": stored.name.rpartition(":")[0]}
    options |= {"trainable": stored.trainable}
    with tf.init_scope(), tf.device(device):
        if isinstance(value, tf.TensorShape):
            made = resource_variable_ops.UninitializedVariable(shape=value, **options)
        else:
            made = resource_variable_ops.ResourceVariable(value, **options)
    made._unique_id = stored._unique_id
    return made


def mirrored(strategy: Strategy, copies: Sequence[tf.Variable]) -> tf.Variable:
    """Returns a mirrored variable of these copies.

    Unlike a strategy's, they may differ in shape.
    """
    with tf.init_scope():
        return distribute_utils.create_mirrored_variable(
            strategy,
            lambda **_: list(copies),
            distribute_utils.VARIABLE_CLASS_MAPPING,
            distribute_utils.VARIABLE_POLICY_MAPPING,
            name=copies[0].name,
        )


def patched_tables(add_weight: Callable[..., Any]) -> AbstractContextManager[None]:
    """Wraps `Embedding.add_weight` in this thread, since Keras has no hook on how a table is made.

    The wrapper gets the original, a version of it that makes its variable at once, and the
    arguments.
    """

    def wrapper(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        def eagerly(*args: Any, **kwargs: Any) -> Any:
            with keras_compat.no_stateless_scope(), tf.init_scope():
                return original(*args, **kwargs)

        return add_weight(original, eagerly, *args, **kwargs)

    return patched(keras.layers.Embedding, "add_weight", wrapper, this_thread=True)
