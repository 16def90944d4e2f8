"""Checking that the examples of a batch, which share their passes, do not affect one another.

If they do not, weighting each example's direction weights its derivative alike. One more pass
tests that. Rounding, or a rule that is not linear, can fail it too, so the worst example is then
run alone. Its own derivative must then stay exactly as it was, and all the others be zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import is_differentiable
from tfgrads._calls.trace import Trace
from tfgrads._core.ops.bounds import ONE
from tfgrads._core.rules.provenance import assume
from tfgrads._core.tensors.control import either
from tfgrads._core.tensors.dimensions import dimensions, reshape
from tfgrads._core.tensors.placement import is_compiling
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import finite_part, keep_where
from tfgrads._numerics.systems.vectors import max_norm
from tfgrads._transforms.axes import BatchAxes, spread_out

# From a trace and a weight for each example, some derivatives: matrices with a row per example.
Response = Callable[[Trace, tf.Tensor], Sequence[tf.Tensor]]

_MESSAGE = (
    "batch_dims says that the examples do not affect one another, but they do, as through batch "
    "normalization in training or a sum over the batch. Part them, or use batch_dims=0"
)


@_internals.unchecked()
def if_independent(
    results: Any, trace: Trace, response: Response, plain: Sequence[tf.Tensor], *, degree: int = 1
) -> Any:
    """The results. If the examples interact it raises, or under XLA, which cannot, gives NaN.

    Args:
        plain: the response to weights of 1.
        degree: the power of the weights that the response goes with.
    """
    eps = max(epsilon(x.dtype) for x in tf.nest.flatten(results) if x is not None)
    weights = spread_out(dimensions(plain[0])[0], tf.float64)
    respond = lambda weights: list(map(_as_real, trace.again(lambda t: response(t, weights))))
    weighted = respond(weights)
    tolerances = [eps**0.5 * max_norm(finite_part(x)) + np.finfo("f8").tiny for x in weighted]

    def excess(ours: Sequence[tf.Tensor], expected: Sequence[tf.Tensor]) -> tf.Tensor:
        """For each element, by how many tolerances the two differ."""
        gaps = zip(ours, expected, tolerances, strict=True)
        return tf.concat([tf.abs(a - b) / tolerance for a, b, tolerance in gaps], 1)

    found = excess(weighted, [_as_real(x) * weights[:, None] ** degree for x in plain])
    # What is not finite proves nothing, so it is a suspect of the lowest rank.
    suspicion = tf.reduce_max(keep_where(tf.math.is_finite(found), found, 2), 1)

    def is_affected() -> tf.Tensor:
        worst = tf.cast(tf.one_hot(tf.argmax(suspicion), tf.size(weights)), tf.float64)
        with _internals.resume_recording():
            alone = respond(weights * worst)
        return max_norm(finite_part(excess(alone, [x * worst[:, None] for x in weighted]))) > 1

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


def checked_blocks(blocks: list[Any], trace: Trace, like: list[Any], axes: BatchAxes) -> list[Any]:
    """`if_independent`, for the Jacobian's blocks of outputs that are shaped like `like`."""
    pairs = zip(blocks, like, strict=True)
    rows = [(row, y) for row, y in pairs if row and axes.may_interact(y)]
    places = [i for i, x in enumerate(trace.inputs) if rows and not axes.is_empty(x)]

    def response(trace: Trace, weights: tf.Tensor) -> list[tf.Tensor]:
        given = [axes.directions(y, weights) if is_differentiable(y) else None for y in like]
        gradients = trace.pullback(given)
        return [axes.by_example(gradients[i]) for i in places]

    def along_direction(block: tf.Tensor, y: Any, x: Any) -> tf.Tensor:
        matrices = reshape(block, [axes.count(y), axes.size(y), axes.size(x)])
        direction = tf.cast(axes.direction(y), block.dtype)
        return tf.reduce_sum(tf.multiply(matrices, direction[:, None]), 1)

    plain = [
        tf.add_n([along_direction(row[i], y, trace.inputs[i]) for row, y in rows]) for i in places
    ]
    return if_independent(blocks, trace, response, plain) if plain else blocks


def _as_real(x: tf.Tensor) -> tf.Tensor:
    x = tf.concat([tf.math.real(x), tf.math.imag(x)], 1) if x.dtype.is_complex else x
    return tf.stop_gradient(tf.cast(x, tf.float64))
