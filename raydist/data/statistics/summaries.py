"""Defines what is known about some rows, in forms that can be merged with those of other rows."""

import dataclasses
from typing import Protocol, Self

import numpy as np
import pyarrow as pa

from raydist.data.columns import Array


class Mergeable(Protocol):
    """Summarizes some rows."""

    def merged(self, other: Self) -> Self:
        """Returns the summary of both these rows and the other's."""


@dataclasses.dataclass(frozen=True)
class MeanAndVariance:
    """Holds the mean of `count` values, and the sum of their squared distances from it."""

    count: int
    mean: Array
    squares: Array

    @classmethod
    def of(cls, values: Array, keep: tuple[int, ...]) -> Self:
        """Summarizes the values over all axes but those in `keep`, which count from the end."""
        axes = tuple(axis for axis in range(-values.ndim, 0) if axis not in keep)
        count = int(np.prod([values.shape[axis] for axis in axes]))
        distances = values.astype(np.float64)
        mean = distances.sum(axes, keepdims=True) / max(count, 1)
        distances -= mean
        squares = np.square(distances, out=distances).sum(axes)
        return cls(count, mean.squeeze(axes), squares)

    @property
    def variance(self) -> Array:
        return self.squares / self.count

    def merged(self, other: Self) -> Self:
        count = self.count + other.count
        share = other.count / max(count, 1)
        gap = other.mean - self.mean
        squares = self.squares + other.squares + gap**2 * self.count * share
        return type(self)(count, self.mean + gap * share, squares)


@dataclasses.dataclass(frozen=True)
class TokenCounts:
    """Holds distinct tokens, with how often each occurs.

    Attributes:
        in_rows: For each token, the number of rows that have it, or zeros if that is not needed.
        rows: The number of all rows, with those that have no token.
    """

    tokens: pa.Array
    counts: Array
    in_rows: Array
    rows: int

    @classmethod
    def of(cls, tokens: pa.Array, indices: Array, row_ids: Array | None, rows: int) -> Self:
        """Counts occurrences, each of which has an index into the distinct `tokens` and a row."""
        size = len(tokens)
        in_rows = np.zeros(size, np.int64)
        if row_ids is not None and size:
            pairs = np.sort(row_ids.astype(np.int64) * size + indices)
            distinct = pairs[np.diff(pairs, prepend=-1) != 0]
            in_rows = np.bincount(distinct % size, minlength=size)
        return cls(tokens, np.bincount(indices, minlength=size), in_rows, rows)

    def merged(self, other: Self) -> Self:
        encoded = pa.concat_arrays([self.tokens, other.tokens]).dictionary_encode()
        ours, theirs = np.split(encoded.indices.to_numpy(), [len(self.tokens)])
        sums = np.zeros((2, len(encoded.dictionary)), np.int64)
        sums[:, ours] = self.counts, self.in_rows
        sums[:, theirs] += np.stack([other.counts, other.in_rows])
        return type(self)(encoded.dictionary, sums[0], sums[1], self.rows + other.rows)

    def most_frequent(self, count: int) -> Self:
        """Keeps the `count` most frequent tokens, and all that tie with the last of them."""
        if count >= len(self.tokens):
            return self
        least = np.partition(self.counts, -count)[-count]
        kept = np.flatnonzero(self.counts >= least)
        return type(self)(self.tokens.take(kept), self.counts[kept], self.in_rows[kept], self.rows)


@dataclasses.dataclass(frozen=True)
class Quantiles:
    """Stands for `count` values by at most `size` of them, sorted and evenly spaced in rank.

    Making or merging one moves a rank by at most `1 / size` of the count.
    """

    values: Array
    count: int
    size: int

    @classmethod
    def of(cls, values: Array, size: int) -> Self:
        ordered = np.sort(values, axis=None)
        count = len(ordered)
        if count > size:
            ordered = ordered[_ranks(count, size).astype(np.int64)]
        return cls(ordered, count, size)

    def merged(self, other: Self) -> Self:
        values = np.concatenate([self.values, other.values])
        order = np.argsort(values, kind="stable")
        count = self.count + other.count
        if count > self.size:
            weights = np.concatenate([self.weights(), other.weights()])
            order = order[np.searchsorted(np.cumsum(weights[order]), _ranks(count, self.size))]
        return type(self)(values[order], count, self.size)

    def weights(self) -> Array:
        """Returns how many values each of the kept ones stands for."""
        return np.full(len(self.values), self.count / max(len(self.values), 1))


def _ranks(count: int, size: int) -> Array:
    """Returns the rank in the middle of each of `size` equal stretches of `count` values."""
    return (np.arange(size) + 0.5) * (count / size)
