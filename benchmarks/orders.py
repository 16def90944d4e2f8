"""A training step on the k-th input derivative of a network: rules on, over rules off."""

import argparse
import gc
import itertools
import time
from collections.abc import Callable

import tensorflow as tf
from overhead import time_ratio
from timing import interleaved

import tfgrads


def normalized(h: tf.Tensor, epsilon: float) -> tf.Tensor:
    mean, variance = tf.nn.moments(h, [-1], keepdims=True)
    return tf.tanh((h - mean) / tf.sqrt(variance + epsilon))


ACTIVATIONS = {
    "tanh": tf.tanh,
    "sigmoid": tf.sigmoid,
    "sin": tf.sin,
    "softplus": tf.nn.softplus,
    "gelu": tf.nn.gelu,
    "silu": tf.nn.silu,
    "layer-norm": lambda h: normalized(h, 1e-5),
    "singular-norm": lambda h: normalized(h, 0.0),
}
SIZES = (2, 32, 32, 32, 1)


def training_step(activation: Callable[[tf.Tensor], tf.Tensor], order: int) -> Callable[..., list]:
    layers = [
        (tf.Variable(tf.random.normal([m, n]) / m**0.5), tf.Variable(tf.zeros([n])))
        for m, n in itertools.pairwise(SIZES)
    ]

    def derivative(x: tf.Tensor, k: int) -> tf.Tensor:
        if k == 0:
            for index, (weights, bias) in enumerate(layers):
                x = (activation(x) if index else x) @ weights + bias
            return x
        with tf.GradientTape() as tape:
            tape.watch(x)
            lower = derivative(x, k - 1)
        return tape.gradient(lower, x)[:, :1]

    def step(x: tf.Tensor) -> list:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(derivative(x, order) - tf.sin(x[:, :1])))
        return tape.gradient(loss, tf.nest.flatten(layers)[:-1])

    return step


def ratios(step: Callable[..., list], mode: str, seconds: float) -> list[float]:
    """The step's time; in a graph or under XLA also its first call's, and the graph's nodes."""
    x = tf.random.uniform([512, 2], -1, 1)
    if mode == "eager":
        return [time_ratio(lambda: step(x), seconds, calls=1)]
    first, nodes, rivals = {}, {}, {}
    for on in (False, True):
        traced = tf.function(lambda x: step(x), jit_compile=mode == "xla", autograph=False)
        with tfgrads.enabled(on):
            gc.collect()  # Or one side pays for the other's garbage.
            start = time.perf_counter()
            traced(x)
            first[on] = time.perf_counter() - start
        nodes[on] = len(traced.get_concrete_function(x).graph.get_operations())
        rivals[on] = lambda traced=traced: traced(x)[0].numpy()
    return [pair[True] / pair[False] for pair in (interleaved(rivals, seconds), first, nodes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("activations", nargs="*", default=list(ACTIVATIONS))
    parser.add_argument(
        "--orders", nargs="+", type=int, help="by default 1 to 5, or to 4 for a norm"
    )
    parser.add_argument("--modes", nargs="+", default=["eager", "graph", "xla"])
    parser.add_argument("--seconds", type=float, default=1, help="spent on each step's time")
    options = parser.parse_args()
    tf.get_logger().setLevel("ERROR")
    for mode in options.modes:  # TensorFlow's own first-use costs would fall on one side.
        ratios(training_step(tf.tanh, 1), mode, 0)
    print("| activation | order |", " | ".join(options.modes), "|")
    print("| --- " * (len(options.modes) + 2) + "|")
    for name in options.activations:
        for order in options.orders or range(1, 5 if "norm" in name else 6):
            step = training_step(ACTIVATIONS[name], order)
            cells = (ratios(step, mode, options.seconds) for mode in options.modes)
            text = (", ".join(f"{ratio:.2f}" for ratio in cell) for cell in cells)
            print(f"| {name} | {order} |", " | ".join(text), "|", flush=True)


if __name__ == "__main__":
    main()
