"""Derivatives of samples, and references for them that keep each sample's quantile fixed."""

import functools
import itertools
import math

import mpmath as mp
import numpy as np
import tensorflow as tf

from tests.support import modes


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


def derivative(f, point, wrt):
    """By central differences, which need about 100 digits. An infinite argument has slope 0."""
    step, total = mp.mpf(2) ** -70, 0
    for signs in itertools.product((1, -1), repeat=len(wrt)):
        moved = list(map(mp.mpf, point))
        for index, sign in zip(wrt, signs, strict=True):
            moved[index] += sign * step
        total += math.prod(signs) * f(*moved)
    return float(total / (2 * step) ** len(wrt))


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
    with mp.workdps(100):
        for i, point in enumerate(np.array(points, float)):
            path = truncated_normal_path(float(found[()][i]), point)
            exact = {wrt: derivative(path, point, wrt) for wrt in found if wrt}
            for wrt, expected in exact.items():
                peers = [abs(value) for other, value in exact.items() if len(other) == len(wrt)]
                slack = tolerance * (max(peers) + 1e-4) * (len(wrt) > 1) + smallest
                message = f"by {wrt} at {point}"
                np.testing.assert_allclose(found[wrt][i], expected, tolerance, slack, True, message)
