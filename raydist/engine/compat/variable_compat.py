"""Keras variables whose whole value is not at hand, and the private names that those take."""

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
_KEEPER = "_raydist_keeper"


class Storage(Protocol):
    """What answers when Keras or a user's code reads or writes such a variable."""

    def whole(self) -> tf.Variable: ...

    def assign(self, value: Any) -> None: ...


@functools.cache
def _kept(kind: type) -> type:
    members = {
        "value": property(lambda variable: vars(variable)[_KEEPER].whole()),
        # A tape knows a variable by this.
        "handle": property(lambda variable: variable._value.handle),
        "_direct_assign": lambda variable, value: vars(variable)[_KEEPER].assign(value),
    }
    return type(kind.__name__, (kind,), members)


def storage_of(variable: Variable) -> Storage | None:
    found: Storage | None = getattr(variable, "__dict__", {}).get(_KEEPER)
    return found


def hand_over(
    variable: keras.Variable, keeper: Storage, shape: Sequence[int], stored: tf.Variable
) -> None:
    """From now on it has this `shape`, though it holds only what is `stored`."""
    if not storage_of(variable):
        kind: Any = type(variable)
        variable.__class__ = _kept(kind)
    put(variable, _KEEPER, keeper)
    variable._shape, variable._ndim, variable._value = tuple(shape), len(shape), stored


def take_back(variable: keras.Variable, stored: tf.Variable) -> None:
    """From now on it is an ordinary variable, of the shape that is `stored`."""
    if vars(variable).pop(_KEEPER, None):
        variable.__class__ = type(variable).__bases__[0]
    variable._shape, variable._ndim, variable._value = (
        tuple(stored.shape),
        len(stored.shape),
        stored,
    )


@contextmanager
def shown_as(variables: Sequence[keras.Variable], stored: Sequence[tf.Variable]) -> Iterator[None]:
    """`take_back` for a while."""
    before = [(type(variable), dict(vars(variable))) for variable in variables]
    for variable, each in zip(variables, stored, strict=True):
        take_back(variable, each)
    try:
        yield
    finally:
        for variable, (kind, attributes) in zip(variables, before, strict=True):
            variable.__class__ = kind
            vars(variable).update(attributes)


def stand_in(weight: Variable, stored: tf.Variable, *, constrained: bool) -> Variable:
    """A variable that an optimizer takes for `weight`, and which holds what is `stored`."""
    constraint = weight.constraint if constrained else None
    if not isinstance(weight, keras.Variable):
        stored._constraint = constraint
        return stored
    take_back(other := copy.copy(weight), stored)
    other.constraint = constraint
    return other


def like(variable: Variable, value: Tensor | tf.TensorShape, device: str) -> tf.Variable:
    """A plain variable that an optimizer knows as that one. Given only a shape, it takes no memory."""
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
    """Unlike those that a strategy makes, its copies may differ in shape."""
    with tf.init_scope():
        return distribute_utils.create_mirrored_variable(
            strategy,
            lambda **_: list(copies),
            distribute_utils.VARIABLE_CLASS_MAPPING,
            distribute_utils.VARIABLE_POLICY_MAPPING,
            name=copies[0].name,
        )


def patched_tables(add_weight: Callable[..., Any]) -> AbstractContextManager[None]:
    """`Embedding` has no hook on how its table is made. In `add_weight`, a variable is made at once."""

    def at_once(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        def eagerly(*args: Any, **kwargs: Any) -> Any:
            with keras_compat.no_stateless_scope(), tf.init_scope():
                return original(*args, **kwargs)

        return add_weight(original, eagerly, *args, **kwargs)

    return patched(keras.layers.Embedding, "add_weight", at_once, this_thread=True)
