"""A model with sums of several terms, whose order could depend on the timing of threads."""

import keras
from keras import layers


def export_base(path):
    """Each term of its sum has another reader, which may or may not be done with it."""
    inputs = keras.Input((6,))
    terms = [layers.Dense(128, "tanh")(inputs) for _ in range(4)]
    outputs = [layers.add(terms), *(layers.Dense(64)(each) for each in terms)]
    keras.Model(inputs, layers.concatenate(outputs)).export(path, verbose=False)


def with_skips(base):
    """On a loaded base. Its first layer's gradient and its last layer's input are sums too."""
    inputs = keras.Input((6,))
    x = layers.Dense(128, "tanh")(layers.TFSMLayer(base, trainable=False)(inputs))
    first = keras.ops.tanh(x + layers.Dense(128)(layers.Dense(128, "tanh")(x)))
    second = keras.ops.tanh(x + layers.Dense(128)(first))
    branches = [layers.Dense(128, "tanh")(second) for _ in range(3)]
    model = keras.Model(inputs, layers.Dense(1)(layers.add([first, second, *branches])))
    model.compile("adam", "mse")
    return model
