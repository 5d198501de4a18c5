"""Data that is read in the driver, as Keras reads it, and dealt to the workers.

It can't be read again from the middle, so its batches are kept back to the last snapshot.
"""

import dataclasses
import functools
import uuid
from collections.abc import Callable
from concurrent import futures
from typing import TYPE_CHECKING

from raydist.data.iterator import RunInput
from raydist.data.order import Cursor, Order
from raydist.data.sharding import Topology
from raydist.data.tasks import Handle, Tasks
from raydist.errors import InputError
from raydist.log import Waiting
from raydist.recipe.phases import Fingerprint
from raydist.worker.worker import ExampleRows

if TYPE_CHECKING:
    from raydist.engine.inputs.keras_data import Block, KerasData

# When the batches that are kept for a failure are this large, a snapshot takes their place.
KEPT_BYTES = 512 << 20
KEPT_VALIDATION_BYTES = 64 << 20
# Workers wait for an epoch's first block, so that is short. Later ones grow to about a run.
FIRST_SECS, MOST_SECS = 0.01, 0.5


@dataclasses.dataclass(eq=False)
class _Held:
    """A block, its place, and each worker's share of it for one topology."""

    epoch: int
    first: int
    block: "Block"
    key: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    dealt: tuple[Topology, list[Handle]] | None = None

    @property
    def stop(self) -> int:
        return self.first + len(self.block.rows)


class Feed:
    """The source of an input that `fit` makes. A position counts batches.

    Attributes:
        pass_of: For validation data: which pass over it comes after so many epochs of training.
        checksums: Of each epoch's first batch.
        overran: Whether Keras would have asked for a batch after the epoch that was last finished.
    """

    def __init__(self, data: "KerasData", pass_of: Callable[[int], int] | None = None) -> None:
        self._data, self.pass_of, self.steps = data, pass_of, data.steps
        self._thread = futures.ThreadPoolExecutor(1, "raydist-feed")
        self._held: list[_Held] = []
        self._ahead: futures.Future[_Held] | None = None
        self._epoch, self._read, self._seconds, self._is_read = -1, 0, FIRST_SECS, True
        self._dealer: tuple[Topology, Tasks] | None = None
        self._first: Block | None = None
        self._in_use: _Held | None = None
        self.checksums: dict[int, int] = {}
        self.overran = False

    @property
    def has_short_batch(self) -> bool:
        return self._data.has_short_batch

    def describe(self) -> None:
        """Notes the data's settings, before callbacks can change a value that its code names."""
        self._settings = self._data.settings()

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        return dataclasses.replace(self._data.fingerprint(), settings=self._settings)

    def begin(self, epoch: int) -> None:
        """Tells the data that this epoch begins, unless it knows. Those before are passed over."""
        waiting = Waiting()
        while self._epoch < epoch:
            self.end(self._epoch)
            self._epoch, self._read, self._seconds = self._epoch + 1, 0, FIRST_SECS
            self._data.begin()
            self._is_read = False
            waiting.tick(lambda: f"the data to reach epoch {epoch + 1}")

    def end(self, epoch: int) -> None:
        if epoch == self._epoch >= 0:
            self._collect()
            if not self._is_read:
                self._data.skip()
            self._is_read = True
            self._data.end()

    def first_block(self) -> "Block":
        self._first = self._first or self.block(max(self._epoch, 0), 0).block.head()
        return self._first

    def block(self, epoch: int, position: int) -> _Held:
        """The one that has this batch."""
        if self._ahead and self._ahead.done():
            self._collect()
        for held in self._held:
            if held.epoch == epoch and held.first <= position < held.stop:
                return held
        if (epoch, position) < (self._epoch, self._read):
            # Only validation data is let go of too early. It is scored in a new pass.
            self._collect()
            self._held, self._epoch, self._is_read = [], epoch - 1, True
        self.begin(epoch)
        while not self._is_read:
            self._read_ahead()
            self._collect()
            if position < self._read:
                return self._held[-1]
            self._held.pop()
        raise InputError(
            f"The data has no batch {position + 1} in its pass {epoch + 1}. If it has run out, have it "
            "repeat, or leave out steps_per_epoch or validation_steps. If it is not the data that "
            "the job began with, use a new model_dir."
        )

    def following(self, held: _Held) -> _Held | None:
        """If it is ready. Otherwise it is read meanwhile."""
        if held is not self._held[-1]:
            return self._held[self._held.index(held) + 1]
        self._read_ahead()
        return None

    def deal_to(self, topology: Topology, tasks: Tasks) -> None:
        self._dealer = topology, tasks

    def shares(self, held: _Held) -> list[Handle]:
        assert self._dealer
        topology, tasks = self._dealer
        if held.dealt is None or held.dealt[0] != topology:
            held.dealt = topology, list(map(tasks.put, held.block.deal(topology)))
        return held.dealt[1]

    def note_use(self, held: _Held) -> None:
        """The shares of the block before it leave Ray's store. A failure would deal them again."""
        if self._in_use and self._in_use is not held:
            self._in_use.dealt = None
        self._in_use = held

    def release(self, cursor: Cursor | None) -> bool:
        """Lets go of what lies before the cursor. Returns whether too much is left."""
        place = (cursor.epoch, cursor.position) if cursor else (0, 0)
        self._held = [held for held in self._held if (held.epoch, held.stop) > place]
        return self._size() > KEPT_BYTES

    def trim(self) -> None:
        while len(self._held) > 2 and self._size() > KEPT_VALIDATION_BYTES:
            del self._held[0]

    def close(self) -> None:
        """Nothing reads the caller's data afterwards."""
        self._thread.shutdown(cancel_futures=True)

    def _size(self) -> int:
        return sum(held.block.size for held in self._held)

    def _read_ahead(self) -> None:
        if self._ahead is None and not self._is_read:
            self._ahead = self._thread.submit(self._pull, self._epoch, self._read, self._seconds)
            self._seconds = min(4 * self._seconds, MOST_SECS)

    def _pull(self, epoch: int, first: int, seconds: float) -> _Held:
        held = _Held(epoch, first, self._data.pull(seconds))
        if held.stop > first:
            if first == 0:
                self.checksums[epoch] = held.block.checksum()
            if self._dealer:
                self.shares(held)
        return held

    def _collect(self) -> None:
        if self._ahead is None:
            return
        waiting = Waiting()
        while not futures.wait([self._ahead], 0.25).done:
            waiting.tick(lambda: "the data's next batches")
        held, self._ahead = self._ahead.result(), None
        self._held.append(held)
        self._read, self._is_read = held.stop, held.block.is_last


class FeedLoader:
    """The `Loader` of a `Feed`, and its `BatchIterator`.

    Args:
        saved: The job's place in its training data.
    """

    is_endless = counts_rows = False

    def __init__(
        self,
        feed: Feed,
        saved: Cursor | None,
        topology: Topology,
        tasks: Tasks,
        warn: Callable[[str], None],
    ) -> None:
        self._feed, self._warn = feed, warn
        self.origin: object = feed
        self.classes: dict[str, list[object]] = {}
        self.columns: dict[str, str | None] = {}
        self.start = Cursor(Order(0, False, 0, 1, 1), 1)
        feed.deal_to(topology, tasks)
        if feed.pass_of:
            epochs = saved.epoch - (not saved.position) if saved else 0
            self.start = dataclasses.replace(self.start, epoch=feed.pass_of(epochs))
            feed.begin(self.start.epoch)
        elif saved:
            # Another first batch doesn't begin the epoch again: augmented data always has one.
            self.start = dataclasses.replace(self.start, fingerprint=saved.fingerprint)
        self.example: ExampleRows = feed.first_block().example()

    def iterate(self, cursor: Cursor, end_epoch: int | None) -> "FeedLoader":
        self.set_state(cursor)
        return self

    def report(self, used: object) -> tuple[str | None, list[str]]:
        return None, []

    def watch(self, stored: Fingerprint | None) -> Fingerprint | None:
        return stored and self._feed.fingerprint

    def fingerprint(self) -> Fingerprint:
        return self._feed.fingerprint

    def release(self, cursor: Cursor | None) -> bool:
        return self._feed.release(cursor)

    def get_state(self) -> Cursor:
        return self._cursor

    def set_state(self, cursor: Cursor) -> None:
        self._cursor, self._sent = cursor, set[str]()
        if cursor.position:
            self._feed.block(cursor.epoch, cursor.position)
            if self._feed.checksums[cursor.epoch] != cursor.fingerprint:
                self._warn(
                    f"the data gives other batches than before, so the rest of epoch {cursor.epoch + 1} "
                    "is not the rows that it had left. If it is shuffled, call "
                    "keras.utils.set_random_seed at the top of the program"
                )

    def steps_left(self, end_epoch: int) -> int | None:
        steps, cursor = self._feed.steps, self._cursor
        return steps and max((end_epoch - cursor.epoch) * steps - cursor.position, 0)

    def take(self, most_steps: int) -> RunInput:
        feed, cursor = self._feed, self._cursor
        held = feed.block(cursor.epoch, cursor.position)
        offset = cursor.position - held.first
        sizes = held.block.rows[offset : offset + most_steps]
        blocks = [each for each in (held, feed.following(held)) if each]
        shares = {
            each.key: None if each.key in self._sent else feed.shares(each) for each in blocks
        }
        self._sent, position = set(shares), cursor.position + len(sizes)
        feed.note_use(held)
        if position == held.stop and held.block.is_last:
            self._cursor = dataclasses.replace(cursor, epoch=cursor.epoch + 1, position=0)
            feed.overran = held.block.overran
        else:
            checksum = feed.checksums[cursor.epoch]
            self._cursor = dataclasses.replace(cursor, position=position, fingerprint=checksum)
        if feed.pass_of:
            feed.trim()
            if self._cursor.position == 0:
                feed.end(cursor.epoch)
        return RunInput(
            offset,
            sizes,
            lambda rank: {key: each and each[rank] for key, each in shares.items()},
            int(feed.first_block().rows[0]),
        )
