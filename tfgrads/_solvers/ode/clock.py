"""The times of a solve, which are float64 whatever the state is."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import keep_where

_T = TypeVar("_T")


def as_times(times: Any) -> tf.Tensor:
    times = _as_floats("times", times)
    if times.shape.rank not in (1, None) or times.shape.num_elements() == 0:
        raise ValueError(
            f"times must be a vector that begins with the start, got shape {times.shape}"
        )
    return times if times.shape.rank else tf.reshape(times, [-1])


def as_instants(name: str, instants: Any) -> tf.Tensor:
    """A vector, from a time, a tensor of them, or a list of either. None is no time."""
    if isinstance(instants, list | tuple) and any(map(tf.is_tensor, tf.nest.flatten(instants))):
        parts = [as_instants(name, x) for x in instants]
        finest = max((x.dtype for x in parts), key=lambda dtype: dtype.size)
        return tf.concat([tf.cast(x, finest) for x in parts], 0)
    return tf.reshape(_as_floats(name, [] if instants is None else instants), [-1])


def snapped(instants: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    """In float64, and equal to any of the times from which only rounding sets them apart."""
    eps = min(max(epsilon(instants.dtype), epsilon(times.dtype)), epsilon(tf.float32))
    instants, times = tf.cast(instants, tf.float64), tf.cast(times, tf.float64)
    if instants.shape[0] == 0:
        return instants
    rising, fixed = (direction_of(times) * tf.stop_gradient(x) for x in (times, instants))
    reach = 2 * eps * tf.abs(fixed)
    places = tf.minimum(tf.searchsorted(rising, fixed - reach), tf.size(times) - 1)
    gap = tf.gather(rising, places) - fixed
    return instants + direction_of(times) * keep_where(tf.abs(gap) <= reach, gap)


def direction_of(times: tf.Tensor) -> tf.Tensor:
    """−1 if the times fall, and else 1."""
    return 1 - 2 * tf.cast(tf.gather(times, tf.size(times) - 1) < tf.gather(times, 0), times.dtype)


def with_time_dtype(
    attempt: Callable[[tf.DType], _T], times: tf.Tensor, is_fine: bool, dtype: tf.DType, rtol: float
) -> tuple[_T, tf.DType]:
    """`attempt(d)` for a dtype d in which f takes its time: that of the state, or else float64.

    float64 comes first if the state's dtype may blur the times.
    """
    if dtype == tf.float64 or not is_fine:
        return attempt(dtype), dtype
    known = tf.get_static_value(times)
    may_blur = known is None or is_blurred(known, dtype, rtol)
    first, second = (tf.float64, dtype) if may_blur else (dtype, tf.float64)
    try:
        return attempt(first), first
    except (TypeError, ValueError, tf.errors.InvalidArgumentError) as error:
        try:
            return attempt(second), second
        except (TypeError, ValueError, tf.errors.InvalidArgumentError):
            if second == dtype:
                raise
            raise error from None


def is_blurred(times: Any, dtype: tf.DType, share: float) -> Any:
    """Whether rounding the times to `dtype` moves them by this share of their span."""
    span = abs(times[-1] - times[0])
    return (epsilon(dtype) / 2 * abs(times[0]) > share * span) & (span > 0)


def holds_tensors(given: Any) -> bool:
    return any(tf.is_tensor(x) or hasattr(x, "__tf_tensor__") for x in tf.nest.flatten(given))


def _as_floats(name: str, times: Any) -> tf.Tensor:
    if tf.is_tensor(times) and times.dtype.is_integer:
        times = tf.cast(times, tf.float64)
    return float_tensors(None if holds_tensors(times) else tf.float64, **{name: times})[0]
