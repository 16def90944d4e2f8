"""Ops that select among their inputs, or round. Every tie is settled as stock settles it."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import ALL, Kinks, bounds, describe, in_full, monotone, no_pole
from tfgrads._core.rules.absorbing import times_value
from tfgrads._core.rules.declare import Partial, Partials, elementwise
from tfgrads._core.tensors.selection import keep_where, replace_where

_CHOOSING: dict[str, Any] = {"selects": True, "kinks": Kinks.AT_TIES}


@elementwise("Maximum", widened=False, bounds=monotone(np.maximum), counts=ALL, **_CHOOSING)
def maximum(x: tf.Tensor, y: tf.Tensor) -> Partials:
    """Sums over broadcast axes accumulate in float32 for half precision."""
    return _first_where(x >= y)


@elementwise("Minimum", widened=False, bounds=monotone(np.minimum), **_CHOOSING)
def minimum(x: tf.Tensor, y: tf.Tensor) -> Partials:
    """Sums over broadcast axes accumulate in float32 for half precision."""
    return _first_where(x <= y)


@elementwise("ClipByValue", holomorphic=False, widened=False, stacking=in_full, **_CHOOSING)
def clip(t: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> Partials:
    """Stock has no working rule for all three inputs, or for complex values."""
    if not t.dtype.is_complex:
        return _clip_real(t, low, high)

    def by_parts(real: Partial, imaginary: Partial) -> Partial:
        return lambda g: tf.complex(real(tf.math.real(g)), imaginary(tf.math.imag(g)))

    parts = (_clip_real(*map(part, (t, low, high))) for part in (tf.math.real, tf.math.imag))
    return list(map(by_parts, *parts))


@elementwise("Abs", widened=False, bounds=bounds.magnitude, kinks=Kinks.AT_ZERO)
def absolute(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_value(tf.sign(x), g)


@elementwise("NextAfter")
def next_after() -> Partials:
    """The zero slope in the direction absorbs."""
    return (lambda g: g), tf.zeros_like


describe("Ceil", "Floor", "Rint", "Round", elementwise=True, flat=True, bounds=no_pole)
describe("FloorDiv", "TruncateDiv", elementwise=True, flat=True)


def _first_where(first: tf.Tensor) -> Partials:
    return (lambda g: keep_where(first, g)), (lambda g: replace_where(first, g))


def _clip_real(t: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> list[Partial]:
    at_low = tf.minimum(t, high) < low
    at_high = (t > high) & ~at_low
    return [
        lambda g: replace_where(at_low | at_high, g),
        lambda g: keep_where(at_low, g),
        lambda g: keep_where(at_high, g),
    ]
