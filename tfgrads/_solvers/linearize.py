"""Pullbacks, pushforwards and Jacobians of ops in the graph being built."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfgrads import _internals
from tfgrads._calls.structures import dense
from tfgrads._core.tensors.dimensions import dimensions, shaped_like

Tensors = Sequence[tf.Tensor]


def copies(tensors: Tensors) -> list[tf.Tensor]:
    """Sources for a derivative that sees no other use of these tensors, or handles."""
    return [tf.identity(x) for x in tensors]


def pulled_back(outputs: Sequence[Any], sources: Tensors, cotangents: Sequence[Any]) -> list[Any]:
    """`tf.gradients`, dense, for outputs and cotangents of which some may be None."""
    pairs = [
        (y, g) for y, g in zip(outputs, cotangents, strict=True) if not (y is None or g is None)
    ]
    if not (pairs and sources):
        return [None] * len(sources)
    targets, upstream = map(list, zip(*pairs, strict=True))
    with _internals.resume_recording():  # A custom gradient may open a tape.
        found = tf.gradients(targets, list(sources), upstream, stop_gradients=list(sources))
    return [None if g is None else tf.convert_to_tensor(g) for g in found]


def pushed_forward(outputs: Tensors, sources: Tensors, tangents: Sequence[Any]) -> list[tf.Tensor]:
    """A pullback is linear in its cotangents, and its own pullback in them is the pushforward."""
    cotangents = copies([tf.ones_like(y) for y in outputs])
    gradients = pulled_back(outputs, sources, cotangents)
    return filled(pulled_back(gradients, cotangents, tangents), outputs)


def filled(derivatives: Sequence[Any], like: Tensors) -> list[tf.Tensor]:
    """With zeros for None, and with the static shapes that a loop needs."""
    return [shaped_like(dense(d, x), x) for d, x in zip(derivatives, like, strict=True)]


def jacobians(y: tf.Tensor, sources: Tensors) -> list[tf.Tensor]:
    """For each source, the gradients of the entries of the vector y, stacked."""
    [size] = dimensions(y)
    units = tf.eye(size, dtype=y.dtype)
    row = lambda unit: filled(pulled_back([y], sources, [unit]), sources)
    if not isinstance(size, int):
        return tf.vectorized_map(row, units)
    try:
        return tf.vectorized_map(row, units, fallback_to_while_loop=False)
    except ValueError:  # XLA could not differentiate the loop that an op would fall back to.
        return list(map(tf.stack, zip(*map(row, tf.unstack(units)), strict=True)))
