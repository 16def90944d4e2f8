"""The quantile x of a gamma distribution with shape a and rate 1, found as t = log x."""

import functools
import math

import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors
from tfgrads._core.primitives.compiled import compiled
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.quantiles import rule, search
from tfgrads._numerics.quantiles.rule import Ends
from tfgrads._numerics.quantiles.search import EDGE, Local, LogTails, log, log_factorial
from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.univariate import capped
from tfgrads._numerics.special.gamma_expansions import Expansions
from tfgrads._numerics.special.gamma_log import mended_for_small_shape, tail_over_weight
from tfgrads._numerics.special.gamma_sample import log_sample_slope
from tfgrads._numerics.special.gamma_weight import GammaWeight


def quantile(a: tf.Tensor, p: tf.Tensor, is_upper: bool) -> rule.Quantile:
    kernel = functools.partial(_kernel, tf.constant(is_upper))
    return rule.Quantile(_Gamma, kernel, [a], p, is_upper)


class _Gamma:
    def __init__(self, shapes: Tensors, t: tf.Tensor, precision: tf.DType) -> None:
        [self._a], self._t, self._precision = shapes, t, precision

    def stretch(self, x: tf.Tensor) -> tf.Tensor:
        return replace_where(tf.math.is_inf(x), x)  # An infinite quantile stays there.

    def log_stretch(self) -> tf.Tensor:
        return self._t

    def shift(self, _: int) -> tf.Tensor:
        a, t = (tf.cast(x, self._precision) for x in (self._a, self._t))
        return tf.cast(log_sample_slope(a, t), tf.float64)

    def score(self, _: int) -> tf.Tensor:
        return self._t - tf.math.digamma(self._a)

    def drift(self) -> tf.Tensor:
        return self._a - 1 - keep_where(self._t > -EDGE, tf.exp(capped(self._t, EDGE)))


@compiled
def _kernel(is_upper: tf.Tensor, a: tf.Tensor, p: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Both tails share a compilation."""
    precision, shape, p = p.dtype, tf.cast(a, tf.float64), tf.cast(p, tf.float64)
    ends = Ends([shape], p, is_upper)
    a, target = ends.inside(shape, 1), LogTails.of(ends.inside(p, 0.5), is_upper)
    at = functools.partial(_local, a, precision)
    t, log_density = search.invert(at, target, guess(a, target), precision)
    at_zero = rule.log_density_at_end(shape, tf.zeros_like(shape))
    x = ends.placed(tf.exp(t), 0, math.inf)
    return x, ends.coordinate(t), ends.placed(log_density, at_zero, -math.inf)


def _local(a: tf.Tensor, precision: tf.DType, t: tf.Tensor) -> Local:
    x = tf.exp(t)
    weight = GammaWeight(taylor.constant(a), taylor.constant(x))
    expansions = Expansions(weight, precision)
    factor, is_upper = tail_over_weight(expansions)
    exponent, prefactor = weight.exponent.value, weight.prefactor.value
    log_tail = exponent + log(prefactor * factor.value)
    if precision == tf.float64:  # For a small shape P is near 1, and 1 − P needs every digit.
        log_tail = mended_for_small_shape(log_tail, expansions)
    log_w = exponent + log(prefactor * a)
    return Local(log_tail, is_upper, log_w, (a - x, -x), log_w - t, (a - 1 - x, -x, -x))


def guess(a: tf.Tensor, target: LogTails) -> tf.Tensor:
    """log x from the leading terms of either tail, or between them Wilson and Hilferty's cube."""
    log_gamma = log_factorial(a)
    first = (target.lower + log_gamma) / a
    share = tf.exp(first) / (a + 1)
    near_zero = first + share * (1 + share * (1.5 * a + 2.5) / (a + 2))
    root = 1 - 1 / (9 * a) + target.normal_quantile() / (3 * tf.sqrt(a))
    log_a = log(a)
    central = tf.maximum(log_a + 3 * log(root), tf.where(a < 1, near_zero, first))
    x = base = log_a - log_gamma - target.upper
    for _ in range(2):
        x = tf.maximum(x, a + 1)
        x = base + (a - 1) * log(x) + log((x + 2) / (x + 3 - a))
    is_far = (base > 0.5) & (x > 1 + 3 * a)
    return tf.where(share < 0.25, near_zero, tf.where(is_far, log(x), central))
