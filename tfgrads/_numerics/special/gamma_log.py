"""log P(a, x) and log Q(a, x) with every derivative, where P or Q underflows or rounds to 1.

The tail that an element's expansion gives is log W + log U. The other tail is far from
underflow, so the series of its logarithm comes from the series of the tail itself.

The expansions are those of `gamma_expansions`, and DLMF 8.7.1 for small shapes. The relative error
is below 1e-11 for the value and first derivatives, and 1e-8 for the second.
"""

import functools
import itertools
import math

import scipy.special
import tensorflow as tf

from tfgrads._core.primitives.elementwise import derivatives
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.kernels import specialized
from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.taylor import Orders, Taylor
from tfgrads._numerics.special import normal
from tfgrads._numerics.special.gamma_density import density_derivative
from tfgrads._numerics.special.gamma_expansions import Expansions
from tfgrads._numerics.special.gamma_weight import GammaWeight, confined

_LOG_HALF = math.log(0.5)
_SMALL_SHAPE = 0.5
_SMALL_SHAPE_TERMS = 32
_FAR = 1e100  # From x = _FAR · (a + 1) on, log Q is (a − 1) log x − x − log Γ(a).


def _of_tail(is_upper: bool, a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    derivative = derivatives(lambda orders, a, x: _kernel(orders, tf.constant(is_upper), a, x))
    return derivative((0, 0), a, x)


# log P(a, x) and log Q(a, x), in float64.
log_lower, log_upper = functools.partial(_of_tail, False), functools.partial(_of_tail, True)


@specialized
def _kernel(orders: Orders, upper: tf.Tensor, a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Both tails share a compilation: `upper` is an argument."""
    far = _FAR * (a + 1)
    is_far = x > far
    result = _log_tail(orders, upper, a, tf.where(is_far, far, x))
    beyond = _extrapolated(orders, result, far, tf.where(is_far, x, far))
    result = tf.where(is_far & upper, beyond, result)
    return replace_where(~((a > 0) & (a < math.inf) & (x >= 0)), result, math.nan)


def _extrapolated(orders: Orders, known: tf.Tensor, start: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """A derivative of log Q = (a − 1) log x − x − log Γ(a) at x, from the one known at `start`."""
    if orders == (0, 0):
        return -x
    if orders == (1, 0):
        return known + tf.math.log(x / start)
    return known if orders == (0, 1) else known * (start / x) ** orders[1]


def _log_tail(orders: Orders, upper: tf.Tensor, a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    weight = GammaWeight(*taylor.variables(orders, a, x))
    expansions = Expansions(weight)
    factor, is_upper = tail_over_weight(expansions)
    log_expanded = weight.log() + taylor.log(factor)
    log_value = mended_for_small_shape(log_expanded.value, expansions)
    is_expanded = tf.equal(is_upper, upper)
    if not any(orders):
        return tf.where(is_expanded, log_value, _log_complement(log_value))

    expanded = weight.times(factor)
    complement = (-expanded).with_value(-tf.math.expm1(log_value))
    terms = dict(taylor.where(is_expanded, expanded, complement).terms)
    # Derivatives in x come from the density, as the powers of 1/x in W's series cancel near 0.
    for m, n in itertools.product(range(orders[0] + 1), range(1, orders[1] + 1)):
        term = density_derivative((m, n - 1), a, x) / (math.factorial(m) * math.factorial(n))
        terms[m, n] = tf.where(upper, -term, term)
    # Where the tail is nearly 1, the derivatives of log W and log U in x alone cancel.
    is_direct = is_expanded if orders[0] else is_expanded & (log_value < _LOG_HALF)
    tail = confined(Taylor(orders, terms), ~is_direct, 1)
    highest = tail.derivative()
    from_tail = tf.where(tf.math.is_inf(highest), highest, taylor.log(tail).derivative())
    return tf.where(is_direct, log_expanded.derivative(), from_tail)


def tail_over_weight(expansions: Expansions) -> tuple[Taylor, tf.Tensor]:
    """The tail that each element's expansion gives, over W, and whether that tail is Q."""
    weight = expansions.weight
    uniform, gamma_star, stretch = expansions.uniform()
    is_above = weight.log_ratio.value > 0
    side = tf.cast(is_above, tf.float64) * 2 - 1
    # Φ(−|η| √a) / W, through erfcx.
    root = taylor.sqrt(weight.shifted / 2)
    distance = confined(weight.log_ratio, expansions.in_uniform, 0) * stretch * root * side
    erfcx = taylor.apply(normal.erfcx_derivative, distance)
    gaussian = erfcx * gamma_star * root * math.sqrt(math.pi)
    outer = taylor.where(expansions.in_series, expansions.series(), expansions.fraction())
    factor = taylor.where(expansions.in_uniform, gaussian + uniform * side, outer)
    return factor, expansions.in_fraction | (expansions.in_uniform & is_above)


def mended_for_small_shape(log_tail: tf.Tensor, expansions: Expansions) -> tf.Tensor:
    """For a small shape, log P from terms that are each of the order of a, as Q = 1 − P is.

    P = xᵃ / Γ(1 + a) · (1 + a Σ (−x)ⁿ / (n! (a + n))), summed from n = 1.
    """
    a, x = expansions.weight.a.value, expansions.weight.x.value
    is_slight = expansions.in_series & (a < _SMALL_SHAPE)
    a, x = keep_where(is_slight, a, 0.1), keep_where(is_slight, x, 1)
    total = tf.zeros_like(a)
    for n in range(_SMALL_SHAPE_TERMS, 0, -1):
        total = (total + 1 / (a + n)) * x * (-1 / n)
    higher = [(-1) ** k * float(scipy.special.zetac(k)) / k for k in range(2, _SMALL_SHAPE_TERMS)]
    log_gamma_of_two_more = a * taylor.polynomial([float(scipy.special.digamma(2)), *higher], a)
    slight = a * tf.math.log(x) - log_gamma_of_two_more + tf.math.log1p(a + (1 + a) * a * total)
    return tf.where(is_slight, slight, log_tail)


def _log_complement(log_tail: tf.Tensor) -> tf.Tensor:
    """log(1 − exp(log_tail))."""
    is_small = log_tail < _LOG_HALF
    from_small = tf.math.log1p(-tf.exp(keep_where(is_small, log_tail, -1)))
    from_large = tf.math.log(-tf.math.expm1(replace_where(is_small, log_tail, -1)))
    return tf.where(is_small, from_small, from_large)
