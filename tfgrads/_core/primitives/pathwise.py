"""Implicit reparameterization: a sample moves with its parameters, at a fixed quantile."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from tfgrads._core.primitives.elementwise import elementwise_primitive
from tfgrads._core.rules.declare import Partials
from tfgrads._core.rules.masks import masked_product
from tfgrads._internals import is_being_vectorized

# Maps a sample and its parameters to the sample's partials, in ops that are differentiable.
Slopes = Callable[..., Partials]


def pathwise(slopes: Slopes, draw: tf.Tensor, *parameters: tf.Tensor) -> tf.Tensor:
    """`draw`, whose derivatives of every order in the parameters follow from `slopes`.

    The parameters broadcast to the draw's shape. Any derivative that the draw had is dropped.
    """
    in_graph: list[tf.Tensor] = []

    def value(draw: tf.Tensor, *parameters: tf.Tensor) -> tf.Tensor:
        return _linearized(slopes, draw, parameters) if is_being_vectorized() else draw

    def formula(draw: tf.Tensor, *parameters: tf.Tensor) -> Partials:
        # A SavedModel keeps the rule of the sample itself, but not that of a copy made here.
        # Eagerly the copy is needed, because a tape that held the sample would never be freed.
        sample = in_graph[0] if in_graph else pathwise(slopes, draw, *parameters)
        return None, *slopes(sample, *parameters)

    sample = elementwise_primitive(value, formula)(tf.stop_gradient(draw), *parameters)
    if not tf.executing_eagerly():
        in_graph.append(sample)
    return sample


def _linearized(slopes: Slopes, draw: tf.Tensor, parameters: Sequence[tf.Tensor]) -> tf.Tensor:
    """The draw plus zeros, in ops whose own gradient is right."""
    fixed = [tf.stop_gradient(x) for x in parameters]
    steps = (
        masked_product(tf.stop_gradient(partial(tf.ones_like(draw))), x - start)
        for partial, x, start in zip(slopes(draw, *fixed), parameters, fixed, strict=True)
        if partial is not None
    )
    return functools.reduce(tf.add, steps, draw)
