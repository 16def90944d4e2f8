"""First derivatives for float32 arguments, in a fraction of the work that float64 needs.

Each function maps float64 copies of float32 numbers to float64, so nothing overflows on the way.
The polynomials are fitted to SciPy's functions, in the forms of DLMF §10.8, §10.18, §10.31 and
§10.40. Before rounding, the error is about 1e-10 of the value, or of the amplitude near a zero.
"""

import math
from fractions import Fraction

import numpy as np
import tensorflow as tf
from scipy import special

from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.series import logarithm
from tfgrads._numerics.series.fits import Reference, decaying, fitted
from tfgrads._numerics.series.univariate import capped

# These fits are in 1 / (x + shift), and need the fewest terms with these shifts.
_I_SHIFT, _DAWSON_SHIFT, _TRIGAMMA_SHIFT = 9.0, 16.0, 1.5
_WAVES_START = 4.0
_DECAY_STARTS = 2.0
_EXP_HAS_OVERFLOWED = 200.0
# 1 / π to 200 bits, in pieces whose products with a float32 number are exact.
_INVERSE_PI = Fraction(0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF, 2**200)
_PIECES = [float(int(_INVERSE_PI * 2**k) % 2**29) * 2.0**-k for k in range(29, 200, 29)]


def bessel_i(index: int, x: tf.Tensor) -> tf.Tensor:
    """The slope of I₀ or I₁."""
    size = capped(_size(x), _EXP_HAS_OVERFLOWED)
    if index:
        slope = lambda x: _neighbours(special.ive, 1, x)
        return decaying(slope, size, 0.5, shift=_I_SHIFT) * tf.exp(size)
    return x * decaying(lambda x: special.i1e(x) / x, size, 1.5, shift=_I_SHIFT) * tf.exp(size)


def bessel_i_scaled(index: int, x: tf.Tensor) -> tf.Tensor:
    slope = lambda x: _neighbours(special.ive, index, x) - special.ive(index, x)
    right = decaying(slope, _size(x), 1.5, shift=_I_SHIFT)
    return right if index else tf.where(x < 0, -right, replace_where(tf.equal(x, 0), right))


def bessel_j(index: int, x: tf.Tensor) -> tf.Tensor:
    size = _size(x)
    is_far, power = size > _WAVES_START, 1 - index
    near = replace_where(is_far, size)
    smooth = lambda u: special.jvp(index, u**0.5) / u ** (power / 2)
    body = fitted(smooth, near * near, _WAVES_START**2)
    right = tf.where(is_far, _wave(index, size, 0.5), body if index else body * near)
    return right if index else tf.where(x < 0, -right, right)


def bessel_y(index: int, x: tf.Tensor) -> tf.Tensor:
    slope, weight = lambda x: special.yvp(index, x), lambda x: special.jvp(index, x) * 2 / math.pi
    near = _near_pole(slope, weight, index + 1, x, _WAVES_START)
    return tf.where(x > _WAVES_START, _wave(index, x, 0), near)


def bessel_k(index: int, x: tf.Tensor) -> tf.Tensor:
    slope = lambda x: special.kvp(index, x)
    weight = lambda x: special.ivp(index, x) * (2 * index - 1)
    near = _near_pole(slope, weight, index + 1, x, _DECAY_STARTS)
    is_far = x > _DECAY_STARTS
    x = keep_where(is_far, x, _DECAY_STARTS)
    far = decaying(lambda x: -_neighbours(special.kve, index, x), x, 0.5, _DECAY_STARTS)
    return tf.where(is_far, far * tf.exp(-x), near)


def bessel_k_scaled(index: int, x: tf.Tensor) -> tf.Tensor:
    slope = lambda x: special.kve(index, x) - _neighbours(special.kve, index, x)
    weight = lambda x: np.exp(x) * (special.iv(index, x) + special.ivp(index, x)) * (2 * index - 1)
    is_far = x > _DECAY_STARTS
    far = decaying(slope, keep_where(is_far, x, _DECAY_STARTS), 1.5, _DECAY_STARTS)
    return tf.where(is_far, far, _near_pole(slope, weight, index + 1, x, _DECAY_STARTS))


def dawsn(x: tf.Tensor) -> tf.Tensor:
    return decaying(lambda u: special.hyp1f1(1, 0.5, -u), x * x, 1, shift=_DAWSON_SHIFT)


def spence(x: tf.Tensor) -> tf.Tensor:
    """log(x) / (1 − x)."""
    is_near = tf.abs(x - 1) < 1e-5
    away = replace_where(is_near | tf.equal(x, math.inf), x, 1e300)
    slope = tf.where(is_near, (x - 3) / 2, logarithm.log(away) / (1 - away))
    return replace_where(tf.equal(x, 0), keep_where(x > 0, slope, math.nan), -math.inf)


def expint(x: tf.Tensor) -> tf.Tensor:
    size = capped(tf.abs(x), _EXP_HAS_OVERFLOWED)
    return keep_where(x >= 0, tf.exp(size) / size, math.nan)


def fresnel(half_turns: float, x: tf.Tensor) -> tf.Tensor:
    """sin(π (x² / 2 + half_turns)). The square is exact."""
    return _sine(_modulo_two(x * x * 0.5) + half_turns)


def trigamma(x: tf.Tensor) -> tf.Tensor:
    """From its value at |x| + 1, by recurrence or reflection (DLMF 5.15.5 and 5.15.6)."""
    beyond = decaying(lambda x: special.polygamma(1, x + 1), _size(x), 1, shift=_TRIGAMMA_SHIFT)
    is_negative = x < 0
    gap = tf.where(is_negative, _sine(x) * (1 / math.pi), x)
    return tf.math.reciprocal(gap * gap) + tf.where(is_negative, -beyond, beyond)


def gamma_density(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """xᵃ⁻¹ e⁻ˣ / Γ(a), from its value at x = a + 1, so that large terms cancel on paper."""
    centre = a + 1
    inverse, gap = tf.math.reciprocal(centre), x - centre
    at_centre = a * inverse * tf.sqrt(inverse) * _stirling_ratio(inverse)
    density = at_centre * tf.exp((a - 1) * logarithm.log_of_base(x * inverse, gap * inverse) - gap)
    is_flat = tf.equal(a + x, math.inf)
    has_limit = (a > 0) & (x >= 0) & (tf.minimum(a, x) < math.inf)
    return keep_where(has_limit, replace_where(is_flat, density), math.nan)


def beta_density(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """xᵃ⁻¹ (1 − x)ᵇ⁻¹ / B(a, b), likewise from its value at x = (a + 1) / (a + b + 2)."""
    p, q, y = a + 1, b + 1, 1 - x
    total, excess = p + q, q * x - p * y
    over_p, over_q, over_total = map(tf.math.reciprocal, (p, q, total))
    stretch_x, stretch_y = total * over_p, total * over_q
    at_centre = (
        (a * b * tf.square(stretch_x * stretch_y) * tf.sqrt(p * q * over_total))
        * (_stirling_ratio(over_p) * _stirling_ratio(over_q))
        / (_stirling_ratio(over_total) * (a + b) * (a + q))
    )
    log = (a - 1) * logarithm.log_of_base(x * stretch_x, excess * over_p)
    log += (b - 1) * logarithm.log_of_base(y * stretch_y, -excess * over_q)
    in_domain = (a > 0) & (b > 0) & (total < math.inf) & (x >= 0) & (y >= 0)
    return keep_where(in_domain, at_centre * tf.exp(log), math.nan)


def _size(x: tf.Tensor) -> tf.Tensor:
    """|x|, with the right-hand slope at 0."""
    return tf.where(x < 0, -x, x)


def _neighbours(function: np.ufunc, index: int, x: np.ndarray) -> np.ndarray:
    """The mean over the two neighbouring indices, which is the slope of I, or of −K."""
    return (function(index - 1, x) + function(index + 1, x)) / 2


def _near_pole(f: Reference, weight: Reference, power: int, x: tf.Tensor, end: float) -> tf.Tensor:
    """f(x) = weight(x) log x + (a smooth function) / x to the power, up to `end`."""
    size = capped(tf.abs(x), end)
    smooth = fitted(lambda x: (f(x) - weight(x) * np.log(x)) * x**power, size, end)
    value = fitted(weight, size, end) * logarithm.log(size) + smooth / math.prod([size] * power)
    return keep_where(x >= 0, value, math.nan)


def _wave(index: int, x: tf.Tensor, half_turns: float) -> tf.Tensor:
    """The slope of Y far out, by modulus and phase. Half a half turn later it is that of J."""
    slow = lambda x: (special.hankel1e(index - 1, x) - special.hankel1e(index + 1, x)) / 2
    x = keep_where(x > _WAVES_START, replace_where(x > 1e39, x, 1e300), _WAVES_START)
    modulus = decaying(lambda x: np.abs(slow(x)), x, 0.5, _WAVES_START)
    lag = fitted(lambda r: np.angle(slow(1 / r)) / math.pi, tf.math.reciprocal(x), 1 / _WAVES_START)
    return modulus * _sine(sum((_modulo_two(x * piece) for piece in _PIECES), lag + half_turns))


def _modulo_two(x: tf.Tensor) -> tf.Tensor:
    """Exactly x less an even number, between −1 and 1."""
    return x - 2 * tf.stop_gradient(tf.floor(x * 0.5 + 0.5))


def _sine(x: tf.Tensor) -> tf.Tensor:
    """sin πx, with its zeros exact. On a CPU, XLA vectorizes this and not its own sine."""
    x = _modulo_two(x)
    square = x * x
    return x * (1 - square) * fitted(lambda u: np.sinc(u**0.5) * math.pi / (1 - u), square, 1.0)


def _stirling_ratio(inverse: tf.Tensor) -> tf.Tensor:
    """zᶻ e⁻ᶻ / (√z Γ(z)), from 1 / z for z ≥ 1."""
    ratio = lambda z: np.exp((z - 0.5) * np.log(z) - z - special.gammaln(z))
    return fitted(lambda r: ratio(1 / r), inverse, 1.0)
