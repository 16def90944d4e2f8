"""Exponentials, logarithms and error functions."""

import math

import tensorflow as tf

from tfgrads._core.rules.absorbing import times_saturating
from tfgrads._core.rules.declare import Partial, elementwise

_ERF_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)


@elementwise("Exp", widened=False)
def exp(out: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(out, g)


@elementwise("Expm1")
def expm1(x: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(tf.exp(x), g)


@elementwise("Log")
def log(x: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(tf.math.reciprocal(x), g)


@elementwise("Log1p")
def log1p(x: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(tf.math.reciprocal(x + 1), g)


@elementwise("Erf")
def erf(x: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(tf.exp(-tf.square(x)) * _ERF_SLOPE_AT_ZERO, g)


@elementwise("Erfc")
def erfc(x: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(tf.exp(-tf.square(x)) * -_ERF_SLOPE_AT_ZERO, g)


@elementwise("Erfinv")
def erfinv(out: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(tf.exp(tf.square(out)) / _ERF_SLOPE_AT_ZERO, g)


@elementwise("Ndtri")
def ndtri(out: tf.Tensor) -> Partial:
    """Zeros absorb."""
    return lambda g: times_saturating(tf.exp(tf.square(out) / 2) * math.sqrt(2 * math.pi), g)
