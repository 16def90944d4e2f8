"""Exact derivatives of one-variable functions, and the error of TensorFlow's against them.

A tower maps an mpmath number x and a count to the derivatives at x of orders 0 to count. These
use the plain textbook recurrences, at enough digits to outlast their cancellation.
"""

import functools
import math

import mpmath as mp
import numpy as np
import tensorflow as tf

from tests.support.compare import assert_close, normal_range
from tests.support.modes import dense


def precise(tower):
    def run(x, count):
        decades = int(abs(mp.log10(abs(x)))) if x else 0
        with mp.workdps(40 + 2 * (count + 1) * (8 + decades)):
            return tower(x, count)

    return run


def bessel(kind, index, scaled=False):
    """Each derivative is half the sum or difference of the functions of neighbouring indices."""
    below, above = {"i": (1, 1), "j": (1, -1), "k": (-1, -1), "y": (1, -1)}[kind]

    def tower(x, count):
        lost = (count + 1) * (1 + int(mp.log10(1 + abs(x)))) if scaled else 0
        with mp.workdps(25 + lost):
            rate = {"i": -mp.sign(x), "k": 1}[kind] if scaled else 0
            z, scale = _bessel_by_index(kind, x, count + 1, mp.mp.dps), mp.exp(rate * x)
            row = [z[n] * scale for n in range(index - count, index + count + 1)]
            derivatives = [row[count]]
            while len(row) > 1:
                triples = zip(row, row[1:], row[2:], strict=False)
                row = [(below * a + above * c) / 2 + rate * b for a, b, c in triples]
                derivatives.append(row[len(row) // 2])
            return derivatives

    return tower


@functools.cache
def _bessel_by_index(kind, x, last, digits):
    f = getattr(mp, f"bessel{kind}")
    z = {n: f(n, x) for n in range(last + 1 if kind in "ij" else 2)}
    for n in range(len(z) - 1, last):  # mpmath is slow for K and Y, whose recurrence is stable.
        z[n + 1] = 2 * n / x * z[n] + (z[n - 1] if kind == "k" else -z[n - 1])
    return z | {-n: -value if kind in "jy" and n % 2 else value for n, value in z.items()}


def gaussian(rate, x, count, value, slope):
    """The derivatives of y, where y″ = rate · (x y)′, as for y = exp(rate · x² / 2)."""
    y = [value, slope]
    for n in range(1, count):
        y.append(rate * (x * y[n] + n * y[n - 1]))
    return y[: count + 1]


def logarithm(y):
    """The derivatives of log y, from those of y."""
    log = [mp.log(y[0])]
    for n in range(1, len(y)):
        known = sum(math.comb(n - 1, k - 1) * log[k] * y[n - k] for k in range(1, n))
        log.append((y[n] - known) / y[0])
    return log


def representable(points, dtype):
    """Those of the points that are 0 or normal numbers of the dtype, rounded to it."""
    tiny, largest = normal_range(dtype)
    kept = [float(x) for x in points if x == 0 or tiny <= abs(x) <= largest]
    return tf.cast(tf.constant(kept, tf.float64), dtype)


def nested_gradients(f, x, count):
    """f(x) and its first `count` derivatives, each the gradient of the one before."""
    if count == 0:
        return [f(x)]
    with tf.GradientTape() as tape:
        tape.watch(x)
        lower = nested_gradients(f, x, count - 1)
    return [*lower, dense(tape.gradient(lower[-1], x), x)]


def assert_accurate(actual, tower, x, tolerance, lowest_order=0):
    """Close to a zero, an error counts against the derivative's size a short step away."""
    points = np.array(x).astype(float)
    exact = np.array([_exact(tower, point, len(actual)) for point in points]).T
    with np.errstate(all="ignore"):
        step = 0.01 * np.minimum(np.abs(points), 1 / np.abs(points) ** 0.5)
        nearby = np.nan_to_num(np.abs(exact[1:]) * step, posinf=0)
    for k in range(lowest_order, len(actual)):
        assert_close(actual[k], exact[k], tolerance, where=f"order {k}", scale=nearby[k])


@functools.cache
def _exact(tower, point, count):
    return [float(value) for value in tower(mp.mpf(point), count)]
