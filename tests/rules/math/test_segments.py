"""Segment ops, sparse segment ops and weighted counts."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes

ops = tf.raw_ops
INF, NAN = np.inf, np.nan
KINDS = ["Sum", "Max", "Min", "Prod"]
SPARSE = {"sum": 1, "mean": 1 / 2, "sqrt_n": 2**-0.5}  # The slopes in a segment of two.
NO_IDS = np.zeros(0, np.int32)


def unsorted(kind, ids, count):
    op = getattr(ops, f"UnsortedSegment{kind}")
    return lambda x: op(data=x, segment_ids=ids, num_segments=count)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", ["reverse", "reverse reverse"])
def test_no_segments_or_no_data(kind, steps):
    gradient = modes.mix(lambda x: unsorted(kind, [-1, -1], 0)(x) ** 2, steps)
    np.testing.assert_array_equal(gradient(tf.constant([0, NAN])), [0, 0])
    gradient = modes.mix(lambda x: unsorted(kind, NO_IDS, 2)(x) ** 2, steps)
    assert gradient(tf.zeros([0, 3])).shape == (0, 3)


@pytest.mark.parametrize(("kind", "dtype"), [("Sum", "int16"), *((k, "int64") for k in KINDS)])
def test_ids_of_any_dtype_and_rank(kind, dtype):
    f = unsorted(kind, np.array([[1, -1], [0, -5]], dtype), 2)
    actual = modes.reverse(lambda x: f(x) * [[2], [3]])(tf.ones([2, 2, 1]))
    np.testing.assert_array_equal(actual[..., 0], [[3, 0], [2, 0]])
    np.testing.assert_array_equal(modes.reverse(unsorted(kind, 1, 2))(tf.ones([3])), [1, 1, 1])


def test_xla_drops_ids_past_the_last_segment():
    def f(x):
        v2 = (getattr(ops, f"Segment{kind}V2") for kind in KINDS)
        results = [op(data=x, segment_ids=[0, 0, 2], num_segments=2) for op in v2]
        return tf.stack([*results, *(unsorted(kind, [0, 0, 7], 2)(x) for kind in KINDS)])

    actual = modes.mix(f, "reverse xla")(tf.constant([2.0, 3, 5]))
    np.testing.assert_array_equal(actual, [10, 8, 0])


def test_a_session_differentiates_a_compiled_product():
    f = modes.xla(tf.reduce_prod)
    actual = modes.mix(f, "symbolic session")(tf.constant([2.0, 0, 5]))
    np.testing.assert_array_equal(actual, [0, 10, 0])


@pytest.mark.parametrize(
    ("f", "tangent"),
    [
        (lambda x: tf.math.segment_mean(x, [0, 0, 2]), 1),
        (lambda x: tf.math.segment_max(x, [0, 0, 2]), 1),
        (lambda x: tf.math.segment_prod(x, [0, 0, 2]), 4),
        (unsorted("Min", [0, 0, 2], 3), 1),
        (lambda x: tf.math.unsorted_segment_mean(x, [0, 0, 2], 3), 1),
    ],
)
def test_an_empty_segment_has_a_zero_tangent(f, tangent):
    np.testing.assert_array_equal(modes.forward(f)(tf.constant([2.0, 2, 4])), [tangent, 0, 1])


@pytest.mark.parametrize(
    "f", [lambda x: tf.math.segment_max(x, [0, 0, 1, 1, 1]), unsorted("Max", [0, 0, 1, 1, 1], 2)]
)
def test_ties_share_and_a_nan_segment_spoils_no_other(f):
    x = tf.constant([NAN, NAN, 0, -1, 0])
    np.testing.assert_array_equal(modes.reverse(lambda x: f(x)[1])(x), [0, 0, 0.5, 0, 0.5])
    np.testing.assert_array_equal(modes.reverse(lambda x: f(x)[1] ** 0.5)(x), [0, 0, INF, 0, INF])


@pytest.mark.parametrize("f", [tf.math.segment_mean, tf.math.segment_max, tf.sparse.segment_mean])
def test_long_float16_segments(f):
    ids = [tf.range(4096)] * (f is tf.sparse.segment_mean) + [tf.zeros([4096], tf.int32)]
    actual = modes.reverse(lambda x: f(x, *ids))(tf.ones([4096], tf.float16))
    np.testing.assert_array_equal(actual, 2.0**-12)


def sparse(name, indices=(3, 1, 3, 0), ids=(0, 0, 2, 2), **options):
    indices, ids = tf.constant(indices, tf.int64), tf.constant(ids, tf.int64)
    return lambda x: getattr(tf.sparse, f"segment_{name}")(x, indices, ids, **options)


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_gradient_stays_sparse(name):
    x = tf.ones([5, 2])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = sparse(name, sparse_gradient=True)(x)
    gradient = tape.gradient(y, x)
    np.testing.assert_array_equal(gradient.indices, [0, 1, 3])
    np.testing.assert_allclose(gradient.values[:, 0], np.array([1, 1, 2]) * SPARSE[name], 1e-6)


@pytest.mark.parametrize("sparse_gradient", [False, True])
@pytest.mark.parametrize(
    "steps",
    ["graph reverse reverse", "reverse forward", "jacobian reverse", "reverse reverse unranked"],
)
def test_sparse_segments_at_second_order(steps, sparse_gradient):
    f = sparse("mean", num_segments=5, sparse_gradient=sparse_gradient)
    actual = modes.mix(lambda x: tf.square(f(x)), steps)(tf.ones([5]))
    np.testing.assert_allclose(actual, [1, 1, 0, 2, 0])


def test_sparse_segments_in_forward_mode_with_a_sparse_gradient():
    f = sparse("sqrt_n", sparse_gradient=True)
    np.testing.assert_allclose(modes.forward(f)(tf.ones([5])), [2**0.5, 0, 2**0.5], 1e-6)


@pytest.mark.parametrize("sparse_gradient", [False, True])
def test_sparse_segments_differentiate_again_with_the_rules_off(sparse_gradient):
    x = tf.ones([5])
    with tf.GradientTape() as outer:
        outer.watch(x)
        first = modes.reverse(lambda x: sparse("sum", sparse_gradient=sparse_gradient)(x) ** 2)(x)
    with tfgrads.enabled(False):
        np.testing.assert_allclose(modes.dense(outer.gradient(first, x), x), [4, 4, 0, 8, 0])


@pytest.mark.parametrize("steps", ["reverse", "reverse dynamic"])
def test_sparse_segments_without_indices(steps):
    f = lambda x, ids: tf.sparse.segment_sum(x, ids, ids, num_segments=2)
    np.testing.assert_array_equal(modes.mix(f, steps)(tf.ones([5, 40]), tf.constant(NO_IDS)), 0)


@pytest.mark.parametrize("steps", ["reverse", "reverse unranked"])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (tf.constant, [[1, 2], [0, 4]]),
        (tf.ragged.constant, [[1, 2], [0, 4]]),
        (tf.sparse.from_dense, [[0, 2], [0, 4]]),  # It leaves the value 0 out.
    ],
)
def test_bincount_by_rows_drops_values_past_the_last_bin(values, expected, steps):
    def f(w):
        bins, w = values([[0, 1], [5, 1]]), tf.reshape(w, [2, 2])
        if isinstance(bins, tf.SparseTensor):
            w = bins.with_values(tf.gather_nd(w, bins.indices))
        elif isinstance(bins, tf.RaggedTensor):
            w = bins.with_values(tf.reshape(w, [4]))
        return tf.math.bincount(bins, w, maxlength=2, axis=-1) * [[1, 2], [3, 4]]

    np.testing.assert_array_equal(modes.mix(f, steps)(tf.ones([2, 2])), expected)


def test_bincounts_that_ignore_their_weights():
    unweighted = lambda w: ops.DenseBincount(input=[[0, 1]], size=2, weights=w)
    assert modes.reverse(unweighted)(tf.zeros([0])).shape == (0,)
    binary = lambda w: ops.DenseBincount(input=[0, 1], size=2, weights=w, binary_output=True)
    np.testing.assert_array_equal(modes.reverse(binary)(tf.ones([2])), [0, 0])
    no_bins = lambda w: ops.Bincount(arr=[0, 1], size=0, weights=w)
    np.testing.assert_array_equal(modes.reverse(no_bins)(tf.ones([2])), [0, 0])
