"""The filters of ScaleAndTranslate, each with its radius. A filter gives its value and slope."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfgrads._core.tensors.selection import keep_where, replace_where
from tfgrads._numerics.series.taylor import polynomial

Filter = Callable[[tf.Tensor], Sequence[tf.Tensor]]
# The series of sin(z) / z, whose first omitted term is near 10⁻¹⁷ where it is used.
_SINC = [(-1) ** (k // 2) * (1 - k % 2) / math.factorial(k + 1) for k in range(10, -1, -1)]
_SINC_RADIUS = 0.25


def _polynomial(coefficients: Sequence[float], x: tf.Tensor) -> list[tf.Tensor]:
    """The value and the slope, for coefficients from the highest power down."""
    terms = coefficients, np.polyder(coefficients)
    return [tf.zeros_like(x) + polynomial(reversed(c), x) for c in terms]


def _piecewise(*pieces: list[float]) -> Filter:
    """Polynomials in |x| on [0, 1), [1, 2) and so on. Every knot takes its slope from the right."""

    def weight(x: tf.Tensor) -> Sequence[tf.Tensor]:
        sign, both = 1 - 2 * tf.cast(x < 0, x.dtype), tf.zeros([], x.dtype)
        for end, coefficients in reversed(list(enumerate(pieces, 1))):
            both = tf.where((x >= -end) & (x < end), _polynomial(coefficients, sign * x), both)
        return both[0], sign * both[1]

    return weight


def _lanczos(radius: int) -> Filter:
    def weight(x: tf.Tensor) -> Sequence[tf.Tensor]:
        angle = tf.cast(x, tf.float64) * math.pi  # The slopes of sin(z) / z cancel near 0.
        (lobe, lobe_slope), (window, window_slope) = _sinc(angle), _sinc(angle / radius)
        both = [lobe * window, (lobe_slope * window + lobe * window_slope / radius) * math.pi]
        return [keep_where((x >= -radius) & (x < radius), tf.cast(y, x.dtype)) for y in both]

    return weight


def _sinc(z: tf.Tensor) -> Sequence[tf.Tensor]:
    is_small = tf.abs(z) < _SINC_RADIUS
    large = replace_where(is_small, z, 1)
    value = tf.sin(large) / large
    closed = [value, (tf.cos(large) - value) / large]
    return tf.unstack(tf.where(is_small, _polynomial(_SINC, keep_where(is_small, z)), closed), 2)


def _gaussian(x: tf.Tensor) -> Sequence[tf.Tensor]:
    value = keep_where(tf.abs(x) < 1.5, tf.exp(-2 * x * x))
    return value, -4 * x * value


def _box(x: tf.Tensor) -> Sequence[tf.Tensor]:
    edges = tf.cast(tf.abs(x) < 0.5, x.dtype) + tf.cast(tf.abs(x) <= 0.5, x.dtype)
    return edges / 2, tf.zeros_like(x)


FILTERS: dict[str, tuple[float, Filter]] = {
    **{f"lanczos{radius}": (radius, _lanczos(radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, _gaussian),
    "box": (1, _box),
    "triangle": (1, _piecewise([-1, 1])),
    # Keys, IEEE Trans. ASSP 29 (1981); Mitchell and Netravali, SIGGRAPH 1988, with B = C = 1/3.
    "keyscubic": (2, _piecewise([1.5, -2.5, 0, 1], [-0.5, 2.5, -4, 2])),
    "mitchellcubic": (2, _piecewise([7 / 6, -2, 0, 8 / 9], [-7 / 18, 2, -10 / 3, 16 / 9])),
}
