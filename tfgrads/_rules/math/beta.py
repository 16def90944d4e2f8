"""The regularized incomplete beta function."""

import tensorflow as tf

from tfgrads._core.absorbing import times
from tfgrads._core.declare import Partials, elementwise
from tfgrads._numerics.beta import betainc_derivative


@elementwise("Betainc")
def betainc(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor) -> Partials:
    """Adds the gradients in a and b; right at large parameters and at x = 0 and 1; zeros absorb."""
    return (
        lambda g: times(betainc_derivative((1, 0, 0), a, b, x), g),
        lambda g: times(betainc_derivative((0, 1, 0), a, b, x), g),
        lambda g: times(betainc_derivative((0, 0, 1), a, b, x), g),
    )
