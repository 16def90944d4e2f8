"""Keeping a primitive's rule where `tf.vectorized_map` and `tape.jacobian` would drop it.

They rewrite each op for a batch, and forget the gradients that hung on it. A rule that takes any
leading axes can be attached again, to the batch.
"""

from collections.abc import Callable

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.ops.stack import repeated
from tfgrads._core.primitives.attach import Derivative, Tensors, attach
from tfgrads._core.tensors.dimensions import dimensions


def attach_batched(
    compute: Callable[..., Tensors],
    inputs: Tensors,
    pullback: Derivative,
    pushforward: Derivative | None = None,
    *,
    reads_outputs: bool = False,
) -> list[tf.Tensor]:
    """`attach`, for maps that still hold if every tensor gets one more leading axis."""

    def again(values: Tensors, inputs: Tensors) -> Tensors:
        same = lambda *_: values
        return attach_batched(same, inputs, pullback, pushforward, reads_outputs=reads_outputs)

    marked = lambda *inputs: relinked_in_batches(compute(*inputs), inputs, again)
    return attach(marked, inputs, pullback, pushforward, reads_outputs=reads_outputs)


def relinked_in_batches(
    values: Tensors, sources: Tensors, relink: Callable[[Tensors, Tensors], Tensors]
) -> Tensors:
    """The values, which become `relink(values, sources)` once all of these are vectorized."""
    if tf.executing_eagerly():
        return values
    count = len(values)
    copies = tf.identity_n([*values, *sources])

    def on_batches(tensors: list[tf.Tensor], is_batched: list[bool]) -> Tensors:
        size = dimensions(tensors[is_batched.index(True)])[0]
        batches = [
            x if has else repeated(x, size) for x, has in zip(tensors, is_batched, strict=True)
        ]
        return [*relink(batches[:count], batches[count:]), *batches[count:]]

    _internals.vectorize_as(copies[0], on_batches)
    return copies[:count]


def without_gradient(x: tf.Tensor, message: str) -> tf.Tensor:
    """x, whose gradient raises. pfor would loop over this, and a tape differentiate the loop."""
    guarded = tf.raw_ops.PreventGradient(input=x, message=message)
    return _internals.vectorize_as(guarded, lambda batch, _: [without_gradient(batch[0], message)])
