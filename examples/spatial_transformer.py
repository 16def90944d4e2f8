"""Learn to straighten digits before reading them: a spatial transformer (Jaderberg et al., 2015).

A small network looks at each image and proposes an affine warp, and a linear classifier reads the
warped image. The network learns only through the warp's gradient in its transform, which stock
TensorFlow does not have.
The data are the optical digits of Alpaydin and Kaynak (UCI, 1998), as scikit-learn ships them,
turned and shifted at random on a larger canvas.
"""

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import tfgrads

SIDE, CANVAS, TRAINING = 8, 14, 1400


def warp(images: tf.Tensor, matrices: tf.Tensor, side: int) -> tf.Tensor:
    """Sample each image through a 2 × 3 matrix that maps centred coordinates, in pixels."""
    linear, shift = matrices[..., :2], matrices[..., 2]
    shift += (images.shape[1] - 1) / 2 - tf.reduce_sum(linear, -1) * (side - 1) / 2
    affine = tf.reshape(tf.concat([linear, shift[..., None]], -1), [-1, 6])
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.pad(affine, [[0, 0], [0, 2]]),
        output_shape=[side, side],
        fill_value=0.0,
        interpolation="BILINEAR",
    )


def crooked_digits() -> tuple[tf.Tensor, tf.Tensor]:
    digits, random = load_digits(), np.random.default_rng(0)
    order = random.permutation(len(digits.target))
    angle, (right, down) = (
        random.uniform(-0.6, 0.6, len(order)),
        random.uniform(-3, 3, (2, len(order))),
    )
    cos, sin = np.cos(angle), np.sin(angle)
    matrices = np.stack([cos, -sin, right, sin, cos, down], 1).reshape(-1, 2, 3)
    images = tf.constant(digits.images[order, ..., None] / 16, tf.float32)
    return warp(images, tf.constant(matrices, tf.float32), CANVAS), tf.constant(
        digits.target[order]
    )


def train(images: tf.Tensor, labels: tf.Tensor, steps: int) -> tuple[float, int]:
    """The accuracy on held-out digits, and how many weight tensors got no gradient."""
    keras.utils.set_random_seed(0)
    flat = lambda x: tf.reshape(x, [len(x), -1])
    look = keras.layers.Dense(32, "tanh")
    propose = keras.layers.Dense(6, kernel_initializer="zeros")
    read = keras.layers.Dense(10)

    def logits(x: tf.Tensor) -> tf.Tensor:
        change = tf.reshape(propose(look(flat(x))), [-1, 2, 3]) * [0.1, 0.1, 1]
        return read(flat(warp(x, 1.4 * tf.eye(2, 3) + change, 10)))

    logits(images[:1])
    weights = [*look.weights, *propose.weights, *read.weights]
    optimizer = keras.optimizers.Adam(0.01)

    @tf.function
    def step() -> int:
        batch = tf.random.uniform([128], 0, TRAINING, tf.int32)
        x, y = tf.gather(images, batch), tf.gather(labels, batch)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits(x)))
        pairs = zip(tape.gradient(loss, weights), weights, strict=True)
        learned = [(gradient, weight) for gradient, weight in pairs if gradient is not None]
        optimizer.apply_gradients(learned)
        return len(weights) - len(learned)

    optimizer.build(weights)
    for _ in range(steps):
        missing = step()
    is_right = tf.argmax(logits(images[TRAINING:]), 1) == labels[TRAINING:]
    return float(np.mean(is_right)), int(missing)


def main(steps: int = 500) -> None:
    images, labels = crooked_digits()
    print(f"{TRAINING} crooked digits to learn from, and {len(labels) - TRAINING} held out")
    for name, on in (("stock", False), ("tfgrads", True)):
        with tfgrads.enabled(on):
            accuracy, missing = train(images, labels, steps)
        print(f"{name:8} weight tensors without a gradient: {missing}, accuracy {accuracy:.3f}")


if __name__ == "__main__":
    main()
