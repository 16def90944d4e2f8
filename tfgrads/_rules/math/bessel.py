"""Bessel functions. Up to sign, each unscaled one of index 1 is the slope of that of index 0."""

import tensorflow as tf

from tfgrads._core.ops import Kinks
from tfgrads._core.rules.absorbing import times
from tfgrads._core.rules.declare import Partial, elementwise
from tfgrads._numerics.special import bessel, bessel_scaled


@elementwise("BesselI0", "BesselI1")
def i(x: tf.Tensor, *, op_type: str) -> Partial:
    """No cancellation near 0 at any order; selections absorb."""
    return lambda g: times(bessel.i0(1, x) if op_type == "BesselI0" else bessel.i0(2, x), g)


@elementwise("BesselJ0", "BesselJ1")
def j(x: tf.Tensor, *, op_type: str) -> Partial:
    """No cancellation near 0 at any order; keeps the phase far out; selections absorb."""
    return lambda g: times(bessel.j0(1, x) if op_type == "BesselJ0" else -bessel.j0(2, x), g)


@elementwise("BesselK0", "BesselK1")
def k(x: tf.Tensor, *, op_type: str) -> Partial:
    """Infinite with the right sign at 0 at any order; NaN below 0; selections absorb."""
    return lambda g: times(bessel.k0(1, x) if op_type == "BesselK0" else -bessel.k0(2, x), g)


@elementwise("BesselY0", "BesselY1")
def y(x: tf.Tensor, *, op_type: str) -> Partial:
    """Keeps the phase far out; NaN below 0; selections absorb."""
    return lambda g: times(bessel.y0(1, x) if op_type == "BesselY0" else -bessel.y0(2, x), g)


@elementwise("BesselI0e", kinks=Kinks.AT_ZERO)
def i0e(x: tf.Tensor) -> Partial:
    """No cancellation near 0 or in the tails at any order; selections absorb."""
    return lambda g: times(bessel_scaled.i0e(1, x), g)


@elementwise("BesselI1e", kinks=Kinks.AT_ZERO)
def i1e(x: tf.Tensor) -> Partial:
    """No cancellation near 0 or in the tails at any order; selections absorb."""
    return lambda g: times(bessel_scaled.i1e(1, x), g)


@elementwise("BesselK0e")
def k0e(x: tf.Tensor) -> Partial:
    """No cancellation in the tail at any order; NaN below 0; selections absorb."""
    return lambda g: times(bessel_scaled.k0e(1, x), g)


@elementwise("BesselK1e")
def k1e(x: tf.Tensor) -> Partial:
    """No cancellation in the tail at any order; NaN below 0; selections absorb."""
    return lambda g: times(bessel_scaled.k1e(1, x), g)
