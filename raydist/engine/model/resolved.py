"""What `model_fn` returned, checked and in one form."""

from collections.abc import Iterator, Mapping
from typing import Any

import keras

from raydist.engine.compat import keras_compat, tf_compat
from raydist.errors import ModelError
from raydist.spec import ModelSpec, Step

_STEP_ADVICE = (
    "raydist runs its own step, which keeps the result the same on any number of workers. Put a "
    "custom loss in compute_loss or add_loss and remove the override, or write the step as "
    "raydist.ModelSpec(model, train_step=..., eval_step=...)."
)


class ResolvedSpec:
    """A compiled model is a `ModelSpec` with nothing else in it.

    Attributes:
        state: The members of the spec's `state`, by their names, sorted.
        roots: The model and the layers in `state`.
        optimizers: By name. The first is the one that a loss is minimized with.
    """

    def __init__(self, returned: Any) -> None:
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
        self.is_custom = bool(
            spec.loss_fn or spec.train_step or spec.eval_step or spec.predict_step
        )
        self.state = dict(sorted(_members("", spec.state or {}), key=lambda each: each[0]))
        self.roots = [
            each for each in (model, *self.state.values()) if isinstance(each, keras.Layer)
        ]
        self.optimizers = self._find_optimizers()
        for metric in spec.metrics:
            if not isinstance(metric, keras.Metric):
                raise ModelError(
                    f"Each of metrics must be a keras.metrics.Metric; got {metric!r:.80}."
                )
        for name, each in self.state.items():
            if isinstance(each, keras.Layer) and not each.built and each is not model:
                raise ModelError(
                    f"state[{name!r}] is not built. Give it a keras.Input, or call its build(shape)."
                )

    @property
    def layers(self) -> list[Any]:
        found = [layer for root in self.roots for layer in keras_compat.all_layers(root)]
        return list({id(layer): layer for layer in found}.values())

    @property
    def optimizer(self) -> Any:
        return next(iter(self.optimizers.values()), None)

    def custom_step(self, *, training: bool) -> Step | None:
        return self.spec.train_step if training else self.spec.eval_step

    def uses_compiled_loss(self, *, training: bool) -> bool:
        is_compiled = self.model is not None and self.model.compiled
        return is_compiled and not (self.spec.loss_fn or self.custom_step(training=training))

    def metrics(self, *, compiled: bool) -> list[Any]:
        """The spec's and the layers' metrics, and with `compiled` those from `model.compile`."""
        found = [*(self.model.metrics if compiled else ()), *self.spec.metrics]
        found += [each for layer in self.layers for each in keras_compat.own_metrics(layer)]
        return list({id(metric): metric for metric in found}.values())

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

    def _find_optimizers(self) -> dict[str, Any]:
        spec, model = self.spec, self.model
        given = {} if spec.optimizer is None else dict(_members("", spec.optimizer))
        compiled = getattr(model, "optimizer", None)
        if not given and compiled is not None:
            given = {"": compiled}
        for name, each in given.items():
            if not isinstance(each, keras.Optimizer):
                raise ModelError(
                    f"optimizer must be a keras.optimizers.Optimizer; got {each!r:.80}."
                )
            # As `compile` does, so that small gradients survive 16 bits.
            needs_scale = model is not None and model.dtype_policy.name == "mixed_float16"
            if (
                needs_scale
                and not spec.train_step
                and each is not compiled
                and not scales_loss(each)
            ):
                given[name] = keras.optimizers.LossScaleOptimizer(each)
        given |= {
            name: each for name, each in self.state.items() if isinstance(each, keras.Optimizer)
        }
        return dict({id(each): (name, each) for name, each in given.items()}.values())


def scales_loss(optimizer: Any) -> bool:
    return isinstance(optimizer, keras.optimizers.LossScaleOptimizer)


def overrides(model: Any, method: str) -> bool:
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def as_python(step: Step, *, eager: bool) -> Step:
    """A step as `tf.function` would run it: its `if` and `while` work on tensors."""
    step = getattr(step, "python_function", step)
    return step if eager else tf_compat.with_autograph(step)


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _members(f"{name}/{key}" if name else str(key), each)
    else:
        yield name, value
