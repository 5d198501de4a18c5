"""Compiled models at realistic sizes, each with a batch, for measuring how well steps are divided."""

import keras
import numpy as np
import tensorflow as tf
from keras import applications, layers, ops

ROWS = 32
MODELS = {}


def entered(make):
    MODELS[make.__name__] = make
    return make


def images(size, channels=3, rows=ROWS):
    return np.zeros((rows, size, size, channels), "float32")


def labels(*shape):
    return np.ones((ROWS, *shape), "int32")


def classifier(model, x, y):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return model, x, y


def application(make):
    return lambda: classifier(make(weights=None, classifier_activation=None), images(224), labels())


MODELS.update(
    resnet=application(applications.ResNet50),
    mobilenet=application(applications.MobileNetV3Small),
    efficientnet=application(applications.EfficientNetB0),
    convnext=application(applications.ConvNeXtTiny),
)


class Positions(layers.Layer):
    def __init__(self, length, width):
        super().__init__()
        self.table, self.supports_masking = layers.Embedding(length, width), True

    def call(self, x):
        return x + self.table(ops.arange(ops.shape(x)[1]))


@entered
def transformer():
    tokens = keras.Input((None,), dtype="int32")
    x = Positions(128, 256)(layers.Embedding(8000, 256, mask_zero=True)(tokens))
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, 64, dropout=0.1)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization()(x + attended)
        x = layers.LayerNormalization()(x + layers.Dense(256)(layers.Dense(1024, "gelu")(x)))
    return classifier(keras.Model(tokens, layers.Dense(8000)(x)), labels(128), labels(128))


@entered
def lstm():
    recurrent = [
        layers.Bidirectional(layers.LSTM(128, return_sequences=True)),
        layers.GRU(128, dropout=0.1),
    ]
    inputs = [keras.Input((None,), dtype="int32"), layers.Embedding(8000, 128, mask_zero=True)]
    return classifier(
        keras.Sequential([*inputs, *recurrent, layers.Dense(2)]), labels(100), labels()
    )


@entered
def ctc():
    model = keras.Sequential(
        [
            keras.Input((200, 64)),
            layers.Conv1D(64, 5, dilation_rate=2, padding="same", activation="relu"),
            layers.Bidirectional(layers.LSTM(128, return_sequences=True)),
            layers.Dense(30),
        ]
    )
    model.compile("adam", keras.losses.CTC())
    return model, np.zeros((ROWS, 200, 64), "float32"), labels(20)


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        rising = [layers.Conv2DTranspose(n, 4, 2, "same", activation="relu") for n in (128, 64, 3)]
        start = [keras.Input((128,)), layers.Dense(8 * 8 * 128), layers.Reshape((8, 8, 128))]
        self.forger = keras.Sequential([*start, layers.BatchNormalization(), *rising])
        falling = [layers.Conv2D(n, 4, 2, "same", activation="leaky_relu") for n in (64, 128, 128)]
        self.critic = keras.Sequential(
            [keras.Input((64, 64, 3)), *falling, layers.Flatten(), layers.Dense(1)]
        )
        self.optimizers = [keras.optimizers.Adam(), keras.optimizers.Adam()]
        self.built = True

    def forge(self, count):
        return self.forger(tf.random.normal((count, 128)), training=True)

    def train_step(self, real):
        count, entropy = ops.shape(real)[0], keras.losses.BinaryCrossentropy(from_logits=True)
        both = ops.concatenate([self.forge(count), real])
        truth = ops.concatenate([ops.ones((count, 1)), ops.zeros((count, 1))])
        truth += 0.05 * tf.random.uniform(tf.shape(truth))
        losses = {
            "critic": lambda: entropy(truth, self.critic(both)),
            "forger": lambda: entropy(ops.zeros((count, 1)), self.critic(self.forge(count))),
        }
        logs = {}
        for optimizer, (name, loss_of) in zip(self.optimizers, losses.items(), strict=True):
            with tf.GradientTape() as tape:
                logs[name] = loss_of()
            weights = getattr(self, name).trainable_weights
            optimizer.apply(tape.gradient(logs[name], weights), weights)
        return logs


@entered
def gan():
    model = Gan()
    model.compile()
    return model, images(64), None


class Diffusion(keras.Model):
    def __init__(self):
        super().__init__()
        noisy, times = keras.Input((64, 64, 3)), keras.Input((1, 1, 1))
        embedded = layers.UpSampling2D(64)(layers.Dense(32, "swish")(times))
        top = layers.Concatenate()([layers.Conv2D(32, 1)(noisy), embedded])
        x = layers.Conv2D(96, 3, padding="same")(layers.AveragePooling2D(2)(top))
        x = layers.Conv2D(96, 3, padding="same")(layers.GroupNormalization(8)(x))
        x = layers.Concatenate()([layers.UpSampling2D(interpolation="bilinear")(x), top])
        self.network = keras.Model([noisy, times], layers.Conv2D(3, 3, padding="same")(x))
        self.seeds, self.built = keras.random.SeedGenerator(0), True

    def train_step(self, clean):
        noise = keras.random.normal(ops.shape(clean), seed=self.seeds)
        times = keras.random.uniform((ops.shape(clean)[0], 1, 1, 1), seed=self.seeds)
        with tf.GradientTape() as tape:
            noisy = ops.cos(times) * clean + ops.sin(times) * noise
            loss = ops.mean(ops.abs(self.network([noisy, times], training=True) - noise))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@entered
def diffusion():
    model = Diffusion()
    model.compile("adam")
    return model, images(64), None


class Contrastive(keras.Model):
    """It learns from many images with no labels and a few with, which one encoder takes together."""

    def __init__(self):
        super().__init__()
        self.augment = keras.Sequential(
            [
                keras.Input((96, 96, 3)),
                layers.RandomFlip("horizontal"),
                layers.RandomTranslation(0.1, 0.1),
                layers.RandomZoom(0.2),
            ]
        )
        falling = [layers.Conv2D(128, 3, 2, activation="relu") for _ in range(4)]
        self.encoder = keras.Sequential(
            [keras.Input((96, 96, 3)), *falling, layers.Flatten(), layers.Dense(128)]
        )
        self.probe = keras.Sequential([keras.Input((128,)), layers.Dense(10)])
        self.built = True

    def train_step(self, batch):
        unlabelled, (labelled, classes) = batch
        both, entropy = ops.concatenate([unlabelled, labelled]), ops.sparse_categorical_crossentropy
        with tf.GradientTape() as tape:
            one, other = (
                ops.normalize(self.encoder(self.augment(both, training=True))) for _ in range(2)
            )
            likeness, own = one @ ops.transpose(other) / 0.1, ops.arange(ops.shape(both)[0])
            loss = sum(ops.mean(entropy(own, x, True)) for x in (likeness, ops.transpose(likeness)))
            loss += ops.mean(entropy(classes, self.probe(self.encoder(labelled)), True))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@entered
def contrastive():
    model = Contrastive()
    model.compile("adam")
    batch = images(96, rows=100), (images(96), labels())
    return model, tf.data.Dataset.from_tensors(batch), None
