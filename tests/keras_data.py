"""A user's module that has generators of its own, and a name that begins like a library's."""

import numpy as np

RNG = np.random.default_rng(0)


def order(rows):
    return RNG.permutation(rows)


class Splitter:
    rng = np.random.default_rng(1)

    def order(self, rows):
        return self.rng.permutation(rows)
