"""The one-variable functions that stay accurate in both tails."""

import mpmath as mp
import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import tfgrads
from tests.support import modes, towers
from tests.support.compare import assert_close
from tests.support.row import REAL
from tfgrads._numerics.special.normal import erfcx_derivative

INF, NAN = np.inf, np.nan


@towers.precise
def ndtr(x, count):
    return [mp.ncdf(x), *towers.gaussian(-1, x, count - 1, mp.npdf(x), -x * mp.npdf(x))]


@towers.precise
def log_ndtr(x, count):
    log, *higher = towers.logarithm(ndtr(x, count))
    return [mp.log1p(-mp.ncdf(-x)) if x > 0 else log, *higher]


def ndtri(p, count):
    """Order n is Pₙ(x) / φ(x)ⁿ at the quantile x."""
    with mp.workdps(50):
        x = mp.mpf(scipy.special.ndtri(float(p)))
        for _ in range(3):
            x -= (mp.ncdf(x) - p) / mp.npdf(x)
        s = x * x
        factors = [1, x, 1 + 2 * s, x * (7 + 6 * s), 7 + 46 * s + 24 * s * s]
        return [x, *(c / mp.npdf(x) ** n for n, c in enumerate(factors[:count], 1))]


@towers.precise
def log_cdf_laplace(x, count):
    if x < 0:
        return [x - mp.log(2), 1, *[0] * (count - 1)]
    survival = [(-1) ** n * mp.exp(-x) / 2 for n in range(count + 1)]
    _, *higher = towers.logarithm([1 - survival[0], *(-s for s in survival[1:])])
    return [mp.log1p(-survival[0]), *higher]


@towers.precise
def sigmoid(x, count):
    """The slope of log(1 + exp(x)), taken on the left and mirrored to the right."""
    decay = mp.exp(-abs(x))
    _, value, *higher = towers.logarithm([1 + decay, *[decay] * (count + 1)])
    return (
        [1 - value, *(y * (-1) ** n for n, y in enumerate(higher))] if x > 0 else [value, *higher]
    )


def tanh(x, count):
    _, *higher = sigmoid(2 * x, count)
    return [mp.tanh(x), *(2 ** (n + 1) * y for n, y in enumerate(higher, 1))]


SIZES = [1e-300, 1e-30, 1e-8, 1e-3, *np.geomspace(0.1, 13, 25), 20, 37, 43, 80, 350, 700, 1e4, 1e18]
LINE = [0, *SIZES, *np.negative(SIZES)]
SMALL = [2.3e-308, 1e-100, 1.2e-38, 1e-15, 1e-7, 1e-3, 0.0099, 0.0101, 0.2, 0.49, 0.5 - 1e-12]
TAILS = [-30, -5, -0.5, 0, 1.5, 20]
# A function's tower, points that cover its domain, and a few of them that include the tails.
CASES = {
    "ndtr": (ndtr, LINE, TAILS),
    "log_ndtr": (log_ndtr, [*LINE, -1e100], [-1e6, *TAILS]),
    "ndtri": (ndtri, [*SMALL, 0.5, *(1 - p for p in SMALL[3:])], [1e-30, 0.3, 0.5, 1 - 1e-9]),
    "log_cdf_laplace": (log_cdf_laplace, LINE, [-1e6, *TAILS, 100]),
    "sigmoid": (sigmoid, LINE, [*TAILS, 100]),
    "tanh": (tanh, LINE, [*TAILS, 100]),
}
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 5e-6, "float64": 1e-12}
each_function = pytest.mark.parametrize("name", CASES)


def by_keyword(name):
    return lambda x: getattr(tfgrads, name)(**{"p" if name == "ndtri" else "x": x})


def in_the_tails(name):
    """A few points, and the exact derivatives of orders 0 to 2 at them."""
    tower, _, points = CASES[name]
    exact = np.array([tower(mp.mpf(point), 2) for point in points], float)
    return tf.constant(points, tf.float64), exact.T


@pytest.mark.parametrize(
    ("dtype", "runner", "count"),
    [
        pytest.param("float16", lambda f: f, 1, id="float16"),
        pytest.param("bfloat16", lambda f: f, 1, id="bfloat16"),
        pytest.param("float32", lambda f: f, 3, id="float32"),
        pytest.param("float64", lambda f: f, 4, id="float64"),
        pytest.param("float32", modes.xla, 2, id="float32-xla"),
        pytest.param("float64", modes.xla, 2, id="float64-xla"),
    ],
)
@each_function
def test_value_and_derivatives_over_the_whole_range(name, dtype, runner, count):
    tower, points, _ = CASES[name]
    x = towers.representable(points, dtype)
    x = x[x < 1] if name == "ndtri" else x
    found = runner(lambda x: towers.nested_gradients(by_keyword(name), x, count))(x)
    assert {y.dtype for y in found} == {x.dtype}
    towers.assert_accurate(found, tower, x, TOLERANCES[dtype])


@pytest.mark.parametrize(
    "steps",
    [
        "forward",
        "jacobian",
        "graph reverse",
        "forward unranked",
        "reverse forward",
        "forward reverse",
        "forward forward",
        "reverse reverse dynamic",
        "symbolic symbolic session",
    ],
)
@each_function
def test_in_mixes_of_modes_with_the_rules_off(name, steps):
    x, exact = in_the_tails(name)
    with tfgrads.enabled(False):
        found = modes.mix(by_keyword(name), steps)(x)
    assert_close(
        found, exact[sum(step in modes.DERIVATIVES for step in steps.split())], 1e-11, scale=0
    )


@each_function
def test_after_a_saved_model_round_trip(name, tmp_path):
    x, exact = in_the_tails(name)
    with tfgrads.enabled(False):
        loaded = modes.saved_and_loaded(by_keyword(name), [x], tmp_path)
        assert_close(tf.stack(towers.nested_gradients(loaded, x, 2)), exact, 1e-11, scale=0)


@each_function
def test_the_gradient_of_a_vectorized_map(name):
    x, exact = in_the_tails(name)
    assert_close(
        modes.reverse(lambda x: tf.vectorized_map(by_keyword(name), x))(x), exact[1], 1e-11, scale=0
    )


@pytest.mark.parametrize(
    ("name", "at_minus_infinity", "at_infinity"),
    [
        ("ndtr", [0, 0, 0], [1, 0, 0]),
        ("log_ndtr", [-INF, INF, -1], [0, 0, 0]),
        ("log_cdf_laplace", [-INF, 1, 0], [0, 0, 0]),
        ("sigmoid", [0, 0, 0], [1, 0, 0]),
        ("tanh", [-1, 0, 0], [1, 0, 0]),
    ],
)
def test_infinities_and_nan(name, at_minus_infinity, at_infinity, either_switch):
    found = towers.nested_gradients(by_keyword(name), tf.constant([-INF, INF, NAN]), 2)
    np.testing.assert_array_equal(np.transpose(found), [at_minus_infinity, at_infinity, [NAN] * 3])


@pytest.mark.parametrize("dtype", REAL)
def test_the_quantile_has_a_finite_slope_at_both_ends(dtype, either_switch):
    p = tf.constant([0, 1, -0.5, 1.5, NAN], dtype)
    steep = float(np.float64(p.dtype.max)) ** 0.5
    expected = [[-INF, INF, *[NAN] * 3], [steep, steep, *[NAN] * 3], [0, 0, *[NAN] * 3]]
    found = towers.nested_gradients(tfgrads.ndtri, p, 2)
    np.testing.assert_allclose(np.array(found).astype(float), expected, 2**-8)
    tangent = modes.forward(tfgrads.ndtri)(p)
    np.testing.assert_allclose(np.array(tangent).astype(float), expected[1], 2**-8)


@each_function
def test_an_unused_branch_contributes_zero(name, either_switch):
    f = lambda x: tf.where(tf.equal(x, 0.25), by_keyword(name)(x), 0.0)
    _, *found = towers.nested_gradients(f, tf.constant([-INF, -1e30, 0, 1, INF, NAN]), 2)
    np.testing.assert_array_equal(found, 0)


@each_function
def test_arguments(name):
    f = by_keyword(name)
    for x, dtype, shape in [
        (1, tf.float32, []),
        (np.full([2, 0], 0.5), tf.float64, [2, 0]),
        (tf.Variable([0.5], dtype=tf.float16), tf.float16, [1]),
    ]:
        assert (f(x).dtype, f(x).shape) == (dtype, shape)
    for x in (tf.constant(1), tf.constant(1j), "1"):
        with pytest.raises(TypeError, match=r"^[px] must"):
            f(x)


def test_the_scaled_complementary_error_function():
    @towers.precise
    def tower(x, count):
        value = mp.exp(x * x) * mp.erfc(x)
        return towers.gaussian(2, x, count, value, 2 * x * value - 2 / mp.sqrt(mp.pi))

    x = tf.constant([-20, -1, 0, *SIZES], tf.float64)
    towers.assert_accurate([erfcx_derivative(k, x) for k in range(5)], tower, x, 1e-12)
