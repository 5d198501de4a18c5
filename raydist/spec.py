"""Defines `ModelSpec`, which `model_fn` returns when a compiled Keras model is not enough."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from raydist.errors import ConfigError
from raydist.hooks.base import Hook, checked_hooks
from raydist.util import checks

StepFn = Callable[[Any], Any]


@dataclass(frozen=True, kw_only=True)
class Scaffold:
    """Holds the set-up functions that run after `model_fn`. Neither takes an argument.

    Attributes:
        init_fn: Called on the chief, for a fresh job only. What it assigns reaches all workers.
        local_init_fn: Called on each worker whenever it starts, once it holds the job's state.
    """

    init_fn: Callable[[], object] | None = None
    local_init_fn: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        _check_functions(self, "init_fn", "local_init_fn")


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """Describes a model and its custom steps. Each step takes a `batch`; see docs/steps.md.

    Attributes:
        model: A Keras model. If it is compiled, it needs no `loss_fn` and no `optimizer`.
        optimizer: A Keras optimizer, or for a `train_step` a list or a dict of them.
        loss_fn: Returns a loss for each row, or `(losses, counts)` for a mean over tokens.
        train_step: Does a whole step on the global batch, and returns a scalar or a dict of
            scalars. If the step runs on each replica, those are summed over replicas.
        eval_step: Likewise, for evaluation.
        predict_step: Returns a dict of columns, for `predict` and `export`.
        metrics: Keras metrics that the steps update. raydist resets and reduces them.
        state: Further variables, layers or other trackables to checkpoint, by name.
        hooks: Called on each worker, between runs.
        chief_hooks: Called on the chief, between runs.
        scaffold: Set-up for a fresh job and for each worker.
    """

    model: Any = None
    _: KW_ONLY
    optimizer: Any = None
    loss_fn: StepFn | None = None
    train_step: StepFn | None = None
    eval_step: StepFn | None = None
    predict_step: StepFn | None = None
    metrics: Sequence[Any] = ()
    state: Mapping[str, Any] | None = None
    hooks: Sequence[Hook] = ()
    chief_hooks: Sequence[Hook] = ()
    scaffold: Scaffold | None = None

    def __post_init__(self) -> None:
        _check_functions(self, "loss_fn", "train_step", "eval_step", "predict_step")
        if self.loss_fn and self.train_step and self.eval_step:
            raise ConfigError(
                "With a train_step and an eval_step, loss_fn would never be called. Leave it out."
            )
        metrics = checks.list_of_instances("metrics", self.metrics, object, "metric")
        object.__setattr__(self, "metrics", metrics)
        if self.metrics and not (self.loss_fn or self.train_step or self.eval_step):
            raise ConfigError(
                "Only a loss_fn or a step can update `metrics`. Pass these to model.compile."
            )
        if self.state is not None:
            checks.instance("state", self.state, Mapping, "dict of variables by name")
            checks.list_of_instances("the names in state", self.state, str, "string")
        for name in ("hooks", "chief_hooks"):
            hooks = checked_hooks(name, getattr(self, name), on_workers=True)
            object.__setattr__(self, name, hooks)
        if self.scaffold is not None:
            checks.instance("scaffold", self.scaffold, Scaffold, "raydist.Scaffold")


def _check_functions(owner: object, *names: str) -> None:
    for name in names:
        value = getattr(owner, name)
        if value is not None and not callable(value):
            raise ConfigError(f"{name} must be a function; got a {type(value).__name__}.")
