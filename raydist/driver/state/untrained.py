"""Gives a job that has no checkpoint the weights of its warm start, to use them with no step taken.

Nothing here writes to the `model_dir`.
"""

import dataclasses

from raydist.checkpoint.record import Record
from raydist.checkpoint.store import Saved, Store
from raydist.config import Recovery, WarmStart
from raydist.data.options import InputOptions
from raydist.data.schema import Shard
from raydist.data.tasks import Handle
from raydist.driver import evaluation
from raydist.driver.executor import Executor
from raydist.driver.inputs import loaders
from raydist.driver.state import restore, warm_start
from raydist.errors import ModelError
from raydist.messages import HookCall, Metrics, ModelInfo


def saved(
    executor: Executor, store: Store, start: WarmStart, input: InputOptions | None = None
) -> Saved:
    """Builds the model in this process, and returns its warm start as a checkpoint of step 0.

    `input` has the rows that are to be predicted. A model that declares no inputs is built on them.
    """
    from raydist.engine.state.untrained import UntrainedModel

    source = warm_start.open_source(start)
    model = UntrainedModel(executor.factory, source.record, source.element)
    record = _record_after(source.record if model.takes_source else Record())
    if not model.is_built:
        if input is None:
            raise ModelError(
                "The model has no variables until it has seen rows, so the warm start can't be "
                "loaded. Give it a keras.Input, or call it once in model_fn."
            )
        model.build_on(_first_rows(executor, input, record))
    record = dataclasses.replace(record, inputs=model.inputs)
    if input is None and not model.takes_source:
        record = dataclasses.replace(record, features=model.named_inputs())
    values = warm_start.matched(start, model.targets(), source.weights)
    return Saved(store.filesystem, store.model_dir, record, model.state_with(values))


def evaluate(
    executor: Executor, start: WarmStart, input: InputOptions, steps: int | None
) -> Metrics:
    """Has the workers load the warm start as they would for training, and scores it."""
    source = warm_start.open_source(start)
    record = _record_after(source.record)
    if input.classes:
        record = dataclasses.replace(record, classes={})
    executor.forget_model()
    try:
        with loaders.opened(executor, input, record, lambda _: None, training=False):
            call = HookCall(None, "init_fn", 0, 0, {}, tuple(executor.group.workers))
            restore.begin(executor, start, source.weights, call)
        executor.mark_in_step()
        # The weights are scored as they are, since no optimizer has averaged them.
        options = evaluation.EvaluationOptions(steps, restores=False)
        return evaluation.evaluate(executor, input, record, None, options)
    finally:
        executor.forget_model()


def _record_after(source: Record) -> Record:
    """Returns a fresh job's record, with what the source's job knew of its rows."""
    return dataclasses.replace(
        restore.first_record(),
        inputs=source.inputs,
        features=source.features,
        preparation=source.preparation,
        columns=source.columns,
        classes=source.classes,
        reads_verbatim=source.reads_verbatim,
    )


class _ExampleTaker(Executor):
    """Opens an input in this process, and keeps its first rows in place of building a model."""

    example: Shard

    def build(self, example: Handle, record: Record, *, training: bool) -> ModelInfo:
        self.example = example.get()
        return ModelInfo(None, inputs=None, features=())

    def log_once(self, text: str, level: int = 0) -> None:
        """Logs nothing, since the input is opened again."""


def _first_rows(executor: Executor, input: InputOptions, record: Record) -> Shard:
    taker = _ExampleTaker(executor.factory, None, executor.params, Recovery())
    try:
        with loaders.opened(taker, input, record, lambda _: None, training=False):
            return taker.example
    finally:
        taker.close()
