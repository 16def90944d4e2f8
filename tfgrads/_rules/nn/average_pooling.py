"""Average pooling. Stock's rules are right wherever they run."""

import tensorflow as tf

from tfgrads._core.ops import FIRST, describe, over_examples, sums
from tfgrads._core.rules.declare import Partial, formula
from tfgrads._rules.nn.window_wiring import pooled, unpooled


@formula("AvgPool3D", linear=FIRST, bounds=sums, stacking=over_examples(0), reads=pooled)
def average_pool(
    x: tf.Tensor, *, ksize: list[int], strides: list[int], padding: str, data_format: str
) -> Partial:
    """Works eagerly after `tf.nn.avg_pool`, which names no data format."""
    same = {"ksize": ksize, "strides": strides, "padding": padding, "data_format": data_format}
    return lambda g: tf.raw_ops.AvgPool3DGrad(
        orig_input_shape=tf.shape(x, tf.int32), grad=g, **same
    )


describe("AvgPool", linear=FIRST, bounds=sums, stacking=over_examples(0), reads=pooled)
describe(
    "AvgPoolGrad",
    "AvgPool3DGrad",
    linear=slice(1, 2),
    bounds=sums,
    stacking=over_examples(1, sizes=0),
    reads=unpooled,
)
