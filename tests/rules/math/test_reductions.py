"""Sums, means, extremes and norms over axes."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.row import RELEASE, uniform

INF, NAN = np.inf, np.nan
norm = tf.math.reduce_euclidean_norm

# Each op's slopes, from x and its result with the reduced axes kept.
SLOPES = {
    tf.reduce_sum: (np.sum, lambda x, y: np.ones_like(x)),
    tf.reduce_mean: (np.mean, lambda x, y: np.full_like(x, y.size / x.size)),
    tf.reduce_max: (np.max, lambda x, y: x == y),
    tf.reduce_min: (np.min, lambda x, y: x == y),
    tf.reduce_prod: (np.prod, lambda x, y: y / x),
    norm: (lambda x, **how: np.sqrt(np.sum(x * x, **how)), lambda x, y: x / y),
}
each_reduction = pytest.mark.parametrize("reduce", SLOPES, ids=lambda f: f.__name__)


def assert_right(reduce, x, axes, derivative):
    reference, slopes = SLOPES[reduce]
    y = reference(x, axis=tuple(np.ravel(axes).astype(int)), keepdims=True)
    actual = derivative(tf.constant(x))
    assert actual.shape == x.shape
    np.testing.assert_allclose(actual, 2 * y * slopes(x, y), 1e-12)


@each_reduction
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((), []),
        ((2, 3), []),
        ((2, 3, 4), 1),
        ((2, 3, 4, 2), [3, 0, -3]),
        ((2, 3), [[1], [0]]),
        ((2,) * 7, [0, 2, 4, 6]),
    ],
)
def test_any_axes_at_any_rank(reduce, shape, axes):
    for keepdims in (False, True):
        f = lambda x, keep=keepdims: tf.square(reduce(x, tf.constant(axes, tf.int64), keep))
        assert_right(reduce, np.asarray(uniform(*shape)), axes, modes.reverse(f))


@each_reduction
@pytest.mark.parametrize("runner", [modes.dynamic, modes.unranked])
def test_axes_that_are_known_only_at_run_time(reduce, runner):
    run = runner(modes.reverse(lambda x, axes: tf.square(reduce(x, axes))))
    assert_right(reduce, uniform(2, 3, 4), [-1, 0], lambda x: run(x, tf.constant([-1, 0], "int64")))


@pytest.mark.parametrize("f", [*SLOPES, tf.math.cumprod, tf.math.cumulative_logsumexp])
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_tensors(f, shape):
    gradient = modes.mix(lambda x: tf.square(f(x, 0)), "reverse reverse")
    assert gradient(tf.zeros(shape)).shape == shape


@pytest.mark.parametrize("reduce", [tf.reduce_mean, tf.reduce_max])
def test_the_tangent_of_an_empty_reduction_is_zero(reduce):
    np.testing.assert_array_equal(modes.forward(lambda x: reduce(x, 0))(tf.zeros([0, 2])), [0, 0])


@pytest.mark.parametrize("reduce", [tf.reduce_mean, tf.reduce_max])
@pytest.mark.parametrize("steps", ["reverse", "reverse dynamic"])
def test_counts_past_the_range_of_float16(reduce, steps):
    gradient = modes.mix(lambda x: 1024 * reduce(x, 0), steps)(tf.ones([2**17, 2], tf.float16))
    np.testing.assert_array_equal(gradient, 2.0**-7)


def test_the_tangent_of_a_long_float16_mean():
    assert modes.forward(tf.reduce_mean)(tf.zeros([2**17], tf.float16)) == 1


@pytest.mark.parametrize("reduce", [tf.reduce_max, tf.reduce_min])
@pytest.mark.parametrize("steps", ["reverse", "reverse graph"])
def test_nan_stays_in_its_row_and_only_if_the_row_is_used(reduce, steps):
    x = tf.constant([[NAN, NAN], [NAN, NAN], [2, 2]])
    actual = modes.mix(lambda x: reduce(x, 1)[1:], steps)(x)
    np.testing.assert_array_equal(actual, [[0, 0], [NAN, NAN], [0.5, 0.5]])


def test_nan_stays_in_its_row_in_forward_mode():
    actual = modes.forward(lambda x: tf.reduce_max(x, 1))(tf.constant([[NAN, NAN], [2, 3]]))
    np.testing.assert_array_equal(actual, [NAN, 1])


def test_elements_that_lose_absorb_an_infinite_gradient():
    actual = modes.reverse(lambda x: tf.sqrt(tf.reduce_max(x)))(tf.constant([0.0, -1]))
    np.testing.assert_array_equal(actual, [INF, 0])


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *(("float32", scale) for scale in (1e-37, 1e-25, 1e-20, 1, 1e20, 5e37)),
        *(("float64", scale) for scale in (1e-300, 1e-160, 1e300)),
        *(("float16", scale) for scale in (2.0**-13, 1024)),
        ("bfloat16", 2.0**100),
    ],
)
def test_the_norm_of_tiny_and_huge_values(dtype, scale):
    x = tf.cast(np.array([3, 0, -4]) * float(scale), dtype)
    tolerance = {"float32": 1e-6, "float64": 1e-15}.get(dtype, 4e-3)
    np.testing.assert_allclose(np.float64(modes.reverse(norm)(x)), [0.6, 0, -0.8], tolerance)


@pytest.mark.parametrize("steps", ["reverse", "reverse xla", "reverse reverse"])
def test_each_norm_has_its_own_scale(steps):
    if "xla" in steps and RELEASE < (2, 22):
        pytest.skip("XLA has no kernel for the forward op")
    scales = np.array([[1e-30], [1], [1e30], [0]])
    x = tf.constant(scales * [3, 4], tf.float32)
    expected = np.where(scales, [0.6, 0.8], 0)
    if steps == "reverse reverse":
        expected = np.where(scales, [0.032, -0.024] / np.where(scales, scales, 1), 0)
    np.testing.assert_allclose(modes.mix(lambda x: norm(x, 1), steps)(x), expected, 1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_the_norm_of_complex_values(scale):
    z = tf.constant(np.array([1 + 2j, -2 + 4j]) * scale, tf.complex64)
    np.testing.assert_allclose(modes.reverse(norm)(z), [0.2 + 0.4j, -0.4 + 0.8j], 1e-6)
    np.testing.assert_array_equal(modes.reverse(lambda z: tf.math.imag(norm(z)))(z), 0)
    np.testing.assert_allclose(modes.forward(norm)(z), -0.2, 1e-6)


def test_zeros_absorb_around_a_norm():
    x = tf.constant([[NAN, 1], [0, 0], [0, 4]])
    actual = modes.reverse(lambda x: tf.sqrt(norm(x, 1))[1:])(x)
    np.testing.assert_array_equal(actual, [[0, 0], [0, 0], [0, 0.25]])


@pytest.mark.parametrize("reduce", [tf.reduce_max, tf.reduce_prod, norm])
def test_without_absorption_an_unused_nan_row_is_nan(reduce):
    with tfgrads.enabled(absorb_zeros=False):
        actual = modes.reverse(lambda x: reduce(x, 1)[1])(tf.constant([[NAN, NAN], [1, 0]]))
    assert np.isnan(actual[0]).all() and np.isfinite(actual[1]).all()


@pytest.mark.parametrize("steps", ["reverse", "reverse xla", "reverse reverse"])
def test_nested_logsumexp_over_a_row_of_minus_infinity(steps):
    f = lambda x: tf.reduce_logsumexp(tf.reduce_logsumexp(x, 1)) ** 2 / 2
    actual = modes.mix(f, steps)(tf.constant([[-INF, -INF], [0, 0]]))
    share = 0.5 if steps == "reverse reverse" else np.log(2) / 2
    np.testing.assert_allclose(actual, [[0, 0], [share, share]], 1e-6)


IDS = np.array([0, 0, 1, 1])
PICKERS = {
    "max": lambda x: tf.reduce_max(x, 1, keepdims=True),
    "min": tf.reduce_min,
    "segment": lambda x: tf.math.unsorted_segment_max(x, IDS, 2),
    "scatter": lambda x: tf.tensor_scatter_nd_max(x[:2] - 1, IDS[:, None], x),
}


@pytest.mark.parametrize("name", PICKERS)
def test_xla_finds_the_picked_element_though_its_kernels_round_differently(name):
    def gradients(a, b):
        f = lambda a, b: tf.nn.softplus(PICKERS[name](a - a / b))
        return tfgrads.value_and_gradient(f, a, b)[1]

    compiled = modes.xla(gradients)
    for seed in range(10):
        args = tf.constant(uniform(5, seed=seed)), tf.constant(uniform(4, 1, seed=seed))
        for actual, eager in zip(compiled(*args), gradients(*args), strict=True):
            np.testing.assert_allclose(actual, eager, 1e-12, 1e-14)


def test_a_compiled_maximum_can_be_vectorized():
    x = tf.constant([[1.0, 3, 3], [5, 4, 0]])
    slopes = [[0, 0.5, 0.5], [1, 0, 0]]
    np.testing.assert_array_equal(modes.mix(PICKERS["max"], "xla jacobian")(x), slopes)
    np.testing.assert_array_equal(
        tf.vectorized_map(modes.mix(tf.reduce_max, "reverse xla"), x), slopes
    )
