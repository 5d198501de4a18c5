"""Defines `Trainer`, which trains, evaluates and exports the model that a `model_fn` builds."""

import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from numpy.typing import NDArray

from raydist.checkpoint.store import Saved, Store
from raydist.config import Checkpoints, Config, Recovery, WarmStart
from raydist.driver import evaluation, exports, launch
from raydist.driver.evaluation import Validation
from raydist.driver.inputs import loaders, tpu_checks
from raydist.driver.loop import TrainingPlan
from raydist.driver.progress import Result
from raydist.driver.recovery import with_recovery
from raydist.driver.schedule import Goal, Trigger
from raydist.driver.state import untrained
from raydist.driver.verification import Verification, Verifier
from raydist.errors import ConfigError
from raydist.hooks import Hook, SaveListener
from raydist.hooks.background import BackgroundWriter
from raydist.hooks.base import Signatures
from raydist.hooks.exporters import Exporter
from raydist.hooks.reporters import EventWriter
from raydist.input import Input
from raydist.util import checks, paths

if TYPE_CHECKING:
    from ray.train import Checkpoint, ScalingConfig

    CheckpointChoice = int | str | os.PathLike[str] | Checkpoint | None

T = TypeVar("T")


class Trainer:
    """Trains the model that `model_fn` builds, and keeps its checkpoints in `model_dir`.

    Workers start with the first call that needs them, and live until `close`. A method's
    `checkpoint` is a step, a path, a `ray.train.Checkpoint` or "best"; by default the newest.
    Until the job has one, they use the weights of its `warm_start`.

    Args:
        model_fn: Returns a compiled Keras model or a `ModelSpec`. It runs on every worker.
        model_dir: The job's folder or URI. If it has checkpoints, training goes on from the newest.
        params: Passed to `model_fn` and to an `input_fn`, as their `params` argument.
        scaling: Ray Train's `ScalingConfig`. With `None`, everything runs in this process.
        config: How steps are computed.
        checkpoints: When to save, and what to keep.
        recovery: What happens when a worker dies or stalls.
        warm_start: Where a fresh job takes its weights from: a `WarmStart`, or just its source.
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: str | os.PathLike[str],
        *,
        params: Any = None,
        scaling: "ScalingConfig | None" = None,
        config: Config = Config(),
        checkpoints: Checkpoints = Checkpoints(),
        recovery: Recovery = Recovery(),
        warm_start: "WarmStart | str | os.PathLike[str] | Checkpoint | None" = None,
    ) -> None:
        checks.instance("checkpoints", checkpoints, Checkpoints, "raydist.Checkpoints")
        self._executor = launch.build_executor(
            _with_params(model_fn, params), params, scaling, config, recovery
        )
        self._has_unused_params = params is not None and not _takes_params(model_fn)
        self._policy = checkpoints
        self._warm_start = (
            warm_start if isinstance(warm_start, WarmStart | None) else WarmStart(warm_start)
        )
        self._store = Store(checks.path("model_dir", model_dir), checkpoints)

    def train(
        self,
        input: Input,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        steps: int | None = None,
        hooks: Iterable[Hook] = (),
        listeners: Iterable[SaveListener] = (),
        delay_secs: float | None = None,
    ) -> Result:
        """Trains until the first limit is reached, or with none until a hook stops it.

        Args:
            input: The rows to train on.
            epochs: The total of epochs for the `model_dir`, with those of earlier calls. So a
                script that is run again only finishes the job.
            max_steps: The total of steps for the `model_dir`, counted in the same way.
            steps: How many more steps to take.
            hooks: Are called in this process, between runs of steps.
            listeners: Are called before and after each save.
            delay_secs: Start the workers now, and train once this long has passed. It turns
                `stagger` off.
        """
        return self._train(input, None, (), epochs, max_steps, steps, hooks, listeners, delay_secs)

    def train_and_evaluate(
        self,
        train: Input,
        valid: Input | Mapping[str, Input],
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        eval_steps: int | None = None,
        exporters: Iterable[Exporter] = (),
        epochs: int | None = None,
        max_steps: int | None = None,
        steps: int | None = None,
        hooks: Iterable[Hook] = (),
        listeners: Iterable[SaveListener] = (),
        delay_secs: float | None = None,
    ) -> Result:
        """Trains as `train` does, and scores `valid` after each epoch and at the end.

        The scores are `val_loss` and so on, or for a dict of inputs `val_<name>_loss`. With
        `every_steps` or `every_secs`, it scores that often, and not after each epoch. `eval_steps`
        limits each evaluation to that many batches. `exporters` write the model as training goes on
        or ends. The other arguments are those of `train`.
        """
        every_steps = checks.optional_whole("every_steps", every_steps)
        checks.optional_seconds("every_secs", every_secs)
        inputs = _by_prefix(valid)
        for each in inputs.values():
            loaders.check(self._executor, each)
        trigger = None
        if every_steps or every_secs:
            trigger = Trigger([every_steps], every_secs, time.monotonic())
        validation = Validation(inputs, trigger, checks.optional_whole("eval_steps", eval_steps))
        checked = checks.list_of_instances(
            "exporters",
            exporters,
            Exporter,
            "raydist.hooks.ExportLatest, ExportBest or ExportFinal",
        )
        return self._train(
            train, validation, checked, epochs, max_steps, steps, hooks, listeners, delay_secs
        )

    def evaluate(
        self,
        input: Input,
        *,
        steps: int | None = None,
        name: str | None = None,
        checkpoint: "CheckpointChoice" = None,
    ) -> dict[str, Any]:
        """Scores a checkpoint on every row of `input`, or on its first `steps` batches.

        Returns `loss`, each metric by its Keras name, the checkpoint's `step` and the `rows` used.
        With a `name`, they also go to `tensorboard/<name>` in the `model_dir`.
        """
        steps, name = _check_steps_and_name(steps, name)
        if start := self._start_to_use(checkpoint):
            loaders.check(self._executor, input)
            work = functools.partial(untrained.evaluate, self._executor, start, input, steps)
            return self._reported(self._retrying(0, work), name)
        score = functools.partial(self._score, input, steps, name)
        return self._store.using(checkpoint, score, checked=False)

    def verify(self, input: Input, *, steps: int = 3) -> Verification:
        """Takes `steps` steps on the workers and in this process, and compares them.

        The report says whether they agree, the largest gap, and the first layer, loss or metric
        that differs. The job stays as it was.
        """
        steps = checks.whole("steps", steps)
        if self._executor.request is None:
            raise ConfigError("verify needs workers to compare. Give scaling=ScalingConfig(...).")
        loaders.check(self._executor, input)
        with self._executor.in_use():
            verifier = Verifier(self._executor, input, self._store.newest(), self._warm_start)
            return verifier.run(steps)

    def follow(
        self,
        input: Input,
        *,
        steps: int | None = None,
        name: str | None = None,
        timeout_secs: float | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yields `evaluate`'s result for each checkpoint that another job writes to `model_dir`.

        It starts at the newest. It ends with that job's `train`, or when no checkpoint has come for
        `timeout_secs`.
        """
        steps, name = _check_steps_and_name(steps, name)
        checks.optional_seconds("timeout_secs", timeout_secs)
        loaders.check(self._executor, input)
        score = functools.partial(self._score, input, steps, name)
        return evaluation.follow(self._store, score, timeout_secs)

    def predict(
        self, input: Input, *, keep: str | Sequence[str] = (), checkpoint: "CheckpointChoice" = None
    ) -> Any:
        """Returns a checkpoint's predictions as a lazy `ray.data.Dataset`, in the input's order.

        It has a `prediction` column, or one for each named output, and the input's `keep` columns.
        The Dataset holds its own copy of the weights.
        """
        from raydist.driver.prediction import dataset as prediction

        with self._executor.in_use():
            loaders.check(self._executor, input)
            return self._using(
                checkpoint,
                lambda saved: prediction.predict(self._executor, saved, input, keep),
                input,
            )

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        signatures: Signatures = None,
        checkpoint: "CheckpointChoice" = None,
        per_replica: bool = False,
    ) -> None:
        """Writes the model as a SavedModel, or as a Keras file if `path` ends in `.keras`.

        Args:
            path: A local path or a URI.
            signatures: A name for the default signature, which takes the input's columns, or a
                dict of signatures by name. Each is `None` for the default one, or a function that
                takes what `model_fn` returned and gives a `tf.function` with an input signature.
            checkpoint: The checkpoint whose weights are exported.
            per_replica: Keep a variable for each of one worker's replicas.
        """
        place = paths.persistent_location(checks.path("path", path))
        checks.flag("per_replica", per_replica)

        def export(saved: Saved) -> None:
            arguments = saved.record, saved.state, place, signatures
            if per_replica:
                self._retrying(
                    saved.record.step,
                    lambda: exports.export_per_replica(self._executor, *arguments),
                )
            else:
                exports.export(self._executor.factory, *arguments)

        self._using(checkpoint, export)

    def load_model(self, *, checkpoint: "CheckpointChoice" = None) -> Any:
        """Returns a plain Keras model, built here by `model_fn`, with a checkpoint's weights."""

        def load(saved: Saved) -> Any:
            from raydist.engine.model.build import rebuild

            return rebuild(self._executor.factory, saved.record.inputs, saved.state.for_use()).model

        model = self._using(checkpoint, load)
        if model is None:
            raise ConfigError(
                "The ModelSpec has no model to load. Read its state with variables()."
            )
        return model

    def variables(self, *, checkpoint: "CheckpointChoice" = None) -> dict[str, NDArray[Any]]:
        """Returns a checkpoint's weights by Keras path. It needs neither TensorFlow nor workers.

        They come in the order of `model.weights`, and a `ModelSpec`'s `state` follows. For a warm
        start's weights, the model is built in this process.
        """
        return self._using(checkpoint, lambda saved: saved.state.final_weights())

    def close(self) -> None:
        """Ends the workers and frees their resources. A later call starts new ones."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _train(
        self,
        input: Input,
        validation: Validation | None,
        exporters: Sequence[Exporter],
        epochs: int | None,
        max_steps: int | None,
        steps: int | None,
        hooks: Iterable[Hook],
        listeners: Iterable[SaveListener],
        delay_secs: float | None,
    ) -> Result:
        epochs = checks.optional_whole("epochs", epochs, least=0)
        max_steps = checks.optional_whole("max_steps", max_steps, least=0)
        steps = checks.optional_whole("steps", steps, least=0)
        all_hooks = launch.with_default_hooks(self._executor, hooks, exporters)
        listeners = checks.list_of_instances(
            "listeners", listeners, SaveListener, "raydist.hooks.SaveListener"
        )
        if delay_secs is not None:
            checks.number("delay_secs", delay_secs, least=0)
        loaders.check(self._executor, input)
        if self._has_unused_params and not _takes_params(input.source):
            raise ConfigError(
                "params is given, but neither model_fn nor an input_fn has an argument named params. Add one."
            )
        plan = TrainingPlan(
            input,
            Goal(epochs, max_steps),
            all_hooks,
            self._policy,
            validation,
            listeners,
            self._warm_start,
            delay_secs,
        )
        with launch.training_loop(self._executor, self._store, plan, steps) as loop:
            return loop.run()

    def _start_to_use(self, checkpoint: "CheckpointChoice") -> WarmStart | None:
        """Returns the warm start, if no checkpoint is named and the job has none."""
        if checkpoint is None and self._warm_start and self._store.newest_record() is None:
            return self._warm_start
        return None

    def _using(
        self, checkpoint: "CheckpointChoice", work: Callable[[Saved], T], input: Input | None = None
    ) -> T:
        """Returns the result of work on a checkpoint, or on the warm start that stands in for one."""
        if start := self._start_to_use(checkpoint):
            return work(untrained.saved(self._executor, self._store, start, input))
        return self._store.using(checkpoint, work)

    def _retrying(self, step: int, work: Callable[[], T]) -> T:
        """Returns the result of work on a step's weights, which starts over if a worker is lost."""
        with self._executor.in_use():
            return with_recovery(self._executor, work, lambda _: step)

    def _score(
        self, input: Input, steps: int | None, name: str | None, saved: Saved
    ) -> dict[str, Any]:
        """Evaluates a checkpoint, and reports the scores."""
        executor = self._executor
        options = evaluation.EvaluationOptions(steps)

        def work() -> dict[str, Any]:
            tpu_checks.check_evaluation(executor, input, saved)
            return evaluation.evaluate(executor, input, saved.record, saved.state, options)

        return self._reported(self._retrying(saved.record.step, work), name)

    def _reported(self, scores: dict[str, Any], name: str | None) -> dict[str, Any]:
        """Returns the scores, and with a `name` writes them for TensorBoard."""
        if name:
            writer = BackgroundWriter("TensorBoard")
            events = EventWriter(paths.join(self._store.location, f"tensorboard/{name}"), writer)
            events.add(scores["step"], scores)
            events.close()
            writer.close()
        return scores


def _by_prefix(valid: Input | Mapping[str, Input]) -> dict[str, Input]:
    """Returns the validation inputs by the prefix of their scores' names."""
    if not isinstance(valid, Mapping):
        return {"val_": valid}
    if not (valid and all(name and isinstance(name, str) for name in valid)):
        raise ConfigError(f"valid must be an Input, or a dict of them by name; got {valid!r:.80}.")
    return {f"val_{name}_": input for name, input in valid.items()}


def _check_steps_and_name(steps: Any, name: Any) -> tuple[int | None, str | None]:
    if name is not None and (
        not isinstance(name, str) or name in ("", ".", "..") or set(name) & set("/?\\")
    ):
        raise ConfigError(f"name must be fit to name one folder; got {name!r}.")
    return checks.optional_whole("steps", steps), name


def _with_params(model_fn: Any, params: Any) -> Callable[[], Any]:
    """Checks `model_fn`, and returns it with `params` bound if it takes them."""
    keras = sys.modules.get("keras")
    if not callable(model_fn) or (keras and isinstance(model_fn, keras.Layer)):
        raise ConfigError(
            "model_fn must be a function that builds and compiles a model, since each worker makes "
            f"its own; got a {type(model_fn).__name__}."
        )
    signature = inspect.signature(model_fn)
    declared = signature.parameters.get("params")
    passed = {} if params is None or declared is None else {"params": params}
    try:
        signature.bind(**passed)
    except TypeError as error:
        raise ConfigError(
            f"model_fn can't be called: {error}. It may take one argument, named params, whose value "
            "comes from Trainer(..., params=...)."
        ) from None
    return functools.partial(model_fn, **passed)


def _takes_params(fn: Any) -> bool:
    return callable(fn) and "params" in inspect.signature(fn).parameters
