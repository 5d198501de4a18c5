"""A built program with all that a step needs around it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from raydist.data.schema import EXAMPLE_ROWS, Schema, Shard
from raydist.engine.comm import writes
from raydist.engine.comm.replicas import Replicas
from raydist.engine.compat import keras_compat
from raydist.engine.inputs import pipeline
from raydist.engine.inputs.binding import Binding
from raydist.engine.model import build as models
from raydist.engine.model.metrics import MetricSet
from raydist.engine.model.resolved import ResolvedSpec, overrides
from raydist.engine.model.seeds import Seeds
from raydist.engine.model.variables import Variables
from raydist.engine.step import lookups
from raydist.engine.step.update import Update
from raydist.errors import ConfigError, InputError
from raydist.messages import ModelFactory


class BuiltModel:
    """Making one needs no other worker.

    Attributes:
        everything: All variables that a step may write to.
        trained: The variables that an optimizer updates.
        rehearsed: While it is a list, `apply_gradients` only notes there what it is given.
    """

    def __init__(
        self,
        factory: ModelFactory,
        replicas: Replicas,
        example: Shard | pipeline.Pipeline,
        *,
        training: bool,
    ) -> None:
        self.replicas = replicas
        self.config = config = factory.config
        self.parts = config.accumulate
        self.rehearsed: list[tuple[Any, list[Any]]] | None = None
        self.trained: list[Any] = []
        self._bindings: dict[Schema, Binding] = {}
        writes.install()
        lookups.install()
        with models.building(factory), replicas.scope(), keras_compat.allowing_xla():
            self.program = program = ResolvedSpec(factory.model_fn())
            self.model = program.model
            program.check_step(training=training)
            models.check_layers(program)
            self.example = self._first_batch(example)
            self._build()
            self.seeds = Seeds(program, replicas, config.seed)
        if program.spec.train_step and self.parts > 1:
            raise ConfigError(
                "accumulate can't be honoured with a train_step, which applies its own gradients."
            )
        self.eager: bool = config.eager or bool(getattr(self.model, "run_eagerly", False))
        self.uses_xla = models.uses_xla(program, replicas, eager=self.eager)
        self.everything: list[Any] = []
        self.update = Update(self.everything, replicas, config)
        self.statistics = _moving_statistics(program)
        self.take_stock()
        # TensorFlow's own stateful ops would otherwise draw alike on all workers.
        tf.random.set_seed(config.seed + replicas.first)

    def take_stock(self) -> None:
        """Lists the variables, of which a rehearsal may have made more."""
        self.variables = Variables(self.program)
        models.check_variables(self.variables, distributed=self.replicas.is_distributed)
        self.everything[:] = [*self.variables.by_key.values(), *self.seeds.states]
        self.metrics = MetricSet(
            self.program, list(self.variables.groups["metrics"].values()), self.replicas
        )

    @property
    def slots(self) -> int:
        """Into how many parts a global batch is cut."""
        return self.replicas.count * self.parts

    @property
    def trainable(self) -> list[Any]:
        return [each for each in Variables(self.program).weights.values() if each.trainable]

    @contextlib.contextmanager
    def dry(self) -> Iterator[None]:
        """The model may be called in here without any Keras variable changing."""
        # In this scope Keras's regularizers read only the weights that it is given.
        regularized = [each for each in self.trainable if getattr(each, "regularizer", None)]
        with (
            keras_compat.using_global_seed_generator(self.seeds.generator),
            keras.StatelessScope([(each, each) for each in regularized], collect_losses=True),
        ):
            yield

    def bind(self, layout: Schema) -> Binding:
        if layout not in self._bindings:
            if not any(target.label for target in layout.targets):
                self.refuse_unlabelled("Name the column: Input(..., label=...).")
            self._bindings[layout] = Binding(self.model, layout, custom=self.program.is_custom)
        return self._bindings[layout]

    def refuse_unlabelled(self, fix: str) -> None:
        model = self.model
        needs_label = self.program.uses_compiled_loss(
            training=True
        ) and keras_compat.has_compiled_loss(model)
        if needs_label and not overrides(model, "compute_loss"):
            raise InputError(
                f"The model was compiled with a loss, but the Input has no label. {fix}"
            )

    def _first_batch(self, example: Shard | pipeline.Pipeline) -> tuple[Any, Any, Any]:
        if isinstance(example, Shard):
            binding = self.bind(example.layout)
            binding.try_on(example)
            packed = self.replicas.place(binding.pack(example, set()), to_device=False)[0]
            batch = binding.batch(packed, 0, 0, len(example.ids))
            if self.program.uses_compiled_loss(training=True) or not models.is_built(self.model):
                binding.require_inputs()
            return batch
        batch = pipeline.cut(example.sample, 0, EXAMPLE_ROWS)
        if batch[1] is None:
            self.refuse_unlabelled("Have the input_fn yield (features, labels).")
        return batch

    def _build(self) -> None:
        program, (inputs, labels, _) = self.program, self.example
        for_training, for_evaluation = (
            program.uses_compiled_loss(training=each) for each in (True, False)
        )
        if for_training or (for_evaluation and inputs is not None and labels is not None):
            keras_compat.build(self.model, *self.example)
        elif not models.is_built(self.model):
            keras_compat.uncompiled_build(self.model, inputs)
        optimizer = program.optimizer
        if optimizer is not None and not optimizer.built and not program.spec.train_step:
            optimizer.build(self.trainable)
        self.trained = [] if program.spec.train_step else self.trainable


def _moving_statistics(program: ResolvedSpec) -> list[Any]:
    """What batch norm writes in the forward pass, on each replica for itself."""
    return [
        variable
        for layer in program.layers
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for variable in layer.non_trainable_weights
    ]
