"""Implements `raydist.fit`, which is Keras's `fit` on any number of workers."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from raydist.config import Checkpoints, Config, Recovery
from raydist.driver.evaluation import Validation
from raydist.errors import ConfigError
from raydist.fitting import data, earlier_calls, entry, overrides
from raydist.fitting.job import FitArguments, FitJob
from raydist.fitting.overrides import OwnValidation
from raydist.hooks.base import Hook, checked_hooks
from raydist.hooks.callbacks import KerasCallbacks
from raydist.input import Input
from raydist.util import checks

if TYPE_CHECKING:
    from ray.train import ScalingConfig


@entry.keras_call
def fit(
    model: Any,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: str | int = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: Any = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | list[int] = 1,
    *,
    model_dir: str | os.PathLike[str] | None = None,
    scaling: "ScalingConfig | None" = None,
    config: Config = Config(),
    checkpoints: Checkpoints = Checkpoints(),
    recovery: Recovery = Recovery(),
    hooks: Iterable[Hook] = (),
) -> Any:
    """Runs `model.fit(x, y, ...)` on workers, leaves `model` trained, and returns the `History`.

    The arguments up to `validation_freq` are Keras's. `x` and `validation_data` may also be an
    `Input`. If the model overrides `fit`, that method gets these arguments, and each call of
    Keras's `fit` that it makes runs on workers.

    Args:
        model_dir: The folder for checkpoints. With one, a script that is run again resumes where it
            stopped.
        scaling: Ray Train's `ScalingConfig`. With `None`, training runs in this process.
        config: How steps are computed.
        checkpoints: When to save, and what to keep.
        recovery: What happens when a worker dies or stalls.
        hooks: Hooks that are called in this process between runs, after the callbacks.
    """
    from raydist.engine import live
    from raydist.engine.callbacks import protocol
    from raydist.engine.inputs import keras_data

    live.check(model)
    if isinstance(x, Input) and "shuffle" in overrides.passed_to_fit():
        x = data.with_shuffle(x, shuffle)
    epochs = live.capped_epochs(checks.whole("epochs", epochs, least=0))
    initial_epoch = checks.whole("initial_epoch", initial_epoch, least=0)
    hooks = checked_hooks("hooks", hooks)
    checks.instance("config", config, Config, "raydist.Config")
    if model_dir is None and checkpoints != Checkpoints():
        raise ConfigError("checkpoints needs a place for them. Give model_dir=...")
    if validation_split and validation_data is None:
        if isinstance(x, Input):
            raise ConfigError(
                "validation_split can't cut an Input. Give validation_data=Input(...)."
            )
        arrays, validation_data = keras_data.split_validation(
            (x, y, sample_weight), validation_split
        )
        x, y, sample_weight = arrays
    config = dataclasses.replace(config, nonfinite=config.nonfinite or "continue")

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(earlier_calls.next_folder(model_dir))
        job = FitJob(model, folder, scaling, config, checkpoints, recovery)
        stack.callback(job.close)
        # A Ray Dataset may need the CPUs that workers would take.
        if not isinstance(x, Input):
            job.start_workers()
        input = data.as_input(
            x,
            y=y,
            sample_weight=sample_weight,
            batch_size=batch_size,
            steps_per_epoch=steps_per_epoch,
            shuffle=shuffle,
            class_weight=class_weight,
        )
        job.check(input)
        validation: Validation | None = None
        valid = None
        if validation_data is not None:
            job.note_arguments(validation_freq=validation_freq, validation_steps=validation_steps)
            should_validate = live.check_validation_freq(model, validation_freq)

            def has_validation(epoch: int) -> bool:
                return should_validate(hook.position.first_epoch + epoch)

            def count_validations(epochs: int) -> int:
                return sum(map(has_validation, range(epochs)))

            valid_x, valid_y, weights = keras_data.unpack(validation_data)
            is_input = isinstance(valid_x, Input)
            arguments = {
                "y": valid_y,
                "sample_weight": weights,
                "batch_size": validation_batch_size or (None if is_input else batch_size),
                "steps_per_epoch": None if is_input else validation_steps,
                "shuffle": False,
            }
            if live.has_own_evaluate(model):
                own = overrides.own_evaluation(model, valid_x, arguments)
                validation = OwnValidation(
                    {},
                    None,
                    None,
                    has_validation,
                    lambda: hook.evaluate_with(job.call.context, own),
                )
            else:
                valid = data.as_input(valid_x, count_validations, **arguments)
                job.check(valid)
                steps = checks.optional_whole("validation_steps", validation_steps)
                validation = Validation(
                    {"val_": valid}, None, steps if is_input else None, has_validation
                )
        for each in input, valid:
            if iterator := data.keras_iterator(each):
                stack.callback(iterator.close)
        preview = data.preview(input, model, config.seed, job.first_record(input))
        params = {"verbose": verbose, "epochs": epochs, "steps": preview.steps}
        hook = KerasCallbacks(protocol.callback_list(callbacks, model, params))
        epoch_range = range(initial_epoch, epochs)
        job.fit(FitArguments(input, preview.first_batch, validation, hook, hooks, epoch_range))
    return model.history
