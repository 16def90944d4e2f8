"""The array ops and reductions at a given count of elements, for their rows' `grow`."""

import math

import numpy as np
import tensorflow as tf

from tests.support.growth import DOZEN, indices, matrix, normal, raw, use
from tests.support.row import Row, uniform

ops = tf.raw_ops


def gathers(count):
    n, width = matrix(count)
    x, rows = [normal(n, width)], indices(n, below=n)
    yield use("Gather", x, [rows])
    yield use("GatherV2", x, [rows], "rows", axis=0)
    yield use("GatherV2", x, [indices(width, below=width)], "columns", axis=1)
    yield use("GatherV2", x, [indices(n, width, below=width)], "batched", axis=1, batch_dims=1)


def positions(count):
    """Of a quarter of a matrix's elements."""
    return np.stack([indices(count // 4, below=size) for size in matrix(count)], 1)


def gathers_nd(count):
    yield use("GatherNd", [normal(*matrix(count))], [positions(count)])


def variable_gathers(count):
    n, width = matrix(count)
    table = tf.Variable(np.float32(normal(n, width)))
    yield Row("ResourceGather", table.sparse_read, [], integers=[indices(n, below=n)])
    yield Row("ResourceGatherNd", table.gather_nd, [], integers=[positions(count)])


def scatters(*names):
    def grow(count):
        x, updates, at = normal(*matrix(count)), normal(count // 4), [positions(count)]
        for op in names:
            if op == "ScatterNd":
                yield Row(op, lambda u, i: tf.scatter_nd(i, u, x.shape), [updates], integers=at)
            else:
                yield Row(op, _indices_last(raw(op)), [x, updates], integers=at)

    return grow


def _indices_last(scatter):
    return lambda x, updates, at: scatter(x, at, updates)


def overwrites(count):
    n, width = matrix(count)
    bounds = {"begin": [0, 1], "end": [n, 1 + width // 2], "strides": [1, 1]}
    yield use("TensorStridedSliceUpdate", [normal(n, width), normal(n, width // 2)], **bounds)


def slices(count):
    n, width = matrix(count)
    yield use("Slice", [normal(n, width)], begin=[1, 1], size=[-1, width // 2])
    yield Row("StridedSlice", lambda x: x[1:, ::2], [normal(n, width)])


def concats(count):
    parts = np.split(normal(*matrix(count)), 4, 1)
    yield Row("ConcatV2", lambda *parts: tf.concat(parts, 1), parts)
    yield Row("Concat", lambda *parts: ops.Concat(concat_dim=0, values=parts), parts)


def repeats(count):
    x = normal(*matrix(count))
    yield use("Tile", [x], multiples=[2, 2])
    yield use("BroadcastTo", [x], shape=[4, *x.shape])
    yield use("Fill", [0.7], dims=x.shape)


def pads(count):
    yield use("PadV2", [normal(*matrix(count)), 0.7], paddings=[[1, 1], [2, 2]])


def mirrors(count):
    yield use("MirrorPad", [normal(*matrix(count))], paddings=[[1, 1], [2, 2]], mode="SYMMETRIC")


def bands(version):
    def grow(count):
        x, diagonal = normal(count // 12, 3, 4), normal(count // 12, 3)
        size = {"num_rows": 3, "num_cols": 4}
        yield use(f"MatrixDiag{version}", [diagonal, 0.7], k=0, **size)
        yield use(f"MatrixDiagPart{version}", [x, 0.7], k=(-1, 1))
        yield use(f"MatrixSetDiag{version}", [x, diagonal], k=0)

    return grow


def transposes(op, factor=1):
    return lambda count: [use(op, [normal(*matrix(count)) * factor], perm=[1, 0])]


def largest(count):
    yield use("TopKV2", [normal(*matrix(count))], k=3)


def nearly_largest(count):
    yield use("ApproxTopK", [normal(*matrix(count))], k=3)


def image_patches(count):
    batch = 8 if count > DOZEN else 1
    side = math.isqrt(count // (3 * batch))
    sizes = {"ksizes": [1, 3, 3, 1], "strides": [1, 2, 2, 1], "rates": [1] * 4}
    yield use("ExtractImagePatches", [normal(batch, side, side, 3)], padding="SAME", **sizes)


def volume_patches(count):
    channels = 8 if count > DOZEN else 1
    side = round((count / channels) ** (1 / 3))
    sizes = {"ksizes": [1, 2, 2, 2, 1], "strides": [1, 1, 2, 2, 1], "padding": "SAME"}
    yield use("ExtractVolumePatches", [normal(1, side, side, side, channels)], **sizes)


def along_rows(*names):
    def grow(count):
        return [use(op, [x], label=label, axis=1) for op in names for label, x in _data(op, count)]

    return grow


def _data(op, count):
    """Zeros send a product down another path."""
    shape = matrix(count)
    if "prod" not in op.lower():
        return [("", normal(*shape))]
    near_one = uniform(*shape, low=0.9, high=1.1)
    return [("", near_one), ("with zeros", near_one * (np.arange(count) % 97 != 5).reshape(shape))]


def segments(*names):
    """Segments of 20 rows, or of 2; the unsorted and sparse ops read them in another order."""

    def grow(count):
        n = matrix(count)[0]
        ids = np.arange(n, dtype=np.int32) // (20 if count > DOZEN else 2)
        for op in names:
            total = {"num_segments": int(ids[-1]) + 1} if "Unsorted" in op or "Num" in op else {}
            integers = [np.random.default_rng(0).permutation(ids) if "Unsorted" in op else ids]
            integers = [indices(n, below=n), ids] if "Sparse" in op else integers
            yield from (use(op, [x], integers, label, **total) for label, x in _data(op, count))

    return grow
