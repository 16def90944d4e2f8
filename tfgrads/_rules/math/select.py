"""`tf.where` with operands that broadcast."""

import tensorflow as tf

from tfgrads._core.rules.declare import Partials, elementwise
from tfgrads._core.tensors.selection import keep_where, replace_where


@elementwise("SelectV2", holomorphic=False, widened=False)
def select(condition: tf.Tensor) -> Partials:
    """Sums over broadcast axes accumulate in float32 for half precision."""
    return None, (lambda g: keep_where(condition, g)), (lambda g: replace_where(condition, g))
