"""A train_step that centres its kernels' gradients, damps its biases' and clips them all by norm."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(15)
rng = np.random.default_rng(15)
x = rng.normal(size=(33, 4)).astype("float32")
y = x @ rng.normal(0, 0.5, (4, 2)).astype("float32")


class Careful(keras.Model):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            guesses = self(x, training=True)
            loss = self.compute_loss(x, y, guesses)
        gradients = [
            gradient - tf.reduce_mean(gradient, axis=0) if gradient.ndim > 1 else gradient / 2
            for gradient in tape.gradient(loss, self.trainable_variables)
        ]
        gradients, norm = tf.clip_by_global_norm(gradients, 1.0)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        for metric in self.metrics:
            if metric.name == "loss":
                metric.update_state(loss)
        return {**self.compute_metrics(x, y, guesses), "gradient_norm": norm}


inputs = keras.Input((4,))
hidden = keras.layers.Dense(6, activation="tanh", kernel_regularizer=keras.regularizers.L2(0.01))
model = Careful(inputs, keras.layers.Dense(2)(hidden(inputs)))
model.compile(optimizer=keras.optimizers.SGD(0.1, momentum=0.7), loss="mse", metrics=["mae"])

norms = []
watcher = keras.callbacks.LambdaCallback(
    on_train_batch_end=lambda batch, logs: norms.append(float(logs["gradient_norm"]))
)
history = model.fit(x, y, batch_size=13, epochs=3, shuffle=False, callbacks=[watcher], verbose=0)

observed = {"norms": norms}
