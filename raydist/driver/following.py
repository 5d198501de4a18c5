"""Follows the checkpoints that another job writes."""

import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from raydist.checkpoint.shards import Damaged
from raydist.checkpoint.store import Saved, Store
from raydist.errors import CheckpointError
from raydist.util.log import Waiting, logger

T = TypeVar("T")

POLL_SECS = 1.0


def scores(store: Store, score: Callable[[Saved], T], timeout_secs: float | None) -> Iterator[T]:
    """Of each from the newest on, in order, as far as they are still there when their turn comes."""
    done = max(store.steps(), default=0) - 1
    has_yielded = False
    while True:
        waiting = Waiting(first_secs=5)
        deadline = time.monotonic() + (timeout_secs or math.inf)
        while not (later := [step for step in store.steps() if step > done]):
            if (
                has_yielded
                and (record := store.newest_record())
                and record.finished
                and record.step <= done
            ):
                return
            if time.monotonic() > deadline:
                logger.info("no new checkpoint came for %g s", timeout_secs)
                return
            waiting.tick(lambda: f"a new checkpoint in {store.model_dir}")
            time.sleep(POLL_SECS)
        done = later[0]
        try:
            saved = store.newest(done, checked=False)
        except CheckpointError as error:
            logger.warning("%s", error)
            continue
        if not saved or saved.record.is_only_epoch_start:
            continue
        try:
            scored = score(saved)
        except Damaged:
            if not store.suspect(saved.folder):
                raise
            done -= 1
            continue
        has_yielded = True
        yield scored
