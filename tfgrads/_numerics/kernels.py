"""The two ways in which the special functions become compiled kernels."""

import functools
from typing import Any

import tensorflow as tf

from tfgrads._core.primitives.compiled import Kernel, compiled
from tfgrads._core.tensors.precision import in_double


def specialized(function: Kernel) -> Kernel:
    """`function(orders, *tensors, **options)`, compiled once for each of its orders and options."""

    @functools.cache
    def kernel(orders: Any, **options: Any) -> Kernel:
        return compiled(functools.partial(function, orders, **options))

    return lambda orders, *tensors, **options: kernel(orders, **options)(*tensors)


def compiled_for_single(function: Kernel) -> Kernel:
    """The kernel that applies a function of float64 tensors to float32 ones."""
    return compiled(lambda *x: tf.cast(function(*map(in_double, x)), tf.float32), broadcasts=True)
