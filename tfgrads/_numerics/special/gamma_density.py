"""Every derivative of the gamma density f = xᵃ⁻¹ e⁻ˣ / Γ(a), in float64.

∂ⁿf/∂xⁿ = f · pₙ / xⁿ, where pₙ = Σₖ C(n, k) (a − 1)…(a − k) (−x)ⁿ⁻ᵏ is a Charlier polynomial.

Its sum and its recurrence are DLMF 18.20.8 and §18.22(i). For shapes from 1e-3 to 1e6, the relative
error is below 1e-11 through second derivatives of P, and 1e-9 for the third.
"""

import math

import tensorflow as tf

from tfgrads._core.tensors.selection import replace_where
from tfgrads._numerics.series import taylor
from tfgrads._numerics.series.taylor import Orders, Taylor
from tfgrads._numerics.special.gamma_weight import GammaWeight, confined


def density_derivative(orders: Orders, a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The derivative of these orders in a > 0 and in a finite x ≥ 0."""
    m, n = orders
    at_zero = tf.equal(x, 0)
    x = replace_where(at_zero, x, 1)
    [shape] = taylor.variables((m,), a)
    # At a whole a ≤ n the last terms of pₙ vanish. Their powers of 1/x must not overflow.
    last = tf.zeros_like(a) + n
    if m == 0:
        last = tf.where(tf.equal(a, tf.floor(a)) & (a <= n), a - 1, last)
    polynomial = taylor.where(a > n + 1, _by_recurrence(n, shape, x), _by_terms(n, last, shape, x))
    weight = GammaWeight(shape, shape.lift(x))
    inside = weight.times(shape * polynomial, -(last + 1) * tf.math.log(x)).derivative()
    return tf.where(at_zero, _limit_at_zero(m, n, a), inside)


def _by_recurrence(n: int, a: Taylor, x: tf.Tensor) -> Taylor:
    """pₙ without cancellation near the mode of a large shape."""
    before, current = a.lift(0), a.lift(tf.ones_like(x))
    for k in range(n):
        before, current = current, (a - x - (k + 1)) * current - before * x * k
    return current


def _by_terms(n: int, last: tf.Tensor, a: Taylor, x: tf.Tensor) -> Taylor:
    """The terms of pₙ up to k = `last`, over xⁿ⁻ˡᵃˢᵗ, without cancellation near x = 0."""
    a = confined(a, a.value <= n + 1, 1)
    total, falling = a.lift(tf.zeros_like(x) + (-1) ** n), a.lift(1)
    for k in range(1, n + 1):
        falling *= a - k
        term = falling * (math.comb(n, k) * (-1) ** (n - k))
        total = taylor.where(k <= last, total * x + term, total)
    return total


def _limit_at_zero(m: int, n: int, a: tf.Tensor) -> tf.Tensor:
    """The limit of the leading term, ∂ᵐ/∂aᵐ of (a − 1)…(a − n) xᵃ⁻¹⁻ⁿ / Γ(a)."""
    limit = tf.zeros_like(a)
    for k in range(n + 1):
        infinite = (-1) ** (m + n - k) * math.inf
        at_whole = infinite if m else (-1) ** (n - k) * math.comb(n, k)
        limit = replace_where((a > k) & (a < k + 1), limit, infinite)
        limit = replace_where(tf.equal(a, k + 1), limit, at_whole)
    return limit
