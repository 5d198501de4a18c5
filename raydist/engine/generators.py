"""The Python and NumPy random generators that users' code makes or holds."""

import collections
import contextlib
import gc
import random
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_KINDS = (random.Random, np.random.RandomState, np.random.BitGenerator)
_LIBRARIES = ("tensorflow", "keras", "numpy", "raydist")
# A search ends after this many objects, and passes over longer lists: those are data.
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 1000


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators, and gives the caller's states back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def seeded_entropy(seed: int) -> Iterator[None]:
    """`default_rng()` and `random.Random()` in this thread start from `seed`, not from the system."""
    for_python, for_numpy = random.Random(f"python {seed}"), random.Random(f"numpy {seed}")
    module: Any = np.random.bit_generator
    kind: Any = random.Random
    thread, randbits, reseed = threading.get_ident(), module.randbits, kind.seed

    def bits(count: int) -> Any:
        return for_numpy.getrandbits(count) if threading.get_ident() == thread else randbits(count)

    def seed_python(self: Any, a: Any = None, version: int = 2) -> None:
        is_ours = a is None and threading.get_ident() == thread
        reseed(self, for_python.getrandbits(128) if is_ours else a, version)

    module.randbits, kind.seed = bits, seed_python
    try:
        yield
    finally:
        module.randbits, kind.seed = randbits, reseed


def held_by(roots: Iterable[Any]) -> list[Any]:
    """The generators that these functions and objects can reach, but for the global ones."""
    queue, found = collections.deque(roots), []
    globally = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]
    seen = {id(each): each for each in globally}
    while queue and len(seen) < _MOST_OBJECTS:
        if id(value := queue.popleft()) not in seen:
            seen[id(value)] = value
            if not issubclass(type(value), _KINDS):
                queue.extend(_referents(value))
            elif not isinstance(value, random.SystemRandom):
                found.append(value)
    return found


def _referents(value: Any) -> list[Any]:
    if type(value) is types.FunctionType:
        is_users = not (value.__module__ or "").startswith(_LIBRARIES)
        names = _names_in(value.__code__) if is_users else []
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *used]
    if issubclass(type(value), type | types.ModuleType | types.FrameType):
        return []
    inside = gc.get_referents(value)
    return inside if len(inside) <= _MOST_ITEMS else []


def _names_in(code: types.CodeType) -> list[str]:
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def get_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(False) if hasattr(generator, "get_state") else generator.state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.state = state


def branch(generator: Any, key: int) -> None:
    """Moves a generator to a stream that depends on where it stands, and on `key`."""
    if isinstance(generator, random.Random):
        generator.seed(f"{generator.getrandbits(64)} {key}")
    elif isinstance(generator, np.random.RandomState):
        generator.seed([generator.randint(2**31), key])
    else:
        generator.state = type(generator)([generator.random_raw(), key]).state
