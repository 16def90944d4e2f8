"""Products, running products and segment products against exact arithmetic."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import exact_products as exact
from tests.support import modes

INF, NAN = np.inf, np.nan
# Each column is one product: every pattern of zeros among four elements.
PATTERNS = np.array(list(itertools.product([0, 1], repeat=4))).T * [[2.0], [-3], [0.5], [7]]
WEIGHTS = np.arange(1.0, 5)[:, None]


def running(exclusive=False, reverse=False):
    f = lambda x: tf.math.cumprod(x, 0, exclusive, reverse) * WEIGHTS
    return f, exact.of_running(4, exclusive, reverse)


def unsorted(x):
    return tf.math.unsorted_segment_prod(x, [2, -1, 2, 2], 4) * WEIGHTS


FAMILIES = {
    "Prod": (lambda x: tf.reduce_prod(x, 0), exact.of_groups([0] * 4)),
    "SegmentProd": (
        lambda x: tf.math.segment_prod(x, [1, 1, 1, 3]) * WEIGHTS,
        exact.of_groups([1, 1, 1, 3]),
    ),
    "UnsortedSegmentProd": (unsorted, exact.of_groups([2, -1, 2, 2])),
    "Cumprod": running(),
    "Cumprod-exclusive": running(exclusive=True),
    "Cumprod-reverse": running(reverse=True),
    "Cumprod-both": running(exclusive=True, reverse=True),
}
MAIN = list(FAMILIES)[:4]


def by_column(terms, x, order=1):
    """Derivatives of each column, summed over every index but the last, as `modes` sums them."""
    columns = (exact.derivative(terms, column, order) for column in np.asarray(x).T)
    return np.stack([d.sum(tuple(range(order - 1))) for d in columns], 1)


def extremes(dtype):
    big = float(np.finfo(dtype).max) ** 0.8
    columns = itertools.product([1 / big, -big, 0, 3], repeat=4)
    return np.array(list(columns), dtype).T


def assert_matches(actual, expected, dtype, tolerance):
    """Where the exact value is out of the dtype's range, so must ours be."""
    actual, limits = np.asarray(actual), np.finfo(dtype)
    overflows = np.abs(expected) > limits.max
    assert not np.isfinite(actual[overflows]).any()
    np.testing.assert_allclose(actual[~overflows], expected[~overflows], tolerance, limits.tiny)


@pytest.mark.parametrize("name", FAMILIES)
def test_any_zeros_to_fourth_order(name):
    f, terms = FAMILIES[name]
    for order in (1, 2, 3, 4):
        actual = modes.mix(f, "reverse " * order)(tf.constant(PATTERNS))
        np.testing.assert_array_equal(actual, by_column(terms, PATTERNS, order))


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        *itertools.product(MAIN, ["jacobian reverse", "reverse reverse unranked"]),
        ("Prod", "forward reverse"),
        ("Prod", "graph reverse reverse"),
        ("SegmentProd", "graph reverse reverse"),
        ("Cumprod", "forward forward"),
    ],
)
def test_zeros_in_other_modes(name, steps):
    f, terms = FAMILIES[name]
    order = sum(step in modes.DERIVATIVES for step in steps.split())
    actual = modes.mix(f, steps)(tf.constant(PATTERNS))
    expected = by_column(terms, PATTERNS, order)
    if steps == "forward forward":
        actual, expected = np.sum(actual, 0), expected.sum(0)
    np.testing.assert_allclose(actual, expected, 1e-14)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-12)])
@pytest.mark.parametrize("name", FAMILIES)
def test_partial_products_out_of_range(name, dtype, tolerance):
    f, terms = FAMILIES[name]
    x = extremes(dtype)
    actual = modes.reverse(f)(tf.constant(x))
    assert_matches(actual, by_column(terms, x), dtype, tolerance)


@pytest.mark.parametrize("name", ["Prod", "Cumprod"])
@pytest.mark.parametrize(
    ("dtype", "x"),
    [
        ("float32", [1e-30, 1e-30, 1e30, 1e30]),
        ("float32", [1e-30] * 20 + [1e30] * 20),
        ("float32", [1e30] * 12 + [1e-30] * 12),
        ("float32", [1e-30, 1e-30, 0, 1e30]),
        ("float64", [1e-15] * 21 + [2.0] * 3),
        ("float64", [1e-30] * 18 + [1e30] * 18),
        ("float64", [1e-160, 1e-160, 1e19, 0]),
        ("complex64", [1e-30j, 1e-30, 1e30 + 1e30j, -1e30]),
        ("complex128", [1e-200j, 1e-200, 1e200 + 1e200j, 0]),
    ],
)
def test_each_way_out_of_range_by_itself(name, dtype, x):
    """One product a call, so that no neighbour's trouble chooses the method."""
    x = np.array(x, dtype)
    f, terms = tf.reduce_prod, exact.of_groups([0] * len(x))
    if name == "Cumprod":
        f = lambda x: tf.math.cumprod(x) * np.arange(1, len(x) + 1)
        terms = exact.of_running(len(x))
    tolerance = 1e-6 if dtype in ("float32", "complex64") else 1e-11
    expected = np.conj(exact.derivative(terms, x))
    assert_matches(modes.reverse(f)(tf.constant(x)), expected, dtype, tolerance)


@pytest.mark.parametrize("name", ["Prod", "Cumprod"])
def test_out_of_range_under_xla_and_in_forward_mode(name):
    f, terms = FAMILIES[name]
    x = np.abs(extremes("float64"))
    expected = by_column(terms, x)
    assert_matches(modes.mix(f, "reverse xla")(tf.constant(x)), expected, "float64", 1e-12)
    tangents = np.reshape(modes.forward(f)(tf.constant(x)), [-1, x.shape[1]])
    assert_matches(tangents.sum(0), expected.sum(0), "float64", 1e-12)


@pytest.mark.parametrize("name", MAIN)
def test_second_order_past_the_range_of_float32(name):
    f, terms = FAMILIES[name]
    x = np.abs(extremes("float32"))
    actual = modes.mix(f, "reverse reverse")(tf.constant(x))
    assert_matches(actual, by_column(terms, x, 2), "float32", 1e-6)


@pytest.mark.parametrize("name", MAIN)
def test_complex_zeros(name):
    f, terms = FAMILIES[name]
    x = PATTERNS * [[1j], [1 + 1j], [1], [2 - 1j]]
    np.testing.assert_allclose(modes.reverse(f)(tf.constant(x)), by_column(terms, x).conj(), 1e-14)


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("steps", ["reverse", "reverse reverse"])
def test_an_unused_product_spoils_no_other(name, steps):
    f, terms = FAMILIES[name]
    x = np.array([[NAN, 1, 0, 2], [INF, 0, -INF, 3], [2, 3, 0, 4], [2, 3, 5, 4]]).T
    expected = np.zeros_like(x)
    expected[:, 2:] = by_column(terms, x[:, 2:], len(steps.split()))
    np.testing.assert_allclose(modes.mix(lambda x: f(x)[..., 2:], steps)(tf.constant(x)), expected)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([NAN, 2, 3], [6, NAN, NAN]),
        ([-INF, 2, 3], [6, -INF, -INF]),
        ([-INF, -INF, 3], [-INF, -INF, INF]),
        ([0, INF, -3], [-INF, 0, 0]),
    ],
)
def test_infinity_and_nan_stay_unless_a_zero_absorbs(x, expected):
    for f in (tf.reduce_prod, lambda x: tf.math.cumprod(x)[-1]):
        np.testing.assert_array_equal(modes.reverse(f)(tf.constant(x, tf.float32)), expected)


@pytest.mark.parametrize("f", [tf.reduce_prod, lambda x: tf.math.cumprod(x)[-1]])
def test_a_zero_slope_absorbs_an_infinite_gradient(f):
    actual = modes.reverse(lambda x: tf.sqrt(f(x)))(tf.constant([2.0, 0, 3]))
    np.testing.assert_array_equal(actual, [0, INF, 0])


def test_segments_stay_apart_and_dropped_elements_get_zero():
    x = tf.constant([NAN, 0, 2, INF, 3, 0, 5])
    f = lambda x: tf.math.unsorted_segment_prod(x, [-1, -1, 1, 0, 1, 0, 1], 2)[1]
    np.testing.assert_array_equal(modes.reverse(f)(x), [0, 0, 15, 0, 10, 0, 6])
    np.testing.assert_array_equal(modes.mix(f, "reverse reverse")(x), [0, 0, 8, 0, 7, 0, 5])


@pytest.mark.parametrize("name", MAIN)
def test_a_gradient_stays_right_with_the_rules_off(name):
    f, terms = FAMILIES[name]
    x = tf.constant(PATTERNS)
    with tf.GradientTape() as outer:
        outer.watch(x)
        first = modes.reverse(f)(x)
    with tfgrads.enabled(False):
        np.testing.assert_array_equal(outer.gradient(first, x), by_column(terms, PATTERNS, 2))


@pytest.mark.parametrize("name", ["Prod", "Cumprod"])
def test_a_gradient_stays_right_in_a_saved_model(name, tmp_path):
    f, terms = FAMILIES[name]
    x = tf.constant(PATTERNS)
    loaded = modes.saved_and_loaded(modes.reverse(f), [x], tmp_path)
    with tfgrads.enabled(False):
        np.testing.assert_array_equal(modes.reverse(loaded)(x), by_column(terms, PATTERNS, 2))


def test_a_hessian_through_a_vectorized_gradient():
    f, terms = FAMILIES["Prod"]
    gradients = functools.partial(tf.vectorized_map, modes.reverse(f))
    actual = modes.reverse(gradients)(tf.constant(PATTERNS.T))
    np.testing.assert_allclose(actual, by_column(terms, PATTERNS, 2).T, 1e-14)


@pytest.mark.parametrize("zeros", [0, 1])
def test_long_products(zeros):
    x = np.exp(np.random.default_rng(0).normal(0, 0.01, 50_000))
    x[30_000 : 30_000 + zeros] = 0
    before = np.cumprod(np.r_[1, x[:-1]])
    after = np.cumprod(np.r_[1, x[:0:-1]])[::-1]
    np.testing.assert_allclose(modes.reverse(tf.reduce_prod)(tf.constant(x)), before * after, 1e-10)
    sums = itertools.accumulate(x[:0:-1], lambda total, factor: 1 + total * factor, initial=1)
    expected = before * list(sums)[::-1]
    np.testing.assert_allclose(modes.reverse(tf.math.cumprod)(tf.constant(x)), expected, 1e-10)
