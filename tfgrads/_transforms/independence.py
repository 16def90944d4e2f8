"""Checking that the examples of a batch, which share their passes, do not affect one another.

If they do not, weighting each example's direction weights its derivative alike. One more pass
tests that. Rounding, or a rule that is not linear, can fail it too, so the worst example is then
run alone: what that changes can only have come from the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.bounds import ONE
from tfgrads._core.rules.provenance import assume
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.dimensions import Size, dimensions
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import finite_part, keep_where
from tfgrads._core.tensors.xla import is_compiling
from tfgrads._numerics.systems.vectors import max_norm, uneven

# From a weight for each example, some derivatives: matrices with a row for each example.
Response = Callable[[tf.Tensor], Sequence[tf.Tensor]]

_MESSAGE = (
    "batch_dims says that the examples do not affect one another, but they do, as through batch "
    "normalization in training or a sum over the batch. Keep them apart, or use batch_dims=0"
)


def spread_out(count: Size, dtype: tf.DType) -> tf.Tensor:
    """Distinct numbers between 1 and 2."""
    return tf.cast(tf.add(uneven(tf.zeros([count], tf.float64)), 1), dtype)


def if_independent(
    results: Any, response: Response, plain: Sequence[tf.Tensor], *, degree: int = 1
) -> Any:
    """The results. If the examples interact it raises, or under XLA, which cannot, gives NaN.

    Args:
        plain: the response to weights of 1.
        degree: the power of the weights that the response goes with.
    """
    eps = max(epsilon(x.dtype) for x in tf.nest.flatten(results) if x is not None)
    weights = spread_out(dimensions(plain[0])[0], tf.float64)
    weighted = list(map(_as_real, response(weights)))
    tolerances = [eps**0.5 * max_norm(finite_part(x)) + np.finfo("f8").tiny for x in weighted]

    def excess(others: Sequence[tf.Tensor]) -> tf.Tensor:
        """For each element, by how many tolerances these differ from the weighted response."""
        gaps = zip(others, weighted, tolerances, strict=True)
        return tf.concat([tf.abs(a - b) / tolerance for a, b, tolerance in gaps], 1)

    found = excess([_as_real(x) * weights[:, None] ** degree for x in plain])
    # What is not finite proves nothing, so it is a suspect of the lowest rank.
    suspicion = tf.reduce_max(keep_where(tf.math.is_finite(found), found, 2), 1)

    def is_affected() -> tf.Tensor:
        worst = tf.cast(tf.one_hot(tf.argmax(suspicion), tf.size(weights)), tf.float64)
        with _internals.resume_recording():
            alone = list(map(_as_real, response(weights * worst)))
        return max_norm(finite_part(excess(alone)) * worst[:, None]) > 1

    with _internals.stop_recording():
        interacts = either(max_norm(suspicion) > 1, is_affected, lambda: tf.constant(False))
    if tf.executing_eagerly():
        if interacts:
            raise ValueError(_MESSAGE)
        return results
    check = [] if is_compiling() else [tf.debugging.Assert(~interacts, [_MESSAGE])]
    with tf.control_dependencies(check):
        factor = assume(tf.where(interacts, np.float32("nan"), np.float32(1)), ONE)
    spoiled = lambda x: x if x is None else tf.multiply(x, tf.cast(factor, x.dtype))
    return tf.nest.map_structure(spoiled, results)


def _as_real(x: tf.Tensor) -> tf.Tensor:
    x = tf.concat([tf.math.real(x), tf.math.imag(x)], 1) if x.dtype.is_complex else x
    return tf.stop_gradient(tf.cast(x, tf.float64))
