"""Both sides of each size at which a reduction or a solver's inverse changes its way."""

import numpy as np
import pytest
import tensorflow as tf

import tfgrads
from tests.support import modes
from tests.support.compare import assert_close
from tests.support.growth import normal
from tests.support.linear import pulled_back
from tfgrads._numerics.systems import elimination


def assert_as_stock(f, x, rtol):
    x = tf.constant(x)
    g = normal(*f(x).shape, seed=1)
    with tfgrads.enabled(False):
        expected = pulled_back(f, [x], g)
    assert_close(pulled_back(f, [x], g), expected, rtol)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("size", [10_000, 10_001])
def test_a_running_product_that_numpy_bounds_or_does_not(size, reverse):
    assert_as_stock(lambda x: tf.math.cumprod(x, reverse=reverse), 1 + normal(size) / 100, 1e-11)


@pytest.mark.parametrize("length", [1421, 1424])
def test_a_running_product_that_underflows_despite_its_boost_or_does_not(length):
    """At x = 1/2, slope i of 2¹⁰⁰ Σ cumprod(x) is a geometric series from 2¹⁰⁰⁻ⁱ."""
    x = tf.fill([length], tf.constant(0.5, tf.float64))
    found = modes.reverse(lambda x: tf.math.cumprod(x) * 2.0**100)(x)
    assert_close(found, np.ldexp(1.0, 101 - np.arange(length)), 1e-13, scale=0)


@pytest.mark.parametrize("span", [59.9, 60.1])
def test_a_running_logsumexp_at_one_level_or_a_moving_one(span):
    x = np.random.default_rng(0).permutation(np.linspace(0, span, 30))
    assert_as_stock(tf.math.cumulative_logsumexp, x, 1e-12)


@pytest.mark.parametrize("reduce", [tf.reduce_mean, tf.reduce_prod, tf.reduce_max])
@pytest.mark.parametrize("rank", [5, 6])
def test_groups_that_are_broadcast_or_tiled(rank, reduce):
    assert_as_stock(lambda x: reduce(x, [0, -2]), normal(*[2, 3, 2, 3, 2, 3][:rank]), 1e-13)


@pytest.mark.every_release
@pytest.mark.parametrize("run", [modes.graph, modes.xla])
@pytest.mark.parametrize("size", [1, 2, 64, 65])
def test_a_solvers_inverse_by_division_elimination_or_qr(size, run):
    a, inverse = (
        normal(size, size) * np.geomspace(1e-9, 1e9, size)[:, None],
        run(elimination.inverse),
    )
    scales = np.abs(a).max(1)
    assert_close(inverse(tf.constant(a)) * scales, np.linalg.inv(a / scales[:, None]), 1e-11)
    last = np.arange(size) == size - 1
    for broken in (a * ~last, a * ~last[:, None], np.where(np.outer(last[::-1], last), np.nan, a)):
        assert not np.isfinite(inverse(tf.constant(broken))).all()
