"""Small models and data. The cases are made of things that distribution could get wrong."""

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np
import parts
from keras import layers, losses, ops, optimizers

import raydist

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


def classifier(optimizer=sgd):
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(3, "softmax")]
    )
    model.compile(
        optimizer(),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        weighted_metrics=["accuracy"],
    )
    return model


def detector(optimizer=sgd):
    model = keras.Sequential(
        [keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(1, "sigmoid")]
    )
    metrics = [keras.metrics.AUC(name="auc"), keras.metrics.Precision(name="precision"), "accuracy"]
    model.compile(optimizer(), "binary_crossentropy", metrics=metrics)
    return model


def tagger(reduction="sum_over_batch_size"):
    model = keras.Sequential(
        [
            keras.Input((7,), dtype="int32"),
            layers.Embedding(9, 4, mask_zero=True),
            layers.Dense(4, "tanh"),
            layers.Dense(3),
        ]
    )
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, reduction=reduction)
    model.compile(optimizers.SGD(0.3), loss, metrics=["accuracy"])
    return model


MASKED = ("sum_over_batch_size", "mean_with_sample_weight", "sum")


def masked_heads():
    """A head for each way to reduce a masked loss. The first is behind a recurrent layer."""
    tokens = keras.Input((7,), dtype="int32")
    embedded = layers.Embedding(9, 4, mask_zero=True)(tokens)
    middles = layers.GRU(4, return_sequences=True), layers.Dense(4, "tanh"), layers.Dense(4, "tanh")
    heads = {
        name: layers.Dense(3, name=name)(middle(embedded))
        for name, middle in zip(MASKED, middles, strict=True)
    }
    model = keras.Model(tokens, heads)
    model.compile(
        optimizers.SGD(0.3),
        {name: losses.SparseCategoricalCrossentropy(True, reduction=name) for name in MASKED},
        loss_weights=dict.fromkeys(MASKED, 1.0) | {"sum": 0.03},
        metrics={name: ["accuracy"] for name in MASKED},
    )
    return model


REDUCTIONS = {str(each): each for each in (*MASKED, "mean", None)}


def reducing_heads():
    """Inputs and outputs go by name. There is a head for each way to reduce a loss, and one more."""
    inputs = {"x": keras.Input((6,), name="x"), "extra": keras.Input((2,), name="extra")}
    dense, norm = normed()
    hidden = layers.Activation("tanh")(norm(dense(layers.Concatenate()(list(inputs.values())))))
    heads = {name: layers.Dense(1, name=name)(hidden) for name in REDUCTIONS}
    model = keras.Model(inputs, heads | {"kind": layers.Dense(3, "softmax", name="kind")(hidden)})
    squared = {name: losses.MeanSquaredError(each) for name, each in REDUCTIONS.items()}
    model.compile(
        optimizers.SGD(0.01, use_ema=True, ema_momentum=0.8, ema_overwrite_frequency=3),
        squared | {"kind": "sparse_categorical_crossentropy"},
        loss_weights=dict.fromkeys(heads, 0.5) | {"sum": 0.05, "None": 0.05, "kind": 2.0},
        metrics={"mean": ["mae"], "kind": ["accuracy"]},
    )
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


def with_words(words):
    lookup = layers.StringLookup(vocabulary=words)
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, layers.Embedding(3, 1)])
    model.compile("sgd", "mse")
    return model


def two_heads(optimizer=sgd):
    inputs = {"x": keras.Input((6,), name="x"), "extra": keras.Input((2,), name="extra")}
    hidden = layers.Dense(8, "tanh")(layers.Concatenate()(list(inputs.values())))
    outputs = {
        "value": layers.Dense(1, name="value")(hidden),
        "kind": layers.Dense(3, "softmax", name="kind")(hidden),
    }
    model = keras.Model([*inputs.values()], [*outputs.values()])
    model.compile(
        optimizer(),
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


def subclassed(kind=Subclassed, loss="mse", optimizer=sgd):
    model = kind()
    model.compile(optimizer(), loss)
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


def _mixed_layers():
    return [*regularized(), *constrained(), Penalized(8, "tanh"), *frozen()]


def _adamw():
    return optimizers.AdamW(0.01, weight_decay=0.5, clipnorm=0.3, use_ema=True, ema_momentum=0.8)


def _noise_and_norms():
    return [
        layers.Dense(7, use_bias=False),
        # With Keras's epsilon, a batch of two rows would make a large gap of any rounding.
        layers.BatchNormalization(momentum=0.8, epsilon=0.3),
        layers.Dropout(0.3),
        layers.GaussianNoise(0.1),
        layers.GaussianDropout(0.1),
        layers.AlphaDropout(0.1),
        *frozen(),
        layers.BatchNormalization(center=False, epsilon=0.3),
        parts.Drawing(parts.DRAWS["unseeded"]),
    ]


def _draws():
    return [layers.Dense(5, "tanh"), *(parts.Drawing(draw) for draw in parts.DRAWS.values())]


def sequences():
    """Masked batch norm, and each kind of dropout that a sequence can have."""
    tokens = keras.Input((7,), dtype="int32")
    # Batch norm scales the default's tiny embeddings up, and their rounding too: a change in their
    # last bit then moves Keras's own result by up to 5e-6.
    start = keras.initializers.RandomUniform(-1, 1)
    x = layers.BatchNormalization()(layers.Embedding(9, 4, start, mask_zero=True)(tokens))
    x = layers.SpatialDropout1D(0.2)(x)
    x = layers.MultiHeadAttention(2, 3, dropout=0.3, use_bias=False)(x, x) + x
    x = layers.GRU(3, dropout=0.2, recurrent_dropout=0.2)(x)
    model = keras.Model(tokens, layers.Dense(1)(x))
    model.compile(sgd(), "mse")
    return model


def augmented():
    return [
        layers.Dense(48, "sigmoid", trainable=False),
        layers.Reshape((4, 4, 3)),
        layers.RandomFlip(),
        layers.RandomRotation(0.1),
        layers.RandomZoom(0.2),
        layers.RandomTranslation(0.2, 0.2),
        layers.RandomContrast(0.2, (0, 1)),
        layers.RandomBrightness(0.2, (0, 1)),
        layers.RandomErasing(0.5, value_range=(0, 1)),
        layers.RandomCrop(3, 3),
        layers.Conv2D(3, 2, use_bias=False),
        layers.BatchNormalization(),
        layers.SpatialDropout2D(0.2),
        layers.GlobalAveragePooling2D(),
    ]


def coupled_heads():
    """A head for each loss that couples rows, and each kind of metric that doesn't split."""
    x = keras.Input((6,))
    hidden = parts.Adding(parts.averaged)(parts.Adding(parts.summed)(layers.Dense(8, "tanh")(x)))
    hidden = parts.Centring(gathers=True)(hidden)
    model = keras.Model(x, {name: layers.Dense(1, name=name)(hidden) for name in COUPLED})
    whole = [parts.worst(), parts.least(), parts.Median(), parts.root_mean_square]
    model.compile(
        optimizers.SGD(0.01),
        {name: getattr(parts, name) for name in COUPLED},
        metrics={"spread": [*whole, parts.Smoothed(), "mae"]},
    )
    return model


class CoupledLoss(Subclassed):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return 0.05 * parts.spread(y, y_pred) + 0.001 * ops.sum(ops.square(x["extra"] - y_pred))


COUPLED = ("spread", "contrastive", "dice", "plain_mean")
_BOTH = ("x", "extra")

# Each runs on several layouts of workers. Tracing is most of the cost, so a case holds several things.
# Adam and clipping would hide a gradient of the wrong scale, so what decides the scale gets plain SGD.
GRID = {
    "layers_momentum_uneven": Case(
        _with(optimizer=lambda: sgd(momentum=0.9), hidden=_mixed_layers), rows=53, batch_size=11
    ),
    "accumulate_global_clipnorm": Case(
        _with(optimizer=lambda: sgd(global_clipnorm=0.5), hidden=regularized), accumulate=3
    ),
    "accumulate_masked_short": _tagging(accumulate=2, rows=50),
    "sample_weights_nesterov": Case(
        functools.partial(classifier, lambda: sgd(momentum=np.float64(0.9), nesterov=True)),
        label="kind",
        weight="w",
    ),
    "class_weights_schedule": Case(
        functools.partial(
            classifier, lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 5, 0.5))
        ),
        label="kind",
        class_weight={0: 0.2, 1: 1.0, 2: 4.0},
    ),
    "reductions_batch_norm_ema_overwrite": Case(
        reducing_heads,
        _BOTH,
        dict.fromkeys(REDUCTIONS, "value") | {"kind": "kind"},
        weight=dict.fromkeys(REDUCTIONS, "w"),
        rows=55,
        batch_size=11,
    ),
    "masked_heads": Case(
        masked_heads,
        ("tokens",),
        dict.fromkeys(MASKED, "tags"),
        weight={"mean_with_sample_weight": "token_w"},
    ),
    "heads_listed_clipvalue": Case(
        functools.partial(two_heads, lambda: sgd(clipvalue=0.1)),
        _BOTH,
        {"value": "value", "kind": "kind"},
        weight="w",
        rows=51,
        eager_oracle=True,
    ),
    "subclassed_adamw_clipnorm_ema": Case(functools.partial(subclassed, optimizer=_adamw), _BOTH),
    "compute_loss": Case(
        functools.partial(subclassed, OwnLoss, None), _BOTH, rows=53, batch_size=11
    ),
    "sparse_momentum_short": _embedding(lambda: sgd(momentum=0.9, clipnorm=0.5), rows=49),
    "sparse_uneven": _embedding(_adam(), rows=53),
    "worker_without_rows": Case(_with(hidden=lambda: [*normed(), Fragile()]), rows=50),
    "batch_of_one": Case(
        _with(hidden=lambda: [layers.Dense(8, "tanh"), Fragile()]), rows=5, batch_size=1
    ),
    "noise_batch_norm_short": Case(_with(hidden=_noise_and_norms), rows=46, batch_size=11),
    "every_draw_short": Case(_with(hidden=_draws), rows=45, batch_size=11),
    "coupled_short": Case(
        coupled_heads,
        label=dict.fromkeys(COUPLED, "value"),
        rows=46,
        batch_size=11,
        eager_oracle=True,
    ),
    "sorted_labels_gradient_accumulation": Case(
        functools.partial(detector, _adam(gradient_accumulation_steps=3)),
        label="flag",
        sort_by="flag",
        rows=150,
        batch_size=30,
    ),
}

# With simpler ones, for tests of something else.
CASES = GRID | {
    "sequences": Case(sequences, ("tokens",), rows=46, batch_size=11),
    "augmented": Case(_with(hidden=augmented), rows=46, batch_size=11),
    "coupled_compute_loss": Case(
        functools.partial(subclassed, CoupledLoss, None), _BOTH, rows=46, batch_size=11
    ),
    "accumulate_draws": Case(
        _with(hidden=lambda: [*_draws()[:6], layers.Dropout(0.2), parts.Adding(parts.summed)]),
        rows=46,
        batch_size=11,
        accumulate=2,
    ),
    "xla_dropout_maximum": Case(
        lambda: regressor(
            hidden=lambda: [layers.Dense(7), layers.Dropout(0.3), layers.GaussianNoise(0.1)],
            metrics=[parts.worst()],
            jit_compile=True,
        ),
        rows=45,
        batch_size=11,
    ),
    "adam": Case(_with(optimizer=_adam())),
    "ema": Case(_with(optimizer=_adam(use_ema=True, ema_momentum=0.8))),
    "reduction_mean": Case(_reduction("mean"), weight="w", rows=55, batch_size=11),
    "reduction_sum": Case(_reduction("sum"), weight="w", rows=55, batch_size=11),
    "masked_weighted": _tagging("mean_with_sample_weight", weight="token_w"),
    "sorted_labels": Case(detector, label="flag", sort_by="flag", rows=150, batch_size=30),
    "sparse_adam": _embedding(_adam()),
}
