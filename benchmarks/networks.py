"""The backward passes of network ops beside stock's, in a graph, on float32 activations."""

import argparse
import functools
import time
from collections.abc import Callable

import tensorflow as tf
from timing import interleaved

import tfgrads

Layer = Callable[[tf.Tensor], tf.Tensor]


def max_pool(width: int, stride: int) -> Layer:
    return lambda x: tf.nn.max_pool(x, width, stride, "VALID")


alexnet_lrn = functools.partial(tf.nn.lrn, depth_radius=2, bias=2.0, alpha=1e-4, beta=0.75)
CASES: list[tuple[str, Layer, tuple[int, ...]]] = [
    ("LRN, defaults", tf.nn.lrn, (16, 16, 16, 64)),
    ("LRN, defaults", tf.nn.lrn, (32, 32, 32, 64)),
    ("LRN, AlexNet's", alexnet_lrn, (8, 27, 27, 96)),
    ("LRN, AlexNet's", alexnet_lrn, (8, 13, 13, 384)),
    ("max pool 2 by 2", max_pool(2, 2), (32, 32, 32, 32)),
    ("max pool 2 by 2", max_pool(2, 2), (32, 31, 31, 32)),
    ("max pool 2 by 2", max_pool(2, 2), (128, 28, 28, 6)),
    ("max pool 2 by 2", max_pool(2, 2), (64, 64, 64, 3)),
    ("max pool 3 by 3", max_pool(3, 3), (32, 33, 33, 32)),
    ("max pool 2 by 2 by 2", max_pool(2, 2), (8, 16, 16, 16, 16)),
    ("max pool 3 by 3 by 3, stride 2", max_pool(3, 2), (4, 16, 16, 16, 16)),
]


def backward_pass(layer: Layer, x: tf.Tensor, on: bool) -> Callable[[], object]:
    """The gradient's graph, cut off from the forward op, whose output is computed beforehand."""

    def passes(x: tf.Tensor) -> list[list[tf.Tensor]]:
        y = layer(x)
        g = tf.tanh(tf.random.normal(y.shape))  # Known to be finite, as in a smooth model.
        return [[y, g], tf.gradients(y, x, g)]

    with tfgrads.enabled(on):
        whole = tf.compat.v1.wrap_function(passes, [tf.TensorSpec.from_tensor(x)])
    given, gradient = whole.graph.structured_outputs
    values, backward = whole(x)[0], whole.prune([whole.inputs[0], *given], gradient)
    run = tf.function(lambda *tensors: backward(*tensors), autograph=False)
    return lambda: run(x, *values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--seconds", type=float, default=1.5, help="spent on each case")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.processor_time else time.perf_counter
    tf.get_logger().setLevel("ERROR")
    print("| op | input | stock, ms | tfgrads, ms | speed-up |")
    print("| --- | --- | --: | --: | --: |")
    for name, layer, shape in CASES:
        if options.words and not any(word in name for word in options.words):
            continue
        x = tf.nn.relu(tf.random.normal(shape))
        rivals = {side: backward_pass(layer, x, side == "ours") for side in ("stock", "ours")}
        stock, ours = (1e3 * t for t in interleaved(rivals, options.seconds, clock=clock).values())
        size = " × ".join(map(str, shape))
        print(f"| {name} | {size} | {stock:.1f} | {ours:.1f} | {stock / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
