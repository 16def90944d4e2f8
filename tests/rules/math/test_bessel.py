import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes, towers

special = tf.math.special
INF, NAN = np.inf, np.nan
NAMES = ["i0", "i1", "i0e", "i1e", "j0", "j1", "k0", "k1", "k0e", "k1e", "y0", "y1"]
TOWERS = {name: towers.bessel(name[0], int(name[1]), name.endswith("e")) for name in NAMES}
# Both ends of the range, and both sides of every change of method up to the sixth order.
POINTS = [1e-300, 1e-30, 1e-19, 1e-8, 1e-4, 0.0099, 0.0101, 0.3, 0.7, 1.1, 1.5, 1.99, 2.01, 4.4]
POINTS += [9, 17, 27, 29.5, 31, 35, 37, 90, 199, 201, 712, 1e4, 1e8, 1e20, 1e100, 1e300]


def function(name):
    return getattr(special, f"bessel_{name}")


def points(name, dtype):
    return towers.representable(POINTS + ([0, -1e-8, -3, -1e4] if name[0] in "ij" else []), dtype)


@pytest.mark.parametrize(
    ("dtype", "count", "tolerance"), [("float32", 2, 2e-7), ("float64", 6, 1e-11)]
)
@pytest.mark.parametrize("name", NAMES)
def test_derivatives_over_the_whole_range(name, dtype, count, tolerance):
    x = points(name, dtype)
    found = towers.nested_gradients(function(name), x, count)
    towers.assert_accurate(found, TOWERS[name], x, tolerance, lowest_order=1)


@pytest.mark.parametrize(("name", "runner"), [("i1e", modes.xla), ("k1e", modes.graph)])
def test_compilers_keep_the_accuracy(name, runner):
    x = points(name, "float64")
    found = runner(lambda x: towers.nested_gradients(function(name), x, 2))(x)
    towers.assert_accurate(found, TOWERS[name], x, 1e-11, lowest_order=1)


@pytest.mark.parametrize(
    ("name", "x", "first", "second"),
    [
        ("i0", [-INF, INF], [-INF, INF], [INF, INF]),
        ("i1", [-INF, INF], [INF, INF], [-INF, INF]),
        *((name, [-INF, INF], [0, 0], [0, 0]) for name in ("i0e", "i1e", "j0", "j1")),
        *((name, [-1, 0, INF], [NAN, -INF, 0], [NAN, INF, 0]) for name in NAMES if "k" in name),
        *((name, [-1, 0, INF], [NAN, INF, 0], [NAN, -INF, 0]) for name in ("y0", "y1")),
    ],
)
def test_limits_and_the_outside_of_the_domain(name, x, first, second):
    _, *found = towers.nested_gradients(function(name), tf.constant([*x, NAN]), 2)
    np.testing.assert_array_equal(found, [[*first, NAN], [*second, NAN]])


@pytest.mark.parametrize("name", NAMES)
def test_an_unused_branch_contributes_zero(name):
    f = lambda x: tf.where(tf.equal(x, 1), function(name)(x), 0.0)
    _, *found = towers.nested_gradients(f, tf.constant([-1, 0, 1e4, INF, NAN]), 2)
    np.testing.assert_array_equal(found, 0)


def test_log_i0_written_with_the_scaled_function_is_smooth_at_zero():
    f = lambda x: tf.math.log(special.bessel_i0e(x)) + tf.abs(x)
    found = towers.nested_gradients(f, tf.constant(0.0, tf.float64), 4)
    np.testing.assert_allclose(found, [0, 0, 1 / 2, 0, -3 / 8], atol=1e-15)


@pytest.mark.parametrize("name", ["i0", "i0e", "j1", "k0e"])
def test_a_saved_gradient_can_be_differentiated(name, tmp_path, either_switch):
    x = tf.constant([1e-8, 0.7, 90, 201], tf.float64)
    with tfgrads.enabled():
        slope = modes.saved_and_loaded(modes.reverse(function(name)), [x], tmp_path)
    found = [function(name)(x), *towers.nested_gradients(slope, x, 1)]
    towers.assert_accurate(found, TOWERS[name], x, 1e-11, lowest_order=1)
