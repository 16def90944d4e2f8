import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.support import modes, towers

special = tf.math.special
INF, NAN = np.inf, np.nan


@towers.precise
def dawsn(x, count):
    value = x * mp.hyp1f1(1, 1.5, -x * x)
    return towers.gaussian(-2, x, count, value, 1 - 2 * x * value)


@towers.precise
def spence(x, count):
    """By Leibniz's rule on (1 − x) y′ = log x."""
    log = towers.logarithm([x, 1, *[0] * count])
    y = [mp.nan]
    for n in range(count):
        y.append(-log[n + 1] / (n + 1) if x == 1 else (log[n] + (n and n * y[n])) / (1 - x))
    return y


@towers.precise
def expint(x, count):
    """By Leibniz's rule on x y′ = exp(x)."""
    y = [mp.nan, mp.exp(x) / x]
    for n in range(1, count):
        y.append((mp.exp(x) - n * y[n]) / x)
    return y


def fresnel(part):
    @towers.precise
    def tower(x, count):
        rate, wave = 1j * mp.pi, mp.expjpi(x * x / 2)
        return [mp.nan, *map(part, towers.gaussian(rate, x, count - 1, wave, rate * x * wave))]

    return tower


POSITIVE = [1e-300, 1e-30, 1e-8, 1e-3, *np.geomspace(0.1, 30, 40), 90, 712, 1e4 / 3, 1e8 / 3, 1e20]
SIGNED = [*POSITIVE, 0, -1e-8, -2.3, -1e4 / 3, 1e100]
WHOLE_NUMBERS = [1, 2, 3, 1001, 10**7 + 1]
CASES = {
    "dawsn": (dawsn, SIGNED),
    "spence": (spence, [*POSITIVE, 1, 1 - 1e-12, 1 + 1e-6, 0.989, 0.991, 1.01, 1.011, 1e300]),
    "expint": (expint, POSITIVE),
    "fresnel_cos": (fresnel(mp.re), SIGNED + WHOLE_NUMBERS),
    "fresnel_sin": (fresnel(mp.im), SIGNED + WHOLE_NUMBERS),
}


@pytest.mark.parametrize(
    ("dtype", "runner", "count", "tolerance"),
    [
        pytest.param("float32", lambda f: f, 3, 2e-7, id="float32"),
        pytest.param("float64", lambda f: f, 6, 1e-12, id="float64"),
        pytest.param("float64", modes.graph, 2, 1e-12, id="graph"),
    ],
)
@pytest.mark.parametrize("name", CASES)
def test_derivatives_over_the_whole_range(name, dtype, runner, count, tolerance):
    tower, points = CASES[name]
    x = towers.representable(points, dtype)
    found = runner(lambda x: towers.nested_gradients(getattr(special, name), x, count))(x)
    towers.assert_accurate(found, tower, x, tolerance, lowest_order=1)


@pytest.mark.parametrize(
    ("name", "x", "first", "second"),
    [
        ("dawsn", [-INF, INF], [0, 0], [0, 0]),
        ("spence", [-1, 0, 1, INF], [NAN, -INF, -1, 0], [NAN, INF, 0.5, 0]),
        ("expint", [-1, 0, INF], [NAN, INF, INF], [NAN, -INF, INF]),
        ("fresnel_cos", [0, INF], [1, NAN], [0, NAN]),
        ("fresnel_sin", [0, INF], [0, NAN], [0, NAN]),
    ],
)
def test_limits_and_the_outside_of_the_domain(name, x, first, second):
    _, *found = towers.nested_gradients(getattr(special, name), tf.constant([*x, NAN]), 2)
    np.testing.assert_array_equal(found, [[*first, NAN], [*second, NAN]])


@pytest.mark.parametrize("name", CASES)
def test_an_unused_branch_contributes_zero(name):
    f = lambda x: tf.where(tf.equal(x, 2), getattr(special, name)(x), 0.0)
    _, *found = towers.nested_gradients(f, tf.constant([-1, 0, 1e4, INF, NAN]), 2)
    np.testing.assert_array_equal(found, 0)
