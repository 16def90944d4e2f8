"""How a truncated normal sample moves with its four parameters, in float64.

Everything is measured from the standardized sample t, where the density counts as 1. Each side
of t, of width w, then has the moments Gₖ(t, w) = ∫₀ʷ dᵏ exp(−td − d²/2) dd, with −t for the left.
No distribution functions are subtracted, so neither far tails nor narrow intervals cancel.

The slopes hold the quantile fixed (Figurnov, Mohamed and Mnih, 2018), and the moments come from
Gauss–Legendre quadrature. Through order 2 the relative error is below 1e-10.
"""

import functools

import numpy as np
import tensorflow as tf

from tfgrads._core.primitives.attach import Tensors, attach
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials
from tfgrads._core.tensors.selection import replace_where
from tfgrads._numerics.kernels import specialized
from tfgrads._numerics.series.legendre import nodes_and_weights
from tfgrads._numerics.series.univariate import capped, times_power

# A bound this many standard deviations from the sample may as well be infinite.
_OUT_OF_REACH = 100.0
# A sample this many standard deviations from the mean sits on its bound.
_FARTHEST = 1e100


def slopes(
    x: tf.Tensor, mean: tf.Tensor, stddev: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> Partials:
    """The partials of the sample x in each parameter."""
    t = capped((x - mean) / stddev, _FARTHEST)
    below, above = _width(x - low, stddev), _width(high - x, stddev)
    left, right = _moments(3, -t, below), _moments(3, t, above)
    mass = left[0] + right[0]
    quantile, complement = left[0] / mass, right[0] / mass
    in_mean = quantile * right[1] + complement * left[1]
    return (
        lambda g: times(in_mean, g),
        lambda g: times(2 * t * in_mean + quantile * right[2] - complement * left[2], g),
        lambda g: times(complement * _density(-t, below), g),
        lambda g: times(quantile * _density(t, above), g),
    )


def _width(gap: tf.Tensor, stddev: tf.Tensor) -> tf.Tensor:
    is_far = gap > _OUT_OF_REACH * stddev
    return replace_where(is_far, replace_where(is_far, gap) / stddev, _OUT_OF_REACH)


def _density(t: tf.Tensor, d: tf.Tensor) -> tf.Tensor:
    """φ(t + d) / φ(t)."""
    return tf.exp(d * (d * -0.5 - t))


def _moments(count: int, t: tf.Tensor, width: tf.Tensor) -> list[tf.Tensor]:
    """Gₖ for each k below `count`."""

    def jacobian(t: tf.Tensor, width: tf.Tensor) -> list[Tensors]:
        edge = _density(t, width)
        in_t = [-moment for moment in _moments(count + 1, t, width)[1:]]
        return [in_t, [times_power(edge, width, k) for k in range(count)]]

    def pullback(inputs: Tensors, upstream: Tensors) -> Tensors:
        return [_inner(column, upstream) for column in jacobian(*inputs)]

    def pushforward(inputs: Tensors, tangents: Tensors) -> Tensors:
        return [_inner(row, tangents) for row in zip(*jacobian(*inputs), strict=True)]

    return attach(functools.partial(_moments_kernel, count), [t, width], pullback, pushforward)


def _inner(slopes: Tensors, factors: Tensors) -> tf.Tensor:
    return tf.add_n([times(slope, g) for slope, g in zip(slopes, factors, strict=True)])


@specialized
def _moments_kernel(count: int, t: tf.Tensor, width: tf.Tensor) -> Tensors:
    # Integrate until the density has fallen by this exponent from its peak.
    drop = 34.0 + 3 * count
    past_peak = tf.maximum(t, 0)
    reach = past_peak - t + 2 * drop / (past_peak + tf.sqrt(past_peak**2 + 2 * drop))
    length = tf.where(width > reach, tf.stop_gradient(reach), width)
    nodes, weights = nodes_and_weights(26 + 2 * count)
    powers = nodes ** np.arange(count)[:, None]
    moments = tf.unstack(tf.matmul(weights * powers, _density(t, length * nodes[:, None])))
    return [times_power(moment, length, k + 1) for k, moment in enumerate(moments)]
