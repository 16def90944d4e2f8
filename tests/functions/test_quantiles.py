"""The inverses of igamma, igammac and betainc, against mpmath."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tests.support import modes
from tfgrads import betaincinv, igammacinv, igammainv

PROBABILITIES = 1e-30, 1e-4, 0.4, 0.9, 1 - 2.0**-23, 1 - 1e-10
GAMMA_SHAPES = [(a,) for a in (0.01, 0.3, 1, 2.5, 10, 300, 1e5)]
BETA_SHAPES = [(0.01, 0.01), (0.01, 1e5), (0.5, 2), (1, 1), (30, 0.2), (3, 1e5), (1e3, 2e3)]
TOLERANCES = {np.float32: 2e-5, np.float64: 1e-10}


def gamma_at(t, a):
    """x, the distribution function, its slope in t = log x, and dx/dt."""
    x = mp.exp(t)
    w = mp.exp(a * t - x - mp.loggamma(a))
    return x, w / a * mp.hyp1f1(1, a + 1, x, maxterms=10**6), w, x


def beta_at(t, a, b):
    """The same for t = logit x."""
    x, y = 1 / (1 + mp.exp(-t)), 1 / (1 + mp.exp(t))
    w = x**a * y**b / mp.beta(a, b)
    series = lambda a, b, x: mp.mp.hypsum(2, 1, "RRR", [a + b, mp.mpf(1), a + 1], x, maxterms=10**6)
    return x, w / a * series(a, b, x) if t < 0 else 1 - w / b * series(b, a, y), w, x * y


def exact(function, *point):
    """The quantile and its gradient, by Newton's method from SciPy's, or None if x underflows."""
    *shapes, p = point
    start = getattr(special, function.__name__.replace("igamma", "gammainc"))(*point)
    at, t = gamma_at, np.log(start)
    if function is betaincinv:
        rest = special.betainccinv(*shapes[::-1], p)
        at, t = beta_at, t - np.log(rest)
    if not abs(t) < 650:
        return None
    with mp.workdps(75):
        shapes, t, sign = list(map(mp.mpf, shapes)), mp.mpf(t), -1 if function is igammacinv else 1
        for _ in range(3):
            x, below, w, stretch = at(t, *shapes)
            t += ((p if sign > 0 else 1 - mp.mpf(p)) - below) / w
        x, below, w, stretch = at(t, *shapes)
        h = mp.mpf(10) ** -20
        moved = [[s + h * (i == j) for j, s in enumerate(shapes)] for i in range(len(shapes))]
        slopes = [(below - at(t, *other)[1]) / h for other in moved]
        return [float(x), *(float(slope * stretch / w) for slope in (*slopes, sign))]


def value_and_gradient(function, *arguments):
    with tf.GradientTape() as tape:
        tape.watch(arguments)
        x = function(*arguments)
    return np.array([x, *tape.gradient(x, arguments)])


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        *itertools.product([igammainv, igammacinv], TOLERANCES),
        pytest.param(betaincinv, np.float32, marks=pytest.mark.slow),
        (betaincinv, np.float64),
    ],
)
def test_values_and_gradients(function, dtype):
    shapes = BETA_SHAPES if function is betaincinv else GAMMA_SHAPES
    points = np.array([(*s, p) for s, p in itertools.product(shapes, PROBABILITIES)], dtype)
    found = value_and_gradient(function, *map(tf.constant, points.T)).T
    assert not np.isnan(found).any()
    known = {i: row for i, x in enumerate(points.tolist()) if (row := exact(function, *x))}
    assert len(known) > 25
    expected, tiny = np.array(list(known.values())), 100 * np.finfo(dtype).tiny
    np.testing.assert_allclose(found[list(known)], expected.astype(dtype), TOLERANCES[dtype], tiny)


def test_random_arguments_against_scipy():
    random = np.random.default_rng(0)
    a, b = 10 ** random.uniform(-1, 3, (2, 640))
    p = random.uniform(0.01, 0.99, 640)
    for x in np.split(np.array([a, b, p]), 10, axis=1):  # Short enough to share a compilation.
        np.testing.assert_allclose(betaincinv(*x), special.betaincinv(*x), 1e-10)
        np.testing.assert_allclose(igammainv(*x[::2]), special.gammaincinv(*x[::2]), 1e-10)


def double(*numbers):
    return [tf.constant(x, tf.float64) for x in numbers]


@pytest.mark.parametrize(
    ("function", "point", "steps", "wrt"),
    [
        (igammainv, (2.5, 0.9), "reverse reverse", (0, 0)),
        (igammacinv, (0.4, 1e-9), "reverse forward", (1, 0)),
        pytest.param(
            igammainv, (30, 0.2), "symbolic symbolic session", (0, 1), marks=pytest.mark.slow
        ),
        (betaincinv, (2, 3, 0.9), "reverse reverse", (0, 0)),
        pytest.param(
            betaincinv, (2, 3, 0.9), "reverse graph reverse", (2, 1), marks=pytest.mark.slow
        ),
    ],
)
def test_second_derivatives(function, point, steps, wrt):
    def slope(h):
        moved = [x * (1 + h * (i == wrt[1])) for i, x in enumerate(point)]
        return exact(function, *moved)[1 + wrt[0]]

    expected = (slope(1e-5) - slope(-1e-5)) / (2e-5 * point[wrt[1]])
    np.testing.assert_allclose(modes.mix(function, steps, wrt)(*double(*point)), expected, 1e-7)


def test_third_derivatives_of_closed_forms_far_in_the_tail(either_switch):
    p = 1e-30
    thrice = functools.partial(modes.mix, steps="reverse reverse reverse")
    np.testing.assert_allclose(thrice(igammainv, wrt=[1] * 3)(*double(1, p)), 2)
    square_root = thrice(betaincinv, wrt=[2] * 3)(*double(2, 1, p))
    np.testing.assert_allclose(square_root, 3 / 8 * p**-2.5)


def test_ends_underflow_and_arguments_outside_the_domain():
    inf, nan = np.inf, np.nan
    a, p = double([0.5, 1, 2, 2, 0.01, 0, 1, 1], [0, 0, 0, 1, 1e-30, 0.5, 1.1, nan])
    np.testing.assert_array_equal(
        value_and_gradient(igammainv, a, p),
        [[*row, nan, nan, nan] for row in ([0, 0, 0, inf, 0], [0] * 5, [0, 1, inf, inf, 0])],
    )
    expected = [0, 0, 0, 1, 0], [0] * 5, [0] * 5, [0, 1, inf, 0.5, 0]
    found = value_and_gradient(betaincinv, a, tf.ones_like(a), p)
    np.testing.assert_allclose(found, [[*row, nan, nan, nan] for row in expected])


def test_broadcasting_half_precision_and_bad_input():
    found = igammainv(tf.constant([[1], [2]], tf.float16), [0.25, 0.5])
    assert found.dtype == tf.float16
    np.testing.assert_allclose(found, special.gammaincinv([[1], [2]], [0.25, 0.5]), 1e-3)
    assert igammainv(tf.zeros([0, 2]), 0.5).shape == (0, 2)
    with pytest.raises(ValueError, match="a, b, p must broadcast"):
        betaincinv([1, 2], 1, [0.1, 0.2, 0.3])
    with pytest.raises(TypeError, match="q is float64"):
        igammacinv(tf.ones([]), *double(0.5))
