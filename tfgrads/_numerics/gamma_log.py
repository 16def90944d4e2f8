"""log P(a, x) and log Q(a, x) with every derivative, where P or Q underflows or rounds to 1.

A tail below ½ that has an expansion of its own is log W + log U. Any other tail is far from
underflow, so the series of its logarithm comes from the series of the tail itself.
"""

import functools
import itertools
import math

import scipy.special
import tensorflow as tf

from tfgrads._core.compiled import Kernel, compiled
from tfgrads._core.primitive import derivatives
from tfgrads._numerics import normal, taylor
from tfgrads._numerics.gamma import is_in_domain
from tfgrads._numerics.gamma_density import density_derivative
from tfgrads._numerics.gamma_expansions import Expansions
from tfgrads._numerics.gamma_weight import Weight, confined, replaced
from tfgrads._numerics.taylor import Orders, Taylor

_LOG_HALF = math.log(0.5)
_SMALL_SHAPE = 0.5
_SMALL_SHAPE_TERMS = 32
_FAR = 1e150  # Stands in for an infinite argument.


def log_lower(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """log P(a, x), in float64."""
    return _log_lower((0, 0), a, x)


def log_upper(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """log Q(a, x), in float64."""
    return _log_upper((0, 0), a, x)


@functools.cache
def _kernel(orders: Orders, upper: bool) -> Kernel:
    def kernel(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        endless_a, endless_x = tf.equal(a, math.inf), tf.equal(x, math.inf)
        result = _log_tail(
            orders, upper, replaced(endless_a, _FAR, a), replaced(endless_x, _FAR, x)
        )
        m, n = orders
        # The limits of (a − 1) log x − x − log Γ(a), and of a log x − x − log Γ(a + 1).
        if upper and (n or m < 2):
            limit = {(0, 0): -math.inf, (1, 0): math.inf, (0, 1): -1}.get((m, n), 0)
            result = replaced(endless_x, limit, result)
        elif not upper and m == 0:
            result = replaced(endless_a, -((-1) ** n) * math.inf, result)
        elif not upper and n == 0:
            result = replaced(endless_a, -math.inf if m == 1 else 0, result)
        return replaced(~is_in_domain(a, x), math.nan, result)

    return compiled(kernel)


def _log_tail(orders: Orders, upper: bool, a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    expansions = Expansions(Weight(*taylor.variables(orders, a, x)))
    log_expanded, is_upper = _log_expanded_tail(expansions)
    is_expanded = is_upper if upper else ~is_upper
    is_small = log_expanded.value < _LOG_HALF
    if not any(orders):
        return tf.where(is_expanded, log_expanded.value, _log_complement(log_expanded.value))

    expanded = taylor.exp(log_expanded)
    expanded = taylor.where(tf.equal(expanded.value, 0), 0, expanded)
    complement = (-expanded).with_value(-tf.math.expm1(log_expanded.value))
    terms = dict(taylor.where(is_expanded, expanded, complement).terms)
    # Near x = 0 the powers of 1/x in W's series cancel, and the density's own do not.
    for m, n in itertools.product(range(orders[0] + 1), range(1, orders[1] + 1)):
        scale = (-1 if upper else 1) / (math.factorial(m) * math.factorial(n))
        terms[m, n] = density_derivative((m, n - 1), a, x) * scale
    tail = confined(Taylor(orders, terms), ~(is_expanded & is_small), 1)
    highest = tail.derivative()
    from_tail = tf.where(tf.math.is_inf(highest), highest, taylor.log(tail).derivative())
    return tf.where(is_expanded & is_small, log_expanded.derivative(), from_tail)


def _log_expanded_tail(expansions: Expansions) -> tuple[Taylor, tf.Tensor]:
    """The logarithm of the tail that each element's expansion gives, and whether that is Q."""
    weight = expansions.weight
    uniform, gamma_star, stretch = expansions.uniform()
    is_above = weight.log_ratio.value > 0
    side = tf.cast(is_above, tf.float64) * 2 - 1
    # Φ(−|η| √a) / W, through erfcx.
    root = taylor.sqrt(weight.shifted / 2)
    distance = confined(weight.log_ratio, expansions.in_uniform, 0) * stretch * root * side
    gaussian = taylor.apply(normal.erfcx, distance) * gamma_star * root * math.sqrt(math.pi)
    outer = taylor.where(expansions.in_series, expansions.series(), expansions.fraction())
    factor = taylor.where(expansions.in_uniform, gaussian + uniform * side, outer)
    log_tail = weight.log() + taylor.log(factor)

    is_slight = expansions.in_series & (weight.a.value < _SMALL_SHAPE)
    slight = _log_lower_of_small_shape(
        *(confined(v, is_slight, 0.1).value for v in (weight.a, weight.x))
    )
    log_tail = log_tail.with_value(tf.where(is_slight, slight, log_tail.value))
    return log_tail, expansions.in_fraction | (expansions.in_uniform & is_above)


def _log_lower_of_small_shape(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """log P from terms that are each of the order of a, as Q = 1 − P is.

    P = xᵃ / Γ(1 + a) · (1 + a Σ (−x)ⁿ / (n! (a + n))), summed from n = 1.
    """
    total = tf.zeros_like(a)
    for n in range(_SMALL_SHAPE_TERMS, 0, -1):
        total = (total + 1 / (a + n)) * x * (-1 / n)
    higher = [(-1) ** k * float(scipy.special.zetac(k)) / k for k in range(2, _SMALL_SHAPE_TERMS)]
    log_gamma_of_two_more = a * taylor.polynomial([float(scipy.special.digamma(2)), *higher], a)
    return a * tf.math.log(x) - log_gamma_of_two_more + tf.math.log1p(a + (1 + a) * a * total)


def _log_complement(log_tail: tf.Tensor) -> tf.Tensor:
    """log(1 − exp(log_tail))."""
    is_small = log_tail < _LOG_HALF
    from_small = tf.math.log1p(-tf.exp(replaced(~is_small, -1, log_tail)))
    from_large = tf.math.log(-tf.math.expm1(replaced(is_small, -1, log_tail)))
    return tf.where(is_small, from_small, from_large)


_log_lower = derivatives(lambda orders, a, x: _kernel(orders, False)(a, x))
_log_upper = derivatives(lambda orders, a, x: _kernel(orders, True)(a, x))
