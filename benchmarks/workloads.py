"""The training steps that overhead.py times."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

Step = Callable[[], tf.Tensor]


def mlp() -> Step:
    layers = [keras.layers.Dense(256, activation="relu") for _ in range(3)]
    model = keras.Sequential([keras.Input([128]), *layers, keras.layers.Dense(10)])
    return _classifier_step(model, tf.random.normal([128, 128]))


def transformer() -> Step:
    inputs = x = keras.Input([32, 64])
    for _ in range(2):
        attended = keras.layers.MultiHeadAttention(num_heads=4, key_dim=16)(x, x)
        x = keras.layers.LayerNormalization()(x + attended)
        expanded = keras.layers.Dense(256, activation="gelu")(x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(64)(expanded))
    logits = keras.layers.Dense(10)(keras.layers.GlobalAveragePooling1D()(x))
    return _classifier_step(keras.Model(inputs, logits), tf.random.normal([16, 32, 64]))


def cnn() -> Step:
    model = keras.Sequential(
        [
            keras.Input([28, 28, 1]),
            keras.layers.Conv2D(16, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(32, 3, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(10),
        ]
    )
    return _classifier_step(model, tf.random.normal([64, 28, 28, 1]))


def embedding() -> Step:
    model = keras.Sequential(
        [
            keras.Input([20], dtype="int32"),
            keras.layers.Embedding(20_000, 32),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    return _classifier_step(model, tf.random.uniform([128, 20], maxval=20_000, dtype=tf.int32))


def likelihood(size: int) -> Step:
    """A heteroscedastic regression whose noise mixes a normal and a Student t."""
    x, y = tf.random.normal([size]), tf.random.normal([size])
    parameters = [tf.Variable(0.1 * k) for k in range(6)]

    def loss() -> tf.Tensor:
        intercept, slope, base, spread, logit, log_df = parameters
        scale = tf.nn.softplus(base + spread * x)
        z = (y - (intercept + slope * x)) / scale
        df, weight = tf.exp(log_df), tf.sigmoid(logit)
        normal = tf.exp(-0.5 * tf.square(z)) / np.sqrt(2 * np.pi)
        constant = tf.math.lgamma((df + 1) / 2) - tf.math.lgamma(df / 2)
        student = tf.exp(constant - (df + 1) / 2 * tf.math.log1p(tf.square(z) / df))
        density = weight * normal + (1 - weight) * student / tf.sqrt(np.pi * df)
        return tf.reduce_mean(tf.math.log(scale) - tf.math.log(density))

    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss()
        for parameter, gradient in zip(parameters, tape.gradient(value, parameters), strict=True):
            parameter.assign_sub(1e-3 * gradient)
        return value

    return step


def chain(links: int = 50, size: int = 64) -> Step:
    """Quotients and roots on so few elements that only the number of kernels counts."""
    x = tf.Variable(tf.random.uniform([size], 1, 2))

    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            y = tf.convert_to_tensor(x)
            for _ in range(links):
                y = tf.sqrt(y + x / y)
            value = tf.reduce_sum(y)
        x.assign_sub(1e-6 * tape.gradient(value, x))
        return value

    return step


def _classifier_step(model: keras.Model, inputs: tf.Tensor) -> Step:
    labels = tf.random.uniform(inputs.shape[:1], maxval=10, dtype=tf.int32)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.SGD(1e-3)  # The cheapest optimizer hides the least.
    optimizer.build(model.trainable_variables)

    def step() -> tf.Tensor:
        with tf.GradientTape() as tape:
            value = loss(labels, model(inputs, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_variables))
        return value

    return step


WORKLOADS: dict[str, Callable[[], Step]] = {
    "mlp": mlp,
    "transformer": transformer,
    "cnn": cnn,
    "embedding": embedding,
    "chain": chain,
    "likelihood-100": lambda: likelihood(100),
    "likelihood-100000": lambda: likelihood(100_000),
}
