"""The incomplete beta function as a Taylor series in a and b, with a fixed amount of work.

It integrates the density over the tail on x's side of (a + 1) / (a + b + 2). In logit(t) the
integrand is log-concave and analytic, so one Gauss–Legendre rule covers the stretch next to x,
whatever the size of the parameters. The stretch ends where the integrand is negligible, or else so
near the end point that a few terms of the power series give the rest. Integers are no special case.

Rounding costs a relative error of about 1e-15 · max(√min(a, b), 1 / min(a, b)).

Sources: DLMF 8.17.1 (the integral), 8.17.7 (the series) and §3.5(v) (the quadrature). Truncation
costs a first derivative less than 2e-5 in float32 and 1e-10 in float64.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads._core.tensors.precision import in_double
from tfgrads._core.tensors.selection import keep_where
from tfgrads._numerics.series import logarithm, taylor
from tfgrads._numerics.series.taylor import Orders, Taylor, polynomial
from tfgrads._numerics.special.beta_density import BetaWeight


class _Effort(NamedTuple):
    nodes: int
    longest: float  # The longest stretch of logit(t) that the nodes can resolve.
    negligible: float  # The fall in the integrand's logarithm at which a stretch may end.
    terms: int

    def at_order(self, order: int) -> "_Effort":
        """Each further derivative shifts the integrand's weight away from x."""
        extra = 3 * (order - 1)
        return self._replace(nodes=self.nodes + extra, negligible=self.negligible + extra)


_EFFORT = {tf.float32: _Effort(9, 4.0, 15.0, 3), tf.float64: _Effort(22, 6.0, 33.0, 5)}
_CROWDING = 0.6  # Draws the nodes towards x, where the integrand is largest.
_EXP_TERMS = {tf.float32: 6, tf.float64: 13}
_HALVINGS = 3


def parameter_derivatives(
    wanted: Sequence[Orders],
    a: tf.Tensor,
    b: tf.Tensor,
    x: tf.Tensor,
    y: tf.Tensor,
    precision: tf.DType,
) -> list[tf.Tensor]:
    """These mixed partials in (a, b), for float64 vectors with 0 < x < 1 and y = 1 − x."""
    effort = _EFFORT[precision].at_order(max(map(sum, wanted)))
    path = _Path(a, b, x, y, precision)
    is_lower, length = path.is_lower, path.length(effort)
    a, b = taylor.variables(tuple(map(max, zip(*wanted, strict=True))), a, b)
    stretch = _stretch(effort, path, length, a.orders)

    # Past a shorter stretch the integrand is negligible, and the series need not converge.
    has_rest = length >= effort.longest
    near, far = taylor.where(is_lower, a, b), taylor.where(is_lower, b, a)
    t, u = tf.where(is_lower, x, y), tf.where(is_lower, y, x)
    rest = _end_of_tail(effort, near, far, keep_where(has_rest, t), keep_where(has_rest, u, 1))

    weight = BetaWeight(a, b, x, y)
    tail = weight.series * (stretch * a * b + taylor.where(has_rest, rest, 0))

    def derivative(in_a: int, in_b: int) -> tf.Tensor:
        value = tail.derivative((in_a, in_b))
        value = weight.scale(tf.where(is_lower, value, -value))
        if in_a < 2 or in_b:
            return value
        # I(a, 1, x) = xᵃ. Near x = 1, its higher derivatives are below the tail's rounding error.
        log_x = logarithm.log(x, -y)
        return tf.where(tf.equal(b.value, 1), tf.exp(a.value * log_x) * log_x**in_a, value)

    return [derivative(*orders) for orders in wanted]


class _Path:
    """The way from x to the end of its tail, by distance in logit(t).

    It moves the smaller of x and y. Once the integrand's logarithm is split into its tangent at x
    and a bend, nothing cancels along the way, and the arithmetic can be in `dtype`.
    """

    def __init__(
        self, a: tf.Tensor, b: tf.Tensor, x: tf.Tensor, y: tf.Tensor, dtype: tf.DType
    ) -> None:
        self.is_lower = is_lower = (a + 1) * y >= (b + 1) * x
        self._one = tf.cast(tf.math.rint(x + y), dtype)  # The sum may miss 1 by a rounding.
        self._direction = self._stored(1 - 2 * tf.cast(tf.equal(x <= y, is_lower), dtype))
        self._start, self._total = self._stored(tf.minimum(x, y)), self._stored(a + b)
        # The rates at which log t and log(1 − t) set out, and at which the integrand falls.
        rate_x, rate_y = tf.where(is_lower, -y, y), tf.where(is_lower, x, -x)
        self._rate_x, self._rate_y = tf.cast(rate_x, dtype), tf.cast(rate_y, dtype)
        self._slope = self._stored(-(a * rate_x + b * rate_y))

    def at(self, distance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """log(t / x), log((1 − t) / y), and the fall in the integrand's logarithm."""
        s = self._direction * distance
        curve = _expm1_minus(s)
        bend = logarithm.log1p_minus(self._start * (s + curve)) + self._start * curve
        fall = self._slope * distance + self._total * bend
        return self._rate_x * distance - bend, self._rate_y * distance - bend, fall

    def length(self, effort: _Effort) -> tf.Tensor:
        """A little past where the integrand becomes negligible, or else the longest stretch."""
        direction, start, slope = self._direction, self._start, self._slope
        target, longest = effort.negligible, effort.longest
        curvature = self._total * start * (1 - start)
        reach = (slope + tf.sqrt(slope * slope + 2 * target * curvature)) / (2 * target)
        length = 1 / tf.maximum(reach, 1 / longest)
        # The length so far assumes a constant curvature. Where the smaller of t and 1 − t grows,
        # the curvature grows exponentially, so shorten the length to about its logarithm.
        growth = length * (1 + length / 2)
        length = tf.where(direction > 0, logarithm.log(1 + growth, growth), length)
        # A Newton step towards fall = target. The fall is convex, so it errs on the long side.
        growth = direction * length + _expm1_minus(direction * length)
        steepness = slope + direction * curvature * growth / (1 + start * growth)
        length += (target - self.at(length)[2]) / tf.maximum(steepness, 1 / longest)
        # The integral does not depend on where it is split.
        return tf.stop_gradient(self._stored(tf.minimum(length, longest)))

    def _stored(self, t: tf.Tensor) -> tf.Tensor:
        """t in the path's dtype, divided by a 1 that is known only at run time.

        XLA stores the result of a division, but would compute t itself again at every node.
        """
        return tf.cast(t, self._one.dtype) / self._one


def _expm1_minus(s: tf.Tensor) -> tf.Tensor:
    """eˢ − 1 − s for |s| up to the longest stretch, from a series at a fraction of s."""
    part = s * 0.5**_HALVINGS
    series = polynomial([1 / math.factorial(k + 2) for k in range(_EXP_TERMS[s.dtype])], part)
    result = series * (part * part)
    for k in range(_HALVINGS):
        result = 2 * result + tf.square(result + part * 2**k)
    return result


def _stretch(effort: _Effort, path: _Path, length: tf.Tensor, orders: Orders) -> Taylor:
    """∫ (t / x)ᵃ ((1 − t) / y)ᵇ along the path. Its derivatives are the moments of the two logs."""
    roots, weights = (column[:, None] for column in np.polynomial.legendre.leggauss(effort.nodes))
    crowding = 2 + _CROWDING * (1 - roots)
    log_x, log_y, fall = path.at(length * ((1 + roots) / crowding))
    mass = tf.exp(np.log(weights * 2 * (1 + _CROWDING) / crowding**2) - fall)

    def moment(i: int, j: int) -> tf.Tensor:
        mean = tf.reduce_sum(math.prod([log_x] * i + [log_y] * j, start=mass), 0)
        scale = in_double(length) / (math.factorial(i) * math.factorial(j))
        return in_double(mean) * scale

    powers = itertools.product(*(range(n + 1) for n in orders))
    return Taylor(orders, {k: moment(*k) for k in powers})


def _end_of_tail(effort: _Effort, near: Taylor, far: Taylor, t: tf.Tensor, u: tf.Tensor) -> Taylor:
    """The tail beyond the longest stretch, over `BetaWeight`, for the density tⁿᵉᵃʳ⁻¹ uᶠᵃʳ⁻¹."""
    shrink = math.exp(-effort.longest)
    norm = u + t * shrink
    end = t * shrink / norm
    binomial, series = far.lift(1), far.lift(0)
    for k in range(1, effort.terms + 1):
        binomial *= (k - far) * (end / k)
        series += binomial / (near + k)
    log_u = logarithm.log(u, -t)
    log_ratio = -effort.longest - logarithm.log(norm, t * (shrink - 1))
    return far * taylor.exp(near * log_ratio - far * log_u) * (near * series + 1)
