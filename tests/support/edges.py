"""An elementwise row at its edges and tails, against mpmath, to third order."""

import functools
import itertools

import mpmath as mp
import numpy as np
import tensorflow as tf

from tests.support import oracle
from tests.support.compare import assert_close, normal_range
from tests.support.modes import dense

DIGITS = 250
TOLERANCES = {"float32": 2e-5, "float64": 1e-12}


def check(row, dtype):
    args = [tf.constant(column, dtype) for column in np.array(row.points, float).T]
    points = np.array(args, float).T.tolist()
    if row.from_output:
        with mp.workdps(DIGITS):
            points = [[row.from_output(mp.mpf(y))] for y in np.array(row.f(*args), float)]
    tiny, top = normal_range(dtype)
    exact, reach = functools.cache(row.exact), np.zeros(len(points))
    for wrt, actual in list(_in_every_sequence(row.f, args, 3).items())[1:]:
        expected = np.array(
            [oracle.derivative(exact, wrt, *x, digits=DIGITS) for x in points], float
        )
        size = np.abs(expected)
        # A derivative of 0 may hold the rounding errors of the others at its point.
        reach = np.maximum(reach, np.where(size <= top, size, 0))
        zero = size <= 1e-70 * reach
        held = zero | ((size >= tiny) & (size <= top))
        where = f"by arguments {wrt} at {np.array(row.points)[held].tolist()}"
        assert held.any(), f"{dtype} holds the derivative by arguments {wrt} at no point"
        scale = np.where(zero, reach, 0)[held]
        assert_close(actual.numpy()[held], expected[held], TOLERANCES[dtype], 0, where, scale)


def _in_every_sequence(f, args, order):
    """Each sequence of arguments to differentiate by runs rules of its own."""
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(args)
        found = _in_every_sequence(f, args, order - 1) if order > 1 else {(): f(*args)}
    for wrt in itertools.product(range(len(args)), repeat=order - 1):
        for i, x in enumerate(args):
            found[(*wrt, i)] = dense(tape.gradient(found[wrt], x), x)
    return found
