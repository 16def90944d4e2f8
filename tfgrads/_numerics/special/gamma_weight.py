"""The weight W = xᵃ e⁻ˣ / Γ(a + 1), which the gamma density and both of its tails share.

With s = a, or a + 10 where a is too small for Stirling's series, W = exp(exponent) · prefactor:

    exponent  = a log(x/s) + s − x − (Stirling's remainder at s)
    prefactor = (a + 1)…(a + 9) / s⁹ / √(2πs), without the product where s = a

So the large terms of a log x − x − log Γ(a + 1) cancel on paper. All of it is in float64.

The form is that of Loader, Fast and Accurate Computation of Binomial Probabilities (2000). The
relative error is a few roundings of the exponent, so below 1e-12 until W underflows.
"""

import functools
import math
import operator

import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.series import logarithm, taylor
from tfgrads._numerics.series.stirling import stirling_series
from tfgrads._numerics.series.taylor import Taylor

_LARGE_SHAPE = 10
_TINY = 2.0**-500


class GammaWeight:
    """W at series a > 0 and x ≥ 0. Pass `log_x` if x may have underflowed."""

    def __init__(self, a: Taylor, x: Taylor, log_x: Taylor | None = None) -> None:
        self.a, self.x = a, x
        self.is_large = a.value >= _LARGE_SHAPE
        self.shifted = a.with_value(tf.where(self.is_large, a.value, a.value + _LARGE_SHAPE))
        self._excess = (x.value - self.shifted.value) / self.shifted.value
        self._is_near = tf.abs(self._excess) < 0.5
        self.log_ratio = (log_x or taylor.log(x)) - taylor.log(self.shifted)
        if log_x is None:
            self.log_ratio = self.log_ratio.with_value(self._log_of_ratio())

    def log(self) -> Taylor:
        return self.exponent + taylor.log(self.prefactor)

    def times(self, factor: Taylor, log_factor: tf.Tensor | float = 0.0) -> Taylor:
        """W · factor · exp(log_factor), which underflows only when the whole product does."""
        change = taylor.exp(self.exponent.with_value(tf.zeros_like(self.exponent.value)))
        root = tf.exp((self.exponent.value + log_factor) * 0.5)
        product = factor * self.prefactor * change
        return product.map(lambda c: replace_where(tf.equal(root, 0), c * root, 0) * root)

    @functools.cached_property
    def exponent(self) -> Taylor:
        leading = self.a * self.log_ratio + (self.shifted - self.x)
        is_close = self.is_large & self._is_near
        close = self.a.value * logarithm.log1p_minus(keep_where(is_close, self._excess, 0))
        leading = leading.with_value(tf.where(is_close, close, leading.value))
        return leading - stirling_series(self.shifted)

    @functools.cached_property
    def prefactor(self) -> Taylor:
        small, inverse = confined(self.a, ~self.is_large, 1), 1 / self.shifted
        rising = functools.reduce(operator.mul, (small + k for k in range(1, _LARGE_SHAPE)))
        cube = inverse * inverse * inverse
        product = taylor.where(self.is_large, 1, rising * (cube * cube * cube))
        return product * taylor.sqrt(inverse) / math.sqrt(2 * math.pi)

    def _log_of_ratio(self) -> tf.Tensor:
        """log(x/s), with a small relative error near 0, and no underflow of the ratio."""
        x = self.x.value
        is_tiny = x < _TINY
        ratio = tf.where(is_tiny, x / _TINY, x) / self.shifted.value
        log = logarithm.log(ratio, tf.where(is_tiny, ratio - 1, self._excess))
        log = replace_where(tf.equal(ratio, 0), keep_where(ratio >= 0, log, math.nan), -math.inf)
        return tf.where(is_tiny, log + math.log(_TINY), log)


def confined(x: Taylor, inside: tf.Tensor, stand_in: float) -> Taylor:
    """x, with a harmless value where its result is not used, so that nothing there is NaN."""
    return x.with_value(keep_where(inside, x.value, stand_in))
