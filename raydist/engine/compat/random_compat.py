"""Holds every private name and patch of Python's and NumPy's random generators."""

import contextlib
import random
from collections.abc import Callable, Iterator

import numpy as np

from raydist.engine.compat.patching import patched


def global_generators() -> list[object]:
    """Returns the generators behind `random.random()` and `np.random.random()`."""
    return [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]


@contextlib.contextmanager
def seeded_entropy(seed: int) -> Iterator[None]:
    """Makes an unseeded `default_rng()` or `random.Random()` in this thread derive from `seed`."""
    for_python = random.Random(f"python {seed}")
    for_numpy = random.Random(f"numpy {seed}")

    def bits(_: object, count: int) -> int:
        return for_numpy.getrandbits(count)

    def reseed(
        original: Callable[..., None], generator: random.Random, a: object = None, version: int = 2
    ) -> None:
        original(generator, for_python.getrandbits(128) if a is None else a, version)

    with (
        patched(np.random.bit_generator, "randbits", bits, this_thread=True),
        patched(random.Random, "seed", reseed, this_thread=True),
    ):
        yield
