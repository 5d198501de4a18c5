"""Evaluation: one pass over an input, with a checkpoint's weights or with the live ones."""

from collections.abc import Callable

from raydist.checkpoint.record import Record
from raydist.checkpoint.state import State
from raydist.data.options import InputOptions
from raydist.driver import loaders, schedule
from raydist.driver.executor import Executor
from raydist.driver.runner import Runner
from raydist.driver.times import Times
from raydist.driver.train_state import TrainState
from raydist.errors import ConfigError
from raydist.log import Waiting
from raydist.messages import HookCall, Metrics
from raydist.worker.worker import Worker


def evaluate_live(
    executor: Executor,
    input: InputOptions,
    state: TrainState,
    steps: int | None,
    check: Callable[[], None],
) -> Metrics:
    """During training, which goes on as if nothing had happened."""
    with executor.stepping("evaluate"), state.times.spending("evaluation"):
        return evaluate(executor, input, state.record, None, steps, check)


def evaluate(
    executor: Executor,
    input: InputOptions,
    record: Record,
    weights: State | None,
    steps: int | None,
    check: Callable[[], None] = lambda: None,
) -> Metrics:
    """Leaves the workers as they were. `check` is called between runs, and may raise."""
    while True:
        with loaders.opened(
            executor, input, record, training=False, may_release=weights is not None
        ) as loader:
            if loader.is_endless and steps is None:
                raise ConfigError(
                    "The input_fn never ends, so say how many batches to score: steps=..."
                )
            batches = loader.iterate(loader.start, end_epoch=1)
            loaders.build_model(executor, loader, training=False)
            group = executor.group
            group.call(Worker.begin_evaluation, weights and weights.for_use())
            executor.set_up(HookCall(None, "", record.step, record.epoch, {}, tuple(group.workers)))
            runner, waiting = Runner(executor, batches, Times(), training=False), Waiting()
            done = rows = 0
            sums: dict[str, float] = {}
            while batches.get_state().epoch == 0 and done != steps:
                check()
                run = runner.run(done, [steps])
                done, rows = done + len(run.sizes), rows + int(run.sizes.sum())
                sums = schedule.add_up(sums, run.result.values, run.sizes)
                waiting.tick(lambda: f"the evaluation, at batch {done}")  # noqa: B023
            group.call(Worker.end_evaluation)
            means = {name: total / rows for name, total in sums.items()}
            return {**means, **run.result.metrics, "step": record.step, "rows": rows}
