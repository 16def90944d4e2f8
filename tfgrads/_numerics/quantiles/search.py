"""Inverting a distribution function in a coordinate t where its density w is log-concave.

That is log x for the gamma distribution, and logit x for the beta. The logarithm of either tail is
then concave, so Newton's method on it converges from anywhere. Close by, Householder's method of
order 4 takes over, as the tail's higher derivatives come from w alone. The last step leaves an
error in t below 1e-13 for float64 and 1e-7 for float32, beside that of the tail.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.series import logarithm
from tfgrads._numerics.series.stirling import HALF_LOG_TWO_PI
from tfgrads._numerics.series.univariate import capped
from tfgrads._numerics.special.normal import rough_quantile

# exp(−EDGE) is still a normal number. Beyond it, the logarithm of the tail is a straight line.
EDGE = 700.0
# The search ends with a Newton step below the first number, whose curvature is below the second.
_LAST_STEP = {tf.float32: (0.1, 1e-3), tf.float64: (0.01, 1e-8)}
_MOST_STEPS = 80


class Local(NamedTuple):
    """A distribution at one t."""

    log_tail: tf.Tensor  # Of whichever tail is known accurately.
    is_upper: tf.Tensor  # Whether that is the upper one.
    log_w: tf.Tensor
    slopes: tuple[tf.Tensor, tf.Tensor]  # The first two derivatives of log w.
    log_density: tf.Tensor  # That of x.
    density_slopes: tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # Its first three derivatives in t.


class LogTails(NamedTuple):
    """The logarithms of the probabilities below and above a quantile."""

    lower: tf.Tensor
    upper: tf.Tensor

    @classmethod
    def of(cls, p: tf.Tensor, is_upper: tf.Tensor | bool = False) -> "LogTails":
        given, other = log(p), logarithm.log(1 - p, -p)
        return cls(tf.where(is_upper, other, given), tf.where(is_upper, given, other))

    def normal_quantile(self) -> tf.Tensor:
        x = rough_quantile(tf.minimum(self.lower, self.upper))
        return tf.where(self.lower < self.upper, x, -x)


def invert(
    at: Callable[[tf.Tensor], Local], target: LogTails, guess: tf.Tensor, precision: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """The quantile's t, and the logarithm of the density of x there. NaN if the search fails."""
    longest, most_curvature = _LAST_STEP[precision]

    def improve(count: Any, is_done: Any, t: Any, low: Any, high: Any, _: Any) -> Any:
        t = capped(t, EDGE)
        here, at_edge = at(t), tf.abs(t) >= EDGE
        is_upper = tf.where(at_edge, t > 0, target.upper < target.lower)
        log_other = log(-tf.math.expm1(here.log_tail))
        log_tail = tf.where(tf.equal(is_upper, here.is_upper), here.log_tail, log_other)
        shortfall = tf.where(is_upper, log_tail - target.upper, target.lower - log_tail)
        rate, (rise, bend) = tf.exp(here.log_w - log_tail), here.slopes
        newton, rate = shortfall / rate, tf.where(is_upper, -rate, rate)
        second = rise - rate  # The tail's logarithm's second and third derivatives, over its first.
        third = second * (second - rate) + bend
        curvature = newton * newton * (second * second + tf.abs(bend))
        factor = (1 + second * newton / 2) / (1 + newton * (second + third * newton / 6))
        is_beyond = at_edge & (newton * t > 0)
        step = newton * keep_where((curvature < 1) & (factor > 0.3) & (factor < 3), factor, 1)
        step = tf.where(is_beyond, newton, step)
        is_done = is_beyond | ((tf.abs(newton) < longest) & (curvature < most_curvature))
        is_done |= tf.abs(newton) < 1e-15 * tf.abs(t)
        # Narrow the bracket. The shortfall has a sign even where the tail underflows.
        low, high = tf.where(shortfall > 0, t, low), tf.where(shortfall > 0, high, t)
        # If the step leaves the bracket, bisect. While one end is missing, take doubling strides.
        spread = tf.minimum(tf.math.rsqrt(tf.abs(bend)), 1) * 2 ** tf.cast(count, t.dtype)
        middle = tf.where(high - low < 4 * EDGE, (low + high) / 2, t + tf.sign(shortfall) * spread)
        after = tf.where((low < t + step) & (t + step < high), t + step, middle)
        after = tf.where(is_done, t + step, after)
        one, two, three = here.density_slopes
        higher = replace_where(is_beyond, step * (two / 2 + step * three / 6))
        return count + 1, is_done, after, low, high, here.log_density + step * (one + higher)

    far = tf.zeros_like(guess) + 1e300
    start = tf.constant(0), tf.zeros_like(guess, tf.bool), guess, -far, far, guess
    _, is_done, t, *_, log_density = tf.while_loop(
        lambda count, is_done, *_: (count < _MOST_STEPS) & ~tf.reduce_all(is_done),
        improve,
        start,
        maximum_iterations=_MOST_STEPS,
    )
    return keep_where(is_done, t, math.nan), keep_where(is_done, log_density, math.nan)


def log(x: tf.Tensor) -> tf.Tensor:
    return replace_where(x <= 0, logarithm.log(x), -math.inf)


def log_factorial(a: tf.Tensor) -> tf.Tensor:
    """log Γ(a + 1) within 3e-6, for a first guess."""
    z = a + 3
    series = (1 / 12 - 1 / (360 * z * z)) / z + HALF_LOG_TWO_PI
    return (a + 0.5) * logarithm.log(z) - z + series + logarithm.log(z / (a + 1) * (z / (a + 2)))
