"""Choosing steps that meet a tolerance. No derivative flows through the choice."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads import _internals
from tfgrads._core.tensors.loops import choose, integer
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import all_finite, limits, max_norm
from tfgrads._solvers.failures import Cause
from tfgrads._solvers.ode.accuracy import Judge, growth
from tfgrads._solvers.ode.method import Trial
from tfgrads._solvers.ode.system import System, Tensors, still

CAUSES = (Cause.NOT_FINITE, Cause.BLOW_UP)


class Progress(NamedTuple):
    t: Tensors
    y: Tensors
    slope: Tensors
    size: tf.Tensor  # Of the step to try next.
    count: tf.Tensor  # Of the steps accepted.
    cause: tf.Tensor
    arrived: tf.Tensor
    judge: Judge

    @classmethod
    def at_start(cls, t: Tensors, y: Tensors, size: tf.Tensor, cause: tf.Tensor) -> "Progress":
        return cls(t, y, [], size, integer(0), cause, tf.constant(False), Judge.strict())

    def is_under_way(self) -> tf.Tensor:
        return ~self.arrived & tf.equal(self.cause, Cause.NONE.code)


# Tries the step to a time. It also gives the error ratio of the step's derivatives, if any.
Try = Callable[[Progress, Tensors], tuple[Trial, tf.Tensor | None]]


@dataclasses.dataclass(frozen=True)
class Stepper:
    """Steps to the time `end`.

    Args:
        origin: the time at which the whole solve began.
        max_steps: the count of accepted steps at which to give up.
        limit: gives a bound on the size of the next step.
        norm: maps each entry's error over its tolerance to one number.
        essential: only this many leading entries of the state need to stay finite.
    """

    system: System
    try_step: Try
    origin: tf.Tensor
    end: Tensors
    max_steps: Any
    limit: Callable[[Progress], tf.Tensor] | None = None
    norm: Callable[[tf.Tensor], tf.Tensor] = max_norm
    essential: Any = None

    def restart(self, now: Progress, slope: Tensors) -> Progress:
        is_finite = all_finite(self._essential(now.y[0])) & all_finite(self._essential(slope[0]))
        cause = Cause.NOT_FINITE.unless(is_finite)
        cause = choose(tf.equal(now.cause, Cause.NONE.code), cause, now.cause)
        kept = [] if self.system.is_stiff else slope
        return now._replace(slope=kept, cause=cause, arrived=tf.constant(False))

    def attempt(self, now: Progress) -> tuple[Progress, tf.Tensor, Trial]:
        """The progress after one try, whether it was accepted, and the step that was tried."""
        control = self.system.control
        with _internals.stop_recording():
            t, end = tf.stop_gradient(now.t[0]), tf.stop_gradient(self.end[0])
            size = now.size if self.limit is None else tf.minimum(now.size, self.limit(now))
            size = tf.minimum(size, control.max_step) if control.max_step < math.inf else size
            least = self._least_size(t, now.y[0])
            planned, remaining = tf.maximum(tf.stop_gradient(size), least), tf.abs(end - t)
            is_last = planned >= remaining
            # Two equal steps, not a full one and a sliver, whose derivatives in time are noise.
            size = tf.where(is_last, remaining, tf.minimum(planned, remaining / 2))
            t_inside = t + tf.sign(end - t) * size
        t_next = choose(is_last, self.end, still(t_inside, self.end))
        trial, derivative_ratio = self.try_step(now, t_next)
        with _internals.stop_recording():
            ratio = tf.stop_gradient(self._error_ratio(now.y[0], trial.y[0], trial.error[0]))
            accepted, factor, judge = ratio <= 1, growth(ratio), now.judge
            if derivative_ratio is not None:
                is_close, bound, judge = judge.verdict(derivative_ratio, size, control)
                accepted &= is_close | (size <= least)
                factor = tf.minimum(factor, bound)
            count, arrived = now.count + tf.cast(accepted, tf.int32), accepted & is_last
            cause = choose(
                accepted | (size > least),
                self.system.too_many_steps.unless(arrived | (count < self.max_steps)),
                self._why_stuck(now.y[0], ratio),
            )
            size = choose(arrived, tf.maximum(planned, size * factor), size * factor)
        reached = choose(accepted, (t_next, trial.y, trial.slope), tuple(now[:3]))
        return Progress._make([*reached, size, count, cause, arrived, judge]), accepted, trial

    def _least_size(self, t: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Below this a step is taken for a blow-up. A stiff transient can be much shorter."""
        least = 2 * limits(t)[0] * tf.abs(t)
        if not self.system.is_stiff and y.dtype != t.dtype:
            least = tf.maximum(least, 2 * limits(y)[0] * tf.abs(t - tf.stop_gradient(self.origin)))
        return tf.maximum(least, 1024 * limits(y)[1])

    def _error_ratio(self, before: tf.Tensor, after: tf.Tensor, error: tf.Tensor) -> tf.Tensor:
        """The error over its tolerance, and infinity for a step that broke down."""
        control = self.system.control
        atol = max(control.atol, limits(error)[1])
        ratios = tf.abs(error) / (atol + control.rtol * tf.maximum(tf.abs(before), tf.abs(after)))
        infinity = tf.constant(math.inf, error.dtype)
        is_finite = tf.math.is_finite(after) & tf.math.is_finite(ratios)
        if self.essential is None:
            return self.norm(tf.where(is_finite, ratios, infinity))
        is_sound = tf.reduce_all(is_finite[: self.essential])
        return choose(is_sound, self.norm(finite_part(ratios)), infinity)

    def _why_stuck(self, y: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
        is_huge = max_norm(self._essential(y)) > math.sqrt(limits(y)[2])
        return Cause.NOT_FINITE.unless(tf.math.is_finite(ratio) | is_huge, Cause.BLOW_UP.code)

    def _essential(self, x: tf.Tensor) -> tf.Tensor:
        return x if self.essential is None else x[: self.essential]
