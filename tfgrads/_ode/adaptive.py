"""Choosing steps that meet a tolerance. No derivative flows through the choice."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfgrads import _internals
from tfgrads._ode.dormand_prince import Field, Step
from tfgrads._ode.failures import Cause, cause_unless
from tfgrads._ode.loops import choose

CAUSES = (Cause.NOT_FINITE, Cause.BLOW_UP, Cause.TOO_MANY_STEPS)

_SAFETY, _MOST_SHRINKAGE, _MOST_GROWTH = 0.9, 0.2, 10.0


@dataclasses.dataclass(frozen=True)
class Control:
    rtol: float
    atol: float
    max_steps: int


class Progress(NamedTuple):
    t: tf.Tensor
    y: tf.Tensor
    slope: tf.Tensor
    size: tf.Tensor  # Of the step to try next.
    count: tf.Tensor  # Of the steps accepted.
    cause: tf.Tensor
    arrived: tf.Tensor


class Stepper:
    """Steps along `field` to the time `end`.

    Args:
        limit: gives a bound on the size of the next step.
        norm: maps each entry's error over its tolerance to one number. By default, the largest.
        essential: only this many leading entries of the state need to stay finite.
    """

    def __init__(
        self,
        field: Field,
        end: tf.Tensor,
        control: Control,
        limit: Callable[[Progress], tf.Tensor] | None = None,
        norm: Callable[[tf.Tensor], tf.Tensor] | None = None,
        essential: Any = None,
    ) -> None:
        self._field, self._end, self._control = field, end, control
        self._limit, self._norm, self._essential = limit, norm or largest, essential
        self._float = np.finfo(end.dtype.as_numpy_dtype)

    def start(self, t: tf.Tensor, y: tf.Tensor, size: tf.Tensor) -> Progress:
        slope = self._field(t, y)
        cause = cause_unless(self._is_finite(y) & self._is_finite(slope), Cause.NOT_FINITE)
        return Progress(t, y, slope, size, tf.constant(0), cause, tf.constant(False))

    def attempt(self, now: Progress) -> tuple[Progress, tf.Tensor, Callable[[], Any]]:
        """The progress after one try, whether it was accepted, and a maker of its interpolant."""
        size = now.size if self._limit is None else tf.minimum(now.size, self._limit(now))
        with _internals.stop_recording():
            t, gap = tf.stop_gradient(now.t), tf.stop_gradient(self._end - now.t)
            least = tf.maximum(2 * self._float.eps * tf.abs(t), 1024 * self._float.tiny)
            planned, remaining = tf.maximum(tf.stop_gradient(size), least), tf.abs(gap)
            is_last = planned >= remaining
            # Two equal steps, not a full one and a sliver, whose derivatives in time are noise.
            size = tf.where(is_last, remaining, tf.minimum(planned, remaining / 2))
            t_inside = t + tf.sign(gap) * size
        t_next = choose(is_last, self._end, t_inside)
        step = Step(self._field, now.t, t_next, now.y, now.slope)
        slope = self._field(t_next, step.y)
        with _internals.stop_recording():
            ratio = tf.stop_gradient(self._error_ratio(now.y, step.y, step.error(slope)))
            accepted = ratio <= 1
            factor = tf.minimum(tf.maximum(_SAFETY * ratio**-0.2, _MOST_SHRINKAGE), _MOST_GROWTH)
            count, arrived = now.count + tf.cast(accepted, tf.int32), accepted & is_last
            cause = choose(
                accepted | (size > least),
                cause_unless(arrived | (count < self._control.max_steps), Cause.TOO_MANY_STEPS),
                self._why_stuck(now.y, ratio),
            )
            size = choose(arrived, tf.maximum(planned, size * factor), size * factor)
        reached = map(functools.partial(choose, accepted), (t_next, step.y, slope), now[:3])
        after = Progress._make([*reached, size, count, cause, arrived])
        return after, accepted, lambda: step.piece(slope)

    def _error_ratio(self, before: tf.Tensor, after: tf.Tensor, error: tf.Tensor) -> tf.Tensor:
        """The error over its tolerance, and infinity for a step that broke down."""
        atol = max(self._control.atol, self._float.tiny)
        tolerance = atol + self._control.rtol * tf.maximum(tf.abs(before), tf.abs(after))
        ratios = tf.abs(error) / tolerance
        counted = tf.where(tf.math.is_finite(ratios), ratios, tf.zeros_like(ratios))
        is_finite = self._is_finite(after) & self._is_finite(ratios)
        return choose(is_finite, self._norm(counted), tf.constant(math.inf, error.dtype))

    def _why_stuck(self, y: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
        is_huge = largest(y[: self._essential]) > math.sqrt(self._float.max)
        return cause_unless(
            tf.math.is_finite(ratio) | is_huge, Cause.NOT_FINITE, Cause.BLOW_UP.value
        )

    def _is_finite(self, x: tf.Tensor) -> tf.Tensor:
        essential = x if self._essential is None else x[: self._essential]
        return tf.reduce_all(tf.math.is_finite(essential))


def is_under_way(progress: Progress) -> tf.Tensor:
    return ~progress.arrived & tf.equal(progress.cause, Cause.NONE.value)


def largest(x: tf.Tensor) -> tf.Tensor:
    """The largest magnitude in x, which may be empty."""
    return tf.maximum(tf.reduce_max(tf.abs(x)), 0)
