import functools

import mpmath as mp
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import tfgrads
from tests.support import modes
from tests.support.oracle import derivative
from tests.support.sampling import gradients

POINTS = [
    (-3.14159, 0),
    (1.25, 0),
    (0.5, 1e-3),
    (-2, 2),
    (-3, 10.5),
    (-0.25, 19),
    (2**-10, 21.5),
    (1.5, 22.5),
    (-2.5, 300),
    (-0.125, 1e4),
    (2**-14, 1e8),
    (-(2**-10), 1e8),
]


@functools.cache
def exact(x, kappa):
    """Derivatives to third order, by the number of times in x and in κ."""
    with mp.workdps(30):
        x, kappa = mp.mpf(x), mp.mpf(kappa)
        versine = lambda t: 2 * mp.sin(t / 2) ** 2
        density = lambda t, k: mp.exp(k * mp.cos(t)) / (2 * mp.pi * mp.besseli(0, k))
        scale = 1 / (kappa * abs(mp.sin(x)) + mp.sqrt(kappa) + 1)
        ends = sorted({min(abs(x) + n * scale, mp.pi) for n in (0, 4, 20, 90)})
        # The tail is the density at x times a series in κ, whose terms are moments of the rise.
        rise = lambda t: versine(x) - versine(t)
        moment = lambda n: mp.quad(
            lambda t: (rise(t) * (kappa + 1)) ** n * mp.exp(kappa * rise(t)),
            ends,
            method="gauss-legendre",
        )
        terms = [moment(n) / (kappa + 1) ** n / mp.factorial(n) for n in range(4)]
        series = lambda k: sum(term * (k - kappa) ** n for n, term in enumerate(terms))
        tail = lambda k: -mp.sign(x) * density(x, k) * series(k)
        found = {(0, n): derivative(tail, [0] * n, kappa) for n in range(4)}
        found[0, 0] += x > 0
        for m, n in [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (3, 0)]:
            found[m, n] = derivative(density, [0] * (m - 1) + [1] * n, x, kappa)
        return {orders: float(value) for orders, value in found.items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-7), ("float64", 1e-10)])
def test_value_and_three_orders_in_both_tails(dtype, tolerance):
    args = [tf.constant(column, dtype) for column in np.array(POINTS).T]
    for wrt, actual in gradients(tfgrads.von_mises_cdf, args, 3).items():
        orders = wrt.count(0), wrt.count(1)
        expected = [exact(*point)[orders] for point in np.array(args, float).T]
        floor = np.finfo(dtype).tiny
        np.testing.assert_allclose(actual, expected, tolerance, floor, err_msg=f"by {wrt}")


def test_each_turn_adds_one_as_in_scipy():
    x, kappa = np.append(np.linspace(-20, 20, 17), np.pi * np.arange(-3, 4)), np.array([[0.5], [7]])
    actual = tfgrads.von_mises_cdf(x=x, concentration=kappa)
    np.testing.assert_allclose(actual, stats.vonmises.cdf(x, kappa), 0, 1e-11)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype):
    found = gradients(tfgrads.von_mises_cdf, [tf.constant(x, dtype) for x in (-2.0, 2.0)], 1)
    assert {x.dtype.name for x in found.values()} == {dtype}
    expected = [exact(-2, 2)[orders] for orders in ((0, 0), (1, 0), (0, 1))]
    np.testing.assert_allclose(list(map(float, found.values())), expected, 1e-2)


@pytest.mark.parametrize(
    "steps",
    [
        "forward forward",
        "reverse reverse xla",
        "graph reverse reverse",
        "reverse forward unranked",
        "saved reverse",
        pytest.param("saved reverse reverse", marks=pytest.mark.slow),
    ],
)
def test_mixed_partial_in_other_modes_with_the_rules_off(steps, tmp_path):
    f, args = tfgrads.von_mises_cdf, list(map(tf.constant, np.array(POINTS).T))
    with tfgrads.enabled(False):
        if "saved" in steps:
            f = modes.saved_and_loaded(f, args, tmp_path)
        actual = modes.mix(f, steps.removeprefix("saved"), [1, 0])(*args)
    orders = modes.order_of(steps) - 1, 1
    np.testing.assert_allclose(actual, [exact(*point)[orders] for point in POINTS], 1e-9)


def test_outside_the_domain_value_and_gradients_are_nan():
    args = tf.constant([1, 1, 1, np.nan, np.inf]), tf.constant([-1, np.inf, np.nan, 1, 1])
    assert np.isnan(list(gradients(tfgrads.von_mises_cdf, args, 1).values())).all()
