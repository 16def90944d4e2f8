"""Finding the next event: aiming steps at it, and refusing those that pass over one.

A step ends where the tangent of a margin meets 0, which is Newton's method. An event in time is
landed on. One in the state is passed by a hair, so that the new branch of f starts in its domain.
"""

import math
from typing import NamedTuple

import tensorflow as tf

from tfgrads._core.tensors.dimensions import shaped_like
from tfgrads._core.tensors.precision import epsilon
from tfgrads._core.tensors.selection import finite_part, keep_where, replace_where
from tfgrads._numerics.systems.vectors import limits, max_norm, uneven
from tfgrads._solvers.failures import Cause
from tfgrads._solvers.ode.adaptive import Obstacle
from tfgrads._solvers.ode.events import Events

_STALLED = 1e-3  # A margin has stopped falling once its rate is below this share of what it was.


class Watch(NamedTuple):
    """The guards at one point of the solution. Rates are per unit of time travelled."""

    mode: tf.Tensor
    margin: tf.Tensor
    rate: tf.Tensor
    noise: tf.Tensor  # Of the margin.
    is_due: tf.Tensor


class Lengths(NamedTuple):
    """Of time, for one step."""

    planned: tf.Tensor  # As accuracy allows.
    least: tf.Tensor  # That is tried after a failure.
    hair: tf.Tensor  # By which an event may be passed.


class Lookout:
    """Watches the events of a solve, from the time t and the state y on."""

    def __init__(self, events: Events, t: tf.Tensor, y: tf.Tensor) -> None:
        self.events, self.first_mode = events, events.first_mode(t, y)
        self._rounding = 2 * limits(y)[0] * (uneven(y) + 0.5) * tf.sign(uneven(y) - 0.5)
        self._eps = limits(y)[0]
        guards = events.guards(t, y, events.p, self.first_mode)
        self.place, self._is_timed, self.is_scheduled = guards.place, *guards[-2:]

    def watch(self, t: tf.Tensor, y: tf.Tensor, slope: tf.Tensor, mode: tf.Tensor) -> Watch:
        direction, dtype = self.events.direction, self.events.equation.time_dtype
        moves = [[direction, tf.cast(direction, y.dtype) * slope]]
        if not all(switch.is_timed for switch in self.events.equation.switches.located):
            moves.append([tf.zeros_like(t), self._rounding * y])
        guards, rate, *blur = self.events.rates(t, y, mode, *moves)
        is_switch = self._is_timed & ~self.is_scheduled
        # f saw a rounded time.
        lost = keep_where(is_switch, direction * (t - tf.cast(tf.cast(t, dtype), t.dtype)))
        margin = guards.margin + finite_part(rate * lost)
        noise = guards.rounding + keep_where(is_switch, epsilon(dtype) * tf.abs(t * rate))
        noise = finite_part(sum(map(tf.abs, blur), noise))
        is_due = (margin <= keep_where(self._is_timed, noise)) & (rate < 0)
        return Watch(mode, *(shaped_like(x, self.place) for x in (margin, rate, noise, is_due)))

    def aim(self, now: Watch, hair: tf.Tensor) -> tf.Tensor:
        """The size of a step to the next switch, or a `hair` past it."""
        past = replace_where(self._is_timed, tf.maximum(hair, now.noise / -now.rate) / 2)
        is_near = (now.rate < 0) & (now.margin > 0) & ~self.is_scheduled
        sizes = finite_part(keep_where(is_near, now.margin / -now.rate + past))
        return tf.reduce_min(keep_where(sizes > 0, sizes, math.inf))

    def verdict(
        self,
        now: Watch,
        then: Watch,
        size: tf.Tensor,
        lengths: Lengths,
        is_lost: tf.Tensor,
        is_missed: tf.Tensor,
    ) -> tuple[Watch, Watch, Obstacle]:
        """Also the watch if the step is refused, and if not. It `is_lost` if it broke down."""
        planned, least, hair = lengths
        # Over a very short step a margin is straight, and what it shows beside that is noise too.
        is_straight = (size <= self._eps**0.5 * planned) & (now.margin > 0) & ~self._is_timed
        stray = tf.abs(then.margin - now.margin - size * (now.rate + then.rate) / 2)
        then = then._replace(noise=then.noise + finite_part(keep_where(is_straight, 4 * stray)))
        reach = then.noise + replace_where(self._is_timed, hair * tf.abs(finite_part(then.rate)))
        is_over = (then.margin < -reach) & ~(then.margin >= now.margin)
        secant = tf.clip_by_value(finite_part(now.margin / (now.margin - then.margin)), 0.1, 0.999)
        share = tf.reduce_min(keep_where(is_over, secant, 1))
        bend, is_judged = _bend(now, then, size, reach), (size > hair) & ~is_lost
        is_past = is_judged & (share < 1)
        is_clear = ~(is_past | is_judged & ((bend > 1) | is_missed))
        is_near = (now.rate < 0) & (now.margin <= now.noise - (hair + 2 * least) * now.rate)
        blocked = is_lost & is_near & ~self.is_scheduled
        factor = keep_where(is_judged, tf.maximum(0.8 / tf.sqrt(bend), 0.2), math.inf)
        bound = replace_where(is_clear, size * keep_where(is_past, share, 0.5), math.inf)
        has_crossed = (then.margin < 0) & ~(now.margin < 0)
        return (
            now._replace(is_due=now.is_due | blocked),
            then._replace(is_due=then.is_due | has_crossed),
            Obstacle(is_clear, is_past, tf.reduce_any(blocked), factor, bound),
        )

    def is_missed(self, t: tf.Tensor, y: tf.Tensor, now: Watch, then: Watch) -> tf.Tensor:
        """Whether a switch in time has changed at a point inside a step."""
        margin = self.events.guards(t, y, self.events.p, now.mode).margin
        least = tf.minimum(tf.minimum(now.margin, then.margin), 0) - 2 * (now.noise + then.noise)
        return tf.reduce_any(self._is_timed & (margin < least))

    def passed(
        self, now: Watch, then: Watch, guard: tf.Tensor
    ) -> tuple[Watch, tf.Tensor, tf.Tensor]:
        """The watch after an event, a cause of failure, and a cause to doubt the derivatives."""
        is_own = tf.equal(self.place, tf.gather(self.place, guard))
        has_stayed = tf.abs(then.margin - now.margin) <= 4 * now.noise
        is_waiting = now.is_due & has_stayed & ~is_own
        margin, rate = tf.gather(now.margin, guard), tf.gather(now.rate, guard)
        is_close = then.margin <= 2 * tf.abs(margin) + 4 * then.noise
        returns = is_own & is_close & (then.rate < _STALLED * rate) & (rate < 0) & ~self._is_timed
        is_hindered = is_waiting & (now.rate < 0) & (then.rate > _STALLED * now.rate)
        return (
            then._replace(is_due=then.is_due & ~is_own | is_waiting),
            Cause.CHATTERING.unless(~tf.reduce_any(returns)),
            Cause.TANGLED.unless(~tf.reduce_any(is_hindered)),
        )


def _bend(now: Watch, then: Watch, size: tf.Tensor, reach: tf.Tensor) -> tf.Tensor:
    """Over 1 if the cubic through both ends of a margin may dip below 0 between them."""
    change = then.margin - now.margin
    first, last = (tf.abs(change - size * x.rate) for x in (now, then))
    # A margin may leave its edge as any power of the time.
    last = tf.where(now.margin <= now.noise + reach, last / 16, last)
    room = 1.1 * (tf.abs(now.margin) + tf.abs(then.margin)) + 4 * (now.noise + then.noise)
    return max_norm(finite_part(tf.maximum(first, last) / (room + limits(room)[1])))
