"""One pass of evaluation."""

import time
from typing import Any

from raydist.checkpoint.state import State
from raydist.driver import schedule
from raydist.driver.crew import Crew
from raydist.driver.supply import Supply
from raydist.errors import ConfigError
from raydist.log import Waiting


def evaluate(
    crew: Crew, supply: Supply, *, state: State | None, step: int, steps: int | None = None
) -> dict[str, Any]:
    """Scores the weights of `state`, or else the live ones, and leaves the workers as they were."""
    if supply.is_endless and steps is None:
        raise ConfigError("The input_fn never ends, so say how many batches to score: steps=...")
    with supply.explaining():
        stream = supply.steps(supply.start, end_epoch=1)
        pacer = schedule.Pacer(crew.build(supply, training=False).steps_per_run)
        done, rows, loss_sum, waiting = 0, 0, 0.0, Waiting()
        crew.group.call("begin_evaluation", state and state.for_use())
        while stream.cursor.epoch == 0 and done != steps:
            work = stream.take(schedule.run_length(done, pacer.steps, [steps]))
            started = time.monotonic()
            report = crew.run(work, training=False, step=done, reset_metrics=done == 0)
            pacer.observe(len(work.sizes), time.monotonic() - started)
            stream.settle()
            done += len(work.sizes)
            rows += int(work.sizes.sum())
            loss_sum += float(report.losses @ work.sizes)
            waiting.tick(lambda: f"the evaluation, at batch {done}")  # noqa: B023
    crew.group.call("end_evaluation")
    return {"loss": loss_sum / rows, **report.metrics, "step": step, "rows": rows}
