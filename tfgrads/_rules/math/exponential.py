"""Exponentials, logarithms and error functions."""

import math

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import monotone, within
from tfgrads._core.rules.absorbing import times_exponential, times_saturating, times_steep
from tfgrads._core.rules.declare import Partial, elementwise

_ERF_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)


@elementwise("Exp", widened=False, bounds=monotone(np.exp), overflows=True, saturates=True)
def exp(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_exponential(out, g)


@elementwise("Expm1", bounds=monotone(np.expm1), overflows=True, saturates=True)
def expm1(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_exponential(tf.exp(x), g)


@elementwise("Log", bounds=monotone(np.log, above=0))
def log(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_steep(tf.math.reciprocal(x), g)


@elementwise("Log1p", bounds=monotone(np.log1p, above=-1))
def log1p(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_steep(tf.math.reciprocal(x + 1), g)


@elementwise("Erf", bounds=within(-1, 1), saturates=True)
def erf(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_saturating(tf.exp(-tf.square(x)) * _ERF_SLOPE_AT_ZERO, g)


@elementwise("Erfc", bounds=within(0, 2), saturates=True)
def erfc(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_saturating(tf.exp(-tf.square(x)) * -_ERF_SLOPE_AT_ZERO, g)


@elementwise("Erfinv")
def erfinv(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_steep(tf.exp(tf.square(out)) / _ERF_SLOPE_AT_ZERO, g)


@elementwise("Ndtri")
def ndtri(out: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_steep(tf.exp(tf.square(out) / 2) * math.sqrt(2 * math.pi), g)
