"""`ResolvedSpec`: what `model_fn` returned, checked and in one form."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import keras

from raydist.engine.compat import keras_compat, tf_compat
from raydist.engine.types import KerasModel, Layer, Metric, Optimizer
from raydist.errors import InputError, ModelError
from raydist.spec import ModelSpec, StepFn

T = TypeVar("T")

_STEP_ADVICE = (
    "raydist runs its own step, which keeps the result the same on any number of workers. Put a "
    "custom loss in compute_loss or add_loss and remove the override, or write the step as "
    "raydist.ModelSpec(model, train_step=..., eval_step=...)."
)


class ResolvedSpec:
    """What `model_fn` returned, as a checked `ModelSpec`. A compiled model is one with nothing else.

    Attributes:
        state: The members of the spec's `state`, by their names, sorted.
        roots: The model and the layers in `state`.
        optimizers: By name. The first is the one that a loss is minimized with.
    """

    def __init__(self, returned: object) -> None:
        self.returned = returned
        self.spec = spec = returned if isinstance(returned, ModelSpec) else ModelSpec(returned)
        self.model = model = spec.model
        if not isinstance(model, keras.Model) and (model is not None or spec is not returned):
            kind = f"{type(model).__module__}.{type(model).__name__}"
            got = "None; is a `return` missing?" if model is None else f"a {kind}."
            raise ModelError(
                f"model_fn must return a compiled Keras 3 model, "
                f"or a raydist.ModelSpec of a Keras 3 model, but got {got}"
            )
        self.is_custom = any((spec.loss_fn, spec.train_step, spec.eval_step, spec.predict_step))
        self.is_compiled = model is not None and model.compiled
        self.state = dict(sorted(_members("", spec.state or {}), key=lambda pair: pair[0]))
        members = model, *self.state.values()
        self.roots = [member for member in members if isinstance(member, keras.Layer)]
        self.optimizers = self._find_optimizers()
        for metric in spec.metrics:
            if not isinstance(metric, keras.Metric):
                raise ModelError(
                    f"Each of metrics must be a keras.metrics.Metric; got {metric!r:.80}."
                )
        for name, member in self.state.items():
            if isinstance(member, keras.Layer) and not member.built and member is not model:
                raise ModelError(
                    f"state[{name!r}] is not built. Give it a keras.Input, or call its build(shape)."
                )

    @property
    def layers(self) -> list[Layer]:
        return unique(layer for root in self.roots for layer in keras_compat.all_layers(root))

    @property
    def batch_norms(self) -> list[Layer]:
        """Those that are not frozen, and so use the statistics of a batch."""
        kind = keras.layers.BatchNormalization
        return [layer for layer in self.layers if isinstance(layer, kind) and layer.trainable]

    @property
    def optimizer(self) -> Optimizer:
        return next(iter(self.optimizers.values()), None)

    def custom_step(self, *, training: bool) -> StepFn | None:
        return self.spec.train_step if training else self.spec.eval_step

    def uses_compiled_loss(self, *, training: bool) -> bool:
        return self.is_compiled and not (self.spec.loss_fn or self.custom_step(training=training))

    def metrics(self, *, compiled: bool) -> list[Metric]:
        """The spec's and the layers' metrics, and with `compiled` those from `model.compile`."""
        found = [*(self.model.metrics if compiled else ()), *self.spec.metrics]
        found += [metric for layer in self.layers for metric in keras_compat.own_metrics(layer)]
        return unique(found)

    def check_step(self, *, training: bool) -> None:
        """Refuses a step that is missing, or a model whose own step would be passed over."""
        model, name = self.model, "train_step" if training else "eval_step"
        if self.custom_step(training=training):
            return
        if not (self.spec.loss_fn or self.uses_compiled_loss(training=training)):
            raise ModelError(
                "The model is not compiled. Call model.compile(...) in model_fn, or return a "
                f"raydist.ModelSpec with a loss_fn or a{'' if training else 'n'} {name}."
            )
        kind = "train" if training else "test"
        for method in (f"{kind}_step", f"make_{kind}_function") if model is not None else ():
            if overrides(model, method):
                raise ModelError(f"{type(model).__name__} overrides {method}. {_STEP_ADVICE}")
        if training and len(self.optimizers) != 1:
            raise ModelError(
                "Several optimizers need a train_step that says what each does."
                if self.optimizers
                else "The model has no optimizer. Pass one to model.compile, or to ModelSpec."
            )

    def refuse_unlabelled(self, fix: str) -> None:
        model = self.model
        has_loss = self.uses_compiled_loss(training=True) and keras_compat.has_compiled_loss(model)
        if has_loss and not overrides(model, "compute_loss"):
            raise InputError(
                f"The model was compiled with a loss, but the Input has no label. {fix}"
            )

    def _find_optimizers(self) -> dict[str, Optimizer]:
        spec, model = self.spec, self.model
        given = {} if spec.optimizer is None else dict(_members("", spec.optimizer))
        compiled = getattr(model, "optimizer", None)
        if not given and compiled is not None:
            given = {"": compiled}
        is_narrow = model is not None and model.dtype_policy.name == "mixed_float16"
        for name, optimizer in given.items():
            if not isinstance(optimizer, keras.Optimizer):
                raise ModelError(
                    f"optimizer must be a keras.optimizers.Optimizer; got {optimizer!r:.80}."
                )
            # As `compile` does, so that small gradients survive 16 bits.
            is_settled = optimizer is compiled or keras_compat.scales_loss(optimizer)
            if is_narrow and not spec.train_step and not is_settled:
                given[name] = keras.optimizers.LossScaleOptimizer(optimizer)
        given |= {name: x for name, x in self.state.items() if isinstance(x, keras.Optimizer)}
        return dict({id(value): (name, value) for name, value in given.items()}.values())


def unique(items: Iterable[T]) -> list[T]:
    return list({id(item): item for item in items}.values())


def overrides(model: KerasModel, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def as_python(step: StepFn, *, eager: bool) -> StepFn:
    """A step as `tf.function` would run it: its `if` and `while` work on tensors."""
    step = getattr(step, "python_function", step)
    return step if eager else tf_compat.with_autograph(step)


def _members(name: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, member in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _members(f"{name}/{key}" if name else str(key), member)
    else:
        yield name, value
