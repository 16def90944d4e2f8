"""The backward passes of network ops beside stock's, in a graph, on float32 activations.

With `--shortcuts`, it times each path that exists only for speed beside the general one.
"""

import argparse
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf
from timing import interleaved

import tfgrads
from tfgrads._core.tensors.control import traced_once
from tfgrads._numerics.reductions import norms, products, running_products, running_softmax
from tfgrads._rules.image import resize
from tfgrads._rules.nn import convolution, quantization, response_normalization, softmax, tiles
from tfgrads._rules.signal import real_fft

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


class Shortcut(NamedTuple):
    """A path, the work that it exists for, and the attributes of a module that switch it off."""

    name: str
    f: Layer
    x: tf.Tensor
    mode: str
    module: Any
    without: dict[str, Any]


def never(*_: Any, **__: Any) -> tf.Tensor:
    return tf.constant(False)


def shortcuts() -> Iterable[Shortcut]:
    normal = lambda *shape: tf.random.stateless_normal(shape, [0, 0])
    no, compiling = lambda *_, **__: False, {"is_compiling": lambda: True}

    images, tiled = tf.nn.relu(normal(32, 32, 32, 32)), (tiles, {"are_faster": no})
    for mode in ("graph", "xla"):
        yield Shortcut("max pool by tiles", max_pool(2, 2), images, mode, *tiled)
    for name, shape, mode, without in (
        ("by products, not stock's kernel", (8, 27, 27, 96), "graph", {"is_on_cpu": no}),
        ("by one band, not its blocks", (16, 32, 32, 16), "graph", {"_MOST_CHANNELS": 0}),
        ("by blocks, not one band", (2, 13, 13, 1024), "graph", {"_MOST_CHANNELS": math.inf}),
        ("by stock's kernel, not products", (2, 4, 4, 16), "eager", {"_FEWEST_ELEMENTS": 0}),
    ):
        x = normal(*shape)
        yield Shortcut(f"LRN {name}", alexnet_lrn, x, mode, response_normalization, without)

    entropy = functools.partial(tf.nn.sparse_softmax_cross_entropy_with_logits, tf.range(4))
    name, without = "cross entropy unless saturated", {"_may_be_certain": lambda _: True}
    yield Shortcut(name, entropy, normal(4, 10), "eager", softmax, without)

    filters = normal(3, 3, 32, 32)
    conv = lambda x: tf.nn.conv2d(x, filters, 2, "SAME")
    by_forward_kernel = lambda *args: [
        lambda g, f=f: f(*args[:2], g, args[2])
        for f in (convolution._in_input, convolution._in_filter)
    ]
    name, without = "convolution as one group", {"_as_one_group": by_forward_kernel}
    yield Shortcut(name, conv, images, "unknown sizes", convolution, without)
    name, quantized = "quantization by its kernel", tf.quantization.quantize_and_dequantize_v2
    clipped = lambda x: quantized(x, -1.0, 1.0, range_given=True)
    yield Shortcut(name, clipped, normal(1024, 1024), "graph", quantization, compiling)
    doubled = lambda x: tf.image.resize(x, [64, 64], "nearest")
    yield Shortcut("nearest resize by its kernel", doubled, images[:8], "graph", resize, compiling)
    there_and_back = lambda x: tf.signal.irfft(tf.signal.rfft(x))
    name, without = "real FFT's weights in NumPy", {"integers": lambda lengths: lengths}
    yield Shortcut(name, there_and_back, normal(4, 16), "eager", real_fft.dims, without)

    large, small = (1 + normal(n, n) / 100 for n in (512, 12))
    with_zeros = large * (1 - tf.one_hot(100, 512))
    norm, product, cumprod, logsumexp = (
        functools.partial(f, axis=1)
        for f in (
            tf.math.reduce_euclidean_norm,
            tf.reduce_prod,
            tf.math.cumprod,
            tf.math.cumulative_logsumexp,
        )
    )
    without = {"either": lambda _, __, otherwise: otherwise()}
    yield Shortcut("norm without scaling", norm, large, "graph", norms, without)
    without = {"_quotient_or": lambda otherwise, *_: otherwise()}
    yield Shortcut("product by division", product, large, "graph", products, without)
    for name, x, mode, without in (
        ("bounded in NumPy", small, "eager", {"products_stay_within": no}),
        ("by division", large, "graph", {"_can_divide": never}),
        ("by a recurrence, at zeros", with_zeros, "graph", {"_double_has_the_range": never}),
    ):
        without = {"_value": traced_once(running_products._value.__wrapped__), **without}
        yield Shortcut(f"cumprod {name}", cumprod, x, mode, running_products, without)
    name, without = "cumulative_logsumexp at one level", {"_NARROW": 0}
    yield Shortcut(name, logsumexp, small, "eager", running_softmax, without)


def time_shortcuts(cases: Iterable[Shortcut], seconds: float, clock: Callable[[], float]) -> None:
    """Print the least time of the op and its gradient, with each shortcut and without."""
    print("| shortcut | input | mode | with, ms | without, ms | speed-up |")
    print("| --- | --- | --- | --: | --: | --: |")
    with tfgrads.enabled():
        for case in cases:
            sides = contextlib.nullcontext(), mock.patch.multiple(case.module, **case.without)
            runs, least = [both_passes(case) for _ in sides], [math.inf, math.inf]
            rounds, deadline = 0, time.perf_counter() + seconds
            while (rounds := rounds + 1) <= 10 or time.perf_counter() < deadline:
                for i, side in enumerate(sides):
                    with side:
                        start = clock()
                        runs[i]()
                        least[i] = min(least[i], 1e3 * (clock() - start))
            size = " × ".join(map(str, case.x.shape))
            times = f"{least[0]:.2f} | {least[1]:.2f} | {least[1] / least[0]:.2f}"
            print(f"| {case.name} | {size} | {case.mode} | {times} |", flush=True)


def both_passes(case: Shortcut) -> Callable[[], object]:
    def passes(x: tf.Tensor, g: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = case.f(x)
        return [y, tape.gradient(y, x, g)]

    y = case.f(case.x)
    args = case.x, tf.random.normal(y.shape, dtype=y.dtype)
    unknown = [tf.TensorSpec([None] * x.shape.rank, x.dtype) for x in args]
    signature = unknown if case.mode == "unknown sizes" else None
    traced = tf.function(passes, signature, autograph=False, jit_compile=case.mode == "xla")
    return functools.partial(passes if case.mode == "eager" else traced, *args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--seconds", type=float, default=1.5, help="spent on each case")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    parser.add_argument("--shortcuts", action="store_true", help="time those instead")
    options = parser.parse_args()
    clock = time.process_time if options.processor_time else time.perf_counter
    tf.get_logger().setLevel("ERROR")
    is_chosen = lambda name: not options.words or any(word in name for word in options.words)
    if options.shortcuts:
        time_shortcuts(
            (case for case in shortcuts() if is_chosen(case.name)), options.seconds, clock
        )
        return
    print("| op | input | stock, ms | tfgrads, ms | speed-up |")
    print("| --- | --- | --: | --: | --: |")
    for name, layer, shape in CASES:
        if not is_chosen(name):
            continue
        x = tf.nn.relu(tf.random.normal(shape))
        rivals = {side: backward_pass(layer, x, side == "ours") for side in ("stock", "ours")}
        stock, ours = (1e3 * t for t in interleaved(rivals, options.seconds, clock=clock).values())
        size = " × ".join(map(str, shape))
        print(f"| {name} | {size} | {stock:.1f} | {ours:.1f} | {stock / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
