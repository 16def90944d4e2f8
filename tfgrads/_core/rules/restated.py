"""Rules that restate a kernel in differentiable ops, and differentiate those."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.sparse import densify


def pull_back(function: Callable[..., Any], inputs: Sequence[tf.Tensor], g: Any) -> list[tf.Tensor]:
    """The gradient of each input of `function`, whose result has the structure of g."""
    inputs = [tf.identity(x) for x in inputs]  # One tensor may stand for two inputs.
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(inputs)
        y = function(*inputs)
    return list(map(densify, tape.gradient(y, inputs, g, unconnected_gradients="zero")))
