"""Running a small step as an XLA computation of its own: the branch of a conditional."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfgrads._core.tensors.placement import is_compiling

_MOST_BYTES = 512


def is_worth_setting_apart(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a step on these tensors is small enough for XLA to run it on one thread.

    On a CPU it does so if no kernel of a computation touches over 512 bytes, as a solver's loop
    does for its records. Dealing small kernels out to threads costs several times the arithmetic.
    """
    return is_compiling() and all(
        x.shape.is_fully_defined() and x.shape.num_elements() * x.dtype.size <= _MOST_BYTES
        for x in tensors
    )


def set_apart(compute: Callable[[], Any], truth: tf.Tensor) -> Any:
    """`compute()`, whose tensors have known shapes. `truth` holds, but XLA cannot tell."""
    results = []

    def taken() -> Any:
        results.append(compute())
        return results[0]

    zeros = lambda: tf.nest.map_structure(lambda x: tf.zeros(x.shape, x.dtype), results[0])
    # XLA would turn a `tf.cond` of such cheap ops into a select.
    return tf.switch_case(tf.cast(~truth, tf.int32), [taken, zeros])
