"""Matrix products over broadcast batch axes."""

import tensorflow as tf

from tfgrads._core.broadcasting import unbroadcast
from tfgrads._core.declare import is_wanted, rule
from tfgrads._core.sparse import densify


@rule("BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(op: tf.Operation, g: tf.Tensor) -> list[tf.Tensor | None]:
    """Sums over broadcast batches in float32 for half precision; V3 may mix dtypes."""
    g, (x, y) = densify(g), op.inputs
    adjoint_x, adjoint_y = op.get_attr("adj_x"), op.get_attr("adj_y")

    def product(a: tf.Tensor, adj_a: bool, b: tf.Tensor, adj_b: bool, **hint: bool) -> tf.Tensor:
        a, b = (m if m.dtype == g.dtype else tf.cast(m, g.dtype) for m in (a, b))
        return tf.raw_ops.BatchMatMulV2(x=a, y=b, adj_x=adj_a, adj_y=adj_b, **hint)

    def in_x() -> tf.Tensor:
        if adjoint_x:
            return product(y, adjoint_y, g, True, grad_x=True)
        return product(g, False, y, not adjoint_y, grad_x=True)

    def in_y() -> tf.Tensor:
        if adjoint_y:
            return product(g, True, x, adjoint_x, grad_y=True)
        return product(x, not adjoint_x, g, False, grad_y=True)

    return [
        _summed_to(operand, partial())
        if is_wanted(op, i) and not operand.dtype.is_integer
        else None
        for i, (operand, partial) in enumerate([(x, in_x), (y, in_y)])
    ]


def _summed_to(operand: tf.Tensor, batches: tf.Tensor) -> tf.Tensor:
    total = unbroadcast(batches, operand, [batches])
    return total if total.dtype == operand.dtype else tf.cast(total, operand.dtype)
