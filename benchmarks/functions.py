"""Functions written in Python: the cost of their rules over stock's, and checkpoints' memory."""

import argparse
import os
import resource
import subprocess
import sys
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from overhead import step_ratio

import tfgrads

tnp = tf.experimental.numpy
VECTOR, MATRIX = (10_000,), (64, 64)
CUBE = tf.custom_gradient(lambda x: (x * x * x, lambda g: 3 * g * x * x))
WEIGHTS = tf.random.stateless_normal([256, 256], [0, 0]) / 16
OWNERS = np.arange(128, dtype="i") % 2
BOXES = np.sort(np.random.default_rng(0).random((128, 2, 2), "f"), 1).reshape(-1, 4)


def block(x: tf.Tensor) -> tf.Tensor:
    for _ in range(4):
        x = tf.tanh(x @ WEIGHTS)
    return x


CHECKPOINTED = tf.recompute_grad(block)
WORK: dict[str, tuple[Callable[[tf.Tensor], tf.Tensor], tuple[int, ...]]] = {
    "weighted cross entropy": (
        lambda z: tf.nn.weighted_cross_entropy_with_logits(tf.ones(VECTOR), z, 3.0),
        VECTOR,
    ),
    "celu": (keras.activations.celu, VECTOR),
    "logaddexp": (lambda x: tnp.logaddexp(x, -x), VECTOR),
    "hypot": (lambda x: tnp.hypot(x, x + 1), VECTOR),
    "sinc": (tnp.sinc, VECTOR),
    "tanh": (tf.tanh, VECTOR),
    "float64 tanh": (lambda x: tf.tanh(tf.cast(x, tf.float64)), VECTOR),
    "moments": (lambda x: tf.nn.moments(x, [0])[1], MATRIX),
    "pinv": (tf.linalg.pinv, MATRIX),
    "lstsq": (lambda a: keras.ops.lstsq(a, WEIGHTS[:64, :1]), MATRIX),
    "expm": (lambda a: tf.linalg.expm(a / 8), MATRIX),
    "one_hot": (lambda x: x * tf.one_hot(OWNERS[:64], 64), MATRIX),
    "recompute_grad": (lambda x: CHECKPOINTED(CHECKPOINTED(x)), (256, 256)),
    "vectorized_map": (lambda x: tf.vectorized_map(CUBE, x), MATRIX),
    "py_function": (lambda x: tf.py_function(tf.sin, [x], x.dtype), VECTOR),
    "crop_and_resize": (
        lambda x: tf.image.crop_and_resize(x, BOXES, OWNERS, [14, 14]),
        (2, 64, 64, 64),
    ),
}


def ratios(name: str, seconds: float) -> list[float]:
    """The value alone and the first gradient, eagerly and in a graph."""
    f, shape = WORK[name]
    x = tf.Variable(tf.random.stateless_normal(shape, [1, 2]))
    fixed = x.read_value()
    operand = lambda: fixed if tf.executing_eagerly() else x.read_value()

    def gradient() -> tf.Tensor:
        with tf.GradientTape() as tape:
            at = operand()
            tape.watch(at)
            y = f(at)
        return tape.gradient(y, at, y)

    steps = (lambda: f(operand())), gradient
    return [step_ratio(step, mode, seconds) for step in steps for mode in ("eager", "graph")]


def peak_memory(side: str, mode: str) -> int:
    """In MB, what a gradient through 8 blocks of 6 layers with dropout adds to this process."""
    if "ours" in side:
        tfgrads.enable()
    layer = keras.layers.Dropout(0.1)

    def layers(x: tf.Tensor) -> tf.Tensor:
        for _ in range(6):
            x = tf.sin(layer(x, training=True) @ WEIGHTS)
        return x

    def gradient(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in range(8):
                y = (layers if "plain" in side else tf.recompute_grad(layers))(y)
        return tape.gradient(y, x)

    run = gradient if mode == "eager" else tf.function(gradient, jit_compile=mode == "xla")
    x = tf.random.normal([2**12, 256])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run(x).numpy()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*WORK, "memory"])
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--peak-memory", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peak_memory:
        return print(peak_memory(*options.peak_memory))
    # Memory comes first, since a process inherits the peak of its parent.
    for side in (
        ("stock, plain", "ours, plain", "stock", "ours") if "memory" in options.names else ()
    ):
        command = [sys.executable, __file__, "--peak-memory", side]
        freeing = os.environ | {
            "MALLOC_MMAP_THRESHOLD_": "65536"
        }  # So that freed memory is not resident.
        found = (
            subprocess.check_output([*command, mode], env=freeing)
            for mode in ("eager", "graph", "xla")
        )
        print(f"| MB, {side} |", *(f"{int(megabytes)} |" for megabytes in found), flush=True)
    print("| function | value, eager | value, graph | gradient, eager | gradient, graph |")
    for name in filter(WORK.__contains__, options.names):
        print(f"| {name} |", *(f"{r:.2f} |" for r in ratios(name, options.seconds)), flush=True)


if __name__ == "__main__":
    main()
