"""Compositions outer(between(inner(x))) at a singular point, and their limits from mpmath."""

import dataclasses
import functools
import itertools

import mpmath as mp
import numpy as np
import tensorflow as tf

import tfgrads
from tests.support import modes, oracle

log, rsqrt = tf.math.log, tf.math.rsqrt
sigmoid = lambda x: 1 / (1 + mp.exp(-x))
ORDINARY = 0.6

# By name: the function, the same in mpmath, and a point at which float32 gives 0 or ∞ for it or
# for its slope.
INNER = {
    "log": (log, mp.log, 0),
    "quotient": (lambda x: 1 / x, lambda x: 1 / x, 0),
    "fourth root": (lambda x: x**0.25, lambda x: x**0.25, 0),
    "sqrt": (tf.sqrt, mp.sqrt, 0),
    "rsqrt": (rsqrt, lambda x: x**-0.5, 0),
    "power": (lambda x: x**1.5, lambda x: x**1.5, 0),
    "acos": (lambda x: tf.acos(1 - x), lambda x: mp.acos(1 - x), 0),
    "atanh": (lambda x: tf.atanh(x - 1), lambda x: mp.atanh(x - 1), 0),
    "lgamma": (tf.math.lgamma, lambda x: mp.loggamma(x) if x > 1e-99 else -mp.log(x), 0),
    "overflow": (tf.exp, mp.exp, 100),
    "underflow": (tf.exp, mp.exp, -120),
    "sigmoid": (tf.sigmoid, sigmoid, -120),
    "1 - sigmoid": (lambda x: 1 - tf.sigmoid(x), lambda x: sigmoid(-x), 30),
    "1 - tanh": (lambda x: 1 - tf.tanh(x), lambda x: 2 * sigmoid(-2 * x), 20),
    "erfc": (tf.math.erfc, mp.erfc, 12),
    "softplus": (tf.nn.softplus, lambda x: mp.log1p(mp.exp(x)), -120),
    "square": (tf.square, lambda x: x**2, 0),
    "cube": (lambda x: x**3, lambda x: x**3, 0),
    "fourth power": (lambda x: tf.square(x * x), lambda x: x**4, 0),
    "x sin x": (lambda x: x * tf.sin(x), lambda x: x * mp.sin(x), 0),
    "1 - cos": (lambda x: 1 - tf.cos(x), lambda x: 1 - mp.cos(x), 0),
}
OUTER = {
    "exp": (tf.exp, mp.exp),
    "exp(-y)": (lambda y: tf.exp(-y), lambda y: mp.exp(-y)),
    "log": (log, mp.log),
    "log1p": (tf.math.log1p, mp.log1p),
    "quotient": (lambda y: 1 / y, lambda y: 1 / y),
    "logistic": (lambda y: 1 / (1 + y), lambda y: 1 / (1 + y)),
    "sigmoid": (tf.sigmoid, sigmoid),
    "tanh": (tf.tanh, mp.tanh),
    "atan": (tf.atan, mp.atan),
    "asinh": (tf.asinh, mp.asinh),
    "sqrt": (tf.sqrt, mp.sqrt),
    "rsqrt": (rsqrt, lambda y: y**-0.5),
    "cube root": (lambda y: y ** (1 / 3), mp.cbrt),
    "square": (tf.square, lambda y: y**2),
    "product": (lambda y: y * tf.sin(y), lambda y: y * mp.sin(y)),
    "cos": (tf.cos, mp.cos),
}


def loop(f):
    step = lambda i, y: (i + 1, tf.cond(tf.equal(i, 1), lambda: f(y), lambda: y))
    return lambda x: tf.while_loop(lambda i, _: i < 3, step, (0, x), maximum_iterations=3)[1]


REARRANGEMENTS = {
    "nothing": lambda y: y,
    "transposed": lambda y: tf.transpose(tf.reshape(y[::-1], [1, 2]))[::-1, 0],
    "gathered": lambda y: tf.gather(tf.concat([y, 2 * y], 0), [0, 1]),
    "broadcast": lambda y: tf.reduce_mean(y[:, None] + tf.zeros([2, 4]), 1),
    "cast": lambda y: tf.cast(tf.cast(y, tf.float64), y.dtype),
    "product": lambda y: (y[:, None] @ tf.ones([1, 1]))[:, 0],
}
# Each puts one of the two functions behind a boundary.
BOUNDARIES = {
    "call": lambda f: tf.function(lambda x: f(x), autograph=False),
    "branch": lambda f: lambda x: tf.cond(x[1] < 1e30, lambda: f(x), lambda: x),
    "loop": loop,
    "map": lambda f: lambda x: tf.map_fn(f, x),
}
SELECTIONS = {
    "where": lambda y: tf.where([False, True], y, 0.0),
    "slice": lambda y: y[1:],
    "gather": lambda y: tf.gather(y, [1]),
    "mask": lambda y: y * tf.constant([0.0, 1.0]),
    "no_nan": lambda y: tf.math.multiply_no_nan(y, [0.0, 1.0]),
    "unused": lambda y: tf.unstack(y, 2)[1],
}
ROOTS = ("sqrt", "cube root")
KERNELS = ("sqrt", "rsqrt")


@dataclasses.dataclass(frozen=True)
class Case:
    """Two elements go through it: one at the singular point, and one at an ordinary point."""

    inner: str
    outer: str
    order: int
    mode: str
    between: str = "nothing"
    selection: str | None = None

    def __call__(self, x):
        inner, outer = INNER[self.inner][0], OUTER[self.outer][0]
        where, _, boundary = self.between.partition(" in a ")
        if boundary:
            wrap = BOUNDARIES[boundary]
            y = outer(wrap(inner)(x)) if where == "inner" else wrap(outer)(inner(x))
        else:
            y = outer(REARRANGEMENTS[self.between](inner(x)))
        if self.selection is None:
            return y
        # Spread over both places, so that each mode gives one number for each element.
        return tf.reduce_sum(SELECTIONS[self.selection](y)) * tf.constant([0.0, 1.0])

    def derivative(self):
        f = functools.reduce(self._wrapped, self.mode.split(), lambda x: self(x))
        return f(tf.constant([INNER[self.inner][2], ORDINARY])).numpy()

    def _wrapped(self, f, step):
        if step in modes.RUNNERS:
            return modes.RUNNERS[step](f)
        if step == "taylor":
            return lambda x: tfgrads.directional_derivatives(f, x, tf.ones([2]), self.order)[-1]
        push = lambda f: lambda x: tfgrads.jvp(f, x, tf.ones([2]))[1]
        derive = push if step == "jvp" else modes.DERIVATIVES[step]
        return functools.reduce(lambda f, _: derive(f), range(self.order), f)

    def fault(self):
        """What is wrong with the derivative, or None."""
        singular, ordinary = self.derivative()
        right = exact(self.inner, self.outer, self.order, ORDINARY)
        if not (np.isnan(right) or np.isclose(float(ordinary), right, 2e-3, 1e-4)):
            return f"{self}: {ordinary} at the ordinary point, for {right}"
        if self.selection:
            return None if singular == 0 else f"{self}: {singular} where it was dropped"
        limit = exact(self.inner, self.outer, self.order, INNER[self.inner][2])
        if not np.isfinite(singular) or np.isclose(float(singular), limit, 2e-3, 1e-15):
            return None
        return None if self.is_convention(singular, limit) else f"{self}: {singular} for {limit}"

    def is_convention(self, found, limit):
        point = INNER[self.inner][2]
        value = lambda: self(tf.constant([point, ORDINARY]))[0].numpy()
        if self.outer in ROOTS and point == 0 and self.order == 1 and value() == 0:
            return found == 0  # The subgradient at a minimum.
        if self.inner == "overflow" and np.isfinite(value()) and abs(limit) < 1e-30:
            return True
        with tfgrads.enabled(False):  # What stock gives quietly is not the import's doing.
            mode = self.mode.replace("taylor", "reverse").replace("jvp", "reverse")
            return found == dataclasses.replace(self, mode=mode).derivative()[0]


@functools.cache
def exact(inner, outer, order, point):
    """The derivative, or at 0 its limit from the right. NaN where the function is not real."""
    f = lambda x: OUTER[outer][1](INNER[inner][1](x))
    try:
        beside, digits = (point, 150) if point else (mp.mpf(10) ** -160, 2500)
        found = oracle.derivative(f, [0] * order, beside, digits=digits)
    except (ZeroDivisionError, OverflowError, MemoryError):
        return np.nan
    is_real = mp.im(f(mp.mpf(point or ORDINARY / 1e4))) == 0
    return float(mp.re(found)) if is_real else np.nan


def pairs():
    return list(itertools.product(INNER, OUTER))
