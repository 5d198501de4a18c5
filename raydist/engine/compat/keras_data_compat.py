"""Every private name and patch of the way in which Keras's `fit` reads its data."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters import array_slicing

from raydist.engine.compat.patching import patch
from raydist.engine.types import Dataset, Function, Nest

train_validation_split = array_slicing.train_validation_split


class EpochReader:
    """Keras's own iterator over epochs, so that all data gives the batches that it gives `fit`.

    Attributes:
        overran: Whether Keras would have asked for a batch after the last one of this epoch.
    """

    def __init__(self, **arguments: Any) -> None:
        self._epochs = TFEpochIterator(
            distribute_strategy=tf.distribute.get_strategy(), **arguments
        )
        self._ends: list[Function] = []
        patch(self._epochs.data_adapter, "on_epoch_end", self._ends.append)
        self.overran = False
        self.steps: int | None = self._epochs.num_batches
        self.dataset: Dataset = self._epochs._distributed_dataset
        self._skips = False

    def reset(self) -> None:
        self._epochs.reset()
        self.end()

    def begin(self) -> Iterator[Nest]:
        """Tells the data that an epoch begins. Its batches may be read in another thread."""
        self.overran = self._skips = False
        executions = self._epochs._enumerate_iterator()
        first = list(itertools.islice(executions, 1))
        return self._batches(itertools.chain(first, executions))

    def skip(self) -> None:
        """The batches that are left in this epoch are not read. Only its iterators are made."""
        self._skips = True

    def end(self) -> None:
        """Tells the data that its epoch has ended. Reading ahead must not do that."""
        while self._ends:
            self._ends.pop()()

    def _batches(self, executions: Iterator[tuple[int, int, Iterator[Nest]]]) -> Iterator[Nest]:
        with self._epochs.catch_stop_iteration():
            for first, last, iterator in executions:
                if self._skips and self._epochs.num_batches:
                    continue
                if self._skips:
                    return
                if (batch := next(iterator, None)) is None:
                    self.overran = True
                    raise StopIteration
                yield batch
                yield from itertools.islice(iterator, last - first)
