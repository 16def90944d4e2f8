"""Running sums, products and log-sum-exps."""

import tensorflow as tf

from tfgrads._core.ops import FIRST, along_axes, sums, up_to_each
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._core.tensors.dimensions import integers, stretched
from tfgrads._numerics.reductions.chains import Scan
from tfgrads._numerics.reductions.running_products import jacobian_times
from tfgrads._numerics.reductions.running_softmax import logsumexp_gradient


@formula(
    "Cumsum", widened=True, linear=FIRST, bounds=sums, stacking=along_axes(1), reads=up_to_each
)
def running_sum(_: None, axis: tf.Tensor, *, exclusive: bool, reverse: bool) -> Partial:
    """Accumulates in float32 for half precision."""
    return lambda g: Scan(axis, exclusive, reverse).run(tf.raw_ops.Cumsum, g, backward=True)


@formula("Cumprod", holomorphic=True, widened=True, stacking=along_axes(1), reads=up_to_each)
def running_product(x: tf.Tensor, axis: tf.Tensor, *, exclusive: bool, reverse: bool) -> Partial:
    """Right at zeros at every order, for complex values, and where a product underflows."""
    scan = Scan(integers(axis), exclusive, reverse)
    return lambda g: jacobian_times(x, stretched(g, x), scan, transposed=True)


@formula("CumulativeLogsumexp", widened=True, stacking=along_axes(1), reads=up_to_each)
def running_logsumexp(
    x: tf.Tensor, axis: tf.Tensor, *, out: tf.Tensor, exclusive: bool, reverse: bool
) -> Partial:
    """Right with −∞ entries, at large offsets, and through a zero gradient at every order."""
    scan = Scan(integers(axis), exclusive, reverse)
    return lambda g: logsumexp_gradient(x, out, stretched(g, x), scan)
