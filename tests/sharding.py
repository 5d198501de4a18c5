"""Optimizers and models that sharding could get wrong."""

import dataclasses
import functools

import keras
import models
import numpy as np
import ray
import tensorflow as tf
from keras import layers, ops, optimizers

import raydist
from raydist.worker.worker import Worker


class SignMomentum(keras.Optimizer):
    """A user's own, elementwise, with its slots in a dict."""

    def build(self, variables):
        super().build(variables)
        self.moments = {
            str(at): self.add_variable_from_reference(each, "moment")
            for at, each in enumerate(variables)
        }

    def update_step(self, gradient, variable, learning_rate):
        moment = self.moments[str(self._get_variable_index(variable))]
        self.assign(moment, ops.add(0.8 * moment, gradient))
        self.assign_sub(variable, learning_rate * self.direction(moment, variable))

    def direction(self, moment, variable):
        return ops.tanh(3 * moment)


class Normalized(SignMomentum):
    def direction(self, moment, variable):
        return moment / (ops.norm(ops.ravel(moment)) + 0.1)


class ByShape(SignMomentum):
    """Each op is elementwise, but Python has looked at the shape."""

    def direction(self, moment, variable):
        return moment / variable.shape[0]


class Centring(optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        mean = ops.mean([ops.mean(each) for each in grads])
        super().apply([each - mean for each in grads], trainable_variables)


class Counting(optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.total = self.add_variable((), name="total")

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(self.total, ops.sum(ops.square(gradient)))
        super().update_step(gradient, variable, learning_rate / (1 + self.total))


class Overflowing(layers.Dense):
    """One value of its gradient is infinite while the loss's scale is high."""

    def __init__(self, units, optimizer):
        super().__init__(units)
        self.scale = lambda: optimizer.dynamic_scale.value

    def call(self, x, training=False):
        @tf.custom_gradient
        def spoilt(bias):
            def backward(upstream):
                is_bad = (tf.range(self.units) == 0) & (self.scale() > 1024)
                return tf.where(is_bad, np.float32("inf"), upstream)

            return tf.identity(bias), backward

        return x @ self.kernel + spoilt(tf.convert_to_tensor(self.bias))


def _scaled():
    """Its first steps overflow, and later its scale grows until they do again."""
    inner = optimizers.Adam(0.01, global_clipnorm=0.4, gradient_accumulation_steps=2)
    return optimizers.LossScaleOptimizer(inner, 4096.0, dynamic_growth_steps=5)


EMA = {"use_ema": True, "ema_momentum": 0.8}
OPTIMIZERS = {
    "adamw_global_clipnorm_ema": lambda: optimizers.AdamW(
        0.01, 0.5, global_clipnorm=0.3, ema_overwrite_frequency=3, **EMA
    ),
    "lamb_clipnorm_ema": lambda: optimizers.Lamb(0.01, clipnorm=0.2, weight_decay=0.1, **EMA),
    "loss_scale_accumulation": _scaled,
    "own_elementwise": lambda: SignMomentum(0.01, clipnorm=0.3, **EMA),
    "own_norm": lambda: Normalized(0.05, gradient_accumulation_steps=2),
    "sgd": lambda: models.sgd(loss_scale_factor=8.0, clipnorm=0.3),
}


def with_the_other_optimizers():
    """Each has a layer of its own. One model takes far less time to trace than one for each."""
    rules = [
        ByShape(0.05),
        optimizers.Adam(0.01, global_clipnorm=0.3),
        optimizers.Adam(0.01, amsgrad=True, clipvalue=0.1),
        models.sgd(momentum=0.9, nesterov=True),
        optimizers.RMSprop(0.01, momentum=0.5, centered=True),
        optimizers.Adafactor(0.02, global_clipnorm=0.5),
        optimizers.Muon(0.01),
        optimizers.Adadelta(1.0),
        *(
            getattr(optimizers, name)(0.01)
            for name in ("Adagrad", "Adamax", "Ftrl", "Lion", "Nadam", "ScheduleFreeAdamW")
        ),
    ]
    x = keras.Input((6,))
    branches = [layers.Dense(11, "tanh", name=f"branch_{at}")(x) for at in range(len(rules))]
    model = keras.Model(x, layers.Dense(1)(ops.concatenate(branches, 1)))
    by_path = {f"branch_{at}/.*": rule for at, rule in enumerate(rules)}
    by_default = optimizers.SGD(0.005, momentum=0.5)
    model.compile(optimizers.MultiOptimizer(optimizers.OptimizerMap(by_default, by_path)), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def network(optimizer):
    made = optimizer()
    first = Overflowing(9, made) if hasattr(made, "inner_optimizer") else layers.Dense(9, "tanh")
    model = models.regressor(lambda: made, hidden=lambda: [first, *models.constrained()])
    # Keras's `fit` would lose the copy of the weights that ScheduleFreeAdamW starts from.
    model.optimizer.build(model.trainable_variables)
    return model


def tagger(optimizer, **options):
    """One table is used twice, and the other has 17 rows, of which most are never touched."""
    tokens = keras.Input((7,), dtype="int32")
    table = raydist.layers.ShardedEmbedding(9, 4, mask_zero=True, **options)
    other = raydist.layers.ShardedEmbedding(17, 3, "he_normal")
    x = table(tokens)
    context = ops.concatenate([table(tokens[:, :1]), other(tokens[:, 1:2])], 2)
    x = layers.Add()([x, layers.Dense(4, "tanh")(ops.tile(context, (1, 7, 1)))])
    model = keras.Model(tokens, layers.Dense(3)(x))
    model.compile(
        optimizer(), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"]
    )
    return model


class Clipping(keras.Model):
    """It is built by its first batch, and its own step takes a norm of all gradients."""

    def __init__(self):
        super().__init__()
        self.table, self.out = raydist.layers.ShardedEmbedding(12, 4), layers.Dense(1)

    def call(self, tokens):
        return self.out(ops.mean(self.table(tokens), 1))

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x))
        grads = tf.clip_by_global_norm(tape.gradient(loss, self.trainable_weights), 0.5)[0]
        self.optimizer.apply(grads, self.trainable_weights)
        self._loss_tracker.update_state(loss, sample_weight=tf.shape(x)[0])
        return {"loss": self._loss_tracker.result()}


def _tagging(optimizer, accumulate=1, **options):
    model_fn = functools.partial(tagger, optimizer, **options)
    return models.Case(model_fn, ("tokens",), "tags", rows=53, accumulate=accumulate)


TABLES = {
    "table_adam_global_clipnorm": _tagging(lambda: optimizers.Adam(0.01, global_clipnorm=0.2)),
    "table_adam_clipnorm_ema": _tagging(lambda: optimizers.Adam(0.01, clipnorm=0.05, **EMA)),
    "table_regularizer_constraint_accumulate": _tagging(
        lambda: models.sgd(momentum=0.9),
        accumulate=2,
        embeddings_regularizer=keras.regularizers.L1L2(0.01, 0.1),
        embeddings_constraint=keras.constraints.MaxNorm(0.06, axis=1),
    ),
    "table_own_optimizer_short": dataclasses.replace(_tagging(lambda: SignMomentum(0.01)), rows=49),
}
models.CASES["table_own_step"] = models.Case(
    functools.partial(models.subclassed, Clipping, optimizer=lambda: optimizers.Adagrad(0.1)),
    ("tokens",),
)
models.CASES.update(TABLES)
models.CASES.update(
    {
        f"sharded_{name}": models.Case(
            functools.partial(network, optimizer), rows=53, batch_size=11
        )
        for name, optimizer in OPTIMIZERS.items()
    }
)
models.CASES["sharded_the_others"] = models.Case(with_the_other_optimizers, rows=53, batch_size=11)


def recommender(rows=1000, optimizer=lambda: optimizers.Adam(0.01), **options):
    """The tokens' rows lie all over the table."""
    tokens = keras.Input((7,), dtype="int32")
    table = raydist.layers.ShardedEmbedding(rows, 16, name="table", **options)
    hidden = layers.Dense(8, "tanh")(layers.Flatten()(table(tokens * (rows // 9))))
    model = keras.Model(tokens, layers.Dense(1)(hidden))
    model.compile(optimizer(), "mse")
    return model


# 38 MB with its slots, which is too much for the driver.
models.CASES["large"] = LARGE = models.Case(functools.partial(recommender, 200_000), ("tokens",))
models.CASES["recommender"] = SMALL = models.Case(recommender, ("tokens",))


def with_tiny_tables():
    """They have fewer rows than there are workers."""
    tokens = keras.Input((7,), dtype="int32")
    found = [raydist.layers.ShardedEmbedding(rows, 4)(tokens % rows) for rows in (1, 2)]
    model = keras.Model(tokens, layers.Dense(1)(layers.Flatten()(ops.concatenate(found, 2))))
    model.compile(optimizers.Adam(0.01, global_clipnorm=0.3), "mse")
    return model


models.CASES["table_tiny"] = TINY = models.Case(with_tiny_tables, ("tokens",))


def with_frozen_base():
    """A fixture was written from it, so it never changes."""
    table = raydist.layers.ShardedEmbedding(10, 4, name="table")
    base = [layers.Flatten(), layers.Dense(150, "tanh", trainable=False)]
    model = keras.Sequential([keras.Input((7,), dtype="int32"), table, *base, layers.Dense(1)])
    model.compile(optimizers.Adam(0.01, **EMA), "mse")
    return model


models.CASES["table_frozen"] = FROZEN = models.Case(with_frozen_base, ("tokens",))


class Paired(layers.Dense):
    """It takes each row as two."""

    def call(self, x):
        return ops.mean(super().call(ops.stack([x, x * x], 1)), 1)


class TwiceOnTheChief(layers.Dense):
    """The same function everywhere, but on the chief its gradient is a sum of two products."""

    def __init__(self, *args):
        super().__init__(*args)
        self.is_chiefs = getattr(tf.distribute.get_strategy().cluster_resolver, "task_id", 1) == 0

    def call(self, x):
        if self.is_chiefs:
            return (super().call(x) + super().call(x)) / 2
        return super().call(x)


def with_a_large_matrix(kind):
    """Three replicas cut it in the middle of rows."""
    hidden = [layers.Dense(1300, "tanh"), kind(1301, "tanh")]
    return models.regressor(
        lambda: models.sgd(momentum=0.9, global_clipnorm=0.5), hidden=lambda: hidden
    )


# The first batch has more values in its rows than the matrix has, and the second far fewer.
for kind in (layers.Dense, Paired, TwiceOnTheChief):
    models.CASES[f"matrix_{kind.__name__}"] = models.Case(
        functools.partial(with_a_large_matrix, kind), rows=753, batch_size=700
    )


def with_large_matrices():
    hidden = [layers.Dense(units, "tanh") for units in (1100, 1101, 1102)]
    return models.regressor(lambda: models.sgd(momentum=0.9), hidden=lambda: hidden)


models.CASES["matrices"] = models.Case(with_large_matrices, rows=25, batch_size=12)


def on_workers(trainer, fn):
    """`fn(a worker's built model)`, by rank."""
    trainer._executor.group.call(Worker.devices)
    group = getattr(trainer._executor.group, "real", trainer._executor.group)
    return ray.get(
        [each.__ray_call__.remote(lambda x: fn(x._worker._engine.built)) for each in group._actors]
    )


def bytes_held(trainer):
    """For each worker, by group, what its variables take."""

    def measure(built):
        from raydist.engine.comm import copies

        return {
            group: sum(
                np.asarray(copy).nbytes
                for each in named.values()
                for copy in copies.local_copies(each)
            )
            for group, named in built.variables.groups.items()
        }

    return on_workers(trainer, measure)
