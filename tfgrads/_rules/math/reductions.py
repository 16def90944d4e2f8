"""Reductions over axes."""

import numpy as np
import tensorflow as tf

from tfgrads._core.ops import FIRST, Stack, Step, along_axes, describe, over_axes, sums
from tfgrads._core.rules.absorbing import times, times_mask, times_value, without_kinks
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors.dimensions import dimensions, reshape, stretched
from tfgrads._core.tensors.placement import computed_once, is_compiling
from tfgrads._core.tensors.precision import narrow, widen
from tfgrads._numerics.reductions.groups import Axes
from tfgrads._numerics.reductions.norms import norm_gradient
from tfgrads._numerics.reductions.products import product_of_others

_ops = tf.raw_ops


@formula("Sum", linear=FIRST, uses_all=True, bounds=sums, stacking=along_axes(1), reads=over_axes)
def total(x: tf.Tensor, axes: tf.Tensor, *, keep_dims: bool) -> Partial:
    """Runs for any pattern of axes at any rank."""
    return Axes(x, axes, keep_dims).fill


@formula("Mean", linear=FIRST, uses_all=True, bounds=sums, stacking=along_axes(1), reads=over_axes)
def mean(x: tf.Tensor, axes: tf.Tensor, *, keep_dims: bool) -> Partial:
    """Divides in float32 for half precision, where a count overflows or rounds; any rank."""
    groups = Axes(x, axes, keep_dims)

    def in_x(g: tf.Tensor) -> tf.Tensor:
        wide = widen(g)
        return narrow(groups.fill(_ops.RealDiv(x=wide, y=groups.size(wide.dtype))), g.dtype)

    return in_x


@formula("Max", "Min", selects=True, stacking=along_axes(1), reads=over_axes)
def extreme(
    x: tf.Tensor, axes: tf.Tensor, *, out: tf.Tensor, keep_dims: bool, op_type: str
) -> Partial:
    """Ties are counted in float32; selections absorb, even a row with NaN."""
    groups, x = Axes(x, axes, keep_dims), computed_once(x)
    if is_compiling():  # The op may have seen a differently rounded x.
        out = groups.max(x) if op_type == "Max" else -groups.max(-x)
    is_chosen = _ops.Equal(x=x, y=groups.spread(out))

    def in_x(g: tf.Tensor) -> tf.Tensor:
        wide = widen(g)
        chosen = _ops.Cast(x=is_chosen, DstT=wide.dtype)
        # Nothing equals a result of NaN, so the slopes of its whole row are 0/0.
        slope = _ops.RealDiv(x=chosen, y=groups.spread(groups.sum(chosen)))
        return narrow(times_mask(slope, groups.spread(wide)), g.dtype)

    return in_x


@formula(
    "Prod",
    holomorphic=True,
    widened=True,
    uses_all=True,
    bounds=lambda x: (1, np.inf) if x[0] >= 1 else None,
    counts=FIRST,
    stacking=along_axes(1),
    reads=over_axes,
)
def product(x: tf.Tensor, axes: tf.Tensor, *, keep_dims: bool) -> Partial:
    """Right at zeros at every order, and where a partial product underflows; selections absorb."""
    groups = Axes.local(x, axes, keep_dims)
    return lambda g: times(product_of_others(x, groups), groups.spread(g))


@formula("EuclideanNorm", uses_all=True, stacking=along_axes(1), reads=over_axes)
def euclidean_norm(x: tf.Tensor, axes: tf.Tensor, *, out: tf.Tensor, keep_dims: bool) -> Partial:
    """Right for tiny, huge and complex values; 0 at the origin; selections absorb."""
    groups, wide = Axes.local(x, axes, keep_dims), widen(x)
    if wide is not x:  # The op summed its squares in half precision.
        out = tf.math.reduce_euclidean_norm(wide, axes, keep_dims)

    def in_x(g: tf.Tensor) -> tf.Tensor:
        norm = tf.math.real(out)
        g = tf.math.real(widen(without_kinks(g, lambda: tf.equal(norm, 0))))
        g = stretched(g, norm) if keep_dims or g.shape.rank == 0 else reshape(g, dimensions(norm))
        return narrow(norm_gradient(wide, norm, g, groups), x.dtype)

    return in_x


def _half_squared_norms(_: Step, x: Stack) -> tf.Tensor:
    squares = tf.square(widen(x.values))
    return narrow(tf.reduce_sum(squares, list(range(1, 1 + x.shape.rank))) / 2, x.dtype)


@formula("L2Loss", uses_all=True, bounds=lambda x: (0, np.inf), stacking=_half_squared_norms)
def half_squared_norm(x: tf.Tensor) -> Partial:
    """Selections absorb."""
    return lambda g: times_value(x, g)


describe("All", "Any", "ArgMax", "ArgMin", stacking=along_axes(1))
