"""One pass of evaluation."""

import time
from typing import Any

from raydist.checkpoint.state import Arrays
from raydist.data.feed import Feed
from raydist.data.stream import Stream
from raydist.driver import schedule
from raydist.driver.crew import Crew
from raydist.log import Waiting


def evaluate(
    crew: Crew, feed: Feed, *, weights: Arrays | None, step: int, steps: int | None = None
) -> dict[str, Any]:
    """Scores `weights`, or else the live ones, and leaves the workers as they were."""
    stream = Stream(feed, feed.start, crew.cut, end_epoch=1)
    pacer = schedule.Pacer(crew.build(feed, training=False).steps_per_run)
    last = min(stream.steps_left(1), steps or feed.epoch_rows)
    done, rows, loss_sum, waiting = 0, 0, 0.0, Waiting()
    crew.group.call("begin_evaluation", weights)
    while done < last:
        work = stream.take(schedule.run_length(done, pacer.steps, [last]))
        started = time.monotonic()
        report = crew.run(work, training=False, step=done, reset_metrics=done == 0)
        pacer.observe(len(work.sizes), time.monotonic() - started)
        done += len(work.sizes)
        rows += int(work.sizes.sum())
        loss_sum += float(report.losses @ work.sizes)
        waiting.tick(lambda: f"the evaluation, at batch {done} of {last}")  # noqa: B023
    crew.group.call("end_evaluation")
    return {"loss": loss_sum / rows, **report.metrics, "step": step, "rows": rows}
