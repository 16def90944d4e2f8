"""Control flow and traced calls inside rules."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfgrads._internals import kept_functional, unchecked


def either(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`tf.cond`, which XLA can compile even if nothing said so when it was traced."""
    if tf.executing_eagerly():
        return if_true() if condition else if_false()
    with kept_functional():
        return tf.cond(condition, if_true, if_false)


def traced_once(
    function: Callable[..., tf.Tensor], rank: int = 3, same_shape: bool = True
) -> Callable[..., tf.Tensor]:
    """Trace `function(*tensors, **options)` once for all tensors of this rank.

    With `same_shape`, the result has the first tensor's shape.
    """

    @functools.cache
    def traced(*dtypes: tf.DType, **options: Any) -> Callable[..., tf.Tensor]:
        signature = [tf.TensorSpec([None] * rank, dtype) for dtype in dtypes]
        graph = tf.function(lambda *x: function(*x, **options), autograph=False)
        with kept_functional(), unchecked():
            return graph.get_concrete_function(*signature)

    @functools.wraps(function)
    def run(*tensors: tf.Tensor, **options: Any) -> tf.Tensor:
        result = traced(*(x.dtype for x in tensors), **options)(*tensors)
        result.set_shape(tensors[0].shape if same_shape else None)
        return result

    return run
