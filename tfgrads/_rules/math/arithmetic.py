"""Sums, products, quotients, remainders and powers."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops import aligned, bounds
from tfgrads._core.ops.bounds import hull, monotone, no_pole
from tfgrads._core.ops.records import ALL, FIRST, Kinks, describe
from tfgrads._core.ops.stack import Stack
from tfgrads._core.ops.stacking import stacks
from tfgrads._core.ops.steps import Step
from tfgrads._core.rules import absorbing, masks
from tfgrads._core.rules.absorbing import (
    known_now,
    over,
    squaring,
    times,
    times_as_kernel,
    times_guard,
    times_mask,
    times_ratio,
    times_root,
    times_steep,
    times_value,
)
from tfgrads._core.rules.declare import Partial, Partials, elementwise, minus, shared
from tfgrads._core.rules.flow import LOGGED, ROOTED, SATURATED, aside, nan_where
from tfgrads._core.rules.masks import masked_product
from tfgrads._core.rules.passes import is_mask, is_transposing
from tfgrads._core.rules.provenance import known
from tfgrads._core.tensors.predicates import is_finite
from tfgrads._core.tensors.selection import keep_where, replace_where

_ops = tf.raw_ops  # Eagerly, Python's operators take twice as long.
Wanted = Callable[[int], bool]
Product = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
# The kernels of roots' and reciprocals' gradients conjugate their first input.
_FUSED: dict[str, Any] = {"fused": 1, "holomorphic": False}
_conj = tf.math.conj
_GUARDED: dict[str, Any] = {"guards": True, "kinks": Kinks.AT_ZERO}


@elementwise(
    "Add", "AddV2", holomorphic=False, widened=False, sparse=True, linear=ALL, bounds=bounds.added
)
def add() -> Partials:
    """Sums over broadcast axes accumulate in float32 for half precision."""
    return (lambda g: g), (lambda g: g)


@elementwise(
    "Sub", holomorphic=False, widened=False, sparse=True, linear=ALL, bounds=bounds.difference
)
def subtract(x: tf.Tensor, y: tf.Tensor, *, wanted: Wanted) -> Partials:
    """Sums over broadcast axes accumulate in float32 for half precision."""
    in_x = lambda g: absorbing.shifted(x, g) if is_mask(y, x, wanted(1)) else g
    return in_x, minus(lambda g: g)


@elementwise("Mul", widened=False, factors=(0, 1), bounds=bounds.product, counts=ALL)
def multiply(x: tf.Tensor, y: tf.Tensor, *, wanted: Wanted) -> Partials:
    """Selections absorb, and a factor that is not differentiated is one."""
    in_x = lambda g: _product_by(y, x, wanted(1))(y, squaring(g, 2) if x is y else g)
    return in_x, lambda g: _product_by(x, y, wanted(0))(x, g)


@elementwise("MulNoNan", widened=False, factors=(0, 1), bounds=bounds.product)
def multiply_no_nan(
    x: tf.Tensor, y: tf.Tensor, out: tf.Tensor | None, *, wanted: Wanted
) -> Partials:
    """Conjugates complex values; a zero y is a selection."""
    # These mask under every setting: at the next order, g meets the NaN data that the op itself had
    # dropped.
    in_x = lambda g: times_mask(y, g, always=True, moves=wanted(1))
    return in_x, lambda g: absorbing.times_unmasked(x, g, out)


@elementwise("Div", "RealDiv", factors=(0,), bounds=bounds.quotient, saturates=True)
def divide(x: tf.Tensor, y: tf.Tensor, *, wanted: Wanted) -> Partials:
    """Selections absorb; no overflow in forward mode for a tiny divisor."""
    in_x = shared(lambda g: over(g, y))

    def in_y(g: tf.Tensor) -> tf.Tensor:
        if not known_now(x).is_ordinary and is_mask(x, y, wanted(0)):
            return over(times_mask(x, in_x(g)), y)
        return times_value(_ops.RealDiv(x=x, y=y), in_x(g))  # `in_x` has met any pole.

    return in_x, minus(lambda g: absorbing.bounded(in_y(g)))


@elementwise(
    "DivNoNan",
    bounds=lambda x, y: bounds.quotient(x, y) or no_pole(),
    factors=(0,),
    saturates=True,
    **_GUARDED,
)
def divide_no_nan(x: tf.Tensor, y: tf.Tensor, *, wanted: Wanted) -> Partials:
    """A zero y is a selection; no overflow in forward mode for a tiny divisor."""
    if y.dtype.is_complex:  # The kernel squares a complex y.
        return _divide_except(tf.equal(y, 0), x, y)
    in_x = shared(lambda g: absorbing.over_unless_zero(g, y))

    def in_y(g: tf.Tensor) -> tf.Tensor:
        ratio = _ops.DivNoNan(x=x, y=y)
        if known_now(x).is_ordinary or not is_mask(x, y, wanted(0)):
            return times_value(ratio, in_x(g))
        return times_ratio(ratio, y, in_x(g))

    return in_x, minus(lambda g: absorbing.bounded(in_y(g)))


@elementwise("Xdivy", saturates=True, **_GUARDED)
def xdivy(x: tf.Tensor, y: tf.Tensor) -> Partials:
    """The slope in x is 1/y at x = 0 too; conjugates; never squares y."""
    return _divide_except(_is_undefined_quotient(x, y), x, y)


@elementwise("Xlogy", "Xlog1py", root=True, **_GUARDED)
def xlogy(x: tf.Tensor, y: tf.Tensor, *, op_type: str) -> Partials:
    """Right at x = 0 at every order; conjugates; a zero x is a selection."""
    is_shifted = op_type == "Xlog1py"
    in_x = lambda g: times_root((tf.math.log1p if is_shifted else tf.math.log)(y), g, _root_at(x))
    return in_x, lambda g: absorbing.logged(_times_quotient(x, 1 + y if is_shifted else y, g))


@elementwise("FloorMod", kinks=Kinks.UNKNOWN)
def floor_mod(x: tf.Tensor, y: tf.Tensor) -> Partials:
    """Uses the quotient that the remainder used, where x / y rounds to an integer."""
    return _remainder_partials(x, y, tf.math.floormod(x, y))


@elementwise("Mod", "TruncateMod", kinks=Kinks.UNKNOWN)
def truncate_mod(x: tf.Tensor, y: tf.Tensor, out: tf.Tensor) -> Partials:
    """Stock has no rule."""
    return _remainder_partials(x, y, out)


@elementwise("Pow", bounds=bounds.power, root=True, kinks=Kinks.AT_ZERO)
def power(x: tf.Tensor, y: tf.Tensor, out: tf.Tensor, *, wanted: Wanted) -> Partials:
    """Integer powers are right at 0 at every order; selections absorb."""

    # 0⁰ has no slope if both parts move. Stock says so in the base, which would spoil a tangent, or
    # a higher derivative in the base alone.
    is_loud_in_exponent = is_transposing() or masks.is_mask(y)

    def jump() -> tf.Tensor:
        with aside():
            return keep_where(tf.equal(x, 0) & tf.equal(y, 0), tf.constant(-math.inf, x.dtype))

    def in_base(g: tf.Tensor) -> tf.Tensor:
        base = x
        # x⁰ is constant even where 1/x is not finite.
        if not (y.shape.rank == 0 and known(y).is_ordinary):
            base = replace_where(_is_undefined_quotient(y, x), x, 1)
        masks.mark([lowered := y - 1])
        slope, least = masked_product(y, tf.pow(base, lowered)), known_now(y).low
        if least >= 1:
            is_square = y.shape.rank == 0 and least == known_now(y).high == 2
            return times_value(slope, squaring(g) if is_square else g)
        if least > 0:
            return times_root(slope, g, root=out)
        if is_loud_in_exponent or is_mask(y, x, wanted(1)):
            return times_root(slope, g, out)
        return times_root(slope, g, out) + times_steep(jump(), g)  # A pole, and no kink.

    def in_exponent(g: tf.Tensor) -> tf.Tensor:
        no_logarithm = tf.equal(x, 0) if x.dtype.is_complex else x <= 0
        logarithm = tf.math.log(replace_where(no_logarithm, x, 1))
        # 0 · out keeps the NaN of a negative base with a fractional exponent.
        slope = tf.where(tf.not_equal(out, out), out, masked_product(logarithm, out))
        return times(slope + jump() if is_loud_in_exponent else slope, g)

    return in_base, in_exponent


@elementwise("Square", widened=False, bounds=bounds.square)
def square(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: _ops.Mul(x=times_value(x, squaring(g)), y=2)


@elementwise(
    "SquaredDifference",
    holomorphic=False,
    widened=False,
    bounds=lambda x, y: bounds.square(bounds.difference(x, y)),
)
def squared_difference(x: tf.Tensor, y: tf.Tensor) -> Partials:
    """Differentiates |x − y|², which the op computes for complex values; selections absorb."""

    @shared
    def in_x(g: tf.Tensor) -> tf.Tensor:
        if g.dtype.is_complex:
            g = tf.cast(tf.math.real(g), g.dtype)
        return _ops.Mul(x=times_value(_ops.Sub(x=x, y=y), g), y=2)

    return in_x, minus(in_x)


@elementwise("Reciprocal", "Inv", bounds=lambda x: bounds.quotient((1, 1), x), saturates=True)
def reciprocal(out: tf.Tensor) -> Partial:
    """Conjugates under XLA too; selections absorb."""
    return lambda g: times_as_kernel(_ops.ReciprocalGrad, out, g, lambda: [out, -out], SATURATED)


@elementwise("Sqrt", bounds=monotone(np.sqrt), root=True)
def sqrt(out: tf.Tensor) -> Partial:
    """Conjugates under XLA too; selections absorb."""
    factors = lambda: [_root_slope(out)]
    return lambda g: times_as_kernel(_ops.SqrtGrad, out, g, factors, LOGGED | ROOTED)


@elementwise("Rsqrt", bounds=monotone(lambda x: x**-0.5, above=0))
def rsqrt(out: tf.Tensor) -> Partial:
    """Conjugates under XLA too; selections absorb."""
    factors = lambda: [_ops.Mul(x=out, y=-0.5), _ops.Square(x=out)]
    return lambda g: times_as_kernel(_ops.RsqrtGrad, out, g, factors, LOGGED)


@elementwise("SqrtGrad", bounds=lambda y, g: bounds.quotient(g, bounds.added(y, y)), **_FUSED)
def sqrt_gradient(y: tf.Tensor, out: tf.Tensor) -> Partials:
    """Selections absorb."""
    in_y = lambda g: over(times_guard(out, _conj(g)), _conj(y))
    return minus(in_y), lambda g: times_steep(_root_slope(y), g)


@elementwise("RsqrtGrad", bounds=no_pole, **_FUSED)
def rsqrt_gradient(y: tf.Tensor, upstream: tf.Tensor) -> Partials:
    """Selections absorb."""
    square = _ops.Square(x=y)
    in_y = lambda g: times_steep(_conj(square) * -1.5, times_guard(upstream, _conj(g)))
    return in_y, lambda g: times_steep(square, times_steep(y * -0.5, g))


@elementwise("ReciprocalGrad", "InvGrad", bounds=no_pole, **_FUSED)
def reciprocal_gradient(y: tf.Tensor, upstream: tf.Tensor) -> Partials:
    """Selections absorb."""
    in_y = lambda g: times_steep(_conj(y) * -2, times_guard(upstream, _conj(g)))
    return in_y, lambda g: times_steep(-y, times_steep(y, g))


describe("Neg", elementwise=True, linear=FIRST, bounds=monotone(np.negative))
describe("Cast", elementwise=True, linear=FIRST, bounds=hull, counts=FIRST)


@stacks("AddN", linear=ALL, uses_all=True, bounds=bounds.added, reads=aligned)
def add_n(step: Step, *operands: Any) -> tf.Tensor:
    terms = [x.compact if isinstance(x, Stack) else x for x in operands]
    if all(isinstance(x, Stack) and x.is_full for x in operands):
        return tf.add_n(terms)
    return functools.reduce(tf.add, terms)


def _divide_except(flat: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> Partials:
    """The partials of a function that is 0 where `flat` holds, and x / y elsewhere."""
    y = replace_where(flat, y, 1)
    in_x = shared(lambda g: over(absorbing.dropping(flat, g), y))
    in_y = lambda g: times_ratio(replace_where(flat, x) / y, y, in_x(g))
    return in_x, minus(lambda g: absorbing.bounded(in_y(g)))


def _remainder_partials(x: tf.Tensor, y: tf.Tensor, remainder: tf.Tensor) -> Partials:
    # floor(x / y) can be one more than the exact quotient, which the remainder is taken from.
    return (lambda g: g), (lambda g: times(tf.stop_gradient(tf.round(remainder / y - x / y)), g))


def _root_slope(root: tf.Tensor) -> tf.Tensor:
    with _internals.unchecked():  # It is infinite at 0, which stock's kernel hides.
        return _ops.RealDiv(x=tf.constant(0.5, root.dtype), y=root)


def _root_at(x: tf.Tensor) -> tf.Tensor:
    """Finite where x log y is, given that log y is not."""
    with aside():
        return nan_where(tf.not_equal(x, 0), x.dtype)


def _product_by(factor: tf.Tensor, other: tf.Tensor, is_wanted: bool) -> Product:
    """How a gradient is multiplied by one factor of a product."""
    if is_mask(factor, other, is_wanted):
        return times_mask
    return times if is_transposing() else times_value


def _times_quotient(x: tf.Tensor, y: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
    """g times `tf.math.xdivy`, in ops whose stock gradients are right at x = 0."""
    undefined = _is_undefined_quotient(x, y)
    y = replace_where(undefined, y, 1)
    return times_ratio(replace_where(undefined, x) / y, y, g)


def _is_undefined_quotient(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.equal(x, 0) & (tf.equal(y, 0) | ~is_finite(y))
