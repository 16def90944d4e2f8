"""Reductions, scans, segment ops and weighted counts."""

import functools

import numpy as np
import tensorflow as tf

from tests.support import modes
from tests.support.row import COMPLEX, REAL, Row, complex_uniform, on_older_releases, uniform
from tests.table import large

ops = tf.raw_ops

CUBE = uniform(2, 3, 2) * [1, -1]
ROWS_OF_DATA = uniform(5, 2) * [1, -1]
WITH_ZEROS = ROWS_OF_DATA * [[0, 1], [0, 0], [1, 1], [0, 1], [1, 1]]
WEIGHTS = uniform(2, 3)
SORTED = [0, 0, 0, 2, 2]
UNSORTED = [2, 0, -1, 0, 0]
INDICES = [3, 0, 0, 4, 3]
BINS = [[0, 2, 2], [5, 1, 0]]
STEMS = ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")
NO_XLA_KERNEL = {"xla": "XLA has no kernel for this op"}
NEW_IN_XLA = on_older_releases(**NO_XLA_KERNEL)


def joined(*parts):
    return tf.concat([tf.reshape(part, [-1]) for part in parts], 0)


def reductions(*names):
    """One op keeps the reduced axes, and the other drops them."""

    def f(x):
        first, last = getattr(ops, names[0]), getattr(ops, names[-1])
        return joined(first(input=x, axis=[0, -1]), last(input=x, axis=1, keep_dims=True))

    return f


def segments(*names, ids=SORTED, kept=slice(None), **count):
    def f(x):
        results = (getattr(ops, name)(data=x, segment_ids=ids, **count) for name in names)
        return joined(*(y[kept] for y in results))

    return f


def unsorted(*names, ids=UNSORTED):
    # The middle segment is empty, and holds the dtype's extreme.
    return segments(*names, ids=ids, kept=slice(None, None, 2), num_segments=3)


def sparse_segments(suffix, **options):
    def f(x):
        arguments = {"data": x, "indices": INDICES, "segment_ids": SORTED, **options}
        return joined(*(getattr(ops, stem + suffix)(**arguments) for stem in STEMS))

    names = tuple(stem + suffix for stem in STEMS)
    return Row(names, f, [ROWS_OF_DATA], skip=NO_XLA_KERNEL, grow=large.segments(*names))


def fused_sparse_gradients(g):
    arguments = {"grad": g, "indices": INDICES, "segment_ids": SORTED}
    return joined(
        *(getattr(ops, stem + "Grad")(**arguments, output_dim0=5) for stem in STEMS),
        *(getattr(ops, stem + "GradV2")(**arguments, dense_output_dim0=5)[0] for stem in STEMS),
    )


def dense_counts(w):
    flat = ops.Bincount(arr=np.ravel(BINS).astype(np.int32), size=3, weights=tf.reshape(w, [6]))
    return joined(flat, ops.DenseBincount(input=BINS, size=3, weights=w))


def scattered_counts(w):
    values, w = np.ravel(BINS), tf.reshape(w, [6])
    indices = [[0, 0], [0, 1], [2, 0], [2, 1], [2, 2], [2, 3]]
    return joined(
        ops.SparseBincount(indices=indices, values=values, dense_shape=[3, 4], size=3, weights=w),
        ops.RaggedBincount(splits=[0, 2, 2, 6], values=values, size=3, weights=w),
    )


def spaced(start, step):
    limit = tf.constant(2.6, start.dtype)
    return ops.Range(start=start, limit=limit, delta=step)


V2 = ("SegmentSumV2", "SegmentMaxV2", "SegmentMinV2", "SegmentProdV2")
SORTED_OPS = ("SegmentSum", "SegmentMean", "SegmentMax", "SegmentMin")
UNSORTED_OPS = ("UnsortedSegmentSum", "UnsortedSegmentMax", "UnsortedSegmentMin")

ROWS = [
    Row(
        ("Sum", "Mean"),
        reductions("Sum", "Mean"),
        [CUBE],
        dtypes=REAL,
        grow=large.along_rows("Sum", "Mean"),
    ),
    Row(("Mean", "Sum"), reductions("Mean", "Sum"), [complex_uniform(2, 3, 2)], "complex", COMPLEX),
    Row(
        ("Max", "Min"),
        reductions("Max", "Min"),
        [CUBE],
        dtypes=REAL,
        grow=large.along_rows("Max", "Min"),
    ),
    Row(
        "Prod",
        lambda x: tf.reduce_prod(x, 0),
        [WITH_ZEROS],
        dtypes=REAL,
        grow=large.along_rows("Prod"),
    ),
    Row(
        "Prod", lambda x: tf.reduce_prod(x, [0, -1]), [complex_uniform(2, 3, 2)], "complex", COMPLEX
    ),
    Row("L2Loss", tf.nn.l2_loss, [CUBE], dtypes=REAL),
    Row(
        "EuclideanNorm",
        lambda x: tf.math.reduce_euclidean_norm(x, [0, 2]),
        [CUBE],
        dtypes=REAL,
        skip=NEW_IN_XLA,
        grow=large.along_rows("EuclideanNorm"),
    ),
    Row(
        "EuclideanNorm",
        lambda x: tf.math.reduce_euclidean_norm(x, -1, keepdims=True),
        [complex_uniform(2, 3)],
        "complex",
        COMPLEX,
        skip=NEW_IN_XLA,
    ),
    Row(
        "Cumsum",
        lambda x: tf.cumsum(x, -2, exclusive=True),
        [CUBE],
        dtypes=REAL,
        grow=large.along_rows("Cumsum"),
    ),
    Row("Cumprod", tf.math.cumprod, [WITH_ZEROS], dtypes=REAL, grow=large.along_rows("Cumprod")),
    Row(
        "Cumprod",
        functools.partial(tf.math.cumprod, axis=-1, exclusive=True, reverse=True),
        [complex_uniform(2, 4)],
        "complex",
        COMPLEX,
        skip=NEW_IN_XLA,
    ),
    Row(
        "CumulativeLogsumexp",
        tf.math.cumulative_logsumexp,
        [3 * ROWS_OF_DATA],
        dtypes=REAL,
        grow=large.along_rows("CumulativeLogsumexp"),
    ),
    Row(
        SORTED_OPS,
        segments(*SORTED_OPS),
        [ROWS_OF_DATA],
        dtypes=REAL,
        skip=NO_XLA_KERNEL,
        grow=large.segments(*SORTED_OPS),
    ),
    Row(
        "SegmentProd",
        segments("SegmentProd"),
        [WITH_ZEROS],
        dtypes=REAL,
        skip=NO_XLA_KERNEL,
        grow=large.segments("SegmentProd"),
    ),
    Row(
        UNSORTED_OPS,
        unsorted(*UNSORTED_OPS),
        [ROWS_OF_DATA],
        dtypes=REAL,
        grow=large.segments(*UNSORTED_OPS),
    ),
    Row(
        "UnsortedSegmentProd",
        unsorted("UnsortedSegmentProd"),
        [WITH_ZEROS],
        dtypes=REAL,
        grow=large.segments("UnsortedSegmentProd"),
    ),
    # Only XLA has these ops, so every check compiles. They share the rules of the ops above.
    Row(V2, modes.xla(unsorted(*V2, ids=SORTED)), [ROWS_OF_DATA], corner=True),
    sparse_segments(""),
    sparse_segments("WithNumSegments", num_segments=4),
    Row(
        tuple(stem + suffix for suffix in ("Grad", "GradV2") for stem in STEMS),
        fused_sparse_gradients,
        [uniform(3, 2)],
        skip=NO_XLA_KERNEL,
    ),
    Row(("Bincount", "DenseBincount"), dense_counts, [WEIGHTS]),
    Row(("SparseBincount", "RaggedBincount"), scattered_counts, [WEIGHTS], skip=NO_XLA_KERNEL),
    Row("Range", spaced, [0.25, 0.7]),
    Row("LinSpace", lambda a, b: ops.LinSpace(start=a, stop=b, num=4), [0.25, -1.5]),
]

WITHOUT_GRADIENT = dict.fromkeys(("ArgMax", "ArgMin"), "returns an index")
