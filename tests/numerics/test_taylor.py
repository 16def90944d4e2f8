"""Taylor arithmetic and Stirling's remainder, against mpmath's differences."""

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf

from tests.support.oracle import exact
from tfgrads._numerics.series import stirling, taylor


def mixture(library):
    exp, log, sqrt = library.exp, library.log, library.sqrt
    return lambda a, x: exp(a * log(x)) / sqrt(1 + a * x) - exp(-a) * log(2 / x)


def remainder(a):
    return mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2


def series_at(orders, *point):
    return taylor.variables(orders, *(tf.constant(x, tf.float64) for x in point))


@pytest.mark.parametrize("orders", [(0, 0), (1, 0), (0, 3), (2, 2)])
def test_arithmetic_and_functions(orders):
    actual = mixture(taylor)(*series_at(orders, 0.75, 1.5)).derivative()
    expected = exact(mixture(mp), [0] * orders[0] + [1] * orders[1], [(0.75, 1.5)])
    np.testing.assert_allclose(actual, expected, 1e-13)


@pytest.mark.parametrize(
    "order", [2, 3, 4, 5], ids=["unrolled", "last-unrolled", "first-loop", "loop"]
)
def test_fold_and_apply(order):
    @tf.function(autograph=False)
    def derivative():
        [x] = series_at((order,), 0.5)
        [product] = taylor.fold(lambda p, n: [p * (x + n)], [1], [(1,), (2,), (3,)], x)
        return taylor.apply(lambda k, t: tf.sin(t + k * np.pi / 2), product).derivative()

    expected = exact(lambda x: mp.sin(mp.rf(x + 1, 3)), [0] * order, [[0.5]], digits=120)
    np.testing.assert_allclose(derivative(), expected, 1e-12)


@pytest.mark.parametrize("order", [0, 1, 2])
def test_stirlings_series(order):
    shapes = [10, 30, 1e6]
    remainders = exact(remainder, [0] * order, np.c_[shapes])
    found = stirling.stirling_series(*series_at((order,), shapes)).derivative()
    np.testing.assert_allclose(found, remainders, 1e-14, 1e-14)
