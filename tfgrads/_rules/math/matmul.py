"""Matrix products over broadcast batch axes."""

import tensorflow as tf

from tfgrads._core.rules.declare import Partial, Partials, formula
from tfgrads._core.tensors.broadcasting import unbroadcast
from tfgrads._core.tensors.precision import cast


@formula("BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(x: tf.Tensor, y: tf.Tensor, *, adj_x: bool, adj_y: bool) -> Partials:
    """Sums over broadcast batches in float32 for half precision; V3 may mix dtypes."""

    def in_x(g: tf.Tensor) -> tf.Tensor:
        factors = (
            (cast(y, g.dtype), adj_y, g, True) if adj_x else (g, False, cast(y, g.dtype), not adj_y)
        )
        return _product(*factors, grad_x=True)

    def in_y(g: tf.Tensor) -> tf.Tensor:
        factors = (
            (g, True, cast(x, g.dtype), adj_x) if adj_y else (cast(x, g.dtype), not adj_x, g, False)
        )
        return _product(*factors, grad_y=True)

    return _summed_to(x, in_x), _summed_to(y, in_y)


def _product(a: tf.Tensor, adj_a: bool, b: tf.Tensor, adj_b: bool, **hint: bool) -> tf.Tensor:
    return tf.raw_ops.BatchMatMulV2(x=a, y=b, adj_x=adj_a, adj_y=adj_b, **hint)


def _summed_to(operand: tf.Tensor, partial: Partial) -> Partial | None:
    """Not left to `core_ranks`, because the sum must come before the cast to a narrower dtype."""

    def summed(g: tf.Tensor) -> tf.Tensor:
        batches = partial(g)
        return cast(unbroadcast(batches, operand, [batches], core_rank=2), operand.dtype)

    return None if operand.dtype.is_integer else summed
