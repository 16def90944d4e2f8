"""Dawson's, Spence's, Fresnel's and the exponential integral."""

import tensorflow as tf

from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial, elementwise
from tfgrads._numerics.special import integrals


@elementwise("Dawsn")
def dawsn(x: tf.Tensor) -> Partial:
    """No cancellation in the tails at any order; selections absorb."""
    return lambda g: times(integrals.dawsn(1, x), g)


@elementwise("Spence")
def spence(x: tf.Tensor) -> Partial:
    """No cancellation at or near 1 at any order; selections absorb."""
    return lambda g: times(integrals.spence(1, x), g)


@elementwise("Expint")
def expint(x: tf.Tensor) -> Partial:
    """No early overflow; NaN below 0, like the value; selections absorb."""
    return lambda g: times(integrals.expint(1, x), g)


@elementwise("FresnelCos")
def fresnel_cos(x: tf.Tensor) -> Partial:
    """Keeps the phase for any x; selections absorb."""
    return lambda g: times(integrals.fresnel_cos(1, x), g)


@elementwise("FresnelSin")
def fresnel_sin(x: tf.Tensor) -> Partial:
    """Keeps the phase for any x; selections absorb."""
    return lambda g: times(integrals.fresnel_sin(1, x), g)
