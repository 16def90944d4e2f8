"""The logarithm of the gamma function, and its derivatives."""

import tensorflow as tf

from tfgrads._core.ops import FIRST
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial, Partials, elementwise
from tfgrads._numerics.special import polygamma as psi


@elementwise("Lgamma")
def lgamma(x: tf.Tensor) -> Partial:
    """Higher orders are right at negative x; selections absorb."""
    return lambda g: times(psi.digamma(x), g)


@elementwise("Digamma")
def digamma(x: tf.Tensor) -> Partial:
    """Right, and prompt, at negative x; selections absorb."""
    return psi.digamma_partial(x)


@elementwise("Polygamma", whole=FIRST)
def polygamma(n: tf.Tensor, x: tf.Tensor) -> Partials:
    """Right, and prompt, at negative x; no early overflow at high orders; selections absorb."""
    return None, lambda g: times(psi.polygamma_slope(n, x), g)
