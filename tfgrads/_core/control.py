"""Control flow inside rules."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def either(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`tf.cond`, which XLA can compile even if nothing said so when it was traced."""
    if tf.executing_eagerly():
        return if_true() if condition else if_false()
    with kept_functional():
        return tf.cond(condition, if_true, if_false)


def kept_functional() -> contextlib.AbstractContextManager[None]:
    """A block whose conditionals and loops are never lowered to Switch and Merge.

    The backward pass of a compiled function is traced outside XLA's context. A session would lower
    its control flow before it hands the function to XLA, which has no Switch.
    """
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")
