"""Derivatives of the Hurwitz zeta function ζ(s, q) = Σ (q + k)⁻ˢ, of any order.

A few direct terms and Euler–Maclaurin's formula for the rest, with no loop. All arithmetic is
float64; float32 only takes fewer terms.

Source: DLMF §25.11(iii), and Johansson (2015) for running it on a power series in s. For s from
1.001 to 50 the relative error of a slope is below 1e-12, or 1e-6 with float32's terms, and 1e-11
through order 3.
"""

import math

import tensorflow as tf
from scipy import special

from tfgrads._core.primitives.elementwise import derivatives
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.kernels import specialized
from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.taylor import Orders, Taylor

# How many terms are summed directly, and how many corrections follow.
_TERMS = {tf.float32: (4, 6), tf.float64: (6, 12)}

# Stands in for s = ∞, so that 1⁻ˢ is 1.
_LARGEST_EXPONENT = 1e300
# Past this ratio of s to the tail's start, the tail underflows against the first term.
_STEEPEST = 200.0


@derivatives
@specialized
def zeta_derivative(orders: Orders, s: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
    """The mixed partial of ζ with these orders in (s, q). NaN outside the domain."""
    in_s, in_q = orders
    dtype = s.dtype
    s, q = in_double(s), in_double(q)
    # At q ≤ 0 the function is real for whole s only, so it has no slope in s there.
    in_domain = (s > 1) & ((q > 0) if in_s else (q > 0) | tf.equal(s, tf.floor(s)))
    s = keep_where(in_domain, tf.minimum(s, _LARGEST_EXPONENT), 2)
    [exponent] = taylor.variables((in_s,), s)
    # ∂ᵐζ/∂qᵐ = (−1)ᵐ s (s + 1) ⋯ (s + m − 1) ζ(s + m, q).
    log_factor = sum((taylor.log(exponent + k) for k in range(in_q)), exponent * 0)
    result = scaled_zeta(exponent + in_q, keep_where(in_domain, q, 1), log_factor, dtype)
    return tf.cast(keep_where(in_domain, result * (-1) ** in_q, math.nan), dtype)


def scaled_zeta(s: Taylor, q: tf.Tensor, log_factor: Taylor, precision: tf.DType) -> tf.Tensor:
    """The highest derivative of exp(log_factor) · ζ(s, q), though either factor may overflow.

    The arguments are float64. A q ≤ 0 needs a constant, whole s.
    """
    is_ordinary = (q > 0) & (q < math.inf)
    if s.degree:
        start = keep_where(is_ordinary, q, 1)
        log_nearest = tf.math.log(start)
        total = _power_sum(s, start, log_nearest, precision)
        otherwise = tf.zeros_like(q)
    else:
        is_even = tf.equal(tf.floor(s.value / 2), s.value / 2)
        is_reflected = (q < 0) & (q > tf.floor(q))
        is_ordinary |= is_reflected
        start = keep_where(is_ordinary, q, 1)
        total, log_nearest = _reflected_sum(s, start, is_even, precision)
        # At a pole, the limit is infinite for an even s. For an odd s the two sides disagree.
        has_limit = is_even & tf.math.is_finite(q)
        at_pole = keep_where(has_limit, tf.constant(math.inf, q.dtype), math.nan)
        otherwise = replace_where(q > 0, at_pole)
    value = (taylor.exp(log_factor.with_value(tf.zeros_like(q))) * total).derivative()
    root = tf.exp(0.5 * (log_factor.value - s.value * log_nearest))
    return tf.where(is_ordinary, root * value * root, otherwise)


def _reflected_sum(
    s: Taylor, q: tf.Tensor, is_even: tf.Tensor, precision: tf.DType
) -> tuple[Taylor, tf.Tensor]:
    """`_power_sum` for q of either sign, and the logarithm of the base nearest to 0.

    The terms with a negative base are, but for their sign, a difference of two zeta functions.
    """
    is_negative = q < 0
    above = tf.where(is_negative, q - tf.floor(q), q)
    below = tf.where(is_negative, tf.floor(q) + 1 - q, above)
    beyond = tf.where(is_negative, 1 - q, above)
    log_nearest = tf.math.log(tf.minimum(above, below))
    total = lambda start: _power_sum(s, start, log_nearest, precision).value
    # For an odd s and q halfway between integers, the sums from `above` and `below` cancel exactly.
    # Both are dropped, as their rounding would drown the rest.
    cancels = is_negative & ~is_even & tf.equal(above, below)
    large = lambda start: replace_where(cancels, total(start))
    # The two sums over negative bases triple the work, so skip them if no q is negative.
    left = either(
        tf.reduce_any(is_negative),
        lambda: keep_where(is_negative, large(below) - total(beyond)),
        lambda: tf.zeros_like(q),
    )
    return s.lift(large(above) + tf.where(is_even, left, -left)), log_nearest


def _power_sum(s: Taylor, q: tf.Tensor, log_unit: tf.Tensor, precision: tf.DType) -> Taylor:
    """ζ(s, q) for q > 0, in multiples of the constant exp(−log_unit · s.value)."""

    def power(base: tf.Tensor) -> Taylor:
        log = tf.math.log(base)
        return taylor.exp((s * -log).with_value(s.value * (log_unit - log)))

    direct, count = _TERMS[precision]
    start = q + direct
    inverse = 1 / start
    ratio = taylor.where(s.value * inverse < _STEEPEST, s * inverse, _STEEPEST)
    bernoulli = special.bernoulli(2 * count)
    corrections = s.lift(0)
    for k in range(2 * count, 0, -2):
        rising = (ratio + (k - 1) * inverse) * (ratio + k * inverse)
        corrections = corrections * rising + float(bernoulli[k]) / math.factorial(k)
    tail = power(start) * (s.lift(start) / (s - 1) + ratio * corrections + 0.5)
    return sum((power(q + k) for k in reversed(range(direct))), tail)
