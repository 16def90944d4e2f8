"""The Jacobian of a running product, for any zeros, infinities and range, and without a loop.

For i ≤ j, entry (j, i) is the product of x up to j without element i. Split x into a regular part
(finite and not 0) and the rest. An element of the regular part can be divided out. Of the rest
only three can matter, so the elements fall into four classes, each of which leaves out one:

    0. nothing: regular elements, and later zeros and infinities, whose entries stay 0 or infinite
    1. the first zero
    2. the second zero, whose entries are 0 but have a derivative
    3. the first infinity or NaN

Within a class the entry is a factor in j times a factor in i, so a running sum applies it.
Exponents are kept apart from mantissas and scaling is exact, so the error is length · eps of the
sum of the terms' sizes. Tensors are double, with the shape [outer, length, inner].
"""

import math

import numpy as np
import tensorflow as tf

from tfgrads._core.rules.masks import masked_product
from tfgrads._core.tensors.predicates import is_finite
from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.reductions.chains import Chain

# Products are summed in windows of this many bits. Those that bear on a float32 result fit in one.
# A float64 result takes three, since a product of 2 ** ±2000 may be divided by 2 ** ±1000.
_WINDOW = 1400
_WIDEST_EXPONENT = 1022
_POWERS_OF_TWO = np.ldexp(1.0, np.arange(-_WIDEST_EXPONENT, _WIDEST_EXPONENT + 1))


def wide_jacobian_times(
    x: tf.Tensor, v: tf.Tensor, chain: Chain, transposed: bool, windows: int
) -> tf.Tensor:
    """J v or Jᵀ v. `windows` is 1 or 3."""
    reverse = chain.step < 0
    regular, is_member, irregular_products = _classes(x, reverse)
    bits = tf.cumsum(tf.math.log(tf.abs(regular)), 1, reverse=reverse) * (1 / math.log(2))
    exponents = tf.cast(bits, tf.int32)
    steps = exponents - chain.previous(exponents)
    mantissas = _scaled(regular, -steps)
    products = tf.math.cumprod(mantissas, 1, reverse=reverse)  # Times 2 ** exponents.
    if not transposed:
        sums = tf.cumsum(keep_where(is_member, v / regular), -2, reverse=reverse)
        total = tf.reduce_sum(masked_product(irregular_products, sums), 0)
        return _scaled(total * products, exponents)
    side = windows // 2
    centres = np.arange(-side, side + 1, dtype=np.int32).reshape(-1, 1, 1, 1, 1) * _WINDOW
    offsets = exponents - centres
    own = tf.clip_by_value((exponents + _WINDOW // 2) // _WINDOW, -side, side) * _WINDOW
    in_window = keep_where(tf.equal(own, centres), _scaled(products, offsets))
    weights = masked_product(irregular_products, in_window)
    sums = tf.cumsum(masked_product(weights, v), -2, reverse=not reverse)
    picked = tf.reduce_sum(keep_where(is_member, sums), 1, keepdims=True)
    # An empty window selects: `tf.vectorized_map` differentiates these ops, and its scale is huge.
    return tf.reduce_sum(_scaled(tf.math.xdivy(picked, mantissas), centres - steps), [0, 1])


def _classes(x: tf.Tensor, reverse: bool) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The regular part; and for each class its members, and the running product of the rest."""
    is_zero, is_wild = tf.equal(x, 0), ~is_finite(x)
    zeros, wilds = (tf.cumsum(tf.cast(m, tf.int32), 1, reverse=reverse) for m in (is_zero, is_wild))
    label = keep_where(is_zero & (zeros <= 2), zeros)
    label += keep_where(is_wild & (wilds <= 1), 3 * wilds)
    each = lambda *labels: tf.equal(label, np.array(labels, np.int32).reshape(-1, 1, 1, 1))
    is_kept = ~each(-1, 1, 2, 3)
    running = lambda mask, x: tf.math.cumprod(keep_where(mask & is_kept, x, 1), -2, reverse=reverse)
    rest = masked_product(running(is_zero, x), running(is_wild, tf.cast(tf.abs(x), x.dtype)))
    regular = replace_where(is_zero | is_wild, x, 1)
    return replace_where(is_wild & (tf.math.real(x) < 0), regular, -1), each(0, 1, 2, 3), rest


def _scaled(x: tf.Tensor, exponent: tf.Tensor) -> tf.Tensor:
    """x · 2 ** exponent, exactly, for a double x and an int32 exponent that is clipped to ±2044."""
    exponent = tf.maximum(tf.minimum(exponent, 2 * _WIDEST_EXPONENT), -2 * _WIDEST_EXPONENT)
    powers, half = tf.constant(_POWERS_OF_TWO, x.dtype), exponent // 2
    first, second = (tf.gather(powers, n + _WIDEST_EXPONENT) for n in (half, exponent - half))
    # Grappler would multiply two constant factors of a Mul first, and overflow.
    return tf.raw_ops.MulNoNan(x=second, y=tf.raw_ops.MulNoNan(x=first, y=x))
