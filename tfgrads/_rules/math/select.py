"""`tf.where` with operands that broadcast."""

import tensorflow as tf

from tfgrads._core.absorbing import keep_where, zero_where
from tfgrads._core.declare import Partials, elementwise


@elementwise("SelectV2", holomorphic=False, widened=False)
def select(condition: tf.Tensor) -> Partials:
    """Sums over broadcast axes accumulate in float32 for half precision."""
    return None, (lambda g: keep_where(condition, g)), (lambda g: zero_where(condition, g))
