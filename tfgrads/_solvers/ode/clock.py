"""The times of a solve, which are float64 whatever the state is."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from tfgrads._calls.arguments import float_tensors
from tfgrads._core.tensors.dimensions import dimensions
from tfgrads._core.tensors.precision import epsilon
from tfgrads._solvers.failures import nan_unless
from tfgrads._solvers.ode.forward import Schedule

_T = TypeVar("_T")


def as_times(times: Any) -> tuple[tf.Tensor, bool]:
    """A float64 vector, and whether the times may be finer than float32."""
    times = _as_floats("times", times)
    if times.shape.rank not in (1, None) or times.shape.num_elements() == 0:
        raise ValueError(
            f"times must be a vector that begins with the start, got shape {times.shape}"
        )
    vector = times if times.shape.rank else tf.reshape(times, [-1])
    return tf.cast(vector, tf.float64), times.dtype == tf.float64


def as_jumps(jumps: Any) -> tf.Tensor | None:
    """A float64 vector, from a time, a tensor of them, or a list of either."""
    if jumps is None:
        return None
    if isinstance(jumps, list | tuple) and any(map(tf.is_tensor, tf.nest.flatten(jumps))):
        return tf.concat([as_jumps(x) for x in jumps], 0)
    return tf.cast(tf.reshape(_as_floats("jumps", jumps), [-1]), tf.float64)


def stops_of(times: tf.Tensor, jumps: tf.Tensor | None, lands: bool) -> tuple[tf.Tensor, Any]:
    """The times that steps must land on, in order, and if those include `times`, their places."""
    start, end = times[:1], times[-1:]
    fixed = times if lands and times.shape[0] != 1 else tf.concat([start, end], 0)
    if jumps is None:
        return fixed, tf.range(1) if lands and times.shape[0] == 1 else None
    schedule = Schedule(times)
    rising = lambda t: tf.stop_gradient(schedule.direction * t)
    jumps = tf.where(rising(jumps) < rising(start), start, jumps)
    jumps = tf.where(rising(jumps) > rising(end), end, jumps)
    # The sort is stable, so the start and the end keep their places among equal jumps.
    inner = tf.concat([fixed[1:-1], jumps], 0)
    order = tf.argsort(rising(inner), stable=True)
    is_sound = schedule.is_sorted() & ~tf.reduce_any(tf.math.is_nan(jumps))
    stops = tf.concat([start, *nan_unless(is_sound, [tf.gather(inner, order)]), end], 0)
    if not lands:
        return stops, None
    places = tf.argsort(order)[: dimensions(fixed)[0] - 2] + 1
    places = tf.concat([[0], places, [dimensions(stops)[0] - 1]], 0)
    return stops, places[: dimensions(times)[0]]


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


def _as_floats(name: str, times: Any) -> tf.Tensor:
    if tf.is_tensor(times) and times.dtype.is_integer:
        times = tf.cast(times, tf.float64)
    is_typed = any(tf.is_tensor(x) or hasattr(x, "__tf_tensor__") for x in tf.nest.flatten(times))
    return float_tensors(None if is_typed else tf.float64, **{name: times})[0]
