"""Derivatives of the regularized incomplete beta function I(a, b, x), of any order.

Those in a and b alone are integrals of the density's derivatives over the tail on x's side of
(a + 1) / (a + b + 2). In s = logit(t) the integrand is log-concave and analytic, so a fixed
Gauss–Legendre rule covers the stretch next to x, whatever the size of the parameters. The stretch
ends where the integrand is negligible, or else so near the end point that a few terms of the power
series give the rest. There is no loop and no special case at integers.

All arithmetic is float64; float32 only takes fewer nodes. Rounding costs a relative error of about
1e-15 · max(√min(a, b), 1 / min(a, b)), so digits go slowly outside 1e-3 ≤ a, b ≤ 1e6.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._core.compiled import Kernel, compiled
from tfgrads._core.primitive import derivatives
from tfgrads._numerics import taylor
from tfgrads._numerics.beta_density import Weight, density_derivative
from tfgrads._numerics.taylor import Orders, Taylor


class _Effort(NamedTuple):
    nodes: int
    longest: float  # The longest stretch of s that the nodes can resolve.
    negligible: float  # The fall in the integrand's logarithm at which a stretch may end.
    terms: int


_EFFORT = {tf.float32: _Effort(14, 4.0, 19.0, 3), tf.float64: _Effort(28, 6.0, 36.0, 5)}


@derivatives
def betainc_derivative(orders: Orders, a: tf.Tensor, b: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The mixed partial of I with these orders in (a, b, x), not all 0. NaN outside the domain."""
    dtype = x.dtype
    in_a, in_b, in_x = orders
    effort = None if in_x else _EFFORT[dtype]
    a, b, x = (tf.cast(t, tf.float64) for t in (a, b, x))
    if in_a >= in_b:
        return tf.cast(_kernel(orders, effort)(a, b, x, 1 - x), dtype)
    # I(a, b, x) = 1 − I(b, a, 1 − x), so the two parameters share their compiled kernels.
    mirrored = tf.cast(_kernel((in_b, in_a, in_x), effort)(b, a, 1 - x, x), dtype)
    return mirrored if in_x % 2 else -mirrored


@functools.cache
def _kernel(orders: Orders, effort: _Effort | None) -> Kernel:
    in_a, in_b, in_x = orders

    def kernel(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        in_domain = (a > 0) & (b > 0) & (a + b < math.inf) & (x >= 0) & (y >= 0)
        computed = in_domain if effort is None else in_domain & (x > 0) & (y > 0)
        a, b, x, y = (tf.where(computed, t, 0.5) for t in (a, b, x, y))
        if effort is None:
            result = density_derivative((in_a, in_b, in_x - 1), a, b, x, y)
        else:
            result = tf.where(computed, _in_parameters((in_a, in_b), effort, a, b, x, y), 0)
        return tf.where(in_domain, result, math.nan)

    return compiled(kernel)


def _in_parameters(
    orders: Orders, effort: _Effort, a0: tf.Tensor, b0: tf.Tensor, x: tf.Tensor, y: tf.Tensor
) -> tf.Tensor:
    a, b = taylor.variables(orders, a0, b0)
    weight = Weight(a, b, x, y)
    is_lower = weight.gap >= 0
    path = _Path(a0, b0, x, y, is_lower)
    length = path.length(effort)

    nodes, weights = (column[:, None] for column in np.polynomial.legendre.leggauss(effort.nodes))
    log_x, log_y = path.log_ratios(length * ((nodes + 1) / 2))
    integrand = weight.series * a * b * taylor.exp(a * log_x + b * log_y)
    stretch = tf.reduce_sum(integrand.derivative() * (weights / 2), 0) * length

    # A stretch that ended early leaves nothing, and the series need not converge there.
    has_rest = length >= effort.longest
    near, far = taylor.where(is_lower, a, b), taylor.where(is_lower, b, a)
    t, u = tf.where(is_lower, x, y), tf.where(is_lower, y, x)
    rest = _end_of_tail(effort, near, far, tf.where(has_rest, t, 0), tf.where(has_rest, u, 1))
    tail = weight.scale(stretch + tf.where(has_rest, (weight.series * rest).derivative(), 0))
    return tf.where(is_lower, tail, -tail)


class _Path:
    """The way from x to the end of its tail, by distance in logit(t).

    It moves the smaller of x and y, in whose terms the integrand's logarithm cancels least.
    """

    def __init__(
        self, a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, y: tf.Tensor, is_lower: tf.Tensor
    ) -> None:
        moves_x, one = x <= y, tf.ones_like(x)
        self._moves_x = tf.cast(moves_x, x.dtype)
        self._direction = tf.where(tf.equal(moves_x, is_lower), -one, one)
        self._start = tf.where(moves_x, x, y)
        self._own, self._total = tf.where(moves_x, a, b), a + b

    def log_ratios(self, distance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """log(t / x) and log((1 − t) / y)."""
        s = self._direction * distance
        shared = tf.math.log1p(self._start * tf.math.expm1(s))
        return self._moves_x * s - shared, (1 - self._moves_x) * s - shared

    def length(self, effort: _Effort) -> tf.Tensor:
        """About where the integrand becomes negligible, or else the longest stretch."""
        start, own, total, target = self._start, self._own, self._total, effort.negligible
        slope = self._direction * (total * start - own)
        curvature = total * start * (1 - start)
        reach = (slope + tf.sqrt(slope * slope + 2 * target * curvature)) / (2 * target)
        guess = 1 / tf.maximum(reach, 1 / effort.longest)
        # The fall lies between linear and exponential, so a Newton step on its logarithm suits.
        growth = tf.math.expm1(self._direction * guess)
        fall = total * tf.math.log1p(start * growth) - own * self._direction * guess
        slope = self._direction * (total * start * (1 + growth) / (1 + start * growth) - own)
        fall = tf.maximum(fall, 1)
        step = tf.math.log(target / fall) * fall / tf.maximum(slope, 1 / effort.longest)
        # The integral does not depend on where it is split.
        return tf.stop_gradient(tf.minimum(guess + step, effort.longest))


def _end_of_tail(effort: _Effort, near: Taylor, far: Taylor, t: tf.Tensor, u: tf.Tensor) -> Taylor:
    """The tail beyond the longest stretch, over `Weight`, for the density tⁿᵉᵃʳ⁻¹ uᶠᵃʳ⁻¹."""
    shrink = math.exp(-effort.longest)
    norm = u + t * shrink
    end = t * shrink / norm
    binomial, series = far.lift(1), far.lift(0)
    for k in range(1, effort.terms + 1):
        binomial *= (k - far) * (end / k)
        series += binomial / (near + k)
    log_u = tf.where(t < 0.5, tf.math.log1p(-tf.minimum(t, 0.5)), tf.math.log(u))
    log_ratio = -effort.longest - tf.math.log(norm)
    return far * taylor.exp(near * log_ratio - far * log_u) * (near * series + 1)
