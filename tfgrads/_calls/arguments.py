"""Turning what users pass to a public function into tensors."""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
import tensorflow as tf

FLOATS = (tf.float16, tf.bfloat16, tf.float32, tf.float64)
# The limit for tools that nest a tape for each order, each of which at least doubles the time.
HIGHEST_NESTED_ORDER = 12

_F = TypeVar("_F", bound=Callable[..., Any])


def without_autograph(function: _F) -> _F:
    """Keep AutoGraph out of a public function: it has nothing to convert and is slow to trace."""
    return cast(_F, tf.autograph.experimental.do_not_convert(function))


def checked_integer(value: Any, argument: str, least: int = 0, most: float = math.inf) -> int:
    """A Python or NumPy integer that is at least 0, or at least 1."""
    if not isinstance(value, numbers.Integral) or value < least:
        kind = "positive" if least else "non-negative"
        raise ValueError(f"{argument} must be a {kind} integer, got {value!r:.60}")
    if int(value) > most:
        raise ValueError(f"{argument} must be at most {most}, got {value!r:.60}")
    return int(value)


def float_tensors(dtype: tf.DType | None = None, /, **arguments: Any) -> list[tf.Tensor]:
    """The arguments as tensors of one float dtype.

    That is `dtype`, or else the first tensor's, or else the first array's, or else float32.
    """
    values = {name: _tensor_if_typed(value) for name, value in arguments.items()}
    tensors = {name: x.dtype for name, x in values.items() if tf.is_tensor(x)}
    arrays = {name: _dtype_of(name, x) for name, x in values.items() if name not in tensors}
    source = "dtype"
    if dtype is None:
        typed = tensors or {n: d for n, d in arrays.items() if d is not None and d in FLOATS}
        declared = typed or {n: d for n, d in arrays.items() if d is not None}
        source, dtype = next(iter(declared.items()), ("dtype", tf.float32))
    dtype = tf.as_dtype(dtype)
    if dtype not in FLOATS:
        raise TypeError(
            f"{source} must be float16, bfloat16, float32 or float64, but is {dtype.name}"
        )
    for name, found in tensors.items():
        if found != dtype:
            raise TypeError(f"{name} is {found.name}, but {source} is {dtype.name}")
    return [x if name in tensors else _constant(x, dtype) for name, x in values.items()]


def _tensor_if_typed(value: Any) -> Any:
    """Convert tensors, variables of either kind, and lists that hold any."""
    leaves = tf.nest.flatten(value) if isinstance(value, list | tuple) else [value]
    if any(tf.is_tensor(leaf) or hasattr(leaf, "__tf_tensor__") for leaf in leaves):
        return tf.convert_to_tensor(value)
    return value


def _dtype_of(name: str, value: Any) -> tf.DType | None:
    """An array's dtype, or None for Python numbers, which adopt any."""
    found = np.asarray(value).dtype
    if found.kind not in "fiu" and found.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers, but is {found.name}: {value!r:.60}")
    return tf.as_dtype(found) if hasattr(value, "dtype") else None


def _constant(value: Any, dtype: tf.DType) -> tf.Tensor:
    with np.errstate(over="ignore"):
        return tf.constant(np.asarray(value).astype(dtype.as_numpy_dtype))
