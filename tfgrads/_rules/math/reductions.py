"""Reductions over axes."""

import math

import tensorflow as tf

from tfgrads._core.absorbing import keep_where, times
from tfgrads._core.declare import rule
from tfgrads._core.precision import narrow, widen
from tfgrads._core.sparse import densify
from tfgrads._core.xla import computed_once, is_compiling
from tfgrads._numerics.groups import Axes
from tfgrads._numerics.norms import norm_gradient
from tfgrads._numerics.products import product_of_others

Gradients = tuple[tf.Tensor, None]


@rule("Sum")
def total(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Runs for any pattern of axes at any rank."""
    return Axes.of(op).fill(g), None


@rule("Mean")
def mean(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Divides in float32 for half precision, where a count overflows or rounds; any rank."""
    axes, wide = Axes.of(op), widen(densify(g))
    return narrow(axes.fill(tf.raw_ops.RealDiv(x=wide, y=axes.size(wide))), g.dtype), None


@rule("Max", "Min")
def extreme(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """A row with NaN absorbs a zero gradient; ties are counted in float32; zeros absorb."""
    axes, wide = Axes.of(op), widen(densify(g))
    x, out = computed_once(op.inputs[0]), op.outputs[0]
    if is_compiling():  # The op may have seen a differently rounded x.
        out = axes.max(x) if op.type == "Max" else -axes.max(-x)
    chosen = tf.cast(tf.equal(x, axes.spread(out)), wide.dtype)
    count = axes.sum(chosen)
    shares = tf.raw_ops.MulNoNan(x=axes.spread(wide / tf.maximum(count, 1)), y=chosen)
    # Nothing equals a result of NaN, and the slopes of its whole row are NaN.
    undefined = times(keep_where(tf.equal(count, 0), tf.constant(math.nan, wide.dtype)), wide)
    return narrow(shares + axes.spread(undefined), g.dtype), None


@rule("Prod")
def product(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Right at zeros at every order, and where a partial product underflows; zeros absorb."""
    axes, wide = Axes.of(op).localized(), widen(densify(g))
    slope = product_of_others(tf.math.conj(widen(op.inputs[0])), axes)
    return narrow(times(axes.spread(wide), slope), g.dtype), None


@rule("EuclideanNorm")
def euclidean_norm(op: tf.Operation, g: tf.Tensor) -> Gradients:
    """Right for tiny, huge and complex values; 0 at the origin; zeros absorb."""
    axes, wide = Axes.of(op).localized(), tf.math.real(widen(densify(g)))
    x, norm = widen(op.inputs[0]), op.outputs[0]
    if x.dtype != g.dtype:  # The op summed its squares in half precision.
        norm = tf.math.reduce_euclidean_norm(x, op.inputs[1], op.get_attr("keep_dims"))
    return narrow(norm_gradient(x, tf.math.real(norm), wide, axes), g.dtype), None
