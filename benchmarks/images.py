"""What the image gradients that stock lacks cost, and a sparse matrix of 10⁶ by 10⁶.

`benchmarks/rules.py` times the rules that replace a right one of stock's.
"""

import argparse
import resource
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from timing import interleaved

import tfgrads

SIDE = 10**6
ROTATION = [[0.96, -0.28, 20.0, 0.28, 0.96, -15.0, 0.0, 0.0]]


def gradient_of(f: Callable, index: int = 0) -> Callable:
    """The gradient of Σ f², which needs the forward pass too."""

    def gradient(*args: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(args[index])
            y = tf.square(f(*args))
        return tape.gradient(y, args[index])

    return gradient


def traced(f: Callable, *args: tf.Tensor) -> Callable[[], object]:
    concrete = tf.function(f, autograph=False).get_concrete_function(*args)
    return lambda: concrete(*args)


def warp(images: tf.Tensor, transforms: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=transforms,
        output_shape=images.shape[1:3],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="REFLECT",
    )


def scaled(images: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    size = images.shape[1:3]
    return tf.raw_ops.ScaleAndTranslate(images=images, size=size, scale=scale, translation=[0.0, 0])


def images(seconds: float) -> None:
    x = tf.random.stateless_uniform([16, 128, 128, 3], [0, 1])
    rotations = tf.tile(ROTATION, [16, 1])
    cases = {
        "warp, in the image": (warp, 0, rotations),
        "warp, in the transforms": (warp, 1, rotations),
        "`lanczos3` resampling, in the scale": (scaled, 1, [1.1, 0.9]),
        "`area` resize to half": (lambda x, _: tf.image.resize(x, [64, 64], "area"), 0, 0),
        "`adjust_hue`, in the image": (tf.image.adjust_hue, 0, 0.1),
        "`adjust_saturation`, in the image": (tf.image.adjust_saturation, 0, 1.3),
    }
    print("| gradient | forward, ms | with the gradient, ms |\n| --- | --: | --: |")
    for name, (f, index, setting) in cases.items():
        args = x, tf.convert_to_tensor(setting)
        rivals = {"forward": traced(f, *args), "both": traced(gradient_of(f, index), *args)}
        times = interleaved(rivals, seconds, min_rounds=3)
        print(f"| {name} | {times['forward'] * 1e3:.1f} | {times['both'] * 1e3:.1f} |", flush=True)


def sparse_model(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Every kind of sparse op that the rules cover, on a matrix that would take 4 TB if dense."""
    s = tf.SparseTensor(indices, values, [SIDE, SIDE])
    s = tf.sparse.softmax(tf.sparse.add(s, tf.sparse.transpose(s)))
    s = tf.sparse.concat(1, tf.sparse.split(s, 2, 1)[::-1])
    peaks = tf.sparse.reduce_max(s, 1, output_is_sparse=True)
    top, _ = tf.sparse.fill_empty_rows(tf.sparse.slice(s, [0, 0], [1000, SIDE]), 0.5)
    sums = tf.sparse.reduce_sum(top, 0, output_is_sparse=True)
    return tf.concat([peaks.values, sums.values], 0)


def sparse(counts: list[int], seconds: float) -> None:
    print("| stored values | forward, ms | gradient, ms | second order, ms | peak memory, MB |")
    print("| --: | --: | --: | --: | --: |")
    peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    start = peak()
    for count in counts:
        places = np.unique(np.random.default_rng(0).integers(SIDE**2, size=count))
        indices = tf.constant(np.stack(np.divmod(places, SIDE), 1))
        values = tf.random.stateless_normal([len(places)], [0, 1])
        orders = [sparse_model, gradient_of(sparse_model), gradient_of(gradient_of(sparse_model))]
        rivals = {str(k): traced(f, values, indices) for k, f in enumerate(orders)}
        times = [f"{t * 1e3:.0f}" for t in interleaved(rivals, seconds, min_rounds=1).values()]
        print(f"| {count:,} | {' | '.join(times)} | {peak() - start:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["images", "sparse"])
    parser.add_argument("--seconds", type=float, default=1.0, help="of timing, for each line")
    options = parser.parse_args()
    tfgrads.enable()
    if options.table == "images":
        images(options.seconds)
    else:
        sparse([10**4, 10**5, 10**6], options.seconds)


if __name__ == "__main__":
    main()
