"""The array ops' gradients in a graph, beside stock's. Sizes count the input's elements."""

import math

import tensorflow as tf
from versus_stock import main

WIDTH = 100


def normal(*shape):
    return tf.random.stateless_normal(shape, [len(shape), 1])


def indices(*shape, below):
    return tf.random.stateless_uniform(shape, [2, 3], 0, below, tf.int32)


def matrix(size):
    return normal(size // WIDTH, WIDTH)


def on_matrix(f):
    return lambda size: (f, [matrix(size)])


def gather(axis, batch_dims=0):
    def case(size):
        x = matrix(size)
        picks = indices(*x.shape[:batch_dims], x.shape[axis], below=x.shape[axis])
        return (lambda x, i: tf.gather(x, i, axis=axis, batch_dims=batch_dims)), [x, picks]

    return case


def positions(size, count):
    return tf.stack([indices(count, below=size // WIDTH), indices(count, below=WIDTH)[::-1]], 1)


def gather_elements(size):
    return tf.gather_nd, [matrix(size), positions(size, size // 4)]


def scatter_elements(op, share):
    def case(size):
        count = size // share
        return op, [matrix(size), positions(size, count), normal(count)]

    return case


def scatter_rows(op):
    def case(size):
        x = matrix(size)
        count = len(x) // 4
        return op, [x, indices(count, 1, below=len(x)), normal(count, WIDTH)]

    return case


def concat(axis):
    def case(size):
        return (lambda *parts: tf.concat(parts, axis)), tf.split(matrix(size), 4, axis)

    return case


def overwrite(size):
    bounds = {"begin": [0, 10], "end": [size // WIDTH, 60], "strides": [1, 1]}
    f = lambda x, value: tf.raw_ops.TensorStridedSliceUpdate(input=x, value=value, **bounds)
    return f, [matrix(size), normal(50)]


def image_patches(channels, window, stride):
    def case(size):
        side = math.isqrt(size // (8 * channels))
        sizes = [1, window, window, 1], [1, stride, stride, 1], [1] * 4
        f = lambda x: tf.image.extract_patches(x, *sizes, "SAME")
        return f, [normal(8, side, side, channels)]

    return case


def volume_patches(size):
    side = round((size / 16) ** (1 / 3))
    f = lambda x: tf.extract_volume_patches(x, [1, 2, 2, 2, 1], [1] * 5, "SAME")
    return f, [normal(2, side, side, side, 8)]


def stacked(f):
    return lambda size: (f, [normal(size // WIDTH, 10, 10)])


CASES = {
    "gather, rows": gather(0),
    "gather, columns": gather(1),
    "gather, batched": gather(1, batch_dims=1),
    "gather_nd": gather_elements,
    "scatter update, rows": scatter_rows(tf.tensor_scatter_nd_update),
    "scatter update, 1 in 4 elements": scatter_elements(tf.tensor_scatter_nd_update, 4),
    "scatter update, 1 in 100 elements": scatter_elements(tf.tensor_scatter_nd_update, 100),
    "scatter add": scatter_elements(tf.tensor_scatter_nd_add, 4),
    "scatter max": scatter_elements(tf.tensor_scatter_nd_max, 4),
    "concat, rows": concat(0),
    "concat, columns": concat(1),
    "slice": on_matrix(lambda x: tf.slice(x, [1, 10], [-1, 50])),
    "strided slice": on_matrix(lambda x: x[1:, ::2]),
    "strided slice update": overwrite,
    "transpose": on_matrix(tf.transpose),
    "tile": on_matrix(lambda x: tf.tile(x, [2, 2])),
    "broadcast_to": on_matrix(lambda x: tf.broadcast_to(x, [4, *x.shape])),
    "pad": on_matrix(lambda x: tf.pad(x, [[1, 1], [2, 2]], constant_values=1.0)),
    "mirror pad": on_matrix(lambda x: tf.pad(x, [[1, 1], [2, 2]], "SYMMETRIC")),
    "diag": lambda size: (tf.linalg.diag, [normal(size // 4, 4)]),
    "diag_part": stacked(lambda x: tf.linalg.diag_part(x, k=(-1, 1))),
    "top_k, 5 of 100": on_matrix(lambda x: tf.math.top_k(x, 5)[0]),
    "sort": on_matrix(tf.sort),
    "extract_patches, 3×3, 3 channels": image_patches(3, 3, 1),
    "extract_patches, 3×3, 32 channels": image_patches(32, 3, 1),
    "extract_patches, 3×3, stride 2": image_patches(3, 3, 2),
    "extract_patches, 16×16 tiles": image_patches(3, 16, 16),
    "extract_volume_patches, 2×2×2": volume_patches,
}

if __name__ == "__main__":
    main(CASES, __doc__)
