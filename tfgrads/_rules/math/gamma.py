"""The regularized incomplete gamma functions."""

import tensorflow as tf

from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial, Partials, elementwise, minus
from tfgrads._numerics.special.gamma import igamma_derivative


@elementwise("Igamma")
def igamma(a: tf.Tensor, x: tf.Tensor) -> Partials:
    """Any order; right at large shapes, at x = 0 and at infinity. Selections absorb."""
    return _partials(0, a, x)


@elementwise("Igammac")
def igammac(a: tf.Tensor, x: tf.Tensor) -> Partials:
    """Any order; right at large shapes, at x = 0 and at infinity. Selections absorb."""
    return [minus(partial) for partial in _partials(0, a, x)]


@elementwise("IgammaGradA")
def igamma_grad_a(a: tf.Tensor, x: tf.Tensor) -> Partials:
    """Stock has no rule."""
    return _partials(1, a, x)


def _partials(order_in_a: int, a: tf.Tensor, x: tf.Tensor) -> list[Partial]:
    return [
        lambda g: times(igamma_derivative((order_in_a + 1, 0), a, x), g),
        lambda g: times(igamma_derivative((order_in_a, 1), a, x), g),
    ]
