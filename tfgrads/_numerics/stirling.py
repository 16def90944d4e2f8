"""The pieces of log Γ and of gamma and beta densities that do not cancel at large parameters.

Each function takes and returns a Taylor series. For a plain tensor, use `f(constant(t)).value`.
"""

import functools
import math
import operator

import tensorflow as tf

from tfgrads._numerics import taylor
from tfgrads._numerics.taylor import Taylor

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

# B₂ₖ / (2k (2k − 1)), and the argument from which they reach each dtype's precision.
_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_LARGE = {tf.float32: 4, tf.float64: 10}
_ATANH_TERMS = {tf.float32: 7, tf.float64: 16}


def log1p_minus(t: Taylor, one_plus_t: tf.Tensor | None = None) -> Taylor:
    """log(1 + t) − t, to a few ulp. Pass `one_plus_t` if t can round to near −1."""
    t0 = t.value
    ratio = 1 + t0 if one_plus_t is None else one_plus_t
    # log(1 + t) = 2 atanh(u), and t − 2u = tu.
    u = t0 / (2 + t0)
    series = taylor.polynomial([2 / (2 * k + 3) for k in range(_ATANH_TERMS[t.dtype])], u * u)
    value = tf.where(tf.abs(u) < 1 / 3, u * (u * u * series - t0), tf.math.log(ratio) - t0)
    higher = [-((-1) ** k) / k for k in range(2, t.degree + 1)]
    return taylor.compose(t / ratio, [value, -t0, *higher])


def stirling_series(a: Taylor) -> Taylor:
    """`stirling_remainder` for a ≥ 10 in float64 and a ≥ 4 in float32, at much less cost."""
    inverse = 1 / a
    count = 4 if a.dtype == tf.float32 else len(_COEFFICIENTS)
    return taylor.polynomial(_COEFFICIENTS[:count], inverse * inverse) * inverse


def stirling_remainder(a: Taylor) -> Taylor:
    """log Γ(a) − ((a − ½) log a − a + ½ log 2π) for a > 0, with a small absolute error."""
    shift = _LARGE[a.dtype]
    is_large = a.value >= shift
    small = taylor.where(is_large, 1, a)
    shifted = small + shift
    rising = functools.reduce(operator.mul, (small + k for k in range(1, shift)))
    power = functools.reduce(operator.mul, [shifted] * (shift - 1))
    step = (small + 0.5) * taylor.log(shifted / small) + taylor.log(power / rising) - shift
    return stirling_series(taylor.where(is_large, a, shifted)) + taylor.where(is_large, 0, step)
