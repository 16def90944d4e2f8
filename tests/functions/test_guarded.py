import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.row import REAL

sqrt, log1psquare = tfgrads.sqrt_with_finite_grads, tfgrads.log1psquare


def clip(t):
    return tfgrads.clip_by_value_preserve_gradient(t=t, clip_value_min=1e-8, clip_value_max=1)


def largest(dtype):
    return float(np.float64(tf.as_dtype(dtype).max))


def floats(x):
    return np.asarray(x).astype(float)


X = np.array([0.0, 0.25, 4.0])
# Each function with its first and second derivatives at X.
DERIVATIVES = {
    "sqrt": (lambda x: sqrt(x=x), [largest("float32") ** 0.5, 1, 1 / 4], [0, -2, -1 / 32]),
    "clip": (lambda t: tf.square(clip(t)), [2e-8, 0.5, 2], [2, 2, 2]),
    "log1psquare": (
        lambda x: log1psquare(x=x),
        2 * X / (1 + X**2),
        2 * (1 - X**2) / (1 + X**2) ** 2,
    ),
}


@pytest.mark.parametrize("steps", modes.FIRST_ORDER + modes.SECOND_ORDER)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_in_every_mix_of_modes(name, steps, either_switch):
    f, first, second = DERIVATIVES[name]
    expected = first if steps in modes.FIRST_ORDER else second
    np.testing.assert_allclose(modes.mix(f, steps)(tf.constant(X, tf.float32)), expected, 2e-6)


@pytest.mark.parametrize("name", DERIVATIVES)
def test_after_a_saved_model_round_trip(name, tmp_path, either_switch):
    (f, first, second), x = DERIVATIVES[name], tf.constant(X, tf.float32)
    loaded = modes.saved_and_loaded(f, [x], tmp_path)
    np.testing.assert_array_equal(loaded(x), f(x))
    for steps, expected in (("reverse", first), ("forward", first), ("reverse reverse", second)):
        np.testing.assert_allclose(modes.mix(loaded, steps)(x), expected, 2e-6)


@pytest.mark.parametrize("steps", ["reverse", "forward", "reverse xla"])
@pytest.mark.parametrize("dtype", REAL)
def test_the_root_saturates_at_zero(dtype, steps, either_switch):
    x = tf.constant([0, 0, 0, 0, 4, -1], dtype)
    scale = tf.constant([1, largest(dtype) / 2, -largest(dtype), 0, 1, 1], dtype)
    f = (lambda x: sqrt(x * scale)) if steps == "forward" else (lambda x: sqrt(x) * scale)
    expected = [largest(dtype) ** 0.5, largest(dtype), -largest(dtype), 0, 0.25, np.nan]
    np.testing.assert_allclose(floats(modes.mix(f, steps)(x)), expected, rtol=2**-8)
    np.testing.assert_array_equal(floats(sqrt(x)), floats(tf.sqrt(x)))


def test_an_overflow_passes_through_the_root():
    assert modes.reverse(lambda x: sqrt(x) * np.inf)(tf.constant(0.0)) == np.inf


@pytest.mark.parametrize("dtype", REAL)
def test_clipping_is_exact_and_has_slope_one(dtype, either_switch):
    t = tf.cast(tf.constant([-np.inf, -1, 0.3, 1e8, np.inf, np.nan], tf.float64), dtype)
    expected = tf.clip_by_value(t, tf.constant(1e-8, dtype), 1)
    for f in (clip, modes.xla(clip)):
        np.testing.assert_array_equal(floats(f(t))[:-1], floats(expected)[:-1])
    assert np.isnan(floats(clip(t))[-1])
    for step in (modes.reverse, modes.forward):
        np.testing.assert_array_equal(floats(step(clip)(t)), 1)


def test_the_bounds_broadcast_and_get_no_gradient():
    t, low, high = tf.Variable([[0.0, 5.0]] * 3), tf.Variable([1.0, 2.0]), tf.Variable(3.0)
    with tf.GradientTape() as tape:
        clipped = tfgrads.clip_by_value_preserve_gradient(t, low, high)
    np.testing.assert_array_equal(clipped, [[1, 3]] * 3)
    in_t, *in_bounds = tape.gradient(clipped, [t, low, high])
    np.testing.assert_array_equal(in_t, np.ones([3, 2]))
    assert in_bounds == [None, None]


@pytest.mark.parametrize("runner", [lambda f: f, modes.xla], ids=["eager", "xla"])
@pytest.mark.parametrize(
    ("dtype", "smallest", "tolerance"),
    [
        ("float16", 2.0**-14, 1e-3),
        ("bfloat16", 2.0**-126, 8e-3),
        ("float32", 2.0**-126, 5e-7),
        ("float64", 2.0**-1022, 1e-15),
    ],
)
def test_log1psquare_over_the_whole_range(dtype, smallest, tolerance, runner, either_switch):
    sizes = np.geomspace(smallest, largest(dtype) / 1.01, 200)
    x = tf.cast(tf.constant([*sizes, *-sizes]), dtype)
    for f, exact in (
        (log1psquare, lambda x: mp.log1p(x * x)),
        (modes.reverse(log1psquare), lambda x: 2 * x / (1 + x * x)),
    ):
        expected = np.array([float(exact(mp.mpf(point))) for point in floats(x)])
        normal = np.abs(expected) >= smallest
        np.testing.assert_allclose(floats(runner(f)(x))[normal], expected[normal], tolerance)


@pytest.mark.parametrize("f", [sqrt, clip, log1psquare])
def test_arguments(f):
    for x, dtype in [
        (4, tf.float32),
        ([0.5, 4.0], tf.float32),
        (np.array([0.5]), tf.float64),
        (tf.Variable([0.5], dtype=tf.float16), tf.float16),
    ]:
        assert f(x).dtype == dtype
    for x in (tf.constant(4), tf.constant(1j), "4"):
        with pytest.raises(TypeError, match=r"^[xt] must"):
            f(x)
