"""The Hurwitz zeta function."""

import tensorflow as tf

from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partials, elementwise
from tfgrads._numerics.special.zeta import zeta_derivative


@elementwise("Zeta")
def zeta(s: tf.Tensor, q: tf.Tensor) -> Partials:
    """Adds the gradient in the exponent; NaN outside the domain; selections absorb."""
    return (
        lambda g: times(zeta_derivative((1, 0), s, q), g),
        lambda g: times(zeta_derivative((0, 1), s, q), g),
    )
