"""Derivatives of samples, and references for them that keep each sample's quantile fixed."""

import functools
import itertools

import mpmath as mp
import numpy as np
import tensorflow as tf

from tests.support import modes
from tests.support.compare import assert_close
from tests.support.oracle import derivative

DIGITS = 110


def gradients(f, args, order):
    """The derivatives of an elementwise f up to `order`, by the arguments they are taken in."""
    indices = range(len(args))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(args)
        found = gradients(f, args, order - 1) if order > 1 else {(): f(*args)}
    for wrt in itertools.combinations_with_replacement(indices, order - 1):
        slopes = map(modes.dense, tape.gradient(found[wrt], list(args)), args)
        found |= {(*wrt, i): slope for i, slope in enumerate(slopes) if i >= max(wrt, default=0)}
    return found


def truncated_normal_path(x, point):
    """The sample x as a function of the four parameters near `point`."""

    def position(x, mean, stddev, low, high):
        side = -1 if point[2] > point[0] else 1
        at_low, at_high, at_x = (mp.ncdf(side * (y - mean) / stddev) for y in (low, high, x))
        return (at_x - at_low) / (at_high - at_low), mp.npdf(x, mean, stddev) / abs(
            at_high - at_low
        )

    quantile, _ = position(mp.mpf(x), *map(mp.mpf, point))

    @functools.cache
    def path(*parameters):
        y = mp.mpf(x)
        for _ in range(3):  # Newton's method starts with about 15 digits.
            reached, density = position(y, *parameters)
            y -= (reached - quantile) / density
        return y

    return path


def assert_truncated_normal_derivatives(found, points, tolerance, smallest=1e-37):
    """`found` comes from `gradients`. Errors count against the largest derivative of each order."""
    with mp.workdps(DIGITS):
        for i, point in enumerate(np.array(points, float)):
            path = truncated_normal_path(float(found[()][i]), point)
            exact = {wrt: derivative(path, wrt, *point, digits=DIGITS) for wrt in found if wrt}
            for wrt, expected in exact.items():
                peers = [abs(value) for other, value in exact.items() if len(other) == len(wrt)]
                scale = float(max(peers) + 1e-4) * (len(wrt) > 1)
                where = f"by {wrt} at {point}"
                assert_close(found[wrt][i], float(expected), tolerance, smallest, where, scale)
