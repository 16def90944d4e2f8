"""Choosing the size of a step."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfgrads._core.tensors.loops import choose
from tfgrads._core.tensors.selection import finite_part
from tfgrads._numerics.systems.vectors import limits, max_norm, uneven, units
from tfgrads._solvers.arguments import Control
from tfgrads._solvers.failures import Cause, Reporter
from tfgrads._solvers.ode.dormand_prince import LINEAR_ERROR
from tfgrads._solvers.ode.equation import Equation

REPORTER = Reporter("odeint", "The time reached is t =")


class Plan(NamedTuple):
    t_next: tf.Tensor
    size: tf.Tensor
    is_cut: tf.Tensor  # Whether it is shorter than accuracy asks.


class Obstacle(NamedTuple):
    """What the events say of a step."""

    is_clear: tf.Tensor
    is_past: tf.Tensor  # It ran past one, where f was held, so its error does not matter.
    is_blocked: tf.Tensor  # f fails just past one, which is therefore due.
    factor: tf.Tensor  # At most, on the size of later steps.
    bound: tf.Tensor  # On the next try alone.


class Verdict(NamedTuple):
    accepted: tf.Tensor
    factor: tf.Tensor  # On its size, for the next step.
    is_stuck: tf.Tensor  # No shorter step can be tried.
    is_void: tf.Tensor  # The factor does not apply.
    is_suspect: tf.Tensor  # Its error may be noise, so it is to be repeated.

    def beside(self, events: Obstacle) -> "Verdict":
        is_suspect = self.is_suspect & events.is_clear
        return Verdict(
            self.accepted & events.is_clear,
            tf.minimum(self.factor, events.factor),
            self.is_stuck & ~events.is_blocked,
            is_suspect | events.is_past,
            is_suspect,
        )


def plan(t: tf.Tensor, stop: tf.Tensor, size: tf.Tensor, limit: Any = None) -> Plan:
    """A step of this size towards `stop`, and no longer than a `limit`."""
    remaining = tf.abs(stop - t)
    # Two equal steps, not a full one and a sliver, whose derivatives in time are noise.
    taken = tf.where(size >= remaining, remaining, tf.minimum(size, remaining / 2))
    if limit is not None:
        taken = tf.where(limit <= size, tf.minimum(limit, remaining), taken)
    t_next = tf.where(taken >= remaining, stop, t + tf.sign(stop - t) * taken)
    return Plan(t_next, taken, taken < size)


def bounded(size: tf.Tensor, least: tf.Tensor, control: Control) -> tf.Tensor:
    size = tf.minimum(size, control.max_step) if control.max_step < math.inf else size
    return tf.maximum(size, least)


def resolution(t: tf.Tensor) -> tf.Tensor:
    return 2 * limits(t)[0] * tf.abs(t)


def least_size(t: tf.Tensor, origin: tf.Tensor, y: tf.Tensor, is_stiff: bool) -> tf.Tensor:
    """Below this a step is taken for a blow-up. A stiff transient can be much shorter."""
    least = resolution(t)
    if not is_stiff and y.dtype != t.dtype:
        least = tf.maximum(least, 2 * limits(y)[0] * tf.abs(t - origin))
    return tf.maximum(least, 1024 * limits(y)[1])


def why_stuck(y: tf.Tensor, ratio: tf.Tensor) -> tf.Tensor:
    is_huge = max_norm(y) > math.sqrt(limits(y)[2])
    return Cause.NOT_FINITE.unless(tf.math.is_finite(ratio) | is_huge, Cause.BLOW_UP.code)


def too_many_steps(equation: Equation) -> Cause:
    return Cause.TOO_MANY_STEPS if equation.is_stiff else Cause.MAYBE_STIFF


def forever() -> tf.Tensor:
    return tf.constant(math.inf, tf.float64)


def limit_at_rest(
    y0: tf.Tensor, rate: tf.Tensor, span: tf.Tensor, control: Control
) -> Callable[[tf.Tensor], tf.Tensor]:
    """Keep steps short enough for the solution's neighbours, while it has barely left y0.

    Near an equilibrium no step shows an error, though a long one misjudges the growth away from it.
    """
    radius = 1000 * control.atol * (units(y0[0]) if control.follows_scale else 1)
    radius += min(1000 * control.rtol, 0.01) * tf.abs(y0[0])
    longest = ((control.rtol or control.atol) / LINEAR_ERROR) ** 0.2 / rate
    # The limit alone must never exhaust max_steps.
    longest = tf.maximum(longest, 4 * span / control.max_steps)
    return lambda y: choose(tf.reduce_all(tf.abs(y - y0)[0] <= radius), longest, forever())


def fastest_rate(
    field: Callable[[tf.Tensor], tf.Tensor], y: tf.Tensor, slope: tf.Tensor, control: Control
) -> tf.Tensor:
    """The Jacobian's spectral radius, roughly: two power iterations by finite differences."""
    nudge = min(math.sqrt(control.rtol or control.atol), 0.03) * units(y[0])
    stretched = lambda direction: finite_part((field(y + nudge * direction) - slope)[0] / nudge)
    once = stretched(uneven(nudge))
    first = max_norm(once)
    second = max_norm(stretched(tf.math.divide_no_nan(tf.sign(tf.reduce_sum(once)) * once, first)))
    return tf.cast(tf.sqrt(first * tf.where(second > 0, second, first)), tf.float64)
