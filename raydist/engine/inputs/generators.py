"""Finds the random generators that users' code holds, and saves, restores and reseeds them."""

import collections
import contextlib
import copy
import gc
import random
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from raydist.engine.compat import random_compat
from raydist.recipe.code import is_users

Generator = Any
"""A generator of Python's or NumPy's, or the state variable of one of TensorFlow's or Keras's."""

_KINDS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_LIBRARIES = ("tensorflow", "keras", "numpy", "raydist")
# A search ends after this many objects, and skips longer containers, which are data.
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 1000


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators, and restores their states afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def reachable_from(roots: Iterable[object]) -> list[Generator]:
    """Returns the generators that these functions and objects can reach, except global ones."""
    queue: collections.deque[Any] = collections.deque(roots)
    found = []
    seen = {id(generator): generator for generator in random_compat.global_generators()}
    while queue and len(seen) < _MOST_OBJECTS:
        value = queue.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            if issubclass(type(value), keras.random.SeedGenerator):
                found.append(value.state.value)
            elif issubclass(type(value), tf.random.Generator):
                found.append(value.state)
            elif not issubclass(type(value), _KINDS):
                queue.extend(_referents(value))
            elif not isinstance(value, random.SystemRandom):
                found.append(value)
    return found


def _referents(value: Any) -> list[object]:
    """Returns the objects that the search visits next from `value`."""
    if type(value) is types.FunctionType:
        return _used_by(value)
    if issubclass(type(value), type):
        is_open = is_users(sys.modules.get(value.__module__))
        return [*vars(value).values(), *value.__bases__] if is_open else []
    if issubclass(type(value), types.ModuleType | types.FrameType):
        return []
    inside = gc.get_referents(value)
    return inside if len(inside) <= _MOST_ITEMS else []


def _used_by(function: types.FunctionType) -> list[Any]:
    """Returns a function's defaults, its closure, and the globals and module members it names."""
    package = (function.__module__ or "").partition(".")[0]
    names = [] if package in _LIBRARIES else names_in(function.__code__)
    cells = [value for cell in function.__closure__ or () for value in gc.get_referents(cell)]
    used = [*cells, *(function.__globals__.get(name, sys.modules.get(name)) for name in names)]
    entered = set()
    for value in used:
        if type(value) is types.ModuleType and value not in entered:
            entered.add(value)
            if is_users(value) or value.__name__.partition(".")[0] == package:
                used += [vars(value)[name] for name in names if name in vars(value)]
    return [function.__defaults__, function.__kwdefaults__, *used]


def names_in(code: types.CodeType) -> list[str]:
    """Returns the global and attribute names that a code object uses, nested functions included."""
    inner = [const for const in code.co_consts if isinstance(const, types.CodeType)]
    return [*code.co_names, *(name for const in inner for name in names_in(const))]


def get_state(generator: Generator) -> object:
    if isinstance(generator, tf.Variable):
        return generator.numpy()
    # NumPy's includes the count of generators spawned, which is changed in place.
    return copy.deepcopy(generator.__getstate__())


def set_state(generator: Generator, state: object) -> None:
    if isinstance(generator, tf.Variable):
        generator.assign(state)
    else:
        generator.__setstate__(copy.deepcopy(state))


def reseed(generator: Generator, key: int) -> None:
    """Reseeds a generator from its current state and `key`."""
    if isinstance(generator, tf.Variable):
        # The state's other elements hold the user's seed, by which two layers may be meant to agree.
        generator[1].assign(key)
    elif isinstance(generator, random.Random):
        generator.seed(f"{generator.getrandbits(64)} {key}")
    elif isinstance(generator, np.random.RandomState):
        generator.seed([generator.randint(2**31), key])
    else:
        set_state(generator, get_state(type(generator)([generator.random_raw(), key])))
