"""Small models and data. Each case is one thing that distribution could get wrong."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import layers, losses, ops, optimizers

STEPS = 20


def table(rows, seed=0):
    """Every column that a case may need."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 6)).astype("float32")
    signal = x @ rng.normal(size=6) + rng.normal(size=rows)
    # Lengths rise within each batch, so each worker holds a different number of tokens.
    lengths = 1 + np.arange(rows) % 12 // 2
    tokens = rng.integers(1, 9, size=(rows, 7)) * (np.arange(7) < lengths[:, None])
    return {
        "x": x,
        "extra": rng.normal(size=(rows, 2)).astype("float32"),
        "tokens": tokens,
        "value": signal.astype("float32")[:, None],
        "kind": np.digitize(signal, [-1, 1]),
        "flag": (signal > 0).astype("float32"),
        "tags": rng.integers(0, 3, size=(rows, 7)),
        "w": rng.uniform(0.1, 3, size=rows).astype("float32"),
        "token_w": rng.uniform(0.1, 3, size=(rows, 7)).astype("float32"),
    }


def sgd(**options):
    return optimizers.SGD(0.05, **options)


def regressor(
    optimizer=sgd, loss=lambda: "mse", hidden=lambda: [layers.Dense(8, "tanh")], **options
):
    model = keras.Sequential([keras.Input((6,)), *hidden(), layers.Dense(1)])
    model.compile(optimizer(), loss(), **{"metrics": ["mae"], **options})
    return model


def classifier():
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(3, "softmax")]
    )
    model.compile(
        sgd(),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        weighted_metrics=["accuracy"],
    )
    return model


def detector():
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(1, "sigmoid")]
    )
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision"), "accuracy"]
    model.compile(sgd(), "binary_crossentropy", metrics=metrics)
    return model


def tagger(reduction="sum_over_batch_size", recurrent=False):
    middle = layers.GRU(4, return_sequences=True) if recurrent else layers.Dense(4, "tanh")
    model = keras.Sequential(
        [
            keras.Input((7,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            middle,
            layers.Dense(3),
        ]
    )
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    model.compile(optimizers.SGD(0.01 if reduction == "sum" else 0.3), loss, metrics=["accuracy"])
    return model


def embedder(optimizer):
    model = keras.Sequential(
        [
            keras.Input((7,), dtype="int32"),
            layers.Embedding(12, 4),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    model.compile(optimizer(), "mse")
    return model


def two_heads(as_dict=False):
    inputs = {"x": keras.Input((6,), name="x"), "extra": keras.Input((2,), name="extra")}
    hidden = layers.Dense(8, "tanh")(layers.Concatenate()(list(inputs.values())))
    outputs = {
        "value": layers.Dense(1, name="value")(hidden),
        "kind": layers.Dense(3, "softmax", name="kind")(hidden),
    }
    model = (
        keras.Model(inputs, outputs)
        if as_dict
        else keras.Model([*inputs.values()], [*outputs.values()])
    )
    model.compile(
        sgd(),
        {
            "value": losses.MeanSquaredError("mean_with_sample_weight"),
            "kind": "sparse_categorical_crossentropy",
        },
        loss_weights={"value": 0.3, "kind": 2.0},
        metrics={"value": ["mae"], "kind": ["accuracy"]},
    )
    return model


class Penalized(layers.Dense):
    """Adds a mean over rows and a penalty on weights."""

    def call(self, x):
        y = super().call(x)
        self.add_loss(0.3 * ops.mean(ops.square(y - 0.5)))
        self.add_loss(0.02 * ops.sum(ops.abs(self.kernel)))
        return y


class Fragile(layers.Layer):
    """Gives NaN, or fails, on a batch with no rows. It also counts the rows that it sees."""

    def __init__(self):
        super().__init__()
        self.seen = keras.metrics.Sum(name="seen")

    def call(self, x):
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        self.seen.update_state(ops.ones_like(x[:, 0]))
        return ops.reshape(ops.reshape(x, (ops.shape(x)[0], -1)), (-1, x.shape[-1]))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = layers.Dense(8, "tanh"), layers.Dense(1)

    def call(self, inputs):
        return self.out(self.hidden(ops.concatenate([inputs["x"], inputs["extra"]], axis=1)))


class OwnLoss(Subclassed):
    def __init__(self):
        super().__init__()
        self.tracker = keras.metrics.Mean(name="quartic")
        self.summed = losses.MeanAbsoluteError(reduction="sum")

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        quartic = ops.mean(ops.power(y - y_pred, 4))
        self.tracker.update_state(quartic)
        penalty = ops.sum(ops.square(self.out.kernel))
        return 0.01 * quartic + 0.05 * self.summed(y, y_pred) + 0.1 * penalty


def subclassed(kind=Subclassed, loss="mse"):
    model = kind()
    model.compile(sgd(), loss)
    return model


def regularized():
    dense = layers.Dense(
        8, "tanh", kernel_regularizer=keras.regularizers.L1L2(0.01, 0.05), activity_regularizer="l2"
    )
    return [dense]


def constrained():
    limit = keras.constraints.MaxNorm(0.5)
    return [layers.Dense(8, "tanh", kernel_constraint=limit, bias_constraint="non_neg")]


def frozen():
    return [layers.Dense(8, "tanh", trainable=False), layers.BatchNormalization(trainable=False)]


def normed(synchronized=True):
    return [
        layers.Dense(8, use_bias=False),
        layers.BatchNormalization(synchronized=synchronized, momentum=0.8),
    ]


def noisy():
    """Dropout, Adam and a schedule: all the state that a resumed job must get back."""
    return regressor(
        lambda: optimizers.Adam(optimizers.schedules.CosineDecay(0.02, 40)),
        hidden=lambda: [layers.Dense(8, "tanh"), layers.Dropout(0.3), layers.BatchNormalization()],
    )


@dataclasses.dataclass(frozen=True)
class Case:
    """By default, 20 steps are 4 epochs of 5 batches that every layout divides evenly."""

    model_fn: Callable
    features: tuple = ("x",)
    label: object = "value"
    weight: object = None
    class_weight: dict | None = None
    rows: int = 60
    batch_size: int = 12
    accumulate: int = 1
    sort_by: str | None = None
    # Traced, Keras's loss for each output weighs a short batch like a full one. Eagerly it's right.
    eager_oracle: bool = False

    def columns(self):
        columns = table(self.rows)
        order = np.argsort(columns[self.sort_by], kind="stable") if self.sort_by else slice(None)
        return {name: values[order] for name, values in columns.items()}

    def input(self):
        import raydist

        return raydist.Input(
            self.columns(),
            batch_size=self.batch_size,
            features=self.features,
            label=self.label,
            weight=self.weight,
            class_weight=self.class_weight,
        )


def _with(**options):
    return functools.partial(regressor, **options)


def _reduction(name):
    return _with(optimizer=lambda: optimizers.SGD(0.01), loss=lambda: losses.MeanSquaredError(name))


def _tagging(*args, **options):
    return Case(functools.partial(tagger, *args), ("tokens",), "tags", **options)


def _embedding(optimizer, **options):
    return Case(functools.partial(embedder, optimizer), ("tokens",), **options)


def _adam(**options):
    return lambda: optimizers.Adam(0.01, **options)


_BOTH = ("x", "extra")
_HEADS = {"value": "value", "kind": "kind"}
_REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", None)
_fragile = _with(hidden=lambda: [*normed(), Fragile()])

CASES = {
    "momentum": Case(_with(optimizer=lambda: sgd(momentum=0.9))),
    "nesterov": Case(_with(optimizer=lambda: sgd(momentum=np.float64(0.9), nesterov=True))),
    "adam": Case(_with(optimizer=_adam())),
    "adamw": Case(_with(optimizer=lambda: optimizers.AdamW(0.01, weight_decay=0.5))),
    "schedule": Case(
        _with(optimizer=lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 5, 0.5)))
    ),
    "ema": Case(_with(optimizer=_adam(use_ema=True, ema_momentum=0.8))),
    "ema_overwrite": Case(
        _with(optimizer=lambda: sgd(use_ema=True, ema_momentum=0.8, ema_overwrite_frequency=3))
    ),
    "clipnorm": Case(_with(optimizer=lambda: sgd(clipnorm=0.3))),
    "clipvalue": Case(_with(optimizer=lambda: sgd(clipvalue=0.1))),
    "global_clipnorm": Case(_with(optimizer=lambda: sgd(global_clipnorm=0.5))),
    "gradient_accumulation_steps": Case(_with(optimizer=_adam(gradient_accumulation_steps=3))),
    "accumulate": Case(
        _with(optimizer=lambda: sgd(global_clipnorm=0.5), hidden=regularized), accumulate=3
    ),
    "accumulate_masked_short": _tagging(accumulate=2, rows=50),
    "regularizers": Case(_with(hidden=regularized)),
    "add_loss": Case(_with(hidden=lambda: [Penalized(8, "tanh")]), rows=55, batch_size=11),
    "constraints": Case(_with(hidden=constrained)),
    "frozen": Case(_with(hidden=frozen)),
    "sample_weights": Case(classifier, label="kind", weight="w"),
    "class_weights": Case(classifier, label="kind", class_weight={0: 0.2, 1: 1.0, 2: 4.0}),
    **{
        f"reduction_{name}": Case(_reduction(name), weight="w", rows=55, batch_size=11)
        for name in _REDUCTIONS
    },
    "masked_recurrent": _tagging("sum_over_batch_size", True),
    "masked_weighted": _tagging("mean_with_sample_weight", weight="token_w"),
    "masked_sum": _tagging("sum"),
    "two_heads_listed": Case(two_heads, _BOTH, _HEADS, weight="w", rows=51, eager_oracle=True),
    "two_heads_named": Case(
        functools.partial(two_heads, True), _BOTH, _HEADS, weight={"value": "w"}
    ),
    "subclassed": Case(subclassed, _BOTH),
    "compute_loss": Case(
        functools.partial(subclassed, OwnLoss, None), _BOTH, rows=53, batch_size=11
    ),
    "sparse_adam": _embedding(_adam()),
    "sparse_momentum_short": _embedding(lambda: sgd(momentum=0.9, clipnorm=0.5), rows=49),
    "sparse_uneven": _embedding(_adam(), rows=53),
    "sync_batch_norm": Case(_with(hidden=normed), rows=55, batch_size=11),
    "undivided_batch": Case(regressor, rows=35, batch_size=7),
    "short_last_batch": Case(regressor, rows=53),
    "worker_without_rows": Case(_fragile, rows=50),
    "batch_of_one": Case(
        _with(hidden=lambda: [layers.Dense(8, "tanh"), Fragile()]), rows=5, batch_size=1
    ),
    "sorted_labels": Case(detector, label="flag", sort_by="flag", rows=150, batch_size=30),
}
