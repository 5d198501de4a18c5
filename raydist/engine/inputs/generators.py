"""The random generators that users' code makes or holds."""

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
"""Python's or NumPy's, or the variable that has the state of TensorFlow's or Keras's."""

_KINDS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_LIBRARIES = ("tensorflow", "keras", "numpy", "raydist")
# A search ends after this many objects, and passes over longer lists: those are data.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 1000


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators, and gives the caller's states back."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def held_by(roots: Iterable[object]) -> list[Generator]:
    """The generators that these functions and objects can reach, but for the global ones."""
    queue: collections.deque[Any] = collections.deque(roots)
    found = []
    seen = {id(generator): generator for generator in random_compat.global_generators()}
    while queue and len(seen) < _MOST_OBJECTS:
        if id(value := queue.popleft()) not in seen:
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
    """What it closes over, and what it names among its globals and in the user's modules."""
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


def branch(generator: Generator, key: int) -> None:
    """Moves a generator to a stream that depends on where it stands, and on `key`."""
    if isinstance(generator, tf.Variable):
        # The other words hold the user's seed, by which two layers may be meant to agree.
        generator[1].assign(key)
    elif isinstance(generator, random.Random):
        generator.seed(f"{generator.getrandbits(64)} {key}")
    elif isinstance(generator, np.random.RandomState):
        generator.seed([generator.randint(2**31), key])
    else:
        set_state(generator, get_state(type(generator)([generator.random_raw(), key])))
