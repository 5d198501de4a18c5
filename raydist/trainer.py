"""`Trainer`: the entry point."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from raydist import checks
from raydist.checkpoint.store import Store
from raydist.cluster.request import from_scaling
from raydist.config import Checkpoints, Config
from raydist.data.input import Input
from raydist.driver import evaluation
from raydist.driver.crew import Crew
from raydist.driver.result import Result
from raydist.driver.schedule import Goal
from raydist.driver.training import Training
from raydist.errors import ConfigError
from raydist.hooks import Hook
from raydist.hooks.progress import with_display
from raydist.messages import Recipe

if TYPE_CHECKING:
    from ray.train import Checkpoint, ScalingConfig

    Which = int | str | os.PathLike[str] | Checkpoint | None


class Trainer:
    """Trains the model that `model_fn` builds, and keeps its checkpoints in `model_dir`.

    Workers start with the first call that needs them, and live until `close`.

    Args:
        model_fn: Returns a compiled Keras model. It runs on every worker, and may take `params`.
        model_dir: The job's folder. If it has checkpoints, training goes on from the newest.
        params: Passed to `model_fn` and to an `input_fn`, as their `params` argument.
        scaling: Ray Train's `ScalingConfig`. With `None`, all runs in this process.
        config: How steps are computed.
        checkpoints: When to save, and what to keep.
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
    ) -> None:
        checks.instance("config", config, Config, "raydist.Config")
        checks.instance("checkpoints", checkpoints, Checkpoints, "raydist.Checkpoints")
        if not isinstance(model_dir, str | os.PathLike) or not os.fspath(model_dir):
            raise ConfigError(f"model_dir must be the path of a folder; got {model_dir!r}.")
        self._recipe = Recipe(_with_params(model_fn, params), config, **_keras_settings())
        self._has_unused_params = params is not None and not _takes_params(model_fn)
        self._policy = checkpoints
        self._store = Store(model_dir, checkpoints)
        self._crew = Crew(self._recipe, None if scaling is None else from_scaling(scaling), params)

    def train(
        self,
        input: Input,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        steps: int | None = None,
        hooks: Iterable[Hook] = (),
    ) -> Result:
        """Trains until the first limit is reached, or with none until a hook stops it.

        Args:
            input: The rows to train on.
            epochs: The total for the `model_dir`, so a script run again only finishes the job.
            max_steps: Likewise a total.
            steps: How many more steps to take.
            hooks: Called in this process, between runs.
        """
        epochs = checks.optional_whole("epochs", epochs, least=0)
        max_steps = checks.optional_whole("max_steps", max_steps, least=0)
        steps = checks.optional_whole("steps", steps, least=0)
        checked_hooks = with_display(_checked_hooks(hooks))
        if self._has_unused_params and not _takes_params(getattr(input, "source", None)):
            raise ConfigError(
                "params is given, but neither model_fn nor an input_fn has an argument named params. Add one."
            )
        saved = self._store.newest()
        end_step = None if steps is None else steps + (saved.record.step if saved else 0)
        training = Training(self._crew, self._store, saved, Goal(epochs, max_steps, end_step))
        del saved  # Its arrays may be large, and are needed only until the workers have them.
        with self._crew.in_use():
            return training.run(input, checked_hooks, self._policy)

    def evaluate(
        self, input: Input, *, steps: int | None = None, checkpoint: "Which" = None
    ) -> dict[str, Any]:
        """Scores a checkpoint on every row of `input`, or on its first `steps` batches.

        Returns `loss`, each metric by its Keras name, the checkpoint's `step` and the `rows` used.
        """
        steps = checks.optional_whole("steps", steps)
        saved = self._store.find(checkpoint)
        with self._crew.in_use():
            return evaluation.evaluate(
                self._crew,
                self._crew.open(input, saved.record, training=False),
                state=saved.state,
                step=saved.record.step,
                steps=steps,
            )

    def load_model(self, *, checkpoint: "Which" = None) -> Any:
        """A plain Keras model in this process, from `model_fn` and a checkpoint's weights."""
        saved = self._store.find(checkpoint)
        from raydist.engine.model import rebuild

        return rebuild(self._recipe, saved.record.inputs, saved.state)

    def variables(self, *, checkpoint: "Which" = None) -> dict[str, NDArray[Any]]:
        """A checkpoint's weights by Keras path, in the order of `model.weights`.

        It needs neither TensorFlow nor workers.
        """
        return self._store.find(checkpoint).state.final_weights()

    def close(self) -> None:
        """Ends the workers and frees their resources. A later call starts new ones."""
        self._crew.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _with_params(model_fn: Any, params: Any) -> Callable[[], Any]:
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


def _keras_settings() -> dict[str, str]:
    """Mixed precision is often switched on at the top of a script, which workers don't run."""
    keras = sys.modules.get("keras")
    if keras is None:
        return {}
    return {"dtype_policy": keras.config.dtype_policy().name, "floatx": keras.config.floatx()}


def _checked_hooks(hooks: Any) -> list[Hook]:
    if not isinstance(hooks, Iterable):
        raise ConfigError(f"hooks must be a list of hooks; got a {type(hooks).__name__}.")
    checked = list(hooks)
    for hook in checked:
        checks.instance("Each of hooks", hook, Hook, "raydist.Hook instance")
        name = type(hook).__name__
        checks.optional_whole(f"{name}.every_steps", hook.every_steps)
        checks.optional_seconds(f"{name}.every_secs", hook.every_secs)
        if hook.every_steps and hook.every_secs:
            raise ConfigError(f"{name} sets both every_steps and every_secs. Choose one.")
    return checked
