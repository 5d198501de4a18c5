"""A masked LSTM on sentences bucketed by length, so that batches vary in both rows and width."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(9)
rng = np.random.default_rng(9)
lengths = rng.permutation(np.concatenate([rng.integers(1, 5, 16), rng.integers(5, 10, 8)]))
sentences = [rng.integers(1, 12, length).astype("int32") for length in lengths]


def examples():
    for sentence in sentences:
        yield sentence, np.float32(sentence.mean() > 6)


signature = (tf.TensorSpec([None], tf.int32), tf.TensorSpec([], tf.float32))
dataset = tf.data.Dataset.from_generator(examples, output_signature=signature)
dataset = dataset.bucket_by_sequence_length(
    lambda sentence, label: tf.shape(sentence)[0], bucket_boundaries=[5], bucket_batch_sizes=[11, 7]
)

model = keras.Sequential(
    [
        keras.Input((None,), dtype="int32"),
        layers.Embedding(12, 4, mask_zero=True),
        layers.LSTM(4),
        layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.SGD(0.3, momentum=0.8), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(dataset, epochs=2, verbose=0)
