"""A built model with all that a step needs around it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from raydist.data.layout import EXAMPLE_ROWS, Layout, Shard
from raydist.engine import keras_private, pipeline
from raydist.engine import model as models
from raydist.engine.binding import Binding
from raydist.engine.metrics import MetricSet
from raydist.engine.replicas import Replicas
from raydist.engine.seeds import Seeds
from raydist.engine.update import Update
from raydist.engine.variables import Variables
from raydist.errors import InputError
from raydist.messages import Recipe


class Network:
    """Every worker must make one at the same time: the chief broadcasts each new variable."""

    def __init__(
        self,
        recipe: Recipe,
        replicas: Replicas,
        example: Shard | pipeline.Pipeline,
        *,
        training: bool,
    ) -> None:
        self.replicas = replicas
        self.parts = recipe.config.accumulate
        self._bindings: dict[Layout, Binding] = {}
        with models.building(recipe), replicas.scope():
            self.model = model = models.call_model_fn(recipe)
            models.check_compiled(model)
            models.check_step(model, training=training)
            models.check_layers(model)
            self.example = self._first_batch(example)
            keras_private.build(model, *self.example)
            models.check_built(model, distributed=tf.distribute.has_strategy())
            self.seeds = Seeds(model, replicas, recipe.config.seed)
        self.eager: bool = recipe.config.eager or bool(model.run_eagerly)
        self.variables = Variables(model)
        self.everything = [*self.variables.all, self.seeds.generator.state]
        self.metrics = MetricSet(model, self.variables.metrics, replicas)
        self.update = Update(model, self.everything, replicas) if model.optimizer else None
        self.statistics = _moving_statistics(model)
        # TensorFlow's own stateful ops would otherwise draw alike on all workers.
        tf.random.set_seed(recipe.config.seed + replicas.first)

    @property
    def slots(self) -> int:
        """Into how many parts a global batch is cut."""
        return self.replicas.count * self.parts

    @contextlib.contextmanager
    def dry(self) -> Iterator[None]:
        """The model may be called in here without any variable changing."""
        # In this scope Keras's regularizers read only the weights that it is given.
        regularized = [each for each in self.model.trainable_weights if each.regularizer]
        with (
            keras_private.using_global_seed_generator(self.seeds.generator),
            keras.StatelessScope([(each, each) for each in regularized], collect_losses=True),
        ):
            yield

    def bind(self, layout: Layout) -> Binding:
        if layout not in self._bindings:
            if not any(target.label for target in layout.targets):
                self.refuse_unlabelled("Name the column: Input(..., label=...).")
            self._bindings[layout] = Binding(self.model, layout)
        return self._bindings[layout]

    def refuse_unlabelled(self, fix: str) -> None:
        if keras_private.has_compiled_loss(self.model) and not models.overrides(
            self.model, "compute_loss"
        ):
            raise InputError(
                f"The model was compiled with a loss, but the Input has no label. {fix}"
            )

    def _first_batch(self, example: Shard | pipeline.Pipeline) -> tuple[Any, Any, Any]:
        if isinstance(example, Shard):
            binding = self.bind(example.layout)
            packed = self.replicas.place(binding.pack(example, set()), to_device=False)[0]
            return binding.batch(packed, 0, 0, len(example.ids))
        batch = pipeline.cut(example.sample, 0, EXAMPLE_ROWS)
        if batch[1] is None:
            self.refuse_unlabelled("Have the input_fn yield (features, labels).")
        return batch


def _moving_statistics(model: Any) -> list[Any]:
    """What batch norm writes in the forward pass, on each replica for itself."""
    return [
        variable
        for layer in keras_private.all_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable
        for variable in layer.non_trainable_weights
    ]
